"""The schema of QC thresholds. It has no heavy imports, so settings are validated early."""

from typing import Literal

from pydantic import Field

from mnnlab.schema import Names, StrictModel

QC_TITLES = {"genes": "Genes detected", "counts": "Total counts", "mito": "Mitochondrial (%)"}


class Thresholds(StrictModel):
    """The QC thresholds of `quality`, `filter_cells`, study files and the CLI."""

    min_genes: float | None = Field(default=None, ge=0)
    """Keep cells with at least this many detected genes."""
    max_genes: float | None = Field(default=None, ge=0)
    """Keep cells with at most this many detected genes."""
    min_counts: float | None = Field(default=None, ge=0)
    """Keep cells with at least this many total counts."""
    max_counts: float | None = Field(default=None, ge=0)
    """Keep cells with at most this many total counts."""
    max_mito: float | None = Field(default=None, ge=0, le=100)
    """Keep cells with at most this percentage of mitochondrial counts."""
    mito_genes: Names | None = Field(default=None, min_length=1)
    """Names of the mitochondrial genes, if they are not detected automatically."""
    mads: float | None = Field(default=None, gt=0)
    """Keep cells within this many median absolute deviations of their sample's median."""
    doublets: bool | Literal["mark"] = False
    """Remove doublets, or with "mark" only score them."""

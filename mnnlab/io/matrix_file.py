"""One matrix that was found among the input paths, and whether it is used."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from anndata import AnnData

from mnnlab.io.mtx import Sidecars
from mnnlab.io.paths import is_zarr

TABLE_FORMATS = (".csv", ".tsv", ".txt", ".tab", ".xlsx")
PIPELINE_FORMATS = (".mtx", ".h5")  # as written by Cell Ranger and other counting pipelines
OBJECT_FORMATS = (".h5ad", ".zarr", ".loom", ".rds")
MATRIX_FORMATS = (*PIPELINE_FORMATS, *OBJECT_FORMATS, *TABLE_FORMATS)
RAW_MARKER = re.compile("(?i)(?<![a-z])(raw|unfiltered)(?![a-z])")
FILTERED_MARKER = re.compile("(?i)(?<![a-z])filter(ed)?(?![a-z])")

type Severity = Literal["note", "warning", "error"]


def get_format(path: Path) -> str:
    """Return the lower-case extension, without any `.gz`."""
    return ".zarr" if is_zarr(path) else Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(eq=False)
class MatrixFile:
    path: Path
    root: Path
    """The input path under which it was found. It equals `path` if the caller named the file."""
    format: str
    sidecars: Sidecars | None = None
    n_cells: int | None = None
    adata: AnnData | None = None
    reason: str = ""
    """Why the matrix is not used. Empty if it is."""
    severity: Severity = "note"
    replacement: MatrixFile | None = None
    """The matrix from which its cells are read instead."""
    label: str = ""
    """`path` as messages and reports show it, from the name of `root` on."""

    @property
    def is_used(self) -> bool:
        return not self.reason

    @property
    def is_named(self) -> bool:
        return self.path == self.root

    @property
    def is_pipeline_output(self) -> bool:
        return self.format in PIPELINE_FORMATS

    @property
    def relative_path(self) -> Path:
        return self.path.relative_to(self.root)

    def exclude(
        self, reason: str, severity: Severity = "note", replacement: MatrixFile | None = None
    ) -> None:
        self.reason = reason
        self.severity = severity
        self.replacement = replacement

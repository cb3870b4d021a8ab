"""The options that Seurat and iSMNN share."""

from pydantic import Field

from mnnlab.methods.registry import Options


class SeuratOptions(Options):
    """The options of `seurat`."""

    n_components: int = Field(default=30, ge=2, le=100)
    """Number of canonical components for finding anchors, and of PCs for weighting them."""
    k_anchor: int = Field(default=5, ge=1, le=100)
    """Number of nearest neighbors searched in the other batch to find anchors."""
    k_filter: int = Field(default=200, ge=0, le=1000)
    """Keep anchors that are within this many neighbors in gene space. 0 disables the filter."""
    k_score: int = Field(default=30, ge=2, le=100)
    """Number of neighbors whose overlap scores an anchor."""
    k_weight: int = Field(default=100, ge=1, le=500)
    """Number of anchors averaged to correct each cell."""
    sd_weight: float = Field(default=1.0, gt=0)
    """Bandwidth of the Gaussian kernel that weights the anchors."""
    max_batch_cells: int = Field(default=10_000, ge=100)
    """Maximum number of cells sampled from each batch to find anchors. All are corrected."""

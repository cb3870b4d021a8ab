"""Render the size and depth of a data set, for the first screen of a report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from mnnlab.show.markup import Html, headline, render_tag

if TYPE_CHECKING:
    from anndata import AnnData


def overview(
    adata: "AnnData",  # noqa: UP037 (help in Jupyter evaluates it)
    sample_key: str | Sequence[str] | None = None,
    *,
    quality: pd.DataFrame | None = None,
    layer: str | None = None,
) -> Html:
    """Render the numbers of cells and samples, and the median number of detected genes per cell.

    Parameters
    ----------
    adata
        The cells that are analysed, after any filtering. It is not modified.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine. If `None`,
        all cells form one sample.
    quality
        Table of `mnnlab.quality` whose passing cells are those of `adata`. It saves a pass over
        the matrix.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.

    Returns
    -------
    A row of tiles, which also counts the cells that `filter_cells` removed. Scaled values and
    embeddings have no median number of genes.

    Raises
    ------
    InputError
        If `sample_key` or `layer` does not exist.

    Examples
    --------
    >>> mnnlab.show.overview(adata, "batch")
    """
    # The index page imports this package, and must not load torch.
    from mnnlab.data.history import load_steps
    from mnnlab.data.obs_columns import encode_test_design
    from mnnlab.preprocess import qc

    metrics = qc.quality(adata, layer=layer) if quality is None else quality[quality["passed"]]
    filter_steps = [step for step in load_steps(adata) if step.name == "filter_cells"]
    n_removed = sum((step.cells_before or 0) - (step.cells_after or 0) for step in filter_steps)
    cells_label = f"Cells, after removing {n_removed:,}" if n_removed else "Cells"
    samples = encode_test_design(adata.obs, sample_key, None).batches
    tiles = {cells_label: f"{adata.n_obs:,}", "Samples": f"{len(samples):,}"}
    if "genes" in metrics:
        tiles["Median genes per cell"] = f"{metrics['genes'].median():,.0f}"
    return render_tag('div class="overview"', headline(tiles))

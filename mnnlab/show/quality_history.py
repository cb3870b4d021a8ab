"""Render quality control together with the filters that the data has already been through."""

from typing import TYPE_CHECKING

import pandas as pd

from mnnlab.show.markup import Html, table, text
from mnnlab.show.quality_views import quality

if TYPE_CHECKING:
    from anndata import AnnData


def quality_history(adata: "AnnData", cells: pd.DataFrame) -> Html:  # noqa: UP037 (for Jupyter)
    """Summarize the earlier calls of `filter_cells` on `adata`, and then the table `cells`.

    Parameters
    ----------
    adata
        The data that `cells` describes, before `cells` is used to filter it.
    cells
        Table of `mnnlab.quality`.

    Returns
    -------
    The cells that each earlier filter removed, and `show.quality(cells)` if no filter preceded it
    or it removes further cells.
    """
    from mnnlab.data.history import load_steps

    html = Html()
    for step in load_steps(adata):
        n_removed = (step.cells_before or 0) - (step.cells_after or 0)
        if step.name == "filter_cells" and n_removed:
            html += text(
                f"Before this report, quality control removed {n_removed:,} of "
                f"{step.cells_before:,} cells. The Methods section gives its thresholds."
            )
            if "samples" in step.details:
                samples = pd.DataFrame(**step.details["samples"])
                html += table(samples, most_rows=len(samples))
    return html if html.markup and cells["passed"].all() else html + quality(cells)

"""A dot plot of marker genes by group."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from mnnlab.annotation.marker_scoring import MarkerGenes
from mnnlab.annotation.markers import Markers
from mnnlab.core.sampling import sample_groups
from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.expression import make_names_unique
from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import encode_obs_column
from mnnlab.data.text import sort_naturally
from mnnlab.errors import translate_memory_errors
from mnnlab.pl.expression import load_plot_expression
from mnnlab.pl.style import (
    FIGURE_WIDTH,
    Plot,
    apply_plot_style,
    create_single_panel,
    format_truncation_note,
    get_root_figure,
)

_CELLS_PER_GROUP = 2000
_MAX_GROUPS = 60
_MAX_GENES = 150


@translate_memory_errors
@apply_plot_style()
def dots(
    adata: AnnData,
    markers: Markers,
    *,
    group_key: str = "leiden",
    layer: str | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Draw scanpy's dot plot of each cell type's positive markers, on log-normalized expression.

    Parameters
    ----------
    adata
        AnnData with the expression values. It is not modified.
    markers
        Marker genes by cell type, in any form that `annotate` accepts. If there are more than 150
        in total, the first ones of each type are drawn.
    group_key
        Column of `adata.obs` with the groups. The 60 largest are drawn, from at most 2,000 cells
        each.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected as in `integrate`.
    ax
        Matplotlib axes to draw on. If `None`, a figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each group and a column for each gene. Dot size is the fraction of cells that
        express the gene, and color is the mean expression, min-max scaled for each gene.

    Raises
    ------
    InputError
        If `group_key` or `layer` does not exist, or the data has none of `markers`.

    Examples
    --------
    >>> mnnlab.cluster(adata)
    >>> mnnlab.pl.dots(adata, {"B cell": ["MS4A1", "CD79A"], "NK cell": ["GNLY"]})
    """
    import scanpy as sc  # the import takes over a second

    require_anndata(adata)
    groups = encode_obs_column(adata.obs, group_key, "group_key")
    expression = load_plot_expression(adata, layer)
    columns_by_type = MarkerGenes.from_markers(expression, markers).columns
    marker_counts = [len(columns) for columns in columns_by_type.values()]
    max_markers = max(marker_counts)
    if sum(marker_counts) > _MAX_GENES:  # a DEG table has thousands, the strongest first
        max_markers = max(1, _MAX_GENES // len(columns_by_type))
    columns_by_type = {name: columns[:max_markers] for name, columns in columns_by_type.items()}

    caption = (
        "A dot's size is the share of a group's cells that express the gene, and its shade their "
        "mean, from the lowest group to the highest. A group should be dark under its own type "
        "alone."
    )
    caption += format_truncation_note(max_markers, max(marker_counts), "markers of a type")
    caption += format_truncation_note(_MAX_GROUPS, len(groups), "groups")
    group_order = sort_naturally(groups.names[:_MAX_GROUPS])
    n_genes = sum(map(len, columns_by_type.values()))
    height = 2.6 + 0.27 * len(group_order)
    width = max(min(FIGURE_WIDTH, 4 + 0.4 * n_genes), 2.5 + 0.2 * n_genes)
    figure, axes = create_single_panel(caption, height, width, ax)
    if ax is None:  # scanpy positions its own axes
        figure.set_layout_engine(None)
        figure.subplots_adjust(1.5 / width, 0.9 / height, 0.98, 1 - 0.9 / height)

    rows = _sample_cells(groups)
    columns = np.unique(np.concatenate(list(columns_by_type.values())))
    symbols = pd.Series(make_names_unique(expression.symbols[columns]), columns)
    labels = groups.to_categorical()[rows].set_categories(group_order)
    labels = labels.rename_categories(lambda name: figure.truncate_label(name, 22))
    with suppress_anndata_warnings():
        obs = pd.DataFrame({"group": labels}).rename(index=str)
        subsample = AnnData(expression.read_dense(columns, rows), obs)
        subsample.var_names = symbols.to_numpy()
    symbols_by_type = {
        figure.truncate_label(name, 18): symbols[type_columns].tolist()
        for name, type_columns in columns_by_type.items()
    }
    dot_plot = sc.pl.DotPlot(
        subsample, symbols_by_type, "group", standard_scale="var", var_group_rotation=40, ax=axes
    )
    dot_plot.style(cmap="Blues", largest_dot=120)
    dot_plot.legend(colorbar_title="Mean expression", size_title="Cells (%)")
    dot_plot.make_figure()
    return get_root_figure(axes)


def _sample_cells(groups: Groups) -> np.ndarray:
    """Return the row indices of at most `_CELLS_PER_GROUP` cells of each drawn group."""
    candidates = np.flatnonzero((groups.codes >= 0) & (groups.codes < _MAX_GROUPS))
    quotas = np.full(len(groups), _CELLS_PER_GROUP)
    return candidates[sample_groups(groups.codes[candidates], quotas, np.random.default_rng(0))]

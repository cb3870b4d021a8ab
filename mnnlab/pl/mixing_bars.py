"""The batches and conditions that make up each cluster."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import BatchKey, encode_obs_column, encode_test_design
from mnnlab.data.text import sort_naturally
from mnnlab.pl.style import (
    MAX_DISTINCT_COLORS,
    Plot,
    apply_plot_style,
    assign_colors,
    create_figure,
    create_legend_handle,
    format_truncation_note,
)

_MAX_GROUPS = 60
_MAX_COLUMNS = 40
_TOTAL_LABEL = "All cells"


@apply_plot_style()
def mixing(
    adata: AnnData,
    *,
    group_key: str,
    batch_key: BatchKey,
    condition_key: str | None = None,
) -> Plot:
    """Plot the percentage of each cluster's cells that come from each batch and each condition.

    Parameters
    ----------
    adata
        AnnData whose `obs` has the columns. It is not modified.
    group_key
        Column of `adata.obs` with the clusters or cell types. The 60 largest are drawn.
    batch_key
        Column of `adata.obs` with the batches, or a list of columns to combine.
    condition_key
        Column of `adata.obs` with the conditions. If `None`, only batches are drawn.

    Returns
    -------
    matplotlib.figure.Figure
        A panel of stacked bars for each key, or a heatmap if it has more than 8 values.

    Raises
    ------
    InputError
        If a key is not a column of `adata.obs`.

    Examples
    --------
    >>> mnnlab.pl.mixing(adata, group_key="leiden", batch_key="batch", condition_key="condition")
    """
    require_anndata(adata)
    groups = encode_obs_column(adata.obs, group_key, "group_key")
    batch_title = batch_key if isinstance(batch_key, str) else ", ".join(batch_key)
    partitions = {batch_title: encode_test_design(adata.obs, batch_key, None).batches}
    if condition_key:
        partitions[condition_key] = encode_obs_column(adata.obs, condition_key, "condition_key")
    group_names = sort_naturally(groups.names[:_MAX_GROUPS])

    caption = (
        "Where each group's cells come from. A group that differs from the top row is specific to "
        "some samples, through either biology or a remaining batch effect."
    )
    caption += format_truncation_note(_MAX_GROUPS, len(groups), "groups")
    caption += format_truncation_note(_MAX_COLUMNS, max(map(len, partitions.values())), "columns")
    figure = create_figure(caption, 1.7 + 0.2 * len(group_names), 5 * len(partitions))
    figure.is_stackable = True
    panels = figure.subplots(1, len(partitions), squeeze=False)[0]
    for axes, (title, partition) in zip(panels, partitions.items(), strict=True):
        percentages = _compute_percentages(groups, partition, group_names)
        if len(partition) > MAX_DISTINCT_COLORS:
            _draw_percentage_heatmap(figure, axes, percentages)
        else:
            _draw_stacked_bars(figure, axes, percentages)
        row_labels = [figure.truncate_label(name, 24) for name in percentages.index]
        axes.set_yticks(range(len(row_labels)), row_labels, size=9)
        axes.set_ylim(len(row_labels) - 0.5, -0.5)
        axes.set_title(f"Cells (%) by {figure.truncate_label(title)}")
    return figure


def _compute_percentages(
    groups: Groups, partition: Groups, group_names: Sequence[str]
) -> pd.DataFrame:
    """Return a row for all cells and one for each of `group_names`, each of which sums to 100."""
    counts = np.zeros((len(groups) + 1, len(partition) + 1))  # the last of each is the code -1
    np.add.at(counts, (groups.codes, partition.codes), 1)
    rows = np.vstack([counts.sum(axis=0), counts[list(map(groups.names.index, group_names))]])
    percentages = 100 * rows[:, :-1] / rows.sum(axis=1, keepdims=True)
    table = pd.DataFrame(percentages, [_TOTAL_LABEL, *group_names], list(partition.names))
    return table[sort_naturally(partition.names[:_MAX_COLUMNS])]


def _draw_stacked_bars(figure: Plot, axes: Axes, percentages: pd.DataFrame) -> None:
    colors = assign_colors(percentages.columns)
    for row, widths in enumerate(percentages.to_numpy()):
        spans = list(zip(widths.cumsum() - widths, widths, strict=True))
        axes.broken_barh(spans, (row - 0.42, 0.84), facecolors=list(colors.values()))
    axes.set_xlim(0, 100)
    handles = [
        create_legend_handle(figure.truncate_label(name, 18), color)
        for name, color in colors.items()
    ]
    n_columns = 2 if max(map(len, colors)) > 8 else 4
    anchor = (0.5, -0.25 / (figure.get_figheight() - 1.2))  # below the tick labels
    axes.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=anchor,
        ncols=n_columns,
        handletextpad=0,
        columnspacing=0.5,
    )


def _draw_percentage_heatmap(figure: Plot, axes: Axes, percentages: pd.DataFrame) -> None:
    norm = PowerNorm(0.5, vmin=0)  # an even share of many batches is a small percentage
    image = axes.imshow(percentages, cmap="Blues", norm=norm, aspect="auto", interpolation="none")
    labels = [figure.truncate_label(name, 16) for name in percentages.columns]
    axes.set_xticks(range(len(labels)), labels, size=min(9, 200 / len(labels)), rotation=90)
    figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.03, 1)))

"""Heatmaps of cell counts, pair counts, DEG overlap and marker expression."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from mnnlab.core.sampling import sample_stratified
from mnnlab.data.expression import Expression, make_names_unique
from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import BatchKey, encode_design, encode_test_design
from mnnlab.errors import InputError
from mnnlab.markers.compare import compute_jaccard_indices
from mnnlab.metrics.pairs import count_total_pairs, mismatched_share
from mnnlab.pl.expression import load_plot_expression
from mnnlab.pl.style import (
    FIGURE_WIDTH,
    Plot,
    apply_plot_style,
    create_figure,
    create_single_panel,
    format_truncation_note,
    get_root_figure,
)

_MAX_AXIS_LABELS = 40
_MAX_ANNOTATED_COLUMNS = 24
_GENES_PER_LIST = 12
_MAX_LISTS = 5
_MAX_BATCHES = 3
_MAX_GROUPS = 20
_MIN_CELLS_PER_MEAN = 3


def composition(
    adata: AnnData, *, batch_key: BatchKey, label_key: str | None = None, ax: Axes | None = None
) -> Plot:
    """Draw a heatmap of the number of cells of each type in each batch.

    Parameters
    ----------
    adata
        AnnData whose `obs` has the batches and labels.
    batch_key
        Column of `adata.obs` with the batches, or a list of columns to combine.
    label_key
        Column of `adata.obs` with the cell types. If `None`, only batch sizes are drawn.
    ax
        Matplotlib axes to draw on. If `None`, a figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The 40 largest types by the 40 largest batches.

    Raises
    ------
    InputError
        If `batch_key` or `label_key` is not a column of `adata.obs`.
    """
    design = encode_design(adata.obs, batch_key, label_key)
    gene_text = f" and {adata.n_vars:,} genes," if adata.n_vars else ""
    group_text = f" and {len(design.labels)} groups" if design.labels else ""
    summary = f"{adata.n_obs:,} cells{gene_text} in {len(design.batches)} batches{group_text}."
    caption = " ".join([summary, "A blank means none.", *design.notes])
    counts = design.count_cells().rename_axis(index="Group", columns="Batch")
    return _draw_heatmap(counts, caption, ax)


def pairs(counts: pd.DataFrame, *, ax: Axes | None = None) -> Plot:
    """Draw a heatmap of the number of mutual nearest neighbor pairs between groups.

    Parameters
    ----------
    counts
        Output of `count_pairs`.
    ax
        Matplotlib axes to draw on. If `None`, a figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        The first 40 rows and columns of `counts`.
    """
    caption = f"{count_total_pairs(counts):,} pairs of cells from different batches."
    if np.trace(counts):  # a table by batch has an empty diagonal
        fraction = mismatched_share(counts)
        caption += f" {fraction:.1%} lie off the diagonal, and join different types."
    return _draw_heatmap(counts, caption, ax)


def overlap(calls: pd.DataFrame, *, ax: Axes | None = None) -> Plot:
    """Draw a heatmap of the Jaccard index between the DEGs of each pair of methods.

    Parameters
    ----------
    calls
        Output of `compare_calls`.
    ax
        Matplotlib axes to draw on. If `None`, a figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        A row and a column for each method.
    """
    caption = "Overlap of the methods' calls (Jaccard index). 1 means the same genes."
    return _draw_heatmap(compute_jaccard_indices(calls), caption, ax, number_format=".2f")


@apply_plot_style()
def _draw_heatmap(
    table: pd.DataFrame, caption: str, ax: Axes | None, number_format: str = ",.0f"
) -> Plot:
    caption += format_truncation_note(_MAX_AXIS_LABELS, table.shape[0], "rows")
    caption += format_truncation_note(_MAX_AXIS_LABELS, table.shape[1], "columns")
    table = table.iloc[:_MAX_AXIS_LABELS, :_MAX_AXIS_LABELS]
    n_rows, n_columns = table.shape
    width = min(FIGURE_WIDTH, 3.2 + 0.62 * n_columns)
    figure, axes = create_single_panel(caption, 1.6 + 0.26 * n_rows, width, ax)
    values = table.to_numpy(float)
    intensities = np.sqrt(values / max(values.max(), 1e-12))
    axes.imshow(intensities, cmap="Blues", vmin=0, vmax=1.1, aspect="auto", interpolation="none")
    if n_columns <= _MAX_ANNOTATED_COLUMNS:
        for row, column in np.argwhere(values):
            axes.text(
                column,
                row,
                format(values[row, column], number_format),
                ha="center",
                va="center",
                in_layout=False,
                color="white" if intensities[row, column] > 0.65 else "black",
                size=8.5,
            )
    _set_tick_labels(figure, axes, table.index, table.columns)
    axes.set_ylabel(figure.truncate_label(table.index.name or "", 40))
    axes.set_xlabel(figure.truncate_label(table.columns.name or "", 40))
    return get_root_figure(axes)


@apply_plot_style()
def genes(
    adata: AnnData,
    calls: pd.DataFrame,
    *,
    by: str,
    group_key: str,
    batch_key: BatchKey,
    layer: str | None = None,
) -> Plot:
    """Draw heatmaps of the uncorrected expression of the top upregulated genes, by group and batch.

    Parameters
    ----------
    adata
        AnnData with the expression values. It is not modified.
    calls
        Table of DEGs with the columns `group`, `versus`, `gene` and `log_fold_change`, such as the
        output of `compare_degs`.
    by
        Column of `calls` that splits it into gene lists, such as `"fate"`.
    group_key
        Column of `adata.obs` with the groups.
    batch_key
        Column of `adata.obs` with the batches, or a list of columns to combine.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected as in `integrate`.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each of at most 5 lists and 3 batches, with at most 12 genes and 20 groups.
        Each gene's means are divided by their maximum in the panel.

    Raises
    ------
    InputError
        If `calls` has no upregulated gene, or a column of `adata.obs` or `layer` does not exist.
    """
    require_anndata(adata)
    upregulated = calls[calls["log_fold_change"] > 0]
    # The genes on which the tests agree come first.
    gene_lists = sorted(upregulated.groupby(by), key=lambda item: item[0] not in ("kept", "all"))
    genes_by_list = {name: _select_top_genes(table) for name, table in gene_lists[:_MAX_LISTS]}
    if not genes_by_list:
        raise InputError(
            "`calls` has no gene with `log_fold_change` above 0 to draw.", parameter="calls"
        )
    design = encode_test_design(adata.obs, batch_key, group_key)
    groups = design.labels or design.batches
    expression = load_plot_expression(adata, layer)
    gene_names = pd.unique(np.concatenate(list(genes_by_list.values())))
    columns = make_names_unique(expression.genes).get_indexer(gene_names)
    means = _compute_group_means(expression, columns, design.batches, groups).set_axis(gene_names)
    symbols = pd.Series(expression.symbols[columns], gene_names)

    caption = (
        f"Up to {_GENES_PER_LIST} of the most upregulated genes of each list, in uncorrected "
        "cells. A real marker stands out in the same group in every batch."
    )
    caption += format_truncation_note(_MAX_LISTS, len(gene_lists), "lists")
    caption += format_truncation_note(_MAX_BATCHES, len(design.batches), "batches")
    caption += format_truncation_note(_MAX_GROUPS, len(groups), "groups")
    caption += " The table of calls has them all."
    height = 2.4 + sum(0.3 + 0.17 * len(list_genes) for list_genes in genes_by_list.values())
    figure = create_figure(caption, height)
    _draw_gene_grid(figure, means, genes_by_list, symbols)
    return figure


def _select_top_genes(upregulated: pd.DataFrame) -> list[str]:
    """Select the genes of largest fold change, taking one from each contrast in turn."""
    ranked = upregulated.sort_values("log_fold_change", ascending=False)
    rank_in_contrast = ranked.groupby(["group", "versus"]).cumcount().to_numpy()
    interleaved = ranked.iloc[rank_in_contrast.argsort(kind="stable")].drop_duplicates("gene")
    return interleaved.head(_GENES_PER_LIST).sort_index()["gene"].tolist()


def _compute_group_means(
    expression: Expression, columns: np.ndarray, batches: Groups, groups: Groups
) -> pd.DataFrame:
    """Average a subsample of cells, with a row for each gene and `(batch, group)` columns."""
    rows = np.flatnonzero((groups.codes >= 0) & (batches.codes < _MAX_BATCHES))
    rows = rows[sample_stratified(groups.codes[rows], 10_000, 200, np.random.default_rng(0))]
    keys = [batches.to_categorical()[rows], groups.to_categorical()[rows]]
    grouped = pd.DataFrame(expression.read_dense(columns, rows)).groupby(keys, observed=True)
    return grouped.mean()[grouped.size() >= _MIN_CELLS_PER_MEAN].T


def _draw_gene_grid(
    figure: Plot, means: pd.DataFrame, genes_by_list: dict[str, list[str]], symbols: pd.Series
) -> None:
    """Draw `means` with a row of panels for each gene list and a column for each batch."""
    batches = list(dict.fromkeys(batch for batch, _ in means.columns))
    grid = figure.subplots(
        len(genes_by_list),
        len(batches),
        squeeze=False,
        height_ratios=[len(list_genes) for list_genes in genes_by_list.values()],
        width_ratios=[min(means[batch].shape[1], _MAX_GROUPS) for batch in batches],
    )
    for row, (list_name, list_genes) in enumerate(genes_by_list.items()):
        for column, batch in enumerate(batches):
            axes = grid[row, column]
            panel_means = means[batch].loc[list_genes].iloc[:, :_MAX_GROUPS]
            scaled = panel_means.div(panel_means.max(axis=1).clip(lower=1e-9), axis=0)
            image = axes.imshow(
                scaled, cmap="viridis", vmin=0, vmax=1, aspect="auto", interpolation="none"
            )
            row_labels = symbols[scaled.index] if column == 0 else []
            column_labels = scaled.columns if row == len(genes_by_list) - 1 else []
            _set_tick_labels(figure, axes, row_labels, column_labels, font_size=8, rotation=90)
            prefix = f"{figure.truncate_label(list_name)}, " if column == 0 else ""
            axes.set_title(f"{prefix}in {figure.truncate_label(batch, 16)}", size=9, loc="left")
    figure.colorbar(image, ax=grid, shrink=0.4, label="Mean expression ÷ the highest group's")


def _set_tick_labels(
    figure: Plot,
    axes: Axes,
    rows: Collection[str],
    columns: Collection[str],
    font_size: float = 9,
    rotation: float = 50,
) -> None:
    row_labels = [figure.truncate_label(name) for name in rows]
    column_labels = [figure.truncate_label(name, 24) for name in columns]
    axes.set_yticks(range(len(rows)), row_labels, size=font_size)
    axes.set_xticks(
        range(len(columns)),
        column_labels,
        size=font_size,
        rotation=rotation,
        ha="right",
        va="center",
        rotation_mode="anchor",
    )
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)

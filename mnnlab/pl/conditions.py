"""Figures that compare conditions, with samples as the replicates."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from mnnlab.data.features import get_display_names
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.text import format_value, sort_naturally
from mnnlab.io.tables import parse_json_field
from mnnlab.pl.labels import draw_labels, find_inlier_range
from mnnlab.pl.style import (
    FIGURE_WIDTH,
    GRAY,
    PRINT_DPI,
    Plot,
    apply_plot_style,
    assign_colors,
    create_figure,
    create_legend_handle,
    create_single_panel,
    format_truncation_note,
    get_root_figure,
)

type Conditions = Mapping[str, Any] | pd.Series

_MAX_PANELS = 24
_MAX_LABELED_GENES = 4  # in each direction of a volcano plot
_MAX_LABELED_SAMPLES = 40
_N_HEATMAP_GENES = 12
_N_PCA_GENES = 500


@apply_plot_style()
def shares(table: pd.DataFrame) -> Plot:
    """Plot each group's proportion of the cells in each sample, by condition.

    Parameters
    ----------
    table
        Output of `compare_composition`.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for each of the first 24 groups. A star marks a significant change.
    """
    by_group = table.groupby("group", sort=False)
    caption = (
        "Each dot is a sample's share of cells, in per cent. A star marks a significant change."
    )
    figure, panels = _create_grid(
        list(by_group.groups),
        caption,
        row_height=1.7,
        n_columns=5,
        margins=(0.5, 0.25),
        footer_height=0.35,
    )
    for group, axes in panels.items():
        group_tests = by_group.get_group(group)
        by_sample = parse_json_field(group_tests["by_sample"].iloc[0])
        conditions = [format_value(condition) for condition, _ in by_sample.values()]
        proportions = [proportion for _, proportion in by_sample.values()]
        colors = assign_colors(conditions)
        controls_first = dict.fromkeys([*group_tests["control"], *colors])
        order = [condition for condition in controls_first if condition in colors]
        positions = list(map(order.index, conditions))
        point_colors = [colors[condition] for condition in conditions]
        axes.scatter(positions, 100 * np.array(proportions), 16, point_colors, linewidths=0)
        axes.set_xlim(-0.5, len(order) - 0.5)
        axes.set(xticks=[], ylim=(0, 115 * max(*proportions, 1e-4)))
        if group_tests["significant"].any():
            axes.title.set_text(f"{axes.get_title()} *")
        elif group_tests["p"].isna().all():
            axes.set_xlabel("not tested", size=8.5)
    handles = _create_legend_handles(figure, {condition: colors[condition] for condition in order})
    figure.legend(handles=handles, loc="lower center", ncols=min(len(handles), 8))
    return figure


@apply_plot_style()
def samples(sums: AnnData, conditions: Conditions, *, ax: Axes | None = None) -> Plot:
    """Plot a PCA of the samples' pseudobulk profiles, colored by condition.

    The PCA uses log2 counts per million of the 500 most variable expressed genes.

    Parameters
    ----------
    sums
        Output of `sum_counts`. The groups of each sample are added together.
    conditions
        The condition of each sample, by sample name.
    ax
        Matplotlib axes to draw on. If `None`, a figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        A scatter plot of the first two principal components.

    Raises
    ------
    InputError
        If `sums` is not an AnnData.
    """
    require_anndata(sums)
    counts = _sum_by_sample(sums)
    mean_counts = counts.mean()
    log_cpm = _compute_log_cpm(counts).loc[:, mean_counts >= min(10, mean_counts.median())]
    log_cpm = log_cpm[log_cpm.var().nlargest(_N_PCA_GENES).index]
    left_vectors, singular_values, _ = np.linalg.svd(log_cpm - log_cpm.mean(), full_matrices=False)
    coordinates = left_vectors[:, :2] * singular_values[:2]
    variance_ratios = singular_values**2 / np.square(singular_values).sum()

    caption = (
        f"Each sample's summed counts, by the {log_cpm.shape[1]} genes that vary most. Samples "
        "that lie close together are alike."
    )
    figure, axes = create_single_panel(caption, 4.8, 5.1, ax)
    sample_conditions = [format_value(conditions[sample]) for sample in log_cpm.index]
    colors = assign_colors(sample_conditions)
    point_colors = [colors[condition] for condition in sample_conditions]
    axes.scatter(coordinates[:, 0], coordinates[:, 1], 30, point_colors)
    axes.margins(0.15)
    axes.set(xlabel=f"PC 1 ({variance_ratios[0]:.0%})", ylabel=f"PC 2 ({variance_ratios[1]:.0%})")
    handles = _create_legend_handles(figure, colors)
    n_columns = 4 if max(map(len, colors)) <= 8 else 2
    axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=n_columns)
    if len(coordinates) <= _MAX_LABELED_SAMPLES:
        if ax is None:
            figure.freeze_layout()
        labels = [figure.truncate_label(sample, 18) for sample in log_cpm.index]
        draw_labels(axes, coordinates, labels, font_size=8)
    return get_root_figure(axes)


@apply_plot_style()
def volcanoes(tests: pd.DataFrame, conditions: Conditions | None = None) -> Plot:
    """Draw a volcano plot for each group and comparison.

    Without replicates there are no p-values, and the y axis shows the mean count instead.

    Parameters
    ----------
    tests
        Output of `compare_conditions`.
    conditions
        The condition of each sample, by sample name. If only some conditions were compared, pass
        it so that they get the same colors as in other figures.

    Returns
    -------
    matplotlib.figure.Figure
        At most 24 panels, with the most significant genes labeled.
    """
    has_p_values = tests["p"].notna().any()
    tests_by_panel = _split_by_panel(
        tests.dropna(subset="p" if has_p_values else "log2_fold_change")
    )
    condition_names = [*tests["treated"].unique(), *tests["control"].unique()]
    if conditions is not None:
        condition_names += map(format_value, dict(conditions).values())
    colors = assign_colors(condition_names)
    if has_p_values:
        caption = (
            "Each dot is a gene, and the higher it lies, the smaller its p-value. Significant "
            "genes are coloured, and the most significant are named."
        )
    else:
        caption = (
            "Each dot is a gene. Changes of genes with few counts, low down, are mostly noise."
        )
    figure, panels = _create_grid(
        list(tests_by_panel), caption, row_height=3.0, n_columns=3, margins=(0.65, 0.55)
    )
    figure.caption += " A triangle at the edge is a gene that lies beyond it."
    points_by_panel = {
        title: _draw_volcano(figure, axes, tests_by_panel[title], colors, has_p_values)
        for title, axes in panels.items()
    }
    for title, points in points_by_panel.items():
        is_significant = points.pop("significant").to_numpy()
        significant = points[is_significant]
        top_points = significant.groupby(significant["x"].to_numpy() > 0).head(_MAX_LABELED_GENES)
        labels = [figure.truncate_label(name, 16) for name in top_points.index]
        draw_labels(panels[title], top_points.to_numpy(), labels, 8, obstacles=points.to_numpy())
    return figure


def _draw_volcano(
    figure: Plot, axes: Axes, tests: pd.DataFrame, colors: dict[str, str], has_p_values: bool
) -> pd.DataFrame:
    """Draw the `tests` of one group and comparison, and return their points by gene and p-value."""
    tests = tests.sort_values("p")
    treated, control, comparison = tests.iloc[0][["treated", "control", "comparison"]]
    fold_changes = tests["log2_fold_change"]
    if has_p_values:
        heights = -np.log10(tests["p"].clip(lower=1e-300))
    else:
        heights = np.log10(tests["mean_count"] + 1)
    # The sides of a slope or an interaction do not stand for two conditions.
    is_pairwise = comparison == f"{treated} against {control}"
    down_color = colors[control] if is_pairwise else "#4b2d4b"
    up_color = colors[treated] if is_pairwise else "#e10f4b"
    direction_colors = np.where(fold_changes > 0, up_color, down_color)
    point_colors = np.where(tests["significant"], direction_colors, GRAY)
    x_limit = 1.1 * max(find_inlier_range(fold_changes.abs().to_numpy())[1], 1e-9)
    y_limit = 1.1 * max(find_inlier_range(heights.to_numpy())[1], 1e-9)
    positions = {"x": fold_changes.clip(-x_limit, x_limit), "y": heights.clip(upper=y_limit)}
    points = pd.DataFrame(positions).set_axis(get_display_names(tests))
    is_outlier = ((fold_changes.abs() > x_limit) | (heights > y_limit)).to_numpy()
    x, y = points[is_outlier].to_numpy().T
    axes.scatter(x, y, 20, list(point_colors[is_outlier]) or None, marker="^", linewidths=0)
    axes.set(xlim=(-1.05 * x_limit, 1.05 * x_limit), ylim=(-0.02 * y_limit, 1.05 * y_limit))
    points_by_color = {
        color: points.to_numpy()[(point_colors == color) & ~is_outlier]
        for color in (GRAY, down_color, up_color)
    }
    _draw_point_image(axes, points_by_color)

    control_label = figure.truncate_label(control, 14)
    treated_label = figure.truncate_label(treated, 14)
    x_label = "log₂ fold change"
    if is_pairwise:
        x_label = f"← {control_label} | {x_label} | {treated_label} →"
    axes.set_xlabel(x_label, size=8.5)
    axes.set_ylabel("−log₁₀ p" if has_p_values else "log₁₀ mean count")

    return points.assign(significant=tests["significant"].to_numpy(bool))


def _draw_point_image(axes: Axes, points_by_color: dict[str, np.ndarray]) -> None:
    """Draw points as one bitmap that fills `axes`, whose size and limits must be final.

    With `rasterized=True`, matplotlib would allocate and scan a whole figure for each panel.
    """
    size = (np.array(axes.bbox.size) * PRINT_DPI / axes.figure.dpi).round().astype(int)
    renderer = RendererAgg(size[0], size[1], PRINT_DPI)
    for color, points in points_by_color.items():
        x, y = (axes.transLimits.transform(points) * size).T
        dots = Line2D(
            x, y, linestyle="", color=color, marker="o", markersize=2.4, markeredgewidth=0
        )
        dots.draw(renderer)
    extent = (*axes.get_xlim(), *axes.get_ylim())
    image = np.array(renderer.buffer_rgba())
    axes.imshow(image, extent=extent, aspect="auto", interpolation="none")


@apply_plot_style()
def top_genes(
    tests: pd.DataFrame, sums: AnnData, conditions: Conditions, *, min_cells: int = 10
) -> Plot:
    """Draw heatmaps of each group's 12 most significant genes, with a column for each sample.

    Parameters
    ----------
    tests
        Output of `compare_conditions`.
    sums
        Output of `sum_counts`, for the same samples and groups.
    conditions
        The condition of each sample, by sample name.
    min_cells
        A sample with fewer cells of a group is omitted from that group's panel.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for each group and comparison with a significant gene, at most 24. Values are
        log2 counts per million, min-max scaled for each gene.

    Raises
    ------
    InputError
        If `sums` is not an AnnData.
    """
    require_anndata(sums)
    tests_by_panel = {
        title: table.nsmallest(_N_HEATMAP_GENES, "p")
        for title, table in _split_by_panel(tests[tests["significant"]]).items()
    }
    sample_conditions = pd.Series(conditions).map(format_value)
    caption = (
        f"Up to {_N_HEATMAP_GENES} genes of each group, with a column for each sample, from blue "
        "(its lowest) to red (its highest). A real change holds in most samples of a condition."
    )
    name_lengths = [
        len(name) for table in tests_by_panel.values() for name in get_display_names(table)
    ]
    margins = (0.2 + 0.08 * min(max(name_lengths, default=0), 20), 0.35)
    figure, panels = _create_grid(
        list(tests_by_panel), caption, row_height=3.2, n_columns=3, margins=margins
    )
    for title, axes in panels.items():
        top_tests = tests_by_panel[title].sort_values("log2_fold_change")
        group = top_tests["group"].iloc[0]
        is_included = (sums.obs["group"] == group) & (sums.obs["cells"] >= min_cells)
        counts = _sum_by_sample(sums[is_included])
        _draw_sample_heatmap(figure, axes, top_tests, counts, sample_conditions)
    return figure


def _draw_sample_heatmap(
    figure: Plot, axes: Axes, tests: pd.DataFrame, counts: pd.DataFrame, conditions: pd.Series
) -> None:
    """Draw the genes of `tests` in the samples of `counts`, which are grouped by condition."""
    treated, control = tests.iloc[0][["treated", "control"]]
    order = sort_naturally(conditions.unique()) if treated == control else [control, treated]
    sample_blocks = [counts.index[conditions[counts.index] == condition] for condition in order]
    log_cpm = _compute_log_cpm(counts).loc[np.concatenate(sample_blocks), tests["gene"]]
    scaled = (log_cpm - log_cpm.min()) / (log_cpm.max() - log_cpm.min()).clip(lower=1e-9)
    axes.imshow(scaled.T, cmap="RdBu_r", vmin=-0.15, vmax=1.15, aspect="auto", interpolation="none")

    block_sizes = np.array([len(block) for block in sample_blocks])
    block_ends = block_sizes.cumsum()
    axes.vlines(block_ends[:-1] - 0.5, -0.5, len(tests) - 0.5, "black", linewidth=1)
    gene_labels = [figure.truncate_label(name, 18) for name in get_display_names(tests)]
    axes.set_yticks(range(len(tests)), gene_labels, size=8)
    condition_labels = [figure.truncate_label(condition, 16) for condition in order]
    axes.set_xticks(block_ends - (block_sizes + 1) / 2, condition_labels, size=8)
    axes.tick_params(length=0)


def _create_grid(
    titles: list[Any],
    caption: str,
    row_height: float,
    n_columns: int,
    margins: tuple[float, float],
    footer_height: float = 0.0,
) -> tuple[Plot, dict[Any, Axes]]:
    """Create a figure with a panel for each of the first `_MAX_PANELS` titles.

    `margins` are the inches for the labels left of and below each panel. They are fixed because a
    layout engine would double the drawing time.
    """
    caption += format_truncation_note(_MAX_PANELS, len(titles))
    titles = titles[:_MAX_PANELS]
    height = max(math.ceil(len(titles) / n_columns) * row_height + footer_height, 0.3)
    figure = create_figure(caption, height)
    figure.set_layout_engine(None)
    figure.is_stackable = True
    left_margin, bottom_margin = margins
    title_height = 0.15 + 0.16 * max((str(title).count("\n") + 1 for title in titles), default=1)
    column_width = FIGURE_WIDTH / n_columns
    panel_width = column_width - left_margin - 0.15
    panel_height = row_height - bottom_margin - title_height
    scale = np.array([FIGURE_WIDTH, height] * 2)
    panels = {}
    for index, title in enumerate(titles):
        row, column = divmod(index, n_columns)
        left = column * column_width
        bottom = height - (row + 1) * row_height
        rectangle = [left + left_margin, bottom + bottom_margin, panel_width, panel_height]
        axes = figure.add_axes(tuple(rectangle / scale))
        cell = [left, bottom, column_width, row_height]
        figure.panel_boxes[axes] = Bbox.from_bounds(*cell / scale)
        lines = [figure.truncate_label(line, 120 // n_columns) for line in str(title).split("\n")]
        center = (column_width / 2 + 0.1 - left_margin) / panel_width
        axes.set_title("\n".join(lines), size=9.5, x=center, y=1)
        panels[title] = axes
    return figure, panels


def _split_by_panel(tests: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split `tests` by group and comparison, keyed by panel title."""
    titles = tests["group"] + "\n" + tests["comparison"].str.replace(", in ", "\nin ")
    return dict(list(tests.groupby(titles, sort=False)))


def _create_legend_handles(figure: Plot, colors: dict[str, str]) -> list[Line2D]:
    return [
        create_legend_handle(figure.truncate_label(name), color) for name, color in colors.items()
    ]


def _sum_by_sample(pseudobulk: AnnData) -> pd.DataFrame:
    return pseudobulk.to_df().groupby(pseudobulk.obs["sample"].astype(str)).sum()


def _compute_log_cpm(counts: pd.DataFrame) -> pd.DataFrame:
    return np.log2(1 + 1e6 * counts.div(counts.sum(axis=1).clip(lower=1), axis=0))

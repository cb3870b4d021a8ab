"""Blocks of UMAP panels, each with one legend or color bar."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D

from mnnlab.data.groups import Groups
from mnnlab.data.text import sort_naturally
from mnnlab.pl.labels import draw_labels, find_inlier_range
from mnnlab.pl.style import (
    FIGURE_WIDTH,
    GRAY,
    MAX_DISTINCT_COLORS,
    PALETTE,
    PRINT_DPI,
    Plot,
    apply_plot_style,
    create_legend_handle,
    get_palette_color,
    get_root_figure,
)

# This group is black and on top. Its tag is "?", since a number could be mistaken for a cluster's.
DOUBTED_LABEL = "? doubted"

_PANEL_PIXELS = 1050  # two panels across a journal page are then 300 dpi
_MAX_LEGEND_ENTRIES = 60
_MAX_WRITTEN_NAMES = 20
_LEGEND_ROW_INCHES = 0.2
_TITLE_INCHES = 0.3
# "cluster 3" has the tag "3". A query cluster, "Q3" or "Q3: T cell", has the tag "Q3".
_CLUSTER_NAME_PATTERN = re.compile(
    r"(?:(?!Q\d)[A-Za-z]+[ _]?)?(Q\d{1,3}(?=$|: )|\d{1,3}$)(?:: .*)?"
)


class Coloring(NamedTuple):
    """The values that color a block of panels, which share one legend or color bar."""

    values: Groups | Mapping[str, np.ndarray]
    """Groups, or a number for each cell by panel title."""
    title: str = ""
    numbered: bool = False
    """Whether to write each group's number on it, so that color is not the only cue."""
    color_indices: Mapping[str, int] | None = None
    """The palette index of each group, by name. If `None`, groups are in natural order."""
    has_legend: bool = True
    writes_names: bool = False
    """Whether to write names instead of numbers, if the groups are few and not yet numbered."""


class _Grid(NamedTuple):
    """The geometry of a block, in inches. A layout engine would double the time of a redraw."""

    n_panels: int
    footer_height: float
    width: float

    @property
    def n_columns(self) -> int:
        if self.width < FIGURE_WIDTH:
            return 1
        return 5 if self.n_panels > 12 else min(max(self.n_panels, 2), 4)

    @property
    def n_rows(self) -> int:
        return math.ceil(self.n_panels / self.n_columns)

    @property
    def panel_height(self) -> float:
        return min(0.97 * self.width / self.n_columns, 4.3)

    @property
    def height(self) -> float:
        return self.n_rows * (self.panel_height + _TITLE_INCHES) + self.footer_height

    def get_panel_rectangle(self, index: int) -> tuple[float, float, float, float]:
        """Return the left, bottom, width and height of panel `index`, as fractions of the block."""
        row, column = divmod(index, self.n_columns)
        indent = max(self.n_columns - self.n_panels, 0) / 2  # centers a panel over its legend
        left = (column + indent + 0.015) / self.n_columns
        row_height = self.panel_height + _TITLE_INCHES
        bottom = (self.footer_height + (self.n_rows - 1 - row) * row_height) / self.height
        return left, bottom, 0.97 / self.n_columns, self.panel_height / self.height


class _Legend(NamedTuple):
    handles: list[Line2D]
    n_columns: int

    @property
    def height(self) -> float:
        n_rows = math.ceil(len(self.handles) / self.n_columns) if self.handles else 2
        return 0.4 + _LEGEND_ROW_INCHES * n_rows


@apply_plot_style()
def draw_umap_panels(
    layouts: Mapping[str, np.ndarray],
    colorings: Sequence[Coloring],
    *,
    highlights: Mapping[str, np.ndarray | None] | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Draw a block of panels for each coloring, with a panel for each layout of the same cells.

    Parameters
    ----------
    layouts
        Coordinates of shape `(n_cells, 2)`, by panel title.
    colorings
        The values to color by. Blocks of one panel are drawn two to a row.
    highlights
        Mask of the cells to draw in color and on top, by panel title.
    ax
        Matplotlib axes to draw a single panel on.
    """
    figure = Plot()
    figure.is_stackable = True
    figure.caption = "Each dot is a cell, near the cells most like it."
    positions = {}
    n_outliers = 0
    for name, coordinates in layouts.items():
        positions[name], is_outlier = _scale_to_unit_square(coordinates)
        n_outliers = max(n_outliers, is_outlier.sum())
    if n_outliers:
        figure.caption += f" Distant cells ({n_outliers:,}) are drawn at the edge."

    n_columns = 2 if len(layouts) == 1 and len(colorings) > 1 else 1
    width = FIGURE_WIDTH / n_columns
    colorings = [_assign_color_indices(coloring) for coloring in colorings]
    legends = [_build_legend(figure, coloring, width) for coloring in colorings]
    grids = []
    for start in range(0, len(colorings), n_columns):
        footer_height = max(legend.height for legend in legends[start : start + n_columns])
        grids.append(_Grid(len(layouts), footer_height if colorings[0].has_legend else 0.1, width))
    heights = [grid.height for grid in grids]
    figure.set_size_inches(FIGURE_WIDTH, sum(heights))
    cells = figure.add_gridspec(len(grids), n_columns, height_ratios=heights)

    for index, (coloring, legend) in enumerate(zip(colorings, legends, strict=True)):
        block = figure.add_subfigure(cells[index]) if len(colorings) > 1 else figure
        grid = grids[index // n_columns]
        panels = {
            name: ax or block.add_axes(grid.get_panel_rectangle(panel_index))
            for panel_index, name in enumerate(layouts)
        }
        title = figure.truncate_label(_get_legend_title(coloring), int(12 * width))
        if isinstance(coloring.values, Groups):
            if coloring.has_legend:
                _draw_legend(block, ax, grid, legend, title)
            cell_colors = dict.fromkeys(layouts, _get_cell_colors(coloring))
        else:
            scale = _build_color_scale(np.concatenate(list(coloring.values.values())))
            _draw_color_bar(block, ax, grid, scale, title)
            cell_colors = {
                name: scale.to_rgba(np.ma.masked_invalid(values))
                for name, values in coloring.values.items()
            }
        is_large = grid.n_columns <= 2
        n_pixels = _PANEL_PIXELS if is_large else round(PRINT_DPI * grid.panel_height)
        for name, axes in panels.items():
            highlight = (highlights or {}).get(name)
            image = _render_points(positions[name], cell_colors[name], highlight, n_pixels)
            axes.imshow(image, extent=(0, 1, 0, 1), origin="lower", interpolation="none")
            panel_title = f"{name}: {coloring.title}" if n_columns > 1 else name
            axes.set_title(figure.truncate_label(panel_title, int(10 * grid.panel_height) + 2), y=1)
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color=GRAY)
            if coloring.numbered:
                _draw_group_tags(
                    figure, axes, positions[name], coloring, highlight, 9 if is_large else 7
                )
    return get_root_figure(ax) if ax else figure


def _assign_color_indices(coloring: Coloring) -> Coloring:
    """Return `coloring` with the palette index of each of its groups, in the legend's order.

    If the legend cannot list them all, they stay in order of size, so that it lists the largest.
    """
    if not isinstance(coloring.values, Groups):
        return coloring._replace(numbered=False)
    names = list(coloring.values.names)
    if len(names) <= _MAX_LEGEND_ENTRIES:
        names = sorted(sort_naturally(names), key=lambda name: name == DOUBTED_LABEL)
    indices = coloring.color_indices or {}
    if not indices.keys() >= set(names):
        indices = {name: index for index, name in enumerate(names)}
    if len(names) <= _MAX_LEGEND_ENTRIES:
        names.sort(key=lambda name: (name == DOUBTED_LABEL, indices[name]))
    are_names_legible = len(names) <= _MAX_WRITTEN_NAMES and not _parse_cluster_numbers(names)
    return coloring._replace(
        color_indices={name: indices[name] for name in names},
        writes_names=coloring.writes_names and are_names_legible,
    )


def _get_group_color(name: str, color_indices: Mapping[str, int]) -> str:
    return "black" if name == DOUBTED_LABEL else get_palette_color(color_indices[name])


def _get_cell_colors(coloring: Coloring) -> np.ndarray:
    groups = coloring.values
    assert isinstance(groups, Groups)
    indices = coloring.color_indices or {}
    colors = [_get_group_color(name, indices) for name in groups.names]
    return to_rgba_array([*colors, GRAY])[groups.codes]  # the code -1 selects the last color


def _parse_cluster_numbers(names: Iterable[str]) -> dict[str, str]:
    """Return the number in each of `names`, or nothing unless all have a distinct one."""
    names = [name for name in names if name != DOUBTED_LABEL]
    numbers = {name: match[1] for name in names if (match := _CLUSTER_NAME_PATTERN.fullmatch(name))}
    return numbers if len(set(numbers.values())) == len(names) else {}


def _assign_group_tags(color_indices: Mapping[str, int]) -> dict[str, str]:
    """Return the text to write on each group that the legend lists, by name."""
    tags = {name: str(index + 1) for name, index in color_indices.items()}
    # Clusters are numbered already, and a second numbering would contradict the first.
    tags |= _parse_cluster_numbers(color_indices)
    if DOUBTED_LABEL in tags:
        tags[DOUBTED_LABEL] = "?"
    return dict(list(tags.items())[:_MAX_LEGEND_ENTRIES])


def _get_legend_title(coloring: Coloring) -> str:
    n_groups = len(coloring.color_indices or {})
    if n_groups <= _MAX_LEGEND_ENTRIES:
        return coloring.title
    note = f"{_MAX_LEGEND_ENTRIES} of {n_groups:,}; colours repeat every {len(PALETTE)}"
    return f"{coloring.title} ({note})"


def _build_legend(figure: Plot, coloring: Coloring, width: float) -> _Legend:
    """Build the entries of a legend that is `width` inches wide. Numbers have none."""
    if not isinstance(coloring.values, Groups) or not coloring.has_legend:
        return _Legend([], 1)
    indices = coloring.color_indices or {}
    has_number_tags = coloring.numbered and not coloring.writes_names
    needs_numbers = has_number_tags and not _parse_cluster_numbers(indices)
    handles = []
    for name, tag in _assign_group_tags(indices).items():
        label = figure.truncate_label(name)
        if needs_numbers and name != DOUBTED_LABEL:
            label = f"{tag}  {label}"
        handles.append(create_legend_handle(label, _get_group_color(name, indices), marker_size=7))
    if (coloring.values.codes < 0).any():
        handles.append(create_legend_handle("no label", GRAY, marker_size=7))
    max_label_length = max((len(str(handle.get_label())) for handle in handles), default=0)
    return _Legend(handles, int(np.clip(12.5 * width // (6 + max_label_length), 1, 10)))


def _draw_legend(
    block: FigureBase, ax: Axes | None, grid: _Grid, legend: _Legend, title: str
) -> None:
    """Draw the legend below the panels, or to the right of the user's `ax`."""
    placement: dict[str, Any]
    if ax is None:
        anchor = (0.5, grid.footer_height / grid.height)
        placement = {"loc": "upper center", "bbox_to_anchor": anchor, "ncols": legend.n_columns}
    else:
        placement = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    (ax or block).legend(
        handles=legend.handles,
        title=title,
        handlelength=1,
        handletextpad=0.1,
        columnspacing=1.0,
        labelspacing=0.35,
        **placement,
    )


def _draw_color_bar(
    block: FigureBase, ax: Axes | None, grid: _Grid, scale: ScalarMappable, title: str
) -> None:
    if ax is None:
        width = 3.6 / grid.width
        bottom = (grid.footer_height - 0.25) / grid.height
        bar_axes = block.add_axes(((1 - width) / 2, bottom, width, 0.13 / grid.height))
        block.colorbar(scale, cax=bar_axes, orientation="horizontal", label=title)
    else:
        get_root_figure(ax).colorbar(scale, ax=ax, orientation="horizontal", label=title)


def _build_color_scale(values: np.ndarray) -> ScalarMappable:
    """Scale from the minimum to the 99.5th percentile, or to the maximum if those are equal."""
    finite = values[np.isfinite(values)]
    lower = finite.min() if len(finite) else 0
    upper = np.quantile(finite, 0.995) if len(finite) else 1
    if upper <= lower:
        upper = max(finite.max(initial=lower), lower + 1e-6)
    return ScalarMappable(Normalize(lower, upper), colormaps["viridis"].with_extremes(bad=GRAY))


def _scale_to_unit_square(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions, with outliers moved to the edge, and the mask of those outliers."""
    lower, upper = np.transpose([find_inlier_range(values) for values in coordinates.T])
    positions = 0.5 + 0.93 * (coordinates - (lower + upper) / 2) / max((upper - lower).max(), 1e-9)
    clipped = positions.clip(0.012, 0.988)
    return clipped, (clipped != positions).any(axis=1)


def _render_points(
    positions: np.ndarray, colors: np.ndarray, highlight: np.ndarray | None, n_pixels: int
) -> np.ndarray:
    """Rasterize discs at `positions` in the unit square to shape `(n_pixels, n_pixels, 4)`."""
    # A shuffled order keeps one batch from covering the rest.
    order = np.random.default_rng(0).permutation(len(positions))
    is_doubted = ~colors[order, :3].any(axis=1)  # only they are black
    order = order[np.argsort(is_doubted, kind="stable")]
    if highlight is not None:
        colors = np.where(highlight[:, None], colors, to_rgba_array(GRAY))
        order = order[np.argsort(highlight[order], kind="stable")]
    relative_radius = np.clip(0.2 / np.sqrt(len(positions)), 0.002, 0.008)
    # Points keep their size in a smaller panel, unless they would reach beyond its margin.
    radius = min(relative_radius * _PANEL_PIXELS, 0.008 * n_pixels)
    dy, dx = np.mgrid[-9:10, -9:10]
    disc_offsets = (dy * n_pixels + dx)[dx**2 + dy**2 <= radius**2]
    x, y = (positions[order] * n_pixels).astype(int).T
    covered_pixels = ((y * n_pixels + x)[:, None] + disc_offsets).ravel()
    # Each pixel takes the last point that covers it. The index -1 selects the white background.
    top_points = np.full(n_pixels**2, -1, np.int32)
    point_indices = np.arange(len(order), dtype=np.int32)
    np.maximum.at(top_points, covered_pixels, point_indices.repeat(len(disc_offsets)))
    color_table = (255 * np.vstack([colors[order], [1, 1, 1, 1]])).astype(np.uint8)
    return color_table.take(top_points, axis=0).reshape(n_pixels, n_pixels, 4)


def _are_groups_mixed(positions: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether position predicts a cell's group less than half as well as it could."""
    n_bins = 16
    x, y = (positions[codes >= 0] * n_bins).astype(int).T
    counts = np.zeros((n_bins**2, max(codes.max(initial=0), 0) + 1))
    np.add.at(counts, (x * n_bins + y, codes[codes >= 0]), 1)
    n_correct_by_chance = counts.sum(axis=0).max()
    return counts.max(axis=1).sum() < (n_correct_by_chance + counts.sum()) / 2


def _draw_group_tags(
    figure: Plot,
    axes: Axes,
    positions: np.ndarray,
    coloring: Coloring,
    highlight: np.ndarray | None,
    font_size: float,
) -> None:
    """Write each group's tag on its cells, or on those of them in `highlight`."""
    groups = coloring.values
    assert isinstance(groups, Groups)
    codes = groups.codes if highlight is None else np.where(highlight, groups.codes, -1)
    if len(groups) <= MAX_DISTINCT_COLORS and _are_groups_mixed(positions, codes):
        return  # as conditions often are; a tag would mark an arbitrary position
    points = []
    tags = []
    for name, tag in _assign_group_tags(coloring.color_indices or {}).items():
        group_positions = positions[codes == groups.names.index(name)]
        if len(group_positions):
            # Use the cell nearest the median: the median of a split group lies in empty space.
            distances = np.abs(group_positions - np.median(group_positions, axis=0)).sum(axis=1)
            # The offset keeps a tag from hiding a small group.
            points.append(np.minimum(group_positions[distances.argmin()] + 0.025, 0.99))
            tags.append(figure.truncate_label(name) if coloring.writes_names else tag)
    box = {"boxstyle": "square,pad=0.15", "facecolor": "white", "alpha": 0.85, "linewidth": 0}
    draw_labels(axes, np.array(points), tags, font_size, may_cover_points=True, bbox=box)

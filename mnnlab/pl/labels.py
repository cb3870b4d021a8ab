"""Label points without overlaps, and choose axis limits that ignore outliers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

_PADDING_POINTS = 2.0
_OBSTACLE_POINTS = 4.0  # obstacles are merged on a grid of this spacing
_LINE_SAMPLES = np.linspace(0.15, 0.85, 5)  # fractions of a line, tested for crossing a label
_N_RINGS = 16
_N_DIRECTIONS = 16
_MAX_OUTLIER_FRACTION = 0.005
_LEADER_LINE = {
    "arrowstyle": "-",
    "color": "#55616f",
    "linewidth": 0.6,
    "patchA": None,
    "shrinkA": 0,
    "shrinkB": 0,
}


def find_inlier_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range of `values` without the few that a wide gap separates from the rest.

    A gap is wide if it exceeds half the range of the values on its inner side.
    """
    ordered = np.sort(values)
    n_candidates = int(np.ceil(_MAX_OUTLIER_FRACTION * len(ordered)))
    lower = n_candidates
    upper = len(ordered) - 1 - n_candidates
    if upper - lower < 10 or ordered[upper] == ordered[lower]:
        return ordered[0], ordered[-1]
    while True:
        max_gap = (ordered[upper] - ordered[lower]) / 2
        if upper + 1 < len(ordered) and ordered[upper + 1] - ordered[upper] <= max_gap:
            upper += 1
        elif lower > 0 and ordered[lower] - ordered[lower - 1] <= max_gap:
            lower -= 1
        else:
            return ordered[lower], ordered[upper]


def draw_labels(
    axes: Axes,
    points: np.ndarray,
    labels: Sequence[str],
    font_size: float,
    *,
    may_cover_points: bool = False,
    obstacles: np.ndarray | None = None,
    **text_options: Any,
) -> None:
    """Write each label at the nearest free position to its point, joined to it by a line.

    `points` are in data coordinates, and the limits and size of `axes` must be final. With
    `may_cover_points`, a label is centered on its point if possible, and then has no line.
    `obstacles` are further points, which a label covers only to stay near its own.
    """
    if not len(labels):
        return
    axes.apply_aspect()
    points_per_pixel = 72 / axes.figure.dpi
    to_points = axes.transData + Affine2D().translate(-axes.bbox.x0, -axes.bbox.y0).scale(
        points_per_pixel
    )
    anchors = to_points.transform(points)
    obstacles = np.empty((0, 2)) if obstacles is None else to_points.transform(obstacles)
    grid_points = pd.DataFrame((obstacles / _OBSTACLE_POINTS).round()).drop_duplicates()
    obstacles = grid_points.to_numpy() * _OBSTACLE_POINTS
    axes_size = np.array(axes.bbox.size) * points_per_pixel
    angles = np.pi / 2 + np.linspace(0, 2 * np.pi, _N_DIRECTIONS, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    radii = font_size * (0.6 + 0.7 * np.arange(_N_RINGS))
    font = FontProperties(size=font_size)

    # Occupied rectangles, as centers and half sizes.
    centers = np.empty((0, 2)) if may_cover_points else anchors
    n_anchors = len(centers)
    half_sizes = np.full(centers.shape, _PADDING_POINTS)
    for point, anchor, label in zip(points, anchors, labels, strict=True):
        width = text_to_path.get_text_width_height_descent(label, font, ismath=False)[0]
        half_size = np.array([width, font_size]) / 2 + _PADDING_POINTS
        offsets = (directions * (radii[:, None, None] + half_size)).reshape(-1, 2)
        if may_cover_points:
            offsets = np.vstack([[0, 0], offsets])
        candidates = anchor + offsets
        overlaps = _sum_overlap_areas(candidates, centers, half_size + half_sizes)
        is_outside = ((candidates < half_size) | (candidates > axes_size - half_size)).any(axis=1)
        n_covered = _count_covering_boxes(candidates, obstacles, half_size)
        lines = anchor + _LINE_SAMPLES[:, None, None] * offsets
        n_crossings = _count_covering_boxes(lines, centers[n_anchors:], half_sizes[n_anchors:])
        costs = np.hypot(*offsets.T) + font_size * (n_covered + 3 * n_crossings.sum(axis=0))
        offset = offsets[np.lexsort((costs, overlaps, is_outside))[0]]
        obstacles = np.vstack([obstacles, anchor + _LINE_SAMPLES[:, None] * offset])
        centers = np.vstack([centers, anchor + offset])
        half_sizes = np.vstack([half_sizes, half_size])
        axes.annotate(
            label,
            tuple(point),
            tuple(offset),
            textcoords="offset points",
            size=font_size,
            ha="center",
            va="center",
            in_layout=False,
            arrowprops=_describe_leader_line(offset, half_size) if offset.any() else None,
            **text_options,
        )


def _measure_depths(
    points: np.ndarray, centers: np.ndarray, half_sizes: np.ndarray
) -> list[np.ndarray]:
    """Return, for x and for y, how far each point is inside each box. Outside, it is negative."""
    # NumPy is several times slower if the two coordinates are the last axis of one array.
    return [
        half_sizes[..., axis] - np.abs(points[..., axis, None] - centers[:, axis])
        for axis in (0, 1)
    ]


def _sum_overlap_areas(
    points: np.ndarray, centers: np.ndarray, half_sizes: np.ndarray
) -> np.ndarray:
    x_depths, y_depths = _measure_depths(points, centers, half_sizes)
    return (x_depths.clip(min=0) * y_depths.clip(min=0)).sum(axis=-1)


def _count_covering_boxes(
    points: np.ndarray, centers: np.ndarray, half_sizes: np.ndarray
) -> np.ndarray:
    x_depths, y_depths = _measure_depths(points, centers, half_sizes)
    return np.count_nonzero((x_depths > 0) & (y_depths > 0), axis=-1)


def _describe_leader_line(offset: np.ndarray, half_size: np.ndarray) -> dict[str, Any]:
    """Return `arrowprops` for a line that starts at the label's edge nearest to its point."""
    start = (0.5 - offset / (2 * half_size)).clip(0, 1)
    return _LEADER_LINE | {"relpos": tuple(start)}

"""UMAP layout in torch. umap-learn would spend ten seconds on compilation in every new kernel."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.csr import repeat_by_entry
from mnnlab.core.device import to_float_tensor, to_index_tensor
from mnnlab.core.graph import build_fuzzy_graph
from mnnlab.core.knn import find_knn_excluding_self
from mnnlab.core.pca import compute_pca_scores
from mnnlab.core.progress import track_progress
from mnnlab.core.self_neighbors import find_self_neighbors

# Parameters of the curve 1 / (1 + a·d²ᵇ) that UMAP fits for min_dist=0.3.
_CURVE_A = 0.992
_CURVE_B = 1.122
# As in umap-learn, an edge pulls both of its cells and has five negative samples.
_ATTRACTION_WEIGHT = 2
_REPULSION_WEIGHT = 5
# Each epoch averages a cell's gradients over this many edges and negative samples.
_EDGES_PER_CELL = 6
_NEGATIVE_SAMPLES_PER_CELL = 20
_N_EDGE_SAMPLES = 16
_N_EPOCHS = 120
_INITIAL_LEARNING_RATE = 2
_MAX_GRADIENT = 4

# One tensor for each of the two coordinates.
type _Axes = list[Tensor]


def embed_points(points: Tensor, rng: np.random.Generator, n_neighbors: int = 15) -> Tensor:
    """Compute UMAP coordinates of shape `(n_points, 2)`. `n_neighbors` counts the point itself."""
    neighbors = find_knn_excluding_self(
        points, n_neighbors - 1, search=lambda query, _, k: find_self_neighbors(query, k)
    )
    return optimize_layout(build_fuzzy_graph(neighbors), points, rng)


def optimize_layout(graph: sp.csr_array, points: Tensor, rng: np.random.Generator) -> Tensor:
    """Lay out a symmetric connectivity `graph`, starting from the first two PCs of `points`."""
    coordinates = _initialize_coordinates(points, rng)
    edge_samples = torch.from_numpy(_sample_edges(graph)).to(points.device)
    sample_order = rng.permutation(_N_EDGE_SAMPLES)
    for epoch in track_progress(range(_N_EPOCHS), "UMAP"):
        tails = edge_samples[sample_order[epoch % _N_EDGE_SAMPLES]]
        attractions = _compute_attraction(coordinates, tails)
        repulsions = _compute_repulsion(coordinates, rng)
        # Quadratic decay leaves more epochs for the small steps that order nearby cells.
        learning_rate = _INITIAL_LEARNING_RATE * (1 - epoch / _N_EPOCHS) ** 2
        attraction_step = learning_rate * _ATTRACTION_WEIGHT / _EDGES_PER_CELL
        repulsion_step = learning_rate * _REPULSION_WEIGHT / _NEGATIVE_SAMPLES_PER_CELL
        for axis, attraction, repulsion in zip(coordinates, attractions, repulsions, strict=True):
            axis.add_(attraction, alpha=attraction_step).add_(repulsion, alpha=repulsion_step)
    return torch.stack(coordinates, dim=1)


def _sample_edges(graph: sp.csr_array) -> np.ndarray:
    """Sample each cell's neighbors in proportion to their weights, by systematic sampling.

    The result has shape `(_N_EDGE_SAMPLES, _EDGES_PER_CELL, n_cells)`. With the same number of
    edges for every cell, an epoch needs only dense operations, and a hub does not overshoot.
    """
    n_draws = _N_EDGE_SAMPLES * _EDGES_PER_CELL
    is_isolated = graph.sum(axis=1) == 0
    if is_isolated.any():
        graph = graph + sp.diags_array(is_isolated.astype(np.float32), format="csr")
    probabilities = graph.data / repeat_by_entry(graph, graph.sum(axis=1, dtype=float))
    draw_ends = np.rint(n_draws * probabilities.cumsum()).astype(int)
    tails = np.repeat(graph.indices.astype(np.int32), np.diff(draw_ends, prepend=0))
    return np.ascontiguousarray(tails.reshape(-1, _EDGES_PER_CELL, _N_EDGE_SAMPLES).T)


def _initialize_coordinates(points: Tensor, rng: np.random.Generator) -> _Axes:
    """Return the rescaled first two PCs of `points`, with jitter."""
    coordinates = to_float_tensor(rng.normal(0, 1e-3, (len(points), 2)), points.device)
    scores = compute_pca_scores(points, 2)
    coordinates[:, : scores.shape[1]] += 4 * scores / scores.std().clamp(min=1e-12)
    return list(coordinates.T.contiguous())


def _compute_attraction(coordinates: _Axes, tails: Tensor) -> _Axes:
    """Sum the attractive gradients of each cell's edges to its column of `tails`."""
    offsets = [axis - axis.index_select(0, tails.flatten()).view_as(tails) for axis in coordinates]
    squared_distances, curve_terms = _compute_distance_terms(*offsets)
    coefficients = curve_terms.div_(squared_distances.mul_(curve_terms + 1)).mul_(-2 * _CURVE_B)
    gradients = _compute_clipped_gradients_(offsets, coefficients)
    return [gradient.sum(dim=0) for gradient in gradients]


def _compute_repulsion(coordinates: _Axes, rng: np.random.Generator) -> _Axes:
    """Sum the repulsive gradients from random negative samples, for each cell."""
    n_cells = len(coordinates[0])
    # Overlapping windows of one random draw give each cell different negative samples.
    random_rows = rng.integers(n_cells, size=n_cells + _NEGATIVE_SAMPLES_PER_CELL - 1)
    negatives = to_index_tensor(random_rows, coordinates[0].device)
    offsets = [axis - axis.index_select(0, negatives).unfold(0, n_cells, 1) for axis in coordinates]
    squared_distances, curve_terms = _compute_distance_terms(*offsets)
    denominators = curve_terms.add_(1).mul_(squared_distances.add_(1e-3))
    gradients = _compute_clipped_gradients_(offsets, denominators.reciprocal_().mul_(2 * _CURVE_B))
    return [gradient.sum(dim=0) for gradient in gradients]


def _compute_distance_terms(dx: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Return d² and a·d²ᵇ for the offsets `dx` and `dy`."""
    squared_distances = (dx * dx).addcmul_(dy, dy).clamp_(min=1e-9)
    return squared_distances, squared_distances.log().mul_(_CURVE_B).exp_().mul_(_CURVE_A)


def _compute_clipped_gradients_(offsets: _Axes, coefficients: Tensor) -> _Axes:
    """Multiply `offsets` by `coefficients` and clip them, in place."""
    return [offset.mul_(coefficients).clamp_(-_MAX_GRADIENT, _MAX_GRADIENT) for offset in offsets]

"""Nearest neighbors in either form of a run's output, an embedding or a graph."""

from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from mnnlab.core.device import to_float_tensor, to_numpy
from mnnlab.core.knn import find_knn_excluding_self

N_NEIGHBORS = 15


def find_neighbor_indices(
    values: Any, device: torch.device, rows: np.ndarray | None = None
) -> np.ndarray:
    """Find each cell's `N_NEIGHBORS` neighbors in the embedding or graph `values`.

    If `rows` is not None, only those cells are searched, and the result indexes `rows`.
    """
    if sp.issparse(values):
        return _find_strongest_edges(values if rows is None else values[rows][:, rows])
    points = to_float_tensor(values if rows is None else values[rows], device)
    return to_numpy(find_knn_excluding_self(points, N_NEIGHBORS).indices)


def _find_strongest_edges(graph: sp.csr_matrix) -> np.ndarray:
    """Order each cell's edges by weight, repeating them if too few. An isolate lists itself."""
    neighbors = []
    for row, (start, stop) in enumerate(pairwise(graph.indptr)):
        targets = graph.indices[start:stop][np.argsort(-graph.data[start:stop])]
        neighbors.append(np.resize(targets if len(targets) else row, N_NEIGHBORS))
    return np.array(neighbors)

"""Predict the labels of query cells by a weighted vote of their neighbors in a reference."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.device import make_row_slices, to_index_tensor, to_numpy
from mnnlab.core.groups import sum_weights_by_code
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.core.sampling import sample_stratified
from mnnlab.data.groups import Groups

REFERENCE_SAMPLE_SIZE = 20_000
_MIN_CELLS_PER_LABEL = 200
_NEIGHBOR_COUNT = 20
_BANDWIDTH_NEIGHBOR_COUNT = 5


def sample_labeled_cells(label_codes: np.ndarray, size: int = REFERENCE_SAMPLE_SIZE) -> np.ndarray:
    """Return a deterministic stratified sample of the rows whose `label_codes` are not -1."""
    rows = np.flatnonzero(label_codes >= 0)
    rng = np.random.default_rng(0)
    return rows[sample_stratified(label_codes[rows], size, _MIN_CELLS_PER_LABEL, rng)]


def compute_label_scores(reference: Tensor, query: Tensor, labels: Groups) -> np.ndarray:
    """Return the (n_query_cells, n_labels) fractions of the votes. Rare labels are upweighted.

    `reference` has only cells with `labels`. Both tensors are centered on the whole reference.
    """
    device = query.device
    n_labels = len(labels)
    codes = to_index_tensor(labels.codes, device)
    reference = normalize(reference)
    query = normalize(query)
    label_weights = torch.bincount(codes, minlength=n_labels).clamp(min=1).rsqrt()
    neighbors = find_coarse_knn_indices(query, reference, _NEIGHBOR_COUNT)
    scores = []
    for rows in make_row_slices(len(query), _NEIGHBOR_COUNT * query.shape[1] + n_labels, device):
        cosines = (reference[neighbors[rows]] @ query[rows, :, None])[..., 0]
        squared_distances = (2 - 2 * cosines).clamp(min=1e-6)
        bandwidths = squared_distances[:, :_BANDWIDTH_NEIGHBOR_COUNT].mean(dim=1, keepdim=True)
        weights = torch.softmax(-2 * squared_distances / bandwidths, dim=1)
        votes = sum_weights_by_code(codes[neighbors[rows]], weights, n_labels)
        scores.append(normalize(votes * label_weights, p=1))
    return to_numpy(torch.cat(scores))

"""Within-batch neighborhoods, and majority voting of cell type labels over them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot

from mnnlab.core.groups import build_contingency_table
from mnnlab.core.knn import find_knn
from mnnlab.core.parallel import map_parallel

_N_NEIGHBORS = 8
_MIN_ENRICHMENT = 3


def find_within_batch_neighbors(
    points: Tensor, rows_by_batch: list[Tensor], stride: int = 1
) -> Tensor:
    """Find the cosine neighbors in its batch, itself included, of every `stride`-th cell."""

    def search_batch(rows: Tensor) -> Tensor:
        centered = points[rows] - points[rows].mean(dim=0)
        # A small batch repeats a few neighbors, because more would come from other cell types.
        k = int(np.clip(len(rows) // 10, 3, _N_NEIGHBORS))
        indices = find_cosine_knn_indices(centered[rows % stride == 0], centered, k)
        return rows[indices[:, torch.arange(_N_NEIGHBORS) % indices.shape[1]]]

    neighbors = torch.arange(len(points), device=points.device)[:, None].repeat(1, _N_NEIGHBORS)
    neighbors_by_batch = map_parallel(search_batch, rows_by_batch, points.device)
    for rows, batch_neighbors in zip(rows_by_batch, neighbors_by_batch, strict=True):
        neighbors[rows[rows % stride == 0]] = batch_neighbors
    return neighbors[::stride]


def average_over_neighbors(values: Tensor, neighbors: Tensor, n_steps: int = 1) -> Tensor:
    """Replace each row of `values` by the mean of its `neighbors`, `n_steps` times."""
    for _ in range(n_steps):
        values = embedding_bag(neighbors, values.contiguous(), mode="mean")
    return values


def find_cosine_knn_indices(query: Tensor, reference: Tensor, k: int) -> Tensor:
    """Find the indices of the `k` rows of `reference` with the highest cosine similarity."""
    return find_knn(normalize(query), normalize(reference), k).indices


def propagate_labels(label_codes: Tensor, neighbors: Tensor) -> Tensor:
    """Return the majority label within two steps of each cell, or -1 if there is none.

    This fills in missing labels (-1) and corrects scattered errors. A cell whose neighborhood has
    far fewer labels than average gets -1, because an entire cell type may be unlabeled.
    """
    votes = one_hot(label_codes + 1)[:, 1:].float()
    if votes.shape[1] == 0:
        return label_codes
    votes = average_over_neighbors(votes, neighbors, n_steps=2)
    top_votes, top_labels = votes.max(dim=1)
    labeled_fractions = votes.sum(dim=1)
    has_majority = top_votes > labeled_fractions / 2
    has_enough_labels = labeled_fractions > labeled_fractions.mean() / 4
    return torch.where(has_majority & has_enough_labels, top_labels, -1)


def is_label_enriched(label_codes: Tensor, neighbors: Tensor, batches: Tensor) -> Tensor:
    """Test whether each cell's label is far more frequent among `neighbors` than in its batch.

    A rare type loses the majority vote to an adjacent common type, but unlike labeling errors it
    is not scattered.
    """
    counts = build_contingency_table(batches, label_codes + 1)
    frequencies = normalize(counts, p=1)[batches, label_codes + 1]
    is_other = neighbors != torch.arange(len(label_codes), device=label_codes.device)[:, None]
    n_agreeing = ((label_codes[neighbors] == label_codes[:, None]) & is_other).sum(dim=1)
    return (label_codes >= 0) & (n_agreeing > _MIN_ENRICHMENT * frequencies * is_other.sum(dim=1))

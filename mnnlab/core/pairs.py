"""Mutual nearest neighbors (MNN). Pairs are int64 row indices of shape `(n_pairs, 2)`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mnnlab.core.knn import find_knn


def make_empty_pairs(device: torch.device) -> Tensor:
    return torch.empty(0, 2, dtype=torch.long, device=device)


def find_mutual_pairs(forward: Tensor, backward: Tensor) -> Tensor:
    """Find all `(a, b)` with `b in forward[a]` and `a in backward[b]`, ordered as in `forward`."""
    query_rows = torch.arange(len(forward), device=forward.device)
    is_reciprocal = backward.int()[forward] == query_rows.int()[:, None, None]
    rows, ranks = is_reciprocal.any(dim=2).nonzero(as_tuple=True)
    return torch.stack([rows, forward[rows, ranks]], dim=1)


def find_mnn_pairs(first: Tensor, second: Tensor, k: int) -> Tensor:
    """Find the rows of `first` and `second` that are among each other's `k` nearest neighbors."""
    forward = find_knn(first, second, k).indices
    backward = find_knn(second, first, k).indices
    return find_mutual_pairs(forward, backward)


def reindex_pairs(pairs: Tensor, first_rows: Tensor, second_rows: Tensor) -> Tensor:
    """Map `pairs` that index the subsets `first_rows` and `second_rows` to the original rows."""
    return torch.stack([first_rows[pairs[:, 0]], second_rows[pairs[:, 1]]], dim=1)


def iter_shared_groups(
    first_codes: Tensor, second_codes: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the row indices on both sides, for each non-negative code that occurs in both."""
    shared_codes = set(first_codes.unique().tolist()) & set(second_codes.unique().tolist())
    for code in sorted(shared_codes):
        if code >= 0:
            yield (first_codes == code).nonzero()[:, 0], (second_codes == code).nonzero()[:, 0]

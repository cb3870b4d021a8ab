"""Agreement between two partitions of the cells.

ARI and NMI are computed on the tensors' device, because each embedding needs dozens of them and
scikit-learn is slow to import.
"""

import torch
from torch import Tensor

from mnnlab.core.groups import build_contingency_table


def compute_ari(first_codes: Tensor, second_codes: Tensor) -> float:
    """Compute the adjusted Rand index of `first_codes` and `second_codes`."""
    table = build_contingency_table(first_codes, second_codes)
    joint_pairs = _count_pairs_within(table)
    first_pairs = _count_pairs_within(table.sum(dim=1))
    second_pairs = _count_pairs_within(table.sum(dim=0))
    expected_pairs = first_pairs * second_pairs / max(_count_pairs_within(table.sum()), 1)
    max_pairs = (first_pairs + second_pairs) / 2
    if max_pairs <= expected_pairs:
        return 1.0
    return (joint_pairs - expected_pairs) / (max_pairs - expected_pairs)


def compute_nmi(first_codes: Tensor, second_codes: Tensor) -> float:
    """Compute mutual information, normalized by the arithmetic mean of the two entropies."""
    joint = build_contingency_table(first_codes, second_codes) / len(first_codes)
    entropy_sum = _compute_entropy(joint.sum(dim=1)) + _compute_entropy(joint.sum(dim=0))
    if entropy_sum <= 1e-12:
        return 1.0
    return 2 * (entropy_sum - _compute_entropy(joint)) / entropy_sum


def compute_f1_score(batch_score: Tensor, type_score: Tensor) -> Tensor:
    """Compute deepMNN's harmonic mean of batch mixing and cell-type separation.

    `batch_score` and `type_score` are ARIs or silhouette widths in [-1, 1]. Their map to [0, 1] is
    fixed, so a method's score does not depend on which other methods are compared.
    """
    mixing = 1 - (batch_score + 1) / 2
    separation = (type_score + 1) / 2
    return 2 * mixing * separation / (mixing + separation)


def _count_pairs_within(group_sizes: Tensor) -> float:
    return float((group_sizes * (group_sizes - 1) / 2).sum())


def _compute_entropy(probabilities: Tensor) -> float:
    return float(torch.special.entr(probabilities).sum())

"""Permutation test for an excess of same-batch neighbors in a kNN graph."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_index_tensor, to_numpy
from mnnlab.core.groups import sum_by_group

# A smaller relative excess has no practical effect on an analysis, whatever its z-score.
_MIN_RELATIVE_EXCESS = 0.03
_MIN_Z_SCORE = 4.5


class PermutationTest(NamedTuple):
    """Counts of same-batch neighbors, per batch."""

    observed: Tensor  # (n_batches,)
    permuted: Tensor  # (n_permutations, n_batches)
    possible: Tensor  # (n_batches,): the upper bound, k times the batch size

    @property
    def effect_size(self) -> float:
        """Relative loss of batch diversity in neighborhoods.

        It is 0 under random mixing, and 1 if no cell has a neighbor from another batch. The raw
        excess would be near 0 for a hundred batches that form two separate groups.
        """
        observed = self.observed.sum().clamp(min=1)
        expected = self.permuted.mean(dim=0).sum()
        max_loss = (1 - expected / self.possible.sum()).clamp(1e-6)
        return float((1 - expected / observed) / max_loss)

    @property
    def p_value(self) -> float:
        """One-sided permutation p-value of the total count."""
        n_as_extreme = (self.permuted.sum(dim=1) >= self.observed.sum()).sum()
        return float((n_as_extreme + 1) / (len(self.permuted) + 1))

    @property
    def is_significant(self) -> bool:
        """Whether the total, or any one batch, exceeds both the z-score and the excess limit."""
        observed, permuted, possible = (_append_total(counts) for counts in self)
        expected = permuted.mean(dim=0)
        # A few permutations underestimate the variance of low counts.
        binomial_std = (expected * (1 - expected / possible.clamp(min=1)) + 1).sqrt()
        std = torch.maximum(permuted.std(dim=0), binomial_std)
        excess_scale = possible - expected
        # With many batches, the total stays low even if groups of batches are separate.
        excess_scale[-1] = torch.minimum(excess_scale[-1], expected[-1])
        threshold = torch.maximum(_MIN_Z_SCORE * std, _MIN_RELATIVE_EXCESS * excess_scale)
        return bool((observed - expected > threshold).any())


def run_permutation_test(
    neighbors: Tensor,
    batches: Tensor,
    strata: Tensor,
    n_permutations: int,
    rng: np.random.Generator,
) -> PermutationTest:
    """Count same-batch `neighbors`, for the observed and for permuted `batches`.

    Batch codes are permuted within `strata`, so that differences in composition have no effect.
    """
    n_batches = int(batches.max()) + 1
    stratum_codes = to_numpy(strata)
    flat_neighbors = neighbors.flatten()

    def count_same_batch_neighbors(batch_codes: Tensor) -> Tensor:
        neighbor_codes = batch_codes.float().index_select(0, flat_neighbors).view(neighbors.shape)
        cell_counts = neighbor_codes.eq_(batch_codes[:, None].float()).sum(dim=1)
        return sum_by_group(cell_counts, batch_codes, n_batches)

    batches_by_stratum = batches[strata.argsort(stable=True)]
    permuted_counts = []
    for _ in range(n_permutations):
        shuffled_rows = np.argsort(stratum_codes + rng.random(len(stratum_codes)))
        permuted_batches = torch.empty_like(batches)
        permuted_batches[to_index_tensor(shuffled_rows, batches.device)] = batches_by_stratum
        permuted_counts.append(count_same_batch_neighbors(permuted_batches))
    return PermutationTest(
        observed=count_same_batch_neighbors(batches),
        permuted=torch.stack(permuted_counts),
        possible=torch.bincount(batches).float() * neighbors.shape[1],
    )


def _append_total(counts: Tensor) -> Tensor:
    return torch.cat([counts, counts.sum(dim=-1, keepdim=True)], dim=-1)

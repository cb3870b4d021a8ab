"""Test for a batch effect, as opposed to a difference in cell-type composition."""

import numpy as np
import pandas as pd
import torch

from mnnlab.checks.finding import Finding
from mnnlab.core.batch_permutation_test import PermutationTest, run_permutation_test
from mnnlab.core.device import to_index_tensor
from mnnlab.metrics.pseudo_labels import LabeledSubsample

TOPIC = "Batch effect"
_N_PERMUTATIONS = 199
_N_UNSTRATIFIED_PERMUTATIONS = 20
_STRONG_EFFECT_SIZE = 0.5
_MODERATE_EFFECT_SIZE = 0.25
_MIN_SHARED_FRACTION = 0.05  # of cells whose stratum occurs in several batches
_MIN_SHIFT_AGREEMENT = 0.1
_MIN_SHIFT_CELLS = 10


def check_batch_effect(
    subsample: LabeledSubsample,
    uncorrected: np.ndarray,
    uncorrected_neighbors: np.ndarray,
    device: torch.device,
) -> Finding:
    """Compare same-batch neighbor counts with those after permuting batches within each label.

    `uncorrected` covers all cells, and `uncorrected_neighbors` those of `subsample`.
    """
    rng = np.random.default_rng(0)
    batch_codes = subsample.design.batches.codes
    stratum_codes = subsample.design.stratum_codes
    neighbors = to_index_tensor(uncorrected_neighbors, device)
    batches = to_index_tensor(batch_codes, device)
    strata = to_index_tensor(stratum_codes, device)
    test = run_permutation_test(neighbors, batches, strata, _N_PERMUTATIONS, rng)
    evidence = _describe_test(test, "populations" if subsample.has_pseudo_labels else "types")
    statistics = {"effect size": test.effect_size, "p": test.p_value, "evident": 0.0}

    is_shared = pd.Series(batch_codes).groupby(stratum_codes).transform("nunique") > 1
    if is_shared.mean() < _MIN_SHARED_FRACTION:
        unstratified_test = run_permutation_test(
            neighbors, batches, torch.zeros_like(batches), _N_UNSTRATIFIED_PERMUTATIONS, rng
        )
        if unstratified_test.is_significant:
            text = (
                "The batches lie apart, but share no population that can be recognised. So a batch "
                "effect cannot be told from a difference in cell type, and correcting may erase "
                "one. Use the uncorrected data, or add a sample that holds both."
            )
            return Finding(TOPIC, "warning", text, statistics)
    if not test.is_significant:
        return Finding(TOPIC, "good", f"No batch effect is evident: {evidence}", statistics)

    # A pseudo-label may contain subtypes whose proportions differ between batches.
    if subsample.has_pseudo_labels and test.effect_size < _STRONG_EFFECT_SIZE:
        statistics["agreement"] = _compute_shift_agreement(
            uncorrected[subsample.rows], batch_codes, stratum_codes
        )
        if statistics["agreement"] < _MIN_SHIFT_AGREEMENT:
            text = (
                "No batch effect is evident. The batches differ in their mix of cells, "
                "but no shift recurs from one population to the next."
            )
            return Finding(TOPIC, "good", text, statistics)
    text = f"There is a {_classify_strength(test.effect_size)} batch effect to correct: {evidence}"
    return Finding(TOPIC, "note", text, statistics | {"evident": 1.0})


def _describe_test(test: PermutationTest, strata_noun: str) -> str:
    observed_fraction = float(test.observed.sum() / test.possible.sum())
    expected_fraction = float(test.permuted.mean(dim=0).sum() / test.possible.sum())
    is_smallest_p_value = test.p_value <= 1 / (_N_PERMUTATIONS + 1) + 1e-9
    relation = "≤" if is_smallest_p_value else "="
    return (
        f"{observed_fraction:.1%} of a cell's neighbours are from its own batch, against "
        f"{expected_fraction:.1%} with batches shuffled within {strata_noun} (effect size "
        f"{max(test.effect_size, 0):.2f} on a scale of 0 to 1, p {relation} {test.p_value:.3f})."
    )


def _classify_strength(effect_size: float) -> str:
    if effect_size >= _STRONG_EFFECT_SIZE:
        return "strong"
    return "moderate" if effect_size >= _MODERATE_EFFECT_SIZE else "weak"


def _compute_shift_agreement(
    points: np.ndarray, batch_codes: np.ndarray, stratum_codes: np.ndarray
) -> float:
    """Average the cosine similarity of a batch's shifts in two strata, or return 1 without data.

    A technical shift recurs across strata, whereas a difference in composition does not.
    """
    cells = pd.DataFrame(points)
    residuals = cells - cells.groupby(stratum_codes).transform("mean")
    groups = (residuals / residuals.std()).groupby([batch_codes, stratum_codes])
    sizes = groups.size()
    other_batch_sizes = sizes.groupby(level=1).transform("sum") - sizes
    shifts = groups.mean()[(sizes >= _MIN_SHIFT_CELLS) & (other_batch_sizes >= _MIN_SHIFT_CELLS)]
    weighted_sum = 0.0
    total_weight = 0.0
    for _, batch_shifts in shifts.groupby(level=0):
        directions = batch_shifts.to_numpy() / np.linalg.norm(batch_shifts, axis=1, keepdims=True)
        group_sizes = sizes[batch_shifts.index].to_numpy()
        weights = np.triu(np.minimum.outer(group_sizes, group_sizes), 1)
        weighted_sum += (directions @ directions.T * weights).sum()
        total_weight += weights.sum()
    return weighted_sum / total_weight if total_weight else 1.0

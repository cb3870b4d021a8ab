"""Test whether a method alters data that has no batch effect."""

import numpy as np
import torch

from mnnlab.checks.control_experiment import ControlExperiment
from mnnlab.checks.finding import NEGATIVE_CONTROL_TOPIC, Finding, classify_level
from mnnlab.checks.neighbors import find_neighbor_indices
from mnnlab.core.device import to_index_tensor
from mnnlab.core.knn import compute_recall
from mnnlab.data.groups import Groups
from mnnlab.markers.wilcoxon import compare_groups, find_log_expression
from mnnlab.preprocess.preprocessor import Preprocessor
from mnnlab.results.result import Result

_MIN_BATCH_CELLS = 60
_MAX_FALSE_DEGS = 2


def check_random_split(
    experiment: ControlExperiment, preprocessor: Preprocessor | None, device: torch.device
) -> Finding:
    """Split the largest batch at random, and measure how much that changes its cells.

    The other batches stay in the data, so that the method still has a batch effect to correct.
    """
    rows = np.flatnonzero(experiment.batch_codes == 0)
    if len(rows) < _MIN_BATCH_CELLS:
        text = f"Not tested: it takes {_MIN_BATCH_CELLS} cells of one batch."
        return Finding(NEGATIVE_CONTROL_TOPIC, "note", text)
    split_codes = experiment.batch_codes.copy()
    split_codes[np.random.default_rng(0).permutation(rows)[::2]] = -1
    unsplit_result = experiment.result
    split_result = experiment.integrate_batches(split_codes)

    unsplit_neighbors, split_neighbors = (
        to_index_tensor(find_neighbor_indices(result.values, device, rows), device)
        for result in (unsplit_result, split_result)
    )
    changed_fraction = 1 - compute_recall(split_neighbors, unsplit_neighbors)
    statistics = {"neighbours changed": changed_fraction}
    level = classify_level(changed_fraction, note_above=0.1, warning_above=0.5)
    brief = f"{changed_fraction:.0%} of neighbours changed"
    has_log_expression = preprocessor is not None and preprocessor.expression.value_type != "scaled"
    if split_result.has_expression and has_log_expression:
        n_false_degs = _count_degs_between_halves(split_result, rows, split_codes)
        statistics["false DEGs"] = n_false_degs
        brief += f" and {n_false_degs:,} genes differed between the halves"
        if n_false_degs > _MAX_FALSE_DEGS:
            level = "warning"

    batch_name = experiment.subsample.design.batches.names[0]
    text = f"When batch {batch_name!r} was split at random, which should change nothing, {brief}."
    if level == "warning":
        text += " Test genes on uncorrected counts, and confirm clusters with another method."
    return Finding(NEGATIVE_CONTROL_TOPIC, level, text, statistics, brief)


def _count_degs_between_halves(result: Result, rows: np.ndarray, split_codes: np.ndarray) -> int:
    """Count the genes whose corrected expression differs between the codes 0 and -1 in `rows`."""
    expression = find_log_expression(result.expression(cells=rows))
    tests = compare_groups(expression, Groups.from_series(split_codes[rows]), None, [("0", "-1")])
    return int(tests["significant"].sum())

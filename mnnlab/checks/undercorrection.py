"""Find the cell types that are still divided by batch after correction."""

import numpy as np
import pandas as pd

from mnnlab.checks.finding import Finding, Level
from mnnlab.metrics.pseudo_labels import LabeledSubsample

TOPIC = "Under-correction"
_MIN_MINORITY_CELLS = 20
_MIN_MIXING = 0.5


def check_undercorrection(subsample: LabeledSubsample, corrected_neighbors: np.ndarray) -> Finding:
    """Report the labels of `subsample` whose batches mix less than half as well as they could."""
    by_label = _measure_mixing(subsample, corrected_neighbors)
    mixing = by_label["mixing"][by_label["n_minority_cells"] >= _MIN_MINORITY_CELLS]
    if mixing.empty:
        return Finding(TOPIC, "note", "Not tested: the batches share no sizeable population.")

    divided = mixing[mixing < _MIN_MIXING].sort_values()
    if divided.empty:
        text = (
            f"Batches mix in all {len(mixing)} shared populations that could be checked, "
            f"to at least {min(mixing.min(), 1):.0%} of a perfect mix."
        )
    else:
        descriptions = "; ".join(
            f"{subsample.describe_label(code)}, {value:.0%}" for code, value in divided.items()
        )
        text = (
            f"Still divided by batch, with their share of a perfect mix: {descriptions}. Look at "
            "the genes that divide them: if they are technical, try another method or a finer "
            "batch_key; if they are biological, keep this result."
        )
    is_unchecked = by_label["n_minority_cells"].between(1, _MIN_MINORITY_CELLS - 1)
    if is_unchecked.any():
        unchecked_codes = by_label.index[is_unchecked]
        names = ", ".join(repr(subsample.labels.names[code]) for code in unchecked_codes)
        text += f" Not checked, with too few cells in a second batch: {names}."
    level: Level = "good" if divided.empty else "warning"
    statistics = {"divided": len(divided), "least mixing": float(mixing.min())}
    return Finding(TOPIC, level, text, statistics, f"{len(divided)} of {len(mixing)} divided")


def _measure_mixing(subsample: LabeledSubsample, neighbors: np.ndarray) -> pd.DataFrame:
    """Return `mixing` and `n_minority_cells` by label code.

    Mixing is the number of other-batch `neighbors`, over that expected if each stratum were fully
    mixed. Minority cells are those outside the label's largest batch.
    """
    batch_codes = subsample.design.batches.codes
    stratum_codes = subsample.design.stratum_codes
    label_codes = subsample.labels.codes
    observed = pd.Series((batch_codes[neighbors] != batch_codes[:, None]).mean(axis=1))
    stratum_sizes = observed.groupby(stratum_codes).transform("size")
    n_other_batch = stratum_sizes - observed.groupby([stratum_codes, batch_codes]).transform("size")
    # Subsampling a graph isolates some cells, which then list themselves as neighbors.
    has_neighbors = neighbors[:, 0] != np.arange(len(neighbors))
    expected = n_other_batch / (stratum_sizes - 1).clip(lower=1) * has_neighbors
    cells = pd.DataFrame({"observed": observed, "expected": expected, "others": n_other_batch})
    by_label = cells[label_codes >= 0].groupby(label_codes[label_codes >= 0])
    return pd.DataFrame(
        {
            "mixing": by_label["observed"].sum() / by_label["expected"].sum(),
            "n_minority_cells": by_label["others"].min(),
        }
    )

"""Find the corrected clusters that come almost entirely from one batch or one condition."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from mnnlab.checks.columns import is_constant_within_batches
from mnnlab.checks.finding import Finding, choose_level, join_examples
from mnnlab.core.clusters import cluster_points
from mnnlab.core.device import to_float_tensor
from mnnlab.core.leiden import cluster_graph
from mnnlab.data.groups import Design, Groups
from mnnlab.metrics.pseudo_labels import LabeledSubsample

TOPIC = "Unmixed clusters"
_MAX_CELLS = 30_000
_RESOLUTION = 1
_MIN_CLUSTER_CELLS = 20
_MIN_DOMINANT_FRACTION = 0.8
_MAX_MIXING = 0.3  # cells of other values, over the number expected
_MIN_MISSING_CELLS = 15
_MIN_TYPE_FRACTION = 0.1


class _UnmixedCluster(NamedTuple):
    is_split: bool
    """Whether it holds a sizeable part of a type whose cells from other batches lie elsewhere."""
    n_cells: int
    description: str


def check_unmixed_clusters(
    corrected: Any,
    design: Design,
    conditions: dict[str, Groups],
    subsample: LabeledSubsample,
    device: torch.device,
) -> Finding:
    """Name the clusters that one batch, or one value of a column of `conditions`, dominates.

    Averages over a type hide such clusters. `corrected` is an embedding or a graph, and `design`
    has the label or pseudo-label of every cell.
    """
    rows = np.arange(corrected.shape[0])
    if sp.issparse(corrected):
        cluster_codes = cluster_graph(corrected, _RESOLUTION, 0)
    else:
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MAX_CELLS])
        cluster_codes = cluster_points(to_float_tensor(corrected[rows], device), _RESOLUTION, 0)
    tested_codes = np.flatnonzero(np.bincount(cluster_codes) >= _MIN_CLUSTER_CELLS)
    if len(tested_codes) == 0:
        return Finding(TOPIC, "note", f"Not tested: no cluster has {_MIN_CLUSTER_CELLS} cells.")
    columns = [("batch", design.batches), *conditions.items()]
    stratum_codes = design.stratum_codes
    sampling_rate = len(rows) / len(stratum_codes)
    candidates = (
        _inspect_cluster(
            rows[cluster_codes == code], columns, stratum_codes, sampling_rate, design, subsample
        )
        for code in tested_codes
    )
    unmixed = sorted(filter(None, candidates), reverse=True)
    split = [cluster.description for cluster in unmixed if cluster.is_split]
    unshared = [cluster.description for cluster in unmixed if not cluster.is_split]
    sentences = []
    if split:
        sentences.append(
            f"These clusters lie apart from the other cells of their type: {join_examples(split)}. "
            "Each is a remaining batch effect, or a state that only those samples have. Look at "
            "its genes with find_markers, and do not report it as a cell type without replicates."
        )
    if unshared:
        sentences.append(
            "These clusters come mostly from one batch or condition, but may have no reason to "
            f"mix with other cells: {join_examples(unshared)}."
        )
    text = " ".join(sentences) or (
        f"None of {len(tested_codes)} clusters is unexpectedly of one batch or one condition."
    )
    level = choose_level(is_warning=bool(split), is_note=bool(unshared))
    statistics = {"clusters": len(tested_codes), "split": len(split), "unshared": len(unshared)}
    return Finding(TOPIC, level, text, statistics, f"{len(unmixed)} of {len(tested_codes)}")


def _inspect_cluster(
    rows: np.ndarray,
    columns: list[tuple[str, Groups]],
    stratum_codes: np.ndarray,
    sampling_rate: float,
    design: Design,
    subsample: LabeledSubsample,
) -> _UnmixedCluster | None:
    """Describe the cluster of `rows` by the first column in which it is split, or else unshared."""
    matches = []
    for name, column in columns:
        counts = column.select_rows(rows).sizes
        code = int(counts.argmax())
        fraction = counts[code] / len(rows)
        if fraction < _MIN_DOMINANT_FRACTION:
            continue
        has_other_value = column.codes != code
        # A value that dominates the whole data, or a protected condition, dominates by design.
        expected_by_design = _predict_fraction(has_other_value, design.condition_codes, rows)
        if 1 - fraction >= _MAX_MIXING * expected_by_design:
            continue
        expected = _predict_fraction(has_other_value, stratum_codes, rows)
        main_stratum = np.bincount(stratum_codes[rows]).argmax()
        n_type_cells = np.sum(~has_other_value & (stratum_codes == main_stratum))
        # Correction is not meant to mix a column that varies within batches.
        is_split = (
            is_constant_within_batches(column, design.batches)
            and 1 - fraction < _MAX_MIXING * expected
            and (expected - 1 + fraction) * len(rows) >= _MIN_MISSING_CELLS
            and expected > 1 - _MIN_DOMINANT_FRACTION
            and counts[code] >= _MIN_TYPE_FRACTION * n_type_cells * sampling_rate
        )
        description = (
            f"{_describe_cells(rows, design, subsample)}, {fraction:.0%} from "
            f"{name} {column.names[code]!r}"
        )
        matches.append(_UnmixedCluster(bool(is_split), len(rows), description))
    return max(matches, key=lambda match: match.is_split, default=None)


def _predict_fraction(
    has_other_value: np.ndarray, stratum_codes: np.ndarray, rows: np.ndarray
) -> float:
    """Return the mean of `has_other_value` in `rows` if each stratum were fully mixed."""
    fractions = np.bincount(stratum_codes, has_other_value) / np.bincount(stratum_codes).clip(min=1)
    return float(fractions[stratum_codes[rows]].mean())


def _describe_cells(rows: np.ndarray, design: Design, subsample: LabeledSubsample) -> str:
    type_names = design.labels.subset_cells(rows).names if design.labels else ()
    if not type_names:
        return f"{len(rows):,} unlabelled cells"
    name = type_names[0]
    sampled_names = subsample.labels.names
    if name not in sampled_names:
        return f"{len(rows):,} cells of {name!r}"
    return f"{len(rows):,} cells of {subsample.describe_label(sampled_names.index(name))}"

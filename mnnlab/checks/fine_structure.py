"""Test whether an embedding keeps the structure that each batch had before correction."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from mnnlab.checks.finding import Finding, Level, join_examples
from mnnlab.core.clusters import cluster_each_batch
from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.knn import compute_recall, find_knn_excluding_self
from mnnlab.core.sampling import sample_groups
from mnnlab.data.groups import Groups
from mnnlab.io.cache import Arrays, CacheDirectory, load_or_compute
from mnnlab.metrics.pseudo_labels import LabeledSubsample

TOPIC = "Fine structure"
_MIN_RECALL_CELLS = 30
_MIN_RECALL = 0.04
_MIN_SPREAD = 0.01
_MIN_GROUP_CELLS = 15
_QUERIES_PER_GROUP = 100
_N_NEIGHBORS = 10
_MAX_CUT_FRACTION = 0.15


class _PurityThresholds(NamedTuple):
    min_purity: float
    """The uncorrected purity from which a group counts as distinct."""
    min_retention: float
    """The fraction of that purity which a distinct group must keep."""


_TYPE_THRESHOLDS = _PurityThresholds(min_purity=0.75, min_retention=0.8)
_CLUSTER_THRESHOLDS = _PurityThresholds(min_purity=0.9, min_retention=0.5)


def check_fine_structure(
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    batches: Groups,
    types: Groups,
    subsample: LabeledSubsample,
    batch_subdivisions: list[Groups],
    device: torch.device,
    cache: CacheDirectory,
) -> Finding:
    """Compare same-batch neighbors in `uncorrected` and `corrected`.

    `types` has the label or pseudo-label of every cell. `batch_subdivisions` are columns nested in
    batch, such as donors; a cluster that one of them explains is not reported.
    """
    statistics = _measure_neighbor_recall(uncorrected, corrected, subsample, device)
    if not statistics:
        text = f"Not tested: no batch has {_MIN_RECALL_CELLS} cells of one kind."
        return Finding(TOPIC, "note", text)
    recall = statistics["neighbours kept"]
    is_collapsed = statistics["spread"] < _MIN_SPREAD
    text = f"Within its batch and type, a cell keeps {recall:.0%} of its neighbours, beyond chance."
    if is_collapsed:
        text = "The cells have collapsed to a few points."
    if is_collapsed or recall < _MIN_RECALL:
        text += " This embedding does not describe the cells; do not use it."
        return Finding(TOPIC, "warning", text, statistics, "lost")

    descriptions = []
    if not subsample.has_pseudo_labels:
        descriptions += _describe_blurred_types(uncorrected, corrected, batches, types, device)
    descriptions += _describe_blurred_clusters(
        uncorrected, corrected, batches, types, batch_subdivisions, device, cache
    )
    level: Level = "warning" if descriptions else "good"
    brief = f"{recall:.0%} kept"
    if descriptions:
        brief += f", {len(descriptions)} blurred"
        text = (
            "Groups that were distinct within a batch are now blurred. The share of their "
            f"own-batch neighbours in the group fell for {join_examples(descriptions)}. Study "
            "them with cluster(within=...), or use a method that keeps them."
        )
    else:
        text += f" Among all {len(corrected):,} cells, distinct groups stayed distinct."
    return Finding(TOPIC, level, text, statistics | {"blurred": len(descriptions)}, brief)


def _measure_neighbor_recall(
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    subsample: LabeledSubsample,
    device: torch.device,
) -> dict[str, float]:
    """Average neighbor recall beyond chance, and relative neighborhood radius, within clusters.

    These detect the embeddings that scores reward wrongly: noise, and types collapsed to points.
    """
    records = []
    total_radius = max(float(np.sqrt(corrected[subsample.rows].var(axis=0).sum())), 1e-30)
    for _, members in pd.Series(subsample.rows).groupby(subsample.cluster_codes):
        rows = members.to_numpy()
        if len(rows) < _MIN_RECALL_CELLS:
            continue
        n_neighbors = min(15, len(rows) // 6)
        before = find_knn_excluding_self(to_float_tensor(uncorrected[rows], device), n_neighbors)
        after = find_knn_excluding_self(to_float_tensor(corrected[rows], device), n_neighbors)
        chance = n_neighbors / (len(rows) - 1)
        excess_recall = (compute_recall(after.indices, before.indices) - chance) / (1 - chance)
        spread = float(after.distances[:, -1].median()) / total_radius
        records.append((excess_recall, spread, len(rows)))
    if not records:
        return {}
    table = np.array(records)
    means = np.average(table[:, :2], axis=0, weights=table[:, 2]).clip(min=0)
    mean_recall, mean_spread = means.tolist()
    return {"neighbours kept": mean_recall, "spread": mean_spread}


def _describe_blurred_types(
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    batches: Groups,
    types: Groups,
    device: torch.device,
) -> list[str]:
    purities = _find_blurred_groups(
        uncorrected, corrected, batches, types.codes, _TYPE_THRESHOLDS, device
    )
    return [
        f"{types.names[code]!r}, from {before:.0%} to {after:.0%}"
        for code, before, after in purities.itertuples()
    ]


def _describe_blurred_clusters(
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    batches: Groups,
    types: Groups,
    batch_subdivisions: list[Groups],
    device: torch.device,
    cache: CacheDirectory,
) -> list[str]:
    def compute_arrays() -> Arrays:
        points = to_float_tensor(uncorrected, device)
        return {"codes": cluster_each_batch(points, batches.codes, 1, 0, _MAX_CUT_FRACTION)}

    inputs = ("batch clusters", uncorrected, batches.codes)
    cluster_codes = load_or_compute(cache, compute_arrays, *inputs)["codes"]
    purities = _find_blurred_groups(
        uncorrected, corrected, batches, cluster_codes, _CLUSTER_THRESHOLDS, device
    )
    descriptions = []
    for code, before, after in purities.itertuples():
        rows = np.flatnonzero(cluster_codes == code)
        batch_code = batches.codes[rows[0]]
        batch_size = batches.sizes[batch_code]
        if any(_is_explained_by(column, rows, batch_size) for column in batch_subdivisions):
            continue
        type_names = types.subset_cells(rows).names
        cells_noun = f"{type_names[0]!r} cells" if type_names else "cells"
        descriptions.append(
            f"a cluster of {len(rows):,} {cells_noun} in batch {batches.names[batch_code]!r}, "
            f"from {before:.0%} to {after:.0%}"
        )
    return descriptions


def _is_explained_by(column: Groups, rows: np.ndarray, batch_size: int) -> bool:
    """Test whether most of `rows` share a value of `column` that is a minority of their batch.

    The value must have as many cells outside `rows`, which distinguishes a donor from a fine label.
    """
    counts = column.select_rows(rows).sizes
    n_cells_in_rows = counts.max()
    n_cells_with_value = column.sizes[counts.argmax()]
    is_dominant = n_cells_in_rows > 0.75 * len(rows)
    return bool(is_dominant and 2 * n_cells_in_rows < n_cells_with_value < batch_size / 2)


def _find_blurred_groups(
    uncorrected: np.ndarray,
    corrected: np.ndarray,
    batches: Groups,
    group_codes: np.ndarray,
    thresholds: _PurityThresholds,
    device: torch.device,
) -> pd.DataFrame:
    """Find the distinct groups that lost too much purity, the largest loss first.

    The result has their purity `before` and `after`, by group code.
    """
    # Shifted by one, the code 0 stands for cells without a group.
    quotas = np.where(np.bincount(group_codes + 1) >= _MIN_GROUP_CELLS, _QUERIES_PER_GROUP, 0)
    quotas[0] = 0
    query_rows = sample_groups(group_codes + 1, quotas, np.random.default_rng(0))
    after = _measure_purity(corrected, batches, group_codes, query_rows, device)
    # A group that is still this pure cannot have lost too much, so it needs no second search.
    after = after[after < thresholds.min_retention]
    query_rows = query_rows[np.isin(group_codes[query_rows], after.index)]
    before = _measure_purity(uncorrected, batches, group_codes, query_rows, device)
    is_blurred = (before >= thresholds.min_purity) & (after < thresholds.min_retention * before)
    purities = pd.DataFrame({"before": before, "after": after})[is_blurred]
    return purities.iloc[np.argsort((after - before)[is_blurred])]


def _measure_purity(
    points: np.ndarray,
    batches: Groups,
    group_codes: np.ndarray,
    query_rows: np.ndarray,
    device: torch.device,
) -> pd.Series:
    """Return the purity of each group that has enough of `query_rows`, by group code.

    Purity is the number of a cell's same-batch neighbors in its group, over the maximum possible.
    The neighbors are sought among all grouped cells.
    """
    is_query = np.zeros(len(group_codes), bool)
    is_query[query_rows] = True
    max_counts, counts = np.zeros((2, group_codes.max() + 1))
    grouped_rows = pd.Series(np.flatnonzero(group_codes >= 0))
    for _, members in grouped_rows.groupby(batches.codes[grouped_rows]):
        rows = members.to_numpy()
        queries = np.flatnonzero(is_query[rows])
        if len(queries) == 0 or len(rows) <= 2 * _N_NEIGHBORS:
            continue
        member_codes = group_codes[rows]
        query_codes = member_codes[queries]
        n_possible = (np.bincount(member_codes)[query_codes] - 1).clip(max=_N_NEIGHBORS)
        np.add.at(max_counts, query_codes, n_possible)
        neighbors = find_knn_excluding_self(
            to_float_tensor(points[rows], device), _N_NEIGHBORS, to_index_tensor(queries, device)
        )
        is_same_group = member_codes[to_numpy(neighbors.indices)] == query_codes[:, None]
        np.add.at(counts, query_codes, is_same_group.sum(axis=1))
    purities = pd.Series(counts / max_counts.clip(min=1))
    return purities[max_counts >= _MIN_GROUP_CELLS * _N_NEIGHBORS]

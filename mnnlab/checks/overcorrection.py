"""Test whether a method merges cell types that should stay apart."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from mnnlab.checks.control_experiment import ControlExperiment
from mnnlab.checks.finding import UNSHARED_TYPES_TOPIC, Finding, choose_level, classify_level
from mnnlab.checks.neighbors import find_neighbor_indices
from mnnlab.errors import format_names
from mnnlab.metrics.pseudo_labels import LabeledSubsample

MERGED_TOPIC = "Merged populations"
_MIN_GROUP_CELLS = 20
_MAX_IMPURITY_INCREASE = 0.25
# Cosine similarities below which two clusters are different types, and below which they may be.
_DISTINCT_SIMILARITY = 0.25
_AMBIGUOUS_SIMILARITY = 0.45


class _Merge(NamedTuple):
    """Cells of one label that correction has placed among those of another."""

    is_certain: bool
    """Whether the two labels clearly differ. Similar pseudo-labels may be one cell type."""
    label_code: int
    neighbor_label_code: int


def check_unshared_types(
    experiment: ControlExperiment, uncorrected: np.ndarray, device: torch.device
) -> Finding:
    """Measure how much neighbor purity the types without counterparts in `experiment` retain."""
    if len(experiment.unshared_types) == 0:
        text = "Not tested: the batches share fewer than two sizeable types."
        return Finding(UNSHARED_TYPES_TOPIC, "note", text)
    is_unshared = np.isin(experiment.type_codes, experiment.unshared_types)
    purities = []
    for values in (uncorrected[experiment.rows], experiment.result.values):
        impurity = _compute_impurity(experiment.type_codes, find_neighbor_indices(values, device))
        purities.append(1 - impurity[is_unshared].mean())
    purity_before, purity_after = purities
    retention = float(purity_after / max(purity_before, 1e-9))

    level = classify_level(1 - retention, note_above=0.1, warning_above=0.25)
    verdict = {"good": "stayed distinct", "note": "partly merged", "warning": "merged"}[level]
    type_names = " and ".join(map(experiment.subsample.describe_label, experiment.unshared_types))
    text = (
        f"With {type_names} left without a counterpart in the other batches, those cells "
        f"{verdict}: {purity_after:.0%} of their neighbours were of their own kind, against "
        f"{purity_before:.0%} uncorrected."
    )
    if level == "warning":
        text += " If the batches may hold different types, use another method."
    brief = f"{retention:.0%} of purity kept"
    return Finding(UNSHARED_TYPES_TOPIC, level, text, {"purity kept": retention}, brief)


def check_merged_populations(
    subsample: LabeledSubsample, uncorrected_neighbors: np.ndarray, corrected_neighbors: np.ndarray
) -> Finding:
    """Flag each label of each batch whose neighbors have other labels after correction."""
    label_codes = subsample.labels.codes
    cluster_codes = subsample.cluster_codes
    # The small clusters of a label are pooled across batches, under a negative code.
    is_large_cluster = np.bincount(cluster_codes)[cluster_codes] >= _MIN_GROUP_CELLS
    group_codes = np.where(is_large_cluster, cluster_codes, -2 - label_codes)
    merges = _find_merges(subsample, group_codes, uncorrected_neighbors, corrected_neighbors)
    certain_sizes = [len(cells) for merge, cells in merges.items() if merge.is_certain]

    if merges:
        certain_first = sorted(merges, key=lambda merge: not merge.is_certain)
        clauses = [_describe_merge(subsample, merge, merges[merge]) for merge in certain_first]
        text = "; ".join(clauses) + "."
    else:
        noun = "population" if subsample.has_pseudo_labels else "cell type"
        text = f"No {noun} that could be checked was merged with another."
    if certain_sizes:
        text += " Compare their marker genes; if they differ, use another method or protect_key."
    group_sizes = pd.Series(group_codes).groupby(group_codes).transform("size")
    checked_codes = label_codes[group_sizes >= _MIN_GROUP_CELLS]
    unchecked_names = [
        name for code, name in enumerate(subsample.labels.names) if code not in checked_codes
    ]
    if unchecked_names:
        names = format_names(unchecked_names, len(unchecked_names))
        text += f" Not checked, with under {_MIN_GROUP_CELLS} cells: {names}."
    if subsample.has_pseudo_labels:
        text += " Without labels, close subtypes are not told apart."

    statistics = {
        "flags": len(certain_sizes),
        "share of cells": sum(certain_sizes) / len(label_codes),
        "labelled": float(not subsample.has_pseudo_labels),
    }
    level = choose_level(
        is_warning=bool(certain_sizes), is_note=bool(merges) or len(checked_codes) == 0
    )
    brief = str(len(certain_sizes)) if certain_sizes else "none"
    return Finding(MERGED_TOPIC, level, text, statistics, brief)


def _find_merges(
    subsample: LabeledSubsample,
    group_codes: np.ndarray,
    uncorrected_neighbors: np.ndarray,
    corrected_neighbors: np.ndarray,
) -> dict[_Merge, list[int]]:
    """Return the cells of each merge, from the groups whose mean impurity has increased."""
    label_codes = subsample.labels.codes
    is_labeled = label_codes >= 0
    impurity_increase = pd.Series(
        _compute_impurity(label_codes, corrected_neighbors)
        - _compute_impurity(label_codes, uncorrected_neighbors)
    )
    merges: dict[_Merge, list[int]] = {}
    for _, increases in impurity_increase[is_labeled].groupby(group_codes[is_labeled]):
        cells = increases.index.to_numpy()
        if len(cells) < _MIN_GROUP_CELLS or increases.mean() <= _MAX_IMPURITY_INCREASE:
            continue
        cell = cells[0]
        neighbors = corrected_neighbors[cells].ravel()
        neighbors = neighbors[is_labeled[neighbors] & (label_codes[neighbors] != label_codes[cell])]
        neighbor_clusters = subsample.cluster_codes[neighbors]
        neighbor = neighbors[neighbor_clusters == np.bincount(neighbor_clusters).argmax()][0]
        merge = _classify_merge(subsample, cell, neighbor)
        if merge is not None:
            merges.setdefault(merge, []).extend(cells)
    return merges


def _classify_merge(subsample: LabeledSubsample, cell: int, neighbor: int) -> _Merge | None:
    """Return the merge of the clusters of `cell` and `neighbor`, or None if they are similar."""
    label_codes = subsample.labels.codes
    is_certain = True
    if subsample.cluster_similarity is not None:
        batch_codes = subsample.design.batches.codes
        similarities = subsample.cluster_similarity[subsample.cluster_codes[cell]]
        similarity = similarities[subsample.cluster_codes[neighbor]]
        is_neighbor_batch = batch_codes == batch_codes[neighbor]
        # A cluster with a counterpart in the neighbor's batch may merely border on the neighbor's.
        if (label_codes[is_neighbor_batch] == label_codes[cell]).any():
            max_similarity = _DISTINCT_SIMILARITY
            is_certain = bool(similarity < 0)
        else:
            max_similarity = _AMBIGUOUS_SIMILARITY
            best_similarity = similarities[subsample.cluster_codes[is_neighbor_batch]].max()
            is_certain = bool(best_similarity < _DISTINCT_SIMILARITY)
        if similarity > max_similarity:
            return None
    return _Merge(is_certain, label_codes[cell], label_codes[neighbor])


def _describe_merge(subsample: LabeledSubsample, merge: _Merge, cells: list[int]) -> str:
    batch_names = subsample.design.batches.subset_cells(np.array(cells)).names
    clause = (
        f"{subsample.describe_label(merge.label_code)} of batch {format_names(batch_names, 3)} "
        f"now lies among {subsample.describe_label(merge.neighbor_label_code)}"
    )
    if not subsample.has_pseudo_labels:
        return clause
    if merge.is_certain:
        return f"{clause}, with which it has little in common"
    return f"{clause}, which may be another type"


def _compute_impurity(label_codes: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Compute each cell's fraction of labeled `neighbors` that have a different label."""
    neighbor_codes = label_codes[neighbors]
    is_labeled = neighbor_codes >= 0
    is_different = is_labeled & (neighbor_codes != label_codes[:, None])
    return is_different.sum(axis=1) / is_labeled.sum(axis=1).clip(min=1)

"""Match the labels of different batches to common cell types.

A label describes only its own batch. Two labels match if their cells mix after a correction without
labels. Equal names add evidence, in proportion to how well the batches' other names agree.

A *group* is the cells that have one label in one batch. `edges[g, h]` counts the nearest neighbors
that the cells of group g have in group h.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp
from torch import Tensor

from mnnlab.core.device import to_index_tensor, to_numpy
from mnnlab.core.groups import split_rows_by_group
from mnnlab.core.knn import find_knn_excluding_self
from mnnlab.core.label_propagation import find_within_batch_neighbors, propagate_labels
from mnnlab.data.groups import Groups
from mnnlab.methods.mnnet.label_vocabulary import find_unshared_labels

_NEIGHBOR_COUNT = 30
_MIN_SUPPORT = 0.3  # also the weight of an equal name that is fully trusted


@dataclass(frozen=True)
class LabelMatch:
    """The common types of every group."""

    groups: pd.DataFrame  # per group: its `batch` and `label` codes, and its `support`
    type_sets: list[set[int]]  # per group: one common type, or several if its label is coarser
    type_names: dict[int, str]
    unshared_labels: list[int]  # codes of the labels that deliberately set one batch's cells apart

    def get_cell_types(self, batches: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each cell's common type, or -1 if its label is missing or covers several types."""
        group_types = [min(types) if len(types) == 1 else -1 for types in self.type_sets]
        group_types.append(-1)  # for the group index -1
        return np.array(group_types)[_find_group_indices(self.groups, batches, labels)]


def match_batch_labels(embedding: Tensor, batches: Groups, labels: Groups) -> LabelMatch:
    """Build the common types one batch at a time, starting with the batch that has most labels."""
    cell_codes = pd.DataFrame({"batch": batches.codes, "label": labels.codes})
    groups = cell_codes[labels.codes >= 0].value_counts().index.to_frame(index=False)
    edges = _count_edges(embedding, batches.codes, labels.codes, groups)
    label_names = np.array(labels.names, object)[groups["label"]]
    batch_names = np.array(batches.names, object)[groups["batch"]]
    is_unshared = find_unshared_labels(label_names, batch_names, edges)
    # Without edges, a group matches nothing and becomes a separate type.
    edge_mask = sp.diags_array((~is_unshared).astype(float))
    edges = sp.csr_array(edge_mask @ edges @ edge_mask)
    type_sets: list[set[int]] = [set() for _ in label_names]
    groups_by_batch = sorted(groups.groupby("batch").indices.values(), key=len, reverse=True)
    for batch_groups in groups_by_batch:
        _add_batch(batch_groups, type_sets, label_names, edges)
    return LabelMatch(
        groups=groups.assign(support=_compute_final_support(type_sets, groups_by_batch, edges)),
        type_sets=type_sets,
        type_names=_name_types(type_sets, label_names, batch_names, groups_by_batch),
        unshared_labels=groups["label"][is_unshared].tolist(),
    )


def _find_group_indices(
    groups: pd.DataFrame, batches: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return each cell's row in `groups`, or -1."""
    group_index = pd.MultiIndex.from_frame(groups[["batch", "label"]])
    return group_index.get_indexer(pd.MultiIndex.from_arrays([batches, labels]))


def _count_edges(
    embedding: Tensor, batches: np.ndarray, labels: np.ndarray, groups: pd.DataFrame
) -> sp.csr_array:
    device = embedding.device
    shape = (len(groups), len(groups))
    rows_by_batch = split_rows_by_group(to_index_tensor(batches, device))
    batch_neighbors = find_within_batch_neighbors(embedding, rows_by_batch)
    voted_labels = to_numpy(propagate_labels(to_index_tensor(labels, device), batch_neighbors))
    # Exclude outvoted labels: scattered errors would connect a rare type to every common type.
    rows = np.flatnonzero((labels >= 0) & ((voted_labels == labels) | (voted_labels < 0)))
    if len(rows) < 2:
        return sp.csr_array(shape)
    group_indices = _find_group_indices(groups, batches[rows], labels[rows])
    points = embedding[to_index_tensor(rows, device)]
    neighbors = to_numpy(find_knn_excluding_self(points, _NEIGHBOR_COUNT).indices)
    # For a rare label, neighbors beyond twice its size are uninformative.
    label_sizes = np.bincount(labels[rows])[labels[rows], None]
    is_counted = np.arange(neighbors.shape[1]) < 2 * label_sizes
    sources = np.repeat(group_indices, is_counted.sum(axis=1))
    targets = group_indices[neighbors][is_counted]
    return sp.csr_array((np.ones(len(sources)), (sources, targets)), shape)


def _build_membership(type_sets: list[set[int]], n_types: int) -> sp.csr_array:
    """Return the (n_groups, n_types) indicator matrix. Coarse groups are evidence for no type."""
    groups = np.array([group for group, types in enumerate(type_sets) if len(types) == 1], int)
    codes = np.array([min(type_sets[group]) for group in groups], int)
    return sp.csr_array((np.ones(len(groups)), (groups, codes)), (len(type_sets), n_types))


def _compute_support(
    batch_groups: np.ndarray, membership: sp.csr_array, edges: sp.csr_array
) -> np.ndarray:
    """Return the (len(batch_groups), n_types) support between one batch's groups and the types.

    Support is the fraction of the group's neighbors in the type, plus the fraction of the type's
    neighbors in the group. It is 1 if they mix perfectly, whatever their sizes.
    """
    is_included = membership.sum(axis=1)
    is_included[batch_groups] = 1
    degrees = edges @ is_included
    outgoing_counts = (edges[batch_groups] @ membership).toarray()
    incoming_counts = (edges[:, batch_groups].T @ membership).toarray()
    outgoing_fractions = outgoing_counts / (degrees[batch_groups, None] + _NEIGHBOR_COUNT)
    incoming_fractions = incoming_counts / (degrees @ membership + _NEIGHBOR_COUNT)
    return outgoing_fractions + incoming_fractions


def _add_batch(
    batch_groups: np.ndarray, type_sets: list[set[int]], names: np.ndarray, edges: sp.csr_array
) -> None:
    """Fill in `type_sets` for `batch_groups`, and split existing types that this batch subdivides.

    A `row` is an index into `batch_groups`.
    """
    n_types = 1 + max((max(types) for types in type_sets if types), default=-1)
    membership = _build_membership(type_sets, n_types)
    support = _compute_support(batch_groups, membership, edges)
    has_same_name = (names[batch_groups, None] == names) @ membership > 0
    name_reliability = _estimate_name_reliability(names[batch_groups], support, has_same_name)
    name_weights = _MIN_SUPPORT * name_reliability * has_same_name
    type_by_row = _assign_one_to_one(support + 2 * name_weights - _MIN_SUPPORT)
    row_by_type = {code: row for row, code in type_by_row.items()}
    for row, code in type_by_row.items():
        type_sets[batch_groups[row]] = {code}
    # Extending a match needs more support if its two sides have the same name.
    thresholds = _MIN_SUPPORT + name_weights / 2

    # An unassigned type may be part of a coarser label of this batch.
    for code in set(range(n_types)) - set(row_by_type):
        row = int(support[:, code].argmax())
        if row in type_by_row and support[row, code] > thresholds[row, type_by_row[row]]:
            type_sets[batch_groups[row]].add(code)

    # An unassigned label is a new type, which may be part of a coarser existing type.
    subtypes_by_type = defaultdict(list)
    unassigned_rows = [row for row in range(len(batch_groups)) if row not in type_by_row]
    for new_code, row in enumerate(unassigned_rows, start=n_types):
        type_sets[batch_groups[row]] = {new_code}
        code = int(support[row].argmax()) if support.size else -1
        if code in row_by_type and support[row, code] > thresholds[row_by_type[code], code]:
            subtypes_by_type[code].append(new_code)
    for code, subtypes in subtypes_by_type.items():
        for group, types in enumerate(type_sets):
            if code in types and group not in batch_groups:
                types.update(subtypes)


def _assign_one_to_one(scores: np.ndarray) -> dict[int, int]:
    """Map rows to columns so as to maximize the total of the positive `scores`."""
    from scipy.optimize import linear_sum_assignment  # deferred: slow, and mnnet needs no labels

    rows, columns = linear_sum_assignment(scores.clip(min=0), maximize=True)
    is_positive = scores[rows, columns] > 0
    return dict(zip(rows[is_positive].tolist(), columns[is_positive].tolist(), strict=True))


def _estimate_name_reliability(
    names: np.ndarray, support: np.ndarray, has_same_name: np.ndarray
) -> float:
    """Return the fraction of well-supported matches that also have the same name.

    One pseudo-observation counts as agreement for words, and as disagreement for cluster numbers.
    """
    if support.size == 0:
        return 0.0
    best_types = support.argmax(axis=1)
    supported_rows = np.flatnonzero(support.max(axis=1) > _MIN_SUPPORT)
    n_agreeing = has_same_name[supported_rows, best_types[supported_rows]].sum()
    has_words = not all(name.strip().isdigit() for name in names)
    return (n_agreeing + has_words) / (len(supported_rows) + 1)


def _compute_final_support(
    type_sets: list[set[int]], groups_by_batch: list[np.ndarray], edges: sp.csr_array
) -> np.ndarray:
    """Return each group's support from other batches' groups of its types, or NaN without any."""
    groups = np.repeat(np.arange(len(type_sets)), [len(types) for types in type_sets])
    codes = [code for types in type_sets for code in types]
    coverage = sp.csr_array((np.ones(len(groups)), (groups, codes)))
    degrees = edges.sum(axis=1)
    support = np.full(len(type_sets), np.nan)
    for batch_groups in groups_by_batch:
        is_partner = (coverage @ coverage[batch_groups].T).toarray() > 0
        is_partner[batch_groups] = False
        outgoing_counts = (edges[batch_groups].toarray() * is_partner.T).sum(axis=1)
        incoming_counts = (edges[:, batch_groups].toarray() * is_partner).sum(axis=0)
        outgoing_fractions = outgoing_counts / degrees[batch_groups].clip(min=1)
        incoming_fractions = incoming_counts / (degrees @ is_partner).clip(min=1)
        batch_support = (outgoing_fractions + incoming_fractions).clip(max=1)
        support[batch_groups] = np.where(is_partner.any(axis=0), batch_support, np.nan)
    return support


def _name_types(
    type_sets: list[set[int]],
    label_names: np.ndarray,
    batch_names: np.ndarray,
    groups_by_batch: list[np.ndarray],
) -> dict[int, str]:
    """Name each type by its most frequent label. A duplicate name gets its batch as a suffix."""
    groups_by_type = defaultdict(list)
    for group in sorted(np.concatenate(groups_by_batch), key=lambda group: len(type_sets[group])):
        for code in type_sets[group]:
            groups_by_type[code].append(group)
    type_names: dict[int, str] = {}
    for code, groups in sorted(groups_by_type.items()):
        finest_groups = [group for group in groups if len(type_sets[group]) == 1] or groups
        name = Counter(label_names[finest_groups]).most_common(1)[0][0]
        if name in type_names.values():
            first_group = next(group for group in finest_groups if label_names[group] == name)
            name = f"{name} ({batch_names[first_group]})"
        type_names[code] = name
    return type_names

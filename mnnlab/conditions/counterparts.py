"""Detection of groups that are one population, split by condition.

A strong response can move a cell type's treated cells into a cluster of their own. One share then
falls and another rises, although no cell type has become more common.
"""

import numpy as np
from anndata import AnnData
from scipy.spatial.distance import cdist

from mnnlab.data.cluster_profiles import (
    center_profiles,
    compute_expression_profiles,
    compute_group_means,
    find_run_embedding,
)
from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.errors import InputError

_MIN_CELLS = 10
_MIN_IMBALANCE = 0.5  # a threefold difference in share
_MIN_OFFSET_FRACTION = 0.25
_MIN_SIMILARITY_RANGE = (0.9, 0.5)  # from no imbalance, to two groups that each have one condition
_ALIGNMENT_WEIGHT = 0.25
_EPSILON = 1e-12


def find_counterparts(
    adata: AnnData, layer: str | None, groups: Groups, arm_codes: np.ndarray, shares: np.ndarray
) -> list[list[str]]:
    """List the counterparts of each group.

    `arm_codes` is 0 for a control cell, 1 for a treated cell and -1 for any other. `shares` is the
    two arms × groups. Expression is read only if some group's shares are imbalanced.
    """
    counterparts: list[list[str]] = [[] for _ in groups.names]
    is_included = (arm_codes >= 0) & (groups.codes >= 0)
    codes = np.where(is_included, arm_codes * len(groups) + groups.codes, -1)
    sizes = np.bincount(codes[is_included], minlength=2 * len(groups)).reshape(2, -1)
    sizes[sizes < _MIN_CELLS] = 0
    changes = shares[1] - shares[0]
    imbalances = np.abs(changes) / (shares.sum(axis=0) + _EPSILON)
    is_imbalanced = imbalances >= _MIN_IMBALANCE
    candidates = np.flatnonzero(is_imbalanced & (np.where(changes > 0, sizes[1], sizes[0]) > 0))
    if not len(candidates) or not sizes.any(axis=1).all():
        return counterparts
    profiles = _compute_profiles(adata, layer, codes)
    if profiles is None:
        return counterparts

    profiles = np.pad(profiles, ((0, sizes.size - len(profiles)), (0, 0)))
    profiles = center_profiles(profiles, sizes.ravel()).reshape(2, len(groups), -1)
    similarities = _compare_across_arms(profiles, sizes, sizes.all(axis=0) & ~is_imbalanced)
    for code in candidates:
        # A counterpart loses a good part of the share that this group gains, or the reverse.
        is_offsetting = -changes / changes[code] >= _MIN_OFFSET_FRACTION
        group_similarities = similarities[:, code] if changes[code] > 0 else similarities[code]
        group_similarities = np.where(is_offsetting, group_similarities, -np.inf)
        match = int(group_similarities.argmax())
        pair = np.array([match, code] if changes[code] > 0 else [code, match])
        alignment = _compute_alignment(profiles[:, pair], sizes[:, pair])
        min_similarity = np.interp(imbalances[pair].prod(), (0, 1), _MIN_SIMILARITY_RANGE)
        if group_similarities[match] + _ALIGNMENT_WEIGHT * alignment >= min_similarity:
            counterparts[code].append(groups.names[match])
            counterparts[match].append(groups.names[code])
    return [list(dict.fromkeys(names)) for names in counterparts]


def _compute_profiles(adata: AnnData, layer: str | None, codes: np.ndarray) -> np.ndarray | None:
    """Average the cells by `codes` in expression, or else in an embedding, if there is one."""
    try:
        expression = find_expression(adata, layer)
    except InputError:
        if layer is not None:
            raise
        embedding = find_run_embedding(adata)
        if embedding is None:
            return None
        return compute_group_means(embedding[codes >= 0], codes[codes >= 0])
    return compute_expression_profiles(expression, codes)


def _compare_across_arms(
    profiles: np.ndarray, sizes: np.ndarray, is_balanced: np.ndarray
) -> np.ndarray:
    """Compare each group's control cells (rows) with each group's treated cells (columns).

    The similarity is 1 for profiles that differ only by the response that all groups share, and
    about 0 for unrelated types. It is -inf where `sizes` is 0.
    """
    control, treated = profiles
    # Balanced groups show the response without any change in composition.
    weights = np.sqrt(
        np.tile(sizes.min(axis=0) * is_balanced, (2, 1)) if is_balanced.any() else sizes
    )
    response = np.average(treated, 0, weights[1]) - np.average(control, 0, weights[0])
    distances = cdist(control + response, treated, "sqeuclidean")
    scales = np.square(control).sum(axis=1)[:, None] + np.square(treated).sum(axis=1)
    return np.where(np.outer(*sizes) > 0, 1 - distances / (scales + _EPSILON), -np.inf)


def _compute_alignment(profiles: np.ndarray, sizes: np.ndarray) -> float:
    """Measure from 0 to 1 how far two groups differ, within an arm, as their arms do.

    Both arrays are arms × groups, with the mostly treated group second. Clusters that divide a
    graded response differ along that response, and distinct cell types do not.
    """
    group_difference = np.sqrt(sizes.min(axis=1)) @ (profiles[:, 1] - profiles[:, 0])
    response = np.sqrt(sizes.min(axis=0)) @ (profiles[1] - profiles[0])
    norm_product = np.linalg.norm(group_difference) * np.linalg.norm(response)
    return max(group_difference @ response / (norm_product + _EPSILON), 0) if sizes.all() else 0

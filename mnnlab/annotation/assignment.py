"""Assignment of cell types to clusters, from the levels of their markers.

Each type has a reference cluster: the one that expresses its markers most. Every cluster is scored
relative to that one, so a listed marker that the type does not express in this data costs little.
"""

import numpy as np
import pandas as pd

from mnnlab.annotation.marker_scoring import MarkerLevels
from mnnlab.data.cluster_profiles import center_profiles

_MIN_SUPPORT = 0.23
_MIN_REFERENCE_MATCH = 0.5
_MAX_RUNNER_UP_RATIO = 0.8
# Long lists, from databases or tests, have many markers that are unexpressed or not specific.
_MIN_MARKER_COUNT = 6
_MARKER_FRACTION = 0.25
_MIN_MARKER_WEIGHT = 0.02
_REFERENCE_PSEUDO_CELLS = 30  # so that a small cluster of doublets is not a reference
_SIMILARITY_EXPONENT = 8  # related types reach a cosine of about 0.75, and states of one type 0.9
_BACKGROUND_EXPONENT = 3  # only markers that another type expresses almost fully are discounted
_REFERENCE_EXPONENT = 0.25
_EPSILON = 1e-9


def assign_cell_types(
    levels: MarkerLevels, present_fractions: pd.Series, profiles: np.ndarray, sizes: np.ndarray
) -> pd.DataFrame:
    """Decide each cluster's type, given the clusters' mean `profiles` and their `sizes`.

    The columns are `name`, `score`, `runner_up`, `margin`, `best_guess` and `reason`.
    """
    type_names = levels.factors.columns
    fractions = present_fractions[type_names].to_numpy()
    selected_levels = [_select_markers(levels.positive[name], sizes) for name in type_names]
    matches = (
        np.column_stack(list(map(_average_levels, selected_levels))) * levels.factors.to_numpy()
    )
    references = _find_references(matches.T, sizes)
    reference_matches = matches[references, np.arange(len(type_names))]
    relative_matches = (matches / (reference_matches + _EPSILON)).clip(max=1)

    leading_types = (matches * fractions).argmax(axis=1)
    specific_matches = _subtract_background(relative_matches, references, leading_types)
    # A match that rests on a type's broadly expressed markers is cut to that of its specific ones.
    weighted_matches = np.column_stack(
        list(map(_weight_by_specificity, selected_levels, references, strict=True))
    )
    specific_matches *= (weighted_matches / (relative_matches + _EPSILON)).clip(max=1)
    # A treatment can halve a type's markers, but leaves its cells near the reference cluster.
    similarities = _compute_cosine_similarities(profiles, sizes)[:, references]
    similarity_factors = (1 + similarities.clip(0, 1) ** _SIMILARITY_EXPONENT) / 2
    factors = similarity_factors * reference_matches**_REFERENCE_EXPONENT
    supports = specific_matches * factors
    # Markers that the data lacks count against a type only when types compete.
    scores = supports * reference_matches * fractions

    cluster_indices = np.arange(len(sizes))
    best_types = scores.argmax(axis=1)
    best_scores = scores[cluster_indices, best_types]
    other_scores = np.where(np.arange(len(type_names)) == best_types[:, None], 0, scores)
    runner_up_scores = other_scores.max(axis=1)
    is_weak = supports[cluster_indices, best_types] < _MIN_SUPPORT
    undiscounted_supports = relative_matches * factors
    is_expressed = undiscounted_supports[cluster_indices, best_types] >= _MIN_SUPPORT
    failures = {
        "No type's markers are expressed.": best_scores == 0,
        "No cluster expresses most markers of the best guess.": (
            reference_matches[best_types] < _MIN_REFERENCE_MATCH
        ),
        "Other types express the markers of the best guess too.": is_weak & is_expressed,
        "The markers of the best guess are weak here.": is_weak,
        "The runner-up scores nearly as high.": (
            runner_up_scores > _MAX_RUNNER_UP_RATIO * best_scores
        ),
    }
    reasons = np.select(list(failures.values()), list(failures), "")
    best_guesses = pd.Series(type_names[best_types]).where(best_scores > 0)
    runners_up = pd.Series(type_names[other_scores.argmax(axis=1)]).where(runner_up_scores > 0)
    return pd.DataFrame(
        {
            "name": best_guesses.where(reasons == ""),
            "score": best_scores,
            "runner_up": runners_up,
            "margin": best_scores - runner_up_scores,
            "best_guess": best_guesses,
            "reason": reasons,
        }
    )


def _average_levels(levels: np.ndarray) -> np.ndarray:
    """Compute the power mean with exponent 1/2, which is 1/4 if one of two markers is off."""
    return np.square(np.sqrt(levels).mean(axis=-1))


def _find_references(matches: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Find the best cluster for each row of `matches`, which is types × clusters."""
    return (matches * sizes / (sizes + _REFERENCE_PSEUDO_CELLS)).argmax(axis=-1)


def _compute_specificities(levels: np.ndarray, reference: int) -> np.ndarray:
    """Compute each marker's excess in the cluster `reference`. `levels` is clusters × markers."""
    return (levels[reference] - levels.mean(axis=0)).clip(min=0)


def _select_markers(levels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Keep the columns of one type's most specific markers, or all of a short list."""
    reference = int(_find_references(_average_levels(levels), sizes))
    marker_count = max(_MIN_MARKER_COUNT, int(levels.shape[1] * _MARKER_FRACTION))
    return levels[:, np.argsort(-_compute_specificities(levels, reference))[:marker_count]]


def _weight_by_specificity(levels: np.ndarray, reference: int) -> np.ndarray:
    """Compare the clusters with the cluster `reference`, in one type's most specific markers.

    A broad type may list a marker of each subtype. So a cluster can also match by a specific marker
    that the reference lacks, if it expresses that marker fully.
    """
    relative_levels = (levels / (levels[reference] + _EPSILON)).clip(max=1)
    weights = _compute_specificities(levels, reference) + _MIN_MARKER_WEIGHT
    shared_matches = np.average(relative_levels, axis=1, weights=weights)
    peak_weights = levels.max(axis=0) - levels.mean(axis=0) + _MIN_MARKER_WEIGHT
    strengths = np.square(levels * peak_weights).sum(axis=1)
    return np.maximum(shared_matches, strengths / (strengths[reference] + _EPSILON))


def _subtract_background(
    relative_matches: np.ndarray, references: np.ndarray, leading_types: np.ndarray
) -> np.ndarray:
    """Discount each type's matches by its highest match in another type's reference cluster."""
    type_indices = np.arange(len(references))
    # A type that does not lead in its own reference cluster may be absent, so it is no evidence.
    is_leading = leading_types[references] == type_indices
    is_other_type = is_leading[:, None] & (type_indices[:, None] != type_indices)
    backgrounds = (relative_matches[references] * is_other_type).max(axis=0) ** _BACKGROUND_EXPONENT
    return ((relative_matches - backgrounds) / (1 - backgrounds / 2)).clip(min=0)


def _compute_cosine_similarities(profiles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    centered = center_profiles(profiles, sizes)
    directions = centered / (np.linalg.norm(centered, axis=1, keepdims=True) + _EPSILON)
    similarities = directions @ directions.T
    np.fill_diagonal(similarities, 1)
    return similarities

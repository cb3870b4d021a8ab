"""Find unshared labels: those that one batch adds to the vocabulary of the other batches.

Such a label, for example for one patient's malignant cells, is deliberate, and its cells must stay
separate. That does not apply to a spelling variant, or to a coarser or finer label for the same
cells. A *group* is the cells that have one label in one batch.
"""

import re

import numpy as np
import pandas as pd
import scipy.sparse as sp

_MIN_SHARED_FRACTION = 1 / 3  # of a batch's labels
_MAJORITY = 0.5


def find_unshared_labels(
    labels: np.ndarray, batches: np.ndarray, edges: sp.csr_array
) -> np.ndarray:
    """Return a mask of groups, given each group's label name and batch name.

    `edges[g, h]` counts the nearest neighbors that the cells of group g have in group h.
    """
    label_codes, label_names = pd.factorize(labels)
    batch_codes, batch_names = pd.factorize(batches)
    is_used = np.zeros((len(batch_names), len(label_names)), bool)
    is_used[batch_codes, label_codes] = True
    batch_counts = is_used.sum(axis=0)
    is_unique = batch_counts[label_codes] == 1
    fractions = _compute_label_fractions(edges, label_codes, batch_codes)

    # Cluster numbers also recur in every batch, but do not denote the same cells.
    recurring_fractions = fractions[~is_unique] * (batch_counts > 1)
    recurring_rows = np.arange(len(recurring_fractions))
    agreement = recurring_fractions[recurring_rows, label_codes[~is_unique]].sum()
    if agreement <= _MAJORITY * recurring_fractions.sum():
        return np.zeros(len(labels), bool)

    has_batch_name = np.array(list(map(_contains_batch_name, labels, batches, strict=True)))
    # Per batch: the labels that it lacks although most other batches use them.
    is_missing = ~is_used & (batch_counts > _MAJORITY * (len(batch_names) - 1))
    has_other_granularity = _find_granularity_mismatches(
        is_unique & ~has_batch_name, fractions, is_missing, label_codes, batch_codes
    )
    shared_fractions = pd.Series(~is_unique).groupby(batch_codes).transform("mean").to_numpy()
    is_addition = (shared_fractions >= _MIN_SHARED_FRACTION) & ~has_other_granularity
    is_unshared = is_unique & (has_batch_name | is_addition)
    for group in np.flatnonzero(is_unshared & ~has_batch_name):
        unused_names = label_names[~is_used[batch_codes[group]]]
        if any(_is_spelling_variant(labels[group], name) for name in unused_names):
            is_unshared[group] = False
    return is_unshared


def _compute_label_fractions(
    edges: sp.csr_array, label_codes: np.ndarray, batch_codes: np.ndarray
) -> np.ndarray:
    """Return the (n_groups, n_labels) distribution of labels among neighbors in other batches."""
    entries = edges.tocoo()
    edge_counts = entries.data * (batch_codes[entries.row] != batch_codes[entries.col])
    shape = (len(label_codes), label_codes.max() + 1)
    counts = sp.coo_array((edge_counts, (entries.row, label_codes[entries.col])), shape).toarray()
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1)


def _find_granularity_mismatches(
    is_candidate: np.ndarray,
    fractions: np.ndarray,
    is_missing: np.ndarray,
    label_codes: np.ndarray,
    batch_codes: np.ndarray,
) -> np.ndarray:
    """Mark the groups whose label is finer or coarser than other batches' labels for its cells."""
    dominant_labels = fractions.argmax(axis=1)
    missing_fractions = fractions * is_missing[batch_codes]
    # A substitute takes the place of labels that its batch lacks.
    is_substitute = is_candidate & (missing_fractions.sum(axis=1) > _MAJORITY)
    by_replaced_label = pd.Series(is_substitute).groupby([batch_codes, dominant_labels])
    is_finer = is_substitute & (by_replaced_label.transform("sum").to_numpy() > 1)
    is_coarser = np.isin(label_codes, dominant_labels[is_finer])
    is_coarser |= is_substitute & _has_several_labels(missing_fractions)
    is_finer |= is_substitute & np.isin(dominant_labels, label_codes[is_coarser])
    return is_finer | is_coarser


def _has_several_labels(fractions: np.ndarray) -> np.ndarray:
    """Test whether the other labels sum to a tenth of the dominant one, unlike a few outliers."""
    return fractions.sum(axis=1) > 1.1 * fractions.max(axis=1)


def _contains_batch_name(label: str, batch: str) -> bool:
    """Test whether `batch` is a whole word of `label`."""
    if len(batch) == 1 and batch.isalpha():  # a single letter may be a cell type, as in "B cell"
        return False
    pattern = rf"(?<![^\W_]){re.escape(batch)}(?![^\W_])"
    return re.search(pattern, label, re.IGNORECASE) is not None


def _is_spelling_variant(first: str, second: str) -> bool:
    """Test whether labels differ only in case, separators, word order, abbreviation or "cell"."""
    first_words = _split_words(first)
    second_words = _split_words(second)
    if "".join(first_words) == "".join(second_words):
        return True
    if len(first_words) != len(second_words):
        return False
    return all(map(_is_same_word, sorted(first_words), sorted(second_words), strict=True))


def _is_same_word(first: str, second: str) -> bool:
    """Test whether the words are equal, or alphabetic with one a prefix of the other."""
    if first.isalpha() and second.isalpha():
        return first.startswith(second) or second.startswith(first)
    return first == second


def _split_words(label: str) -> list[str]:
    """Return the lowercase words except "cell". A trailing minus, as in CD16-, is part of one."""
    tokens = re.findall(r"[^\W_]+(?:-(?!\w))?", label.casefold())
    return [token for token in tokens if token not in ("cell", "cells")] or tokens

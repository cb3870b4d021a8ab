"""Test whether batch is confounded with cell type or with an experimental condition."""

import numpy as np
import pandas as pd

from mnnlab.checks.finding import Finding, Level, choose_level
from mnnlab.data.groups import Design, Groups
from mnnlab.errors import format_names
from mnnlab.metrics.pseudo_labels import LabeledSubsample

TYPE_TOPIC = "Batch and cell type"
CONDITION_TOPIC = "Batch and condition"
# Thresholds of Cramér's V.
_STRONG_ASSOCIATION = 0.5
_WEAK_ASSOCIATION = 0.15


def check_type_confounding(design: Design) -> Finding:
    """Report how the labels of `design` are associated with its batches."""
    counts = _count_labeled_cells(design)
    unshared_counts = counts[(counts > 0).sum(axis=1) == 1]
    clause = f"Only one batch has {format_names(unshared_counts.index, 30)}"
    return _report_composition(design, "cell types", unshared_counts, clause)


def check_population_confounding(subsample: LabeledSubsample) -> Finding:
    """Report how the pseudo-labels of `subsample` are associated with its batches."""
    counts = _count_labeled_cells(subsample.design)
    # A batch may have cells of a population, but too few to form a cluster of their own.
    unshared_codes = np.flatnonzero(((counts > 0).sum(axis=1) == 1) & ~subsample.has_counterpart)
    names = " or ".join(map(subsample.describe_label, unshared_codes.tolist()))
    clause = f"No other batch has cells like {names}"
    return _report_composition(subsample.design, "populations", counts.iloc[unshared_codes], clause)


def check_condition_confounding(
    batches: Groups, conditions: Groups, column_name: str, is_protected: bool
) -> Finding:
    """Report how `conditions`, from the column `column_name`, are associated with `batches`."""
    counts = _count_labeled_cells(Design(batches, conditions))
    association = _compute_cramers_v(counts)
    statistics = {"Cramér's V": association}
    if is_protected:
        text = f"Differences in {column_name!r} were kept, and mixing is judged within each value."
        return Finding(CONDITION_TOPIC, "note", text, statistics)
    if len(conditions) > 1 and (counts > 0).sum(axis=0).max() == 1:
        text = (
            f"Every batch holds a single value of {column_name!r}, so correcting for batch also "
            f"removes the effect of {column_name!r}. Test it on uncorrected counts, with batches "
            "as replicates."
        )
    elif association >= _STRONG_ASSOCIATION:
        text = (
            f"Batch largely follows {column_name!r} (Cramér's V {association:.2f}); correction "
            f"may weaken its effect. To keep it, integrate with protect_key={column_name!r}."
        )
    else:
        text = f"Batch is not confounded with {column_name!r} (Cramér's V {association:.2f})."
    level: Level = "warning" if association >= _STRONG_ASSOCIATION else "good"
    return Finding(CONDITION_TOPIC, level, text, statistics)


def _report_composition(
    design: Design, labels_noun: str, unshared_counts: pd.DataFrame, unshared_clause: str
) -> Finding:
    """Describe batch composition. `unshared_clause` names the labels of `unshared_counts`."""
    association = _measure_association(design)
    is_strong = association >= _STRONG_ASSOCIATION
    if is_strong:
        comparison = "differ greatly"
    elif association >= _WEAK_ASSOCIATION:
        comparison = "differ somewhat"
    else:
        comparison = "are alike"
    subject = "The batches of one protected condition" if design.protected else "The batches"
    text = f"{subject} {comparison} in their mix of {labels_noun} (Cramér's V {association:.2f})."
    has_unshared_labels = len(unshared_counts) > 0
    if has_unshared_labels:
        fraction = unshared_counts.to_numpy().sum() / _count_labeled_cells(design).to_numpy().sum()
        text += (
            f" {unshared_clause} ({fraction:.1%} of the cells), whose differences from other types "
            "cannot be told from a batch effect."
        )
    if is_strong:
        text += " Confirm by marker genes that the types which mix after correction are the same."
    level = choose_level(is_warning=is_strong, is_note=has_unshared_labels)
    return Finding(TYPE_TOPIC, level, text, {"Cramér's V": association})


def _count_labeled_cells(design: Design) -> pd.DataFrame:
    return design.count_cells().iloc[: len(design.labels or ())]


def _measure_association(design: Design) -> float:
    """Average Cramér's V of label and batch over the protected conditions that have replicates."""
    rows_by_condition = pd.Series(design.condition_codes).groupby(design.condition_codes).indices
    associations = []
    weights = []
    for rows in rows_by_condition.values():
        counts = _count_labeled_cells(design.subset_cells(rows))
        has_replicates = counts.shape[1] > 1
        associations.append(_compute_cramers_v(counts))
        weights.append(counts.to_numpy().sum() * has_replicates + 1e-9)
    return float(np.average(associations, weights=weights))


def _compute_cramers_v(counts: pd.DataFrame) -> float:
    """Compute the association in `counts`, from 0 (independent) to 1 (one determines the other)."""
    table = counts.to_numpy(float)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return 0.0
    inertia = (table**2 / np.outer(table.sum(axis=1), table.sum(axis=0))).sum() - 1
    return float(np.sqrt(max(inertia, 0) / (min(table.shape) - 1)))

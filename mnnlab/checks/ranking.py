"""Rank embeddings by their scores and checks, and give the reason for each rank."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mnnlab.checks import batch_effect, fine_structure, order, overcorrection, score_summary
from mnnlab.data.runs import get_run_name
from mnnlab.io.tables import parse_json_field

# Another seed moves a score by about this much, so a smaller difference is a tie.
_TIE_MARGIN = 0.01
# With a smaller difference in run time, a busy machine could change the recommendation.
_MIN_SLOWDOWN_SECONDS = 30
# A merge of fewer cells stays a warning, and does not outweigh the score.
_MAX_MERGED_FRACTION = 0.05


def rank_embeddings(
    table: pd.DataFrame,
    score_column: str,
    score_title: str,
    checks: Mapping[str, pd.DataFrame],
    baseline_key: str,
) -> dict[str, str]:
    """Return the reason for each embedding's rank, by key, from the best to the worst.

    `table` has the columns `score_column`, `standard_error` and `seconds`. `score_title` is the
    name of the score in a sentence.
    """
    scores = table[score_column].dropna().sort_values(ascending=False, kind="stable")
    exclusions = _find_exclusions(
        {key: checks[key] for key in scores.index if key != baseline_key and key in checks}
    )
    eligible_keys = [key for key in scores.index if key not in exclusions]
    tied_keys = _find_ties(scores[eligible_keys], table["standard_error"])
    warning_topics = {
        key: list(findings.index[findings["level"] == "warning"])
        for key, findings in checks.items()
    }
    best_key = _break_tie(tied_keys, table["seconds"], warning_topics, baseline_key)
    # A run's own report must not say that it is useless while the ranking recommends it.
    if best_key in checks and score_summary.has_no_gain(checks[best_key]):
        tied_keys.append(baseline_key)
        best_key = baseline_key

    no_effect_reason = _explain_absent_batch_effect(checks)
    if no_effect_reason:
        best_key = baseline_key
        best_reason = no_effect_reason
    elif best_key == baseline_key:
        best_reason = "No method safely improves on it."
    else:
        runner_up = next(key for key in [*eligible_keys, baseline_key] if key != best_key)
        comparisons = " and ".join(
            f"{scores[key]:.3f} for {get_run_name(key)}"
            for key in dict.fromkeys([runner_up, baseline_key])
        )
        best_reason = f"Its {score_title} is {scores[best_key]:.3f}, against {comparisons}."
        if best_key != tied_keys[0]:
            best_reason += " They are tied, and it has fewer warnings or is much the faster."
        if warning_topics.get(best_key):
            topics = ", ".join(warning_topics[best_key]).lower()
            best_reason += f" Read its warnings first: {topics}."

    if best_key in tied_keys:
        reasons = {
            key: "Tied." if key in tied_keys else "It scores lower." for key in eligible_keys
        }
    else:
        reasons = dict.fromkeys(eligible_keys, "No correction is needed.")
    reasons |= exclusions
    graph_keys = table.index[table[score_column].isna()]
    reasons |= dict.fromkeys(graph_keys, "Unranked: a graph has no overall score.")
    reasons.pop(best_key, None)
    return {best_key: best_reason} | reasons


def _find_exclusions(checks: Mapping[str, pd.DataFrame]) -> dict[str, str]:
    """Return the reason for each run whose `checks` rule it out, in the order of `checks`."""
    reasons = {key: _explain_exclusion(findings) for key, findings in checks.items()}
    order_levels = {key: findings["level"].get(order.TOPIC) for key, findings in checks.items()}
    # Scores reward mixing stages. If no eligible run keeps their order, that stays a warning.
    if any(level == "good" and not reasons[key] for key, level in order_levels.items()):
        for key, level in order_levels.items():
            if level == "warning" and not reasons[key]:
                reasons[key] = "Passed over: it lost the order of the samples."
    return {key: reason for key, reason in reasons.items() if reason}


def _explain_exclusion(findings: pd.DataFrame) -> str | None:
    """Return the reason why `findings` rule out their run, regardless of the other runs."""
    statistics = findings[findings["level"] == "warning"]["figures"].map(parse_json_field)
    # A few blurred groups stay a warning, because the rest of the embedding is usable.
    if fine_structure.TOPIC in statistics and not statistics[fine_structure.TOPIC].get("blurred"):
        return "Refused: it has lost the cells' own structure."
    merges = statistics.get(overcorrection.MERGED_TOPIC, {})
    # Pseudo-labels are too coarse to overrule the score, which already counts their merging.
    if merges.get("labelled", 1) and merges.get("share of cells", 0) > _MAX_MERGED_FRACTION:
        return "Passed over: it merged cells that should stay apart."
    return None


def _find_ties(scores: pd.Series, standard_errors: pd.Series) -> list[str]:
    """Return the keys of the descending `scores` that are indistinguishable from the first."""
    top_key = scores.index[0]
    difference_errors = np.hypot(standard_errors, standard_errors[top_key])
    return [
        key
        for key in scores.index
        if scores[top_key] - scores[key] <= max(_TIE_MARGIN, 2 * difference_errors[key])
    ]


def _break_tie(
    tied_keys: list[str],
    seconds: pd.Series,
    warning_topics: Mapping[str, list[str]],
    baseline_key: str,
) -> str:
    """Prefer the baseline, then fewer warnings, then a run that is not much slower."""
    seconds = seconds.fillna(0)
    is_slow = seconds > 2 * seconds[tied_keys].min() + _MIN_SLOWDOWN_SECONDS
    return min(
        tied_keys,
        key=lambda key: (key != baseline_key, len(warning_topics.get(key, [])), is_slow[key]),
    )


def _explain_absent_batch_effect(checks: Mapping[str, pd.DataFrame]) -> str | None:
    """Return the reason not to correct, or None if any of `checks` found a batch effect."""
    effects = pd.DataFrame([findings.loc[batch_effect.TOPIC] for findings in checks.values()])
    if any(parse_json_field(statistics)["evident"] for statistics in effects["figures"]):
        return None
    if (effects["level"] == "warning").any():
        return "No batch effect can be told from biology."
    return "No batch effect can be found."

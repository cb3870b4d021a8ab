"""Summarize a run's scores and differentially expressed genes as findings."""

import pandas as pd

from mnnlab.checks.finding import Finding
from mnnlab.data.runs import get_run_name
from mnnlab.errors import format_names
from mnnlab.markers.compare import count_fates
from mnnlab.metrics.catalog import ALL_METRICS, HELD_OUT_SUFFIX, get_summary_metrics
from mnnlab.metrics.table import get_baseline_key

SCORES_TOPIC = "Result"
DEGS_TOPIC = "Differential genes"
_MIN_GAIN = 0.02
_MAX_BIOLOGY_LOSS = 0.05
_NO_GAIN_BRIEF = "No better than the uncorrected data"
_REMEDY = "Compare it with other methods before you use this result."


def summarize_scores(
    scores: pd.DataFrame, key: str, *, is_graph: bool, is_supervised: bool, has_batch_effect: bool
) -> Finding:
    """Compare the row `key` of `scores` with the uncorrected row."""
    numeric_scores = scores.select_dtypes("number")
    before = numeric_scores.loc[get_baseline_key(scores)]
    after = numeric_scores.loc[key]
    gains = after - before
    total_metric, bio_metric, batch_metric = get_summary_metrics(scores)
    run_name = get_run_name(key)

    def describe_change(metric: str) -> str:
        return f"from {before[metric]:.3f} to {after[metric]:.3f}"

    if is_graph:
        total_metric = "batch_entropy"
        text = (
            f"{run_name} gives a graph and no embedding, so few metrics apply. The mixing of "
            f"batches among neighbours (entropy, 0 to 1) went {describe_change(total_metric)}."
        )
    else:
        title = ALL_METRICS[total_metric].title.lower()
        text = f"With {run_name}, the {title} (0 to 1) went {describe_change(total_metric)}"
        if pd.notna(after[bio_metric]):
            text += (
                f": batch removal {describe_change(batch_metric)}, "
                f"and biology kept {describe_change(bio_metric)}"
            )
        text += "."
    if is_supervised and total_metric + HELD_OUT_SUFFIX in gains:
        total_metric += HELD_OUT_SUFFIX
        bio_metric += HELD_OUT_SUFFIX
        text += (
            " It saw the labels that score it. On a half of the cells whose labels were hidden "
            f"from it, the score went {describe_change(total_metric)}."
        )

    statistics = {"gain": float(gains[total_metric])}
    # Without a batch effect there is nothing to gain, so only a loss is a warning.
    required_gain = _MIN_GAIN if has_batch_effect else -_MIN_GAIN
    brief = ""
    if gains[total_metric] <= required_gain:
        brief = _NO_GAIN_BRIEF
    elif gains[bio_metric] < -_MAX_BIOLOGY_LOSS:
        brief = "Biology was lost"
    if brief:
        return Finding(SCORES_TOPIC, "warning", f"{brief}. {text} {_REMEDY}", statistics, brief)
    return Finding(SCORES_TOPIC, "good" if has_batch_effect else "note", text, statistics)


def has_no_gain(findings: pd.DataFrame) -> bool:
    """Return whether `findings`, a table of `check`, rate the run no better than no correction."""
    return "brief" in findings and findings["brief"].get(SCORES_TOPIC) == _NO_GAIN_BRIEF


def summarize_degs(degs: pd.DataFrame) -> Finding:
    """Summarize how correction changed the significant genes in `degs`, from `compare_degs`."""
    counts = count_fates(degs).sum()
    text = (
        "Against a test of the variable genes within uncorrected batches, "
        f"{counts['kept']:,} calls were kept, {counts['gained']:,} gained, "
        f"{counts['lost']:,} lost and {counts['reversed']:,} reversed."
    )
    is_confirmed = degs.loc[degs["fate"].isin(["gained", "reversed"]), "holds_in_one_batch"]
    if len(is_confirmed):
        text += (
            f" Of those gained or reversed, {is_confirmed.mean():.0%} hold within a single batch."
        )
    untestable_groups = degs.loc[degs["fate"] == "untestable", "group"].unique()
    if len(untestable_groups):
        names = format_names(untestable_groups)
        text += f" The genes of {names} cannot be told from batch effects."
    text += " Report the within-batch list: corrected values make p-values too small."
    is_discordant = max(100 * counts["reversed"], counts["gained"], counts["lost"]) > counts["kept"]
    return Finding(DEGS_TOPIC, "warning" if is_discordant else "note", text)

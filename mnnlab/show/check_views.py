"""Render the tables of `check`, and the advice in a table of `recommend`."""

from collections.abc import Mapping

import pandas as pd

from mnnlab.checks.finding import CONTROL_EXPERIMENT_TOPICS, join_examples
from mnnlab.data.runs import get_run_name
from mnnlab.io.tables import parse_json_field
from mnnlab.metrics.catalog import ALL_METRICS, get_summary_metrics
from mnnlab.metrics.table import get_baseline_key
from mnnlab.show.markup import Html, concatenate_html, headline, render_tag, table

_BATCH_EFFECT_TOPIC = "Batch effect"
_RESULT_TOPIC = "Result"
_VERDICT_TOPIC = "Verdict"  # it summarizes the warnings, and is not counted among them
# These findings describe the input data, so they are the same for every run.
_DATA_TOPICS = (_BATCH_EFFECT_TOPIC, "Batch and cell type", "Batch and condition")
_LEVEL_ICONS = {"good": ("✓", "#00785a"), "note": ("i", "#0072b2"), "warning": ("!", "#c24e00")}
_NOT_RUN_TEXT = "Did not run. It repeats the method, so needs trials and one of mnnlab's methods."


def findings(found: pd.DataFrame | Mapping[str, str], level: str = "warning") -> Html:
    """Render findings as a list, each with its topic and an icon for its level.

    A report counts and links all warnings on its first screen, except one with the topic
    `"Verdict"`.

    Parameters
    ----------
    found
        Table of `check` or `check_design`, or texts by topic.
    level
        `"good"`, `"note"` or `"warning"`: the level of all texts if `found` is not a table.

    Returns
    -------
    The list, or empty HTML if there are no findings.

    Examples
    --------
    >>> mnnlab.show.findings(mnnlab.check(result))
    """
    if not isinstance(found, pd.DataFrame):
        found = pd.DataFrame({"text": dict(found), "level": level})
    items = []
    for topic, finding in found.iterrows():
        message = render_tag("span", render_tag("b", f"{topic}.") + f" {finding['text']}")
        icon = _render_level_icon(finding["level"])
        css_class = finding["level"]
        if topic == _VERDICT_TOPIC and css_class == "warning":
            css_class = "caution"
        items.append(render_tag(f'li class="{css_class}"', icon + message))
    return render_tag('ul class="findings"', concatenate_html(items)) if items else Html()


def all_findings(found: pd.DataFrame) -> Html:
    """Render a run's findings, warnings first, and note the control experiments that did not run.

    Parameters
    ----------
    found
        Table of `check`.

    Returns
    -------
    The list of findings.
    """
    warnings_first = found.sort_values("level", key=lambda level: level != "warning", kind="stable")
    notes = dict.fromkeys(_find_skipped_experiments(found), _NOT_RUN_TEXT)
    return findings(warnings_first) + findings(notes, "note")


def checks(by_run: Mapping[str, pd.DataFrame], *, skip_warnings_of: str | None = None) -> Html:
    """Render the checks of several runs side by side.

    Parameters
    ----------
    by_run
        Tables of `check` by run key.
    skip_warnings_of
        Key of a run whose warnings are not listed, because `worries` displays them.

    Returns
    -------
    A table with a row per run and a column per check, followed by each run's warnings. Warnings
    about the input data are omitted.
    """
    combined = pd.concat({get_run_name(key): run_checks for key, run_checks in by_run.items()})
    topics = combined.index.get_level_values(1)
    # The brief of the result is a sentence for `verdict`, not a statistic.
    briefs = combined[(combined["brief"] != "") & (topics != _RESULT_TOPIC)]
    cells = [_render_level_icon(finding.level) + finding.brief for finding in briefs.itertuples()]
    grid = pd.Series(cells, briefs.index).unstack(sort=False).astype(object)
    grid = grid.rename_axis(index="Method", columns=None)
    grid = grid.reindex(columns=dict.fromkeys([*grid, *CONTROL_EXPERIMENT_TOPICS]))
    grid = grid.astype(object).fillna("not run")

    is_skipped = combined.index.get_level_values(0) == get_run_name(skip_warnings_of or "")
    run_warnings = _select_warnings(combined[~topics.isin(_DATA_TOPICS) & ~is_skipped])
    labels = [f"{run_name}: {topic.lower()}" for run_name, topic in run_warnings.index]
    return table(grid) + findings(run_warnings.set_axis(labels))


def verdict(key: str, found: pd.DataFrame, scores: pd.DataFrame) -> Html:
    """Summarize whether one run removed the batch effect without harm.

    Parameters
    ----------
    key
        Key of the run, such as `"X_mnnet"`.
    found
        Table of `check` for the run.
    scores
        Table of `score`, with rows for the run and for the uncorrected data.

    Returns
    -------
    The verdict, followed by the tiles of `figures`.

    Examples
    --------
    >>> mnnlab.show.verdict(result.key, mnnlab.check(result, scores=scores), scores)
    """
    name = get_run_name(key)
    has_batch_effect = parse_json_field(found.loc[_BATCH_EFFECT_TOPIC, "figures"])["evident"]
    run_warnings = _select_warnings(found[~found.index.isin(_DATA_TOPICS)])
    if _RESULT_TOPIC in run_warnings.index:
        finding = run_warnings.loc[_RESULT_TOPIC]
        reason = f"{finding['brief']}." if finding["brief"] else finding["text"]
        message = f"{name} did not help. {reason}"
    elif not has_batch_effect:
        message = f"No batch effect was found, so {name} had nothing to remove."
    elif len(run_warnings):
        topics = ", ".join(run_warnings.index).lower()
        message = f"{name} reduced the batch effect, but read its warnings: {topics}."
    else:
        message = f"{name} reduced the batch effect, and no check that ran found harm."
    level = "good" if has_batch_effect else "note"
    data_warnings = _select_warnings(found[found.index.isin(_DATA_TOPICS)])
    if len(data_warnings):
        message += f" The design needs care: {', '.join(data_warnings.index).lower()}."
    if len(run_warnings) or len(data_warnings):
        level = "warning"
    return findings({_VERDICT_TOPIC: message}, level) + figures(key, found, scores)


def figures(key: str, found: pd.DataFrame | None, scores: pd.DataFrame) -> Html:
    """Render a run's summary scores before and after correction, and how many checks it passed.

    Parameters
    ----------
    key
        Key of the run, such as `"X_mnnet"`.
    found
        Table of `check` for the run. If `None`, the checks are omitted.
    scores
        Table of `score`, with rows for the run and for the uncorrected data.

    Returns
    -------
    A row of tiles.
    """
    uncorrected = scores.loc[get_baseline_key(scores)]
    corrected = scores.loc[key]
    metrics = [metric for metric in get_summary_metrics(scores) if pd.notna(corrected[metric])]
    tiles = {}
    for metric in metrics or ["batch_entropy"]:  # a graph has no summary scores
        label = f"{ALL_METRICS[metric].title}, 0 to 1"
        tiles[label] = f"{uncorrected[metric]:.2f} → {corrected[metric]:.2f}"
    if found is not None:
        label = "Checks passed"
        if n_skipped := len(_find_skipped_experiments(found)):
            label += f"; {n_skipped} did not run"
        tiles[label] = f"{len(found) - len(_select_warnings(found))} of {len(found)}"
    return headline(tiles)


def advice(ranked: pd.DataFrame, by_run: Mapping[str, pd.DataFrame]) -> Html:
    """Render the recommendation, followed by the findings of `worries`.

    Parameters
    ----------
    ranked
        Table of `recommend`.
    by_run
        Tables of `check` by run key.

    Returns
    -------
    A list of findings.
    """
    return findings({"Advice": ranked["advice"].iloc[0]}, "note") + worries(ranked, by_run)


def worries(ranked: pd.DataFrame, by_run: Mapping[str, pd.DataFrame]) -> Html:
    """Render the batch-effect finding, and the warnings about the recommended run.

    Parameters
    ----------
    ranked
        Table of `recommend`.
    by_run
        Tables of `check` by run key. If the recommended run has none, only the warnings about
        the input data are rendered.

    Returns
    -------
    A list of findings.
    """
    first_checks = next(iter(by_run.values()))
    data_checks = first_checks[first_checks.index.isin(_DATA_TOPICS)]
    warnings = _select_warnings(by_run.get(ranked.index[0], data_checks))
    warnings = warnings.drop(index=_BATCH_EFFECT_TOPIC, errors="ignore")
    return findings(pd.concat([first_checks.loc[[_BATCH_EFFECT_TOPIC]], warnings]))


def summarize_warnings(topics: list[str] | None, run_checks: pd.DataFrame | None) -> str | None:
    """Count and list a page's warnings, and count those of `run_checks` that did not run.

    If `topics` is `None`, as for reports of earlier versions, those of `run_checks` are listed.
    """
    if topics is None:
        if run_checks is None:
            return None
        topics = list(_select_warnings(run_checks).index)
    summary = f"{len(topics)}: {join_examples(topics)}" if topics else "none"
    if run_checks is not None and (n_skipped := len(_find_skipped_experiments(run_checks))):
        summary += f" ({n_skipped} checks did not run)"
    return summary


def _select_warnings(run_checks: pd.DataFrame) -> pd.DataFrame:
    return run_checks[run_checks["level"] == "warning"]


def _find_skipped_experiments(run_checks: pd.DataFrame) -> list[str]:
    return [topic for topic in CONTROL_EXPERIMENT_TOPICS if topic not in run_checks.index]


def _render_level_icon(level: str) -> Html:
    symbol, color = _LEVEL_ICONS[level]
    return render_tag(f'b class="mark" style="color:{color}" title="{level}"', symbol) + " "

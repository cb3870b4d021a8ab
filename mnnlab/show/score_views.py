"""Render the tables of `score` and `recommend`."""

from collections.abc import Mapping, Sequence

import pandas as pd

from mnnlab.data.runs import get_run_name
from mnnlab.metrics.catalog import ALL_METRICS, get_summary_metrics, select_metrics
from mnnlab.metrics.table import explain_missing_metrics, get_standard_errors, is_ranked_on_held_out
from mnnlab.show.markup import Html, render_link, table, text


def metrics(scores: pd.DataFrame, names: str | Sequence[str] | None = None) -> Html:
    """Render scores with a row per metric and a column per run.

    Parameters
    ----------
    scores
        Table of `score` or `recommend`.
    names
        Metrics to render. If `None`, all that have a value are rendered.

    Returns
    -------
    The table, with each metric's standard error, direction and meaning.

    Raises
    ------
    InputError
        If `names` contains an unknown metric.

    Examples
    --------
    >>> mnnlab.show.metrics(mnnlab.score(adata, batch_key="batch"), ["ilisi", "kbet"])
    """
    names = select_metrics(scores, names)
    rows = scores[names].T.rename(columns=get_run_name)
    notes = []
    standard_errors = get_standard_errors(scores, names).max()
    if standard_errors.any():
        rows["± error"] = standard_errors
        notes.append(
            "The standard error is the largest of the row, from samples of cells or seeds."
        )
    n_seeds = int(scores["seeds"].max())
    if n_seeds > 1:
        notes.append(f"Each method's figures are means over {n_seeds} seeds.")

    missing_reasons: dict[str, str] = {}
    for _, run_scores in scores.iterrows():
        missing_reasons |= explain_missing_metrics(run_scores)
    rows["Better is"] = [
        "higher" if ALL_METRICS[name].higher_is_better else "lower" for name in names
    ]
    rows["Meaning"] = [_describe_metric(name, missing_reasons) for name in names]
    rows = rows[scores[names].notna().any()].rename(index=lambda name: ALL_METRICS[name].title)
    return table(rows) + text(" ".join(notes))


def ranking(ranked: pd.DataFrame, links: Mapping[str, str] | None = None) -> Html:
    """Render a ranking of runs.

    Parameters
    ----------
    ranked
        Table of `recommend`.
    links
        Relative URLs by run key. The names of these runs become links.

    Returns
    -------
    A table with each run's rank, summary scores, time, memory and the reason for its rank.
    """
    rows = pd.DataFrame({"Rank": ranked["rank"]})
    rows["Method"] = [
        _render_run_name(key, is_supervised, links or {})
        for key, is_supervised in ranked["supervised"].items()
    ]
    for metric in get_summary_metrics(ranked):
        rows[ALL_METRICS[metric].title] = ranked[metric]
    note = "Time and added memory are for the correction alone, perhaps beside other reports."
    if "label_free_total" in ranked:
        note += " Without labels, each batch's own clusters stand in for cell types."
    if is_ranked_on_held_out(ranked):
        rows.insert(3, "On held-out labels", ranked[ranked["ranked_by"].iloc[0]])
        note += (
            " † saw the labels that score it. So the ranks are by one half of the cells, whose "
            "labels such methods were denied in a second run."
        )
    rows["± error"] = ranked["standard_error"].where(ranked["standard_error"] > 0)
    if ranked["seconds"].notna().any():
        rows["Time"] = _format_column(ranked["seconds"], "{:.1f} s")
        rows["Memory"] = _format_column(ranked["added_mib"], "{:,.0f} MiB")
    rows["Why"] = ["Recommended.", *ranked["reason"].iloc[1:]]
    return table(rows.dropna(axis=1, how="all").reset_index(drop=True)) + text(note)


def _describe_metric(name: str, missing_reasons: Mapping[str, str]) -> str:
    meaning = ALL_METRICS[name].meaning
    return f"{meaning} (– {missing_reasons[name]})" if name in missing_reasons else meaning


def _render_run_name(key: str, is_supervised: bool, links: Mapping[str, str]) -> Html:
    name = get_run_name(key)
    html = render_link(name, links[key]) if key in links else Html() + name
    return html + " †" if is_supervised else html


def _format_column(values: pd.Series, format_string: str) -> pd.Series:
    return values.map(format_string.format, na_action="ignore").fillna("–")

"""Read the results of report formats 1 to 4 as the tables and records of the current format."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mnnlab.data.runs import UNCORRECTED_KEY
from mnnlab.metrics.table import ERROR_SUFFIX, make_distribution_columns
from mnnlab.study.output_directory import read_record

SUMMARY_FILE = "summary.json"
RANKING_FILE = "ranking.json"
_STAGES = ("before", "after")
_SUMMARY_PATTERN = re.compile("<!--summary-->(.*)<!--/summary-->", re.DOTALL)
_FIGURE_PATTERN = re.compile("<figure>.*?</figure>", re.DOTALL)

type _MetricsByStage = dict[str, dict[str, Any]]


def read_summary(directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read the tables of scores and of checks from the summary file in `directory`."""
    summary = read_record(directory / SUMMARY_FILE)
    if summary["format_version"] == 1:
        summary = _upgrade_format_1(summary, directory)
    rows = {}
    for key, stage in zip((UNCORRECTED_KEY, summary["key"]), _STAGES, strict=True):
        standard_errors = summary["standard_errors"][stage]
        row = dict.fromkeys(standard_errors, np.nan) | summary["scores"][stage]
        row |= {metric + ERROR_SUFFIX: error for metric, error in standard_errors.items()}
        for metric, values in summary["draws"][stage].items():
            row |= make_distribution_columns(metric, values)
        rows[key] = row | {"is_baseline": int(key == UNCORRECTED_KEY), "seeds": 1}
    scores = pd.DataFrame.from_dict(rows, orient="index")
    scores = scores.assign(label_key=summary["label_key"], **summary["cost"])
    checks = pd.DataFrame(summary["findings"]).set_index("topic")
    return scores, checks


def read_ranking(directory: Path) -> pd.DataFrame:
    """Read the table of `recommend` from the ranking file in `directory`."""
    record = read_record(directory / RANKING_FILE)
    attrs = record["attrs"]
    ranked_by = attrs["metric"] + attrs["basis"]
    table = pd.DataFrame(**record["table"])
    is_baseline = (table.index == UNCORRECTED_KEY).astype(int)
    return table.assign(ranked_by=ranked_by, advice=attrs["advice"], is_baseline=is_baseline)


def read_page_summary(page_path: Path, is_ranked: bool) -> str:
    """Read the `summary` field of a status record from the page of a report that stored none.

    Formats 3 and 4 delimit the Summary section with comments. Earlier ones have no such section.
    """
    if not page_path.is_file():
        return ""
    match = _SUMMARY_PATTERN.search(page_path.read_text(encoding="utf-8", errors="replace"))
    summary = match[1] if match else ""
    return "".join(_FIGURE_PATTERN.findall(summary)[:1]) if is_ranked else summary


def _upgrade_format_1(summary: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Convert `summary` to format 2. Format 1 had three lists of findings, and no `obsm` key."""
    findings = list(summary["data_findings"])
    if summary["cautions"]:
        text = " ".join(summary["cautions"])
        findings.append({"topic": "Not corrected", "level": "warning", "text": text})
    findings += summary["findings"]

    method = summary["title"].split(" (")[0]
    if summary["entered"]:
        key = summary["title"]
    elif method == "bbknn":
        key = method
    else:
        key = f"X_{method}"
    return {
        "key": key,
        "label_key": None,
        "cost": {name: summary[name] for name in ("seconds", "added_bytes")},
        "scores": _merge_held_out_metrics(summary["scores"]),
        "standard_errors": _merge_held_out_metrics(summary["errors"]),
        "draws": _merge_held_out_metrics(_read_distributions(directory / "summary.npz")),
        "findings": [{"figures": {}, "brief": ""} | finding for finding in findings],
    }


def _merge_held_out_metrics(metrics_by_stage: _MetricsByStage) -> _MetricsByStage:
    """Move the metrics under `"<stage>, held out"` to `"<stage>"`, with a suffix to their names."""
    merged = {}
    for stage in _STAGES:
        held_out = metrics_by_stage.get(f"{stage}, held out", {})
        suffixed = {f"{metric}_held_out": value for metric, value in held_out.items()}
        merged[stage] = metrics_by_stage.get(stage, {}) | suffixed
    return merged


def _read_distributions(path: Path) -> _MetricsByStage:
    """Read the metrics' values on subsamples, from arrays named `"draws <stage>: <metric>"`."""
    distributions: _MetricsByStage = {}
    if not path.exists():
        return distributions
    with np.load(path) as arrays:
        for name in arrays:
            if name.startswith("draws "):
                stage, metric = name.removeprefix("draws ").split(": ")
                distributions.setdefault(stage, {})[metric] = arrays[name].tolist()
    return distributions

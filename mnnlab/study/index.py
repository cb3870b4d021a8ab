"""`index.html`, which summarizes and links the reports in an output directory.

It is built from each report's status record and stored tables.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from markupsafe import Markup, escape

from mnnlab import show
from mnnlab.checks.advice import format_advice
from mnnlab.metrics.catalog import ALL_METRICS, get_summary_metrics
from mnnlab.show.check_views import summarize_warnings
from mnnlab.show.markup import Html, concatenate_html, render_link, render_tag
from mnnlab.study.legacy_formats import read_page_summary
from mnnlab.study.output_directory import (
    INDEX_FILE,
    LATEST_FILE,
    OWNER_FILE,
    STATUS_FILE,
    find_owner_files,
    get_failure_reason,
    read_record,
    write_record,
)
from mnnlab.study.ownership import KEPT_DIRECTORY, compute_file_digest, move_aside_if_modified
from mnnlab.study.page import Section, write_page
from mnnlab.study.run_reader import has_saved_run, read_ranking, read_run_tables
from mnnlab.version import __version__

_INDEX_RECORD_FILE = ".mnnlab-index.json"
_LINK_LABELS = {
    "viewer.html": "viewer",
    "metrics.csv": "metrics",
    "degs_to_report.csv": "DEGs",
    "genes.csv": "genes",
    "composition.csv": "composition",
    "predictions.csv": "predictions",
    "mapped.h5ad": "h5ad",
    "cells.csv.gz": "cells",
    "integrated.h5ad": "h5ad",
    "report.ipynb": "notebook",
}


class _Report(NamedTuple):
    """The directory of a report or comparison, and its status record (empty if it has none)."""

    directory: Path
    status: dict[str, Any]

    @classmethod
    def from_directory(cls, directory: Path) -> _Report:
        return cls(directory, read_record(directory / STATUS_FILE))

    @property
    def is_finished(self) -> bool:
        return bool(self.status) and not self.status["reason"]

    @property
    def summary(self) -> Html:
        """The markup stored for the index."""
        if "summary" in self.status:
            return Html(self.status["summary"])
        is_comparison = "comparison.html" in self.status["files"]
        page_path = self.directory / ("comparison.html" if is_comparison else "report.html")
        return Html(read_page_summary(page_path, is_comparison or has_saved_run(self.directory)))

    def get_url(self, file_name: str = "report.html") -> str:
        """Return the URL of a report's file, relative to the index."""
        return f"{self.directory.parent.name}/{self.directory.name}/{file_name}"


def write_index(output_directory: Path, leading_directories: list[Path]) -> Path:
    """Write the index of all data sets in `output_directory`, with `leading_directories` first."""
    all_directories = sorted(path.parent for path in output_directory.glob(f"*/{OWNER_FILE}"))
    sections = []
    for directory in dict.fromkeys([*leading_directories, *all_directories]):
        body = Markup(_render_dataset(directory))
        if body:
            sections.append(Section(escape(read_record(directory / OWNER_FILE)["name"]), body))

    index_path = output_directory / INDEX_FILE
    record_path = output_directory / _INDEX_RECORD_FILE
    digests = read_record(record_path).get("digests", {})
    move_aside_if_modified(output_directory, INDEX_FILE, digests)
    sections += _list_kept_files(output_directory)
    write_page(index_path, "Reports", f"mnnlab {__version__}", sections, is_report=False)
    write_record(record_path, {"digests": {INDEX_FILE: compute_file_digest(index_path)}})
    return index_path


def _list_kept_files(output_directory: Path) -> list[Section]:
    """Return a section that links the files which reruns moved aside, if there are any."""
    directories = [output_directory, *(path.parent for path in find_owner_files(output_directory))]
    urls = sorted(
        path.relative_to(output_directory).as_posix()
        for directory in directories
        for path in (directory / KEPT_DIRECTORY).glob("*")
    )
    if not urls:
        return []
    explanation = show.text(
        "A rerun moved these files aside instead of replacing them, because they were edited or "
        "an earlier version wrote them. Delete those that you do not need."
    )
    items = concatenate_html(render_tag("li", render_link(url, url)) for url in urls)
    body = Markup(explanation + render_tag("ul", items))
    return [Section(Markup("Kept files"), body, is_folded=True)]


def _render_dataset(directory: Path) -> Html:
    """Render the failures, the recommendation and the tables of reports of one data set."""
    status_paths = sorted(directory.glob(f"*/{STATUS_FILE}"))
    reports = [_Report.from_directory(path.parent) for path in status_paths]
    if not reports:
        return Html()
    latest: dict[str, Any] = {"inputs": [], "runs": []} | read_record(directory / LATEST_FILE)
    requested = [report for report in reports if report.directory.name in latest["runs"]]
    finished = [report for report in reports if report.is_finished]
    current = [report for report in finished if report.status["inputs"] in latest["inputs"]]
    earlier = [report for report in finished if report not in current]
    scored = [report for report in current if has_saved_run(report.directory)]
    comparison = _Report.from_directory(directory)
    comparison_url = f"{directory.name}/comparison.html"
    is_compared = comparison.is_finished and comparison.status["inputs"] in latest["inputs"]

    body = _render_failures([comparison, *requested])
    if is_compared:
        reports_by_key = {f"X_{report.status['name']}": report for report in scored}
        body += _render_recommendation(comparison, reports_by_key)
        link = render_link("Compare the methods →", comparison_url)
        if "viewer.html" in comparison.status["files"]:
            link += " · "
            link += render_link("Look up any gene in the viewer →", f"{directory.name}/viewer.html")
        body += render_tag("p", render_tag("b", link))
    elif len(scored) == 1 and (tables := read_run_tables(scored[0].directory)):
        body += _render_recommendation(scored[0], {tables.key: scored[0]})
    for report in finished:
        if not has_saved_run(report.directory):
            body += _render_summary(report, is_current=report in current)
    if current:
        body += _render_rows(map(_make_row, current))
    if earlier:
        body += render_tag("h3", "Earlier runs, not ranked with the latest")
        body += _render_rows(map(_make_earlier_row, earlier))
    if comparison.is_finished and not is_compared:
        body += render_tag("p", render_link("An earlier comparison", comparison_url))
    return body


def _render_failures(reports: list[_Report]) -> Html:
    reasons = {}
    for report in reports:
        if reason := get_failure_reason(report.status):
            reasons[report.status["name"]] = reason
    return show.failures(reasons)


def _render_recommendation(source: _Report, reports_by_key: dict[str, _Report]) -> Html:
    """Render the advice, UMAPs and ranking that `source` stored, linking `reports_by_key`."""
    ranking = read_ranking(source.directory)
    if ranking is None:
        return Html()
    checks = {}
    for key, report in reports_by_key.items():
        if tables := read_run_tables(report.directory):
            checks[key] = tables.checks
    urls = {key: report.get_url() for key, report in reports_by_key.items()}
    advice = show.findings({"Advice": format_advice(ranking)}, "note")
    return advice + source.summary + show.worries(ranking, checks) + show.ranking(ranking, urls)


def _render_summary(report: _Report, is_current: bool) -> Html:
    """Render the Summary section of a report that has no scores, such as a conditions report."""
    if not report.summary.markup:
        return Html()
    title = render_link(report.status["name"], report.get_url())
    if not is_current:
        title += ", from an earlier run"
    return render_tag("h3", title) + report.summary


def _render_rows(rows: Iterable[dict[str, Any]]) -> Html:
    table = pd.DataFrame(rows).dropna(axis=1, how="all")
    return show.table(table, most_rows=len(table))


def _make_row(report: _Report) -> dict[str, Any]:
    tables = read_run_tables(report.directory)
    checks = tables.checks if tables else None
    file_links = [
        str(render_link(label, report.get_url(file_name)))
        for file_name, label in _LINK_LABELS.items()
        if file_name in report.status["files"]
    ]
    return {
        "Report": render_link(report.status["name"], report.get_url()),
        "Warnings": summarize_warnings(report.status.get("warnings"), checks),
        "Files": Html(" · ".join(file_links)),
    }


def _make_earlier_row(report: _Report) -> dict[str, Any]:
    """Make the row of a report that is not ranked, with its overall score and its settings."""
    row = _make_row(report)
    if tables := read_run_tables(report.directory):
        metric = get_summary_metrics(tables.scores)[0]
        row[ALL_METRICS[metric].title] = tables.scores[metric].iloc[-1]
    row["Settings"] = report.status.get("settings")
    return row

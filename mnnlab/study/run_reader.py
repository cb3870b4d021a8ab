"""Read the tables that a run saved. This module must not import torch, which slows startup."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mnnlab.io.tables import parse_json_field, read_csv
from mnnlab.study import legacy_formats
from mnnlab.study.output_directory import STATUS_FILE, read_record

SCORES_FILE = "scores.csv"
CHECKS_FILE = "checks.csv"
RANKING_FILE = "ranking.csv"
COST_COLUMNS = ["seconds", "added_bytes"]


class RunTables(NamedTuple):
    """The saved tables of `score` and `check` for one run."""

    scores: pd.DataFrame
    """First the uncorrected row and last the run's, with `label_key` and `COST_COLUMNS`."""
    checks: pd.DataFrame

    @property
    def key(self) -> str:
        return self.scores.index[-1]


def has_saved_run(directory: Path) -> bool:
    """Return whether `save_run` wrote to `directory`, in any format."""
    return _has_output(directory, SCORES_FILE) or _has_output(
        directory, legacy_formats.SUMMARY_FILE
    )


def read_run_tables(directory: Path) -> RunTables | None:
    """Read the scores and checks in `directory`, or return `None` if it has no saved run."""
    if _has_output(directory, SCORES_FILE):
        scores = read_csv(directory / SCORES_FILE, ["embedding", "label_key"])
        checks = read_csv(directory / CHECKS_FILE, ["topic", "level", "text", "brief"])
        checks["figures"] = checks["figures"].map(parse_json_field)
        return RunTables(scores.set_index("embedding"), checks.set_index("topic"))
    if _has_output(directory, legacy_formats.SUMMARY_FILE):
        return RunTables(*legacy_formats.read_summary(directory))
    return None


def read_ranking(directory: Path) -> pd.DataFrame | None:
    """Read the table of `recommend` in `directory`, or return `None` if it has none."""
    if _has_output(directory, legacy_formats.RANKING_FILE):
        return legacy_formats.read_ranking(directory)
    if not _has_output(directory, RANKING_FILE):
        return None
    ranking = read_csv(directory / RANKING_FILE, ["method", "embedding", "reason", "advice"])
    return ranking.set_index("embedding") if "embedding" in ranking else None  # absent in format 1


def _has_output(directory: Path, name: str) -> bool:
    """Return whether the file `name` exists. One that a status record omits is the user's."""
    path = directory / name
    return path.exists() and name in read_record(directory / STATUS_FILE).get("files", [name])

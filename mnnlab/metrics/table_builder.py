"""Assemble a score table from the evaluations of each embedding."""

import numpy as np
import pandas as pd

from mnnlab.io.cache import Arrays
from mnnlab.metrics.catalog import HELD_OUT_SUFFIX, LABEL_FREE, METRICS
from mnnlab.metrics.table import (
    ERROR_SUFFIX,
    explain_missing_metrics,
    get_standard_errors,
    make_distribution_columns,
)

type ScoreRow = dict[str, float]


def average_over_seeds(evaluations: list[Arrays], suffix: str = "") -> ScoreRow:
    """Average `evaluations`, one per seed, into columns whose metric names end with `suffix`.

    Standard errors combine the variation between seeds with the first seed's sampling error.
    Box-plot values are those of the first seed.
    """
    first_seed = evaluations[0]
    scores = pd.DataFrame([arrays["scores"] for arrays in evaluations], columns=list(METRICS))
    errors = np.hypot(scores.sem().fillna(0), first_seed["errors"])
    row = scores.mean().add_suffix(suffix).to_dict()
    row |= errors.add_suffix(suffix + ERROR_SUFFIX).to_dict()
    for name in METRICS:
        if name in first_seed:
            row |= make_distribution_columns(name + suffix, first_seed[name].tolist())
    return row


def extract_label_free_scores(row: ScoreRow) -> ScoreRow:
    """Rename the summary metrics of `row`, which was computed with pseudo-labels."""
    # A single population has no biology score, and hence no total.
    total_metric = "scib_batch" if np.isnan(row["scib_total"]) else "scib_total"
    source_metrics = (total_metric, "scib_bio", "scib_batch")
    label_free_row = {}
    for name, source_metric in zip(LABEL_FREE, source_metrics, strict=True):
        label_free_row[name] = row[source_metric]
        label_free_row[name + ERROR_SUFFIX] = row[source_metric + ERROR_SUFFIX]
    return label_free_row


def build_score_table(rows: dict[str, ScoreRow]) -> pd.DataFrame:
    """Build the table of `rows` with metrics first, omitting error columns that are all zero."""
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("embedding")
    held_out_names = [name + HELD_OUT_SUFFIX for name in METRICS]
    names = [name for name in (*METRICS, *LABEL_FREE, *held_out_names) if name in table]
    errors = get_standard_errors(table, names)
    table = table.drop(columns=[name + ERROR_SUFFIX for name in names if not errors[name].any()])
    # The copy consolidates the columns, which avoids pandas' fragmentation warning.
    table = table[[*names, *table.columns.drop(names)]].copy()
    table.attrs = {
        "standard_errors": errors.to_dict("index"),
        "missing": {key: explain_missing_metrics(row) for key, row in table.iterrows()},
    }
    return table

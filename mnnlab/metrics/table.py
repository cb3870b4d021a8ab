"""The auxiliary columns of a score table: standard errors, distributions and provenance.

All are numeric, so that they survive a CSV file.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mnnlab.data.runs import UNCORRECTED_KEY
from mnnlab.metrics.catalog import HELD_OUT_SUFFIX, METRICS, explain_missing_metric

ERROR_SUFFIX = "_error"
_PERCENTILES = (5, 25, 50, 75, 95)


def make_distribution_columns(name: str, values: Sequence[float]) -> dict[str, float]:
    """Make the box-plot columns of the metric `name`.

    The `values` of an F1 score are its subsample scores, and get a column each. Those of an
    entropy are evenly spaced quantiles, and are reduced to five percentiles.
    """
    if "_f1" in name:
        return {f"{name}_draw_{number}": value for number, value in enumerate(values, 1)}
    return {
        f"{name}_p{percentile}": float(np.percentile(values, percentile))
        for percentile in _PERCENTILES
    }


def get_metric_distributions(scores: pd.DataFrame, metric: str) -> dict[str, np.ndarray]:
    """Return the box-plot values of `metric` by embedding, held-out if `scores` is ranked so."""
    name = metric + HELD_OUT_SUFFIX if is_ranked_on_held_out(scores) else metric
    distributions = scores.filter(regex=rf"^{re.escape(name)}_(draw_|p)\d+$").dropna(how="all")
    return {key: row.dropna().to_numpy(float) for key, row in distributions.iterrows()}


def is_ranked_on_held_out(scores: pd.DataFrame) -> bool:
    """Test whether `scores` is a table of `recommend` that was ranked on held-out labels."""
    return "ranked_by" in scores and scores["ranked_by"].iloc[0].endswith(HELD_OUT_SUFFIX)


def get_standard_errors(scores: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the standard errors of the metrics `names`. Exact metrics have no column and get 0."""
    errors = scores.reindex(columns=[name + ERROR_SUFFIX for name in names])
    return errors.set_axis(list(names), axis=1).astype(float).fillna(0)


def explain_missing_metrics(row: pd.Series) -> dict[str, str]:
    """Return the reason for each metric that is NaN in `row` of a score table."""
    return {name: explain_missing_metric(name, row) for name in METRICS if pd.isna(row[name])}


def get_baseline_key(scores: pd.DataFrame) -> str:
    """Return the key of the uncorrected row of `scores`."""
    return next(iter(scores.index[scores["is_baseline"] == 1]), UNCORRECTED_KEY)


def compute_mean_square(values: Any) -> float:
    """Compute the mean squared row norm, the checksum of an embedding or graph in a score table."""
    entries = values.data if sp.issparse(values) else values.ravel()
    return float(np.einsum("i,i", entries, entries, dtype=float) / values.shape[0])


def has_current_scores(scores: pd.DataFrame, key: str, values: Any) -> bool:
    """Test whether the row `key` of `scores` was computed from the embedding or graph `values`."""
    if key not in scores.index:
        return False
    checksum = scores["mean_square"].get(key) if "mean_square" in scores else np.nan
    if np.isnan(checksum):  # formats 1 and 2 stored no checksum
        return True
    return bool(np.isclose(checksum, compute_mean_square(values), rtol=1e-7, atol=0))

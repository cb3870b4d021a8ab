"""Significance tests between embeddings on the subsample scores of a metric."""

from itertools import combinations

import numpy as np
import pandas as pd
import scipy  # loads scipy.stats lazily

from mnnlab.core.false_discovery import adjust_p_values
from mnnlab.metrics.table import get_metric_distributions


def compare_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Compare the F1 scores of every pair of embeddings by two-sided Mann-Whitney U tests.

    The observations are scores of overlapping subsamples of one data set. A small p-value
    therefore shows that a difference is stable, not that it is large.

    Parameters
    ----------
    scores
        Table returned by `score` or `recommend`. Rows without F1 scores are skipped.

    Returns
    -------
    DataFrame with one row per metric and pair of embeddings. Its columns are `first` and `second`
    (embedding keys), `difference` (median of the first minus median of the second), `p`,
    `p_adjusted` (Benjamini-Hochberg, within each metric) and `metric` (`"asw_f1"` or `"ari_f1"`).

    Examples
    --------
    >>> scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type")
    >>> tests = mnnlab.compare_scores(scores)
    """
    records = []
    for metric in ("asw_f1", "ari_f1"):
        distributions = get_metric_distributions(scores, metric)
        for first_key, second_key in combinations(distributions, 2):
            first_values = distributions[first_key]
            second_values = distributions[second_key]
            difference = np.median(first_values) - np.median(second_values)
            p_value = scipy.stats.mannwhitneyu(first_values, second_values).pvalue
            records.append((first_key, second_key, difference, p_value, metric))
    table = pd.DataFrame(records, columns=["first", "second", "difference", "p", "metric"])
    table["p"] = table["p"].astype(float).fillna(1)  # NaN if all values are tied
    table.insert(4, "p_adjusted", table.groupby("metric")["p"].transform(adjust_p_values))
    return table

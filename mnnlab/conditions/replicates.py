"""Pooling of samples that are not independent, such as the libraries of one donor."""

from typing import NamedTuple

import pandas as pd

from mnnlab.conditions.columns import is_continuous, is_individual_key
from mnnlab.data.text import format_value


class Pooling(NamedTuple):
    key: str | None
    """The column whose samples are not independent, if there is one."""
    replicate_names: pd.Series
    """The replicate of each sample."""


def find_pooling(factors: pd.DataFrame, tested_columns: pd.DataFrame) -> Pooling:
    """Assign samples to replicates by the first of `factors` that is a donor or is nested.

    Both tables have a row per sample. `tested_columns` has the condition and any interaction.
    """
    sample_names = tested_columns.index.to_series()
    arms = tested_columns.map(format_value).agg(", ".join, axis=1)
    keys = sorted(factors, key=lambda key: (not is_individual_key(key), factors[key].nunique()))
    for key in keys:
        is_nested_factor = is_nested(factors[key], tested_columns.iloc[:, 0])
        if not (is_individual_key(key) or is_nested_factor):
            continue
        replicate_names = factors[key]
        if arms.groupby(replicate_names).nunique().max() > 1:
            replicate_names = replicate_names + ", " + arms
        if not replicate_names.is_unique:
            return Pooling(key, replicate_names)
        if is_nested_factor:
            return Pooling(key, sample_names)
    return Pooling(None, sample_names)


def is_nested(factor: pd.Series, conditions: pd.Series) -> bool:
    """Return whether each level of `factor` has one condition, and each condition has several."""
    if conditions.groupby(factor).nunique().max() > 1:
        return False
    if is_continuous(conditions):
        return factor.nunique() > 3
    return bool(factor.groupby(conditions).nunique().min() > 1)


def pool_covariates(
    covariates: pd.DataFrame, replicate_names: pd.Series
) -> tuple[pd.DataFrame, list[str]]:
    """Make the samples' `covariates` constant within each replicate.

    Continuous ones are averaged. Categorical ones that vary are dropped, and their keys returned.
    """
    pooled = covariates.copy()
    dropped_keys = []
    for key, values in covariates.items():
        by_replicate = values.groupby(replicate_names)
        if by_replicate.nunique().max() <= 1:
            continue
        if is_continuous(values):
            pooled[key] = by_replicate.transform("mean")
        else:
            dropped_keys.append(key)
    return pooled.drop(columns=dropped_keys), dropped_keys

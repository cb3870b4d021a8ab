"""Validation of the `obs` columns that parameters such as `batch_key` and `label_key` name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mnnlab.data.groups import Design, Groups
from mnnlab.data.spelling import drop_placeholders, merge_label_spellings, normalize_labels
from mnnlab.errors import InputError, LimitError, build_unknown_name_error, format_names

type BatchKey = str | Sequence[str]

MAX_BATCHES = 1000
MAX_GROUPS = 1000
_MISSING_AS_TEXT = ("nan", "<NA>")  # what `astype(str)` makes of a missing value


def encode_design(obs: pd.DataFrame, batch_key: BatchKey, label_key: str | None = None) -> Design:
    """Validate and encode the `batch_key` columns, and the `label_key` column if there is one."""
    if len(obs) < 3:
        raise InputError(f"The data has {len(obs)} cells; at least 3 are needed.")
    batches = encode_batches(obs, batch_key)
    _validate_group_count(batches, "batch_key", batch_key, "batch", MAX_BATCHES)
    if label_key is None:
        return Design(batches)
    labels, notes = normalize_labels(_encode_raw_labels(obs, label_key, "label_key"), batches)
    return Design(batches, labels, notes)


def encode_test_design(
    obs: pd.DataFrame, batch_key: BatchKey | None, group_key: str | None
) -> Design:
    """Encode the groups of a test as labels. Unlike a cell type, a group may be "Unknown"."""
    if batch_key:
        batches = encode_design(obs, batch_key).batches
    else:
        batches = Groups.from_series(np.zeros(len(obs)))
    if group_key is None:
        return Design(batches)
    groups = encode_obs_column(obs, group_key, "group_key")
    names = ["" if name in _MISSING_AS_TEXT else name for name in groups.names]
    groups = groups.rename_groups(names)
    if len(groups) == 0:
        raise InputError(
            f"group_key={group_key!r} is empty for every cell. Name another column.",
            parameter="group_key",
        )
    _validate_group_count(groups, "group_key", group_key, "group", MAX_GROUPS)
    groups, notes = merge_label_spellings(groups, batches)
    return Design(batches, groups, notes)


def encode_obs_column(obs: pd.DataFrame, key: str, parameter: str) -> Groups:
    """Encode `obs[key]`. `parameter` is the argument that gave `key`, for error messages."""
    if key not in obs.columns:
        error = build_unknown_name_error("column", key, obs.columns)
        raise InputError(
            f"{parameter} must name a column of the cell metadata (obs). {error}",
            parameter=parameter,
        )
    if isinstance(obs[key], pd.DataFrame):
        raise InputError(f"obs has more than one column called {key!r}. Rename all but one.")
    return Groups.from_series(obs[key])


def encode_complete_column(obs: pd.DataFrame, key: str, parameter: str) -> Groups:
    """Encode `obs[key]`, which must have a value for every cell."""
    groups = encode_obs_column(obs, key, parameter)
    n_missing = (groups.codes < 0).sum()
    if n_missing:
        raise InputError(
            f"{n_missing:,} cells have no {key!r}. Fill it in, or remove them.", parameter=parameter
        )
    return groups


def encode_protected_column(obs: pd.DataFrame, key: str | None, batches: Groups) -> Groups | None:
    """Encode the `protect_key` column. Some condition must span two batches."""
    if key is None:
        return None
    conditions = encode_complete_column(obs, key, "protect_key")
    batches_per_condition = (Design(batches, conditions).count_cells() > 0).sum(axis=1)
    if batches_per_condition.max() < 2:
        raise InputError(
            f"Each value of {key!r} is a single batch, so the two cannot be told apart. Correct "
            "without protect_key, which removes both, or not at all.",
            parameter="protect_key",
        )
    return conditions


def encode_labels(obs: pd.DataFrame, key: str, parameter: str = "label_key") -> Groups:
    """Encode a column of cell types, with placeholders such as "unknown" as missing."""
    return drop_placeholders(_encode_raw_labels(obs, key, parameter))


def encode_batches(obs: pd.DataFrame, batch_key: BatchKey) -> Groups:
    """Encode the batches. With several columns, each combination of values is a batch."""
    keys: list[Any] = list(batch_key) if isinstance(batch_key, list | tuple) else [batch_key]
    if not keys:
        raise InputError(
            "batch_key is empty. Name the obs column that holds each cell's batch.",
            parameter="batch_key",
        )
    columns = [encode_obs_column(obs, key, "batch_key") for key in keys]
    for key, column in zip(keys, columns, strict=True):
        is_missing = column.codes < 0
        if is_missing.any():
            raise InputError(
                f"{is_missing.sum():,} cells have no batch in column {key!r}: "
                f"{format_names(obs.index[is_missing], 3)}. Fill in their batch, or remove them.",
                parameter="batch_key",
            )
    batches = columns[0]
    for column in columns[1:]:
        batches = _combine_groups(batches, column)
    return batches


def _combine_groups(left: Groups, right: Groups) -> Groups:
    codes, combinations = pd.factorize(left.codes * len(right) + right.codes)
    left_codes, right_codes = np.divmod(combinations, len(right))
    names = [
        f"{left.names[left_code]} | {right.names[right_code]}"
        for left_code, right_code in zip(left_codes, right_codes, strict=True)
    ]
    return Groups.from_codes(codes, names)


def _encode_raw_labels(obs: pd.DataFrame, key: str, parameter: str) -> Groups:
    labels = encode_obs_column(obs, key, parameter)
    if len(drop_placeholders(labels)) == 0:
        raise InputError(
            f"{parameter}={key!r} is empty for every cell. Name another column.",
            parameter=parameter,
        )
    _validate_group_count(labels, parameter, key, "group", MAX_GROUPS)
    return labels


def _validate_group_count(
    groups: Groups, parameter: str, key: BatchKey, unit: str, max_groups: int
) -> None:
    """Reject a column of identifiers or measurements, or one with over `max_groups` values."""
    n_cells = int(groups.sizes.sum())
    is_nearly_unique = len(groups) > max(n_cells / 2, 2)
    if is_nearly_unique and (unit == "batch" or len(groups) > 50):
        raise InputError(
            f"{parameter}={key!r} has {len(groups):,} different values for {n_cells:,} cells, such "
            f"as {format_names(groups.names[:2])}, so it looks like barcodes or a measurement. "
            f"Name the column that holds each cell's {unit}.",
            parameter=parameter,
        )
    if len(groups) > max_groups:
        raise LimitError(
            f"{parameter}={key!r} has {len(groups):,} different values; the limit is "
            f"{max_groups:,}. Name a column with coarser groups.",
            parameter=parameter,
        )

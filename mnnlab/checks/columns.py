"""Find the `obs` columns that describe samples rather than single cells."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.data.groups import Groups

_MAX_LEVELS = 200  # or the number of batches, if that is higher
_MIN_CELLS_PER_LEVEL = 10
_N_PREVIEW_ROWS = 5000


class NestedColumns(NamedTuple):
    """The columns that form a hierarchy with the batches."""

    batch_groupings: dict[str, Groups]
    """By name, the columns that group whole batches, such as a treatment."""
    batch_subdivisions: list[Groups]
    """The columns that subdivide batches, such as donors."""


def find_numeric_columns(
    obs: pd.DataFrame, batches: Groups, min_levels: int
) -> dict[str, np.ndarray]:
    """Return the discrete columns with at least `min_levels` numbers, which may be stored as text.

    Missing and non-numeric values become NaN.
    """
    columns = {}
    for name, groups in _iter_discrete_columns(obs, batches):
        numbers = np.asarray(pd.to_numeric(pd.Series(groups.names), errors="coerce"), float)
        numbers = np.where(np.isfinite(numbers), numbers, np.nan)
        if np.isfinite(numbers).sum() >= min_levels:
            columns[name] = np.append(numbers, np.nan)[groups.codes]
    return columns


def find_nested_columns(obs: pd.DataFrame, batches: Groups) -> NestedColumns:
    """Return the columns of `obs` that group or subdivide `batches`."""
    columns = NestedColumns({}, [])
    for name, groups in _iter_discrete_columns(obs, batches):
        n_combinations = _count_combinations(groups, batches)
        if 1 < len(groups) < len(batches) == n_combinations:
            columns.batch_groupings[name] = groups
        elif len(batches) < len(groups) == n_combinations:
            columns.batch_subdivisions.append(groups)
    return columns


def is_constant_within_batches(groups: Groups, batches: Groups) -> bool:
    """Test whether each of `batches` has a single value of `groups`."""
    return _count_combinations(groups, batches) == len(batches)


def _count_combinations(groups: Groups, batches: Groups) -> int:
    return len(pd.unique((groups.codes + 1) * len(batches) + batches.codes))


def _iter_discrete_columns(obs: pd.DataFrame, batches: Groups) -> Iterator[tuple[str, Groups]]:
    max_levels = max(len(batches), min(_MAX_LEVELS, len(obs) // _MIN_CELLS_PER_LEVEL))
    for name, column in obs.items():
        try:
            # The first rows rule out most per-cell measurements without hashing every value.
            is_discrete = (
                column.head(_N_PREVIEW_ROWS).nunique() <= max_levels
                and column.nunique() <= max_levels
            )
        except TypeError:  # unhashable values, such as lists
            continue
        if is_discrete:
            yield str(name), Groups.from_series(column)

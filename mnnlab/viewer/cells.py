"""The cells that the viewer draws: their order, names, coordinates and columns."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.data.groups import Groups
from mnnlab.data.obs_columns import MAX_GROUPS, encode_obs_column
from mnnlab.data.text import format_value, sort_naturally
from mnnlab.errors import InputError
from mnnlab.viewer.packing import (
    Packed,
    pack_floats,
    pack_integers,
    pack_strings,
    pack_within_size,
)

MAX_DRAWN_CELLS = 100_000
_MAX_DISCRETE_VALUES = 20  # a numeric column with more distinct values is continuous
_EQUAL_WEIGHT = 0.2  # the fraction of a sample that is divided equally among groups
_SIGNIFICANT_DIGITS = 5
_COORDINATE_DECIMALS = 4


class Categories(NamedTuple):
    """A categorical column, with `names` in display order."""

    codes: np.ndarray
    """Each cell's index into `names`, or -1."""
    names: list[str]

    @classmethod
    def from_groups(cls, groups: Groups, column: pd.Series | None = None) -> Categories:
        """Order `groups` as `column` does if it is an ordered categorical, or else naturally."""
        names = sort_naturally(groups.names)
        if column is not None and getattr(column.dtype, "ordered", False):
            ranks = {format_value(name): rank for rank, name in enumerate(column.cat.categories)}
            names.sort(key=lambda name: ranks.get(name, len(ranks)))
        new_codes = pd.Index(names).get_indexer(groups.names)
        return cls(np.append(new_codes, -1)[groups.codes], names)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]


type Column = Categories | np.ndarray


def encode_column(obs: pd.DataFrame, key: str, parameter: str) -> Column:
    """Encode `obs[key]` as categories or numbers. `parameter` is named in error messages."""
    column = obs.get(key)
    is_numeric = isinstance(column, pd.Series) and pd.api.types.is_numeric_dtype(column)
    if is_numeric and column.nunique() > _MAX_DISCRETE_VALUES:
        return column.to_numpy(float, na_value=np.nan)
    groups = encode_obs_column(obs, key, parameter)
    if len(groups) > MAX_GROUPS:
        raise InputError(
            f"The column {key!r} in `{parameter}` has {len(groups):,} different values. Name one "
            f"with numbers, or with at most {MAX_GROUPS:,} categories.",
            parameter=parameter,
        )
    return Categories.from_groups(groups, column)


def order_cells(columns: Iterable[Column], n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Permute the rows so that every prefix is a random sample which favors rare categories.

    One order serves samples of any size, since that size depends on how well the data compresses.
    """
    rows = rng.permutation(n_cells)
    positions = np.arange(n_cells, dtype=float)
    for column in columns:
        if isinstance(column, Categories):
            codes = column.codes[rows] + 1
            sizes = np.bincount(codes)
            weights = (1 - _EQUAL_WEIGHT) * sizes / n_cells
            weights += _EQUAL_WEIGHT / np.count_nonzero(sizes)
            ranks = pd.Series(codes).groupby(codes).cumcount().to_numpy()
            positions = np.minimum(positions, ranks / weights[codes])
    return rows[np.argsort(positions, kind="stable")]


def pack_cells(
    names: pd.Index,
    umaps: Mapping[str, np.ndarray],
    columns: Mapping[str, Column],
    cell_order: np.ndarray,
    max_bytes: float,
) -> Packed:
    """Pack the longest prefix of `cell_order` that fits in `max_bytes`."""

    def pack_prefix(n_cells: int) -> Packed:
        rows = cell_order[:n_cells]
        return {
            "count": n_cells,
            "names": pack_strings(names[rows].astype(str).tolist()),
            "umaps": [_pack_umap(title, points[rows]) for title, points in umaps.items()],
            "columns": [_pack_column(title, column, rows) for title, column in columns.items()],
        }

    return pack_within_size(pack_prefix, min(len(cell_order), MAX_DRAWN_CELLS), max_bytes)


def _pack_umap(title: str, points: np.ndarray) -> Packed:
    """Center `points` in the unit square, without changing their aspect ratio. NaN is not drawn."""
    lower = np.nanmin(points, axis=0)
    upper = np.nanmax(points, axis=0)
    x, y = ((points - (lower + upper) / 2) / ((upper - lower).max() or 1) + 0.5).T
    return {
        "title": title,
        "x": pack_floats(x, _COORDINATE_DECIMALS),
        "y": pack_floats(y, _COORDINATE_DECIMALS),
    }


def _pack_column(title: str, column: Column, rows: np.ndarray) -> Packed:
    if isinstance(column, Categories):
        return {
            "title": title,
            "categories": column.names,
            "sizes": column.sizes.tolist(),
            "values": pack_integers(column.codes[rows]),
        }
    values = column[rows]
    finite_values = values[np.isfinite(values)]
    magnitude = np.abs(finite_values).max(initial=0) or 1
    decimals = _SIGNIFICANT_DIGITS - int(np.ceil(np.log10(magnitude)))
    if magnitude < 2**31 and (finite_values % 1 == 0).all():
        decimals = 0
    return {"title": title, "values": pack_floats(values, decimals)}

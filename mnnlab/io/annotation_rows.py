"""Match a sheet's rows to the values of a column that the cells already have, such as a hashtag."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from mnnlab.errors import InputError, format_names
from mnnlab.io.sample_names import Sample
from mnnlab.io.sheet_rows import RowMatch, Sheet, are_rows_equal, find_sample_names


def match_annotation(sheet: Sheet, samples: Sequence[Sample]) -> RowMatch | None:
    """`batch_key` is preferred, then a column with the same name on both sides."""
    shared_columns = set.intersection(*(set(sample.adata.obs) for sample in samples))
    annotations = {
        name: [
            sample.adata.obs[name].astype(str).fillna("").astype("category") for sample in samples
        ]
        for name in samples[0].adata.obs
        if name in shared_columns
        and samples[0].adata.obs[name].nunique() <= 2 * len(sheet.table) + 2
    }
    keys = [key for key in sheet.key_candidates if key not in sheet.row_number_columns]
    scopes = _list_scopes(sheet, samples) if annotations else []
    matches = {}
    for (name, values), key in product(annotations.items(), keys):
        rows = _find_rows(sheet.table[key], values, scopes)
        if rows is not None and _is_plausible(sheet.table[key], name, np.concatenate(rows)):
            matches[name, key] = rows
    if not matches:
        return None

    def rank_pair(pair: tuple[str, str]) -> tuple[bool, bool, int]:
        n_matched = sum(int((rows >= 0).sum()) for rows in matches[pair])
        return pair[0] == pair[1] == sheet.batch_key, pair[0] == pair[1], n_matched

    best_rank = max(map(rank_pair, matches))
    (name, key), *tied_pairs = (pair for pair in matches if rank_pair(pair) == best_rank)
    for pair in tied_pairs:
        if not are_rows_equal(matches[pair], matches[name, key]):
            raise sheet.build_ambiguity_error(key, pair[1], f"values of {name!r}")
    unlisted_values = _describe_unlisted_values(sheet, name, annotations[name], matches[name, key])
    return RowMatch(key, matches[name, key], unlisted_values=unlisted_values)


def _list_scopes(sheet: Sheet, samples: Sequence[Sample]) -> list[list[np.ndarray]]:
    """List masks of the rows that each sample may take: its own by some column, or else all."""
    scopes = []
    for _, column in sheet.table.items():
        names = find_sample_names(column, samples)
        if names.n_matched == len(samples) and not column.is_unique:
            scopes.append([(column == value).to_numpy() for value in names.values])
    return [[np.ones(len(sheet.table), bool)] * len(samples), *scopes]


def _find_rows(
    keys: pd.Series, annotations: list[pd.Series], scopes: list[list[np.ndarray]]
) -> list[np.ndarray] | None:
    """None unless the keys are unique: in the whole table, or in one division by sample."""
    unique_scopes = [masks for masks in scopes if all(keys[mask].is_unique for mask in masks)]
    if not unique_scopes or (len(unique_scopes) > 1 and unique_scopes[0] is not scopes[0]):
        return None
    rows = []
    for values, mask in zip(annotations, unique_scopes[0], strict=True):
        listed = keys[mask & (keys != "")]
        row_by_value = pd.Series(listed.index, listed.to_numpy())
        category_rows = row_by_value.reindex(values.cat.categories, fill_value=-1)
        rows.append(category_rows.to_numpy(int)[values.cat.codes])
    return rows


def _is_plausible(keys: pd.Series, name: str, rows: np.ndarray) -> bool:
    """Return whether the match could be more than a coincidence.

    Columns of different names must share several values, and all of them if they are numbers.
    """
    is_listed = rows >= 0
    if name == keys.name:
        return bool(is_listed.any())
    min_fraction = 1 if keys.str.isdigit().all() else 0.5
    return len(np.unique(rows[is_listed])) > 1 and bool(is_listed.mean() >= min_fraction)


def _describe_unlisted_values(
    sheet: Sheet, name: str, annotations: list[pd.Series], rows: list[np.ndarray]
) -> str:
    """Describe the annotation's values that have no row.

    Calls such as Doublet need no row, unless they would pass for a batch.
    """
    unlisted = pd.concat([v[r < 0].astype(str) for v, r in zip(annotations, rows, strict=True)])
    description = f"{format_names(unlisted.unique())} in {name!r}" if len(unlisted) else ""
    if name == sheet.batch_key and description:
        raise InputError(
            f"{sheet.path.name} has no row for {description}. Add those rows, or remove the cells."
        )
    return description

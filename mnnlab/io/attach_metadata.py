"""Add the columns of metadata tables to the samples' `obs`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.data.obs_columns import BatchKey
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError, build_unknown_name_error, format_names
from mnnlab.io.annotation_rows import match_annotation
from mnnlab.io.cell_rows import CellMatcher
from mnnlab.io.column_types import infer_column_types
from mnnlab.io.sample_names import Sample
from mnnlab.io.sheet_rows import RowMatch, SampleMatcher, Sheet

_MIN_CELL_COVERAGE = 0.1
_SELECTION_COLUMNS = ["cell", "selection"]  # of the file that the viewer saves


class SampleMetadata(NamedTuple):
    table: pd.DataFrame
    """The text of the rows that some cell takes, without keys that `obs` already holds."""
    rows: np.ndarray
    """Each cell's label in `table`, or -1."""
    sheet_row: pd.Series | None
    """The sample's row, if the table is a sample sheet."""
    key: str
    unlisted_values: str


def match_metadata(
    samples: Sequence[Sample],
    sheets: Sequence[pd.DataFrame],
    path: Path,
    metadata_key: str | None,
    batch_key: str,
) -> dict[Sample, SampleMetadata]:
    """Match the samples to the one sheet of a metadata file that fits them."""
    if metadata_key and not any(metadata_key in table for table in sheets):
        raise build_unknown_name_error(
            f"column in {path.name} for metadata_key", metadata_key, sheets[0]
        )
    results = []
    errors = []
    for table in (table for table in sheets if not metadata_key or metadata_key in table):
        sheet = Sheet(table.drop_duplicates(ignore_index=True), path, metadata_key, batch_key)
        try:
            results.append(_match_sheet(sheet, samples))
        except InputError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    for other in results[1:]:
        _require_agreement(results[0], other, path)
    return results[0]


def _require_agreement(
    first: Mapping[Sample, SampleMetadata], second: Mapping[Sample, SampleMetadata], path: Path
) -> None:
    for sample, metadata in first.items():
        other = second[sample]
        for name in metadata.table.columns.intersection(other.table.columns):
            values = metadata.table[name].reindex(metadata.rows).to_numpy()
            other_values = other.table[name].reindex(other.rows).to_numpy()
            is_compared = (metadata.rows >= 0) & (other.rows >= 0)
            if (values != other_values)[is_compared].any():
                raise InputError(
                    f"Two sheets of {path.name} give {sample.name!r} different values of {name!r}. "
                    "Save the right sheet as a file of its own."
                )


def _match_sheet(sheet: Sheet, samples: Sequence[Sample]) -> dict[Sample, SampleMetadata]:
    match, is_key_redundant = _find_rows(sheet, samples)
    redundant_columns = {*sheet.row_number_columns, *([match.key] if is_key_redundant else [])}
    is_used = np.bincount(np.concatenate(match.rows) + 1, minlength=len(sheet.table) + 1)[1:] > 0
    table = sheet.table[is_used].drop(columns=list(redundant_columns))
    sheet_rows = [table.loc[row] for row in match.sample_rows or []] or [None] * len(samples)
    return {
        sample: SampleMetadata(table, rows, sheet_row, match.key, match.unlisted_values)
        for sample, rows, sheet_row in zip(samples, match.rows, sheet_rows, strict=True)
    }


def _find_rows(sheet: Sheet, samples: Sequence[Sample]) -> tuple[RowMatch, bool]:
    """Match by cell, sample or annotation, and return whether `obs` has the key's values."""
    cell_matcher = CellMatcher(sheet, samples)
    cell_match = cell_matcher.match()
    if cell_match and cell_matcher.is_conclusive(cell_match):
        return _validate_coverage(sheet, cell_match.validate(), samples), True
    matcher = SampleMatcher(sheet, samples)
    match = matcher.match() or _match_pooled_files(sheet, samples)
    # A file "1.h5ad" that holds the samples 1 to 4 is not the sample 1, nor is "P1_pool" P1.
    if (
        match
        and not _varies_within_sample(match.key, samples)
        and matcher.names[match.key].level < 2
    ):
        return match, False
    annotation_match = match_annotation(sheet, samples)
    if annotation_match and (not match or _varies_within_sample(annotation_match.key, samples)):
        return annotation_match, annotation_match.key in samples[0].adata.obs
    if match:
        return match, False
    error = matcher.build_error()
    is_cell_table = cell_match and (not error or cell_match.n_rows > 2 * len(samples))
    if cell_match and is_cell_table and cell_matcher.is_cell_column(cell_match.key):
        return _validate_coverage(sheet, cell_match.validate(), samples), True
    raise error or _build_unmatched_error(sheet, samples, samples[0].adata.obs_names)


def _varies_within_sample(name: str, samples: Sequence[Sample]) -> bool:
    return any(name in s.adata.obs and s.adata.obs[name].nunique() > 1 for s in samples)


def _match_pooled_files(sheet: Sheet, samples: Sequence[Sample]) -> RowMatch | None:
    """Match a sheet that has a row per matrix of `cellranger aggr`, instead of per sample."""
    files = {s.matrix: replace(s, name=s.matrix_name, aliases=frozenset()) for s in samples}
    if len(files) == len(samples) or not (match := SampleMatcher(sheet, [*files.values()]).match()):
        return None
    row_by_matrix = dict(zip(files, match.sample_rows or [], strict=True))
    return RowMatch.from_sample_rows(match.key, [row_by_matrix[s.matrix] for s in samples], samples)


def _validate_coverage(sheet: Sheet, match: RowMatch, samples: Sequence[Sample]) -> RowMatch:
    """Another sample's table would have a few of these barcodes by chance."""
    n_matched = sum((rows >= 0).sum() for rows in match.rows)
    if list(sheet.table) == _SELECTION_COLUMNS and n_matched == len(sheet.table):
        return match  # a selection may have no cell of some samples
    is_table_used = 2 * n_matched >= len(sheet.table)
    for sample, rows in zip(samples, match.rows, strict=True):
        is_annotated = not set(sheet.table.columns.drop(match.key)).isdisjoint(sample.adata.obs)
        is_plausible = is_table_used and (is_annotated or (rows >= 0).any())
        if (rows >= 0).mean() < _MIN_CELL_COVERAGE and not is_plausible:
            raise _build_unmatched_error(sheet, [sample], sample.adata.obs_names[rows < 0])
    return match


def _build_unmatched_error(sheet: Sheet, samples: Sequence[Sample], cells: pd.Index) -> InputError:
    subject = f"Its column {sheet.metadata_key!r}" if sheet.metadata_key else "One of its columns"
    return InputError(
        f"{sheet.path.name} has no row for {len(cells):,} of the {samples[0].adata.n_obs:,} cells, "
        f"such as {format_names(cells, 3)}. {subject} must name the cells as the matrix does, "
        f"or name the samples {format_names(sample.name for sample in samples)}. Row numbers name "
        "the samples only if metadata_key (--metadata-key) says so."
    )


def attach_metadata(metadata: Mapping[Sample, SampleMetadata], batch_key: BatchKey) -> None:
    """Add the matched metadata to each sample's `obs`.

    Types are inferred over all tables at once, so that a column has one in every sample.
    """
    if not metadata:
        return
    tables = {id(item.table): item.table for item in metadata.values()}
    text = pd.concat(tables).fillna("")
    identifiers = {*to_key_list(batch_key), *(item.key for item in metadata.values())}
    typed = infer_column_types(text, identifiers)
    has_unlisted_cells = any((item.rows < 0).any() for item in metadata.values())
    for name in text:
        items = {sample: item for sample, item in metadata.items() if name in item.table}
        if all(_is_unchanged(sample.adata.obs, name, item) for sample, item in items.items()):
            continue  # the table was written from this column, whose type and order stay
        existing = [sample.adata.obs[name] for sample in items if name in sample.adata.obs]
        column = typed[name]
        # The values that unlisted cells keep must fit in the column too.
        dtype_kinds = {values.dtype.kind for values in [column, *existing]}
        is_boolean = dtype_kinds == {"b"} and len(existing) == len(metadata)
        if has_unlisted_cells and not (is_boolean or dtype_kinds <= set("iuf")):
            column = text[name].where(text[name] != "").astype("category")
        for sample, item in items.items():
            values = column.loc[id(item.table)].reindex(item.rows)
            _update_column(sample.adata.obs, name, values, item.rows >= 0)


def _is_unchanged(obs: pd.DataFrame, name: str, item: SampleMetadata) -> bool:
    if name not in obs:
        return False
    has_row = item.rows >= 0
    existing = obs[name][has_row].astype(str).fillna("").to_numpy(object)
    return np.array_equal(existing, item.table[name].loc[item.rows[has_row]].to_numpy(object))


def _update_column(obs: pd.DataFrame, name: str, values: pd.Series, has_row: np.ndarray) -> None:
    """Update a column of `obs`. Cells without a row keep their existing value."""
    values = values.set_axis(obs.index)
    if name in obs and not has_row.all():
        if isinstance(values.dtype, pd.CategoricalDtype):
            existing = obs[name].astype(str).to_numpy(object)
            values = values.astype(object).where(has_row, existing).astype("category")
        elif obs[name].dtype.kind == "b":
            values = values.where(has_row, obs[name].to_numpy()).astype(obs[name].dtype)
        else:
            values = values.where(has_row, obs[name].to_numpy(float, na_value=np.nan))
            if obs[name].dtype.kind in "iu" and (values % 1 == 0).all():
                values = values.astype(int)
    obs[name] = values.array

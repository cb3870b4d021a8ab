"""Match a metadata table's rows to cells, by the cells' names."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mnnlab.errors import InputError
from mnnlab.io.barcodes import extract_affixes, extract_sequences, has_sequences
from mnnlab.io.sample_names import Sample
from mnnlab.io.sheet_rows import RowMatch, Sheet, are_rows_equal, find_sample_names

_CELL_HEADING = re.compile("cell|barcode", re.IGNORECASE)
_MIN_AGREEMENT = 0.9


class CellMatch(NamedTuple):
    key: str
    rows: list[np.ndarray]
    n_rows: int
    """The number of table rows that have a cell."""
    conflict: str
    """Why the match is not one to one. Empty if it is."""

    def validate(self) -> RowMatch:
        if self.conflict:
            raise InputError(self.conflict)
        return RowMatch(self.key, self.rows)


class CellMatcher:
    """Finds the column and the spelling under which a table names most cells."""

    def __init__(self, sheet: Sheet, samples: Sequence[Sample]) -> None:
        self.sheet = sheet
        self.samples = samples
        self.cell_names = [sample.adata.obs_names.astype(str) for sample in samples]
        self.n_cells = sum(map(len, self.cell_names))

    def match(self) -> CellMatch | None:
        """None if no column names any cell."""
        matches: list[CellMatch] = []
        keys = self._list_key_candidates()
        for match_column in (
            self._match_exactly,
            self._match_r_names,
            self._match_qualified_names,
            self._match_barcodes,
        ):
            for key in keys:
                match = match_column(key, pd.Index(self.sheet.table[key], dtype=str))
                matches += [match] if match and match.n_rows else []
            n_possible = min(len(self.sheet.table), self.n_cells)
            if any(2 * m.n_rows > n_possible and self._is_text(m.key) for m in matches):
                break
        if not matches:
            return None
        best_rank = max(map(self._rank_match, matches))
        best, *ties = (match for match in matches if self._rank_match(match) == best_rank)
        for tie in ties:
            if tie.key != best.key and not are_rows_equal(tie.rows, best.rows):
                error = self.sheet.build_ambiguity_error(best.key, tie.key, "cells")
                return best._replace(conflict=str(error))
        return best

    def is_conclusive(self, match: CellMatch) -> bool:
        """Return `False` if the cell names may merely coincide with a sample sheet's values."""
        if self._is_text(match.key):
            return not match.conflict or match.n_rows > len(self.samples)
        return match.n_rows > max(self.n_cells / 2, len(self.samples))

    def is_cell_column(self, key: str) -> bool:
        """Return whether a numeric column's heading or position declares that it names cells."""
        column = self.sheet.table[key]
        counts_rows = column.tolist() == [str(number + 1) for number in range(len(column))]
        is_first = key == self.sheet.table.columns[0] and key != self.sheet.batch_key
        is_named = key == self.sheet.metadata_key or _CELL_HEADING.search(key) is not None
        return is_named or (is_first and not counts_rows)

    def _list_key_candidates(self) -> list[str]:
        table = self.sheet.table
        distinct_counts = table.nunique()
        min_count = min(len(table) / len(self.samples), self.n_cells) / 2
        keys = [key for key in table if distinct_counts[key] >= min_count]
        named_key = self.sheet.metadata_key
        if named_key and named_key in keys and distinct_counts[named_key] > len(self.samples):
            return [named_key]
        return keys

    def _is_text(self, key: str) -> bool:
        return not self.sheet.table[key].str.isdigit().all()

    def _rank_match(self, match: CellMatch) -> tuple[int, bool, bool, bool]:
        numbers = pd.to_numeric(self.sheet.table[match.key][:100], errors="coerce")
        counts_rows = (numbers.diff()[1:] == 1).all()
        has_cell_heading = bool(_CELL_HEADING.search(match.key))
        return match.n_rows, not match.conflict, has_cell_heading, not counts_rows

    @cached_property
    def _r_names(self) -> list[pd.Index]:
        return [_to_r_names(names) for names in self.cell_names]

    @cached_property
    def _sequences(self) -> list[pd.Index]:
        return [extract_sequences(names) for names in self.cell_names]

    @cached_property
    def _sample_masks(self) -> list[list[np.ndarray]]:
        return list(_list_sample_masks(self.sheet, self.samples))

    def _match_exactly(self, key: str, listed_names: pd.Index) -> CellMatch | None:
        return self._match_names(key, listed_names, self.cell_names)

    def _match_r_names(self, key: str, listed_names: pd.Index) -> CellMatch | None:
        return self._match_names(key, _to_r_names(listed_names), self._r_names)

    def _match_names(
        self, key: str, listed_names: pd.Index, cell_names: list[pd.Index]
    ) -> CellMatch | None:
        """Match cell names. Barcodes recur, so a sample column is used if it agrees with them."""
        is_listed = _is_in(listed_names, cell_names[0].append(cell_names[1:]))
        if not is_listed.any():
            return None
        unscoped = self._look_up(key, listed_names, cell_names, [is_listed] * len(cell_names))
        scoped_matches = []
        for masks in self._sample_masks:
            match = self._look_up(key, listed_names, cell_names, [m & is_listed for m in masks])
            n_in_scope = (np.any(masks, axis=0) & is_listed).sum()
            n_expected = n_in_scope if unscoped.conflict else unscoped.n_rows
            if not match.conflict and match.n_rows >= max(_MIN_AGREEMENT * n_expected, 1):
                scoped_matches.append(match)
        best = max(scoped_matches, key=lambda match: match.n_rows, default=unscoped)
        for match in scoped_matches:
            if match.n_rows == best.n_rows and not are_rows_equal(match.rows, best.rows):
                return best._replace(
                    conflict=f"Two columns of {self.sheet.path.name} could name each cell's file, "
                    "and they disagree. Set metadata_key (--metadata-key) to the right column."
                )
        return best

    def _match_qualified_names(self, key: str, listed_names: pd.Index) -> CellMatch | None:
        """Match names with a sample prefix or suffix, as from Seurat's merge or `ad.concat`."""
        if listed_names.str.len().max() <= min(
            len(names[0]) for names in self.cell_names if len(names)
        ):
            return None
        listed_names = _unify_separators(listed_names)
        cell_names = []
        for sample, names in zip(self.samples, self.cell_names, strict=True):
            aliases = _unify_separators(pd.Index(sorted({sample.name, *sample.aliases})))
            spellings = (
                _unify_separators(spelling)
                for alias in aliases
                if listed_names.str.contains(alias, regex=False).any()
                for spelling in (f"{alias}." + names, names + f".{alias}")
            )
            no_names = pd.Index([None] * len(names), dtype=str)
            cell_names.append(
                max(spellings, key=lambda s: _is_in(listed_names, s).sum(), default=no_names)
            )
        is_listed = _is_in(listed_names, cell_names[0].append(cell_names[1:]))
        return self._look_up(key, listed_names, cell_names, [is_listed] * len(cell_names))

    def _match_barcodes(self, key: str, listed_names: pd.Index) -> CellMatch | None:
        """Match barcodes with any other affix, such as `_2`. Each affix belongs to one sample."""
        if not has_sequences(listed_names):
            return None
        sequences = extract_sequences(listed_names)
        affixes = extract_affixes(listed_names)
        if affixes.nunique() == 1:
            return self._match_names(key, sequences, self._sequences)
        is_in_sample = np.column_stack([_is_in(sequences, names) for names in self._sequences])
        fractions = pd.DataFrame(is_in_sample).groupby(affixes.to_numpy()).transform("mean")
        is_owner = fractions.to_numpy() > 0.5
        is_owner &= is_owner.sum(axis=1, keepdims=True) == 1
        return self._look_up(key, sequences, self._sequences, list((is_owner & is_in_sample).T))

    def _look_up(
        self, key: str, listed_names: pd.Index, cell_names: list[pd.Index], masks: list[np.ndarray]
    ) -> CellMatch:
        """Find each sample's `cell_names` among the `listed_names` that its mask selects."""
        file_name = self.sheet.path.name
        rows = []
        conflict = ""
        previous_mask = None
        for names, mask in zip(cell_names, masks, strict=True):
            if mask is not previous_mask:  # one hash table then serves all samples
                previous_mask = mask
                is_repeated = listed_names[mask].duplicated()
                unique_names = listed_names[mask][~is_repeated].astype(object)
                row_numbers = np.append(np.flatnonzero(mask)[~is_repeated], -1)
                if is_repeated.any():
                    conflict = _describe_repeat(listed_names[mask][is_repeated][0], file_name)
            rows.append(row_numbers[unique_names.get_indexer(names.astype(object))])
            if (matched := names[rows[-1] >= 0]).has_duplicates:
                conflict = _describe_repeat(matched[matched.duplicated()][0], "the matrix")
        claimed_rows = np.concatenate([np.unique(indices[indices >= 0]) for indices in rows])
        n_rows = len(np.unique(claimed_rows))
        if n_rows < len(claimed_rows):
            conflict = (
                f"Cell names repeat between the files, so {file_name} cannot tell them apart. "
                "Add a column with each cell's file name, or give one table for each file."
            )
        return CellMatch(key, rows, n_rows, conflict)


def _list_sample_masks(sheet: Sheet, samples: Sequence[Sample]) -> Iterator[list[np.ndarray]]:
    """List, for each column that names samples, a mask of each sample's rows."""
    named_keys = [key for key in (sheet.metadata_key, sheet.batch_key) if key in sheet.table]
    for key in dict.fromkeys([*named_keys, *sheet.table]):
        codes, values = pd.factorize(sheet.table[key])
        if 2 * len(values) > len(codes) + len(samples):
            continue
        names = find_sample_names(values.to_series(), samples)
        if 0 < names.n_matched == sum(value is not None for value in names.values):
            yield [codes == code for code in values.get_indexer(names.values)]
            if key in named_keys and names.n_matched == len(samples):
                return


def _is_in(names: pd.Index, candidates: pd.Index) -> np.ndarray:
    """`names.isin(candidates)`, without pandas' Python loop over the candidates."""
    arrays = (pa.array(index, pa.large_string()) for index in (names, candidates))
    return np.asarray(pc.is_in(*arrays))


def _to_r_names(names: pd.Index) -> pd.Index:
    """Remove the difference that R's make.names makes, as between 3p-AC-1 and X3p.AC.1."""
    return names.str.replace(r"\W", ".", regex=True).str.replace(r"^X(\d)", r"\1", regex=True)


def _unify_separators(names: pd.Index) -> pd.Index:
    return names.str.replace(r"[\W_]", ".", regex=True)


def _describe_repeat(name: str, location: str) -> str:
    return (
        f"The cell {name!r} occurs twice in {location}, so its metadata is ambiguous. Give each "
        "cell one name and one row."
    )

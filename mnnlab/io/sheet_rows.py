"""Match a sample sheet's rows to samples."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.errors import InputError, format_names
from mnnlab.io.paths import FILE_SUFFIX_PATTERN
from mnnlab.io.sample_names import Sample

# No heading, or the one that R or pandas gives to row names that it read as a column.
_ROW_NAMES_HEADING = re.compile(r"column \d+|X(\.\d+)?|V1|\.\.\.1|Unnamed: \d+|index|#|No\.?")
_DONOR_HEADING = re.compile("(?i)donor|patient|subject|individual|mouse|animal|replicate")
_SEPARATOR = "[-_. ]"


@dataclass
class Sheet:
    """A metadata table as text, with the parameters that may name its key column."""

    table: pd.DataFrame
    path: Path
    metadata_key: str | None
    batch_key: str

    def __post_init__(self) -> None:
        if self.batch_key not in self.table:  # a heading "Sample" is meant for "sample" too
            headings = {name.casefold(): name for name in self.table}
            self.batch_key = headings.get(self.batch_key.casefold(), self.batch_key)

    @cached_property
    def row_number_columns(self) -> list[str]:
        return [
            name
            for name, column in self.table.items()
            if _ROW_NAMES_HEADING.fullmatch(name)
            and name not in (self.metadata_key, self.batch_key)
            and column.is_unique
            and column.str.fullmatch(r"0|[1-9]\d*").all()
        ]

    @property
    def key_candidates(self) -> list[str]:
        return [self.metadata_key] if self.metadata_key else list(self.table)

    def build_ambiguity_error(self, first: str, second: str, subject: str) -> InputError:
        return InputError(
            f"Both {first!r} and {second!r} in {self.path.name} could name the {subject}, and they "
            "disagree. Set metadata_key (--metadata-key) to the right column."
        )


class RowMatch(NamedTuple):
    key: str
    rows: list[np.ndarray]
    """For each sample, the table's row for each of its cells, or -1."""
    sample_rows: Sequence[int] | None = None
    """The row of each sample, if the table is a sample sheet."""
    unlisted_values: str = ""
    """The values of an `obs` column that have no row, if the table was matched on one."""

    @classmethod
    def from_sample_rows(cls, key: str, rows: list[int], samples: Sequence[Sample]) -> RowMatch:
        pairs = zip(samples, rows, strict=True)
        return cls(key, [np.full(sample.adata.n_obs, row) for sample, row in pairs], rows)


def are_rows_equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return np.array_equal(np.concatenate(first), np.concatenate(second))


class SampleNames(NamedTuple):
    """The value under which one column lists each sample, or None."""

    values: list[str | None]
    level: int
    """0 for the samples' names, 1 if aliases were needed, 2 for their leading words."""

    @property
    def n_matched(self) -> int:
        return len(set(self.values) - {None})


def find_sample_names(column: pd.Series, samples: Sequence[Sample]) -> SampleNames:
    """Leading words, as GSM1 for GSM1_ctrl, count only if no sample is named in full.

    Otherwise P1_relapse would take the row of a sample P1.
    """
    values = column.unique()
    # A value may be a path, a file's name, or a whole number that pandas wrote as a float.
    spellings = _index_by_path_part(values)
    spellings |= {re.sub(r"^(\d+)\.0$", r"\1", FILE_SUFFIX_PATTERN.sub("", v)): v for v in values}
    spellings |= {value: value for value in values}
    exact_values = [spellings.get(sample.name) for sample in samples]
    if None not in exact_values:
        return SampleNames(exact_values, 0)
    for index, sample in enumerate(samples):
        matches = {spellings[alias] for alias in sample.aliases if alias in spellings}
        if exact_values[index] is None and len(matches) == 1:
            exact_values[index] = matches.pop()
    if any(exact_values):
        return SampleNames(exact_values, 1)
    prefixes = (
        [sample.name[: match.start()] for match in re.finditer(_SEPARATOR, sample.name)][::-1]
        for sample in samples
    )
    return SampleNames([next(filter(None, map(spellings.get, p)), None) for p in prefixes], 2)


def _index_by_path_part(values: Iterable[str]) -> dict[str, str]:
    """Return the values that are paths, by each part that only one of them has."""
    paths = defaultdict(set)
    for value in values:
        if len(components := re.split(r"[/\\]", FILE_SUFFIX_PATTERN.sub("", value))) > 1:
            for component in components:
                paths[component].add(value)
    return {
        component: paths[component].pop()
        for component in paths
        if len(paths[component]) == 1 and not component.isdigit()
    }


class SampleMatcher:
    """Finds the one column of a sheet that identifies all samples, one to one."""

    def __init__(self, sheet: Sheet, samples: Sequence[Sample]) -> None:
        self.sheet = sheet
        self.samples = samples
        self.names = {
            key: find_sample_names(sheet.table[key], samples) for key in sheet.key_candidates
        }
        self.rows = {key: self._find_rows(key) for key in self.names}

    def _find_rows(self, key: str) -> list[int | None]:
        """Find each sample's row, or `None` if it has none that is its own."""
        column = self.sheet.table[key]
        values, level = self.names[key]
        listed = column[column.isin(values)].drop_duplicates(keep=False)
        row_by_value = dict(zip(listed, listed.index, strict=True))
        rows = [row_by_value.get(value) if values.count(value) == 1 else None for value in values]
        if level < 2:
            return rows
        return [
            None if row is None or self._names_other_sample(row, key, sample) else row
            for row, sample in zip(rows, self.samples, strict=True)
        ]

    def _names_other_sample(self, row: int, key: str, sample: Sample) -> bool:
        """Return `True` if, say, P1_post matched the donor P1 in the row of the sample P1_pre."""
        fields = self.sheet.table.loc[row]
        longer_names = fields[fields.str.match(re.escape(fields[key]) + _SEPARATOR)]
        return len(longer_names) > 0 and not any(
            name.startswith(sample.name)
            or sample.name.startswith(FILE_SUFFIX_PATTERN.sub("", name))
            for name in longer_names
        )

    def match(self) -> RowMatch | None:
        """None if no column fits, or if the column that should fit lacks a sample."""
        keys = [key for key, rows in self.rows.items() if None not in rows]
        keys = [key for key in keys if key not in self.sheet.row_number_columns] or [
            key for key in keys if self._are_row_names_identifiers(key)
        ]
        if not keys:
            return None
        if self.sheet.batch_key in keys:
            keys = [self.sheet.batch_key]
        best_level = min(self.names[key].level for key in keys)
        key, *other_keys = (key for key in keys if self.names[key].level == best_level)
        if key != self.sheet.batch_key and self._has_incomplete_rival(key):
            return None
        for other_key in other_keys:
            if self.rows[other_key] != self.rows[key]:
                raise self.sheet.build_ambiguity_error(key, other_key, "samples")
        sample_rows = [row for row in self.rows[key] if row is not None]
        return RowMatch.from_sample_rows(key, sample_rows, self.samples)

    def _are_row_names_identifiers(self, key: str) -> bool:
        """Return whether the row names identify the samples.

        Numbers 1 to n in an unnamed column name the samples only if nothing else could.
        """
        table = self.sheet.table
        numbers = table[key].astype(int)
        if numbers.min() > 1 or numbers.max() > len(table):
            return True
        return not any(table[name].is_unique for name in table if name != key)

    def _has_incomplete_rival(self, key: str) -> bool:
        """Return whether another column is evidently the key, and `key` fits by coincidence."""
        for rival, names in self.names.items():
            if None not in self.rows[rival] or rival in self.sheet.row_number_columns:
                continue
            is_unique = self.sheet.table[rival].is_unique
            names_most = names.n_matched > len(self.samples) / 2
            if rival == self.sheet.batch_key and names.level <= max(self.names[key].level, 1):
                if names_most or (is_unique and names.n_matched):
                    return True
            elif names.n_matched and is_unique and names.level < 2:
                is_weak = self.names[key].level == 2 or key in self.sheet.row_number_columns
                is_preferred = re.search("(?i)sample|librar", rival) or _DONOR_HEADING.search(key)
                if is_weak or (names_most and is_preferred):
                    return True
        return False

    def build_error(self) -> InputError | None:
        """Return why the closest column does not fit, or None if no column names any sample."""

        def rank_column(key: str) -> tuple[bool, bool, bool, int]:
            names = self.names[key]
            is_numbering = key in self.sheet.row_number_columns
            return not is_numbering, key == self.sheet.batch_key, names.level < 2, names.n_matched

        keys = [
            key for key, rows in self.rows.items() if None in rows and self.names[key].n_matched
        ]
        if not keys:
            return None
        key = max(keys, key=rank_column)
        unmatched = [
            (sample.name, value)
            for sample, value, row in zip(
                self.samples, self.names[key].values, self.rows[key], strict=True
            )
            if row is None
        ]
        if absent_names := [name for name, value in unmatched if value is None]:
            problem = f"has no row for {format_names(absent_names)}"
        else:
            problem = (
                f"has no single row of its own for {format_names(name for name, _ in unmatched)}"
            )
        return InputError(
            f"The column {key!r} of {self.sheet.path.name} {problem}. Give each sample exactly one "
            "row, or set metadata_key (--metadata-key) to the column that names the samples."
        )

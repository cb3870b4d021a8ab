"""Detection of the encoding, delimiter and header of a text table or workbook sheet."""

import csv
import gzip
import io
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import IO

from mnnlab.errors import InputError

_MAX_INSPECTED_LINES = 60
_MAX_INSPECTED_BYTES = 2**25


def list_sheet_names(path: Path) -> list[str | None]:
    """List a workbook's sheets, the one with most values first. A text file gives `[None]`."""
    return list(_read_sheets_as_text(path)) if path.suffix.lower() == ".xlsx" else [None]


def _read_sheets_as_text(path: Path) -> dict[str, str]:
    import pandas as pd

    sheets = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
    is_filled = {name: sheet != "" for name, sheet in sheets.items()}
    return {
        name: sheets[name].loc[:, is_filled[name].any()].to_csv(sep="\t", header=False, index=False)
        for name in sorted(sheets, key=lambda name: -is_filled[name].sum(axis=None))
    }


def open_text(path: Path, sheet: str | None = None) -> IO[str]:
    """Open UTF-8, UTF-16 or Windows text, gzipped or not, or a workbook's `sheet` as TSV.

    The default `sheet` is the one with most values.
    """
    if path.suffix.lower() == ".xlsx":
        sheets = _read_sheets_as_text(path)
        return io.StringIO(sheets[sheet or next(iter(sheets))])
    from bs4 import UnicodeDammit  # slow to import

    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as stream:
        detection = UnicodeDammit(
            stream.read(_MAX_INSPECTED_BYTES), user_encodings=["utf-8", "cp1252"]
        )
    bom_encodings = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}
    encoding = detection.original_encoding
    return opener(path, "rt", encoding=bom_encodings.get(encoding or "", encoding))


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: list[str]
    """One name a column, blank for R's unnamed row names and for unused columns."""
    first_data_line: int
    """Counted from zero."""
    first_rows: list[list[str]]
    """The fields of the data rows that were inspected."""


def find_layout(path: Path, sheet: str | None = None) -> Layout:
    """Detect the delimiter and the header row from the first lines of `path`."""
    with open_text(path, sheet) as stream:
        lines = list(islice(stream, _MAX_INSPECTED_LINES))
    rows_by_delimiter = {delimiter: _parse_rows(lines, delimiter) for delimiter in "\t;,| "}
    delimiter, rows = max(
        rows_by_delimiter.items(), key=lambda item: _score_delimiter(item[1], item[0])
    )
    if len(rows) < 2 or _score_delimiter(rows, delimiter) == 0:
        raise InputError(
            f"{path.name} has no table. It needs a header row and data rows, with columns "
            "separated by commas, semicolons or tabs."
        )
    width = max(multimode(len(fields) for _, fields in rows), default=0)
    typical_n_filled = max(multimode(sum(map(bool, fields)) for _, fields in rows))
    # A title fills fewer columns than the table; a header may lack only the row names' name.
    for line, fields in rows:
        n_filled = sum(map(bool, fields))
        is_title = n_filled == 1 and fields[0] and (len(fields) > 1 or width > 2)
        if len(fields) >= width - 1 and n_filled >= typical_n_filled - 1 and not is_title:
            first_rows = [row for number, row in rows if number > line]
            return Layout(delimiter, [""] * (width - len(fields)) + fields, line, first_rows)
    raise InputError(f"{path.name} has no header row. Add one that names every column.")


def _parse_rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Parse the rows that are neither blank nor comments, with the number of their last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [field.strip() for field in row]) for row in reader]
    except csv.Error:  # a whole wide line taken as one field: not the delimiter
        return []
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _score_delimiter(rows: list[tuple[int, list[str]]], delimiter: str) -> float:
    """Score how consistently `delimiter` has split `rows` into columns. 0 means not at all."""
    width = max(multimode(len(fields) for _, fields in rows), default=0)
    if width <= 1:
        return 0.0
    n_consistent = sum(max(width - 1, 2) <= len(fields) <= width for _, fields in rows)
    score = n_consistent / len(rows)
    if delimiter == " ":  # spaces also occur within names
        return score / 10
    return score + 0.25 if delimiter in "\t;" else score

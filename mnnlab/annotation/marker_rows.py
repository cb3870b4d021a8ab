"""The rows of a marker file or DataFrame as text. They may differ in length and lack a header."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa

from mnnlab.errors import InputError
from mnnlab.io.delimited import open_text

type Rows = list[list[str]]

_DELIMITERS = "\t;,|"
_INSPECTED_LINES = 200


def read_sheets(path: Path) -> dict[str, Rows]:
    """Read the non-empty rows of each sheet of a workbook, or of a text file as one sheet."""
    try:
        if path.suffix.lower() == ".xlsx":
            tables = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
            return {name: _clean_rows(table.to_numpy()) for name, table in tables.items()}
        with open_text(path) as stream:
            lines = [line for line in stream if line.strip() and not line.startswith(("# ", "##"))]
        if all(re.match(r"[^\t,;]+: ", line) for line in lines):  # as typed in the explorer
            lines = [line.replace(": ", "\t", 1) for line in lines]
        return {path.name: _split_lines(lines, _choose_delimiter(lines[:_INSPECTED_LINES]))}
    except (OSError, EOFError, ValueError, csv.Error, BadZipFile) as error:
        raise InputError(
            f"Cannot read {path.name}: {error}. Save the markers as .csv, .tsv or .xlsx."
        ) from error


def convert_to_rows(table: pd.DataFrame) -> Rows:
    """Convert a DataFrame to rows, with its header, and its index unless that is row numbers."""
    if table.index.name is not None or not pd.api.types.is_integer_dtype(table.index):
        names = [name or "" for name in table.index.names]
        index_table = table.index.to_frame(index=False).set_axis(names, axis=1)
        table = pd.concat([index_table, table.reset_index(drop=True)], axis=1)
    columns = [_format_column(column) for _, column in table.items()]
    return _clean_rows([table.columns]) + [list(row) for row in zip(*columns, strict=True)]


def _format_column(column: pd.Series) -> list[str]:
    if pd.api.types.is_numeric_dtype(column):  # a table of DEGs has millions of numbers
        return pa.array(column).cast(pa.string()).fill_null("").to_pylist()
    return [_format_field(field) for field in column.to_numpy(object, na_value="")]


def _choose_delimiter(lines: list[str]) -> str:
    """Choose the delimiter that splits most lines. Of equals, the others separate genes."""

    def rank_delimiter(delimiter: str) -> tuple[int, bool, int]:
        rows = _split_lines(lines, delimiter)
        split_count = sum(len(row) > 1 for row in rows)
        return split_count, delimiter == "\t", -sum(len(row[0]) for row in rows)

    best = max(_DELIMITERS, key=rank_delimiter)
    return best if 2 * rank_delimiter(best)[0] >= len(lines) else " "


def _split_lines(lines: list[str], delimiter: str) -> Rows:
    return _clean_rows(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _clean_rows(rows: Iterable[Iterable[object]]) -> Rows:
    text_rows = ([_format_field(field) for field in row] for row in rows)
    return [row for row in text_rows if any(row)]


def _format_field(field: object) -> str:
    if isinstance(field, list | tuple | set | np.ndarray):
        return ",".join(map(str, field))
    text = " ".join(str(field).split())
    # `write` escapes what a spreadsheet would take for a formula.
    return text[1:] if text.startswith(("'-", "'+", "'=", "'@")) else text

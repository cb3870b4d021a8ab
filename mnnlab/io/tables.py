"""Tables as delimited text, at full precision and with spreadsheet formulas escaped."""

import json
import re
from pathlib import Path
from typing import Any

import deflate
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mnnlab.core.parallel import map_parallel
from mnnlab.io.atomic import write_atomically

# A spreadsheet would run a field that starts like this as a formula.
_FORMULA_PATTERN = r"('*[=+\-@\t\r])"
_ROWS_PER_BLOCK = 10_000


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` atomically as CSV or TSV, gzipped if `path` ends in `.gz`."""
    table = _move_index_to_columns(table)
    name = path.name.lower()
    delimiter = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
    names = _to_escaped_strings(
        pd.Series([_format_heading(heading) for heading in table.columns], dtype=str)
    )
    columns = [_to_arrow_array(column) for _, column in table.items()]
    arrow_table = pa.table(columns, names.to_pylist())
    options = {
        "delimiter": delimiter,
        "quoting_style": _choose_quoting_style(columns, delimiter),
        "quoting_header": _choose_quoting_style([names], delimiter),
    }

    def compress_block(start: int) -> bytearray:
        buffer = pa.BufferOutputStream()
        block_options = pyarrow.csv.WriteOptions(include_header=start == 0, **options)
        pyarrow.csv.write_csv(arrow_table.slice(start, _ROWS_PER_BLOCK), buffer, block_options)
        return deflate.gzip_compress(buffer.getvalue(), 1)

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        if name.endswith(".gz"):  # a gzip file may have several members
            starts = range(0, max(len(table), 1), _ROWS_PER_BLOCK)
            stream.writelines(map_parallel(compress_block, starts))
        else:
            pyarrow.csv.write_csv(arrow_table, stream, pyarrow.csv.WriteOptions(**options))


def read_csv(path: Path, text_columns: list[str]) -> pd.DataFrame:
    """Read a file from `write_table`, with `text_columns` as unescaped strings."""
    dtypes = dict.fromkeys(text_columns, str)
    table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""])
    for name in table.filter(text_columns):
        table[name] = table[name].fillna("").map(unescape_formula)
    return table.rename(columns=unescape_formula).copy()


def unescape_formula(field: str) -> str:
    """Remove the apostrophe that `write_table` puts before text such as `-/-`."""
    return field[1:] if field.startswith("'") and re.match(_FORMULA_PATTERN, field[1:]) else field


def _move_index_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Turn the index into columns, unless it is unnamed integers, which are only positions."""
    if table.index.names == [None] and pd.api.types.is_integer_dtype(table.index):
        return table
    names = ["name" if name is None else name for name in table.index.names]
    return table.reset_index(names=names, allow_duplicates=True)


def _format_heading(name: object) -> str:
    return " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)


def _to_arrow_array(column: pd.Series) -> pa.Array:
    if pd.api.types.is_float_dtype(column) or pd.api.types.is_integer_dtype(column):
        return pa.array(column, from_pandas=True)
    return _to_escaped_strings(
        column.map(_format_field, na_action="ignore") if column.dtype == object else column
    )


def _format_field(value: object) -> str:
    if isinstance(value, dict | list | tuple | np.ndarray):
        return json.dumps(value, ensure_ascii=False, default=lambda x: np.asarray(x).tolist())
    return str(value)


def _to_escaped_strings(column: pd.Series) -> pa.Array:
    text = pa.array(column.astype("string"), from_pandas=True)
    return pc.replace_substring_regex(text, f"^{_FORMULA_PATTERN}", r"'\1")


def _choose_quoting_style(columns: list[pa.Array], delimiter: str) -> str:
    """Quote only if a field requires it, since pyarrow's "needed" quotes every string."""
    string_columns = (
        column for column in columns if column.type in (pa.string(), pa.large_string())
    )
    pattern = f'["{delimiter}\r\n]'
    for column in string_columns:
        if pc.any(pc.match_substring_regex(column, pattern)).as_py():
            return "needed"
    return "none"


def parse_json_field(field: Any) -> Any:
    """Return a table's dict or list, parsing the JSON if the table was read from a CSV file."""
    return json.loads(field) if isinstance(field, str) else field

"""Read a table of metadata as text."""

import csv
import re
from itertools import islice
from pathlib import Path

import pandas as pd

from mnnlab.errors import InputError
from mnnlab.io.delimited import find_layout, open_text
from mnnlab.io.tables import unescape_formula

_KEY_HEADING = re.compile(r"(cell|sample)?[ _.]?(id|name|barcode)?s?", re.IGNORECASE)


def read_metadata(path: Path, sheet: str | None = None) -> pd.DataFrame:
    """Read every field as text, so that `007` and `NA` are preserved."""
    layout = find_layout(path, sheet)
    width = len(layout.header)
    rows = []
    with open_text(path, sheet) as stream:
        lines = islice(stream, layout.first_data_line, None)
        reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
        for row in reader:
            fields = [unescape_formula(" ".join(field.split())) for field in row]
            if any(fields[width:]):
                raise InputError(
                    f"Line {layout.first_data_line + reader.line_num} of {path.name} has "
                    f"{len(fields)} fields, but the header has {width}. Put quotes around any "
                    f"value that contains {layout.delimiter!r}."
                )
            if any(fields):
                rows.append((fields + [""] * width)[:width])
    header = layout.header
    if not header[0] and rows and rows[0][0] and _KEY_HEADING.fullmatch(rows[0][0]):
        header = rows.pop(0)  # a title with commas can look just like R's short header
    names = [unescape_formula(name) or f"column {number}" for number, name in enumerate(header, 1)]
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(f"{path.name} has two columns called {repeated[0]!r}. Rename one.")
    table = pd.DataFrame(rows, columns=names, dtype=object)
    return table.loc[:, (table != "").any().to_numpy() | [bool(name) for name in header]]

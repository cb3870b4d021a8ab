"""The table of what was found among the inputs, and what became of it."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mnnlab.io.attach_metadata import SampleMetadata
from mnnlab.io.inputs import InputFiles
from mnnlab.io.matrix_file import MatrixFile
from mnnlab.io.sample_names import Sample

_COLUMNS = ["path", "sample", "cells", "used", "reason"]


def build_input_table(
    inputs: InputFiles, metadata: Mapping[Sample, SampleMetadata]
) -> pd.DataFrame:
    """Build a row for each sample, and then one for each matrix that is not used."""
    rows: list[dict[str, Any]] = []
    sample_names: dict[MatrixFile, list[str]] = {}
    for sample in inputs.samples:
        sample_names.setdefault(sample.matrix, []).append(sample.name)
        values = [sample.matrix.label, sample.name, sample.adata.n_obs, True, ""]
        rows.append(dict(zip(_COLUMNS, values, strict=True)))
        if sample in metadata and (sheet_row := metadata[sample].sheet_row) is not None:
            rows[-1] |= {_name_sheet_column(name): value for name, value in sheet_row.items()}
    for matrix in (matrix for matrix in inputs.matrices if not matrix.is_used):
        names = sample_names.get(_find_used_replacement(matrix), [])
        values = [matrix.label, "".join(names) if len(names) == 1 else "", matrix.n_cells]
        rows.append(dict(zip(_COLUMNS, [*values, False, matrix.reason], strict=True)))
    table = pd.DataFrame(rows).astype({"cells": "Int64"})
    repeated_name = _name_sheet_column("sample")
    if repeated_name in table and (table[repeated_name] == table["sample"])[table["used"]].all():
        del table[repeated_name]
    return table.fillna(dict.fromkeys(table.columns.drop("cells"), ""))


def format_input_table(table: pd.DataFrame) -> str:
    """Left-aligned columns for a terminal, with the long `reason` last."""
    text = table.assign(used=table["used"].map({True: "yes", False: "no"})).astype(str).fillna("")
    rows = [[*text.columns.drop("reason"), "reason"]]
    rows += text[rows[0]].to_numpy().tolist()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _name_sheet_column(name: str) -> str:
    return f"{name} (sheet)" if name in _COLUMNS else name


def _find_used_replacement(matrix: MatrixFile) -> MatrixFile:
    visited = {matrix}
    while matrix.replacement and matrix.replacement not in visited:
        matrix = matrix.replacement
        visited.add(matrix)
    return matrix

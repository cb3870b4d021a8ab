"""The samples in a matrix of `cellranger aggr`, whose barcodes end in the sample's number."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.errors import InputError, format_names
from mnnlab.io.column_types import infer_column_types
from mnnlab.io.formats import read_library_ids
from mnnlab.io.metadata import read_metadata

_SHEET_NAME = re.compile(r"(?i)([^.].*?)??[._-]?(aggregation(_csv)?|aggr)\.csv(\.gz)?")
_PATH_COLUMNS = (
    r"molecule_h5|sample_outs|.*_(file|folder)|atac_fragments|per_barcode_metrics|.*molecule_info"
)


def find_aggregation_sheets(matrix: Path) -> list[Path]:
    """Find aggregation.csv: beside the matrix with its prefix, as on GEO, or in `outs`."""
    directories = [matrix.absolute().parent]
    if ".mtx" in matrix.name:
        directories.append(directories[-1].parent)
    if directories[-1].name == "count":
        directories.append(directories[-1].parent)
    for directory in directories:
        prefixes = {
            path: match[1] or ""
            for path in sorted(directory.glob("*[aA]ggr*"))
            if (match := _SHEET_NAME.fullmatch(path.name))
            and re.match(rf"{re.escape(match[1])}[._-]" if match[1] else "", matrix.name)
        }
        if prefixes:
            longest_prefix = max(prefixes.values(), key=len)
            return [path for path, prefix in prefixes.items() if prefix == longest_prefix]
    return []


def is_aggregation_sheet(table: pd.DataFrame) -> bool:
    return "molecule_h5" in table or "sample_outs" in table


def split_aggregated(
    adata: AnnData, matrix: Path, metadata_sheets: Sequence[pd.DataFrame] = ()
) -> dict[str, AnnData]:
    """Return the samples by name, or nothing if the matrix has only one.

    Names come from an aggregation sheet, else from the `.h5` file, else they are the numbers.
    """
    suffixes = adata.obs_names.str.replace(r"^.*-([1-9]\d{0,3})$|^.*$", r"\1", regex=True)
    if suffixes.nunique() < 2 or (suffixes == "").any():
        return {}
    rows = suffixes.astype(int).to_numpy() - 1
    sheet = _read_sheet(matrix, metadata_sheets)
    library_ids = read_library_ids(matrix) if matrix.suffix.lower() == ".h5" else []
    if sheet is not None:
        names = _annotate_from_sheet(adata, sheet, rows, matrix)
    elif len(library_ids) > rows.max():
        names = np.array(library_ids)[rows]
    elif adata.obs_names.str.fullmatch(r"[ACGT]{12,}-\d+").all():
        names = suffixes.to_numpy()
    else:
        return {}
    return {str(name): adata[names == name].copy() for name in pd.unique(names)}


def _read_sheet(matrix: Path, metadata_sheets: Sequence[pd.DataFrame]) -> pd.DataFrame | None:
    paths = find_aggregation_sheets(matrix)
    sheets = [read_metadata(path) for path in paths]
    if not all(sheet.equals(sheets[0]) for sheet in sheets):
        names = format_names(path.name for path in paths)
        raise InputError(f"{names} each describe {matrix.name}, and differ. Remove all but one.")
    return next(iter(sheets or filter(is_aggregation_sheet, metadata_sheets)), None)


def _annotate_from_sheet(
    adata: AnnData, sheet: pd.DataFrame, rows: np.ndarray, matrix: Path
) -> np.ndarray:
    """Add the sheet's further columns to `adata.obs`, and return each cell's sample name."""
    if rows.max() >= len(sheet):
        raise InputError(
            f"The aggregation sheet lists {len(sheet)} samples, but a barcode of {matrix.name} "
            f"ends in -{rows.max() + 1}. Use the sheet of the same run of cellranger aggr."
        )
    key = next(iter(sheet.filter(["sample_id", "library_id"])), sheet.columns[0])
    annotations = sheet.loc[:, ~sheet.columns.str.fullmatch(f"{re.escape(key)}|{_PATH_COLUMNS}")]
    annotations = infer_column_types(annotations.rename(columns={"batch": "batch_in_file"}))
    for name, column in annotations.items():
        adata.obs[name] = column.array[rows]
    return sheet[key].to_numpy()[rows]

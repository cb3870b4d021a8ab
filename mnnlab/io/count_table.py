"""An expression matrix from a table, in either orientation."""

import re
from collections.abc import Iterator, Set
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.errors import InputError
from mnnlab.io import table_names as names
from mnnlab.io.delimited import Layout, find_layout, open_text
from mnnlab.io.tables import unescape_formula

_VALUES_PER_CHUNK = 20_000_000
_MAX_INSPECTED_COLUMNS = 200
_MIN_AXIS_LENGTH = 10  # a table of differential genes has fewer columns
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def is_count_table(path: Path) -> bool:
    """Return whether the first rows look like expression values, not metrics or a sheet."""
    try:
        rows = find_layout(path).first_rows
    except InputError:
        return False
    fields = pd.DataFrame([row[1:][-_MAX_INSPECTED_COLUMNS:] for row in rows])
    values = fields.replace(",", ".", regex=True).apply(pd.to_numeric, errors="coerce")
    values = values.dropna(axis=1, how="all").to_numpy(float)
    is_numeric = values.shape[1] > fields.shape[1] / 2 and not (values < 0).any()
    min_length = 2 if (values % 1 == 0).all() else _MIN_AXIS_LENGTH
    return is_numeric and min(values.shape) >= min_length and max(values.shape) >= _MIN_AXIS_LENGTH


def find_gene_axis(layout: Layout, genes: Set[str]) -> names.GenesIn | None:
    """Find the axis whose first names are among `genes`, or return `None` if neither's are."""
    row_fraction = np.mean([not genes.isdisjoint(row[:2]) for row in layout.first_rows])
    column_fraction = np.mean([name in genes for name in layout.header])
    if max(row_fraction, column_fraction) < 0.05:
        return None
    return "rows" if row_fraction > column_fraction else "columns"


def read_count_table(path: Path, genes_in: names.GenesIn | None, cells: Set[str]) -> AnnData:
    """Read a count table. Rows and columns of annotations go to `obs` and `var`.

    If `genes_in` is `None`, it is inferred, with `cells` as the names in a metadata table.
    """
    layout = find_layout(path)
    adata = _read_values(path, layout)
    index_header = _replace_row_numbers(adata, layout.header[0], path)
    names.validate_axis_names(path.name, index_header, adata.obs_names, adata.var_names)
    genes_in = genes_in or names.infer_gene_axis(
        path.name, index_header, adata.obs_names, adata.var_names, cells
    )
    if genes_in == "rows":
        adata = adata.T
    names.validate_gene_names(path.name, adata.var_names)

    is_cell = ~adata.obs_names.str.fullmatch(names.GENE_ANNOTATION_PATTERN, case=False)
    is_gene = ~names.is_annotation_name(adata.var_names, names.CELL_ANNOTATION_PATTERN)
    obs = adata.obs.assign(**adata[:, ~is_gene].to_df().to_dict("list"))[is_cell]
    var = adata.var.assign(**adata[~is_cell].to_df().T.to_dict("list"))[is_gene]
    return AnnData(sp.csr_matrix(adata.X[is_cell][:, is_gene]), obs, var)


def _replace_row_numbers(adata: AnnData, index_header: str, path: Path) -> str:
    """Replace numeric `obs_names` by a column of names, if any. Return the index's heading."""
    name_columns = [
        heading
        for heading in adata.obs
        if re.fullmatch(r"(?i)(gene|cell)?[ _.]?(name|symbol|barcode|id)?s?", heading)
        and adata.obs[heading].nunique() > adata.n_obs / 2
    ]
    if not name_columns or pd.to_numeric(adata.obs_names, errors="coerce").hasnans:
        return index_header
    heading = name_columns[0]
    if index_header and not re.fullmatch(r"(?i)index|X|no|.*id", index_header):
        raise InputError(f"In {path.name}, move the names in {heading!r} to the first column.")
    adata.obs_names = adata.obs.pop(heading).to_numpy(str)
    return heading


def _read_values(path: Path, layout: Layout) -> AnnData:
    """Read the table in the file's orientation, with its annotation columns in `obs`."""
    blocks: list[sp.csr_matrix] = []
    annotations = []
    punctuated_numbers = []
    for chunk in _iter_chunks(path, layout):
        if not blocks:
            is_annotation = _find_annotation_columns(chunk)
        annotations.append(chunk.loc[:, is_annotation])
        values = chunk.loc[:, ~is_annotation]
        punctuated_numbers += _list_punctuated_numbers(values)
        blocks.append(sp.csr_matrix(_parse_numbers(path, values)))
    if is_annotation.all():
        raise InputError(f"{path.name} has no columns of numbers beside its first column of names.")
    _validate_separators(path, punctuated_numbers)
    var = pd.DataFrame(index=values.columns)
    return AnnData(sp.vstack(blocks, "csr"), pd.concat(annotations), var)


def _iter_chunks(path: Path, layout: Layout) -> Iterator[pd.DataFrame]:
    """Yield the table's nonblank rows in chunks, labeled with their row and column names."""
    header = pd.Index(layout.header).map(unescape_formula)
    named_columns = [index for index, name in enumerate(header) if name and index]
    with open_text(path) as stream:
        chunks = pd.read_csv(
            stream,
            sep=layout.delimiter,
            skiprows=layout.first_data_line,
            names=range(len(header)),
            dtype=str if layout.delimiter == ";" else {0: str},  # with ";", 1.234 may mean 1234
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            low_memory=False,
            chunksize=max(2, _VALUES_PER_CHUNK // len(header)),
        )
        for chunk in chunks:
            chunk = chunk[chunk.notna().any(axis=1)]
            has_unnamed_column = chunk.drop(columns=[0, *named_columns]).notna().any(axis=None)
            has_extra_fields = not pd.api.types.is_integer_dtype(chunk.index)
            if has_unnamed_column or has_extra_fields or chunk[0].isna().any():
                raise InputError(
                    f"{path.name} has values in a row or column without a name. Put the names in "
                    "the first column and the header, and remove anything else."
                )
            row_names = chunk[0].str.strip().map(unescape_formula).rename(None)
            chunk = chunk[named_columns].set_axis(row_names).set_axis(header[named_columns], axis=1)
            yield chunk


def _validate_separators(path: Path, numbers: list[str]) -> None:
    """Raise `InputError` if a point or comma in `numbers` could be a thousands separator."""
    for separator in ".,":  # if both occur, one of the two must group thousands
        numbers_with_separator = [number for number in numbers if separator in number]
        if numbers_with_separator and all(map(_GROUPED.fullmatch, numbers_with_separator)):
            example = numbers_with_separator[0]
            raise InputError(
                f"{path.name} has numbers such as {example}, which could mean either "
                f"{example.replace(',', '.')} or {re.sub('[.,]', '', example)}. Save it without "
                "thousands separators, with commas between columns and points for decimals."
            )


def _find_annotation_columns(table: pd.DataFrame) -> np.ndarray:
    """Mask the columns that have an annotation's name, or text and no number."""
    pattern = f"{names.GENE_ANNOTATION_PATTERN}|{names.CELL_ANNOTATION_PATTERN}"
    is_annotation = names.is_annotation_name(table.columns, pattern).copy()
    for index in np.flatnonzero(table.dtypes.map(lambda dtype: dtype.kind not in "iuf")):
        fields = table.iloc[:, index].dropna().astype(str).str.strip()
        has_number = fields.str.fullmatch(r"[-+\d.,eE ]+|NA|NaN").any()
        is_annotation[index] |= len(fields) > 0 and not has_number
    return is_annotation


def _parse_numbers(path: Path, table: pd.DataFrame) -> np.ndarray:
    """Convert `table` to float32, accepting decimal commas."""
    if table.select_dtypes(exclude="number").shape[1] == 0:
        values = table.to_numpy(np.float32)
    else:
        text = pd.Series(table.to_numpy(str).ravel()).str.strip().str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").to_numpy(np.float32).reshape(table.shape)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        field = table.iat[row, column]
        raise InputError(
            f"{path.name} has {'nothing' if pd.isna(field) else repr(str(field))} in row "
            f"{table.index[row]!r}, column {table.columns[column]!r}, where a number belongs. "
            "Write 0 for no counts."
        )
    return values


def _list_punctuated_numbers(table: pd.DataFrame) -> list[str]:
    """List the distinct numbers that were read as text and contain a point or a comma."""
    distinct_values = pd.unique(table.select_dtypes(exclude="number").to_numpy(object).ravel())
    fields = (str(value).strip() for value in distinct_values)
    return [field for field in fields if re.search("[.,]", field)]

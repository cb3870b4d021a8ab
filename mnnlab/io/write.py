"""Write an AnnData or a table in the format given by the file extension."""

from pathlib import Path

import pandas as pd
from anndata import AnnData

from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.io.store import write_store
from mnnlab.io.tables import write_table

_STORE_SUFFIXES = (".h5ad", ".zarr")
_TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz")


@translate_memory_errors
def write(data: AnnData | pd.DataFrame | pd.Series, path: str | Path) -> None:
    """Write an AnnData or a table to a file, atomically.

    Parameters
    ----------
    data
        An AnnData, in memory or backed, or a table. It is not modified.
    path
        The output path. It ends in `.h5ad` or `.zarr` for an AnnData, and in `.csv`, `.tsv`,
        `.csv.gz` or `.tsv.gz` for a table. Missing directories are created.

    Returns
    -------
    None. An existing file at `path` is replaced only once the new one is complete.

    Raises
    ------
    InputError
        If the extension does not suit `data`, or `path` is read-only or is a directory with other
        contents.

    Notes
    -----
    Backed matrices are copied in blocks, so `path` may be the file that they are read from.

    A table's index is written first, unless it is unnamed and has integers. Lists and dicts are
    written as JSON. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Examples
    --------
    >>> mnnlab.write(adata, "integrated.h5ad")
    >>> mnnlab.write(adata.obs, "cells.csv.gz")
    """
    path = Path(path).expanduser()
    if isinstance(data, AnnData):
        _require_suffix(path, "an AnnData", _STORE_SUFFIXES)
        write_store(data, path)
    elif isinstance(data, pd.DataFrame | pd.Series):
        _require_suffix(path, "a table", _TABLE_SUFFIXES)
        write_table(pd.DataFrame(data), path)
    else:
        raise InputError(
            f"Cannot write a {type(data).__name__}. Give an AnnData, such as result.adata, or a "
            "table, and then the path."
        )


def _require_suffix(path: Path, data_description: str, suffixes: tuple[str, ...]) -> None:
    if not path.name.lower().endswith(suffixes):
        raise InputError(
            f"Cannot write {data_description} as {path.name!r}. "
            f"End the name in {' or '.join(suffixes)}."
        )

"""Write an AnnData as `.h5ad` or zarr, including its backed matrices."""

import os
import warnings
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_numeric_dtype, is_string_dtype

from mnnlab.data.anndata_utils import get_named_layers, make_shallow_copy
from mnnlab.data.backed import is_on_disk, is_stored_under, iter_blocks, list_backed_matrices
from mnnlab.data.features import get_gene_names
from mnnlab.errors import InputError, format_names, warn
from mnnlab.io.atomic import write_atomically
from mnnlab.io.paths import is_zarr

_VALUES_PER_DENSE_CHUNK = 2**18


def write_store(adata: AnnData, path: Path) -> None:
    """Write `adata` atomically: as zarr if `path` ends in `.zarr`, and otherwise as `.h5ad`."""
    as_zarr = path.suffix.lower() == ".zarr"
    _require_replaceable(adata, path, as_zarr)
    storable = _make_storable_copy(adata)
    with write_atomically(path) as temporary_path:
        if as_zarr:
            import zarr

            storable.write_zarr(temporary_path, consolidate_metadata=False)
            _copy_backed_matrices(adata, zarr.open_group(temporary_path, mode="r+"))
        else:
            storable.write_h5ad(temporary_path)
            with h5py.File(temporary_path, "r+") as file:
                _copy_backed_matrices(adata, file)


def to_storable_name(name: object) -> str:
    """Replace each slash, which HDF5 reads as a group separator, by a division slash."""
    return str(name).replace("/", "∕")


def _require_replaceable(adata: AnnData, path: Path, as_zarr: bool) -> None:
    if as_zarr and path.is_file():
        raise InputError(f"{path} is a file, and a zarr store is a directory. Choose another name.")
    if path.is_dir() and not (as_zarr and (is_zarr(path) or not any(path.iterdir()))):
        raise InputError(f"{path} is a directory that holds something else. Choose another name.")
    if any(is_stored_under(matrix, path) for matrix in list_backed_matrices(adata)):
        raise InputError(
            f"This AnnData is still being read from {path}, and would lose its values if that "
            "were replaced. Choose another name."
        )


def _make_storable_copy(adata: AnnData) -> AnnData:
    """Make a shallow copy that anndata can write, without the backed matrices."""
    # The run records are storable by construction, so only other entries are probed.
    uns = {key: value for key, value in adata.uns.items() if key == "mnnlab"}
    dropped_keys: list[str] = []
    user_entries = {key: value for key, value in adata.uns.items() if key != "mnnlab"}
    uns |= _to_storable_mapping(user_entries, dropped_keys)
    storable = make_shallow_copy(
        adata,
        lambda matrix: None if is_on_disk(matrix) else matrix,
        _to_storable_table,
        uns=uns,
        obsm={to_storable_name(key): _convert_value(value) for key, value in adata.obsm.items()},
        varm={to_storable_name(key): _convert_value(value) for key, value in adata.varm.items()},
    )
    if dropped_keys:
        warn(
            f"The format cannot hold {format_names(dropped_keys)} of uns. "
            "Everything else was saved."
        )
    return storable


def _copy_backed_matrices(adata: AnnData, store: Any) -> None:
    if is_on_disk(adata.X):
        _copy_matrix(adata.X, store, "X")
    for name, layer in get_named_layers(adata).items():
        if is_on_disk(layer):
            _copy_matrix(layer, store["layers"], name)
    if adata.raw is not None and is_on_disk(adata.raw.X):
        annotations = {"var": _to_storable_table(adata.raw.var), "varm": dict(adata.raw.varm)}
        ad.io.write_elem(store, "raw", annotations)
        store["raw"].attrs.update({"encoding-type": "raw", "encoding-version": "0.1.0"})
        _copy_matrix(adata.raw.X, store["raw"], "X")


def _copy_matrix(matrix: Any, group: Any, name: str) -> None:
    """Copy a backed `matrix` to `group[name]`, one block of rows at a time."""
    blocks = iter_blocks(matrix)
    first_block = next(blocks)
    if not isinstance(first_block, np.ndarray):
        ad.io.write_elem(group, name, first_block, dataset_kwargs={"indptr_dtype": "int64"})
        for block in blocks:
            ad.io.sparse_dataset(group[name]).append(block)
        return

    options = {"shape": matrix.shape, "dtype": first_block.dtype}
    if isinstance(group, h5py.Group):
        array = group.create_dataset(name, **options)
    else:
        n_columns = matrix.shape[1]
        chunk_shape = (1 + _VALUES_PER_DENSE_CHUNK // n_columns, n_columns)
        array = group.create_array(name, chunks=chunk_shape, overwrite=True, **options)
    array.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    start = 0
    for block in chain([first_block], blocks):
        array[start : start + len(block)] = block
        start += len(block)


def _to_storable_mapping(entries: Mapping[Any, Any], dropped_keys: list[str]) -> dict[str, Any]:
    """Convert `entries` recursively, appending the keys of unstorable values to `dropped_keys`."""
    storable: dict[str, Any] = {}
    for key, value in entries.items():
        name = to_storable_name(key)
        if isinstance(value, Mapping):
            storable[name] = _to_storable_mapping(value, dropped_keys)
        elif _can_store(value):
            storable[name] = value
        elif _can_store(converted := _convert_value(value)):
            storable[name] = converted
        else:
            dropped_keys.append(key)
    return storable


def _convert_value(value: object) -> object:
    """Convert collections, paths and tables to types that anndata writes."""
    if isinstance(value, tuple | set | frozenset | range):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _to_storable_table(value) if isinstance(value, pd.DataFrame) else value


def _to_storable_table(table: pd.DataFrame) -> pd.DataFrame:
    """Copy `table`, with columns of text, mixed values or dates as string categoricals."""
    storable = table.drop(columns="_index", errors="ignore").rename(columns=to_storable_name)
    storable.index = pd.Index(get_gene_names(table).astype(str).to_numpy(object), dtype=object)
    for name, column in storable.items():
        if not _is_storable_column(column):
            storable[name] = column.astype(object).map(str, na_action="ignore").astype("category")
    return storable


def _is_storable_column(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return is_numeric_dtype(column.cat.categories) or is_string_dtype(column.cat.categories)
    return is_numeric_dtype(column)


def _can_store(value: object) -> bool:
    """Return whether anndata can write `value`, by trying it on an in-memory file."""
    with h5py.File(f"probe{id(value)}", "w", driver="core", backing_store=False) as file:
        try:
            with warnings.catch_warnings(action="ignore"):
                ad.io.write_elem(file, "value", value)
        except MemoryError:
            raise
        except Exception:  # anndata's errors for an unknown type share no base class
            return False
    return True

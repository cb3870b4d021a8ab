"""Readers of the HDF5 and zarr formats."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.anndata_utils import ANNOTATION_SLOTS, make_shallow_copy
from mnnlab.errors import InputError
from mnnlab.io.hdf5_arrays import read_vector
from mnnlab.io.snapshot import open_snapshot

# The datasets of each `var` column, in Cell Ranger 3 and later, and in Cell Ranger 2.
_10X_VAR_DATASETS = {
    "gene_ids": "features/id",
    "feature_types": "features/feature_type",
    "genome": "features/genome",
}
_LEGACY_10X_VAR_DATASETS = {"gene_ids": "genes"}


def open_store(path: Path) -> Any:
    """Open the root group of an HDF5 file or a zarr directory, read-only."""
    if path.is_dir():
        import zarr

        return zarr.open_group(path, mode="r")
    return h5py.File(path, "r")


def estimate_matrix_bytes(path: Path) -> int:
    """Estimate the memory that the matrices of an `.h5ad` file or zarr store would need."""
    store = open_store(path)
    names = ("X", "layers", "raw/X", "raw.X")
    return sum(_count_bytes(store[name]) for name in names if name in store)


def _count_bytes(element: Any) -> int:
    if hasattr(element, "dtype"):
        return int(np.prod(element.shape)) * element.dtype.itemsize
    return sum(_count_bytes(element[name]) for name in element)


def read_h5ad(path: Path) -> AnnData:
    """Read an `.h5ad` file into memory, as anndata does, but its sparse matrices in parallel."""
    with open_store(path) as store:
        if "encoding-type" in store.attrs and "raw.X" not in store:
            return ad.experimental.read_dispatched(store, _read_element)
    return ad.read_h5ad(path)  # a legacy layout


def _read_element(read_default: Callable[[Any], Any], name: str, element: Any, iospec: Any) -> Any:
    if iospec.encoding_type not in ("csr_matrix", "csc_matrix"):
        return read_default(element)
    suffix = "array" if ad.settings.use_sparse_array_on_read else "matrix"
    matrix_type = getattr(sp, iospec.encoding_type.replace("matrix", suffix))
    return matrix_type(_read_sparse_arrays(element), tuple(element.attrs["shape"]))


def _read_sparse_arrays(group: Any) -> tuple[np.ndarray, ...]:
    return tuple(read_vector(group[name]) for name in ("data", "indices", "indptr"))


def read_backed(path: Path) -> AnnData:
    """Read the annotations into memory, and leave every cells × genes matrix on disk."""
    store = open_snapshot(path) if path.is_dir() else open_store(path)
    if path.is_file() and "encoding-type" not in store.attrs:  # a legacy layout, left to anndata
        return make_shallow_copy(ad.read_h5ad(path, backed="r"))
    slots = _read_elements(store, ("obs", "var", *ANNOTATION_SLOTS))
    if "X" in store:
        slots["X"] = _open_matrix(store["X"])
    if "layers" in store:
        slots["layers"] = {name: _open_matrix(store["layers"][name]) for name in store["layers"]}
    if "raw/X" in store:
        slots["raw"] = _read_elements(store["raw"], ("var", "varm"))
        slots["raw"]["X"] = _open_matrix(store["raw/X"])
    return AnnData(**slots)


def _read_elements(group: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: ad.io.read_elem(group[name]) for name in names if name in group}


def _open_matrix(element: Any) -> Any:
    return element if hasattr(element, "dtype") else ad.io.sparse_dataset(element)


def _list_matrix_groups(store: Any) -> list[Any]:
    """List the 10x matrices: one per genome in Cell Ranger 2, and otherwise a single one."""
    groups = (group for group in store.values() if hasattr(group, "keys"))
    return [group for group in groups if {"indptr", "barcodes"} <= set(group)]


def read_10x_h5_header(path: Path) -> tuple[int, int, int] | None:
    """Count the features, barcodes and stored values. Return `None` without a 10x matrix."""
    with open_store(path) as store:
        if not (groups := _list_matrix_groups(store)):
            return None
        n_features = sum(int(group["shape"][0]) for group in groups)
        return n_features, len(groups[0]["barcodes"]), sum(len(group["data"]) for group in groups)


def read_library_ids(path: Path) -> list[str]:
    """Read the sample name of each barcode suffix, in order, from a Cell Ranger `.h5` file."""
    with open_store(path) as store:
        names = np.atleast_1d(store.attrs.get("library_ids", [])).tolist()
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def read_10x_h5(path: Path) -> AnnData:
    """Read a 10x `.h5` file, with the genes of all its genomes."""
    with open_store(path) as store:
        adatas = [_read_10x_group(group) for group in _list_matrix_groups(store)]
    if not adatas:
        raise InputError(
            f"{path.name} is not a 10x matrix. If it is an AnnData, rename it to .h5ad."
        )
    return adatas[0] if len(adatas) == 1 else ad.concat(adatas, axis="var", join="outer")


def _read_10x_group(group: Any) -> AnnData:
    def read_strings(name: str) -> np.ndarray:
        return group[name][:].astype(str)

    gene_names = read_strings("features/name" if "features/name" in group else "gene_names")
    var = pd.DataFrame(index=gene_names)
    datasets = _10X_VAR_DATASETS if "features" in group else _LEGACY_10X_VAR_DATASETS
    for column, dataset in datasets.items():
        if dataset in group:
            var[column] = read_strings(dataset)
    matrix = sp.csr_matrix(_read_sparse_arrays(group), tuple(group["shape"][:][::-1]), np.float32)
    return AnnData(matrix, pd.DataFrame(index=read_strings("barcodes")), var)


def read_loom(path: Path) -> AnnData:
    """Read the main matrix of a loom file, with its one-dimensional attributes."""
    import loompy

    def read_annotations(attributes: Any, *index_keys: str) -> pd.DataFrame:
        columns = {key: values for key, values in attributes.items() if np.ndim(values) == 1}
        table = pd.DataFrame(columns)
        index_key = next((key for key in index_keys if key in table), None)
        if index_key is None:
            raise InputError(f"{path.name} has no {index_keys[0]} attribute to give names. Add it.")
        return table.set_index(table.pop(index_key).astype(str).to_numpy())

    with loompy.connect(str(path), "r", validate=False) as loom:
        return AnnData(
            sp.csr_matrix(loom.sparse().T, dtype=np.float32),
            read_annotations(loom.ca, "CellID", "obs_names", "cell_names"),
            read_annotations(loom.ra, "Gene", "var_names", "gene_names"),
        )

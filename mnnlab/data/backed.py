"""Row access to matrices that stay in an HDF5 file or a zarr store."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData
from anndata.abc import CSRDataset

from mnnlab.core.digest import compute_digest
from mnnlab.core.progress import track_progress
from mnnlab.data.anndata_utils import get_named_layers
from mnnlab.data.memory import is_in_memory
from mnnlab.data.sparse import to_float_csr, unify_index_dtypes
from mnnlab.errors import InputError

# Seeking one row costs about as much as reading this many consecutive rows.
_ROWS_PER_SEEK = 20
_BLOCK_VALUES = 2**23


class BackedRowView(CSRDataset):
    """Selected rows of a backed CSR or dense matrix, read only when they are indexed."""

    source: Any
    rows: np.ndarray

    def __init__(self, source: Any, rows: np.ndarray) -> None:
        is_nested = isinstance(source, BackedRowView)
        self.source = source.source if is_nested else source
        self.rows = source.rows[rows] if is_nested else rows

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.source.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def group(self) -> Any:
        return _get_element(self.source)

    @property
    def backend(self) -> str:
        return "hdf5" if hasattr(self.group, "file") else "zarr"

    def append(self, sparse_matrix: Any) -> None:
        raise InputError("Filtered cells on disk are read-only. Load them with to_memory() first.")

    def __getitem__(self, index: Any) -> sp.csr_matrix:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        sorted_rows, inverse = np.unique(self.rows[rows], return_inverse=True)
        block = sp.csr_matrix(read_rows(self.source, sorted_rows))[inverse.ravel()]
        return block[:, columns if isinstance(columns, slice) else np.ravel(columns)]

    def to_memory(self) -> sp.csr_matrix:
        return self[:]


def list_backed_matrices(adata: AnnData) -> list[Any]:
    matrices = [adata.X, *get_named_layers(adata).values()]
    if adata.raw is not None:
        matrices.append(adata.raw.X)
    return [matrix for matrix in matrices if matrix is not None and not is_in_memory(matrix)]


def is_on_disk(matrix: Any) -> bool:
    """Return whether `matrix` is an HDF5 or zarr element. A Dask array is not."""
    return hasattr(_get_element(matrix), "attrs")


def is_stored_under(matrix: Any, directory: Path) -> bool:
    """Return whether `matrix` reads its zarr chunks by path from within `directory`."""
    root = _get_zarr_root(matrix)
    return root is not None and root.resolve().is_relative_to(directory.resolve())


def iter_blocks(matrix: Any) -> Iterator[Any]:
    """Yield at least one block of rows, or of columns for CSC, in the stored dtype."""
    source = matrix.source if isinstance(matrix, BackedRowView) else matrix
    is_csc = getattr(source, "format", None) == "csc"
    length = max(source.shape[1 if is_csc else 0], 1)
    step = max(1, _BLOCK_VALUES * length // max(count_stored_values(source), 1))
    for start in track_progress(range(0, length, step), "Copying values"):
        span = slice(start, start + step)
        block = unify_index_dtypes(source[:, span] if is_csc else source[span])
        if isinstance(matrix, BackedRowView):
            is_in_block = (matrix.rows >= start) & (matrix.rows < span.stop)
            block = block[matrix.rows[is_in_block] - start]
        yield block


def read_rows(matrix: Any, rows: np.ndarray) -> sp.csr_array:
    """Read the ascending `rows`. Unless they are sparse in their span, the whole span is read."""
    if isinstance(matrix, BackedRowView):
        return read_rows(matrix.source, matrix.rows[rows])
    start = int(rows[0]) if len(rows) else 0
    stop = int(rows[-1]) + 1 if len(rows) else 0
    if stop - start > _ROWS_PER_SEEK * len(rows):
        return to_float_csr(matrix[rows])
    span = to_float_csr(matrix[start:stop])
    return span if stop - start == len(rows) else span[rows - start]


def count_stored_values(matrix: Any) -> int:
    """Count the stored values. For a `BackedRowView`, the count is an estimate."""
    if isinstance(matrix, BackedRowView):
        return count_stored_values(matrix.source) * matrix.shape[0] // matrix.source.shape[0]
    values = matrix.group["data"] if hasattr(matrix, "group") else matrix
    return int(np.prod(values.shape))


def compute_file_signature(matrix: Any) -> str | None:
    """Compute a digest of the metadata of the matrix's files, or `None` if that is unreliable."""
    if isinstance(matrix, BackedRowView):
        signature = compute_file_signature(matrix.source)
        return signature and compute_digest(signature, matrix.rows)
    element = _get_element(matrix)
    if hasattr(element, "file"):
        # Writes may wait in HDF5's buffers, and the path may lead to a newer file by now.
        if (element.file.mode, element.file.driver) != ("r", "sec2"):
            return None
        stats = [os.fstat(element.file.id.get_vfd_handle())]
    elif root := _get_zarr_root(matrix):
        stats = [file.stat() for file in sorted((root / element.path).rglob("*"))]
    else:
        return None
    metadata = [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
    return compute_digest(element.name, metadata)


def _get_zarr_root(matrix: Any) -> Path | None:
    store = getattr(_get_element(matrix), "store", None)
    root = getattr(store, "root", None)
    return root if isinstance(root, Path) else None


def _get_element(matrix: Any) -> Any:
    """Return the HDF5 or zarr object: a sparse dataset's group, or a dense array itself."""
    return getattr(matrix, "group", matrix)

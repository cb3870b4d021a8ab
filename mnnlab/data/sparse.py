"""Conversions and fast paths for scipy's sparse matrices."""

from copy import copy
from typing import Any

import numpy as np
import scipy.sparse as sp

from mnnlab.core.csr import gather_entries, repeat_by_entry, select_entries


def unify_index_dtypes(matrix: Any) -> Any:
    """Give `indices` and `indptr` one dtype. anndata can load a mix, which scipy cannot slice."""
    is_compressed = sp.issparse(matrix) and matrix.format in ("csr", "csc")
    if not is_compressed or matrix.indices.dtype == matrix.indptr.dtype:
        return matrix
    dtype = matrix.indices.dtype if matrix.nnz < 2**31 else np.int64
    indices = matrix.indices.astype(dtype, copy=False)
    return type(matrix)((matrix.data, indices, matrix.indptr.astype(dtype)), matrix.shape)


def to_float_csr(block: Any) -> sp.csr_array:
    """Convert a sparse or dense block to float32 CSR."""
    block = unify_index_dtypes(block) if sp.issparse(block) else np.asarray(block, np.float32)
    return sp.csr_array(block, dtype=np.float32)


def select_columns(matrix: sp.csr_array, columns: np.ndarray) -> sp.csr_array:
    """Compute `matrix[:, columns]`, in half of scipy's time if `columns` is ascending."""
    if (np.diff(columns) <= 0).any():
        return matrix[:, columns]
    if len(columns) and columns[-1] - columns[0] == len(columns) - 1:
        return matrix[:, columns[0] : columns[-1] + 1]
    new_columns = np.full(matrix.shape[1], -1, matrix.indices.dtype)
    new_columns[columns] = np.arange(len(columns))
    renumbered = sp.csr_array((matrix.shape[0], len(columns)), dtype=np.float32)
    renumbered.data = matrix.data
    renumbered.indices = gather_entries(new_columns, matrix.indices)
    renumbered.indptr = matrix.indptr
    return select_entries(renumbered, renumbered.indices >= 0)


def stack_by_group(matrix: sp.csr_array, codes: np.ndarray) -> tuple[np.ndarray, sp.csc_array]:
    """Return the distinct `codes`, and `matrix.T` with one block of rows for each of them.

    The result has shape `(n_groups * n_columns, n_rows)` and shares the values of `matrix`. One
    product with a vector then sums every group.
    """
    n_rows, n_columns = matrix.shape
    distinct_codes, group_indices = np.unique(codes, return_inverse=True)
    block_starts = (group_indices * n_columns).astype(matrix.indices.dtype)
    indices = repeat_by_entry(matrix, block_starts)
    indices += matrix.indices
    stacked = sp.csc_array((len(distinct_codes) * n_columns, n_rows), dtype=np.float32)
    stacked.data = matrix.data
    stacked.indices = indices
    stacked.indptr = matrix.indptr
    return distinct_codes, stacked


def replace_values(matrix: Any, values: np.ndarray) -> Any:
    """Return `matrix` with other stored values. Unlike scipy, neither sort nor copy the indices."""
    result = copy(matrix)
    result.data = values
    return result


def square_values(matrix: Any) -> Any:
    return replace_values(matrix, np.square(matrix.data))

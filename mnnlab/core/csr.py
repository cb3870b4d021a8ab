"""Operations on the stored entries of CSR matrices, without scipy's copies and checks."""

import numpy as np
import scipy.sparse as sp


def view_rows(matrix: sp.csr_array, rows: slice) -> sp.csr_array:
    """Return the consecutive `rows` of `matrix`, which share its values and column indices."""
    row_starts = matrix.indptr[rows.start : rows.stop + 1]
    # Slicing the matrix would copy the stored values, and so would the constructor.
    view = sp.csr_array((len(row_starts) - 1, matrix.shape[1]), dtype=np.float32)
    view.data = matrix.data[row_starts[0] : row_starts[-1]]
    view.indices = matrix.indices[row_starts[0] : row_starts[-1]]
    view.indptr = (row_starts - row_starts[0]).astype(view.indices.dtype)
    return view


def select_entries(matrix: sp.csr_array, is_selected: np.ndarray) -> sp.csr_array:
    """Copy the stored entries of `matrix` where `is_selected`, which is aligned with its `data`."""
    positions = np.flatnonzero(is_selected)
    row_starts = np.searchsorted(positions, matrix.indptr).astype(matrix.indices.dtype)
    arrays = (matrix.data[positions], matrix.indices[positions], row_starts)
    return sp.csr_array(arrays, shape=matrix.shape)


def repeat_by_entry(matrix: sp.csr_array, row_values: np.ndarray) -> np.ndarray:
    """Repeat each of `row_values` for every stored entry in its row of `matrix`."""
    return np.repeat(row_values, np.diff(matrix.indptr))


def gather_entries(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Compute `table[indices]` in half the time of NumPy, which converts int32 `indices` first."""
    import torch  # deferred: planning a study needs no torch

    indices = np.require(indices, requirements="W")  # torch warns about read-only arrays
    return torch.tensor(table).index_select(0, torch.from_numpy(indices)).numpy()

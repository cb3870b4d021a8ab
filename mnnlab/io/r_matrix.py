"""R's genes × cells matrices: dense, sparse, or a DelayedArray with its pending operations."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from mnnlab.errors import InputError
from mnnlab.io.r_object import RNode


class NamedMatrix(NamedTuple):
    counts: sp.csr_matrix
    """Cells × genes."""
    names: list[np.ndarray]
    """Of genes and of cells, in R's order of dimensions. Empty where there are none."""


def is_matrix(stored: RNode) -> bool:
    return bool(stored["Dim"] or stored["dim"] or stored["seed"])


def get_dimnames(matrix: RNode) -> list[np.ndarray]:
    """Get the names of rows and columns, empty where there are none."""
    names = _get_elements(matrix["Dimnames"] or matrix["dimnames"])
    return [axis.values for axis in names] or [np.empty(0)] * 2


def read_matrix(matrix: RNode) -> NamedMatrix:
    """Read a matrix whose values are in the file, or raise the R command that puts them there."""
    if matrix.is_a("DelayedSubset"):
        return _apply_subset(read_matrix(matrix["seed"]), _get_elements(matrix["index"]))
    if matrix.is_a("DelayedAbind", "SeedBinder"):
        seeds = [read_matrix(seed) for seed in _get_elements(matrix["seeds"])]
        return _bind_matrices(seeds, int(matrix["along"].values[0]) - 1)
    if matrix.is_a("DelayedAperm"):
        seed = read_matrix(matrix["seed"])
        is_transposed = list(matrix["perm"].values) == [2, 1]
        return NamedMatrix(seed.counts.T.tocsr(), seed.names[::-1]) if is_transposed else seed
    if matrix.is_a("DelayedSetDimnames", "DelayedDimnames"):
        seed = read_matrix(matrix["seed"])
        pairs = zip(get_dimnames(matrix), seed.names, strict=True)
        # The integer -1 stands for the seed's names.
        names = [old if new.dtype.kind == "i" else new for new, old in pairs]
        return NamedMatrix(seed.counts, names)
    # Any other slot may hold an operation. Older DelayedArrays have some, as lists of NULL.
    slots = [matrix[name] for name in matrix.slot_names - {"class", "seed"}]
    if matrix["seed"] and all(slot.is_list and not any(slot.items.values()) for slot in slots):
        return read_matrix(matrix["seed"])
    return NamedMatrix(_read_values(matrix), get_dimnames(matrix))


def _get_elements(r_list: RNode) -> list[RNode]:
    return [RNode(element) for element in r_list.stored.value] if r_list else []


def _apply_subset(seed: NamedMatrix, subscripts: list[RNode]) -> NamedMatrix:
    indices = [np.asarray(index.values, int) - 1 if index else slice(None) for index in subscripts]
    pairs = zip(seed.names, indices, strict=True)
    names = [axis[index] if len(axis) else axis for axis, index in pairs]
    return NamedMatrix(seed.counts[indices[1]][:, indices[0]], names)


def _bind_matrices(seeds: list[NamedMatrix], axis: int) -> NamedMatrix:
    counts = (sp.vstack if axis else sp.hstack)([seed.counts for seed in seeds], "csr")
    names = [max((seed.names[index] for seed in seeds), key=len) for index in (0, 1)]
    bound_names = np.concatenate([seed.names[axis] for seed in seeds])
    names[axis] = bound_names if len(bound_names) == counts.shape[1 - axis] else np.empty(0)
    return NamedMatrix(counts, names)


def _read_values(matrix: RNode) -> sp.csr_matrix:
    # The Matrix package has `Dim`. Classes that keep values elsewhere have `dim`, like base R.
    shape = tuple((matrix["Dim"] or matrix["dim"]).values[::-1])
    if len(shape) != 2 or not (matrix["Dim"] or len(matrix.values) == np.prod(shape)):
        class_name = next(iter(matrix["class"].values), "array")
        raise InputError(
            f"The counts are a {class_name}, whose values are not in the file, as with BPCells, "
            "HDF5Array or a DelayedArray with pending arithmetic. In R, make them a sparse matrix "
            "with as(counts, 'dgCMatrix'), and save the object again."
        )
    i, j, p, x = (matrix[name] for name in "ijpx")
    if not (i or j):
        dense = np.ma.asarray((x or matrix).values, np.float32).filled(np.nan)
        return sp.csr_matrix(dense.reshape(shape))
    values = x.values if x else np.ones(len((i or j).values))
    if not p:
        return sp.csr_matrix((values, (j.values, i.values)), shape, np.float32)
    layout = sp.csr_matrix if i else sp.csc_matrix
    return layout((values, (i or j).values, p.values), shape, np.float32).tocsr()

"""A CSR matrix or its transpose on a torch device, for products with dense matrices."""

import operator
from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from mnnlab.core.device import to_float_tensor
from mnnlab.core.parallel import map_parallel

_BLOCK_ROWS = 2048
_SIMD_WIDTH = 16  # float32 values


class SparseRows(NamedTuple):
    """A CSR matrix. `@` is deterministic, and several times faster than in SciPy or torch."""

    values: Tensor
    columns: Tensor
    row_starts: Tensor

    @classmethod
    def from_csr(cls, matrix: sp.csr_array, device: torch.device) -> SparseRows:
        """Move `matrix` to `device`, with float32 values. Memory may be shared."""

        def convert_indices(indices: np.ndarray) -> Tensor:
            return torch.from_numpy(np.require(indices, matrix.indices.dtype, "W")).to(device)

        return cls(
            values=to_float_tensor(matrix.data, device),
            columns=convert_indices(matrix.indices),
            row_starts=convert_indices(matrix.indptr[:-1]),
        )

    def __matmul__(self, dense: Tensor) -> Tensor:
        n_columns = dense.shape[1]
        # Rows that end in a partly filled SIMD register take twice as long.
        if n_columns > _SIMD_WIDTH and n_columns % _SIMD_WIDTH:
            dense = pad(dense, (0, -n_columns % _SIMD_WIDTH))
        product = embedding_bag(
            self.columns,
            dense.contiguous(),
            self.row_starts,
            per_sample_weights=self.values,
            mode="sum",
        )
        return product[:, :n_columns].contiguous()


class TransposedRows(NamedTuple):
    """The transpose of a CSR matrix, for products with dense matrices.

    Blocks of rows are transposed separately, so each reads a part of the dense factor that fits
    the CPU cache.
    """

    blocks: list[SparseRows]

    @classmethod
    def from_csr(cls, matrix: sp.csr_array, device: torch.device) -> TransposedRows:
        def transpose_block(start: int) -> SparseRows:
            return SparseRows.from_csr(matrix[start : start + _BLOCK_ROWS].T.tocsr(), device)

        return cls(list(map_parallel(transpose_block, range(0, matrix.shape[0], _BLOCK_ROWS))))

    def __matmul__(self, dense: Tensor) -> Tensor:
        products = map(operator.matmul, self.blocks, dense.split(_BLOCK_ROWS), strict=True)
        return reduce(Tensor.add_, products)

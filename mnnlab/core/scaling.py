"""Clipped per-gene z-scores, for dense and sparse matrices."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from mnnlab.core.csr import gather_entries
from mnnlab.core.device import iter_row_copies, to_float_tensor, to_numpy
from mnnlab.core.parallel import map_parallel

_MAX_Z_SCORE = 10.0
_VALUES_PER_BLOCK = 2**17


class Scaling(NamedTuple):
    """The mean and standard deviation of each gene."""

    mean: np.ndarray
    deviation: np.ndarray  # infinite if it is only rounding error, so that z-scores become 0

    @classmethod
    def from_dense(cls, values: Tensor, rows: Tensor | None = None) -> Scaling:
        """Fit to `values[rows]`. `None` selects all rows."""
        n_rows = len(values if rows is None else rows)
        block_sums = (block.sum(dim=0) for block in iter_row_copies(values, rows))
        mean = sum(block_sums, 0 * values[0]) / n_rows
        block_squares = (
            block.sub_(mean).square_().sum(dim=0) for block in iter_row_copies(values, rows)
        )
        sum_of_squares = sum(block_squares, 0 * mean)
        return cls._from_moments(to_numpy(mean), to_numpy(sum_of_squares), n_rows)

    @classmethod
    def from_sparse(cls, values: sp.csr_array) -> Scaling:
        """Fit to all rows of `values`."""
        n_rows, n_columns = values.shape

        def sum_block(block: slice) -> np.ndarray:
            nonzeros = values.data[block].astype(np.float64)
            columns = values.indices[block].astype(np.intp)
            return np.array([np.bincount(columns, nonzeros**power, n_columns) for power in (1, 2)])

        sums, squares = sum(_map_value_blocks(sum_block, values), np.zeros((2, n_columns)))
        mean = sums / n_rows
        return cls._from_moments(mean, squares - n_rows * mean**2, n_rows)

    @classmethod
    def _from_moments(cls, mean: np.ndarray, sum_of_squares: np.ndarray, n_rows: int) -> Scaling:
        deviation = np.sqrt(sum_of_squares.clip(min=0) / max(n_rows - 1, 1))
        deviation[deviation <= 1e-5 * np.abs(mean)] = np.inf
        return cls(mean.astype(np.float32), deviation.astype(np.float32))

    @property
    def finite_deviation(self) -> np.ndarray:
        """The standard deviation, with 0 for constant genes."""
        return np.nan_to_num(self.deviation, posinf=0)

    @property
    def scaled_zero(self) -> np.ndarray:
        """The clipped z-score of zero expression, for each gene."""
        return (-self.mean / self.deviation).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)

    def scale_dense_(self, values: Tensor) -> Tensor:
        """Convert `values` to clipped z-scores in place."""
        mean = to_float_tensor(self.mean, values.device)
        deviation = to_float_tensor(self.deviation, values.device)
        return values.sub_(mean).div_(deviation).clamp_(-_MAX_Z_SCORE, _MAX_Z_SCORE)

    def invert_scaling_(self, z_scores: Tensor) -> Tensor:
        """Convert `z_scores` back to expression values in place."""
        mean = to_float_tensor(self.mean, z_scores.device)
        deviation = to_float_tensor(self.finite_deviation, z_scores.device)
        return z_scores.mul_(deviation).add_(mean)

    def scale_sparse_(self, values: sp.csr_array) -> sp.csr_array:
        """Convert `values` in place to clipped z-scores minus `scaled_zero`, which stay sparse."""

        def scale_block(block: slice) -> None:
            nonzeros = values.data[block]
            offsets = gather_entries(self.mean / self.deviation, values.indices[block])
            nonzeros *= gather_entries(1 / self.deviation, values.indices[block])
            nonzeros -= offsets
            nonzeros.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=nonzeros)
            nonzeros += offsets.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE, out=offsets)

        _map_value_blocks(scale_block, values)
        return values


def _map_value_blocks[Output](
    function: Callable[[slice], Output], values: sp.csr_array
) -> list[Output]:
    """Call `function` on slices of the stored `values`, which keeps its temporary arrays small."""
    starts = range(0, len(values.data), _VALUES_PER_BLOCK)
    return list(
        map_parallel(function, [slice(start, start + _VALUES_PER_BLOCK) for start in starts])
    )

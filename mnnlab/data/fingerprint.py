"""The source record: the location, value type and fingerprint of an integrated matrix.

The fingerprint must survive normalization and subsetting, so it cannot be a digest. It has two
parts. A sample of cells each gives one log-normalized value, which also shows how the matrix must
be read. Every cell gives the ratio of two of its genes, which normalization does not change, so
that any subset can be validated.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mnnlab.data.expression import Expression, make_names_unique

SAMPLED_CELLS = 500
# Two primes, which turn a row index into two pseudorandom positions among its stored values.
_POSITION_MULTIPLIERS = np.array([7919, 104_729])


class GeneRatioFingerprint(NamedTuple):
    """For each cell, the ratio of two of its detected genes."""

    columns: np.ndarray
    """The two genes, of shape `(n_cells, 2)`."""
    values: np.ndarray
    """The ratios; NaN for an empty cell."""

    @classmethod
    def make_empty(cls, n_cells: int) -> GeneRatioFingerprint:
        return cls(np.zeros((n_cells, 2), np.int32), np.full(n_cells, np.nan, np.float32))

    def record_chunk(self, expression: Expression, chunk: sp.csr_array, rows: np.ndarray) -> None:
        """Fill in the ratios of `rows`, whose values are `chunk`."""
        row_sizes = np.diff(chunk.indptr)
        nonempty = np.flatnonzero(row_sizes)
        offsets = rows[nonempty, None] * _POSITION_MULTIPLIERS + [0, 1]
        positions = chunk.indptr[nonempty, None] + offsets % row_sizes[nonempty, None]
        is_log = expression.value_type == "log"
        self.columns[rows[nonempty]] = chunk.indices[positions]
        self.values[rows[nonempty]] = compute_ratios(chunk.data[positions], is_log)


def compute_ratios(value_pairs: np.ndarray, is_log: bool) -> np.ndarray:
    """Divide the first column of `value_pairs` by the second, on the linear scale."""
    numerators, denominators = (np.expm1(value_pairs) if is_log else value_pairs).T
    with np.errstate(divide="ignore", invalid="ignore"):
        return numerators / denominators


def build_source_record(expression: Expression, ratios: GeneRatioFingerprint) -> dict[str, Any]:
    """Build the record that `source_lookup.find_source_matrix` validates. Its keys are stored."""
    rows = np.unique(np.linspace(0, len(expression.cells) - 1, SAMPLED_CELLS).astype(int))
    log_expression = expression.read_sparse(None, rows)
    row_sizes = np.diff(log_expression.indptr)
    nonempty = np.flatnonzero(row_sizes)
    offsets = np.random.default_rng(0).integers(row_sizes[nonempty])
    positions = log_expression.indptr[nonempty] + offsets
    return {
        "location": expression.location,
        "kind": expression.value_type,
        "genes": make_names_unique(expression.genes).to_numpy(object),
        "rows": rows[nonempty],
        "columns": log_expression.indices[positions],
        "values": log_expression.data[positions],
        "ratio_columns": ratios.columns,
        "ratios": ratios.values,
    }

"""The expression of every gene in as many of the drawn cells as fit in the file."""

import numpy as np
import scipy.sparse as sp

from mnnlab.data.expression import COUNTS_PER_CELL, Expression, compute_row_totals
from mnnlab.viewer.packing import (
    Packed,
    measure_size,
    pack_floats,
    pack_gene_blocks,
    pack_integers,
    pack_within_size,
)

_LOG_DECIMALS = 2
_N_PILOT_CELLS = 200


def estimate_cell_size(expression: Expression, rows: np.ndarray) -> float:
    """Estimate the packed bytes per cell, from evenly spaced elements of `rows`."""
    pilot_rows = np.sort(rows[:: max(1, len(rows) // _N_PILOT_CELLS)])
    chunks = expression.map_chunks(lambda chunk, _: chunk, "Sampling cells", pilot_rows)
    packed = _pack_matrix(expression, sp.vstack(list(chunks), format="csr"))
    return measure_size(packed) / len(pilot_rows)


def pack_cell_values(
    expression: Expression, values: sp.csr_array, n_cells: int, max_bytes: float
) -> Packed:
    """Pack the first `n_cells` rows of the unnormalized `values`, or fewer to fit `max_bytes`."""

    def pack_prefix(n_rows: int) -> Packed:
        return _pack_matrix(expression, values if n_rows == values.shape[0] else values[:n_rows])

    return pack_within_size(pack_prefix, min(n_cells, values.shape[0]), max_bytes)


def _pack_matrix(expression: Expression, values: sp.csr_array) -> Packed:
    """Pack the nonzero values by gene, each with its distance from the previous one."""
    n_cells, n_genes = values.shape
    packed: Packed = {"cellCount": n_cells}
    # Integer counts are exact and half the size of their logarithms, so the page normalizes them.
    is_counts = expression.value_type == "counts" and (values.data == np.rint(values.data)).all()
    if is_counts:
        packed["totals"] = pack_floats(compute_row_totals(values), 0)
        packed["targetTotal"] = COUNTS_PER_CELL
    by_gene = (values if is_counts else expression.log_normalize(values)).tocsc()

    def pack_block(genes: slice) -> Packed:
        indptr = by_gene.indptr[genes.start : genes.stop + 1]
        stored = slice(indptr[0], indptr[-1])
        positions = np.repeat(np.arange(len(indptr) - 1) * n_cells, np.diff(indptr))
        positions += by_gene.indices[stored]
        data = by_gene.data[stored]
        return {
            "gaps": pack_integers(np.diff(positions, prepend=0)),
            "values": pack_integers(data) if is_counts else pack_floats(data, _LOG_DECIMALS),
        }

    return packed | pack_gene_blocks(n_genes, by_gene.nnz, pack_block)

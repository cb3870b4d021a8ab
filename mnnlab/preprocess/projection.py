"""A linear projection of scaled log expression, applied to sparse chunks of cells."""

from collections import deque
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from mnnlab.core.device import to_float_tensor, to_numpy
from mnnlab.core.scaling import Scaling
from mnnlab.core.sparse_rows import SparseRows
from mnnlab.data.expression import Expression


class Projection(NamedTuple):
    """`(clip((log expression - mean) / deviation) - centre) @ loadings`, on the columns `genes`.

    The field names are keys of a stored run.
    """

    genes: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    centre: np.ndarray
    loadings: np.ndarray

    def select_genes(self, columns: np.ndarray) -> Projection:
        """Read each gene from its entry of `columns`. A gene at -1 counts as the mean."""
        is_present = columns >= 0
        selected = Projection(*(field[is_present] for field in self))
        return selected._replace(genes=columns[is_present])

    def project_cells(
        self, expression: Expression, device: torch.device, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the scores of all cells, or of the ascending `rows`."""
        scaling = Scaling(self.mean, self.deviation)
        n_cells = len(expression.cells if rows is None else rows)
        scores = np.empty((n_cells, self.loadings.shape[1]), np.float32)

        def project_chunk(chunk: sp.csr_array, chunk_rows: np.ndarray) -> None:
            scaled = scaling.scale_sparse_(expression.log_normalize(chunk, self.genes))
            output_indices = chunk_rows if rows is None else np.searchsorted(rows, chunk_rows)
            scores[output_indices] = self.project_scaled(scaled, device)

        deque(expression.map_chunks(project_chunk, "Projecting", rows), maxlen=0)
        return scores

    def project_scaled(self, scaled: sp.csr_array, device: torch.device) -> np.ndarray:
        """Return the scores of rows from `Scaling.scale_sparse_`, which keeps them sparse."""
        loadings = to_float_tensor(self.loadings, device)
        zero_row = Scaling(self.mean, self.deviation).scaled_zero - self.centre
        scores = SparseRows.from_csr(scaled, device) @ loadings
        return to_numpy(scores.add_(to_float_tensor(zero_row, device) @ loadings))

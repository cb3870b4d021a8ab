"""Seurat's CCA integration (Stuart et al. 2019), with the anchor weights of versions 4 and 5.

Options are validated before torch is loaded, so the numerical modules are imported on first use.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from mnnlab import core
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import register_method
from mnnlab.methods.seurat.options import SeuratOptions

if TYPE_CHECKING:
    from torch import Tensor

    from mnnlab.methods.task import Task

_GENES_PER_CHUNK = 500


def correct_expression(
    task: Task, fitted: dict[str, Any], genes: np.ndarray, rows: np.ndarray
) -> Tensor:
    """Repeat the stored merges on `genes`, and return the log expression of `rows`."""
    from mnnlab.methods.seurat import steps

    merges = steps.deserialize_merges(fitted)
    log_expression = task.preprocessor.expression.read_sparse(genes)
    requested_rows = task.to_index_tensor(rows)
    corrected = task.to_float_tensor(np.empty((len(rows), len(genes)), np.float32))
    for start in range(0, len(genes), _GENES_PER_CHUNK):
        columns = slice(start, start + _GENES_PER_CHUNK)
        chunk = task.to_float_tensor(log_expression[:, columns].toarray())
        for merge in merges:
            merge.apply_correction_(chunk)
        corrected[:, columns] = chunk[requested_rows]
    return corrected


@register_method(
    "seurat",
    summary="Anchors from canonical correlation analysis, as in Seurat 3 to 5.",
    citation="Stuart et al. (2019), Cell 177, 1888–1902.",
    options=SeuratOptions,
    most_cells=1_000_000,
    most_batches=100,
    bytes_per_cell=18_000,
    correct=correct_expression,
    correction_needs="every cell",
)
def run_seurat(task: Task, options: SeuratOptions) -> Outcome:
    """Find anchors, correct the variable genes, and embed the cells by a PCA of the result."""
    from mnnlab.methods.seurat import steps
    from mnnlab.methods.seurat.merge import merge_batches_

    expression = task.preprocessor.read_log_expression()
    rows_by_batch = steps.sample_anchor_rows(task, options)
    anchors = steps.search_anchors(expression, rows_by_batch, task.types, options)
    merges = merge_batches_(expression, task.batches, anchors, options)
    history = [
        {"merge": number, "cells moved": len(merge.moved), "pairs": len(merge.pairs)}
        for number, merge in enumerate(merges, 1)
    ]
    scaling = core.scaling.Scaling.from_dense(expression)
    embedding = core.pca.compute_pca_scores(expression, options.n_pcs, scaling)
    fitted = steps.serialize_merges(merges)
    return Outcome(embedding, [anchors.pairs], history=history, fitted=fitted)

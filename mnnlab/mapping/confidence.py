"""The confidence of the labels that `map_query` predicts.

The coefficients come from logistic regressions, fitted on references from which batches and cell
types were left out in turn. `benchmarks/mapping.py` measures the result.
"""

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_index_tensor, to_numpy
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.mapping.expression_residuals import compute_expression_scores
from mnnlab.mapping.offsets import compute_offset_scores
from mnnlab.mapping.reference import CONFIDENCE_SAMPLE_SIZE, FixedReference, sample_sketch_rows
from mnnlab.mapping.shared_genes import SharedGenes

# The intercept, then one for each field of `OffsetScores` and of `ExpressionScores`.
_COEFFICIENTS = (-2.75, -1.25, -1.7, -1.4, 5.35, -1.3)
_COEFFICIENTS_WITHOUT_GENES = (2.4, -3.1, -1.85, -4.3)
_VOTE_EXPONENT = 0.25  # a vote split between close types matters less than an absent type


def compute_confidence(
    points: Tensor,
    embedding: Tensor,
    rows: np.ndarray,
    reference: FixedReference,
    genes: SharedGenes | None,
    top_votes: np.ndarray,
) -> np.ndarray:
    """Return the confidence, in [0, 1], of each label of the batch in the query's `rows`.

    `points` are before the output map, and `embedding` is centered on the reference. The evidence
    is computed on a sketch, and each cell takes that of its nearest sketched cell.
    """
    sketch_rows = sample_sketch_rows(points, CONFIDENCE_SAMPLE_SIZE)
    sketch = to_index_tensor(sketch_rows, points.device)
    offsets = compute_offset_scores(points[sketch], embedding[sketch], reference.offset_sample)
    features = [torch.ones_like(offsets.offset), *offsets]
    coefficients: tuple[float, ...] = _COEFFICIENTS_WITHOUT_GENES
    if genes and reference.labels and len(reference.labels) > 1:
        sample = reference.marker_sample
        label_codes = reference.labels.codes[sample.rows]
        features += compute_expression_scores(
            embedding[sketch], rows[sketch_rows], sample, label_codes, genes
        )
        coefficients = _COEFFICIENTS
    logits = points.new_tensor(coefficients) @ torch.stack(features)
    if len(sketch) < len(points):
        logits = logits[find_coarse_knn_indices(points, points[sketch], 1)[:, 0]]
    return to_numpy(logits.sigmoid()) * top_votes**_VOTE_EXPONENT

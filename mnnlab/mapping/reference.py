"""A reference, reduced once to the samples that every query batch is compared with."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.knn import find_knn_excluding_self
from mnnlab.core.label_propagation import average_over_neighbors, find_cosine_knn_indices
from mnnlab.core.sketch import sample_sketch
from mnnlab.data.groups import Groups
from mnnlab.mapping.label_transfer import sample_labeled_cells
from mnnlab.mapping.shared_genes import MatchedGenes, find_reference_expression
from mnnlab.methods.mnnet.output import OutputMap
from mnnlab.results.result import Result

CONFIDENCE_SAMPLE_SIZE = 3000
NEIGHBOR_COUNT = 10


@dataclass(frozen=True)
class ReferenceSample:
    """Some cells of a reference."""

    rows: np.ndarray
    points: (
        Tensor  # before the output map, which attenuates the directions that the reference lacks
    )
    embedding: Tensor  # after it, and centered on the whole reference
    genes: MatchedGenes | None

    @cached_property
    def log_expression(self) -> sp.csr_array:
        """The log-normalized values of all genes. They are read on first use."""
        assert self.genes
        return self.genes.expression.read_sparse(None, self.rows)

    @cached_property
    def neighbors(self) -> Tensor:
        """The indices of each cell's cosine neighbors in `embedding`."""
        return find_cosine_knn_indices(self.embedding, self.embedding, NEIGHBOR_COUNT)

    @cached_property
    def spacing(self) -> Tensor:
        """Each cell's mean distance to its neighbors in `points`."""
        return find_knn_excluding_self(self.points, NEIGHBOR_COUNT).distances.mean(dim=1)

    @cached_property
    def smoothed_points(self) -> Tensor:
        return smooth_points(self.points - self.points.mean(dim=0))

    @cached_property
    def _smoothed_maxima(self) -> Tensor:
        return self.points.new_full([self.log_expression.shape[1]], torch.nan)

    def get_smoothed_maxima(self, columns: np.ndarray, values: Tensor) -> Tensor:
        """Return the maximum over neighborhoods of `values`, the `columns` of `log_expression`.

        Query batches select mostly the same genes, so each gene is smoothed only on its first use.
        """
        maxima = self._smoothed_maxima
        indices = to_index_tensor(columns, values.device)
        is_missing = maxima[indices].isnan()
        if is_missing.any():
            smoothed = average_over_neighbors(values[:, is_missing], self.neighbors, n_steps=2)
            maxima[indices[is_missing]] = smoothed.amax(dim=0)
        return maxima[indices]


@dataclass(frozen=True)
class FixedReference:
    """A run with its samples. None of them depends on the query."""

    result: Result
    labels: Groups | None
    output_map: OutputMap
    centroid: Tensor  # of the embedding
    genes: MatchedGenes | None  # None if the reference has no usable matrix

    @classmethod
    def from_result(
        cls, result: Result, labels: Groups | None, device: torch.device
    ) -> FixedReference:
        genes = None
        if result.fit.variable_genes and not result.run.inputs.use_rep:
            expression = find_reference_expression(result)
            genes = None if expression is None else MatchedGenes.from_expression(expression, result)
        output_map = OutputMap.from_stored(result.fit.fitted or {}, result.values.shape[1], device)
        centroid = to_float_tensor(result.values, device).mean(dim=0)
        return cls(result, labels, output_map, centroid, genes)

    @property
    def sketch_size(self) -> int:
        return self.result.run.settings["sketch_size"]

    @cached_property
    def alignment_sample(self) -> ReferenceSample:
        return self._select_sketch(self.sketch_size)

    @cached_property
    def offset_sample(self) -> ReferenceSample:
        return self._select_sketch(CONFIDENCE_SAMPLE_SIZE)

    @cached_property
    def voting_sample(self) -> ReferenceSample:
        assert self.labels
        return self._select_rows(sample_labeled_cells(self.labels.codes))

    @cached_property
    def marker_sample(self) -> ReferenceSample:
        assert self.labels
        return self._select_rows(sample_labeled_cells(self.labels.codes, CONFIDENCE_SAMPLE_SIZE))

    def _select_sketch(self, size: int) -> ReferenceSample:
        embedding = to_float_tensor(self.result.values, self.centroid.device)
        rows = sample_sketch_rows(embedding, size)
        return self._select_rows(rows)

    def _select_rows(self, rows: np.ndarray) -> ReferenceSample:
        embedding = to_float_tensor(self.result.values[rows], self.centroid.device)
        points = self.output_map.invert_embedding(embedding)
        return ReferenceSample(rows, points, embedding - self.centroid, self.genes)


def smooth_points(points: Tensor) -> Tensor:
    """Average centered `points` over three steps of their cosine neighbor graph."""
    neighbors = find_cosine_knn_indices(points, points, NEIGHBOR_COUNT)
    return average_over_neighbors(points, neighbors, n_steps=3)


def sample_sketch_rows(points: Tensor, size: int) -> np.ndarray:
    """Return a deterministic sample of the rows of `points` that keeps rare populations."""
    batches = np.zeros(len(points), int)
    return sample_sketch(to_numpy(points), batches, size, np.random.default_rng(0), points.device)

"""Infer which zeros are padding in a file that arrived already joined, and so has no record.

Zeros are taken as true wherever biology can explain them.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from mnnlab.core.sampling import sample_groups
from mnnlab.data.expression import Expression
from mnnlab.data.groups import Groups

_MIN_EXPECTED = 20  # detections; with none of them, a gene is certainly off or unmeasured
_FAINT_RATIO = 0.2  # of observed to expected detections
_MIN_ABSENT = 5
_MIN_ABSENT_FRACTION = 0.02
_MIN_ABSENT_PER_FAINT = 3
# The most genes that a treatment, such as a virus, may switch on from exactly zero.
_MAX_SWITCHED = 200
_MAX_SWITCHED_FRACTION = 0.1
_CELLS_PER_BATCH = 300
_MAX_PROBED_GENES = 500
_MIN_COVERAGE = 0.8
_NOISE_MARGIN = 1.25


class Absences(NamedTuple):
    """Genes that a batch wholly lacks, though its depth and the other batches predict them."""

    detections: np.ndarray
    """Counts or detections, as batches × genes."""
    absent: np.ndarray
    """A mask of the same shape."""
    n_predicted: np.ndarray
    """For each batch, the number of genes that it should show."""
    n_faint: np.ndarray
    """The number of those that it shows only faintly."""

    @classmethod
    def from_detections(cls, detections: np.ndarray) -> Absences:
        expected = _estimate_detections(detections)
        is_predicted = expected >= _MIN_EXPECTED
        is_faint = is_predicted & (detections > 0) & (detections < _FAINT_RATIO * expected)
        absent = is_predicted & (detections == 0)
        return cls(detections, absent, is_predicted.sum(axis=1), is_faint.sum(axis=1))

    @property
    def is_abrupt(self) -> np.ndarray:
        """Biology that turns some genes off leaves as many others faint. Padding leaves zeros."""
        return self._is_abrupt(self.absent.sum(axis=1))

    @property
    def is_suspect(self) -> np.ndarray:
        return self._is_suspect(self.absent.sum(axis=1))

    @property
    def is_extensive(self) -> np.ndarray:
        max_switched = np.minimum(_MAX_SWITCHED_FRACTION * self.n_predicted, _MAX_SWITCHED)
        return self.is_suspect & (self.absent.sum(axis=1) > max_switched)

    def is_unexplained(self, group_detections: np.ndarray, cell_counts: np.ndarray) -> np.ndarray:
        """Whether a batch lacks genes that its own types or conditions express in other batches.

        `group_detections` is groups × genes, and `cell_counts` is batches × groups.
        """
        rates = group_detections / group_detections.sum(axis=1, keepdims=True).clip(min=1)
        proportions = cell_counts / cell_counts.sum(axis=1, keepdims=True).clip(min=1)
        expected = self.detections.sum(axis=1, keepdims=True) * (proportions @ rates)
        return self._is_suspect((self.absent & (expected >= _MIN_EXPECTED)).sum(axis=1))

    def build_mask(self, is_padded: np.ndarray) -> np.ndarray:
        """Build a mask of batches × genes with the zeros of the padded batches."""
        return is_padded[:, None] & (self.detections == 0) & self.detections.any(axis=0)

    def _is_abrupt(self, n_absent: np.ndarray) -> np.ndarray:
        return n_absent >= np.maximum(_MIN_ABSENT, _MIN_ABSENT_PER_FAINT * self.n_faint)

    def _is_suspect(self, n_absent: np.ndarray) -> np.ndarray:
        return self._is_abrupt(n_absent) & (n_absent >= _MIN_ABSENT_FRACTION * self.n_predicted)


def _estimate_detections(detections: np.ndarray) -> np.ndarray:
    """Estimate batches × genes from each batch's depth and each gene's overall rate."""
    depths = detections.sum(axis=1, keepdims=True)
    return depths * (detections.sum(axis=0) / max(depths.sum(), 1))


def sample_batches(batches: Groups) -> np.ndarray:
    quotas = np.full(len(batches), _CELLS_PER_BATCH)
    return sample_groups(batches.codes, quotas, np.random.default_rng(0))


def exclude_cell_type_markers(
    expression: Expression, batches: Groups, absences: Absences, is_suspect: np.ndarray
) -> np.ndarray:
    """Narrow `is_suspect` to the batches whose absent genes cannot be another type's markers.

    They can be if only some cells of the other batches express them, or if those batches are each
    one population, as sorted cells are.
    """
    if not is_suspect.any():
        return is_suspect
    rows = sample_batches(batches)

    @cache
    def read_batch(code: int) -> tuple[sp.csr_array, bool]:
        values = expression.read_sparse(None, rows[batches.codes[rows] == code])
        return values > 0, _has_populations(values)

    def is_padded(code: int) -> bool:
        for other_code in range(len(batches)):
            genes = np.flatnonzero(absences.absent[code] & (absences.detections[other_code] > 0))
            if len(genes) < _MIN_ABSENT:
                continue
            is_detected, has_populations = read_batch(other_code)
            # Of two cell types, each has markers that the other lacks.
            is_mutual = (absences.absent[other_code] & (absences.detections[code] > 0)).any()
            is_beyond_type = has_populations or (is_extensive[code] and not is_mutual)
            if is_beyond_type and _is_ubiquitous(is_detected[:, genes]):
                return True
        return False

    is_extensive = absences.is_extensive
    return np.array([is_suspect[code] and is_padded(code) for code in range(len(batches))])


def _is_ubiquitous(is_detected: sp.csr_array) -> bool:
    """Whether about as many cells detect one of these genes as if the genes were independent."""
    expected = 1 - np.prod(1 - is_detected.sum(axis=0) / is_detected.shape[0])
    return bool((is_detected.sum(axis=1) > 0).mean() >= _MIN_COVERAGE * expected)


def _has_populations(values: sp.csr_array) -> bool:
    """Whether, apart from depth, the first principal component exceeds that of random noise."""
    is_detected = values > 0
    genes = np.argsort(-is_detected.sum(axis=0), kind="stable")[:_MAX_PROBED_GENES]
    matrix = values[:, genes].toarray()
    covariates = np.vander(np.log1p(is_detected.sum(axis=1)), 2)
    residuals = matrix - covariates @ np.linalg.lstsq(covariates, matrix)[0]
    residuals /= residuals.std(axis=0).clip(min=1e-3)
    noise_edge = np.sqrt(residuals.shape).sum()  # Marchenko and Pastur's largest singular value
    return bool(np.linalg.norm(residuals, 2) > _NOISE_MARGIN * noise_edge)

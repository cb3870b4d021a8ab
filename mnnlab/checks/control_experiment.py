"""Run a method again on a small design whose correct result is known."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

from mnnlab.core.sampling import sample_stratified
from mnnlab.errors import InputError
from mnnlab.metrics.pseudo_labels import LabeledSubsample
from mnnlab.results.result import Result

_TARGET_CELLS = 1500
_MIN_CELLS_PER_BATCH = 100
_MAX_BATCHES = 4
_MIN_TYPE_CELLS = 20


class ControlExperiment:
    """A sample of the largest batches, from which up to two types' counterparts are removed.

    The most common shared type is kept only in the largest batch, and the second only in the other
    batches. That is the hardest case for a method, because each of the two is the other's closest
    match. `integrate_rows(rows, batch_codes)` runs the method on those rows of the full data.
    """

    def __init__(
        self,
        subsample: LabeledSubsample,
        integrate_rows: Callable[[np.ndarray, np.ndarray], Result],
    ) -> None:
        self.subsample = subsample
        self.unshared_types = _choose_unshared_types(subsample)
        indices = _sample_without_counterparts(subsample, self.unshared_types)
        self.rows = subsample.rows[indices]
        self.batch_codes = subsample.design.batches.codes[indices]
        self.type_codes = subsample.labels.codes[indices]
        self._condition_codes = subsample.design.condition_codes[indices]
        self._integrate_rows = integrate_rows

    @cached_property
    def result(self) -> Result:
        """The integration of the sample under its real batches."""
        return self.integrate_batches(self.batch_codes)

    def integrate_batches(self, batch_codes: np.ndarray) -> Result:
        """Run the method on the sample, with `batch_codes` as its batches."""
        batches_per_condition = pd.Series(batch_codes).groupby(self._condition_codes).nunique()
        if batches_per_condition.max() < 2:
            raise InputError("no two of the largest batches share a protected condition.")
        return self._integrate_rows(self.rows, batch_codes)


def _choose_unshared_types(subsample: LabeledSubsample) -> np.ndarray:
    """Return the codes of up to two of the most common shared types, leaving one type shared."""
    counts = subsample.design.count_cells().to_numpy()[: len(subsample.labels), :_MAX_BATCHES]
    is_shared = np.minimum(counts[:, 0], counts[:, 1:].sum(axis=1)) >= _MIN_TYPE_CELLS
    return np.flatnonzero(is_shared)[:-1][:2]


def _sample_without_counterparts(
    subsample: LabeledSubsample, unshared_types: np.ndarray
) -> np.ndarray:
    """Return the indices into `subsample` of the experiment's cells."""
    batch_codes = subsample.design.batches.codes
    type_codes = subsample.labels.codes
    is_removed = np.isin(type_codes, unshared_types[:1]) & (batch_codes > 0)
    is_removed |= np.isin(type_codes, unshared_types[1:]) & (batch_codes == 0)
    candidates = np.flatnonzero(~is_removed & (batch_codes < _MAX_BATCHES))
    indices = sample_stratified(
        batch_codes[candidates], _TARGET_CELLS, _MIN_CELLS_PER_BATCH, np.random.default_rng(0)
    )
    return candidates[indices]

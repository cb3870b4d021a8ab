"""The merged batches and strata that mnnet corrects.

A merged batch is a set of batches that differ only by chance. A stratum is the cells of one merged
batch and one protected condition.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from mnnlab.methods.mnnet.grouping import merge_equivalent_batches
from mnnlab.methods.task import Task


class Strata(NamedTuple):
    """The strata of the training cells. Different conditions are never aligned."""

    codes: Tensor  # the stratum of each cell
    batches: Tensor  # the merged batch of each stratum
    conditions: Tensor  # the condition of each stratum

    @property
    def cell_batches(self) -> Tensor:
        """The merged batch of each cell."""
        return self.batches[self.codes]


class MergedDesign(NamedTuple):
    """The merged batch and stratum of every cell of a task."""

    batch_codes: np.ndarray
    stratum_codes: np.ndarray

    def select_strata(self, task: Task, rows: np.ndarray) -> Strata:
        """Return the strata of `rows`, which must include a cell of every stratum."""
        codes = self.stratum_codes[rows]
        first_rows = rows[np.unique(codes, return_index=True)[1]]
        return Strata(
            codes=task.to_index_tensor(codes),
            batches=task.to_index_tensor(self.batch_codes[first_rows]),
            conditions=task.to_index_tensor(task.design.condition_codes[first_rows]),
        )

    def find_isolated_batches(self, task: Task) -> list[int]:
        """Return the original batches that share no condition with another merged batch."""
        if task.design.protected is None:
            return []
        by_condition = pd.Series(self.batch_codes).groupby(task.design.condition_codes)
        merged_batch_counts = by_condition.transform("nunique")
        max_counts = merged_batch_counts.groupby(task.design.batches.codes).max()
        return list(max_counts.index[max_counts == 1])


def build_design(
    task: Task, inputs: Tensor, rows: np.ndarray, *, merge_batches: bool
) -> MergedDesign:
    """Build the design from `inputs`, the coordinates of the task's `rows`.

    Batches are not merged if that would leave a single batch in every condition.
    """
    batches = task.design.batches.codes
    if merge_batches:
        merged_codes = np.empty(len(task.design.batches), int)
        sampled_batches = task.to_index_tensor(batches[rows])
        merged_codes[batches[rows]] = merge_equivalent_batches(inputs, sampled_batches)
        merged_batches = merged_codes[batches]
        stratum_codes = encode_strata(merged_batches, task)
        n_conditions = len(task.design.protected) if task.design.protected else 1
        if stratum_codes.max() + 1 > n_conditions:
            return MergedDesign(merged_batches, stratum_codes)
    return MergedDesign(batches, encode_strata(batches, task))


def encode_strata(batches: np.ndarray, task: Task) -> np.ndarray:
    """Return each cell's code for its combination of `batches` and protected condition."""
    if task.design.protected is None:
        return batches
    combined_codes = task.design.condition_codes * (batches.max() + 1) + batches
    return np.unique(combined_codes, return_inverse=True)[1]

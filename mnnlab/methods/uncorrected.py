"""The shared PCA and log expression without correction: the baseline for every method."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from mnnlab.methods.task import Task


def read_uncorrected_expression(
    task: Task, fitted: dict[str, Any], genes: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Read the log expression of `rows` × `genes`."""
    return task.preprocessor.expression.read_dense(genes, rows)


@register_method(
    "uncorrected",
    summary="The shared PCA, with no correction.",
    takes_embedding=True,
    takes_one_batch=True,
    bytes_per_cell=800,
    correct=read_uncorrected_expression,
)
def run_uncorrected(task: Task, options: Options) -> Outcome:
    """Return a copy of `task.points`."""
    return Outcome(task.points.copy())

"""mnnet: a residual network fitted to repeatedly refined mutual nearest neighbors.

docs/mnnet.md explains the method and its terms, in the order in which method.py runs it.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from torch import Tensor

    from mnnlab.methods.task import Task


class MnnetOptions(Options):
    """Options of `mnnet` and `smnnet`."""

    k: int = Field(default=30, ge=1, le=200)
    """Total number of neighbours searched in the other batches when pairing cells."""
    rounds: int = Field(default=2, ge=1, le=20)
    """Rounds of pairing and correction; each adds a residual block."""
    n_units: int = Field(default=32, ge=1, le=128)
    """Hidden units in each block. 1 shifts each batch as a whole."""
    denoise: float = Field(default=1.0, ge=0, le=10)
    """How strongly to attenuate the directions in which paired cells disagree. 0 turns it off."""
    keep_unshared: bool = True
    """Keep apart types that only one batch has, and batches that may each be a type."""
    test_first: bool = True
    """Correct batches that differ only by chance as one; without any effect, change nothing."""
    sketch_size: int = Field(default=6500, ge=500, le=200_000)
    """Larger data is paired in a sketch of this size, or of 150 cells per batch if that is more."""


def correct_expression(
    task: Task, fitted: dict[str, Any], genes: np.ndarray, rows: np.ndarray
) -> Tensor:
    """Return the corrected log expression of `rows` and `genes`."""
    from mnnlab.methods.mnnet.genes import remove_gene_effects_

    expression = task.preprocessor.expression
    values = task.to_float_tensor(expression.read_dense(genes, rows))
    if "effects" not in fitted:  # the run corrected nothing
        return values
    return remove_gene_effects_(values, fitted, is_scaled=expression.value_type == "scaled")


SHARED_PROPERTIES: dict[str, Any] = {
    "citation": "mnnlab's own method, after Zou et al. (2021), Frontiers in Genetics 12, 708981, "
    "and Yang et al. (2021), Briefings in Bioinformatics 22, bbab122.",
    "options": MnnetOptions,
    "takes_embedding": True,
    "protects": True,
    "takes_one_batch": True,  # a reference for map_query may be one sample
    "bytes_per_cell": 1100,
    "correct": correct_expression,
}


@register_method(
    "mnnet",
    summary="A residual network fitted to repeatedly refined mutual neighbours.",
    **SHARED_PROPERTIES,
)
def run_mnnet(task: Task, options: MnnetOptions) -> Outcome:
    from mnnlab.methods.mnnet.method import fit_and_apply

    return fit_and_apply(task, options)

"""SMNN (Yang et al. 2020): MNNcorrect, with mutual neighbors searched within cell types."""

from typing import TYPE_CHECKING

from pydantic import Field

from mnnlab.methods import mnncorrect
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import register_method

if TYPE_CHECKING:
    from mnnlab.methods.task import Task


class SmnnOptions(mnncorrect.MnnCorrectOptions):
    """The options of `smnn`."""

    sigma: float = Field(default=1.0, gt=0)
    """Bandwidth of the Gaussian kernel that smooths the correction vectors."""
    pair_unlabelled: bool = False
    """Treat unlabelled cells as one more type, so that they can pair with each other."""


@register_method(
    "smnn",
    summary="MNNcorrect with pairs sought within cell types.",
    citation="Yang et al. (2020), Briefings in Bioinformatics 22, bbaa097.",
    options=SmnnOptions,
    supervised=True,
    needs_shared_label=True,
    correct=mnncorrect.correct_expression,
    correction_needs="every cell",
    **mnncorrect.RESOURCE_LIMITS,
)
def run_smnn(task: Task, options: SmnnOptions) -> Outcome:
    """Merge the batches by mutual nearest neighbors of the same type."""
    # Adding 1 turns the unlabelled code, -1, into a type of its own.
    type_codes = task.types + 1 if options.pair_unlabelled else task.types
    return mnncorrect.merge_batches(task, options, type_codes)

"""smnnet: mnnet, registered as a supervised method so that its task includes labels."""

from typing import TYPE_CHECKING

from mnnlab.methods import mnnet
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import register_method

if TYPE_CHECKING:
    from mnnlab.methods.task import Task


@register_method(
    "smnnet",
    summary="mnnet, guided by whichever cells have labels.",
    supervised=True,
    **mnnet.SHARED_PROPERTIES,
)
def run_smnnet(task: Task, options: mnnet.MnnetOptions) -> Outcome:
    return mnnet.run_mnnet(task, options)

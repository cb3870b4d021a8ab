"""BBKNN (Polański et al. 2020), through the bbknn package. It returns a graph, no embedding."""

from typing import TYPE_CHECKING

from pydantic import Field

from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from mnnlab.methods.task import Task


class BbknnOptions(Options):
    """The options of `bbknn`."""

    k: int = Field(default=3, ge=1, le=50)
    """Number of nearest neighbors of each cell in every batch."""


@register_method(
    "bbknn",
    summary="A neighbour graph balanced across batches (the bbknn package). No embedding.",
    citation="Polański et al. (2020), Bioinformatics 36, 964–965.",
    options=BbknnOptions,
    takes_embedding=True,
    package="bbknn",
    most_cells=2_000_000,
    most_batches=200,
    more_bytes=lambda options, n_cells, _, n_batches: 120 * n_cells * n_batches * options.k,
)
def run_bbknn(task: Task, options: BbknnOptions) -> Outcome:
    """Build the batch-balanced neighbor graph from the first `options.n_pcs` dimensions."""
    import scipy.sparse as sp
    from bbknn.matrix import bbknn

    batches = task.design.batches
    k = min(options.k, int(batches.sizes.min()))
    points = task.points[:, : options.n_pcs].copy()
    distances, connectivities, _ = bbknn(
        points, batches.codes, neighbors_within_batch=k, n_pcs=points.shape[1]
    )
    notes = [f"k was lowered to {k}, the size of the smallest batch."] if k < options.k else []
    graph = (sp.csr_matrix(distances), sp.csr_matrix(connectivities))
    return Outcome(None, graph=graph, notes=notes)

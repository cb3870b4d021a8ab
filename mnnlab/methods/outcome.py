"""The output of an integration method."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Outcome:
    """The output of an integration method. Arrays may be NumPy arrays or torch tensors.

    Parameters
    ----------
    embedding
        The corrected `(n_cells, n_dimensions)` array, or `None` if `graph` is given.
    rounds
        For each round, the matched cells as `(n_pairs, 2)` row indices.
    kept_round
        Index in `rounds` of the round that produced the embedding.
    history
        Training history, as anything that `pandas.DataFrame` accepts. The first column counts the
        steps.
    graph
        Sparse distances and connectivities, for a method that gives no embedding.
    fitted
        Arrays to store, possibly in nested dicts. The method's `correct` function receives them as
        tensors, in one dict with those of `by_cell` and `by_gene`.
    by_cell
        Arrays to store whose first axis is the cells. `correct` receives the requested cells.
    by_gene
        Arrays to store whose last axis is the genes. `correct` receives the requested genes.
    untouched
        For the code of each batch that was left uncorrected, the reason.
    why_unpaired
        The reason to report for batches that no pair connects.
    pools
        A code for each cell, if some batches were merged and corrected as one.
    notes
        Messages for the user.
    """

    embedding: Any
    rounds: list[Any] = field(default_factory=list)
    kept_round: int = -1
    history: Any = None
    graph: tuple[Any, Any] | None = None
    fitted: dict[str, Any] = field(default_factory=dict)
    by_cell: dict[str, Any] = field(default_factory=dict)
    by_gene: dict[str, Any] = field(default_factory=dict)
    untouched: dict[int, str] = field(default_factory=dict)
    why_unpaired: str = "no cell could be matched with another batch"
    pools: Any = None
    notes: list[str] = field(default_factory=list)

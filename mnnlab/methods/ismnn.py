"""iSMNN (Yang et al. 2021): Seurat anchors within cell types, refined on the corrected data.

Each round corrects the original expression. The previous round's output is used only to find
the anchors.
"""

from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from mnnlab import core
from mnnlab.methods import seurat
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import register_method
from mnnlab.methods.seurat.options import SeuratOptions

if TYPE_CHECKING:
    from torch import Tensor

    from mnnlab.methods.task import Task


class IsmnnOptions(SeuratOptions):
    """The options of `ismnn`."""

    stopping: Literal["first_rise", "fixed", "extra"] = "first_rise"
    """Stop at the first rise of the batch F statistic, after all rounds, or after extra rounds."""
    rounds: int = Field(default=10, ge=1, le=50)
    """Maximum number of rounds of anchor search and correction."""
    extra_rounds: int = Field(default=3, ge=1, le=20)
    """Number of rounds after the first local minimum of F, if stopping is 'extra'."""
    fill_labels: bool = True
    """Give unlabelled cells the type of their within-batch neighbors for the anchor search."""
    f_space: Literal["pca", "umap"] = "pca"
    """Compute the batch F statistic on 10 PCs, or on a UMAP of them as in the paper."""


@register_method(
    "ismnn",
    summary="Seurat's anchors within cell types, searched again each round.",
    citation="Yang et al. (2021), Briefings in Bioinformatics 22, bbab122.",
    options=IsmnnOptions,
    supervised=True,
    needs_shared_label=True,
    most_cells=1_000_000,
    most_batches=100,
    bytes_per_cell=20_000,
    correct=seurat.correct_expression,
    correction_needs="every cell",
)
def run_ismnn(task: Task, options: IsmnnOptions) -> Outcome:
    """Alternate anchor search and correction, and return the round with the lowest F statistic."""
    from mnnlab.methods.seurat import steps
    from mnnlab.methods.seurat.merge import merge_batches_

    rows_by_batch = steps.sample_anchor_rows(task, options)
    type_codes = _fill_missing_labels(task, rows_by_batch) if options.fill_labels else task.types
    expression = task.preprocessor.read_log_expression()
    joint_scaling = None  # the first round scales each batch separately
    pairs_by_round = []
    f_statistics = []
    for round_index in core.progress.track_progress(range(options.rounds), "iSMNN rounds"):
        anchors = steps.search_anchors(
            expression, rows_by_batch, type_codes, options, joint_scaling
        )
        del expression  # so that only one dense matrix is in memory at a time
        expression = task.preprocessor.read_log_expression()
        merges = merge_batches_(expression, task.batches, anchors, options)
        joint_scaling = core.scaling.Scaling.from_dense(expression)
        embedding = core.pca.compute_pca_scores(expression, options.n_pcs, joint_scaling)
        pairs_by_round.append(anchors.pairs)
        f_statistics.append(_compute_f_statistic(task, options, embedding))
        if find_best_round(f_statistics) == round_index:
            best_embedding = embedding
            best_merges = merges
        if should_stop(f_statistics, options):
            break

    best_round = find_best_round(f_statistics)
    history = [
        {"round": index + 1, "pairs": len(pairs), "F": f_statistic, "kept": index == best_round}
        for index, (pairs, f_statistic) in enumerate(zip(pairs_by_round, f_statistics, strict=True))
    ]
    fitted = steps.serialize_merges(best_merges)
    return Outcome(best_embedding, pairs_by_round, best_round, history, fitted=fitted)


def find_best_round(f_statistics: list[float]) -> int:
    """Return the index of the lowest of `f_statistics`, counting NaN as infinite."""
    return int(np.argmin(np.nan_to_num(f_statistics, nan=np.inf)))


def should_stop(f_statistics: list[float], options: IsmnnOptions) -> bool:
    """Apply `options.stopping`, one of the paper's three rules, to the rounds so far."""
    n_rounds = len(f_statistics)
    rise_indices = [
        index for index in range(1, n_rounds) if not f_statistics[index] < f_statistics[index - 1]
    ]
    if options.stopping == "fixed" or not rise_indices:
        return False
    # The 0-based index of the first rise is the 1-based number of the round before it.
    first_minimum_round = rise_indices[0]
    return (
        options.stopping == "first_rise" or n_rounds >= first_minimum_round + options.extra_rounds
    )


def _fill_missing_labels(task: Task, rows_by_batch: list[Tensor]) -> Tensor:
    """Return `task.types`, with labels propagated to unlabelled cells within each batch."""
    type_codes = task.types
    if not (type_codes < 0).any():
        return type_codes
    points = task.to_float_tensor(task.points)
    neighbors = core.label_propagation.find_within_batch_neighbors(points, rows_by_batch)
    propagated_codes = core.label_propagation.propagate_labels(type_codes, neighbors)
    return type_codes.where(type_codes >= 0, propagated_codes)


def _compute_f_statistic(task: Task, options: IsmnnOptions, embedding: Tensor) -> float:
    """Compute the MANOVA F statistic of the batch effect in `options.f_space`."""
    from torch.nn.functional import normalize

    points = embedding[:, : core.manova.F_STATISTIC_N_PCS]
    if options.f_space == "umap":
        points = core.umap.embed_points(
            normalize(points), np.random.default_rng(42), n_neighbors=30
        )
    return core.manova.compute_batch_f_statistic(points, task.batches, task.types)

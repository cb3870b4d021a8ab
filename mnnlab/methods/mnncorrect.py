"""MNNcorrect (Haghverdi et al. 2018): sequential merging by smoothed mutual-neighbor vectors."""

from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from mnnlab import core
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Options, register_method

if TYPE_CHECKING:
    from torch import Tensor

    from mnnlab.methods.task import Task

RESOURCE_LIMITS: dict[str, Any] = {
    "most_cells": 200_000,
    "most_batches": 500,
    "bytes_per_cell": 50_000,
}


class MnnCorrectOptions(Options):
    """The options of `mnncorrect`."""

    k: int = Field(default=20, ge=1, le=200)
    """Number of nearest neighbors searched in the other batch to find mutual pairs."""
    sigma: float = Field(default=0.1, gt=0)
    """Bandwidth of the Gaussian kernel that smooths the correction vectors."""
    cosine: bool = True
    """Apply cosine normalization, which scales each cell to unit length, before correcting."""
    adjust_variance: bool = True
    """Lengthen the correction vectors so that the batches match in variance along them."""


def correct_expression(
    task: Task, fitted: dict[str, Any], genes: np.ndarray, rows: np.ndarray
) -> Tensor:
    """Repeat the stored merges on `genes`, and return the log expression of `rows`.

    Cosine normalization is reversed with the median norm of the first reference batch.
    """
    search_space, norms = _read_normalized_expression(task)
    corrected = task.to_float_tensor(task.preprocessor.expression.read_dense(genes)).div_(norms)
    for _, merge in sorted(fitted["merges"].items()):
        reference_rows = merge["reference"]
        target_rows = merge["target"]
        smoother = core.smoothing.Smoother.from_pairs(
            search_space[target_rows], merge["pairs"], task.options.sigma
        )
        corrected[target_rows] += merge["scaling"] * smoother.compute_corrections(
            corrected[reference_rows], corrected[target_rows]
        )
    return corrected[task.to_index_tensor(rows)].mul_(fitted["length"])


@register_method(
    "mnncorrect",
    summary="Smoothed differences between mutual nearest neighbours.",
    citation="Haghverdi et al. (2018), Nature Biotechnology 36, 421–427.",
    options=MnnCorrectOptions,
    correct=correct_expression,
    correction_needs="every cell",
    **RESOURCE_LIMITS,
)
def run_mnncorrect(task: Task, options: MnnCorrectOptions) -> Outcome:
    """Merge the batches by mutual nearest neighbors among all cells."""
    return merge_batches(task, options, task.types)  # without labels, all cells have one type


def merge_batches(task: Task, options: MnnCorrectOptions, type_codes: Tensor) -> Outcome:
    """Merge each batch into a growing reference, pairing only cells with equal `type_codes`."""
    import torch

    expression, norms = _read_normalized_expression(task)
    reference_rows, *pending_batches = core.groups.split_rows_by_group(task.batches)
    median_norm = norms[reference_rows].median()
    merges = {}
    history = []
    all_pairs = [core.pairs.make_empty_pairs(task.device)]
    merge_numbers = range(1, len(pending_batches) + 1)
    for merge_number in core.progress.track_progress(merge_numbers, "Merging batches"):
        batch_index = _find_next_batch(type_codes, reference_rows, pending_batches)
        if batch_index is None:
            break
        target_rows = pending_batches.pop(batch_index)
        reference = expression[reference_rows]
        target = expression[target_rows]
        pairs = _find_pairs_within_types(
            reference, target, type_codes[reference_rows], type_codes[target_rows], options.k
        )
        if len(pairs) == 0:
            continue
        corrections, scaling = _compute_corrections(reference, target, pairs, options)
        expression[target_rows] = corrections.mul_(scaling).add_(target)
        merges[f"{merge_number:04}"] = {
            "reference": reference_rows,
            "target": target_rows,
            "pairs": pairs,
            "scaling": scaling,
        }
        history.append({"merge": merge_number, "cells moved": len(target), "pairs": len(pairs)})
        all_pairs.append(core.pairs.reindex_pairs(pairs, reference_rows, target_rows))
        reference_rows = torch.cat([reference_rows, target_rows])
    embedding = core.pca.compute_pca_scores(expression, options.n_pcs)
    fitted = {"length": median_norm, "merges": merges}
    return Outcome(embedding, [torch.cat(all_pairs)], history=history, fitted=fitted)


def _read_normalized_expression(task: Task) -> tuple[Tensor, Tensor]:
    """Return the log expression divided by each cell's norm, and the norms (1 without `cosine`)."""
    expression = task.preprocessor.read_log_expression()
    norms = expression.norm(dim=1, keepdim=True).clamp(min=1e-8)
    if not task.options.cosine:
        norms.fill_(1)
    return expression.div_(norms), norms


def _find_next_batch(
    type_codes: Tensor, reference_rows: Tensor, pending_batches: list[Tensor]
) -> int | None:
    """Return the index of the first of `pending_batches` that shares a type with the reference.

    A batch that shares none yet may do so after others have been merged.
    """
    reference_codes = type_codes[reference_rows]
    for index, rows in enumerate(pending_batches):
        if list(core.pairs.iter_shared_groups(reference_codes, type_codes[rows])):
            return index
    return None


def _find_pairs_within_types(
    reference: Tensor, target: Tensor, reference_codes: Tensor, target_codes: Tensor, k: int
) -> Tensor:
    """Find mutual neighbors within each shared type, as (reference row, target row)."""
    import torch

    pairs_by_type = []
    for reference_rows, target_rows in core.pairs.iter_shared_groups(reference_codes, target_codes):
        pairs = core.pairs.find_mnn_pairs(reference[reference_rows], target[target_rows], k)
        pairs_by_type.append(core.pairs.reindex_pairs(pairs, reference_rows, target_rows))
    return torch.cat(pairs_by_type)


def _compute_corrections(
    reference: Tensor, target: Tensor, pairs: Tensor, options: MnnCorrectOptions
) -> tuple[Tensor, Tensor]:
    """Return the correction vector of each `target` cell, and a column of their scale factors."""
    import torch

    smoother = core.smoothing.Smoother.from_pairs(target, pairs, options.sigma)
    corrections = smoother.compute_corrections(reference, target)
    if not options.adjust_variance:
        return corrections, torch.ones_like(corrections[:, :1])
    scaling = core.smoothing.compute_variance_scaling(reference, target, corrections, options.sigma)
    return corrections, scaling[:, None]

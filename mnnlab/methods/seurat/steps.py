"""The steps that Seurat and iSMNN share: sampling cells, anchor search, and storing merges."""

from typing import Any

import numpy as np
from torch import Tensor

from mnnlab.core.groups import split_rows_by_group
from mnnlab.core.sampling import sample_groups
from mnnlab.core.scaling import Scaling
from mnnlab.methods.seurat.anchors import AnchorBatch, Anchors, find_anchors
from mnnlab.methods.seurat.merge import Merge
from mnnlab.methods.seurat.options import SeuratOptions
from mnnlab.methods.task import Task


def sample_anchor_rows(task: Task, options: SeuratOptions) -> list[Tensor]:
    """Sample the rows of each batch among which anchors are searched."""
    batches = task.design.batches
    quotas = np.full(len(batches), options.max_batch_cells)
    rows = task.to_index_tensor(sample_groups(batches.codes, quotas, task.rng))
    return [rows[indices] for indices in split_rows_by_group(task.batches[rows])]


def search_anchors(
    expression: Tensor,
    rows_by_batch: list[Tensor],
    type_codes: Tensor,
    options: SeuratOptions,
    joint_scaling: Scaling | None = None,
) -> Anchors:
    """Find anchors within types. Without `joint_scaling`, genes are scaled in each batch."""
    batches = [
        AnchorBatch(rows, type_codes[rows], joint_scaling or Scaling.from_dense(expression, rows))
        for rows in rows_by_batch
    ]
    return find_anchors(expression, batches, options)


def serialize_merges(merges: list[Merge]) -> dict[str, Any]:
    """Convert `merges` to the nested dict that a run stores as `Outcome.fitted`."""
    return {"merges": {f"{index:04}": merge._asdict() for index, merge in enumerate(merges)}}


def deserialize_merges(fitted: dict[str, Any]) -> list[Merge]:
    """Restore the merges, in order, from the output of `serialize_merges`."""
    return [Merge(**fields) for _, fields in sorted(fitted["merges"].items())]

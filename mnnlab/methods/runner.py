"""Execution of a method, and conversion of its outcome to storable arrays and back."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from mnnlab.core.device import to_numpy
from mnnlab.core.groups import label_connected_components
from mnnlab.errors import MnnlabError, format_names
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import DEFAULT_METHOD, Method
from mnnlab.methods.task import Task

_ARRAY_FIELDS = ("embedding", "rounds", "fitted", "by_cell", "by_gene")


def run_method(method: Method, task: Task) -> Outcome:
    """Run `method`, validate its output, and convert that to NumPy arrays."""
    method.require_ready(task.design.labels is not None)
    output = method.run(task, task.options)
    outcome = output if isinstance(output, Outcome) else Outcome(output)
    arrays = {name: _to_storable(getattr(outcome, name)) for name in _ARRAY_FIELDS}
    outcome = replace(outcome, history=pd.DataFrame(outcome.history), **arrays)
    if outcome.graph is None:
        outcome.embedding = np.array(outcome.embedding, np.float32, copy=None)
        if outcome.embedding.ndim != 2 or len(outcome.embedding) != len(task.batches):
            raise MnnlabError(
                f"The method {method.name!r} gave the shape {outcome.embedding.shape}, where it "
                f"must give a row for each of the {len(task.batches):,} cells. Tell its authors."
            )
    values = outcome.graph[1].data if outcome.graph else outcome.embedding
    if not np.isfinite(values).all():
        raise MnnlabError(
            f"The method {method.name!r} gave values that are not finite, so nothing was stored. "
            f"Try its default options, or {DEFAULT_METHOD!r}."
        )
    return outcome


def _to_storable(value: Any) -> Any:
    """Convert nested tensors to NumPy arrays, with int32 in place of int64."""
    if isinstance(value, dict):
        return {str(name): _to_storable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_to_storable(item) for item in value]
    array = to_numpy(value) if isinstance(value, torch.Tensor) else value
    return array.astype(np.int32) if getattr(array, "dtype", None) == np.int64 else array


def to_tensors(task: Task, stored: Any) -> Any:
    """Convert nested numeric arrays to tensors on the task's device. Text is left as it is."""
    if isinstance(stored, dict):
        return {name: to_tensors(task, item) for name, item in stored.items()}
    dtype = np.asarray(stored).dtype
    if dtype.kind in "OUT":
        return stored
    convert = task.to_float_tensor if dtype.kind == "f" else task.to_index_tensor
    return convert(stored).reshape(np.shape(stored))


def describe_uncorrected_batches(task: Task, outcome: Outcome) -> list[str]:
    """Build warnings on batches that the method skipped, or that no pairs connect."""
    names = np.array(task.design.batches.names, dtype=object)
    reasons = dict(outcome.untouched)
    warnings = []
    if outcome.rounds:
        components, component_sizes = _find_batch_components(task, outcome)
        is_isolated = component_sizes[components] == 1
        for batch in np.flatnonzero(is_isolated):
            reasons.setdefault(int(batch), outcome.why_unpaired)
        # Protected conditions are meant to stay disconnected, so count components within each.
        by_cell = pd.Series(np.where(is_isolated, np.nan, components)[task.design.batches.codes])
        if by_cell.groupby(task.design.condition_codes).nunique().max() > 1:
            batch_sets = [
                format_names(names[components == component], 4)
                for component in np.flatnonzero(component_sizes > 1)
            ]
            warnings.append(
                f"The sets of batches ({'), ('.join(batch_sets)}) were not corrected against each "
                f"other: {outcome.why_unpaired}."
            )
    for reason in dict.fromkeys(reasons.values()):
        batches = sorted(batch for batch in reasons if reasons[batch] == reason)
        is_all = len(batches) == len(names)
        subject = "All batches" if is_all else f"Batch {format_names(names[batches])}"
        warnings.append(f"{subject} left uncorrected: {reason}.")
    return warnings


def _find_batch_components(task: Task, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Return each batch's connected component under the pairs, and the components' sizes.

    Batches that the method merged are one node.
    """
    batches = task.design.batches
    cell_nodes = batches.codes if outcome.pools is None else outcome.pools
    batch_nodes = np.zeros(len(batches), dtype=int)
    batch_nodes[batches.codes] = cell_nodes
    edges = task.to_index_tensor(cell_nodes[outcome.rounds[outcome.kept_round]])
    node_components = to_numpy(label_connected_components(edges, len(batches)))
    return node_components[batch_nodes], np.bincount(node_components)

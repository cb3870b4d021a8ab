"""The first fit, on a sketch: match clusters, test for a batch effect, and fit blocks to pairs."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.batch_permutation_test import run_permutation_test
from mnnlab.core.device import to_numpy
from mnnlab.core.knn import find_knn_excluding_self
from mnnlab.core.label_propagation import is_label_enriched, propagate_labels
from mnnlab.core.sampling import sample_stratified
from mnnlab.core.sketch import sample_sketch
from mnnlab.data.groups import Groups
from mnnlab.errors import format_names
from mnnlab.methods.mnnet import MnnetOptions
from mnnlab.methods.mnnet.design import Strata
from mnnlab.methods.mnnet.labels import LabelMatch, match_batch_labels
from mnnlab.methods.mnnet.match_weights import ExpressionReader, compute_match_weights
from mnnlab.methods.mnnet.matching import match_clusters
from mnnlab.methods.mnnet.network import NetworkFit, fit_network
from mnnlab.methods.mnnet.output import fit_filter
from mnnlab.methods.mnnet.pairing import PairSearch
from mnnlab.methods.task import Task

AMBIGUOUS_REASON = (
    "the difference could as well be one between cell types as a batch effect. If the cells are "
    "of the same type, keep_unshared=False merges them"
)
_NO_EFFECT_REASON = "the cells that they share show no batch effect"
_TEST_CELL_COUNT = 2500
_TEST_MIN_CELLS_PER_BATCH = 30
_TEST_NEIGHBOR_COUNT = 15
_TEST_PERMUTATION_COUNT = 20
_MAX_LISTED_LABELS = 5


class UncorrectableError(Exception):
    """The batches must stay uncorrected. The message is the reason to show to the user."""


class SketchFit(NamedTuple):
    indices: Tensor  # of the sketched cells among the training cells
    search: PairSearch
    network_fit: NetworkFit
    unshared_labels: list[int]  # codes of the labels that deliberately set one batch's cells apart
    notes: list[str]


class _TypeAssignment(NamedTuple):
    types: Tensor  # each sketched cell's common type, or -1
    unshared_labels: list[int]
    notes: list[str]


def fit_sketch(
    task: Task, inputs: Tensor, rows: np.ndarray, strata: Strata, options: MnnetOptions
) -> SketchFit:
    """Fit the network on a sketch of `inputs`, which are the coordinates of the task's `rows`.

    Raises `UncorrectableError` if there is no batch effect, or no confident pair.
    """
    sketch = sample_sketch(
        to_numpy(inputs), to_numpy(strata.codes), options.sketch_size, task.rng, task.device
    )
    sketch_rows = rows[sketch]
    indices = task.to_index_tensor(sketch)
    points = inputs[indices]
    batches = strata.batches[strata.codes[indices]]
    conditions = strata.conditions[strata.codes[indices]]
    matches = match_clusters(points, batches, conditions, task.rng)
    if options.keep_unshared:
        read_expression = _make_expression_reader(task, sketch_rows)
        match_weights = compute_match_weights(points, batches, matches, read_expression)
    else:
        match_weights = torch.ones_like(matches.matches)
    search = PairSearch(matches, match_weights, options.k)

    def should_correct(groups: Tensor) -> bool:
        return not options.test_first or _has_batch_effect(points, batches, groups, task.rng)

    components = matches.label_components()
    has_effect = should_correct(components)
    unshared_labels: list[int] = []
    notes: list[str] = []
    if task.design.labels:
        embedding = _embed_without_labels(task, points, batches, search) if has_effect else points
        types, unshared_labels, notes = _assign_types(task, embedding, sketch_rows)
        if not has_effect:
            # Labels can connect clusters that did not match. Negative codes keep the combinations
            # of type and condition distinct from the components.
            type_groups = -1 - types * (int(conditions.max()) + 1) - conditions
            has_effect = should_correct(type_groups.where(types >= 0, components))
        labels = task.types[task.to_index_tensor(sketch_rows)]
        is_unshared = torch.isin(labels, task.to_index_tensor(unshared_labels))
        types = _smooth_types(types, is_unshared, matches.clusters.neighbors, batches)
        search = replace(search, types=types)
    if not has_effect:
        raise UncorrectableError(_NO_EFFECT_REASON)
    network_fit = fit_network(points, batches, search, options, task.rng)
    if network_fit is None:
        raise UncorrectableError(AMBIGUOUS_REASON)
    return SketchFit(indices, search, network_fit, unshared_labels, notes)


def embed_cells(network_fit: NetworkFit, inputs: Tensor, batches: Tensor) -> Tensor:
    """Return a provisional embedding of `inputs`, in which to find clusters or match labels.

    It omits the compression, which would scatter a rare type that the first basis barely separates.
    """
    filter_matrix = fit_filter(network_fit, len(inputs), MnnetOptions().denoise)
    return network_fit.network.correct_points(inputs, batches) @ filter_matrix


def _embed_without_labels(
    task: Task, points: Tensor, batches: Tensor, search: PairSearch
) -> Tensor:
    network_fit = fit_network(points, batches, search, task.options, task.rng)
    return points if network_fit is None else embed_cells(network_fit, points, batches)


def _make_expression_reader(task: Task, rows: np.ndarray) -> ExpressionReader | None:
    """Return None for `use_rep` or scaled values, which cannot show that a gene is switched off."""
    if task.input_embedding is not None or task.preprocessor.expression.value_type == "scaled":
        return None
    return partial(task.preprocessor.expression.read_sparse, task.preprocessor.genes, rows)


def _has_batch_effect(
    points: Tensor, batches: Tensor, groups: Tensor, rng: np.random.Generator
) -> bool:
    """Test for more same-batch neighbors than with `batches` permuted within `groups`."""
    sample = sample_stratified(to_numpy(batches), _TEST_CELL_COUNT, _TEST_MIN_CELLS_PER_BATCH, rng)
    indices = batches.new_tensor(sample)
    neighbors = find_knn_excluding_self(points[indices], _TEST_NEIGHBOR_COUNT).indices
    test = run_permutation_test(
        neighbors, batches[indices], groups[indices], _TEST_PERMUTATION_COUNT, rng
    )
    return test.is_significant


def _assign_types(task: Task, embedding: Tensor, rows: np.ndarray) -> _TypeAssignment:
    """Translate the labels of `rows` into types that are common to all batches."""
    assert task.design.labels is not None
    batches = task.design.batches.select_rows(rows)
    labels = task.design.labels.select_rows(rows)
    if (labels.codes < 0).all():
        return _TypeAssignment(task.to_index_tensor(labels.codes), [], [])
    match = match_batch_labels(embedding, batches, labels)
    types = task.to_index_tensor(match.get_cell_types(batches.codes, labels.codes))
    return _TypeAssignment(types, match.unshared_labels, _describe_label_match(match, labels))


def _smooth_types(types: Tensor, is_unshared: Tensor, neighbors: Tensor, batches: Tensor) -> Tensor:
    """Replace `types` by the neighbors' vote, except for unshared or locally enriched labels."""
    voted_types = propagate_labels(types.masked_fill(is_unshared, -1), neighbors)
    is_trusted = is_unshared | is_label_enriched(types, neighbors, batches)
    return types.where(is_trusted, voted_types)


def _describe_label_match(match: LabelMatch, labels: Groups) -> list[str]:
    renamed_labels = []
    for label_code, type_codes in zip(match.groups["label"], match.type_sets, strict=True):
        label = labels.names[label_code]
        common_names = [match.type_names[code] for code in type_codes]
        if common_names != [label] and label not in renamed_labels:
            renamed_labels.append(label)
    notes = []
    if renamed_labels:
        names = format_names(renamed_labels, _MAX_LISTED_LABELS)
        notes.append(
            f"Labels were matched by their cells, since {names} did not mean the same in every "
            "batch. mnnlab.match_labels shows how."
        )
    if match.unshared_labels:
        unshared_names = [labels.names[code] for code in match.unshared_labels]
        names = format_names(unshared_names, _MAX_LISTED_LABELS)
        notes.append(f"The cells labelled {names} were kept apart: one batch has each label.")
    return notes

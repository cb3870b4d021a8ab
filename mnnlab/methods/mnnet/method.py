"""Run the steps of docs/mnnet.md on a task.

Pairs are found in a sketch, the means are aligned in a larger training sample, and the network is
applied to all cells.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnnlab.core.device import to_numpy
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.core.kmeans import fit_kmeans
from mnnlab.core.sampling import sample_stratified
from mnnlab.data.features import get_gene_identifiers
from mnnlab.data.history import record_details
from mnnlab.methods.mnnet import MnnetOptions
from mnnlab.methods.mnnet.alignment import extend_network
from mnnlab.methods.mnnet.basis import fit_basis
from mnnlab.methods.mnnet.batch_clusters import BatchClusters
from mnnlab.methods.mnnet.design import MergedDesign, Strata, build_design, encode_strata
from mnnlab.methods.mnnet.genes import compute_max_unit_count, estimate_gene_effects
from mnnlab.methods.mnnet.network import NetworkFit, fit_network, fit_soft_clusters
from mnnlab.methods.mnnet.output import OutputMap, fit_filter, fit_output_map
from mnnlab.methods.mnnet.sketch_fit import (
    AMBIGUOUS_REASON,
    SketchFit,
    UncorrectableError,
    embed_cells,
    fit_sketch,
)
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.task import Task

_TRAINING_CELLS = 60_000
_MIN_TRAINING_CELLS_PER_BATCH = 300
_MIN_PAIRED_FRACTION = 0.1  # of a cluster's cells, for the cluster to have a counterpart
_MIN_REPORTED_UNSHARED_FRACTION = 0.05
_ISOLATED_REASON = "no other batch of its condition differs from it"


class _TrainingSample(NamedTuple):
    rows: np.ndarray
    inputs: Tensor  # the first-pass coordinates of `rows`, minus `origin`
    origin: Tensor
    strata: Strata
    design: MergedDesign  # of all cells


class _InputFit(NamedTuple):
    """The network's inputs for all cells, and the blocks that were fitted to pairs among them."""

    inputs: Tensor
    sketch_fit: SketchFit
    stored_arrays: dict[str, Any]  # what `map_query` needs to compute the inputs of new cells


def fit_and_apply(task: Task, options: MnnetOptions) -> Outcome:
    """Fit mnnet, with labels if `task` has them, and correct all of its cells."""
    if len(task.design.batches) == 1:
        return _build_uncorrected_outcome(task, "the data has only one batch")
    training = _sample_training_cells(task, options)
    fit_inputs = _fit_from_expression if task.input_embedding is None else _fit_from_embedding
    try:
        inputs, sketch_fit, stored_arrays = fit_inputs(task, training, options)
    except UncorrectableError as error:
        return _build_uncorrected_outcome(task, str(error))
    embedding, output_map = _compute_embedding(task, inputs, training, sketch_fit, options.denoise)
    record_details(paired_cells=len(sketch_fit.indices), training_cells=len(training.rows))

    network_fit = sketch_fit.network_fit
    sketch_rows = task.to_index_tensor(training.rows)[sketch_fit.indices]
    outcome = Outcome(
        embedding,
        rounds=[sketch_rows[pairs.confident_rows] for pairs in network_fit.pairs_by_round],
        history=_tabulate_rounds(network_fit),
        notes=_collect_notes(sketch_fit, len(inputs)),
        pools=training.design.batch_codes,
        untouched=dict.fromkeys(training.design.find_isolated_batches(task), _ISOLATED_REASON),
        why_unpaired=AMBIGUOUS_REASON,
        fitted=output_map._asdict() | stored_arrays,
    )
    if task.optional_preprocessor is not None:
        _store_gene_effects(outcome, task, network_fit, sketch_rows, training.design.stratum_codes)
    return outcome


def _sample_training_cells(task: Task, options: MnnetOptions) -> _TrainingSample:
    """Draw the training sample, and merge the batches that are indistinguishable in it."""
    stratum_codes = encode_strata(task.design.batches.codes, task)
    rows = sample_stratified(
        stratum_codes, _TRAINING_CELLS, _MIN_TRAINING_CELLS_PER_BATCH, task.rng
    )
    if task.input_embedding is None:
        pareto_loadings = task.preprocessor.pca_model.tempered
        inputs = task.to_float_tensor(task.preprocessor.project_cells(pareto_loadings, rows))
    else:
        inputs = task.to_float_tensor(task.input_embedding[rows])
    # Far from the origin, the units' logits would lose their precision.
    origin = inputs.mean(dim=0)
    inputs = inputs - origin
    design = build_design(task, inputs, rows, merge_batches=options.test_first)
    return _TrainingSample(rows, inputs, origin, design.select_strata(task, rows), design)


def _fit_from_embedding(task: Task, training: _TrainingSample, options: MnnetOptions) -> _InputFit:
    """Run steps 2, 3 and 5 on the embedding that `use_rep` names."""
    sketch_fit = fit_sketch(task, training.inputs, training.rows, training.strata, options)
    inputs = task.to_float_tensor(task.points) - training.origin
    return _InputFit(inputs, sketch_fit, {"origin": training.origin})


def _fit_from_expression(task: Task, training: _TrainingSample, options: MnnetOptions) -> _InputFit:
    """Run steps 2 to 5: a first fit on PCs, then the full fit in the second-pass basis."""
    # One round suffices to find the clusters that the second-pass basis separates.
    first_options = options.model_copy(update={"rounds": 1})
    first_fit = fit_sketch(task, training.inputs, training.rows, training.strata, first_options)
    indices = first_fit.indices
    batches = training.strata.cell_batches
    provisional = embed_cells(first_fit.network_fit, training.inputs, batches)
    projection, scores = fit_basis(task.preprocessor, training.rows, provisional, indices, task.rng)
    record_details(second_pass_genes=len(projection.genes))

    expression = task.preprocessor.expression
    inputs = task.to_float_tensor(scores)
    points = inputs[task.to_index_tensor(training.rows)[indices]]
    network_fit = fit_network(
        points, batches[indices], first_fit.search, options, task.rng, first_fit.network_fit
    )
    assert network_fit is not None  # it starts from the confident pairs of `first_fit`
    stored_arrays = {
        "projection": projection._asdict(),
        "projected_genes": get_gene_identifiers(expression.get_var(projection.genes)),
    }
    return _InputFit(inputs, first_fit._replace(network_fit=network_fit), stored_arrays)


def _compute_embedding(
    task: Task, inputs: Tensor, training: _TrainingSample, sketch_fit: SketchFit, denoise: float
) -> tuple[Tensor, OutputMap]:
    """Fit steps 6 to 8, and apply the whole network and the output map to `inputs`."""
    training_rows = task.to_index_tensor(training.rows)
    filter_matrix = fit_filter(sketch_fit.network_fit, len(inputs), denoise)
    is_unshared = _find_unshared_cells(task, inputs, sketch_fit.unshared_labels)
    network = extend_network(
        sketch_fit.network_fit,
        inputs[training_rows],
        training.strata,
        sketch_fit.indices,
        is_aligned=~is_unshared[training_rows],
        metric=filter_matrix,
        rng=task.rng,
    )
    batches = task.to_index_tensor(training.design.batch_codes)
    corrected = network.correct_points(inputs, batches)
    corrected[is_unshared] = inputs[is_unshared] + network.offsets[batches[is_unshared]]
    sketch_rows = training_rows[sketch_fit.indices]
    output_map = fit_output_map(
        filter_matrix if denoise else None,
        corrected[sketch_rows],
        batches[sketch_rows],
        sketch_fit.search.types,
        n_cells=len(corrected),
    )
    return output_map.transform_points(corrected), output_map


def _find_unshared_cells(task: Task, inputs: Tensor, unshared_labels: list[int]) -> Tensor:
    """Mark the cells with `unshared_labels`, which get only their batch's offset.

    An unlabeled cell takes the mark of the nearest labeled cell in its batch.
    """
    is_unshared = torch.isin(task.types, task.to_index_tensor(unshared_labels))
    for batch in task.batches[is_unshared].unique():
        is_in_batch = task.batches == batch
        labeled_rows = (is_in_batch & (task.types >= 0)).nonzero()[:, 0]
        unlabeled_rows = (is_in_batch & (task.types < 0)).nonzero()[:, 0]
        if len(unlabeled_rows):
            neighbors = find_coarse_knn_indices(inputs[unlabeled_rows], inputs[labeled_rows], 1)
            is_unshared[unlabeled_rows] = is_unshared[labeled_rows[neighbors[:, 0]]]
    return is_unshared


def _store_gene_effects(
    outcome: Outcome,
    task: Task,
    network_fit: NetworkFit,
    sketch_rows: Tensor,
    stratum_codes: np.ndarray,
) -> None:
    """Add the arrays that `correct_expression` reads to `outcome`."""
    expression = task.preprocessor.expression
    points = outcome.embedding[sketch_rows]
    unit_codes = network_fit.unit_codes
    max_units = compute_max_unit_count(int(stratum_codes.max()) + 1, expression)
    if max_units < task.options.n_units:
        unit_codes = fit_kmeans(points, max_units, task.rng, max_iter=1).labels[0]
    layer, _ = fit_soft_clusters(points, unit_codes)
    graph = network_fit.pair_graph
    unit_weights = graph.sum_by_cell(graph.compute_edge_weights(layer(points)))
    rows = to_numpy(sketch_rows)
    outcome.fitted["units"] = layer._asdict()
    outcome.by_cell["pool"] = stratum_codes.astype(np.int16)
    outcome.by_gene["effects"] = estimate_gene_effects(
        expression, rows, stratum_codes[rows], task.design.condition_codes[rows], unit_weights
    )


def _build_uncorrected_outcome(task: Task, reason: str) -> Outcome:
    reasons_by_batch = dict.fromkeys(range(len(task.design.batches)), reason)
    return Outcome(task.points.copy(), untouched=reasons_by_batch)


def _tabulate_rounds(network_fit: NetworkFit) -> dict[str, Any]:
    rounds = network_fit.pairs_by_round
    return {
        "round": range(1, len(rounds) + 1),
        "pairs": [len(pairs.confident_rows) for pairs in rounds],
        "pairs refused": [len(pairs.rows) - len(pairs.confident_rows) for pairs in rounds],
        "mean pair distance": network_fit.mean_pair_distances,
    }


def _collect_notes(sketch_fit: SketchFit, n_cells: int) -> list[str]:
    notes = list(sketch_fit.notes)
    if len(sketch_fit.indices) < n_cells:
        notes.append(f"Cells were paired in a sketch of {len(sketch_fit.indices):,}.")
    pair_rows = sketch_fit.network_fit.pairs_by_round[-1].confident_rows
    fraction = _compute_unshared_fraction(sketch_fit.search.matches.clusters, pair_rows)
    if fraction >= _MIN_REPORTED_UNSHARED_FRACTION:
        notes.append(
            f"{fraction:.0%} of the cells are in populations with no counterpart in another batch, "
            "and were kept apart. If they do have one, give labels to smnnet, or set "
            "keep_unshared=False."
        )
    return notes


def _compute_unshared_fraction(clusters: BatchClusters, pair_rows: Tensor) -> float:
    """Return the fraction of cells whose cluster is not connected to any cluster with pairs."""
    sizes = clusters.sizes
    paired_counts = torch.bincount(clusters.flat_codes[pair_rows.unique()], minlength=sizes.numel())
    has_counterpart = paired_counts.view_as(sizes) > _MIN_PAIRED_FRACTION * sizes
    is_unshared = ~(clusters.is_connected & has_counterpart[:, None]).any(dim=2)
    return float(sizes[is_unshared].sum() / sizes.sum())

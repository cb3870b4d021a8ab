"""Compute the embedding and the label scores of each query batch, without writing to the query."""

import warnings
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.core.parallel import map_with_progress
from mnnlab.data.matrix_lookup import find_embedding
from mnnlab.data.obs_columns import encode_design
from mnnlab.errors import InputError, MnnlabWarning
from mnnlab.mapping.confidence import compute_confidence
from mnnlab.mapping.label_transfer import compute_label_scores, sample_labeled_cells
from mnnlab.mapping.query_alignment import align_query
from mnnlab.mapping.reference import FixedReference
from mnnlab.mapping.shared_genes import (
    GenePanel,
    MatchedGenes,
    find_measured_columns,
    find_shared_genes,
)
from mnnlab.methods.integrate import integrate
from mnnlab.preprocess.preprocessor import PcaModel
from mnnlab.preprocess.projection import Projection
from mnnlab.results.result import Result

_MIN_CELLS_TO_ALIGN = 10
_PANEL_NEIGHBOR_COUNT = 5


class QueryBatch(NamedTuple):
    rows: np.ndarray  # ascending, in the query
    inputs: np.ndarray  # of the network


class MappedBatch(NamedTuple):
    """A query batch in a reference's embedding. The last two fields are None without labels."""

    rows: np.ndarray
    embedding: Tensor
    is_aligned: bool
    label_scores: np.ndarray | None = None
    confidence: np.ndarray | None = None


def read_query_inputs(query: AnnData, reference: Result) -> np.ndarray:
    """Return the network inputs of `query`, for a `reference` that was run with `use_rep`."""
    use_rep = str(reference.run.inputs.use_rep)
    n_dims = reference.values.shape[1]
    if use_rep not in query.obsm or query.obsm[use_rep].shape[1] != n_dims:
        raise InputError(
            f"The reference was integrated from obsm[{use_rep!r}]. Store the same embedding, with "
            f"{n_dims} dimensions, in the query, or integrate the reference from its counts."
        )
    origin = (reference.fit.fitted or {}).get("origin", 0)
    return find_embedding(query, use_rep) - origin


def project_batches(
    genes: MatchedGenes, rows_by_batch: list[np.ndarray], reference: Result, device: torch.device
) -> list[QueryBatch]:
    """Project the query's expression as for `reference`, in one pass over the matrix."""
    assert reference.fit.basis
    fitted = reference.fit.fitted or {}
    if "projection" in fitted:
        projection = Projection(**fitted["projection"])
        projected_genes = fitted["projected_genes"]
        columns = find_measured_columns(projected_genes, genes.expression, genes.identifiers)
    else:  # the run corrected nothing, or has format 2 or 3
        pca_model = PcaModel(**reference.fit.basis)
        loadings = pca_model.tempered if "filter" in fitted else pca_model.loadings
        projection = pca_model.build_projection(loadings)
        columns = genes.columns
    all_rows = np.sort(np.concatenate(rows_by_batch))
    scores = projection.select_genes(columns).project_cells(genes.expression, device, all_rows)
    return [QueryBatch(rows, scores[np.searchsorted(all_rows, rows)]) for rows in rows_by_batch]


def map_batches(
    batches: list[QueryBatch], genes: MatchedGenes | None, reference: FixedReference, seed: int
) -> list[MappedBatch]:
    """Align each of `batches` to `reference` by itself, and score the reference's labels."""
    device = reference.centroid.device
    shared_genes = find_shared_genes(genes, reference.genes) if genes and reference.genes else None
    sample = reference.alignment_sample

    def map_batch(batch: QueryBatch) -> MappedBatch:
        inputs = to_float_tensor(batch.inputs, device)
        aligned = None
        if len(inputs) >= _MIN_CELLS_TO_ALIGN:
            rng = np.random.default_rng(seed)
            sketch_size = reference.sketch_size
            aligned = align_query(sample, inputs, batch.rows, shared_genes, sketch_size, rng)
        points = inputs if aligned is None else aligned
        embedding = reference.output_map.transform_points(points)
        mapped = MappedBatch(batch.rows, embedding, is_aligned=aligned is not None)
        if not reference.labels:
            return mapped
        centered = embedding - reference.centroid
        voters = reference.voting_sample
        voter_labels = reference.labels.select_rows(voters.rows)
        label_scores = compute_label_scores(voters.embedding, centered, voter_labels)
        confidence = compute_confidence(
            points, centered, batch.rows, reference, shared_genes, label_scores.max(axis=1)
        )
        return mapped._replace(label_scores=label_scores, confidence=confidence)

    return list(map_with_progress(map_batch, batches, "Mapping", device))


def map_panel(
    panel: GenePanel, rows_by_batch: list[np.ndarray], reference: FixedReference, seed: int
) -> list[MappedBatch]:
    """Map a targeted panel onto a sample of `reference` that is integrated on the panel's genes.

    Each cell then takes the median of its nearest reference cells in the original embedding.
    """
    device = reference.centroid.device
    labels = reference.labels
    result = reference.result
    rows = sample_labeled_cells(labels.codes if labels else np.zeros(result.adata.n_obs, int))
    panel_result = _integrate_panel_reference(panel, result, rows, seed, device)
    sampled_labels = labels.select_rows(rows) if labels else None
    panel_reference = FixedReference.from_result(panel_result, sampled_labels, device)
    genes = MatchedGenes.from_expression(panel.query, panel_result)
    batches = project_batches(genes, rows_by_batch, panel_result, device)
    panel_embedding = to_float_tensor(panel_result.values, device)
    original_embedding = to_float_tensor(result.values, device)[to_index_tensor(rows, device)]

    def move_to_original(batch: MappedBatch) -> MappedBatch:
        neighbors = find_coarse_knn_indices(batch.embedding, panel_embedding, _PANEL_NEIGHBOR_COUNT)
        return batch._replace(embedding=original_embedding[neighbors].median(dim=1).values)

    return list(map(move_to_original, map_batches(batches, genes, panel_reference, seed)))


def _integrate_panel_reference(
    panel: GenePanel, reference: Result, rows: np.ndarray, seed: int, device: torch.device
) -> Result:
    """Run mnnet with its default options on the `rows` of the reference and the panel's genes."""
    obs = pd.DataFrame({"batch": 0}, index=rows.astype(str))
    with suppress(InputError):  # the batch column may have been removed since the run
        design = encode_design(reference.adata.obs, reference.run.inputs.batch_key or [])
        obs["batch"] = design.batches.codes[rows]
    var = panel.query.get_var().rename_axis(None)
    subset = AnnData(panel.reference.read_sparse(None, rows), obs, var)
    # Warnings would describe this internal subset, not the user's data.
    with warnings.catch_warnings(action="ignore", category=MnnlabWarning):
        return integrate(subset, batch_key="batch", layer="X:log", rng=seed, device=str(device))

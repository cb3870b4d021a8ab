"""The one loader of the data that a run was computed from.

`integrate` records the matrix's location, value type and fingerprint. `load_source` validates that
record against the AnnData as it is now, so later calls do not choose a matrix again.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from anndata import AnnData

from mnnlab.core.device import resolve_device
from mnnlab.data.expression import Expression
from mnnlab.data.groups import Design, Groups
from mnnlab.data.matrix_lookup import find_embedding, find_expression
from mnnlab.data.obs_columns import encode_batches, encode_design
from mnnlab.data.runs import RunRecord
from mnnlab.data.source_lookup import SourceMatrix, find_source_matrix
from mnnlab.errors import InputError
from mnnlab.io.cache import CacheDirectory
from mnnlab.preprocess.preprocessor import N_GENES, N_PCS, PcaModel, Preprocessor
from mnnlab.results.result import Result


class UncorrectedData:
    """Access to the uncorrected data: an expression matrix, an input embedding, or both."""

    input_embedding: np.ndarray | None
    optional_preprocessor: Preprocessor | None

    @property
    def preprocessor(self) -> Preprocessor:
        """The expression matrix with its highly variable genes and PCA."""
        if self.optional_preprocessor is None:
            raise InputError("The data holds no expression values. Use the embedding instead.")
        return self.optional_preprocessor

    @property
    def points(self) -> np.ndarray:
        """The `use_rep` embedding, or else the shared PCs, of shape `(n_cells, n_dimensions)`."""
        return self.preprocessor.pcs if self.input_embedding is None else self.input_embedding


@dataclass(frozen=True)
class RunSource(UncorrectedData):
    """The input of a stored run, for the cells that the AnnData has now."""

    run: RunRecord
    design: Design
    seed: int
    device: torch.device
    input_embedding: np.ndarray | None
    """The embedding that `use_rep` named."""
    optional_preprocessor: Preprocessor | None
    """`None` if the run started from an embedding and the data has no usable matrix."""
    gene_columns: np.ndarray | None
    """The current column of each integrated gene, or -1. `None` if the matrix is gone."""


def load_source(result: Result) -> RunSource:
    """Load the input of `result`. PCs are computed only when they are first used.

    If the recorded matrix is gone, for instance because it was scaled in place, the preprocessor
    reads the matrix that is there now, and `gene_columns` is `None`.
    """
    adata = result.adata
    run = result.run
    design = _load_design(result)
    device = get_run_device(result)

    matrix = None
    original_rows = result.original_rows
    if run.fit.source and original_rows is not None:
        matrix = find_source_matrix(adata, run.inputs.layer, run.fit.source, original_rows)
    input_embedding = None
    if run.inputs.use_rep and run.inputs.use_rep in adata.obsm:
        input_embedding = find_embedding(adata, run.inputs.use_rep)

    preprocessor = None
    try:
        expression = matrix.expression if matrix else find_expression(adata, run.inputs.layer)
        preprocessor = build_preprocessor(
            adata,
            expression,
            design.batches,
            device,
            n_genes=run.settings.get("n_genes", N_GENES),
            n_pcs=run.settings.get("n_pcs", N_PCS),
        )
    except InputError:
        if not run.inputs.use_rep:  # a run that started from an embedding needs no genes
            raise
    if preprocessor and matrix:
        preprocessor = replace(preprocessor, restored_model=_load_pca_model(run, matrix))

    gene_columns = matrix.columns if matrix else None
    seed = run.settings["rng"]
    return RunSource(run, design, seed, device, input_embedding, preprocessor, gene_columns)


def build_preprocessor(
    adata: AnnData,
    expression: Expression,
    batches: Groups,
    device: torch.device,
    *,
    n_genes: int = N_GENES,
    n_pcs: int = N_PCS,
    cache: CacheDirectory = None,
) -> Preprocessor:
    """Build a preprocessor that reuses the PCA models and PCs of the runs in `adata`."""
    models = {}
    pcs = {}
    for key, run in RunRecord.load_all(adata).items():
        model = PcaModel(**run.fit.basis) if run.fit.basis else None
        if model is None or not model.inputs:
            continue
        models[model.inputs] = model
        if run.method != "uncorrected" or run.find_original_rows(adata) is None:
            continue
        if adata.obsm[key].shape[1] == model.loadings.shape[1]:
            pcs[model.inputs] = find_embedding(adata, key)
    return Preprocessor(expression, batches, n_genes, n_pcs, device, models, pcs, cache=cache)


def get_batch_key(result: Result) -> str | list[str]:
    """Return the `batch_key` of `result`, which an embedding from another tool lacks."""
    if result.run.inputs.batch_key is None:
        raise InputError(
            f"{result.key!r} was not made by mnnlab, so its batches are unknown. Enter it with "
            f"mnnlab.integrate(adata, batch_key=..., method={result.method!r})."
        )
    return result.run.inputs.batch_key


def get_run_device(result: Result) -> torch.device:
    """Return the device of `result`, or the default if this machine lacks that device."""
    with suppress(InputError):
        return resolve_device(result.run.settings.get("device", "auto"))
    return resolve_device("auto")


def _load_design(result: Result) -> Design:
    obs = result.adata.obs
    inputs = result.run.inputs
    batch_key = get_batch_key(result)
    design = Design(encode_batches(obs, batch_key))
    if inputs.label_key in obs:
        with suppress(InputError):  # only a rerun needs the labels, and it raises without them
            design = encode_design(obs, batch_key, inputs.label_key)
    if inputs.protect_key in obs:
        design = replace(design, protected=Groups.from_series(obs[inputs.protect_key]))
    return design


def _load_pca_model(run: RunRecord, matrix: SourceMatrix) -> PcaModel | None:
    """Load the stored model with today's column indices, unless one of its genes is gone."""
    if not run.fit.basis:
        return None
    model = PcaModel(**run.fit.basis)
    genes = matrix.columns[model.genes]
    if (genes < 0).any():
        return None
    usable_genes = genes if model.usable_genes is None else matrix.columns[model.usable_genes]
    return model._replace(genes=genes, usable_genes=usable_genes[usable_genes >= 0])

"""The deepMNN paper's preprocessing: normalization, log, variable genes, clipped z-scores, PCA."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_numpy
from mnnlab.core.digest import compute_digest
from mnnlab.core.pca import fit_sparse_principal_axes
from mnnlab.core.sampling import sample_stratified
from mnnlab.core.scaling import Scaling
from mnnlab.data.expression import Expression
from mnnlab.data.fingerprint import GeneRatioFingerprint
from mnnlab.data.groups import Groups
from mnnlab.io.cache import CacheDirectory, load_or_compute
from mnnlab.preprocess.highly_variable_genes import (
    compute_gene_moments,
    find_usable_genes,
    select_highly_variable_genes,
)
from mnnlab.preprocess.projection import Projection

# The defaults, where no method options apply.
N_GENES = 2000
N_PCS = 50
# Scaling and PCA are fitted on this many cells, and applied to all.
MAX_FIT_CELLS = 25_000
_MIN_FIT_CELLS_PER_BATCH = 10
# Genes are ranked on more cells, since rare types must contribute to their variance.
MAX_RANKING_CELLS = 60_000


class PcaModel(NamedTuple):
    """The fitted gene selection, scaling and PCA.

    Its size does not depend on the number of cells, so every run stores it. The field names are
    keys of a stored run.
    """

    genes: np.ndarray
    """The columns of the highly variable genes."""
    mean: np.ndarray
    deviation: np.ndarray
    centre: np.ndarray
    """The mean of the clipped z-scores."""
    loadings: np.ndarray
    tempered: np.ndarray
    """Loadings under Pareto scaling (by the root of the deviation), which adds less noise."""
    n_empty_cells: int
    inputs: str
    """A digest of the values and settings; empty if changes to a backed file are undetectable."""
    usable_genes: np.ndarray | None = None
    """The columns that `genes` was selected from. Formats 2 and 3 did not store them."""

    def build_projection(self, loadings: np.ndarray) -> Projection:
        """Combine this model's genes and scaling with `loadings`, of shape genes × components."""
        return Projection(self.genes, self.mean, self.deviation, self.centre, loadings)


@dataclass
class Preprocessor:
    """The preprocessing that all methods share. Each result is computed on first access."""

    expression: Expression
    batches: Groups
    n_genes: int
    n_pcs: int
    device: torch.device
    previous_models: Mapping[str, PcaModel] = field(default_factory=dict)
    """The models of earlier runs, keyed by `PcaModel.inputs`."""
    previous_pcs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The PCs of earlier runs, keyed by `PcaModel.inputs`."""
    restored_model: PcaModel | None = None
    """A model to use instead of fitting one."""
    cache: CacheDirectory = None
    _scaled_expression: sp.csr_array | None = None  # retained if the fit used every cell
    _ratio_fingerprint: GeneRatioFingerprint | None = None

    @cached_property
    def pca_model(self) -> PcaModel:
        """The model: restored, reused from an earlier run, loaded from the cache, or fitted."""
        if self.restored_model:
            return self.restored_model
        input_digest = self._compute_input_digest()
        if input_digest in self.previous_models:
            return self.previous_models[input_digest]
        model_fields: dict[str, Any] = load_or_compute(
            self.cache if input_digest else None,
            lambda: self._fit_pca_model(input_digest)._asdict(),
            "basis",
            input_digest,
        )
        # The cache returns scalars as arrays.
        return PcaModel(**model_fields)._replace(
            n_empty_cells=int(model_fields["n_empty_cells"]), inputs=input_digest
        )

    @property
    def genes(self) -> np.ndarray:
        """The columns of the highly variable genes."""
        return self.pca_model.genes

    @property
    def scaling(self) -> Scaling:
        """The z-scoring of the highly variable genes."""
        return Scaling(self.pca_model.mean, self.pca_model.deviation)

    @cached_property
    def pcs(self) -> np.ndarray:
        """The principal components, of shape cells × components."""
        previous_pcs = self.previous_pcs.get(self.pca_model.inputs)
        if previous_pcs is not None:
            return previous_pcs
        return self.project_cells(self.pca_model.loadings)

    @property
    def ratio_fingerprint(self) -> GeneRatioFingerprint:
        """The fingerprint of the matrix. Fitting records it, which saves a pass over the cells."""
        if self._ratio_fingerprint is None:
            self._ratio_fingerprint = GeneRatioFingerprint.make_empty(len(self.expression.cells))
            deque(self.expression.map_chunks(self._record_fingerprint, "Reading"), maxlen=0)
        return self._ratio_fingerprint

    def get_gene_indices(self, genes: np.ndarray) -> np.ndarray:
        """Return the index of each column in `genes` among the highly variable genes, or -1."""
        return pd.Index(self.genes).get_indexer(genes)

    def read_log_expression(self, rows: np.ndarray | None = None) -> Tensor:
        """Read the log-normalized variable genes into a dense tensor that the caller may modify."""
        return to_float_tensor(self.expression.read_dense(self.genes, rows), self.device)

    def project_cells(self, loadings: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Project all cells, or the ascending `rows`, onto `loadings`."""
        projection = self.pca_model.build_projection(loadings)
        if self._scaled_expression is None:
            return projection.project_cells(self.expression, self.device, rows)
        scores = projection.project_scaled(self._scaled_expression, self.device)
        return scores if rows is None else scores[rows]

    def _compute_input_digest(self) -> str:
        """Hash all that the model depends on. Return "" if the matrix has no digest."""
        matrix_digest = self.expression.compute_digest()
        if not matrix_digest:
            return ""
        settings = (self.n_genes, self.n_pcs, self.device)
        return compute_digest(matrix_digest, self.batches.codes, settings)

    def _record_fingerprint(self, chunk: sp.csr_array, rows: np.ndarray) -> None:
        assert self._ratio_fingerprint is not None
        self._ratio_fingerprint.record_chunk(self.expression, chunk, rows)

    def _fit_pca_model(self, input_digest: str) -> PcaModel:
        expression = self.expression
        n_cells = len(expression.cells)
        self._ratio_fingerprint = GeneRatioFingerprint.make_empty(n_cells)
        moments = compute_gene_moments(
            expression, self.batches, MAX_RANKING_CELLS, self._record_fingerprint
        )
        is_usable = find_usable_genes(expression, moments)
        genes = select_highly_variable_genes(expression, moments, is_usable, self.n_genes)

        fit_rows = sample_stratified(
            self.batches.codes, MAX_FIT_CELLS, _MIN_FIT_CELLS_PER_BATCH, np.random.default_rng(0)
        )
        log_expression = expression.read_sparse(genes, fit_rows)
        scaling = Scaling.from_sparse(log_expression)
        scaled_expression = scaling.scale_sparse_(log_expression)
        self._scaled_expression = scaled_expression if len(fit_rows) == n_cells else None

        # One call fits two PCAs: of the z-scores, and of the Pareto-scaled values.
        pareto_weights = to_float_tensor(scaling.finite_deviation, self.device).sqrt()
        gene_weights = torch.stack([torch.ones_like(pareto_weights), pareto_weights])
        center, axes = fit_sparse_principal_axes(scaled_expression, gene_weights, self.n_pcs)
        loadings, pareto_loadings = to_numpy(gene_weights[:, :, None] * axes)
        return PcaModel(
            genes=genes,
            mean=scaling.mean,
            deviation=scaling.deviation,
            centre=to_numpy(center) + scaling.scaled_zero,
            loadings=loadings,
            tempered=pareto_loadings,
            n_empty_cells=moments.n_empty_cells,
            inputs=input_digest,
            usable_genes=np.flatnonzero(is_usable).astype(np.int32),
        )

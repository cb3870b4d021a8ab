"""Clusters of unfiltered cells, fitted on a subsample in which QC outliers are enriched."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from mnnlab.core.clusters import cluster_points
from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.groups import average_by_group
from mnnlab.core.kmeans import find_nearest_centroids
from mnnlab.core.sampling import sample_groups
from mnnlab.data.expression import Expression
from mnnlab.data.groups import Groups
from mnnlab.io.cache import CacheDirectory
from mnnlab.preprocess.preprocessor import N_GENES, Preprocessor

_MAX_FIT_CELLS = 4000  # of the outliers, and of the other cells
_MIN_OUTLIER_MADS = 3
_N_COMPONENTS = 30
_N_NEIGHBORS = 10  # few, so that a dozen cells can form a cluster
# The QC metrics are coordinates too, so that damaged cells separate from their intact type.
_MADS_PER_COMPONENT = 4
_MAX_MADS = 12
_N_NAME_GENES = 3


class Clusters(NamedTuple):
    codes: np.ndarray
    names: list[str]
    genes: np.ndarray  # the columns of the highly variable genes


def cluster_cells(
    expression: Expression,
    batches: Groups,
    deviations: np.ndarray,
    device: torch.device,
    cache: CacheDirectory,
) -> Clusters:
    """Cluster all cells. `deviations` holds their QC metrics, in MADs from the sample's median."""
    is_outlier = np.abs(deviations).max(axis=1) > _MIN_OUTLIER_MADS
    quotas = np.full(2, _MAX_FIT_CELLS)
    fit_rows = sample_groups(is_outlier.astype(int), quotas, np.random.default_rng(0))
    chunks = expression.map_chunks(lambda chunk, _: chunk, "Reading", fit_rows)
    subsample = replace(
        expression,
        matrix=sp.vstack(list(chunks), "csr"),
        cells=expression.cells[fit_rows],
        gene_columns=None,
        inverse_log=None,
    )
    preprocessor = Preprocessor(
        subsample, batches.subset_cells(fit_rows), N_GENES, _N_COMPONENTS, device, cache=cache
    )
    pcs = preprocessor.pcs
    metric_weight = np.sqrt(pcs.var(axis=0).mean()) / _MADS_PER_COMPONENT
    if len(fit_rows) < len(deviations):
        model = preprocessor.pca_model
        pcs = model.build_projection(model.loadings).project_cells(expression, device)
    coordinates = [pcs, metric_weight * deviations.clip(-_MAX_MADS, _MAX_MADS)]
    points = to_float_tensor(np.hstack(coordinates, dtype=np.float32), device)

    fit_points = points[to_index_tensor(fit_rows, device)]
    fit_codes = cluster_points(fit_points, resolution=1, seed=0, k=_N_NEIGHBORS)
    centroids = average_by_group(
        fit_points, to_index_tensor(fit_codes, device), fit_codes.max() + 1
    )
    codes = to_numpy(find_nearest_centroids(points, centroids))
    codes[fit_rows] = fit_codes
    return Clusters(codes, _name_clusters(subsample, fit_codes), preprocessor.genes)


def _name_clusters(expression: Expression, codes: np.ndarray) -> list[str]:
    """Name each cluster by its number and its most enriched genes, as in "9 (PPBP, PF4, GNG11)"."""
    weights = (1 / np.bincount(codes)[codes]).astype(np.float32)
    averaging = sp.csr_array((weights, (codes, np.arange(len(codes)))))
    means = (averaging @ expression.read_sparse()).toarray()
    top_genes = np.argsort(np.median(means, axis=0) - means, axis=1)[:, :_N_NAME_GENES]
    symbols = expression.symbols.astype(str)
    return [f"{code + 1} ({', '.join(symbols[genes])})" for code, genes in enumerate(top_genes)]

"""UMAP coordinates for every cell of a run."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
import torch
from anndata import AnnData
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.core.kmeans import find_nearest_centroids, fit_kmeans
from mnnlab.core.parallel import map_parallel
from mnnlab.core.sampling import resolve_seed, sample_stratified
from mnnlab.core.sketch import sample_sketch
from mnnlab.core.umap import embed_points, optimize_layout
from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.history import Step, record_details, record_step, store_step
from mnnlab.data.matrix_lookup import require_writable
from mnnlab.data.runs import load_umap, store_umap
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.io.cache import CacheDirectory, load_or_compute
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import get_run_device, load_source

MAX_EMBEDDED_CELLS = 15_000
_MIN_CELLS_PER_STRATUM = 100
_N_STRATA = 50
_N_SKETCH_CELLS = 6000
_BLOCK_ROWS = 50_000
_JITTER_SD = 0.03  # in UMAP units


@translate_memory_errors
@record_step("input")
def umap(
    adata: AnnData | Result,
    *,
    key: str | Sequence[str] | None = None,
    key_added: str | None = "X_umap",
    cache: CacheDirectory = None,
    rng: int = 0,
) -> None:
    """Compute a two-dimensional UMAP of a run, or of any other `obsm` embedding.

    Above 15,000 cells, a subsample that retains rare populations is embedded, and the remaining
    cells are projected onto it through their nearest neighbors.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`.
    key
        Key of the run or embedding, or several keys, which are computed in parallel. If `None`,
        the latest run is used.
    key_added
        Key of `obsm` for a copy of the coordinates, for scanpy. With several keys, it gets those
        of the last. If `None`, no copy is written.
    cache
        Directory in which coordinates are cached between sessions, as in `score`.
    rng
        Random seed.

    Returns
    -------
    None
        Writes arrays of shape `(n_cells, 2)` to `obsm["X_umap_of_<run>"]`, which `mnnlab.pl`
        draws, and to `obsm[key_added]`.

    Raises
    ------
    InputError
        If `key` does not exist or is an empty list.

    Examples
    --------
    >>> mnnlab.integrate(adata, batch_key="sample")
    >>> mnnlab.umap(adata)
    >>> adata.obsm["X_umap"]
    """
    keys = dict.fromkeys([None] if key is None else to_key_list(key))
    results = [to_result(adata, run_key) for run_key in keys]
    seed = resolve_seed(rng)
    if not results:
        raise InputError("`key` is an empty list. Name a run, or omit `key`.", parameter="key")
    require_writable(results[0].adata)
    layouts = _compute_umaps(results, cache, seed)
    record_details(**_describe_sampling(results[-1]))
    for result, coordinates in zip(results, layouts, strict=True):
        if result.is_current:
            store_umap(result.adata, result.run, coordinates)
    if key_added:
        with suppress_anndata_warnings():
            results[-1].adata.obsm[key_added] = layouts[-1].copy()


def load_or_compute_umaps(results: Sequence[Result], seed: int = 0) -> list[np.ndarray]:
    """Return the stored UMAP of each result, and compute those that are missing or stale.

    A computed UMAP is stored, unless the AnnData is a view or the run has been replaced.
    """
    layouts = [
        load_umap(result.adata, result.run) if result.is_current else None for result in results
    ]
    missing_indices = [index for index, layout in enumerate(layouts) if layout is None]
    computed_layouts = _compute_umaps([results[index] for index in missing_indices], seed=seed)
    for index, coordinates in zip(missing_indices, computed_layouts, strict=True):
        layouts[index] = coordinates
        result = results[index]
        if result.is_current and not result.adata.is_view:
            store_umap(result.adata, result.run, coordinates)
            arguments = {"key": result.key, "key_added": None, "rng": seed}
            step = Step("umap", arguments, _describe_sampling(result))
            step.cells_before = result.adata.n_obs
            store_step(result.adata, step)
    return [np.asarray(layout, np.float32) for layout in layouts]


def project_to_umap(points: Tensor, reference: Tensor, reference_coordinates: Tensor) -> Tensor:
    """Position `points` at the UMAP coordinates of their nearest `reference` points, jittered."""
    # The median of three neighbors stays on an island, where a mean could land between two.
    neighbors = find_coarse_knn_indices(points, reference, 3)
    coordinates = reference_coordinates[neighbors].median(dim=1).values
    jitter = np.random.default_rng(0).normal(0, _JITTER_SD, (len(coordinates), 2))
    return coordinates + to_float_tensor(jitter, coordinates.device)


def _describe_sampling(result: Result) -> dict[str, int]:
    """Return the history's details on the subsample that was embedded, if it was not all cells."""
    is_sampled = not result.is_graph and result.adata.n_obs > MAX_EMBEDDED_CELLS
    return {"embedded_cells": MAX_EMBEDDED_CELLS} if is_sampled else {}


def _compute_umaps(
    results: Sequence[Result], cache: CacheDirectory = None, seed: int = 0
) -> list[np.ndarray]:
    device = get_run_device(results[0]) if results else None
    return list(map_parallel(lambda result: _compute_umap(result, cache, seed), results, device))


def _compute_umap(result: Result, cache: CacheDirectory, seed: int) -> np.ndarray:
    device = get_run_device(result)
    rng = np.random.default_rng(seed)
    embedding = result.embedding
    if embedding is None:
        # Subsampling would disconnect a graph, so all of it is embedded.
        initial_points = to_float_tensor(load_source(result).points, device)
        return to_numpy(optimize_layout(sp.csr_array(result.graph), initial_points, rng))

    def compute_arrays() -> dict[str, np.ndarray]:
        return {"xy": to_numpy(_embed_all_points(to_float_tensor(embedding, device), rng))}

    return load_or_compute(cache, compute_arrays, "umap", embedding, seed)["xy"]


def _embed_all_points(points: Tensor, rng: np.random.Generator) -> Tensor:
    if len(points) <= MAX_EMBEDDED_CELLS:
        return embed_points(points, rng)
    rows = to_index_tensor(_sample_landmarks(points, rng), points.device)
    landmark_coordinates = embed_points(points[rows], rng)
    coordinates = project_to_umap(points, points[rows], landmark_coordinates)
    return coordinates.index_copy_(0, rows, landmark_coordinates)


def _sample_landmarks(points: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Sample the rows to embed, stratified by k-means cluster."""
    # A sketch contains enough of a rare population for k-means to give it a centroid.
    single_group = np.zeros(len(points), int)
    rows = sample_sketch(to_numpy(points), single_group, _N_SKETCH_CELLS, rng, points.device)
    sketch = points[to_index_tensor(rows, points.device)]
    centroids = fit_kmeans(sketch, _N_STRATA, rng, max_iter=10)[0][0]
    strata = [find_nearest_centroids(block, centroids) for block in points.split(_BLOCK_ROWS)]
    return sample_stratified(
        to_numpy(torch.cat(strata)), MAX_EMBEDDED_CELLS, _MIN_CELLS_PER_STRATUM, rng
    )

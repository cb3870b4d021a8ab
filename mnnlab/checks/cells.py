"""Per-cell diagnostics of a run: batch mixing, displacement and pseudo-labels."""

import math

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from mnnlab.checks.neighbors import find_neighbor_indices
from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.ivf_search import find_coarse_knn_indices
from mnnlab.data.groups import Design
from mnnlab.errors import translate_memory_errors
from mnnlab.metrics.entropy import compute_neighbor_proportions, compute_normalized_entropy
from mnnlab.metrics.pseudo_labels import build_labeled_subsample, extend_labels
from mnnlab.metrics.sample_metrics import ENTROPY_NEIGHBORS
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import load_source

_MAX_REFERENCE_CELLS = 15_000


@translate_memory_errors
def measure_cells(adata: AnnData | Result, *, key: str | None = None) -> pd.DataFrame:
    """Measure each cell's batch mixing, and how far correction moved it.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`. It is not modified.
    key
        The run. If `None`, the latest.

    Returns
    -------
    DataFrame indexed by `adata.obs_names`, with two columns. `mixing` is the entropy of batches
    among 20 neighbors (15 in a graph), from 0 for one batch to 1 for all batches equally. `moved`
    is the distance from the cell's uncorrected PCs, after the embedding has been rotated and
    scaled to fit their variation within batches. It is NaN for a graph.

    Raises
    ------
    InputError
        If the run does not exist, or its input can no longer be loaded.

    Examples
    --------
    >>> adata.obs["mixing"] = mnnlab.measure_cells(adata)["mixing"]
    """
    result = to_result(adata, key)
    source = load_source(result)
    batches = source.design.batches
    corrected = result.values
    if result.is_graph:
        neighbors = find_neighbor_indices(corrected, source.device)
        displacements = np.full(len(neighbors), np.nan)
    else:
        step = math.ceil(len(corrected) / _MAX_REFERENCE_CELLS)
        neighbors = _find_strided_neighbors(corrected, step, source.device)
        displacements = _measure_displacements(source.points, corrected, batches.codes, step)
    neighbor_batches = to_index_tensor(batches.codes[neighbors], source.device)
    weights = torch.ones_like(neighbor_batches, dtype=torch.float32)
    proportions = compute_neighbor_proportions(neighbor_batches, weights, len(batches))
    mixing = to_numpy(compute_normalized_entropy(proportions))
    return pd.DataFrame({"mixing": mixing, "moved": displacements}, result.adata.obs_names)


@translate_memory_errors
def find_populations(adata: AnnData | Result, *, key: str | None = None) -> pd.Series:
    """Assign each cell to a population, the pseudo-label that `check` uses without cell types.

    A sample of each batch is clustered before correction, and clusters of different batches are
    matched by their expression profiles. A cell outside the sample takes the population of the
    nearest sampled cell of its batch.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`. It is not modified.
    key
        The run whose batches and uncorrected data are used. If `None`, the latest.

    Returns
    -------
    Categorical Series named `population`, indexed by `adata.obs_names`.

    Raises
    ------
    InputError
        If the run does not exist, or its input can no longer be loaded.

    Examples
    --------
    >>> adata.obs["population"] = mnnlab.find_populations(adata)
    """
    result = to_result(adata, key)
    source = load_source(result)
    batches = source.design.batches
    subsample = build_labeled_subsample(
        source.points, Design(batches), source.optional_preprocessor, source.device
    )
    populations = extend_labels(subsample, source.points, batches, source.device)
    return pd.Series(populations.to_categorical(), result.adata.obs_names, name="population")


def _find_strided_neighbors(embedding: np.ndarray, step: int, device: torch.device) -> np.ndarray:
    """Find each cell's neighbors among every `step`-th cell, as rows of `embedding`."""
    points = to_float_tensor(embedding, device)
    # The nearest reference is dropped, since it may be the cell itself.
    indices = find_coarse_knn_indices(points, points[::step], ENTROPY_NEIGHBORS + 1)[:, 1:]
    return np.arange(len(points))[::step][to_numpy(indices)]


def _measure_displacements(
    uncorrected: np.ndarray, corrected: np.ndarray, batch_codes: np.ndarray, step: int
) -> np.ndarray:
    """Measure distances to `uncorrected` after a Procrustes fit on every `step`-th cell."""
    targets = _center_batches(uncorrected[::step], batch_codes[::step])
    sources = _center_batches(corrected[::step], batch_codes[::step])
    left, singular_values, right = np.linalg.svd(sources.T @ targets, full_matrices=False)
    transform = left @ right * singular_values.sum() / max(np.square(sources).sum(), 1e-30)
    displacements = corrected @ transform - uncorrected
    return np.linalg.norm(displacements - displacements.mean(axis=0), axis=1)


def _center_batches(points: np.ndarray, batch_codes: np.ndarray) -> np.ndarray:
    return points - pd.DataFrame(points).groupby(batch_codes).transform("mean").to_numpy()

"""Cell-type labels from marker genes within each batch, as in SMNN, for unlabelled data."""

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.annotation.assignment import assign_cell_types
from mnnlab.annotation.marker_scoring import MarkerGenes
from mnnlab.annotation.markers import Markers
from mnnlab.core.clusters import cluster_each_batch
from mnnlab.core.device import resolve_device, to_float_tensor
from mnnlab.core.sampling import resolve_seed
from mnnlab.data.cluster_profiles import compute_expression_profiles, compute_group_means
from mnnlab.data.history import (
    record_step,
)
from mnnlab.data.matrix_lookup import find_expression, require_anndata
from mnnlab.data.obs_columns import BatchKey, encode_design, encode_obs_column
from mnnlab.errors import translate_memory_errors
from mnnlab.preprocess.droplets import validate_droplets_filtered
from mnnlab.preprocess.preprocessor import N_GENES, N_PCS, Preprocessor

_LEIDEN_RESOLUTION = 0.9


@translate_memory_errors
@record_step("output")
def harmonise_labels(
    adata: AnnData,
    *,
    batch_key: BatchKey,
    markers: Markers,
    cluster_key: str | None = None,
    min_share: float = 0.3,
    min_mean: float = 0.0,
    layer: str | None = None,
    rng: int = 0,
    device: str = "auto",
) -> pd.Series:
    """Cluster each batch separately, and label its clusters from marker genes.

    Clusters are scored as in `annotate`, relative to the other clusters of their batch. The labels
    need no integration, so they can be passed to a supervised method.

    Parameters
    ----------
    adata
        AnnData with counts or log-normalised values. It is not modified.
    batch_key
        Column of `adata.obs` that identifies batches, or a list of columns to combine.
    markers
        Each type's marker genes, such as `{"B cell": ["MS4A1", "CD79A"]}`, or a table as for
        `annotate`.
    cluster_key
        Column of `adata.obs` with clusters to label. If `None`, each batch is clustered.
    min_share
        Minimum fraction of a cluster's cells that must express a marker for it to be detected.
    min_mean
        Minimum mean log expression of a detected marker among the cells that express it.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.
    rng
        Random seed for clustering.
    device
        Device for the PCA and the neighbor search, as in `integrate`.

    Returns
    -------
    pandas.Series
        The categorical type of each cell, indexed by `obs_names`. It is missing where the cell's
        cluster would stay unnamed in `annotate`.

    Raises
    ------
    InputError
        If a column is missing, the values are scaled, the data has none of the markers, or a batch
        consists mostly of empty droplets.

    Examples
    --------
    >>> markers = {"B cell": ["MS4A1", "CD79A"], "T cell": ["CD3E"]}
    >>> adata.obs["cell_type"] = mnnlab.harmonise_labels(adata, batch_key="batch", markers=markers)
    """
    require_anndata(adata)
    batches = encode_design(adata.obs, batch_key).batches
    expression = find_expression(adata, layer, batches)
    marker_genes = MarkerGenes.from_markers(expression, markers)
    marker_genes.warn_absent_markers()
    validate_droplets_filtered(expression, batches)
    if cluster_key is None:
        torch_device = resolve_device(device)
        pcs = Preprocessor(expression, batches, N_GENES, N_PCS, torch_device).pcs
        cluster_codes = cluster_each_batch(
            to_float_tensor(pcs, torch_device), batches.codes, _LEIDEN_RESOLUTION, resolve_seed(rng)
        )
    else:
        cluster_codes = encode_obs_column(adata.obs, cluster_key, "cluster_key").codes
        shared_profiles = compute_expression_profiles(expression, cluster_codes)

    marker_values = marker_genes.read_values(expression)
    is_clustered = cluster_codes >= 0
    labels = np.full(adata.n_obs, None)
    for batch_code in np.unique(batches.codes[is_clustered]):
        rows = np.flatnonzero((batches.codes == batch_code) & is_clustered)
        distinct_codes, codes, sizes = np.unique(
            cluster_codes[rows], return_inverse=True, return_counts=True
        )
        if cluster_key is None:
            profiles = compute_group_means(pcs[rows], codes)
        else:
            profiles = shared_profiles[distinct_codes]
        levels = marker_genes.compute_levels(marker_values[rows], codes, min_share, min_mean)
        table = assign_cell_types(levels, marker_genes.present_fractions, profiles, sizes)
        labels[rows] = table["name"].to_numpy()[codes]
    cell_types = pd.Categorical(labels, marker_genes.type_names)
    return pd.Series(cell_types, adata.obs_names, name="cell_type")

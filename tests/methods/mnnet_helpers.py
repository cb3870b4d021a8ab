"""Data builders and measures that the mnnet test files share."""

import anndata as ad
import numpy as np
import pandas as pd

from tests.helpers import compute_mixing, compute_neighbor_purity, find_neighbors


def build_obs(batches, types):
    cell_names = np.arange(len(types)).astype(str)
    return pd.DataFrame({"batch": batches, "cell_type": types}, index=cell_names)


def build_adata(points, batches, types):
    """Return an AnnData without genes that has `points` in `obsm["points"]`."""
    return ad.AnnData(obs=build_obs(batches, types), obsm={"points": points})


def compute_type_purity(result, adata):
    return compute_neighbor_purity(result, adata.obs["cell_type"]).mean()


def compute_min_type_mixing(embedding, obs):
    """Return the lowest batch mixing within any cell type."""
    rows_by_type = obs.groupby("cell_type", observed=True).indices.values()
    return min(compute_mixing(embedding[rows], obs["batch"].iloc[rows]) for rows in rows_by_type)


def compute_neighbor_r2(result, values):
    """Return the fraction of the variance of `values` that the neighbors' mean explains."""
    predicted = values[find_neighbors(result)].mean(axis=1)
    return 1 - np.square(predicted - values).mean() / values.var()


def compute_batch_difference(table, batches):
    """Return the mean absolute difference between the gene means of consecutive `batches`."""
    return table.groupby(batches, observed=True).mean().diff().abs().mean(axis=None)

"""Preprocessing for the peer methods, and Harmony, as a scanpy user would run them."""

import harmonypy
import numpy as np
import scanpy as sc
from anndata import AnnData


def log_normalize(adata: AnnData) -> None:
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)


def compute_scanpy_pcs(adata: AnnData) -> np.ndarray:
    """Return 50 PCs by scanpy's recipe, or `obsm["X_pca"]` if there are no genes."""
    processed = adata.copy()
    if processed.n_vars:
        sc.pp.filter_genes(processed, min_cells=3)
        log_normalize(processed)
        sc.pp.highly_variable_genes(processed, n_top_genes=2000, batch_key="batch", subset=True)
        sc.pp.scale(processed, max_value=10)
        sc.pp.pca(processed, n_comps=50, svd_solver="covariance_eigh")
    return processed.obsm["X_pca"]


def run_harmony(pcs: np.ndarray, adata: AnnData) -> np.ndarray:
    return harmonypy.run_harmony(pcs, adata.obs, "batch", verbose=False).Z_corr

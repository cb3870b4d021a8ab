"""Measure the preservation of trajectories and rare populations, and time against batch count.

python benchmarks/structure.py [PBMC3K_ZHENG_SORTED.h5ad]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.neighbors import NearestNeighbors

import mnnlab
from mnnlab.datasets import simulate_counts

METHODS = ("uncorrected", "harmony", "mnnet", "smnnet")
KEYS = {"batch_key": "batch", "label_key": "cell_type"}

type ScoresByMethod = dict[str, float]


def compute_embeddings(adata: AnnData) -> dict[str, np.ndarray]:
    return {method: mnnlab.integrate(adata, method=method, **KEYS).embedding for method in METHODS}


def find_neighbors(points: np.ndarray) -> np.ndarray:
    return NearestNeighbors(n_neighbors=15).fit(points).kneighbors(return_distance=False)


def compute_neighbor_agreement(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute, for each cell, the fraction of its neighbors with the same label."""
    return (labels[find_neighbors(points)] == labels[:, None]).mean(axis=1)


def evaluate_trajectory(batch_sizes: tuple[int, ...], n_genes: int) -> ScoresByMethod:
    """Compute the mean error of pseudotime predicted from neighbors: 0.25 if the order is lost."""
    adata = simulate_counts(batch_sizes, n_genes=n_genes, n_types=3, trajectory=True)
    on_trajectory = np.isfinite(adata.obs["pseudotime"].to_numpy())
    pseudotime = adata.obs["pseudotime"].to_numpy()[on_trajectory]
    errors = {}
    for method, points in compute_embeddings(adata).items():
        predicted = pseudotime[find_neighbors(points[on_trajectory])].mean(axis=1)
        errors[method] = np.abs(predicted - pseudotime).mean()
    return errors


def evaluate_rare_groups() -> dict[str, ScoresByMethod]:
    adata = simulate_counts(
        (25_000, 15_000, 100), n_genes=1000, n_types=4, composition=(500, 300, 199, 1)
    )
    embeddings = compute_embeddings(adata)

    def score_group(column: str, code: int) -> ScoresByMethod:
        codes = adata.obs[column].cat.codes.to_numpy()
        return {
            method: compute_neighbor_agreement(points, codes)[codes == code].mean()
            for method, points in embeddings.items()
        }

    return {
        "0.1% type: own-type neighbours": score_group("cell_type", 3),
        "100-cell batch: own-batch neighbours": score_group("batch", 2),
    }


def evaluate_t_cell_subsets(adata: AnnData) -> dict[str, ScoresByMethod]:
    embeddings = compute_embeddings(adata)
    t_cells = adata.obs[adata.obs["cell_type"] == "T"]
    rows = {}
    for batch, cells in t_cells.groupby("batch", observed=True):
        indices = adata.obs_names.get_indexer(cells.index)
        subsets = cells["cell_type_published"].to_numpy()
        rows[f"T subsets, {batch}"] = {
            method: compute_neighbor_agreement(points[indices], subsets).mean()
            for method, points in embeddings.items()
        }
    return rows


def time_many_batches(n_batches: int) -> str:
    adata = simulate_counts((120,) * n_batches, n_genes=300)
    mnnlab.integrate(adata, batch_key="batch", method="uncorrected")
    result = mnnlab.integrate(adata, batch_key="batch", use_rep="X_uncorrected")
    totals = mnnlab.score(adata, **KEYS)["scib_total"].round(3).tolist()
    return f"{n_batches} batches of 120 cells: {result.seconds:.1f} s, total {totals}"


def main() -> None:
    warnings.simplefilter("ignore", mnnlab.MnnlabWarning)
    rows = {
        "trajectory error, 2 × 500 cells": evaluate_trajectory((500, 500), 1500),
        "trajectory error, 6 × 300 cells": evaluate_trajectory((300,) * 6, 800),
        "trajectory error, faint": evaluate_trajectory((500, 500), 400),
        **evaluate_rare_groups(),
    }
    for path in sys.argv[1:]:
        rows |= evaluate_t_cell_subsets(mnnlab.read(path))
    print(pd.DataFrame(rows).T.round(3).to_string())
    for n_batches in (50, 500):
        print(time_many_batches(n_batches))


if __name__ == "__main__":
    main()

"""Compare the values and speed of the scIB metrics with scib-metrics (pip install scib-metrics).

    python benchmarks/against_scib_metrics.py FILE.h5ad...
    python benchmarks/against_scib_metrics.py --fixture tests/fixtures/scib_metrics.h5ad

scib-metrics takes NMI and ARI from one k-means start and mnnlab from the mean of many, so
agreement is judged against scib-metrics' own k-means averaged over seeds, outside the timing.
Before 0.6.3, scib-metrics computes graph connectivity on the directed graph, so scIB's undirected
definition is computed here with scikit-learn.
"""

import argparse
import logging
import time
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from jax.random import key as random_key
from scib_metrics.benchmark import Benchmarker
from scib_metrics.nearest_neighbors import NeighborsResults
from scib_metrics.utils import KMeans
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

import mnnlab
from mnnlab.metrics.catalog import BATCH_METRICS, BIO_METRICS

# scib-metrics' column names, and mnnlab's.
METRIC_NAMES = {
    "Isolated labels": "isolated_labels",
    "KMeans NMI": "nmi",
    "KMeans ARI": "ari",
    "Silhouette label": "silhouette_label",
    "cLISI": "clisi",
    "BRAS": "bras",
    "iLISI": "ilisi",
    "KBET": "kbet",
    "Graph connectivity": "graph_connectivity",
    "PCR comparison": "pcr_comparison",
    "Batch correction": "scib_batch",
}


def find_exact_neighbors(points: np.ndarray, k: int) -> NeighborsResults:
    distances, indices = NearestNeighbors(n_neighbors=k).fit(points).kneighbors(points)
    return NeighborsResults(indices=indices, distances=distances)


def run_benchmarker(adata: ad.AnnData, key: str) -> pd.Series:
    """Run scib-metrics' default benchmark on `obsm[key]`, unscaled and with exact neighbors."""
    embeddings = {"before": adata.obsm["X_uncorrected"].copy(), "after": adata.obsm[key].copy()}
    benchmarker = Benchmarker(
        ad.AnnData(obs=adata.obs, obsm=embeddings),
        "batch",
        "cell_type",
        ["after"],
        pre_integrated_embedding_obsm_key="before",
        progress_bar=False,
    )
    benchmarker.prepare(neighbor_computer=find_exact_neighbors)
    benchmarker.benchmark()
    scores = benchmarker.get_results(min_max_scale=False).loc["after", list(METRIC_NAMES)]
    return scores.rename(METRIC_NAMES).astype(float)


def compute_graph_connectivity(points: np.ndarray, labels: pd.Series) -> float:
    graph = kneighbors_graph(points, 14)
    fractions = []
    for rows in labels.groupby(labels, observed=True).indices.values():
        component_codes = connected_components(graph[rows][:, rows], directed=False)[1]
        fractions.append(np.bincount(component_codes).max() / len(rows))
    return float(np.mean(fractions))


def compute_expected_scores(adata: ad.AnnData, key: str) -> tuple[pd.Series, float]:
    """Return scib-metrics' scores, adjusted as the module describes, and its time in seconds."""
    points = adata.obsm[key]
    labels = adata.obs["cell_type"]
    start_time = time.perf_counter()
    scores = run_benchmarker(adata, key)
    seconds = time.perf_counter() - start_time

    kmeans = KMeans(labels.nunique())  # one instance, so that JAX compiles once
    clusterings = []
    for seed in range(100 if len(points) < 1000 else 20):
        kmeans.seed = random_key(seed)
        clusterings.append(kmeans.fit(points.copy()).labels_)
    for name, metric in (("nmi", normalized_mutual_info_score), ("ari", adjusted_rand_score)):
        scores[name] = np.mean([metric(labels, clusters) for clusters in clusterings])
    scores["graph_connectivity"] = compute_graph_connectivity(points, labels)
    scores["scib_batch"] = scores[BATCH_METRICS].mean()
    scores["scib_bio"] = scores[BIO_METRICS].mean()
    scores["scib_total"] = 0.6 * scores["scib_bio"] + 0.4 * scores["scib_batch"]
    return scores, seconds


def compare_dataset(path: str | None, fixture_path: str | None) -> dict[str, dict[str, float]]:
    """Return the score differences and times by method. `path=None` uses simulated data."""
    if path:
        adata = mnnlab.read(path)
        methods = ["mnnet"]
        n_pcs = 50
    else:
        adata = mnnlab.datasets.simulate_counts(
            (350, 250, 200), n_genes=200, n_types=4, depth=500, batch_effect=0.25
        )
        methods = ["uncorrected", "harmony", "mnnet"]
        n_pcs = 12

    rows = {}
    expected_by_key = {}
    for method in methods:
        mnnlab.integrate(adata, batch_key="batch", method="uncorrected", n_pcs=n_pcs)
        key = mnnlab.integrate(adata, batch_key="batch", method=method, n_pcs=n_pcs).key
        start_time = time.perf_counter()
        scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type", embeddings=key)
        seconds = time.perf_counter() - start_time
        expected, peer_seconds = compute_expected_scores(adata, key)
        expected_by_key[key] = expected.to_dict()
        differences = scores.iloc[0][expected.index] - expected
        rows[method] = differences.to_dict() | {"seconds": seconds, "their seconds": peer_seconds}
    if fixture_path:
        fixture = ad.AnnData(
            obs=adata.obs, obsm=dict(adata.obsm), uns={"expected": expected_by_key}
        )
        fixture.write_h5ad(fixture_path, compression="gzip")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*")
    parser.add_argument("--fixture")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rows = {}
    for path in args.data or [None]:
        for method, row in compare_dataset(path, args.fixture).items():
            rows[Path(str(path)).name, method] = row
    print("mnnlab less scib-metrics:", pd.DataFrame(rows).round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main()

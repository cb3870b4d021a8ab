"""Time `map_query` and symphonypy, from the query's counts to its predicted labels.

python benchmarks/against_symphonypy.py REFERENCE.h5ad QUERY.h5ad  # needs symphonypy
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import peers
import scanpy as sc
import symphonypy

import mnnlab


def time_mnnlab(reference_path: str, query_path: str) -> tuple[float, float]:
    """Return the seconds and the label accuracy of mapping with mnnlab."""
    reference = mnnlab.read(reference_path)
    query = mnnlab.read(query_path)
    mnnlab.integrate(reference, batch_key="batch")
    start_time = time.perf_counter()
    mnnlab.map_query(query, reference, label_key="cell_type", batch_key="batch")
    return time.perf_counter() - start_time, compute_accuracy(query.obs, "cell_type_predicted")


def time_symphonypy(reference_path: str, query_path: str) -> tuple[float, float]:
    """Return the seconds and the label accuracy of mapping with symphonypy."""
    reference = sc.read_h5ad(reference_path)
    query = sc.read_h5ad(query_path)
    peers.log_normalize(reference)
    sc.pp.highly_variable_genes(reference, n_top_genes=2000, batch_key="batch", subset=True)
    sc.pp.scale(reference, max_value=10)
    sc.pp.pca(reference, n_comps=50)
    symphonypy.pp.harmony_integrate(reference, key="batch")
    start_time = time.perf_counter()
    peers.log_normalize(query)
    symphonypy.tl.map_embedding(query, reference, key="batch")
    symphonypy.tl.transfer_labels_kNN(query, reference, "cell_type", query_labels="predicted")
    return time.perf_counter() - start_time, compute_accuracy(query.obs, "predicted")


def compute_accuracy(obs: pd.DataFrame, prediction_key: str) -> float:
    return float(np.mean(obs[prediction_key].astype(str) == obs["cell_type"].astype(str)))


def main() -> None:
    warnings.simplefilter("ignore")
    reference_path, query_path = sys.argv[1:]
    seconds, accuracy = time_mnnlab(reference_path, query_path)
    peer_seconds, peer_accuracy = time_symphonypy(reference_path, query_path)
    print(
        f"mnnlab {seconds:.2f} s, {accuracy:.1%} right; "
        f"symphonypy {peer_seconds:.2f} s, {peer_accuracy:.1%} right"
    )
    print(f"{peer_seconds / seconds:.1f} times as fast")


if __name__ == "__main__":
    main()

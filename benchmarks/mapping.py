"""Evaluate `map_query`'s confidence, holding out each batch and then each of its cell types.

  python benchmarks/mapping.py data/*.h5ad [--batches 4] [--types 8] [--panel 200]

missing  fraction of a held-out type's cells with a confidence below 0.5, averaged over such cases
close    the same, for types whose mean expression correlates above 0.9 with a remaining type
known    fraction of the other cells with a confidence below 0.5
right    accuracy on the reference's types, with no type held out
auroc    how well low confidence separates a held-out type's cells from the others
found    fraction of a held-out type's cells in clusters that `new_populations` flags as new
alarms   fraction of queries, with no type held out, in which it flags a cluster of known types
sure     accuracy among all cells with a confidence of 0.9 or more
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from sklearn.metrics import roc_auc_score

import mnnlab

MAX_CELLS = 4000
MIN_QUERY_CELLS = 15
MIN_REFERENCE_CELLS = 10
MIN_SIMILAR_CORRELATION = 0.9
COLUMNS = ["missing", "close", "known", "right", "auroc", "found", "alarms", "sure"]


def find_similar_types(adata: AnnData) -> set[str]:
    """Find the types whose mean expression correlates highly with that of another type."""
    if adata.n_vars == 0:
        return set()
    normalized = adata.copy()
    sc.pp.normalize_total(normalized, target_sum=1e4)
    sc.pp.log1p(normalized)
    sc.pp.highly_variable_genes(normalized, n_top_genes=min(1000, adata.n_vars), subset=True)
    means = normalized.to_df().groupby(adata.obs["cell_type"].astype(str)).mean()
    correlations = means.T.corr() - np.eye(len(means))
    return set(means.index[correlations.max() > MIN_SIMILAR_CORRELATION])


def find_shared_types(query_labels: pd.Series, reference_labels: pd.Series) -> pd.Index:
    query_counts = query_labels.value_counts()
    reference_counts = reference_labels.value_counts()
    query_types = query_counts.index[query_counts >= MIN_QUERY_CELLS]
    return query_types.intersection(reference_counts.index[reference_counts >= MIN_REFERENCE_CELLS])


def predict_labels(query: AnnData, reference: AnnData, panel_size: int | None) -> pd.DataFrame:
    """Integrate `reference`, map `query` to it, and return the query's `obs`."""
    use_rep = None if reference.n_vars else "X_pca"
    result = mnnlab.integrate(reference, batch_key="batch", use_rep=use_rep)
    if panel_size:
        genes = np.random.default_rng(0).permutation(result.fit.variable_genes["name"])
        query = query[:, genes[:panel_size]].copy()
    mnnlab.map_query(query, reference, label_key="cell_type")
    mnnlab.cluster(query, key=result.key, resolution=1, key_added="cluster")
    annotations = AnnData(obs=query.obs)  # without a matrix, no markers are searched
    populations = mnnlab.new_populations(annotations, label_key="cell_type", group_key="cluster")
    return query.obs.assign(is_new=query.obs["cluster"].isin(populations.query("new")["group"]))


def evaluate_holdouts(
    adata: AnnData, n_batches: int, n_types: int, panel_size: int | None
) -> Iterator[dict[str, float]]:
    labels = adata.obs["cell_type"].astype(str)
    similar_types = find_similar_types(adata)
    for batch in adata.obs["batch"].value_counts().index[:n_batches]:
        is_query = adata.obs["batch"] == batch
        true_labels = labels[is_query]
        shared_types = find_shared_types(true_labels, labels[~is_query])
        if len(shared_types) < 3:
            continue
        for held_out_type in [None, *shared_types[:n_types]]:
            reference = adata[~is_query & (labels != held_out_type)].copy()
            obs = predict_labels(adata[is_query].copy(), reference, panel_size)
            confidence = obs["cell_type_confidence"]
            is_correct = obs["cell_type_predicted"].astype(str) == true_labels
            is_held_out = true_labels == held_out_type
            in_reference = true_labels.isin(shared_types) & ~is_held_out
            holdout_column = "close" if held_out_type in similar_types else "missing"
            is_scored = in_reference | is_held_out
            if held_out_type:
                auroc = roc_auc_score(is_held_out[is_scored], -confidence[is_scored])
                statistics = {"auroc": auroc, "found": obs["is_new"][is_held_out].mean()}
            else:
                is_known = in_reference.groupby(obs["cluster"]).transform("mean") > 0.5
                statistics = {
                    "right": is_correct[in_reference].mean(),
                    "alarms": float((obs["is_new"] & is_known).any()),
                }
            yield statistics | {
                holdout_column: (confidence[is_held_out] < 0.5).mean(),
                "known": (confidence[in_reference] < 0.5).mean(),
                "sure": is_correct[(confidence >= 0.9) & is_scored].mean(),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--batches", type=int, default=4, help="hold out the largest batches")
    parser.add_argument("--types", type=int, default=8, help="hold out their commonest types")
    parser.add_argument("--panel", type=int, help="map this many random variable genes")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {}
    for path in args.files:
        adata = mnnlab.read(path)
        adata = adata[adata.obs["cell_type"].notna()]
        sample_rows = np.sort(np.random.default_rng(1).permutation(adata.n_obs)[:MAX_CELLS])
        sample = adata[sample_rows].copy()
        holdouts = pd.DataFrame(evaluate_holdouts(sample, args.batches, args.types, args.panel))
        rows[path.stem] = holdouts.mean().reindex(COLUMNS)
    table = pd.DataFrame(rows).T
    print(pd.concat([table, table.mean().to_frame("mean").T]).round(2).to_string())


if __name__ == "__main__":
    main()

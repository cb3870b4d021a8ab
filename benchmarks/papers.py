"""Reproduce the measurements in docs/papers.md.

    python benchmarks/papers.py FILE.h5ad... [--parts methods,ismnn,gaussian,deepmnn]

`methods` runs every method on every file, subsampled to 6,000 cells. `deepmnn` runs that method's
variants and a sweep of α on 500 genes of the last file.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

import mnnlab
from mnnlab.datasets import simulate_gaussian

KEYS = {"batch_key": "batch", "label_key": "cell_type"}
PAPER_METRICS = ["batch_entropy", "type_entropy", "asw_f1", "ari_f1", "manova_f", "scib_total"]
MAX_CELLS = 6000
# The number of seeds, and the type proportions in each batch.
GAUSSIAN_DESIGNS = {
    "as published": (30, [[0.3, 0.5, 0.2], [0.65, 0.3, 0.05]]),
    "one type missing": (10, [[0.3, 0.5, 0.2], [0.6, 0.4, 0]]),
    "very unequal": (10, [[0.1, 0.8, 0.1], [0.7, 0.1, 0.2]]),
}
GAUSSIAN_METHOD_OPTIONS = {
    "uncorrected": {},
    "seurat": {},
    "ismnn": {},
    "mnnet": {},
    "mnncorrect": {"cosine": False, "sigma": 1},  # as in its authors' simulation
}


def evaluate_method(adata: AnnData, method: str, **options: object) -> dict[str, float]:
    result = mnnlab.integrate(adata, method=method, **KEYS | options)
    scores = mnnlab.score(adata, embeddings=result.key, **KEYS).iloc[0][PAPER_METRICS]
    return {
        **scores,
        "mismatched": mnnlab.mismatched_share(mnnlab.count_pairs(result, group_key="cell_type")),
        "steps": len(result.history),
        "seconds": result.seconds,
    }


def compare_all_methods(datasets: dict[str, AnnData]) -> pd.DataFrame:
    """Evaluate each method. A dataset without genes runs only those that accept an embedding."""
    rows = {}
    for name, dataset in datasets.items():
        sample_rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:MAX_CELLS])
        adata = dataset[sample_rows].copy()
        input_options = {} if adata.n_vars else {"use_rep": "X_pca"}
        for method, spec in mnnlab.METHODS.items():
            if method != "bbknn" and (spec.takes_embedding or adata.n_vars):
                options = {"epochs": 25} if method == "scgen" else input_options
                rows[name, method] = evaluate_method(adata, method, **options)
    return pd.DataFrame(rows).T


def evaluate_ismnn_claims(datasets: dict[str, AnnData]) -> pd.DataFrame:
    rows = {}
    for name, adata in datasets.items():
        history = mnnlab.integrate(adata, method="ismnn", stopping="fixed", **KEYS).history
        pair_gains = history["pairs"].pct_change()
        f_values = history["F"].to_numpy()
        first_minimum_round = 1 + np.argmax(np.append(np.diff(f_values) >= 0, True))

        labels = adata.obs["cell_type"]
        adata.obs["major_type"] = labels.where(labels.isin(labels.value_counts().index[:3]))
        results = {
            method: mnnlab.integrate(adata, method=method, **KEYS) for method in ("ismnn", "seurat")
        }
        deg_tables = {
            method: mnnlab.compare_degs(result, group_key="cell_type")
            for method, result in results.items()
        }
        confirmed_fractions = mnnlab.count_fates(deg_tables)["own_holding"]
        partly_labeled_scores = evaluate_method(adata, "ismnn", label_key="major_type")
        rows[name] = {
            "more pairs in round 2": pair_gains[1],
            "in round 3": pair_gains[2],
            "first low of F": first_minimum_round,
            "lowest F": 1 + f_values.argmin(),
            "F, three types labelled": partly_labeled_scores["manova_f"],
        }
        for method, fraction in confirmed_fractions.items():
            rows[name][f"{method}'s own DEGs hold"] = fraction
    return pd.DataFrame(rows).T


def compare_on_gaussian_mixtures(_: dict[str, AnnData]) -> pd.DataFrame:
    rows = {}
    for name, (n_seeds, proportions) in GAUSSIAN_DESIGNS.items():
        replicates = []
        for seed in range(n_seeds):
            adata = simulate_gaussian((500, 550), n_genes=500, composition=proportions, rng=seed)
            replicate = {
                method: evaluate_method(adata, method, **options)["manova_f"]
                for method, options in GAUSSIAN_METHOD_OPTIONS.items()
            }
            replicates.append(replicate)
        f_values = pd.DataFrame(replicates)
        win_rate = (f_values["ismnn"] < f_values[["seurat", "mnncorrect"]].min(axis=1)).mean()
        rows[name] = {**f_values.median(), "ismnn beats both": win_rate}
    return pd.DataFrame(rows).T


def compare_deepmnn_variants(datasets: dict[str, AnnData]) -> pd.DataFrame:
    adata = list(datasets.values())[-1]
    variants = [{"alpha": alpha} for alpha in (1e-5, 1e-3, 0.1, 10)]
    variants += [{"loss": "paper"}, {"search": "pooled"}, {"network": "paper"}]
    rows = {
        str(options): evaluate_method(adata, "deepmnn", n_genes=500, **options)
        for options in variants
    }
    return pd.DataFrame(rows).T


EXPERIMENTS = {
    "methods": compare_all_methods,
    "ismnn": evaluate_ismnn_claims,
    "gaussian": compare_on_gaussian_mixtures,
    "deepmnn": compare_deepmnn_variants,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--parts", default=",".join(EXPERIMENTS))
    args = parser.parse_args()
    warnings.simplefilter("ignore", mnnlab.MnnlabWarning)
    datasets = {path.stem: mnnlab.read(path) for path in args.files}
    for name in args.parts.split(","):
        print(name, EXPERIMENTS[name](datasets).round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()

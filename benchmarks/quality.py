"""Measure the integration quality and overcorrection of methods on real data, over several seeds.

    python benchmarks/quality.py FILE.h5ad... --methods mnnet,smnnet [--seeds 3] [--wrong 0.2]

A method may include options or constants, as variants.py describes. Supervised methods receive
half of the labels, of which the fraction --wrong is replaced by another type. The files need
`batch` and `cell_type`, and counts or `X_pca`.

  total, bio, batch   the scIB scores
  transfer            accuracy of a 15-NN classifier trained on other batches, averaged over types
  purity, mixing      with the most frequent shared type removed from the largest batch, and the
                      second from all others: those types' same-type neighbors relative to no
                      correction, and the other cells' other-batch neighbors relative to perfect
                      mixing
  kept                fraction of neighbors unchanged by splitting the largest batch at random
"""

import argparse
import warnings
from pathlib import Path
from typing import NamedTuple

import measures
import numpy as np
import pandas as pd
import variants
from anndata import AnnData

import mnnlab


class RunConfig(NamedTuple):
    variant: str
    seed: int
    label_error_rate: float = 0


def run_integration(adata: AnnData, config: RunConfig) -> mnnlab.Result:
    """Integrate `adata`, with half of the labels hidden and errors added to the rest."""
    rng = np.random.default_rng(config.seed)
    labels = adata.obs["cell_type"].cat.remove_unused_categories()
    n_types = len(labels.cat.categories)
    is_mislabeled = rng.random(adata.n_obs) < config.label_error_rate
    offsets = is_mislabeled * rng.integers(1, n_types, adata.n_obs)
    codes = (labels.cat.codes.to_numpy(int) + offsets) % n_types
    adata.obs["training_label"] = np.where(rng.random(adata.n_obs) < 0.5, codes, np.nan)
    return variants.integrate_variant(
        adata, config.variant, label_key="training_label", rng=config.seed
    )


def evaluate_scib_scores(adata: AnnData, config: RunConfig) -> dict[str, float]:
    result = run_integration(adata, config)
    scores = mnnlab.score(
        adata,
        batch_key="batch",
        label_key="cell_type",
        embeddings=result.key,
        before=None if adata.n_vars else "X_pca",
    ).iloc[0]
    row = {name: scores[f"scib_{name}"] for name in ("total", "bio", "batch")}
    return row | {"transfer": measures.compute_transfer_accuracy(result.embedding, adata.obs)}


def evaluate_unshared_types(adata: AnnData, config: RunConfig) -> dict[str, float]:
    counts = pd.crosstab(adata.obs["cell_type"], adata.obs["batch"])
    unshared_types = counts[counts.all(axis=1)].sum(axis=1).nlargest(2).index
    if len(unshared_types) < 2:
        return {"purity": np.nan, "mixing": np.nan}
    in_largest_batch = adata.obs["batch"] == counts.sum().idxmax()
    removed_types = np.where(in_largest_batch, *unshared_types)
    adata = adata[adata.obs["cell_type"].to_numpy() != removed_types].copy()
    labels = adata.obs["cell_type"]
    is_unshared = labels.isin(unshared_types).to_numpy()

    def compute_unshared_purity(neighbors: np.ndarray) -> float:
        return measures.compute_neighbor_agreement(neighbors, labels)[is_unshared].mean()

    baseline = measures.find_neighbors(
        run_integration(adata, RunConfig("uncorrected", 0)).embedding
    )
    corrected = measures.find_neighbors(run_integration(adata, config).embedding)
    return {
        "purity": compute_unshared_purity(corrected) / compute_unshared_purity(baseline),
        "mixing": measures.compute_mixing(corrected, adata.obs, ~is_unshared),
    }


def evaluate_random_split(adata: AnnData, config: RunConfig) -> dict[str, float]:
    batches = adata.obs["batch"].astype(str)
    adata = adata.copy()
    rows = np.flatnonzero(batches == batches.mode()[0])
    before = measures.find_neighbors(run_integration(adata, config).embedding[rows])
    batches.iloc[np.random.default_rng(1).permutation(rows)[::2]] = "half"
    adata.obs["batch"] = batches
    after = measures.find_neighbors(run_integration(adata, config).embedding[rows])
    return {"kept": (before[:, :, None] == after[:, None, :]).any(axis=2).mean()}


TESTS = {
    "scib": evaluate_scib_scores,
    "unshared": evaluate_unshared_types,
    "split": evaluate_random_split,
}


def print_summary(table: pd.DataFrame) -> None:
    """Summarize `table`, which is indexed by variant, dataset and seed."""
    means = pd.concat({"mean": table.groupby(level=[0, 2], sort=False).mean()}).swaplevel(0, 1)
    groups = pd.concat([table, means]).groupby(level=[0, 1])
    half_ranges = (groups.max() - groups.min()) / 2
    print("Mean ± half the range over seeds")
    print((groups.mean().map("{:.3f}".format) + half_ranges.map(" ±{:.3f}".format)).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--methods", default="mnnet")
    parser.add_argument("--tests", default=",".join(TESTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--wrong", type=float, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore", mnnlab.MnnlabWarning)
    rows = {}
    for path in args.files:
        adata = mnnlab.read(path)
        for variant in args.methods.split(","):
            for seed in range(args.seeds):
                row = {}
                for name in args.tests.split(","):
                    row |= TESTS[name](adata, RunConfig(variant, seed, args.wrong))
                rows[variant, path.stem, seed] = row
    print_summary(pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()

"""Measure mnnet's lead over the best peer method, on random subsamples of real studies.

    python benchmarks/draws.py FILE.h5ad... [--methods mnnet,mnnet:rounds=1] [--first 100]
    python benchmarks/draws.py FILE.h5ad... --constants   # halves and doubles each in turn

A subsample drops 15% of the combinations of batch and type, and keeps 30% to 100% of the cells of
each other one, up to about 2,500 cells. Its score is the mean of label transfer, purity and mixing
(see measures.py), with mixing capped at 1. The peers are Harmony, fastMNN (which needs scranpy)
and no correction, each on scanpy's PCs. The best of them on each subsample is the baseline.
"""

import argparse
import warnings
from importlib import import_module
from pathlib import Path

import measures
import numpy as np
import pandas as pd
import peers
import scranpy
import variants
from anndata import AnnData

import mnnlab

OPTIONS = ("k", "rounds", "n_units", "denoise")
MNNET_MODULES = (
    "grouping",
    "batch_clusters",
    "matching",
    "match_weights",
    "pairing",
    "network",
    "denoising",
    "basis",
    "alignment",
    "stages",
    "output",
)
# These constants bound the cost on large data, apply only with labels, or stand for infinity.
EXCLUDED_PREFIXES = (
    "_COVARIANCE_CELL_COUNT",
    "_PAIR_LIMIT",
    "_MOMENT_PAIR_COUNT",
    "_LABEL",
    "_REFERENCE_RIDGE_FACTOR",
    "_LLOYD_STEPS",
    "_EPSILON",
)


def subsample_study(adata: AnnData, seed: int) -> AnnData:
    rng = np.random.default_rng(seed)
    obs = adata.obs
    group_codes = (obs["batch"].astype(str) + obs["cell_type"].astype(str)).factorize()[0]
    n_groups = group_codes.max() + 1
    is_dropped = rng.random(n_groups) < 0.15
    probabilities = np.where(is_dropped, 0, 0.3 ** rng.random(n_groups))[group_codes]
    is_sampled = rng.random(len(obs)) < probabilities / max(1, probabilities.sum() / 2500)
    batch_sizes = obs["batch"][is_sampled].value_counts()
    return adata[is_sampled & obs["batch"].isin(batch_sizes.index[batch_sizes >= 20])].copy()


def score_embedding(points: np.ndarray, obs: pd.DataFrame) -> float:
    neighbors = measures.find_neighbors(points)
    transfer_accuracy = measures.compute_transfer_accuracy(points, obs)
    purity = measures.compute_purity(neighbors, obs)
    mixing = np.minimum(measures.compute_mixing(neighbors, obs), 1)
    return np.nanmean([transfer_accuracy, purity, mixing])


def score_best_peer(adata: AnnData) -> float:
    pcs = peers.compute_scanpy_pcs(adata)
    batches = adata.obs["batch"].astype(str).tolist()
    harmony = peers.run_harmony(pcs, adata)
    fast_mnn = scranpy.correct_mnn(pcs.T.astype(float), batches)["corrected"].T
    return max(score_embedding(points, adata.obs) for points in (pcs, harmony, fast_mnn))


def list_sensitivity_variants() -> list[str]:
    """List the variants that halve or double one option or constant of mnnet."""
    default_options = mnnlab.METHODS["mnnet"].options()
    defaults = {name: getattr(default_options, name) for name in OPTIONS}
    for module in MNNET_MODULES:
        for name, value in vars(import_module(f"mnnlab.methods.mnnet.{module}")).items():
            if name.startswith("_") and name.isupper() and not name.startswith(EXCLUDED_PREFIXES):
                defaults[f"{module}.{name}"] = value
    variant_names = []
    for name, value in defaults.items():
        halved = -(-value // 2) if isinstance(value, int) else value / 2
        variant_names += [f"mnnet:{name}={halved}", f"mnnet:{name}={2 * value}"]
    return variant_names


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--methods", default="mnnet")
    parser.add_argument("--constants", action="store_true")
    parser.add_argument("--draws", type=int, default=4)
    parser.add_argument("--first", type=int, default=0, help="The first seed.")
    args = parser.parse_args()
    methods = args.methods.split(",")
    if args.constants:
        methods += list_sensitivity_variants()
    warnings.simplefilter("ignore")
    rows = []
    for path in args.files:
        adata = mnnlab.read(path)
        for seed in range(args.first, args.first + args.draws):
            subsample = subsample_study(adata, seed)
            if subsample.obs["batch"].nunique() < 2:
                continue
            baseline = score_best_peer(subsample)
            for method in methods:
                embedding = variants.integrate_variant(subsample, method).embedding
                lead = score_embedding(embedding, subsample.obs) - baseline
                rows.append({"method": method, "set": path.stem, "lead": lead})
    leads = pd.DataFrame(rows).groupby(["method", "set"], sort=False)["lead"]
    print(leads.agg(lead="mean", worst="min").round(4).to_csv())


if __name__ == "__main__":
    main()

"""Measure how far `recommend`'s label-free choice scores below the best method by true labels.

python benchmarks/advice.py FILE.h5ad...  # with `batch` and `cell_type`, and counts or `X_pca`
"""

import sys
import warnings
from pathlib import Path

import mnnlab

METHODS = ("uncorrected", "mnnet", "harmony", "seurat", "scanorama")


def evaluate_recommendation(path: Path) -> str:
    adata = mnnlab.read(path)
    use_rep = None if adata.n_vars else "X_pca"
    keys = [
        mnnlab.integrate(adata, batch_key="batch", method=method, use_rep=use_rep).key
        for method in METHODS
        if use_rep is None or mnnlab.METHODS[method].takes_embedding
    ]
    scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type", embeddings=keys)
    totals = scores["scib_total"]
    recommended = mnnlab.recommend(adata, batch_key="batch", embeddings=keys).index[0]
    regret = totals.max() - totals[recommended]
    gain = totals[recommended] - totals[keys[0]]
    method = recommended.removeprefix("X_")
    return f"{path.stem}: {method}, {regret:.3f} below the best and {gain:+.3f} on uncorrected"


def main() -> None:
    warnings.simplefilter("ignore")
    for path in map(Path, sys.argv[1:]):
        print(evaluate_recommendation(path), flush=True)


if __name__ == "__main__":
    main()

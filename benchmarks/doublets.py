"""Compare doublet detection with scanpy's scrublet and with brisc.

    python benchmarks/doublets.py FILE... [--cells N]   # needs scikit-image and brisc

A FILE is an `.h5ad`, or a CellBench `*.count.csv.gz` beside its metadata with demuxlet's calls.
`--cells` averages over random draws of N cells, each treated as one sample.
`obs["doublet"]` is the ground truth if it exists. Otherwise a tenth of each batch's cells are
summed in pairs, and the sums are downsampled to between 50% and 100% of their counts.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import scanpy as sc
import scipy.sparse as sp
from anndata import AnnData
from brisc import SingleCell
from sklearn.metrics import roc_auc_score

import mnnlab

N_DRAWS = 5


def simulate_doublets(adata: AnnData) -> AnnData:
    rng = np.random.default_rng(0)
    rows_by_batch = adata.obs.groupby("batch", observed=True).indices.values()
    pairs = np.hstack(
        [rng.choice(rows, (2, len(rows) // 20), replace=False) for rows in rows_by_batch]
    )
    doublets = sp.coo_array(adata.X[pairs[0]] + adata.X[pairs[1]])
    sampling_rates = rng.uniform(0.5, 1, doublets.shape[0])
    doublets.data = rng.binomial(doublets.data.astype(int), sampling_rates[doublets.row])
    singlet_rows = np.setdiff1d(np.arange(adata.n_obs), pairs)
    obs = adata.obs.iloc[[*singlet_rows, *pairs[0]]][["batch"]]
    obs["doublet"] = np.arange(len(obs)) >= len(singlet_rows)
    counts = sp.csr_matrix(sp.vstack([adata.X[singlet_rows], doublets]), dtype=np.float32)
    counts.eliminate_zeros()  # brisc would count them as detected genes
    return AnnData(counts, obs, adata.var[[]])


def load_dataset(path: Path) -> AnnData:
    if path.suffix == ".h5ad":
        adata = mnnlab.read(path)
        return adata if "doublet" in adata.obs else simulate_doublets(adata)
    counts = pd.read_csv(path).T
    metadata = pd.read_csv(path.with_name(path.name.replace("count", "metadata")))
    obs = pd.DataFrame({"doublet": metadata["demuxlet_cls"] == "DBL", "batch": "run"})
    return AnnData(sp.csr_matrix(counts.to_numpy(np.float32)), obs.loc[counts.index])


def score_with_brisc(adata: AnnData) -> np.ndarray:
    batch = pl.Series(adata.obs["batch"].astype(str).tolist()).cast(pl.Categorical)
    obs = pl.DataFrame({"cell": list(adata.obs_names), "batch": batch})
    var = pl.DataFrame({"gene": list(adata.var_names)})
    cells = SingleCell(X=sp.csr_array(adata.X), obs=obs, var=var).skip_qc()
    return cells.find_doublets(batch_column="batch").obs["doublet_score"].to_numpy()


def compare_tools(adata: AnnData) -> dict[str, float]:
    is_doublet = adata.obs["doublet"].to_numpy(bool)
    cells, reseeded = (
        mnnlab.quality(adata, batch_key="batch", doublets=True, rng=seed) for seed in (0, 1)
    )
    is_called = cells["doublet"]
    n_called_by_either = (is_called | reseeded["doublet"]).sum()
    scrublet = sc.pp.scrublet(adata, batch_key="batch", use_approx_neighbors=False, copy=True)
    return {
        "mnnlab": roc_auc_score(is_doublet, cells["doublet_score"]),
        "scrublet": roc_auc_score(is_doublet, scrublet.obs["doublet_score"]),
        "brisc": roc_auc_score(is_doublet, score_with_brisc(adata)),
        "recall": is_called[is_doublet].mean(),
        "singlets called": is_called[~is_doublet].mean(),
        "Jaccard of seeds": (is_called & reseeded["doublet"]).sum() / n_called_by_either,
    }


def draw_cells(adata: AnnData, n_cells: int, seed: int) -> AnnData:
    sample = sc.pp.sample(adata, n=n_cells, rng=seed, copy=True)
    sample.obs["batch"] = "draw"
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cells", type=int)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    for path in arguments.files:
        adata = load_dataset(path)
        datasets = [adata]
        if arguments.cells:
            datasets = [draw_cells(adata, arguments.cells, seed) for seed in range(N_DRAWS)]
        results[path.name] = pd.DataFrame(map(compare_tools, datasets)).mean()
    print(pd.DataFrame(results).T.round(3).to_string())


if __name__ == "__main__":
    main()

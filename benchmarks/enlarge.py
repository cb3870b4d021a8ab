"""Generate a count matrix of any size from a real one, for timing.

    python benchmarks/enlarge.py SOURCE.h5ad N_CELLS OUT.h5ad [--batches N] [--genes N]

A new cell samples half the molecules of a real cell and of one of its neighbors in the same batch.
`--batches` splits each batch at random, and gives each new batch small per-gene scale factors.
`--genes` repeats genes. The file is written in chunks, so it may exceed memory.
"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.neighbors import NearestNeighbors

import mnnlab

CHUNK_SIZE = 10_000
N_NEIGHBORS = 40
# Sampling is the slow step, so further chunks repeat these cells.
MAX_DISTINCT_CELLS = 530_000


def find_within_batch_neighbors(adata: ad.AnnData, batch_codes: np.ndarray) -> np.ndarray:
    points = mnnlab.integrate(adata, batch_key="batch", method="uncorrected").embedding
    separated_points = np.column_stack([points, 1e3 * batch_codes])
    model = NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(separated_points)
    return model.kneighbors(return_distance=False)


def repeat_gene_names(names: pd.Index, n_genes: int) -> list[str]:
    """Cycle through `names`, with the suffixes ".1", ".2" and so on for repeats."""
    return [
        f"{names[index % len(names)]}.{index // len(names)}".removesuffix(".0")
        for index in range(n_genes)
    ]


def write_counts(
    path: str,
    sample_chunk: Callable[[int], sp.csr_matrix],
    shape: tuple[int, int],
    indptr_dtype: type,
) -> None:
    """Write `X` from `sample_chunk(start_row)`, repeating rows beyond `MAX_DISTINCT_CELLS`."""
    n_cells, n_genes = shape
    n_distinct = min(n_cells, MAX_DISTINCT_CELLS)
    n_repeated = n_cells - n_distinct
    with h5py.File(path, "a") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        file.pop("X", None)
        ad.io.write_elem(
            file,
            "X",
            sp.csr_matrix((0, n_genes), dtype=np.float32),
            dataset_kwargs={"indptr_dtype": indptr_dtype, "chunks": (2**18,)},
        )
        for chunk in pool.map(sample_chunk, range(0, n_distinct, CHUNK_SIZE)):
            ad.io.sparse_dataset(file["X"]).append(chunk)
        for start in range(0, n_repeated, CHUNK_SIZE):
            dataset = ad.io.sparse_dataset(file["X"])
            dataset.append(dataset[start : min(start + CHUNK_SIZE, n_repeated)])


def enlarge_dataset(
    source: ad.AnnData, output_path: str, n_cells: int, n_batches: int, n_genes: int
) -> None:
    rng = np.random.default_rng(0)
    source_batches = pd.factorize(source.obs["batch"])[0]
    neighbors = find_within_batch_neighbors(source, source_batches)
    counts = sp.csr_matrix(source.X)[:, np.arange(n_genes) % source.n_vars]

    n_distinct = min(n_cells, MAX_DISTINCT_CELLS)
    parent_rows = rng.integers(source.n_obs, size=n_distinct)
    # New batch `index` is drawn from source batch `index % n_source_batches`.
    n_source_batches = source_batches.max() + 1
    n_batches = max(n_batches, n_source_batches)
    n_splits = np.bincount(np.arange(n_batches) % n_source_batches)
    parent_batches = source_batches[parent_rows]
    batches = parent_batches + n_source_batches * rng.integers(n_splits[parent_batches])
    scale_deviation = 0.2 if n_batches > n_source_batches else 0
    sampling_rates = 0.5 * rng.lognormal(0, scale_deviation, (n_batches, n_genes))

    cell_types = source.obs["cell_type"].array[parent_rows]
    obs = pd.DataFrame({"batch": pd.Categorical(batches), "cell_type": cell_types})
    obs = obs.iloc[np.arange(n_cells) % n_distinct]
    obs.index = [f"cell{index}" for index in range(n_cells)]
    var = pd.DataFrame(index=repeat_gene_names(source.var_names, n_genes))
    ad.AnnData(obs=obs, var=var).write_h5ad(output_path)

    def sample_chunk(start: int) -> sp.csr_matrix:
        chunk_rng = np.random.default_rng(start)
        rows = slice(start, start + CHUNK_SIZE)
        parents = parent_rows[rows]
        partners = neighbors[parents, chunk_rng.integers(N_NEIGHBORS, size=len(parents))]
        chunk = counts[parents] + counts[partners]
        entry_batches = np.repeat(batches[rows], np.diff(chunk.indptr))
        probabilities = sampling_rates[entry_batches, chunk.indices].clip(max=1)
        chunk.data = chunk_rng.binomial(chunk.data.astype(int), probabilities).astype(np.float32)
        chunk.eliminate_zeros()
        return chunk.sorted_indices()

    # Some peers cannot read an indptr whose dtype is wider than that of the indices.
    max_nonzeros = 2 * counts.nnz / source.n_obs * n_cells
    indptr_dtype = np.int32 if max_nonzeros < 2**31 else np.int64
    write_counts(output_path, sample_chunk, (n_cells, n_genes), indptr_dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("n_cells", type=int)
    parser.add_argument("out")
    parser.add_argument("--batches", type=int, default=1)
    parser.add_argument("--genes", type=int)
    args = parser.parse_args()
    source = mnnlab.read(args.source)
    enlarge_dataset(source, args.out, args.n_cells, args.batches, args.genes or source.n_vars)


if __name__ == "__main__":
    main()

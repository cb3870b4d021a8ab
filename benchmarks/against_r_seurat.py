"""Compare the results and speed of `seurat` and `ismnn` with R Seurat, on the same genes.

    python benchmarks/against_r_seurat.py TWO_BATCHES.h5ad [--rscript PATH]
    python benchmarks/against_r_seurat.py --fixture tests/fixtures/r_seurat.npz

Both are timed from log-normalized variable genes to corrected expression, excluding imports.
mnnlab's time also includes two PCAs that R does not compute.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
from anndata import AnnData

import mnnlab
from mnnlab.data.obs_columns import encode_batches


class Integration(NamedTuple):
    anchors: np.ndarray  # (n_anchors, 2) row indices
    corrections: np.ndarray  # (n_cells in the second batch, n_genes)
    seconds: float


def run_r_seurat(expression: sp.csr_matrix, in_first: np.ndarray, rscript: str) -> Integration:
    first_rows = np.flatnonzero(in_first)
    second_rows = np.flatnonzero(~in_first)
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        scipy.io.mmwrite(directory / "first.mtx", expression[first_rows].T)
        scipy.io.mmwrite(directory / "second.mtx", expression[second_rows].T)
        subprocess.run([rscript, Path(__file__).with_name("seurat.R"), directory], check=True)
        anchors = pd.read_csv(directory / "anchors.csv").to_numpy() - 1  # R counts from 1
        corrected = np.fromfile(directory / "second.bin").reshape(len(second_rows), -1)
        seconds = float((directory / "seconds.txt").read_text())
    return Integration(
        anchors=np.stack([first_rows[anchors[:, 0]], second_rows[anchors[:, 1]]], axis=1),
        corrections=corrected - expression[second_rows].toarray(),
        seconds=seconds,
    )


def run_mnnlab(adata: AnnData, in_first: np.ndarray, **options: object) -> Integration:
    adata.uns.pop("mnnlab", None)  # prevents reuse of an earlier run's preprocessing
    start_time = time.perf_counter()
    result = mnnlab.integrate(adata, batch_key="batch", label_key="cell_type", **options)
    corrected = result.expression().X
    seconds = time.perf_counter() - start_time
    return Integration(result.pairs, (corrected - adata.X)[~in_first], seconds)


def print_comparison(actual: Integration, expected: Integration) -> None:
    actual_anchors = set(map(tuple, actual.anchors))
    expected_anchors = set(map(tuple, expected.anchors))
    n_actual = len(actual_anchors)
    n_expected = len(expected_anchors)
    shared_fraction = len(actual_anchors & expected_anchors) / max(n_actual, n_expected)
    correlation = np.corrcoef(actual.corrections.ravel(), expected.corrections.ravel())[0, 1]
    speedup = expected.seconds / actual.seconds
    print(f"anchors: {n_actual} here, {n_expected} in R, {shared_fraction:.1%} shared")
    print(f"correlation of correction vectors: {correlation:.4f}")
    print(f"seurat: {actual.seconds:.1f} s; R: {expected.seconds:.1f} s; {speedup:.1f}× faster")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--fixture", type=Path)
    args = parser.parse_args()
    if args.data:
        adata = mnnlab.read(args.data)
    else:
        adata = mnnlab.datasets.simulate_counts((300, 260), n_genes=250)
    log_normalized = mnnlab.integrate(adata, batch_key="batch", method="uncorrected").expression()
    in_first = encode_batches(adata.obs, "batch").codes == 0
    expected = run_r_seurat(sp.csr_matrix(log_normalized.X), in_first, args.rscript)
    if args.fixture:
        np.savez_compressed(
            args.fixture,
            counts=adata.X.toarray().astype(np.int16),
            in_first=in_first,
            anchors=expected.anchors,
            vectors=expected.corrections.astype(np.float16),
        )
    print_comparison(run_mnnlab(log_normalized, in_first, method="seurat"), expected)
    ismnn = run_mnnlab(log_normalized, in_first, method="ismnn", stopping="fixed")
    print(f"ismnn, ten rounds: {ismnn.seconds:.1f} s")


if __name__ == "__main__":
    main()

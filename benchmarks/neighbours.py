"""Measure the time and recall of each kNN search, in both directions between two sets of cells.

python benchmarks/neighbours.py FILE.h5ad N_CELLS_PER_SET...
"""

import sys
import time

import torch
from torch import Tensor

import mnnlab
from mnnlab.core.annoy_search import find_knn_annoy
from mnnlab.core.bidirectional_knn import find_bidirectional_knn
from mnnlab.core.ivf_search import find_approximate_knn
from mnnlab.core.knn import compute_recall, find_knn

N_NEIGHBORS = 30
N_RECALL_QUERIES = 2000
MAX_BIDIRECTIONAL_CELLS = 10_000


def compare_searches(points: Tensor, n_cells: int) -> None:
    first, second = points[torch.randperm(len(points))[: 2 * n_cells]].chunk(2)
    exact_indices = find_knn(first[:N_RECALL_QUERIES], second, N_NEIGHBORS).indices
    searches = [find_knn, find_approximate_knn, find_knn_annoy]
    if n_cells <= MAX_BIDIRECTIONAL_CELLS:
        searches.append(find_bidirectional_knn)
    for search in searches:
        start_time = time.perf_counter()
        if search is find_bidirectional_knn:
            forward, _ = search(first, second, N_NEIGHBORS)
        else:
            forward = search(first, second, N_NEIGHBORS)
            search(second, first, N_NEIGHBORS)
        seconds = time.perf_counter() - start_time
        recall = compute_recall(forward.indices[:N_RECALL_QUERIES], exact_indices)
        print(f"{n_cells:,} a side, {search.__name__}: {seconds:.3f} s, recall {recall:.2f}")


def main() -> None:
    path, *sizes = sys.argv[1:]
    pcs = mnnlab.integrate(mnnlab.read(path), batch_key="batch", method="uncorrected").embedding
    for n_cells in map(int, sizes):
        compare_searches(torch.from_numpy(pcs), n_cells)


if __name__ == "__main__":
    main()

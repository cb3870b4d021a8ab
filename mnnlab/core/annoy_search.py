"""Approximate nearest neighbors from an Annoy index, as used by deepMNN."""

import numpy as np
from annoy import AnnoyIndex
from torch import Tensor

from mnnlab.core.device import to_index_tensor, to_numpy
from mnnlab.core.knn import Neighbors, compute_recall, find_knn, select_nearest_candidates
from mnnlab.core.parallel import map_parallel

_N_TREES = 32
_TARGET_RECALL = 0.95
_N_CALIBRATION_QUERIES = 200
_QUERIES_PER_CHUNK = 100


def find_knn_annoy(query: Tensor, reference: Tensor, k: int) -> Neighbors:
    """Find the approximate `k` nearest rows of `reference` for each row of `query`.

    Annoy's `search_k` is increased until recall on a sample of the queries reaches 95%. No fixed
    value suffices, because recall depends on the size and intrinsic dimension of the data.
    """
    k = min(k, len(reference))
    index = _build_index(reference)
    sample = query[:: max(1, len(query) // _N_CALIBRATION_QUERIES)]
    exact_indices = find_knn(sample, reference, k).indices
    search_k = _N_TREES * k  # guarantees k distinct candidates for every query
    while search_k < _N_TREES * len(reference):
        recall = compute_recall(_query_index(index, sample, k, search_k), exact_indices)
        if recall >= _TARGET_RECALL:
            break
        search_k = search_k * 3 // 2
    return select_nearest_candidates(query, reference, _query_index(index, query, k, search_k), k)


def _build_index(points: Tensor) -> AnnoyIndex:
    index = AnnoyIndex(points.shape[1], "euclidean")
    index.set_seed(0)
    for row, point in enumerate(to_numpy(points)):
        index.add_item(row, point.tolist())
    index.build(_N_TREES, n_jobs=1)  # otherwise the trees depend on the thread count
    return index


def _query_index(index: AnnoyIndex, query: Tensor, k: int, search_k: int) -> Tensor:
    """Return the neighbor indices, of shape `(n_queries, k)`."""

    def query_chunk(chunk: np.ndarray) -> np.ndarray:
        indices = [index.get_nns_by_vector(point.tolist(), k, search_k) for point in chunk]
        return np.array(indices, dtype=np.int64).reshape(-1, k)

    chunks = np.array_split(to_numpy(query), 1 + len(query) // _QUERIES_PER_CHUNK)
    return to_index_tensor(np.concatenate(list(map_parallel(query_chunk, chunks))), query.device)

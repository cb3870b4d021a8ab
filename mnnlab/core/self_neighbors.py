"""The nearest neighbors of points among themselves, which clustering and UMAP share."""

from torch import Tensor

from mnnlab.core.device import to_numpy
from mnnlab.core.digest import compute_digest
from mnnlab.core.ivf_search import find_approximate_knn
from mnnlab.core.knn import Neighbors

_MIN_SEARCHED_NEIGHBORS = 20
_MAX_CANDIDATES = 16_000
_MAX_CACHED_NEIGHBORS = 500_000  # 6 MB

_latest_search: dict[str, Neighbors] = {}


def find_self_neighbors(points: Tensor, k: int) -> Neighbors:
    """Find the `k` nearest of `points` for each point, itself included. Do not modify the result.

    The latest small search is cached. Every `k` up to `_MIN_SEARCHED_NEIGHBORS` runs the same
    search, so the result does not depend on earlier calls.
    """
    n_searched = max(k, _MIN_SEARCHED_NEIGHBORS)
    is_cacheable = len(points) * n_searched <= _MAX_CACHED_NEIGHBORS
    digest = compute_digest(to_numpy(points), points.device, n_searched) if is_cacheable else ""
    neighbors = _latest_search.get(digest)
    if neighbors is None:
        neighbors = find_approximate_knn(points, points, n_searched, max_candidates=_MAX_CANDIDATES)
    if is_cacheable:
        _latest_search.clear()
        _latest_search[digest] = neighbors
    return neighbors.keep_nearest(k)

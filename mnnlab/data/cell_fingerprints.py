"""Fingerprints that identify the cells of a result, and show whether the result was edited.

A cell is identified by its coordinates, since names may repeat or change. A result that is only a
graph has no coordinates, so its cells are identified by name.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.core.digest import compute_digest, hash_rows


def compute_cell_fingerprints(adata: AnnData, key: str) -> np.ndarray:
    """Compute one uint64 per cell, from every dimension of `obsm[key]`."""
    if key not in adata.obsm:
        return pd.util.hash_array(adata.obs_names.to_numpy(object))
    return hash_rows(np.asarray(adata.obsm[key]))


def match_cell_fingerprints(stored: np.ndarray, adata: AnnData, key: str) -> np.ndarray | None:
    """Return each cell's index in `stored`, or `None` if any cell is new or was edited."""
    for current in _iter_fingerprint_formats(adata, key):
        if np.array_equal(stored, current):
            return np.arange(len(current))
        if current[0] not in stored:
            continue
        distinct, first_rows = np.unique(stored, return_index=True)
        indices = pd.Index(distinct).get_indexer(current)
        if (indices >= 0).all():
            return first_rows[indices]
    return None


def compute_embedding_digest(adata: AnnData, key: str) -> str:
    """Compute the digest that a derived result stores of the embedding `obsm[key]`."""
    return compute_digest(compute_cell_fingerprints(adata, key))


def has_embedding_digest(adata: AnnData, key: str, stored_digest: str) -> bool:
    """Return whether `obsm[key]` is still the embedding that `stored_digest` was computed from."""
    return stored_digest in map(compute_digest, _iter_fingerprint_formats(adata, key))


def _iter_fingerprint_formats(adata: AnnData, key: str) -> Iterator[np.ndarray]:
    """Yield the current fingerprints, then those that formats 2 to 4 stored."""
    yield compute_cell_fingerprints(adata, key)
    if key in adata.obsm:
        first_and_last = np.asarray(adata.obsm[key])[:, [0, -1]]
        yield np.ascontiguousarray(first_and_last, np.float32).view(np.uint64)[:, 0]

"""The k-nearest-neighbor graph of a run, stored as scanpy stores it."""

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.core.device import to_float_tensor
from mnnlab.core.graph import build_fuzzy_graph, build_neighbor_matrix
from mnnlab.core.ivf_search import find_approximate_knn
from mnnlab.core.knn import find_knn, find_knn_excluding_self
from mnnlab.data.cell_fingerprints import compute_embedding_digest, has_embedding_digest
from mnnlab.data.history import record_step
from mnnlab.data.matrix_lookup import require_writable
from mnnlab.data.runs import RunRecord, store_graph
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import get_run_device

_MAX_EXACT_CELLS = 30_000
_MAX_NEIGHBORS = 200


@translate_memory_errors
@record_step("input")
def neighbours(
    adata: AnnData | Result, *, key: str | None = None, k: int = 15, key_added: str | None = None
) -> None:
    """Compute the k-nearest-neighbor graph of a run, or of any other `obsm` embedding.

    Above 30,000 cells the search is approximate, with a recall of about 95%.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`.
    key
        Key of the run or embedding. If `None`, the latest run is used.
    k
        Number of neighbors, from 2 to 200. As in scanpy, it includes the cell itself.
    key_added
        Prefix of the keys to write. If `None`, scanpy's default keys are used.

    Returns
    -------
    None
        Writes the fields of `scanpy.pp.neighbors`: `obsp["distances"]`, `obsp["connectivities"]`
        and `uns["neighbors"]`. With `key_added`, they are `obsp["<key_added>_distances"]`,
        `obsp["<key_added>_connectivities"]` and `uns[key_added]`.

    Raises
    ------
    InputError
        If the run is a graph, `k` is out of range, or `key_added` is reserved or has a slash.

    Examples
    --------
    >>> mnnlab.integrate(adata, batch_key="sample")
    >>> mnnlab.neighbours(adata)
    >>> scanpy.tl.leiden(adata)
    """
    result = to_result(adata, key)
    require_writable(result.adata)
    embedding = result.embedding
    if embedding is None:
        raise InputError(
            f"{result.key!r} is already a graph. Pass the `key` of an embedding.", parameter="key"
        )
    max_k = min(len(embedding), _MAX_NEIGHBORS)
    if not isinstance(k, int | np.integer) or not 2 <= k <= max_k:
        raise InputError(f"k={k!r} is not valid. Use an integer from 2 to {max_k}.", parameter="k")
    if key_added is not None:
        _validate_key_added(result.adata, key_added)

    points = to_float_tensor(embedding, get_run_device(result))
    search = find_knn if len(points) <= _MAX_EXACT_CELLS else find_approximate_knn
    neighbors = find_knn_excluding_self(points, k - 1, search=search)
    store_graph(
        result.adata,
        key_added,
        sp.csr_matrix(build_neighbor_matrix(neighbors.indices, neighbors.distances)),
        sp.csr_matrix(build_fuzzy_graph(neighbors)),
        n_neighbors=int(k),
        use_rep=result.key,
        made_from=compute_embedding_digest(result.to_anndata(), result.key),
    )


def load_current_graph(adata: AnnData, key: str) -> sp.csr_array:
    """Return `obsp[key]`. A graph from `neighbours` is recomputed if its embedding has changed."""
    if key not in adata.obsp:
        raise InputError(
            f"`adata.obsp` has no graph {key!r}. Call mnnlab.neighbours first.", parameter="graph"
        )
    prefix = key.removesuffix("connectivities").removesuffix("_") or None
    parameters = adata.uns.get(prefix or "neighbors", {}).get("params", {})
    embedding_key = parameters.get("use_rep")
    is_tracked = "made_from" in parameters and embedding_key and embedding_key in adata.obsm
    if is_tracked and not has_embedding_digest(adata, embedding_key, parameters["made_from"]):
        k = min(parameters["n_neighbors"], adata.n_obs)
        neighbours(adata, key=embedding_key, k=k, key_added=prefix)
    graph = sp.csr_array(adata.obsp[key])
    if not np.allclose(graph.sum(axis=0), graph.sum(axis=1), rtol=1e-3):
        raise InputError(
            f"graph={key!r} is not symmetric. Pass connectivities, not distances.",
            parameter="graph",
        )
    return graph


def _validate_key_added(adata: AnnData, key_added: str) -> None:
    if key_added in ("mnnlab", *RunRecord.load_all(adata)):
        raise InputError(
            f"key_added={key_added!r} is taken by mnnlab's runs. Use another name.",
            parameter="key_added",
        )
    if not key_added or "/" in key_added:
        raise InputError(
            f"key_added={key_added!r} cannot be saved. Use a non-empty name without a slash.",
            parameter="key_added",
        )

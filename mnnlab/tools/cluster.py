"""Leiden clusters of one run, or subclusters of one lineage that is integrated again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.annotation.annotate import annotate_clusters
from mnnlab.annotation.cluster_names import (
    find_majority_labels,
    read_labels,
    to_categorical,
)
from mnnlab.annotation.cluster_records import get_lineage_key
from mnnlab.annotation.markers import Markers
from mnnlab.core.clusters import cluster_points, subtract_noise_variance
from mnnlab.core.device import to_float_tensor
from mnnlab.core.leiden import cluster_graph
from mnnlab.core.sampling import resolve_seed
from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.groups import Groups
from mnnlab.data.history import record_arguments, record_details, record_step
from mnnlab.data.matrix_lookup import require_writable
from mnnlab.data.obs_columns import encode_obs_column
from mnnlab.data.runs import delete_run, store_umap
from mnnlab.data.text import format_value
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.methods.registry import DEFAULT_METHOD
from mnnlab.methods.subset import integrate_subset
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import get_run_device, load_source
from mnnlab.tools.neighbors import load_current_graph
from mnnlab.tools.previous_clusters import PreviousClusters, count_shared_cells, transfer_clusters
from mnnlab.tools.umap import load_or_compute_umaps

_MIN_LINEAGE_CELLS = 20


class _Lineage(NamedTuple):
    """The cells that `within` selects, and their own integration."""

    parent_key: str
    names: list[str]
    rows: np.ndarray
    result: Result


@translate_memory_errors
@record_step("input")
def cluster(
    adata: AnnData | Result,
    *,
    key: str | None = None,
    graph: str | None = None,
    resolution: float = 0.5,
    markers: Markers | None = None,
    within: Mapping[str, str | Sequence[str]] | None = None,
    previous: AnnData | None = None,
    key_added: str = "leiden",
    rng: int = 0,
) -> None:
    """Find Leiden clusters on the shared-neighbor graph of all cells.

    Above 2,500 cells, the graph is coarsened first. Leiden optimizes the modularity of the whole
    graph over the coarse nodes, and local moves of single cells refine the result.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`.
    key
        Key of the run, or of any other `obsm` embedding. If `None`, the latest run is used.
    graph
        Key of a symmetric graph in `obsp` to cluster instead, such as the `"connectivities"` that
        `neighbours` writes.
    resolution
        Resolution of modularity. Higher values give more clusters.
    markers
        Marker genes by cell type. If passed, each cluster takes the name that `annotate` gives
        it, if any.
    within
        One lineage, such as `{"annotation": ["T cell"]}`. Those cells are integrated again on
        their own variable genes, clustered on the variance above the noise floor, and get names
        such as "T cell 1". All other cells keep their value in that column.
    previous
        An earlier analysis of some of the same cells, such as before a sample was added. A cluster
        that matches one of its clusters keeps that number and name, and any other gets a new
        number. `show.cluster_changes` lists what changed.
    key_added
        Column of `obs` to write.
    rng
        Random seed. The same seed gives the same clusters.

    Returns
    -------
    None
        Writes the categorical `obs[key_added]`, with values "cluster 1", "cluster 2" and so on, in
        descending order of size. The names of `previous` go to the column that held them there, or
        else to `obs["annotation"]`. With `within`, it also writes `obs["<key_added>_lineage"]`,
        `obsm["<key_added>_lineage"]` and `obsm["X_umap_of_<key_added>_lineage"]`: the
        subclusters, their embedding and their UMAP, which are missing outside the lineage.

    Raises
    ------
    InputError
        If `resolution` is not positive, `graph` is missing, asymmetric or combined with `within`,
        `within` selects fewer than 20 cells, or `previous` has no clusters or no shared cells.

    Examples
    --------
    >>> mnnlab.cluster(adata, resolution=0.8)
    >>> mnnlab.cluster(adata, within={"leiden": "cluster 1"}, key_added="subcluster")
    >>> markers = mnnlab.find_markers(adata, group_key="subcluster_lineage")
    >>> mnnlab.cluster(adata, previous=mnnlab.read("earlier.h5ad"))
    """
    if not resolution > 0:
        raise InputError(
            f"resolution={resolution!r} is not valid. Use a number above 0.", parameter="resolution"
        )
    result = to_result(adata, key)
    require_writable(result.adata)
    seed = resolve_seed(rng)
    if within is not None and graph is not None:
        raise InputError(
            f"`within` integrates its cells again, so it takes no graph. Omit graph={graph!r}.",
            parameter="graph",
        )
    parent_key, lineage_names = _parse_within(within)
    previous_clusters = None
    if previous is not None and parent_key in (None, key_added):
        previous_clusters = PreviousClusters.from_anndata(previous, key_added)
    elif previous is not None:
        previous_clusters = PreviousClusters.from_lineage(previous, lineage_names)

    lineage = None
    if parent_key is not None:
        lineage = _integrate_lineage(result, parent_key, lineage_names)
        codes = _cluster_result(lineage.result, resolution, seed, denoise=True)
        record_arguments(within={parent_key: lineage_names})
    elif graph is None:
        codes = _cluster_result(result, resolution, seed)
    else:
        codes = cluster_graph(load_current_graph(result.adata, graph), resolution, seed)

    prefix = " + ".join(lineage_names) or "cluster"
    labels = [f"{prefix} {code + 1}" for code in range(codes.max() + 1)]
    rows = lineage.rows if lineage else np.arange(len(codes))
    names: dict[str, str] = {}
    if previous_clusters:
        labels, names = _match_previous(result, codes, rows, previous_clusters, prefix)
    if markers is not None:
        labels = _name_from_markers(lineage.result if lineage else result, codes, labels, markers)
        names = {label: name for label, name in names.items() if label in labels}

    cell_labels = pd.Series(np.array(labels, object)[codes], rows, dtype=object)
    cell_labels = cell_labels.reindex(range(result.adata.n_obs))
    record_arguments(key=result.key, rng=seed)
    record_details(n_clusters=len(labels), run_id=result.fit.id)
    with suppress_anndata_warnings():
        if lineage:
            _store_subclusters(result.adata, key_added, cell_labels, lineage, seed)
        else:
            result.adata.obs[key_added] = to_categorical(cell_labels)
        if previous_clusters and previous_clusters.names_key:
            names_key = previous_clusters.get_names_key(key_added)
            _store_inherited_names(result.adata, key_added, names_key, names, lineage)


def _cluster_result(
    result: Result, resolution: float, seed: int, *, denoise: bool = False
) -> np.ndarray:
    if result.is_graph:
        return cluster_graph(result.graph, resolution, seed)
    points = to_float_tensor(result.values, get_run_device(result))
    return cluster_points(subtract_noise_variance(points) if denoise else points, resolution, seed)


def _name_from_markers(
    result: Result, codes: np.ndarray, labels: list[str], markers: Markers
) -> list[str]:
    """Replace each of `labels` by the name that `annotate` gives its cluster, if any."""
    expression = load_source(result).preprocessor.expression
    clusters = Groups(codes, tuple(labels))
    names = annotate_clusters(expression, clusters, markers, result.embedding)[0]
    return [names.get(label, label) for label in labels]


def _parse_within(within: Any) -> tuple[str | None, list[str]]:
    """Return the column that `within` names, and the values that it selects."""
    if within is None:
        return None, []
    if not isinstance(within, Mapping) or len(within) != 1:
        raise InputError(
            f"within={within!r} must map one column to its values, "
            "such as {'annotation': ['T cell']}.",
            parameter="within",
        )
    ((column, values),) = within.items()
    return column, list(map(format_value, np.atleast_1d(values).tolist()))


def _integrate_lineage(result: Result, parent_key: str, names: list[str]) -> _Lineage:
    groups = encode_obs_column(result.adata.obs, parent_key, "within")
    codes = [groups.get_code(name, f"{parent_key!r} called") for name in names]
    rows = np.flatnonzero(np.isin(groups.codes, codes))
    if len(rows) < _MIN_LINEAGE_CELLS:
        raise InputError(
            f"`within` selects {len(rows)} cells. Choose a group of {_MIN_LINEAGE_CELLS} or more.",
            parameter="within",
        )
    source = load_source(result)
    # A precomputed embedding cannot be rerun, and other methods need at least two batches.
    can_rerun = not result.is_entered and len(source.design.batches.subset_cells(rows)) > 1
    method = result.method if can_rerun else DEFAULT_METHOD
    record_details(method=method, n_lineage_cells=len(rows))
    return _Lineage(parent_key, names, rows, integrate_subset(method, source, rows))


def _match_previous(
    result: Result, codes: np.ndarray, rows: np.ndarray, previous: PreviousClusters, prefix: str
) -> tuple[list[str], dict[str, str]]:
    """Return the label of each cluster in `codes`, which cover `rows`, and the names by label."""
    all_codes = np.full(result.adata.n_obs, -1)
    all_codes[rows] = codes
    overlap = count_shared_cells(result.adata, all_codes, previous, result.run.inputs.batch_key)
    if not overlap.any():
        raise InputError(
            f"None of the cells in obs[{previous.key!r}] of `previous` is among these cells. Omit "
            "`previous`, or transfer labels to other cells with mnnlab.map_query.",
            parameter="previous",
        )
    transfer = transfer_clusters(overlap, np.bincount(codes), previous, prefix)
    record_details(**transfer.details)
    return transfer.labels, transfer.names


def _store_subclusters(
    adata: AnnData, key: str, subclusters: pd.Series, lineage: _Lineage, seed: int
) -> None:
    """Store the subclusters, alone and among the other groups, with their embedding and UMAP."""
    (coordinates,) = load_or_compute_umaps([lineage.result], seed)
    # A method that gives only a graph has no other coordinates than its UMAP.
    embedding = coordinates if lineage.result.is_graph else lineage.result.values

    def expand_rows(values: np.ndarray) -> np.ndarray:
        expanded = np.full((adata.n_obs, values.shape[1]), np.nan, np.float32)
        expanded[lineage.rows] = values
        return expanded

    parent_labels = read_labels(adata, lineage.parent_key)
    record_details(lineage_names=find_majority_labels(subclusters, parent_labels))
    lineage_key = get_lineage_key(key)
    adata.obs[key] = to_categorical(subclusters.fillna(parent_labels))
    adata.obs[lineage_key] = to_categorical(subclusters)
    delete_run(adata, lineage_key)
    adata.obsm[lineage_key] = expand_rows(embedding)
    store_umap(adata, Result(adata, lineage_key).run, expand_rows(coordinates))


def _store_inherited_names(
    adata: AnnData,
    cluster_key: str,
    names_key: str,
    names: dict[str, str],
    lineage: _Lineage | None,
) -> None:
    """Write `names` to `names_key`. New clusters keep their number, or their lineage's name."""
    is_new_column = lineage is None or names_key not in adata.obs
    default_key = cluster_key
    if lineage:
        default_key = lineage.parent_key if is_new_column else names_key
    column = read_labels(adata, cluster_key).map(names).astype(object)
    adata.obs[names_key] = to_categorical(column.fillna(read_labels(adata, default_key)))
    record_details(names_key=names_key, cluster_names=names, is_new_column=is_new_column)

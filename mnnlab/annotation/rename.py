"""Correction of cluster names by hand."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from mnnlab.annotation.cluster_names import refresh_subcluster_columns, update_names_column
from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.history import record_arguments, record_step
from mnnlab.data.matrix_lookup import require_writable
from mnnlab.data.obs_columns import encode_obs_column
from mnnlab.data.text import format_value, sort_naturally
from mnnlab.errors import InputError, build_unknown_name_error, translate_memory_errors


@translate_memory_errors
@record_step("input")
def rename_clusters(
    adata: AnnData,
    names: Mapping[Any, str | None],
    *,
    cluster_key: str = "leiden",
    key_added: str = "annotation",
) -> None:
    """Name clusters by hand, or correct the names that `annotate` gave them.

    The clusters do not change. These names also outlast a later `annotate` of the same clusters,
    and a report of `adata` uses them.

    Parameters
    ----------
    adata
        AnnData with clusters.
    names
        New name by cluster, such as `{"cluster 7": "MAIT"}` or `{7: "MAIT"}`. Clusters may share a
        name. A blank name resets a cluster to its number, and a subcluster to its lineage's name.
    cluster_key
        Column of `adata.obs` with the clusters or subclusters.
    key_added
        Column of `adata.obs` with the names. Clusters and their subclusters can share one.

    Returns
    -------
    None
        Writes the categorical `obs[key_added]`. If it exists, only the cells of the clusters in
        `names` change, except those in a subcluster that has its own name. In a new column, all
        other clusters keep their number, and all other subclusters take their lineage's name.

    Raises
    ------
    InputError
        If `cluster_key` or a cluster does not exist, a name is not text, or `key_added` is
        `cluster_key`.

    Examples
    --------
    >>> mnnlab.rename_clusters(adata, {"cluster 7": "MAIT"})
    >>> mnnlab.cluster(adata, within={"annotation": "T cell"}, key_added="fine")
    >>> mnnlab.rename_clusters(adata, {"T cell 2": "Treg"}, cluster_key="fine")
    """
    require_writable(adata)
    clusters = encode_obs_column(adata.obs, cluster_key, "cluster_key")
    if key_added == cluster_key:
        raise InputError(
            f"key_added={key_added!r} would overwrite the clusters. Name another column.",
            parameter="key_added",
        )
    new_names = _resolve_names(names, clusters.names, cluster_key)
    record_arguments(names=new_names)
    column = update_names_column(adata, cluster_key, key_added, new_names)
    with suppress_anndata_warnings():
        adata.obs[key_added] = column
        refresh_subcluster_columns(adata, key_added)


def _resolve_names(names: Any, clusters: tuple[str, ...], cluster_key: str) -> dict[str, str]:
    """Validate `names`, and return stripped names by the clusters' own labels."""
    if not isinstance(names, Mapping | pd.Series):
        raise InputError(
            f"names={names!r} must map clusters to names, such as {{'cluster 7': 'MAIT'}}.",
            parameter="names",
        )
    resolved: dict[str, str] = {}
    for raw_cluster, raw_name in names.items():
        label = format_value(raw_cluster)
        cluster = next((item for item in (label, f"cluster {label}") if item in clusters), None)
        if cluster is None:
            description = f"cluster in obs[{cluster_key!r}] called"
            error = build_unknown_name_error(description, label, sort_naturally(clusters))
            raise InputError(str(error), parameter="names")
        if not isinstance(raw_name, str) and pd.isna(raw_name) is not True:
            raise InputError(
                f"names[{raw_cluster!r}]={raw_name!r} is not text. Give the cluster one name.",
                parameter="names",
            )
        name = raw_name.strip() if isinstance(raw_name, str) else ""
        if resolved.setdefault(cluster, name) != name:
            raise InputError(
                f"`names` calls {cluster!r} both {resolved[cluster]!r} and {name!r}. Remove one.",
                parameter="names",
            )
    return resolved

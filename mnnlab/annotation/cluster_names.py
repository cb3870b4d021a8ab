"""One column of names for clusters and their subclusters.

The column holds the names in use. The history says which of them are corrections, and which name a
subcluster covers, so that naming one level never undoes the other.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pandas as pd
from anndata import AnnData

from mnnlab.annotation.cluster_records import (
    Clustering,
    find_clustering,
    get_naming_keys,
    list_clusterings,
)
from mnnlab.data.groups import Groups
from mnnlab.data.history import load_steps, record_details
from mnnlab.data.text import sort_naturally


class _Name(NamedTuple):
    text: str
    is_fixed: bool
    """Whether the user gave it, or `previous` did. Marker scores do not replace such a name."""


type _NameTables = dict[str, dict[str, _Name]]  # by column of clusters, then by cluster


def read_labels(adata: AnnData, key: str) -> pd.Series:
    """Read `adata.obs[key]` as text, indexed by row, since cell names may repeat."""
    return pd.Series(Groups.from_series(adata.obs[key]).to_categorical(), dtype=object)


def to_categorical(labels: pd.Series, preferred_order: Iterable[str] = ()) -> pd.Categorical:
    """Encode `labels`, with the categories of `preferred_order` first, then in natural order."""
    used_labels = set(labels.dropna().unique())
    ordered = dict.fromkeys([*preferred_order, *sort_naturally(used_labels)])
    return pd.Categorical(labels, [label for label in ordered if label in used_labels])


def find_majority_labels(groups: pd.Series, labels: pd.Series) -> dict[str, str]:
    """Return the commonest label of each group. Missing values do not count."""
    counts = pd.DataFrame({"group": groups, "label": labels}).value_counts()
    return dict(counts.index[~counts.index.get_level_values("group").duplicated()])


def get_cluster_names(adata: AnnData, cluster_key: str, names_key: str) -> dict[str, str]:
    """Return the name in use for each cluster, disregarding the names of its subclusters."""
    clusters = read_labels(adata, cluster_key)
    names = read_labels(adata, names_key)
    tables = _load_name_tables(adata, names_key)
    is_covered = _read_subcluster_names(adata, cluster_key, tables).notna()
    recorded_names = _map_names(clusters, tables.get(cluster_key, {}))
    majority_names = find_majority_labels(clusters, names.mask(is_covered, recorded_names))
    return {cluster: majority_names[cluster] for cluster in sort_naturally(majority_names)}


def get_fixed_names(adata: AnnData, cluster_key: str, names_key: str) -> dict[str, str]:
    """Return the names that `rename_clusters` or `cluster(previous=...)` gave these clusters."""
    table = _load_name_tables(adata, names_key).get(cluster_key, {})
    return {cluster: name.text for cluster, name in table.items() if name.is_fixed}


def find_edited_names(adata: AnnData, cluster_key: str, names_key: str) -> dict[str, str]:
    """Find the names in use that no recorded step gave, since they were assigned in `obs`."""
    table = _load_name_tables(adata, names_key).get(cluster_key, {})
    return {
        cluster: name
        for cluster, name in get_cluster_names(adata, cluster_key, names_key).items()
        if name != (table[cluster].text if cluster in table else cluster)
    }


def build_names_column(
    adata: AnnData, cluster_key: str, names_key: str, marker_names: Mapping[str, str]
) -> pd.Categorical:
    """Build the column of `annotate`. It keeps fixed names, and those of subclusters."""
    tables = _load_name_tables(adata, names_key)
    tables[cluster_key] = _keep_fixed_names(tables.get(cluster_key, {}))
    clusters = read_labels(adata, cluster_key)
    names = _map_names(clusters, tables[cluster_key]).fillna(clusters.map(marker_names))
    names = names.fillna(_get_default_names(adata, cluster_key, names_key))
    clustering = find_clustering(adata, cluster_key)
    if clustering and clustering.is_nested and names_key in adata.obs:
        names = names.where(_is_in_lineage(clusters, clustering), read_labels(adata, names_key))
    names = _read_subcluster_names(adata, cluster_key, tables).fillna(names)
    record_details(cluster_names=dict(marker_names), is_new_column=names_key not in adata.obs)
    return to_categorical(names, marker_names.values())


def update_names_column(
    adata: AnnData, cluster_key: str, names_key: str, new_names: Mapping[str, str]
) -> pd.Categorical:
    """Return the column `names_key` with `new_names` applied. A blank name resets its cluster."""
    clusters = read_labels(adata, cluster_key)
    default_names = _get_default_names(adata, cluster_key, names_key)
    is_new_column = names_key not in adata.obs
    names = default_names if is_new_column else read_labels(adata, names_key)
    categories = [] if is_new_column else pd.Categorical(adata.obs[names_key]).categories
    tables = _load_name_tables(adata, names_key)

    is_changed = clusters.isin(new_names.keys())
    is_changed &= _read_subcluster_names(adata, cluster_key, tables).isna()
    replacements = clusters.map({cluster: name for cluster, name in new_names.items() if name})
    replacements = replacements.astype(object).fillna(default_names)
    record_details(cluster_names=dict(new_names), is_new_column=is_new_column)
    return to_categorical(names.mask(is_changed, replacements), categories)


def refresh_subcluster_columns(adata: AnnData, names_key: str) -> None:
    """Update the copy of `names_key` that each subclustering holds outside its lineage."""
    for clustering in list_clusterings(adata):
        if clustering.is_nested and clustering.parent_key == names_key:
            labels = read_labels(adata, clustering.key)
            labels = labels.where(_is_in_lineage(labels, clustering), read_labels(adata, names_key))
            adata.obs[clustering.key] = to_categorical(labels)


def _load_name_tables(adata: AnnData, names_key: str) -> _NameTables:
    """Replay the steps that wrote `names_key`, for the cluster columns that are unchanged since."""
    tables: _NameTables = {}
    nested_keys = set()
    for step in load_steps(adata) if names_key in adata.obs else []:
        if step.name == "cluster":
            clustering = Clustering(step.arguments["key_added"], step)
            if clustering.is_nested:
                nested_keys.add(clustering.key)
                tables.pop(clustering.key, None)
            elif clustering.parent_key is None:
                nested_keys.discard(clustering.key)
                tables = {} if clustering.key in tables else tables
        cluster_key, written_key = get_naming_keys(step) or ("", "")
        if written_key != names_key:
            continue
        if step.details.get("is_new_column"):
            tables = {}
        is_fixed = step.name != "annotate"
        if not is_fixed:
            tables[cluster_key] = _keep_fixed_names(tables.get(cluster_key, {}))
        if not is_fixed and cluster_key not in nested_keys:
            tables = {key: tables[key] for key in tables if key in {cluster_key, *nested_keys}}
        table = tables.setdefault(cluster_key, {})
        provisional_clusters = step.details.get("provisional_clusters", [])
        for cluster, name in step.details.get("cluster_names", {}).items():
            if name and (is_fixed or cluster not in table):
                table[cluster] = _Name(name, is_fixed and cluster not in provisional_clusters)
            elif not name and cluster_key in nested_keys:
                table.pop(cluster, None)
            elif not name:
                table[cluster] = _Name(cluster, is_fixed=False)
    return {key: table for key, table in tables.items() if key in adata.obs}


def _keep_fixed_names(table: Mapping[str, _Name]) -> dict[str, _Name]:
    return {cluster: name for cluster, name in table.items() if name.is_fixed}


def _map_names(clusters: pd.Series, table: Mapping[str, _Name]) -> pd.Series:
    return clusters.map({cluster: name.text for cluster, name in table.items()}).astype(object)


def _is_in_lineage(labels: pd.Series, clustering: Clustering) -> pd.Series:
    return labels.isin(clustering.details.get("lineage_names", {}).keys())


def _list_finer_clusterings(adata: AnnData, cluster_key: str) -> list[Clustering]:
    """List the subclusterings that are newer than `cluster_key`, oldest first."""
    clusterings = list_clusterings(adata)
    keys = [clustering.key for clustering in clusterings]
    start = keys.index(cluster_key) + 1 if cluster_key in keys else 0
    return [clustering for clustering in clusterings[start:] if clustering.is_nested]


def _read_subcluster_names(adata: AnnData, cluster_key: str, tables: _NameTables) -> pd.Series:
    """Return the name of each cell in a named subcluster of `cluster_key`; missing elsewhere."""
    names = pd.Series(None, range(adata.n_obs), dtype=object)
    for clustering in _list_finer_clusterings(adata, cluster_key):
        labels = read_labels(adata, clustering.key)
        subclusters = labels.where(_is_in_lineage(labels, clustering))
        names = _map_names(subclusters, tables.get(clustering.key, {})).fillna(names)
    return names


def _get_default_names(adata: AnnData, cluster_key: str, names_key: str) -> pd.Series:
    """Return each cell's name if its cluster has none: its lineage's name, or else its cluster."""
    clusters = read_labels(adata, cluster_key)
    clustering = find_clustering(adata, cluster_key)
    if clustering is None or clustering.parent_key is None:
        return clusters
    names = clusters.map(clustering.details.get("lineage_names", {})).astype(object)
    if clustering.is_nested:
        if clustering.parent_key != names_key and clustering.parent_key in adata.obs:
            names = read_labels(adata, clustering.parent_key)
        finer_keys = {item.key for item in _list_finer_clusterings(adata, cluster_key)}
        for key, table in _load_name_tables(adata, names_key).items():
            if key != cluster_key and key not in finer_keys:
                names = _map_names(read_labels(adata, key), table).fillna(names)
    return names.where(_is_in_lineage(clusters, clustering)).fillna(clusters)

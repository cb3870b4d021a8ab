"""Palette indices that follow a cluster's number, also after it is named."""

import re
from itertools import count

from anndata import AnnData

from mnnlab.annotation.cluster_names import get_cluster_names
from mnnlab.annotation.cluster_records import list_clusterings
from mnnlab.data.groups import Groups
from mnnlab.data.text import sort_naturally


def get_color_indices(adata: AnnData, key: str) -> dict[str, int]:
    """Return a distinct palette index for each group of `adata.obs[key]`.

    "cluster 7" has index 6, and a name has the index of its lowest-numbered cluster. All other
    groups take the unused indices in natural order.
    """
    groups = sort_naturally(Groups.from_series(adata.obs[key]).names)
    indices = {}
    for group in groups:
        if (index := _parse_cluster_index(group)) is not None:
            indices[group] = index
    for cluster, name in _get_names_by_cluster(adata, key).items():
        index = _parse_cluster_index(cluster)
        if name in groups and index is not None and index not in indices.values():
            indices.setdefault(name, index)
    used_indices = set(indices.values())
    unused_indices = (index for index in count() if index not in used_indices)
    return {group: indices[group] if group in indices else next(unused_indices) for group in groups}


def _parse_cluster_index(label: str) -> int | None:
    match = re.fullmatch(r"cluster ([1-9][0-9]*)", label)
    return int(match[1]) - 1 if match else None


def _get_names_by_cluster(adata: AnnData, key: str) -> dict[str, str]:
    """Return the names of the clusters that `key` names, or whose names it subdivides."""
    names_key: str | None = key
    for clustering in reversed(list_clusterings(adata)):
        if clustering.is_nested and clustering.key == names_key:
            names_key = clustering.parent_key
        elif not clustering.is_nested and names_key and clustering.names_key == names_key:
            return get_cluster_names(adata, clustering.key, names_key)
    return {}

"""Tabulate the names of clusters, and how a clustering differs from the previous one."""

import pandas as pd
from anndata import AnnData

from mnnlab.annotation.cluster_names import get_cluster_names, read_labels
from mnnlab.annotation.cluster_records import Clustering, find_clustering
from mnnlab.data.obs_columns import encode_obs_column
from mnnlab.data.text import sort_naturally
from mnnlab.errors import InputError
from mnnlab.show.markup import Html, table, text

_MAX_LISTED_SOURCES = 3


def cluster_table(
    adata: AnnData,
    cluster_key: str = "leiden",
    annotation_key: str = "annotation",
    marker_scores: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Tabulate the name in use for each cluster, beside the evidence from markers.

    Parameters
    ----------
    adata
        AnnData with named clusters.
    cluster_key
        Column of `adata.obs` with the clusters.
    annotation_key
        Column of `adata.obs` with their names.
    marker_scores
        Table of `annotate`, or `None`.

    Returns
    -------
    One row per cluster, with `name` (missing if it has none), `cells` and the other columns of
    `marker_scores`. If a name is not the one from the markers, those are in `marker_name`.

    Raises
    ------
    InputError
        If a column does not exist.
    """
    clusters = encode_obs_column(adata.obs, cluster_key, "cluster_key")
    encode_obs_column(adata.obs, annotation_key, "annotation_key")
    index = pd.Index(sort_naturally(clusters.names), name="cluster")
    names = pd.Series(get_cluster_names(adata, cluster_key, annotation_key), dtype=object)
    names = names[names != names.index].reindex(index)
    if marker_scores is None:
        sizes = pd.Series(clusters.sizes, clusters.names)
        return pd.DataFrame({"name": names, "cells": sizes}, index)
    rows = marker_scores.drop(columns="annotation", errors="ignore").assign(name=names)
    if (rows["name"].fillna("") != marker_scores["name"].fillna("")).any():
        rows.insert(1, "marker_name", marker_scores["name"])
    return rows


def cluster_changes(adata: AnnData, cluster_key: str = "leiden") -> Html:
    """List what changed since the analysis that `cluster` received as `previous`.

    Parameters
    ----------
    adata
        AnnData with clusters.
    cluster_key
        Column of `adata.obs` that `cluster` wrote.

    Returns
    -------
    A summary, a table of the kept, new and removed clusters, and a table of the cells whose name
    differs now, which includes the effect of any later renaming.

    Raises
    ------
    InputError
        If `cluster_key` was not clustered with `previous`.
    """
    clustering = find_clustering(adata, cluster_key)
    if clustering is None or "shared_cells" not in clustering.details:
        raise InputError(
            f"cluster_key={cluster_key!r} was not written by mnnlab.cluster(..., previous=...).",
            parameter="cluster_key",
        )
    shared = pd.DataFrame(clustering.details["shared_cells"], columns=["source", "target", "cells"])
    shared = shared.sort_values("cells", ascending=False, kind="stable")
    names = {}
    if clustering.names_key:
        names = get_cluster_names(adata, cluster_key, clustering.names_key)
    clusters = _tabulate_clusters(adata, clustering, shared, names)

    n_shared = shared["cells"].sum()
    n_kept = shared["cells"][shared["source"] == shared["target"]].sum()
    counts = clusters["Status"].value_counts()
    summary = (
        f"Of {n_shared:,} cells that both analyses have, {n_kept:,} ({n_kept / n_shared:.1%}) keep "
        f"their cluster's number. Clusters: {counts.get('kept', 0)} kept, "
        f"{counts.get('new', 0)} new, {counts.get('removed', 0)} removed."
    )
    cluster_html = table(clusters, most_rows=len(clusters))
    if not clustering.details["previous_names"]:
        return text(summary) + cluster_html
    renamed = _tabulate_renamed_cells(clustering, shared, names)
    summary += f" {renamed['Cells'].sum():,} cells have another name now."
    html = text(summary) + cluster_html
    return html + table(renamed, most_rows=len(renamed)) if len(renamed) else html


def _tabulate_clusters(
    adata: AnnData, clustering: Clustering, shared: pd.DataFrame, names: dict[str, str]
) -> pd.DataFrame:
    key = clustering.lineage_key if clustering.parent_key else clustering.key
    sizes = read_labels(adata, key).value_counts()
    previous_sizes = clustering.details["previous_sizes"]
    moved = shared[shared["source"] != shared["target"]]
    rows = {}
    for cluster in sort_naturally({*sizes.index, *previous_sizes}):
        status = "kept" if cluster in previous_sizes else "new"
        if cluster not in sizes:
            status = "removed"
        rows[cluster] = {
            "Status": status,
            "Name": names.get(cluster, clustering.details["previous_names"].get(cluster)),
            "Cells before": previous_sizes.get(cluster, 0),
            "Cells now": sizes.get(cluster, 0),
            "Gained from": _format_moves(moved[moved["target"] == cluster], "source"),
            "Lost to": _format_moves(moved[moved["source"] == cluster], "target"),
        }
    return pd.DataFrame(rows.values(), pd.Index(rows, name="Cluster")).dropna(axis=1, how="all")


def _format_moves(moves: pd.DataFrame, column: str) -> str:
    listed = moves.head(_MAX_LISTED_SOURCES)
    parts = [f"{label} ({count:,})" for label, count in listed[[column, "cells"]].to_numpy()]
    if n_other_cells := moves["cells"].sum() - listed["cells"].sum():
        parts.append(f"others ({n_other_cells:,})")
    return ", ".join(parts)


def _tabulate_renamed_cells(
    clustering: Clustering, shared: pd.DataFrame, names: dict[str, str]
) -> pd.DataFrame:
    previous_names = clustering.details.get("lineage_names", {})
    previous_names = previous_names | clustering.details["previous_names"]
    moves = pd.DataFrame(
        {
            "Name before": [previous_names.get(label, label) for label in shared["source"]],
            "Name now": [names.get(label, label) for label in shared["target"]],
            "Cells": shared["cells"].to_numpy(),
        }
    )
    moves = moves[moves["Name before"] != moves["Name now"]]
    totals = moves.groupby(["Name before", "Name now"], as_index=False).sum()
    return totals.sort_values("Cells", ascending=False, kind="stable")

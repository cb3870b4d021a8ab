"""Transfer of numbers and names from an earlier clustering, through the cells that it shares."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.optimize lazily
from anndata import AnnData

from mnnlab.annotation.cluster_names import (
    find_edited_names,
    get_cluster_names,
    get_fixed_names,
    read_labels,
)
from mnnlab.annotation.cluster_records import Clustering, list_clusterings
from mnnlab.data.groups import Groups
from mnnlab.data.obs_columns import BatchKey
from mnnlab.data.text import sort_naturally
from mnnlab.errors import InputError, format_names, warn
from mnnlab.tools.shared_cells import iter_cell_pairings

# The default columns of clusters, each with its column of names: in notebooks, then in reports.
DEFAULT_NAMES_KEYS = {"leiden": "annotation", "mnnlab_cluster": "mnnlab_named_cluster"}
_MIN_JACCARD_INDEX = 0.25  # the largest part of a cluster that splits in three still matches it


@dataclass(frozen=True)
class PreviousClusters:
    """The clusters of an earlier analysis."""

    adata: AnnData
    key: str
    clusters: Groups
    names_key: str | None
    names: dict[str, str]
    corrected_clusters: set[str]
    """The clusters whose name did not come from markers."""
    last_number: int
    """The highest number that any earlier cluster has had. New clusters continue from it."""

    @classmethod
    def from_anndata(cls, previous: Any, key: str) -> PreviousClusters:
        """Find the clusters in `previous`: those under `key`, or else the last that were named."""
        clusterings = {item.key: item for item in _list_by_priority(previous) if not item.is_nested}
        keys = [key] if key in clusterings else [*clusterings, key, *DEFAULT_NAMES_KEYS]
        previous_key = next((name for name in keys if name in previous.obs), None)
        if previous_key is None:
            raise InputError(
                f"`previous` has no clusters in obs[{key!r}] or in its history. Pass the data as "
                "it was saved after clustering.",
                parameter="previous",
            )
        clustering = clusterings.get(previous_key)
        labels = read_labels(previous, previous_key)
        names_key = clustering.names_key if clustering else None
        names_key = names_key or _find_unrecorded_names(previous, previous_key, labels)
        details = clustering.details if clustering else {}
        return cls._from_labels(previous, previous_key, labels, names_key, details)

    @classmethod
    def from_lineage(cls, previous: Any, lineage: list[str]) -> PreviousClusters | None:
        """Find the subclusters of `lineage` in `previous`, or warn that it has none."""
        for item in _list_by_priority(previous):
            is_stored = item.is_nested and item.lineage_key in previous.obs
            if is_stored and not set(item.lineage).isdisjoint(lineage):
                labels = read_labels(previous, item.lineage_key)
                return cls._from_labels(previous, item.key, labels, item.names_key, item.details)
        warn(f"`previous` has no subclusters of {format_names(lineage)}, so all of them are new.")
        return None

    @classmethod
    def _from_labels(
        cls,
        previous: AnnData,
        key: str,
        labels: pd.Series,
        names_key: str | None,
        details: dict[str, Any],
    ) -> PreviousClusters:
        clusters = Groups.from_series(labels)
        names = get_cluster_names(previous, key, names_key) if names_key else {}
        # A name that only repeats the cluster's label, or its lineage's, is no name.
        default_names = details.get("lineage_names", {})
        names = {
            cluster: name
            for cluster, name in names.items()
            if cluster in clusters.names and name not in (cluster, default_names.get(cluster))
        }
        corrected_clusters: set[str] = set()
        if names_key:
            corrected_clusters.update(get_fixed_names(previous, key, names_key))
            corrected_clusters.update(find_edited_names(previous, key, names_key))
        numbers = [int(match[0]) for name in clusters.names if (match := re.search(r"\d+$", name))]
        last_number = max([details.get("last_number", 0), *numbers])
        return cls(previous, key, clusters, names_key, names, corrected_clusters, last_number)

    def get_names_key(self, cluster_key: str) -> str:
        """Return the column that receives the names of the new clusters `cluster_key`."""
        if cluster_key == self.key and self.names_key:
            return self.names_key
        return DEFAULT_NAMES_KEYS.get(cluster_key, "annotation")


@dataclass(frozen=True)
class ClusterTransfer:
    """The label and any name of each new cluster, in the order of its code."""

    labels: list[str]
    names: dict[str, str]
    details: dict[str, Any]
    """What the history records, so that `show.cluster_changes` can list the changes."""


def count_shared_cells(
    adata: AnnData, codes: np.ndarray, previous: PreviousClusters, batch_key: BatchKey | None
) -> np.ndarray:
    """Count the shared cells by new cluster (rows) and previous cluster (columns).

    Of all ways to pair the cells, the one that keeps most cells in matching clusters is used.
    """
    shape = (codes.max() + 1, len(previous.clusters))

    def count_overlap(previous_rows: np.ndarray) -> np.ndarray:
        previous_codes = np.append(previous.clusters.codes, -1)[previous_rows]
        is_shared = (codes >= 0) & (previous_codes >= 0)
        indices = np.ravel_multi_index((codes[is_shared], previous_codes[is_shared]), shape)
        return np.bincount(indices, minlength=shape[0] * shape[1]).reshape(shape)

    overlaps = map(count_overlap, iter_cell_pairings(adata, previous.adata, batch_key))
    return max(
        overlaps, key=lambda overlap: (overlap[_match_clusters(overlap)].sum(), overlap.any())
    )


def transfer_clusters(
    overlap: np.ndarray, sizes: np.ndarray, previous: PreviousClusters, prefix: str
) -> ClusterTransfer:
    """Label the clusters of `sizes` cells, given the `overlap` from `count_shared_cells`."""
    previous_labels = previous.clusters.names
    matches = dict(zip(*_match_clusters(overlap), strict=True))
    shared_fraction = overlap.sum() / sizes.sum()
    last_number = previous.last_number
    labels = []
    names = {}
    provisional_clusters = []
    for code, counts in enumerate(overlap):
        source = previous_labels[matches.get(code, counts.argmax())]
        if code in matches:
            labels.append(source)
        else:
            last_number += 1
            labels.append(f"{prefix} {last_number}")
        # A part that split off keeps the name. A new population has too few shared cells for that.
        is_part = counts.max() > shared_fraction * sizes[code] / 2
        if source in previous.names and (code in matches or is_part):
            names[labels[-1]] = previous.names[source]
        # Markers may name a part anew: it can be a type that the whole cluster had concealed.
        if code not in matches and source not in previous.corrected_clusters:
            provisional_clusters.append(labels[-1])

    previous_sizes = dict(zip(previous_labels, previous.clusters.sizes, strict=True))
    details = {
        "last_number": last_number,
        "previous_sizes": {
            label: previous_sizes[label] for label in sort_naturally(previous_sizes)
        },
        "provisional_clusters": provisional_clusters,
        "previous_names": previous.names,
        "shared_cells": [
            [previous_labels[column], labels[row], overlap[row, column]]
            for row, column in np.argwhere(overlap)
        ],
    }
    return ClusterTransfer(labels, names, details)


def _list_by_priority(previous: Any) -> list[Clustering]:
    """List the clusterings of `previous`: named ones first, and then the latest first."""
    if not isinstance(previous, AnnData):
        raise InputError(
            f"`previous` must be an AnnData, not {type(previous).__name__}. "
            "Open a file with mnnlab.read.",
            parameter="previous",
        )
    latest_first = list_clusterings(previous)[::-1]
    return sorted(latest_first, key=lambda item: item.names_key is None)


def _match_clusters(overlap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the one-to-one matches that hold most shared cells."""
    unions = overlap.sum(axis=1, keepdims=True) + overlap.sum(axis=0) - overlap
    eligible = np.where(overlap >= _MIN_JACCARD_INDEX * unions, overlap, 0)
    rows, columns = scipy.optimize.linear_sum_assignment(eligible, maximize=True)
    is_match = eligible[rows, columns] > 0
    return rows[is_match], columns[is_match]


def _find_unrecorded_names(previous: AnnData, key: str, clusters: pd.Series) -> str | None:
    """Find names that were assigned directly, or saved without a history: one for each cluster."""
    names_key = DEFAULT_NAMES_KEYS.get(key, "annotation")
    if names_key not in previous.obs:
        return None
    names_per_cluster = read_labels(previous, names_key).groupby(clusters).nunique()
    return names_key if names_per_cluster.max() <= 1 else None

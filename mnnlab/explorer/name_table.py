"""The table of names of one clustering and its subclusters, as read from the AnnData."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from anndata import AnnData

import mnnlab
from mnnlab import InputError
from mnnlab.annotation.cluster_names import find_majority_labels, get_cluster_names, read_labels
from mnnlab.annotation.cluster_records import Clustering
from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.text import sort_naturally
from mnnlab.explorer.script import format_table
from mnnlab.explorer.state import State, suppress_warnings
from mnnlab.explorer.steps import get_group_key, get_markers

N_LISTED_MARKERS = 10


class NameRow(NamedTuple):
    cluster: str
    n_cells: int
    name: str
    """Empty if the cluster has no name of its own."""
    lineage_name: str
    """The name that a subcluster has while `name` is empty. Empty for a cluster."""


class TopMarkers(NamedTuple):
    genes: dict[str, list[str]]
    statements: list[str]


@dataclass(frozen=True)
class NameTable:
    """A clustering of all cells and its subclusterings, which share one column of names."""

    root: Clustering
    children: list[Clustering]

    @classmethod
    def list_all(cls, state: State) -> list[NameTable]:
        """List a table for each clustering of all cells, oldest first."""
        tables: list[NameTable] = []
        for clustering in state.clusterings:
            if not clustering.is_nested:
                tables.append(cls(clustering, []))
                continue
            for table in reversed(tables):
                if clustering.parent_key in [table.names_key, *(item.key for item in table.levels)]:
                    table.children.append(clustering)
                    break
        return tables

    @property
    def levels(self) -> list[Clustering]:
        return [self.root, *self.children]

    @property
    def has_names(self) -> bool:
        return any(clustering.names_key for clustering in self.levels)

    @property
    def names_key(self) -> str:
        """The column of names, which exists if `has_names`."""
        names_keys = (clustering.names_key for clustering in self.levels)
        return next(filter(None, names_keys), f"{self.root.key}_name")

    @property
    def lineage_source_key(self) -> str:
        """The column whose values can be subclustered."""
        return self.names_key if self.has_names else self.root.key

    def list_rows(self, adata: AnnData, clustering: Clustering) -> list[NameRow]:
        """List the clusters of `clustering`, which is one of `levels`."""
        clusters = read_labels(adata, get_group_key(clustering))
        names = self._get_names(adata, clustering)
        lineage_names = {}
        if clustering.is_nested:
            root_names = self._get_names(adata, self.root)
            parents = find_majority_labels(clusters, read_labels(adata, self.root.key))
            lineage_names = {key: root_names.get(value, value) for key, value in parents.items()}
        cell_counts = clusters.value_counts()
        rows = []
        for cluster in sort_naturally(cell_counts.index):
            lineage_name = lineage_names.get(cluster, "")
            name = names.get(cluster, "")
            is_default = name == (lineage_name or cluster)
            rows.append(
                NameRow(cluster, cell_counts[cluster], "" if is_default else name, lineage_name)
            )
        return rows

    def list_unsplit_lineages(self, adata: AnnData) -> list[str]:
        """List the names, or cluster numbers, with cells that are in no subcluster."""
        labels = read_labels(adata, self.lineage_source_key)
        for clustering in self.children:
            labels = labels.mask(read_labels(adata, clustering.lineage_key).notna())
        return sort_naturally(labels.dropna().unique())

    def _get_names(self, adata: AnnData, clustering: Clustering) -> dict[str, str]:
        return get_cluster_names(adata, clustering.key, self.names_key) if self.has_names else {}


def get_top_markers(state: State, clustering: Clustering) -> TopMarkers:
    """Return the strongest markers of each cluster, or of each subcluster within its lineage."""
    group_key = get_group_key(clustering)

    def find_top_markers() -> TopMarkers:
        # A single cluster or scaled values cannot be tested, but the clusters can still be named.
        with suppress(InputError), suppress_warnings():
            tests = mnnlab.find_markers(state.adata, group_key=group_key, batch_key=state.batch_key)
            strongest = mnnlab.strongest_markers(tests, N_LISTED_MARKERS)["strongest"].droplevel(1)
            statements = [
                format_table("tests", tests),
                f"top_markers[{group_key!r}] = mnnlab.strongest_markers(tests, {N_LISTED_MARKERS})",
            ]
            return TopMarkers(strongest.str.split(", ").to_dict(), statements)
        return TopMarkers({}, [])

    return state.get_or_compute(find_top_markers, "top_markers", group_key)


def get_annotation_markers(state: State, clustering: Clustering) -> dict[str, list[str]]:
    """Return the markers that last named the clusters of `clustering`."""
    steps = [step for step in state.steps if step.arguments.get("cluster_key") == clustering.key]
    return get_markers(steps)


def get_marker_scores(state: State, clustering: Clustering) -> pd.DataFrame | None:
    """Return the table of the last `annotate` of `clustering`, which no file stores."""
    markers = get_annotation_markers(state, clustering)
    if not markers:
        return None

    def score_markers() -> pd.DataFrame:
        with suppress_warnings():
            adata = make_shallow_copy(state.adata)
            return mnnlab.annotate(adata, markers=markers, cluster_key=clustering.key)

    return state.get_or_compute(score_markers, "marker_scores", clustering.key, markers)

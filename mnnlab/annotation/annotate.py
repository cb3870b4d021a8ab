"""Annotation of clusters with cell types, from marker genes."""

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.annotation.assignment import assign_cell_types
from mnnlab.annotation.cluster_names import build_names_column, get_cluster_names
from mnnlab.annotation.cluster_records import find_clustering
from mnnlab.annotation.marker_scoring import MarkerGenes
from mnnlab.annotation.markers import Markers
from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.cluster_profiles import (
    compute_expression_profiles,
    compute_group_means,
    find_run_embedding,
)
from mnnlab.data.expression import Expression
from mnnlab.data.groups import Groups
from mnnlab.data.history import record_details, record_step
from mnnlab.data.matrix_lookup import find_expression, require_writable
from mnnlab.data.obs_columns import encode_obs_column
from mnnlab.data.text import sort_naturally
from mnnlab.errors import translate_memory_errors

_MIN_EXPRESSING_FRACTION = 0.15
_MIN_EXPRESSED_LEVEL = 1 / 3


@translate_memory_errors
@record_step("input")
def annotate(
    adata: AnnData,
    *,
    markers: Markers,
    cluster_key: str = "leiden",
    key_added: str = "annotation",
    layer: str | None = None,
) -> pd.DataFrame:
    """Name each cluster that expresses the specific markers of one cell type.

    Parameters
    ----------
    adata
        AnnData with counts or log-normalised values.
    markers
        Each type's genes, by symbol or id in any letter case: `{"NK": ["GNLY", "CD3E-"]}`, where
        `CD3E-` is a negative marker. Or any table or file that `read_markers` reads or returns.
    cluster_key
        Column of `adata.obs` with the clusters.
    key_added
        Column of `adata.obs` to write. The cells of an unnamed cluster keep its label.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.

    Returns
    -------
    pandas.DataFrame
        One row per cluster, with these columns:

        - `name`: the cell type. It is missing if the markers are weak, not specific, or nearly tie.
        - `score`: the score of `best_guess`, from 0 to 1.
        - `runner_up`, `margin`: the second type, and the difference between the two scores.
        - `cells`: the number of cells.
        - `absent`: the positive markers of `best_guess` that the data lacks. A warning lists those
          of all types, and so does the dict `attrs["absent"]`.
        - `best_guess`: the type with the highest score, whether or not the cluster takes its name.
        - `unexpressed`: its markers that the data has, but the cluster hardly expresses.
        - `reason`: why the cluster has no name, or an empty string.
        - `annotation`: the label in use, in which names from `rename_clusters` take precedence.

        Also writes each cell's label to `adata.obs[key_added]`.

    Raises
    ------
    InputError
        If `cluster_key` is missing, the values are scaled, or the data has none of the markers.

    Examples
    --------
    >>> markers = {"B cell": ["MS4A1", "CD79A"], "NK cell": ["GNLY", "CD3E-"]}
    >>> clusters = mnnlab.annotate(adata, markers=markers, cluster_key="leiden")
    """
    require_writable(adata)
    clusters = encode_obs_column(adata.obs, cluster_key, "cluster_key")
    clustering = find_clustering(adata, cluster_key)
    embedding = find_run_embedding(adata, clustering.run_key if clustering else None)
    labels, table = annotate_clusters(find_expression(adata, layer), clusters, markers, embedding)
    with suppress_anndata_warnings():
        adata.obs[key_added] = build_names_column(adata, cluster_key, key_added, labels)
    table["annotation"] = pd.Series(get_cluster_names(adata, cluster_key, key_added))
    return table


def annotate_clusters(
    expression: Expression, clusters: Groups, markers: Markers, embedding: np.ndarray | None = None
) -> tuple[dict[str, str], pd.DataFrame]:
    """Return the clusters' new labels, and the table that `annotate` documents.

    The similarity of clusters is measured in `embedding`, or else in `expression`.
    """
    marker_genes = MarkerGenes.from_markers(expression, markers)
    marker_genes.warn_absent_markers()
    rows = np.flatnonzero(clusters.codes >= 0)
    levels = marker_genes.compute_levels(
        marker_genes.read_values(expression)[rows], clusters.codes[rows], _MIN_EXPRESSING_FRACTION
    )
    if embedding is None:
        profiles = compute_expression_profiles(expression, clusters.codes)
    else:
        profiles = compute_group_means(embedding[rows], clusters.codes[rows])
    table = assign_cell_types(levels, marker_genes.present_fractions, profiles, clusters.sizes)

    symbols = expression.symbols
    absent_genes = []
    unexpressed_genes = []
    for code, best_guess in table["best_guess"].items():
        absent_genes.append(", ".join(marker_genes.absent.get(best_guess, [])))
        columns = marker_genes.columns.get(best_guess, np.empty(0, int))
        if len(columns):
            columns = columns[levels.positive[best_guess][code] < _MIN_EXPRESSED_LEVEL]
        unexpressed_genes.append(", ".join(symbols[columns]))
    table.insert(4, "cells", clusters.sizes)
    table.insert(5, "absent", absent_genes)
    table.insert(7, "unexpressed", unexpressed_genes)
    table.index = pd.Index(clusters.names, name="cluster")

    labels = _list_labels(table["name"], marker_genes.type_names)
    table = table.loc[sort_naturally(clusters.names)]
    table.attrs["absent"] = {name: genes for name, genes in marker_genes.absent.items() if genes}
    record_details(
        n_types=len(marker_genes.type_names),
        n_clusters=len(table),
        n_unnamed=int(table["name"].isna().sum()),
        markers=marker_genes.genes,
    )
    return labels, table


def _list_labels(names: pd.Series, type_names: list[str]) -> dict[str, str]:
    """Map the named clusters to their types, in the order of `type_names`.

    An unnamed cluster whose own label is among `type_names` gets a suffix, so that it is distinct.
    """
    labels = dict(sorted(names.dropna().items(), key=lambda item: type_names.index(item[1])))
    unnamed_clusters = names.index[names.isna()].intersection(type_names)
    return labels | {cluster: f"{cluster} (unnamed)" for cluster in unnamed_clusters}

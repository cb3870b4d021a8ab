"""The name, direction and meaning of every metric."""

from collections.abc import Container, Mapping, Sequence
from math import isnan
from typing import NamedTuple

from mnnlab.errors import build_unknown_name_error


class Metric(NamedTuple):
    """How a metric is presented, and which inputs it applies to."""

    title: str
    family: str
    meaning: str
    higher_is_better: bool = True
    needs_labels: bool = True
    works_on_graph: bool = False


METRICS = {
    "scib_total": Metric("Overall score", "Summary", "0.6 × biology kept + 0.4 × batch removed"),
    "scib_bio": Metric("Biology kept", "Summary", "Mean of the five scIB measures of biology"),
    "scib_batch": Metric(
        "Batch removed", "Summary", "Mean of the scIB measures of batch", needs_labels=False
    ),
    "ilisi": Metric("iLISI", "Batch", "Variety of batches around a cell", needs_labels=False),
    "kbet": Metric(
        "kBET",
        "Batch",
        "Neighbourhoods with the expected mix",
        needs_labels=False,
        works_on_graph=True,
    ),
    "bras": Metric("BRAS", "Batch", "Overlap of batches within each type", needs_labels=False),
    "pcr_comparison": Metric(
        "PC regression", "Batch", "Share of batch variance removed", needs_labels=False
    ),
    "graph_connectivity": Metric(
        "Graph connectivity", "Batch", "Types stay whole", works_on_graph=True
    ),
    "clisi": Metric("cLISI", "Biology", "A cell's neighbours are of one type"),
    "nmi": Metric("NMI", "Biology", "k-means clusters carry the type labels' information"),
    "ari": Metric("ARI", "Biology", "k-means clusters match the types"),
    "silhouette_label": Metric("Type silhouette", "Biology", "Types are compact and apart"),
    "isolated_labels": Metric("Isolated types", "Biology", "So are the types in fewest batches"),
    "batch_entropy": Metric(
        "Batch entropy",
        "Papers",
        "Mix of batches among 20 neighbours",
        needs_labels=False,
        works_on_graph=True,
    ),
    "type_entropy": Metric(
        "Type entropy",
        "Papers",
        "Mix of types among 20 neighbours",
        higher_is_better=False,
        works_on_graph=True,
    ),
    "ari_f1": Metric("ARI F1", "Papers", "Clusters follow types and not batches"),
    "asw_f1": Metric("ASW F1", "Papers", "Silhouettes are high by type and low by batch"),
    "ari_batch": Metric(
        "Batch ARI",
        "Papers",
        "k-means clusters match batches",
        higher_is_better=False,
        needs_labels=False,
    ),
    "asw_batch": Metric(
        "Batch silhouette",
        "Papers",
        "Batches lie apart",
        higher_is_better=False,
        needs_labels=False,
    ),
    "manova_f": Metric(
        "MANOVA F",
        "Papers",
        "Shift between batches within types, on 10 PCs",
        higher_is_better=False,
        needs_labels=False,
    ),
}
# The three summary metrics, computed with pseudo-labels in place of cell types.
LABEL_FREE = {
    "label_free_total": Metric(
        "Label-free score", "Summary", "0.6 × biology + 0.4 × batch, as below"
    ),
    "label_free_bio": Metric(
        "Label-free biology", "Summary", "Each batch's populations stay whole and apart"
    ),
    "label_free_batch": Metric(
        "Label-free batch", "Summary", "Batches mix within shared populations"
    ),
}
ALL_METRICS = LABEL_FREE | METRICS
HELD_OUT_SUFFIX = "_held_out"  # marks a metric of the cells whose labels were withheld
BIO_METRICS = [name for name, metric in METRICS.items() if metric.family == "Biology"]
BATCH_METRICS = [name for name, metric in METRICS.items() if metric.family == "Batch"]


def explain_missing_metric(name: str, row: Mapping[str, float]) -> str:
    """Return the reason why the metric `name` is NaN in `row` of a score table."""
    if isnan(row["ilisi"]) and not METRICS[name].works_on_graph:
        return "needs an embedding; this method gives only a graph"
    if "label_free_total" in row and METRICS[name].needs_labels:
        return "needs cell-type labels"
    return "needs two or more types, with enough cells shared between batches"


def get_summary_metrics(columns: Container[str]) -> list[str]:
    """Return the names of the overall, biology and batch scores for a table with `columns`."""
    metrics = LABEL_FREE if "label_free_total" in columns else METRICS
    return list(metrics)[:3]


def select_metrics(columns: Container[str], names: str | Sequence[str] | None) -> list[str]:
    """Return the `names` that are in `columns`: by default all metrics, the overall score first."""
    if isinstance(names, str):
        names = [names]
    if not names:
        names = list(dict.fromkeys([*get_summary_metrics(columns), *METRICS]))
    for name in names:
        if name not in ALL_METRICS:
            raise build_unknown_name_error("metric", name, ALL_METRICS)
    return [name for name in names if name in columns]

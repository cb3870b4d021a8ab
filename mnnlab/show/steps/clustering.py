"""Sentences on graphs, UMAPs, clusters and their names."""

from mnnlab.data.history import Step
from mnnlab.show.steps.references import References, format_count, join_phrases

_LEIDEN = "Traag, Waltman and van Eck (2019), Scientific Reports 9, 5233."
_UMAP = "McInnes, Healy and Melville (2018), arXiv 1802.03426."


def describe_neighbors(step: Step, references: References) -> str:
    return f"A graph of each cell's {step.arguments['k']} nearest neighbours was computed."


def describe_umap(step: Step, references: References) -> str:
    text = f"Cells were drawn with mnnlab's implementation of UMAP {references.cite(_UMAP)}"
    if "embedded_cells" in step.details:
        text += (
            f"; a sample of about {step.details['embedded_cells']:,} was embedded, and the rest "
            "were placed among their neighbours"
        )
    return f"{text}."


def describe_clustering(step: Step, references: References) -> str:
    arguments = step.arguments
    subject = "Cells were clustered"
    if arguments["within"]:
        (lineage,) = arguments["within"].values()
        names = map(str, lineage if isinstance(lineage, list) else [lineage])
        subject = f"The cells of {join_phrases(names)} were integrated again and clustered"
    graph = f"the graph {arguments['graph']}" if arguments["graph"] else "a shared-neighbour graph"
    text = (
        f"{subject} with the Leiden algorithm {references.cite(_LEIDEN)} on {graph}, with "
        f"multilevel coarsening, at resolution {arguments['resolution']:g}"
    )
    if "n_clusters" in step.details:
        text += f", which gave {format_count(step.details['n_clusters'], 'cluster')}"
    if arguments.get("previous"):
        text += (
            ". Clusters were matched one to one with those of an earlier analysis by their shared "
            "cells, and matching clusters kept their numbers and names"
        )
    if arguments["markers"]:
        text += ". They were named from marker genes"
    return f"{text}."


def describe_annotation(step: Step, references: References) -> str:
    details = step.details
    return (
        f"Clusters were named from the marker genes of {format_count(details['n_types'], 'type')}, "
        "by the markers' mean log expression relative to the best-matching cluster, discounted for "
        f"markers that types share; {details['n_unnamed']:,} of {details['n_clusters']:,} had weak "
        "or tied evidence and kept their numbers."
    )


def describe_batch_labels(step: Step, references: References) -> str:
    return "Each batch was clustered on its own, and its clusters were labelled from marker genes."


def describe_renaming(step: Step, references: References) -> str:
    names = [f"{cluster} as {name}" for cluster, name in step.arguments["names"].items() if name]
    return f"The analyst named {join_phrases(names)}." if names else ""

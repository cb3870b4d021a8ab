"""A sentence for a methods paragraph from each kind of history step.

A describer states only what the step recorded, so it cannot cite a filter that was not applied.
"""

from collections.abc import Callable

from mnnlab.data.history import Step
from mnnlab.show.steps import clustering, integration, quality_control, testing
from mnnlab.show.steps.references import References

DESCRIBERS: dict[str, Callable[[Step, References], str]] = {
    "read": quality_control.describe_reading,
    "quality": quality_control.describe_quality,
    "filter_cells": quality_control.describe_filtering,
    "integrate": integration.describe_integration,
    "score": integration.describe_scoring,
    "map_query": integration.describe_mapping,
    "neighbours": clustering.describe_neighbors,
    "umap": clustering.describe_umap,
    "cluster": clustering.describe_clustering,
    "annotate": clustering.describe_annotation,
    "harmonise_labels": clustering.describe_batch_labels,
    "rename_clusters": clustering.describe_renaming,
    "find_markers": testing.describe_marker_test,
    "compare_degs": testing.describe_deg_comparison,
    "conserved_markers": testing.describe_conserved_markers,
    "compare_conditions": testing.describe_condition_test,
    "compare_composition": testing.describe_composition_test,
    "enrich_ranked": testing.describe_ranked_enrichment,
}

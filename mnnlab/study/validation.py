"""Validate a data set against its settings before any notebook starts."""

from pathlib import Path

from anndata import AnnData

from mnnlab.annotation.cluster_records import get_lineage_key
from mnnlab.annotation.marker_scoring import MarkerGenes
from mnnlab.conditions.model import diagnose_design
from mnnlab.conditions.pseudobulk import find_raw_counts
from mnnlab.conditions.samples import resolve_sample_design
from mnnlab.data.features import find_genes, get_gene_identifiers
from mnnlab.data.groups import REST_GROUP
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.data.obs_columns import (
    encode_design,
    encode_labels,
    encode_obs_column,
    encode_protected_column,
)
from mnnlab.data.text import sort_naturally
from mnnlab.errors import InputError, build_unknown_name_error
from mnnlab.io.read import read
from mnnlab.markers.enrichment import read_gene_sets
from mnnlab.schema import PRECOMPUTED_PREFIX
from mnnlab.study.settings import DataSettings, unwrap_single_item
from mnnlab.study.study import DatasetSpec
from mnnlab.tools.previous_clusters import PreviousClusters
from mnnlab.tools.shared_cells import iter_cell_pairings

_SAMPLE_DESIGN_SETTINGS = {
    "sample_key",
    "condition_key",
    "covariates",
    "batch_key",
    "control",
    "interaction_key",
}


def validate_dataset(adata: AnnData, dataset: DatasetSpec, gene_sets: str | Path | None) -> None:
    """Raise `InputError` if the settings of `dataset`, or `gene_sets`, do not fit `adata`."""
    settings = dataset.settings
    var_tables = [adata.var, adata.raw.var] if adata.raw else [adata.var]
    gene_names: list[str] = []
    for var in var_tables:
        for identifiers in get_gene_identifiers(var).values():
            gene_names.extend(identifiers)
    if settings.reference:
        _validate_mapping(adata, settings)
    else:
        _validate_sample_design(adata, settings)
        _validate_obs_columns(adata, settings)
    _validate_embedding_keys(adata, dataset)
    previous_labels = _validate_previous(adata, settings) if settings.previous else ()
    _validate_cluster_names(adata, dataset, previous_labels)
    if not settings.template:  # a custom template may add columns
        for name in settings.colour_by:
            if name not in adata.obs and all(find_genes(var, [name])[0] < 0 for var in var_tables):
                raise build_unknown_name_error("column or gene", name, {*adata.obs, *gene_names})
    if settings.markers:
        MarkerGenes.from_markers(find_expression(adata, settings.layer), settings.markers)
    if gene_sets:
        read_gene_sets(gene_sets, genes=gene_names)


def _validate_embedding_keys(adata: AnnData, dataset: DatasetSpec) -> None:
    precomputed_keys = [
        variant.method.removeprefix(PRECOMPUTED_PREFIX)
        for variant in dataset.variants
        if variant.method.startswith(PRECOMPUTED_PREFIX)
    ]
    for key in [*precomputed_keys, dataset.settings.use_rep]:
        if key and key not in adata.obsm:
            raise build_unknown_name_error("embedding (obsm key)", key, adata.obsm)


def _validate_previous(adata: AnnData, settings: DataSettings) -> tuple[str, ...]:
    """Verify that `previous` has clusters and shares cells with `adata`, and return its labels."""
    previous_adata = read(str(settings.previous), backed="auto")
    previous = PreviousClusters.from_anndata(previous_adata, "mnnlab_cluster")
    pairings = iter_cell_pairings(adata, previous_adata, settings.sample_key or settings.batch_key)
    if not any((rows >= 0).any() for rows in pairings):
        raise InputError(
            f"previous={Path(str(settings.previous)).name!r} has none of these cells. Name an "
            "earlier analysis of this study, or map onto other cells with `reference`.",
            parameter="previous",
        )
    return previous.clusters.names


def _validate_cluster_names(
    adata: AnnData, dataset: DatasetSpec, previous_labels: tuple[str, ...]
) -> None:
    """Verify that each key of `cluster_names` is a stored cluster, or has the form of a new one."""
    settings = dataset.settings
    resumed = dataset.resume_parameters[0] if dataset.resume_parameters else {}
    labels = set(previous_labels)
    prefixes = [" + ".join(settings.subcluster)] if settings.subcluster else []
    if "cluster_key" in resumed:
        for key in (resumed["cluster_key"], *map(get_lineage_key, resumed["subcluster_keys"])):
            labels.update(encode_obs_column(adata.obs, key, "cluster_key").names)
    else:
        prefixes.append("cluster")
    for cluster in settings.cluster_names:
        prefix, _, number = cluster.rpartition(" ")
        if cluster not in labels and not (prefix in prefixes and number.isdecimal()):
            examples = [*sort_naturally(labels), *(f"{prefix} 1" for prefix in prefixes)]
            error = build_unknown_name_error("cluster", cluster, examples)
            raise InputError(f"cluster_names is not valid. {error}", parameter="cluster_names")


def _validate_sample_design(adata: AnnData, settings: DataSettings) -> None:
    if not (settings.sample_key and settings.condition_key):
        return
    design_settings = settings.model_dump(include=_SAMPLE_DESIGN_SETTINGS)
    sample_design = resolve_sample_design(adata, contrast=settings.conditions, **design_settings)
    diagnose_design(sample_design)
    find_raw_counts(adata, settings.layer, sample_design.replicates)


def _validate_obs_columns(adata: AnnData, settings: DataSettings) -> None:
    integration_keys = settings.integration_batch_key or settings.sample_key or settings.batch_key
    batch_key = unwrap_single_item(integration_keys)
    for key in settings.integration_batch_key:
        encode_obs_column(adata.obs, key, "integration_batch_key")
    design = encode_design(adata.obs, batch_key, settings.label_key)
    if len(design.batches) < 2:
        raise InputError(f"batch_key={batch_key!r} has only one batch. Name another column.")
    encode_protected_column(adata.obs, settings.protect_key, design.batches)
    if settings.condition_key:
        encode_obs_column(adata.obs, settings.condition_key, "condition_key")
    if design.labels and settings.deg_groups == "labels" and not settings.cluster_names:
        contrast_groups = {name for contrast in settings.contrasts or [] for name in contrast}
        for name in contrast_groups - {REST_GROUP}:
            design.labels.get_code(name, "cell type")


def _validate_mapping(query: AnnData, settings: DataSettings) -> None:
    from mnnlab.mapping.map_query import mappable_run
    from mnnlab.mapping.shared_genes import MatchedGenes, find_gene_panel

    reference = mappable_run(read(str(settings.reference), backed="auto"), None)
    if settings.label_key:
        encode_labels(reference.adata.obs, settings.label_key)
    if settings.batch_key:
        encode_design(query.obs, settings.batch_key)
    if reference.fit.variable_genes:
        expression = find_expression(query, settings.layer)
        find_gene_panel(MatchedGenes.from_expression(expression, reference), reference)

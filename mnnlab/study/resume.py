"""Find the steps of an analysed AnnData that its reports reuse, unless settings differ."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from anndata import AnnData

from mnnlab.annotation.cluster_names import find_edited_names
from mnnlab.annotation.cluster_records import Clustering, list_clusterings
from mnnlab.data.history import load_steps
from mnnlab.data.runs import RunRecord
from mnnlab.data.text import to_key_list
from mnnlab.errors import MnnlabError
from mnnlab.io.paths import is_store
from mnnlab.io.read import read
from mnnlab.methods.registry import find_method
from mnnlab.preprocess.thresholds import Thresholds
from mnnlab.results.result import Result
from mnnlab.study.settings import DataSettings, MethodVariant, expand_methods
from mnnlab.study.study import DatasetSpec
from mnnlab.tools.previous_clusters import PreviousClusters

# A template that lacks one of these, such as a copy from an earlier version, computes every step.
RESUME_PARAMETERS = ("run_key", "cluster_key", "annotation_key", "subcluster_keys")
_RUN_SETTINGS = ("protect_key", "layer", "use_rep", "rng")


def resume_dataset(dataset: DatasetSpec) -> DatasetSpec:
    """Add to `dataset` the template parameters that name the results which its data has."""
    settings = dataset.settings
    if not dataset.templates["method"].defaults.keys() >= set(RESUME_PARAMETERS):
        return dataset
    common_parameters = _get_previous_resolution(settings)
    adata = _read_store(settings.data[0]) if len(settings.data) == 1 else None
    steps = load_steps(adata) if adata is not None else []
    qc_parameters = _resume_quality_control(adata, settings) if steps else None
    if adata is None or qc_parameters is None:
        return replace(dataset, resume_parameters=[common_parameters] * len(dataset.variants))

    common_parameters |= qc_parameters
    runs = _list_reusable_runs(adata, settings)
    variants = dataset.variants
    if runs and not dataset.has_explicit_methods:
        variants = [runs[0][0]]
    parameters = []
    for variant in variants:
        run = next((run for run_variant, run in runs if run_variant == variant), None)
        parameters.append(common_parameters | (_resume_run(adata, run, settings) if run else {}))
    return replace(dataset, variants=variants, resume_parameters=parameters)


def _read_store(path: str) -> AnnData | None:
    with suppress(MnnlabError):  # validation reports it, with the name of the data set
        if is_store(Path(path)):
            return read(path, backed=True)
    return None


def _get_previous_resolution(settings: DataSettings) -> dict[str, Any]:
    """Default to the resolution of `previous`, since another would split or merge its clusters."""
    previous = _read_store(settings.previous) if settings.previous else None
    if previous is None or settings.resolution:
        return {}
    clusterings = [item for item in list_clusterings(previous) if item.parent_key is None]
    return {"resolution": clusterings[-1].resolution} if clusterings else {}


def _resume_quality_control(adata: AnnData, settings: DataSettings) -> dict[str, Any] | None:
    """Return the parameters that skip a filter already applied, or `None` if `qc` is a new one."""
    applied = [
        Thresholds(**{name: record["arguments"].get(name) for name in Thresholds.model_fields})
        for step in load_steps(adata)
        if step.name == "filter_cells"
        for record in step.details["quality"]["steps"]
    ]
    applied_limits = [_get_limits(thresholds) for thresholds in applied]
    if (limits := _get_limits(settings.qc)) and limits not in applied_limits:
        return None
    # Applied again, limits in MADs and doublet calls would remove further cells.
    parameters: dict[str, Any] = {"qc": {}} if limits else {}
    if any(item.get("doublets") for item in applied_limits):
        parameters["find_doublets"] = False
    return parameters


def _get_limits(thresholds: Thresholds) -> dict[str, Any]:
    """Return the `thresholds` that remove cells."""
    values = thresholds.model_dump(exclude_defaults=True, exclude={"mito_genes"})
    return {name: value for name, value in values.items() if value != "mark"}


def _list_reusable_runs(
    adata: AnnData, settings: DataSettings
) -> list[tuple[MethodVariant, RunRecord]]:
    """List the runs that agree with `settings`: those with clusters first, then the latest."""
    stored_runs = RunRecord.load_all(adata)
    clustered_keys = [item.run_key for item in list_clusterings(adata) if not item.is_nested]
    corrected_keys = [key for key, run in stored_runs.items() if run.method != "uncorrected"]
    runs = []
    for key in dict.fromkeys(reversed([*corrected_keys, *clustered_keys])):
        with suppress(MnnlabError):  # the embedding was deleted, or its method is not registered
            run = Result(adata, key).run
            option_names = find_method(run.method).options.model_fields.keys() & run.settings
            options = {name: run.settings[name] for name in option_names}
            if not run.is_outdated(adata) and _has_requested_inputs(adata, run, settings):
                runs.append((expand_methods({run.method: options})[0], run))
    return runs


def _has_requested_inputs(adata: AnnData, run: RunRecord, settings: DataSettings) -> bool:
    if run.inputs.batch_key is None:  # another tool's embedding
        return True
    batch_keys = to_key_list(run.inputs.batch_key)
    requested_keys = settings.integration_batch_key if settings.sample_key else settings.batch_key
    if not set(batch_keys) <= set(adata.obs) or set(requested_keys or batch_keys) != set(
        batch_keys
    ):
        return False
    names = [*_RUN_SETTINGS, "label_key"] if run.inputs.label_key else _RUN_SETTINGS
    explicit_names = settings.model_fields_set.intersection(names)
    return all(getattr(settings, name) == run.parameters.get(name) for name in explicit_names)


def _resume_run(adata: AnnData, run: RunRecord, settings: DataSettings) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    if run.inputs.batch_key is not None:
        names = [name for name in (*_RUN_SETTINGS, "label_key") if name in run.parameters]
        parameters = {name: run.parameters[name] for name in names} | {"run_key": run.key}
        if settings.sample_key:
            parameters["integration_batch_key"] = run.inputs.batch_key
    if settings.previous:
        return parameters
    clusterings = [item for item in list_clusterings(adata) if item.run_key == run.key]
    candidates = [
        clustering
        for clustering in reversed(clusterings)
        if not clustering.is_nested
        and settings.resolution in (None, clustering.resolution)
        and adata.obs[clustering.key].notna().all()
    ]
    if not candidates:
        return parameters
    # Named clusters are the ones that the user chose, even if another resolution was tried later.
    clustering = max(candidates, key=lambda item: item.names_key is not None)
    subclusterings = [
        item
        for item in clusterings[clusterings.index(clustering) + 1 :]
        if item.is_nested and _is_requested_lineage(adata, item, settings)
    ]
    return parameters | _resume_clusters(adata, clustering, subclusterings, settings)


def _is_requested_lineage(adata: AnnData, clustering: Clustering, settings: DataSettings) -> bool:
    is_stored = clustering.lineage_key in adata.obs and clustering.embedding_key in adata.obsm
    return is_stored and set(settings.subcluster or clustering.lineage) == set(clustering.lineage)


def _resume_clusters(
    adata: AnnData, clustering: Clustering, subclusterings: list[Clustering], settings: DataSettings
) -> dict[str, Any]:
    names_keys = [PreviousClusters.from_anndata(adata, clustering.key).names_key]
    names_keys += [item.names_key for item in subclusterings]
    names_key = next(filter(None, names_keys), None)
    parameters: dict[str, Any] = {
        "cluster_key": clustering.key,
        "annotation_key": names_key,
        "subcluster_keys": [item.key for item in subclusterings],
    }
    if names_key and settings.markers:
        # `annotate` keeps the corrections in the history, but not those made directly in `obs`.
        edited_names = find_edited_names(adata, clustering.key, names_key)
        parameters["cluster_names"] = edited_names | settings.cluster_names
    return parameters

"""Turn each data set of a study into jobs, and prepare their input."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from mnnlab.core.digest import compute_digest
from mnnlab.data.memory import GIB
from mnnlab.data.redaction import strip_directories
from mnnlab.errors import InputError
from mnnlab.io.discovery import find_matrix_files, list_source_paths
from mnnlab.io.formats import estimate_matrix_bytes
from mnnlab.io.layouts import exclude_by_layout, exclude_counterparts
from mnnlab.io.paths import derive_unique_names, is_store
from mnnlab.io.read import read
from mnnlab.io.store import to_storable_name, write_store
from mnnlab.markers.enrichment import resolve_gene_set_file
from mnnlab.methods.registry import METHODS
from mnnlab.study.external_methods import get_external_source, make_registration_code
from mnnlab.study.job import Job
from mnnlab.study.output_directory import (
    LATEST_FILE,
    SHARED_DIRECTORY,
    release_unused_directory,
    reserve_directory,
    write_record,
)
from mnnlab.study.ownership import compute_file_digest
from mnnlab.study.run_reader import has_saved_run
from mnnlab.study.settings import DataSettings, MethodVariant, unwrap_single_item
from mnnlab.study.study import DatasetSpec, Study
from mnnlab.study.validation import validate_dataset
from mnnlab.version import __version__

_CONVERTED_INPUT = Path(SHARED_DIRECTORY, "data.h5ad")


class DatasetSize(NamedTuple):
    """The number of cells of a data set, and the size of its matrices."""

    n_cells: int
    n_bytes: float


@dataclass(frozen=True)
class Plan:
    """The directory of one data set, and a job for each of its method variants."""

    dataset: DatasetSpec
    directory: Path
    jobs: list[Job]

    @property
    def is_comparable(self) -> bool:
        has_runs = [job.is_done and has_saved_run(job.directory) for job in self.jobs]
        return len(has_runs) > 1 and any(has_runs)

    @property
    def is_done(self) -> bool:
        if not all(job.is_done for job in self.jobs):
            return False
        return not self.is_comparable or self.make_comparison_job().is_done

    def fetch_gene_sets(self) -> None:
        """Copy a named gene set library once, on the client: Dask workers may have no network."""
        settings = self.dataset.settings
        if library_path := _get_library_path(settings, self.directory):
            library_path.parent.mkdir(exist_ok=True)
            shutil.copyfile(resolve_gene_set_file(str(settings.gene_sets)), library_path)

    def prepare_input(self) -> DatasetSize:
        """Validate the data, and convert it once for all jobs unless it is one AnnData store."""
        settings = self.dataset.settings
        is_single_store = _is_single_store(settings)
        gene_sets = _get_library_path(settings, self.directory) or settings.gene_sets
        try:
            adata = read(settings.data, backed=is_single_store, **settings.read_options)
            validate_dataset(adata, self.dataset, gene_sets)
        except InputError as error:
            raise InputError(f"{self.dataset.name}: {error}") from error
        if is_single_store:
            path = Path(settings.data[0])
        else:
            path = self.directory / _CONVERTED_INPUT
            write_store(adata, path)
        return DatasetSize(adata.n_obs, estimate_matrix_bytes(path))

    def estimate_memory(self, size: DatasetSize) -> float:
        """Return a conservative estimate of the peak memory of one job, in bytes."""
        methods = [METHODS[variant.method] for variant in self.dataset.variants]
        bytes_per_cell = max(method.bytes_per_cell for method in methods)
        return 2 * GIB + 2.5 * size.n_bytes + 2 * bytes_per_cell * size.n_cells

    def make_comparison_job(self) -> Job:
        """Make the job that compares the outputs of `jobs` in their current state."""
        settings = self.dataset.settings
        template = self.dataset.templates["comparison"]
        runs = {"runs": [str(job.directory) for job in self.jobs]}
        parameters = template.filter_parameters(_get_explicit_parameters(settings) | runs)
        redacted_parameters = strip_directories(parameters)
        job_states = [
            (job.input_digest, job.failure_reason, job.status.get("seconds")) for job in self.jobs
        ]
        shared_paths = _get_shared_paths(settings, self.directory)
        return replace(
            self.jobs[0],
            template=template,
            parameters=parameters | template.filter_parameters(shared_paths),
            redacted_parameters=redacted_parameters,
            directory=self.directory,
            name="comparison",
            title=f"{self.dataset.name}: methods compared",
            input_digest=compute_digest(job_states, redacted_parameters, template.content),
            setup_code="".join(job.setup_code for job in self.jobs),
            has_shared_viewer=False,
        )

    def remove_temporary_directories(self) -> None:
        """Remove the shared directory, and the reserved directories that were not used."""
        shutil.rmtree(self.directory / SHARED_DIRECTORY, ignore_errors=True)
        for job in self.jobs:
            release_unused_directory(job.directory)
        release_unused_directory(self.directory)

    def mark_as_latest(self) -> None:
        """Record the jobs that the index ranks. It lists other reports as earlier runs."""
        input_digests = [job.input_digest for job in self.jobs]
        if self.is_comparable:
            input_digests.append(self.make_comparison_job().input_digest)
        run_names = [job.directory.name for job in self.jobs]
        write_record(self.directory / LATEST_FILE, {"inputs": input_digests, "runs": run_names})


def list_input_paths(dataset: DatasetSpec) -> list[Path]:
    """List the files and directories that the reports of `dataset` read."""
    settings = dataset.settings
    candidates = [*settings.data, *settings.metadata, settings.gene_sets, settings.reference]
    candidates.append(settings.previous)
    if isinstance(settings.markers, str):
        candidates.append(settings.markers)
    return [Path(path) for path in candidates if path and Path(path).is_absolute()]


def plan_dataset(dataset: DatasetSpec, study: Study, content_digests: Mapping[Path, str]) -> Plan:
    """Reserve directories and make jobs for `dataset`. `content_digests` covers its input paths."""
    settings = dataset.settings
    template = dataset.templates["method"]
    # An explicit name identifies the data set; otherwise its resolved paths do.
    identity = settings.name or [str(Path(path).resolve()) for path in settings.data]
    directory = reserve_directory(study.output_directory, dataset.name, compute_digest(identity))
    input_paths = list_input_paths(dataset)
    common_parameters = template.filter_parameters(_get_explicit_parameters(settings))
    # Sample names derive from paths, and a custom template may not declare the options of `read`.
    sample_names = derive_unique_names([Path(path) for path in settings.data])
    data_digest = compute_digest(
        strip_directories(common_parameters),
        (sample_names, strip_directories(settings.read_options)),
        [content_digests[path] for path in input_paths],
    )
    overrides = _get_shared_paths(settings, directory)
    if not _is_single_store(settings):
        overrides |= {
            "data": str(directory / _CONVERTED_INPUT),
            "metadata": None,
            "metadata_key": None,
        }
    has_shared_viewer = _has_shared_viewer(dataset)
    if has_shared_viewer:
        overrides["viewer"] = False

    jobs = []
    for variant, resume_parameters in zip_longest(dataset.variants, dataset.resume_parameters):
        if variant.options:
            template.require_parameters(["options"])
        method_parameters = {"method": variant.method, "options": variant.options}
        method_parameters |= resume_parameters or {}
        parameters = common_parameters | template.filter_parameters(method_parameters)
        redacted_parameters = strip_directories(parameters)
        if not _is_single_store(settings):
            parameters = convert_to_storable_keys(parameters)
        source = get_external_source(variant.method)
        name = _get_report_name(settings, variant)
        job = Job(
            template=template,
            parameters=parameters | template.filter_parameters(overrides),
            redacted_parameters=redacted_parameters,
            directory=_reserve_report_directory(directory, name, variant, input_paths),
            name=name,
            title=f"{dataset.name}: {name}",
            input_digest=compute_digest(
                data_digest, redacted_parameters, __version__, template.content, source
            ),
            timeout=study.timeout,
            working_directory=study.base_directory,
            setup_code=make_registration_code(variant.method),
            has_shared_viewer=has_shared_viewer,
        )
        jobs.append(job)
    return Plan(dataset, directory, jobs)


def convert_to_storable_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with its column names as they are spelled in a written `.h5ad` file."""
    converted = dict(settings)
    for name, value in settings.items():
        if value and (name.endswith("_key") or name == "covariates"):
            columns = value if isinstance(value, list) else [value]
            converted[name] = unwrap_single_item([to_storable_name(column) for column in columns])
    return converted


def compute_content_digest(path: Path) -> str:
    """Compute a digest of the names and contents of every file that `read(path)` may open."""
    matrices = find_matrix_files(path)
    if path.is_dir():
        exclude_by_layout(matrices)
        exclude_counterparts(matrices)
    files = {file for matrix in matrices if matrix.is_used for file in list_source_paths(matrix)}
    names = [matrix.relative_path.as_posix() for matrix in matrices]
    contents = [(os.path.relpath(file, path), compute_file_digest(file)) for file in sorted(files)]
    return compute_digest(names, contents)


def _has_shared_viewer(dataset: DatasetSpec) -> bool:
    """Return whether the comparison writes one viewer of all methods, instead of one for each."""
    settings = dataset.settings
    is_compared = len(dataset.variants) > 1 and settings.template_name == "method"
    is_supported = all("viewer" in template.defaults for template in dataset.templates.values())
    return settings.viewer and is_compared and is_supported


def _get_report_name(settings: DataSettings, variant: MethodVariant) -> str:
    if settings.template_name == "mapping":
        return "mapping"
    if settings.template_name == "conditions":
        return f"conditions-{variant.title}"
    return variant.title


def _reserve_report_directory(
    parent: Path, name: str, variant: MethodVariant, input_paths: list[Path]
) -> Path:
    directory = reserve_directory(parent, name, compute_digest(variant.method, variant.options))
    if any(path.resolve().is_relative_to(directory.resolve()) for path in input_paths):
        raise InputError(
            f"An input is inside {directory}, which this run writes to. Copy that input to another "
            "directory, or change `out`."
        )
    return directory


def _get_library_path(settings: DataSettings, directory: Path) -> Path | None:
    """Return the path of the copy of `settings.gene_sets`, if that names a library."""
    if not settings.gene_sets or Path(settings.gene_sets).is_absolute():
        return None
    return directory / SHARED_DIRECTORY / f"{settings.gene_sets}.gmt"


def _get_shared_paths(settings: DataSettings, directory: Path) -> dict[str, Any]:
    """Return the template parameters that point into the shared directory of a data set."""
    parameters = {"cache": str(directory / SHARED_DIRECTORY)}
    if library_path := _get_library_path(settings, directory):
        parameters["gene_sets"] = str(library_path)
    return parameters


def _get_explicit_parameters(settings: DataSettings) -> dict[str, Any]:
    """Return only the settings that were set, so that a template's defaults apply to the rest."""
    parameters = settings.model_dump(
        mode="json", exclude_unset=True, exclude={"template", "parameters"}
    )
    for name in ("data", "batch_key", "sample_key", "integration_batch_key"):
        if name in parameters:
            parameters[name] = unwrap_single_item(parameters[name])
    return parameters | settings.parameters


def _is_single_store(settings: DataSettings) -> bool:
    return len(settings.data) == 1 and not settings.metadata and is_store(Path(settings.data[0]))

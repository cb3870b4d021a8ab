"""`mnnlab.report` and `mnnlab.run`. Heavy imports are deferred until the settings are valid."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.io.paths import Paths
from mnnlab.io.temporary_files import create_temporary_directory
from mnnlab.study.settings import DataSettings
from mnnlab.study.study import Study, build_study, load_study

if TYPE_CHECKING:
    from anndata import AnnData


@translate_memory_errors
def report(
    data: "AnnData | Paths",  # noqa: UP037 (help in Jupyter evaluates it)
    *,
    batch_key: str | Sequence[str] | None = None,
    label_key: str | None = None,
    methods: Any = None,
    out: str | os.PathLike[str] = "reports",
    join: bool | None = None,
    scheduler: str | None = None,
    **settings: Any,
) -> Path:
    """Write an HTML report for each data set and method, and a comparison of several methods.

    A report is skipped if it is finished and its data, settings and template are unchanged.
    If `data` has been analysed with mnnlab, the report uses its quality control, run, clusters and
    names, unless a setting differs from what was done.

    Parameters
    ----------
    data
        An AnnData, or one or more paths of data files or directories. It is not modified.
    batch_key
        Column of `obs` with the batches, or a list of columns to combine. Required unless
        `sample_key` or `reference` is set.
    label_key
        Column of `obs` with cell types.
    methods
        Method names, by default that of the run in `data`, or else `"mnnet"`. A dict such as
        `{"deepmnn": {"alpha": [0.01, 0.001]}}` sets options, where a list of values defines a
        grid. `"obsm:X_scVI"` evaluates an existing embedding.
    out
        Output directory.
    join
        Whether several paths are the batches of one data set. If `None`, they are joined if none
        has the `batch_key` column, and are separate data sets otherwise.
    scheduler
        Address of a Dask scheduler. If `None`, the notebooks run on this machine.
    **settings
        Any other setting of a study file, such as `qc`, `markers` or `template`. `sample_key`
        with `condition_key` selects the conditions report, and `reference` the mapping report.
        `previous` may be a path or an AnnData.

    Returns
    -------
    Path of `index.html` in `out`.

    Raises
    ------
    InputError
        If a setting or an input is invalid. Existing reports are unchanged.
    ReportError
        If a report fails. It is raised after the other reports have finished.

    Examples
    --------
    >>> index_path = mnnlab.report("cells.h5ad", batch_key="batch", methods=["mnnet", "harmony"])
    """
    if hasattr(settings.get("markers"), "columns"):
        from mnnlab.annotation.markers import convert_to_dict

        settings["markers"] = convert_to_dict(settings["markers"])
    arguments = {"batch_key": batch_key, "label_key": label_key, "methods": methods, "out": out}
    config = _to_builtin_types(arguments | settings)
    with create_temporary_directory() as temporary_directory:
        if hasattr(config.get("previous"), "obs"):
            from mnnlab.io.store import write_store

            previous_path = Path(temporary_directory, "previous.h5ad")
            write_store(config["previous"], previous_path)
            config["previous"] = str(previous_path)
        if hasattr(data, "obs"):
            config = _write_temporary_input(data, config, Path(temporary_directory))
        elif isinstance(data, str | os.PathLike | list | tuple):
            config = _add_input_paths(data, config, join)
        else:
            raise InputError(f"`data` must be an AnnData or a path, not {type(data).__name__}.")
        return _execute_study(build_study(config, Path.cwd()), scheduler)


@translate_memory_errors
def run(study: str | os.PathLike[str], *, scheduler: str | None = None) -> Path:
    """Write the reports that a study file describes, as the command `mnnlab run` does.

    Parameters
    ----------
    study
        Path of a YAML study file. Paths in it are relative to its directory.
    scheduler
        Address of a Dask scheduler. If `None`, the notebooks run on this machine.

    Returns
    -------
    Path of `index.html` in the study's output directory.

    Raises
    ------
    InputError
        If the study file or an input is invalid. Existing reports are unchanged.
    ReportError
        If a report fails. It is raised after the other reports have finished.

    Examples
    --------
    >>> index_path = mnnlab.run("study.yml")
    """
    return _execute_study(load_study(Path(study)), scheduler)


def _execute_study(study: Study, scheduler: str | None) -> Path:
    from mnnlab.study.launcher import Launcher

    n_reports = sum(len(dataset.variants) for dataset in study.datasets)
    # The fork server starts first, so that its imports overlap with those of this process.
    with nullcontext() if scheduler else Launcher(is_concurrent=n_reports > 1) as launcher:
        from mnnlab.study.run_study import run_study

        return run_study(study, scheduler, launcher)


def _to_builtin_types(value: Any) -> Any:
    """Convert paths, tuples and NumPy values in `value` to types of YAML and papermill."""
    if isinstance(value, dict):
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _write_temporary_input(adata: Any, config: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Write `adata` to `directory` for the kernels, and return `config` with that file as input."""
    path = directory / "data.h5ad"
    path.touch()
    build_study(config | {"data": str(path)}, Path.cwd())  # validate before the slow write

    from mnnlab.io.store import write_store
    from mnnlab.study.plan import compute_content_digest, convert_to_storable_keys

    write_store(adata, path)
    # An AnnData has no file name, so its digest distinguishes it from other unnamed data sets.
    name = config.get("name") or f"{adata.n_obs}-cells-{compute_content_digest(path)[:6]}"
    return convert_to_storable_keys(config) | {"data": str(path), "name": name}


def _add_input_paths(paths: Any, config: dict[str, Any], join: bool | None) -> dict[str, Any]:
    """Return `config` with `paths` as one data set or as separate ones, according to `join`."""
    config = config | {"data": _to_builtin_types(paths)}
    settings = build_study(config, Path.cwd()).datasets[0].settings
    if len(settings.data) == 1:
        return config
    if join is None:
        join = _should_join_inputs(settings)
    return config if join else config | {"datasets": _split_into_datasets(settings)}


def _split_into_datasets(settings: DataSettings) -> list[dict[str, Any]]:
    """Make one entry of `datasets` per path in `settings.data`, with its metadata tables."""
    if len(settings.metadata) == len(settings.data):
        metadata_by_path = [[table_path] for table_path in settings.metadata]
    else:
        metadata_by_path = [settings.metadata] * len(settings.data)
    return [
        {"data": path, "metadata": metadata or None}
        for path, metadata in zip(settings.data, metadata_by_path, strict=True)
    ]


def _should_join_inputs(settings: DataSettings) -> bool:
    """Return whether no path in `settings.data` has several batches that make it a data set."""
    from mnnlab.data.anndata_utils import suppress_anndata_warnings
    from mnnlab.io.attach_metadata import attach_metadata
    from mnnlab.io.read import resolve_inputs

    key = next(iter(settings.sample_key or settings.batch_key), None)
    with suppress_anndata_warnings():
        paths = list(map(Path, settings.data))
        inputs, matches = resolve_inputs(
            paths, backed=True, may_be_separate=True, **settings.read_options
        )
        attach_metadata(matches, key or "batch")
    obs_tables = (sample.adata.obs for sample in inputs.samples)
    if any(key in obs and obs[key].nunique() > 1 for obs in obs_tables):
        return False
    # One sheet that lists the samples of several pools describes one data set.
    has_sample_sheet = any(match.sheet_row is not None for match in matches.values())
    has_pools = len({sample.matrix.root for sample in inputs.samples}) < len(inputs.samples)
    return key is None or not has_pools or (has_sample_sheet and len(settings.metadata) == 1)

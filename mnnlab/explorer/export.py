"""Export the explorer's state as an AnnData, a study file, Python code or a report."""

import os
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

import mnnlab
from mnnlab import InputError
from mnnlab.data.backed import list_backed_matrices
from mnnlab.data.history import load_steps
from mnnlab.explorer.script import format_call, format_history
from mnnlab.explorer.state import (
    FROM_MARKERS,
    UNCORRECTED,
    State,
)
from mnnlab.explorer.steps import get_variant
from mnnlab.io.atomic import write_text
from mnnlab.io.paths import find_unused_path, iter_numbered_paths
from mnnlab.study.plan import convert_to_storable_keys
from mnnlab.study.settings import MethodVariant


def write_study(state: State, directory: Path) -> Path:
    """Write a study file. Its report directory is reused only by an identical study."""
    config = _build_data_config(state, directory)
    for key in ("data", "metadata"):
        if key in config:
            config[key] = [_make_relative_path(path, directory) for path in config[key]]
    config["methods"] = [
        {variant.method: variant.options} if variant.options else variant.method
        for variant in _require_variants(state)
    ]
    for path, report_directory in zip(
        iter_numbered_paths(directory / "study.yml"),
        iter_numbered_paths(directory / "reports"),
        strict=False,
    ):
        text = yaml.safe_dump(
            config | {"out": report_directory.name}, sort_keys=False, allow_unicode=True
        )
        if _has_content(path, text) or not (path.exists() or report_directory.exists()):
            write_text(path, text)
            break
    return path


def write_data(state: State, directory: Path) -> Path:
    _require_runs(state)
    path = find_unused_path(directory / "explored.h5ad")
    mnnlab.write(state.adata, path)
    return path


def write_code(state: State, directory: Path, view_statements: Sequence[str] = ()) -> Path:
    """Write a script that reads the data, repeats its history, and ends in `view_statements`."""
    _require_runs(state)
    source = state.source
    steps = load_steps(state.adata)
    read_call = format_call(
        "read",
        [*map(str, source.files)] or [str(_write_copy(state, directory, is_analyzed=False))],
        metadata=[*map(str, source.metadata)] or None,
        backed=bool(list_backed_matrices(source.adata)),
    )
    lines = ["import mnnlab", "", f"adata = {read_call}"]
    saved_steps = [step for step in steps[: source.n_steps] if step.name != "read"]
    if saved_steps:
        lines.append("# The data already holds the results of these calls:")
        lines += [indent(statement, "# ") for statement in format_history(saved_steps)]
    lines += [*format_history(steps[source.n_steps :]), *view_statements]
    text = "\n".join(lines) + "\n"
    candidates = iter_numbered_paths(directory / "analysis.py")
    path = next(path for path in candidates if not path.exists() or _has_content(path, text))
    write_text(path, text)
    return path


def write_report(state: State, directory: Path) -> Path:
    return mnnlab.run(write_study(state, directory))


def _require_runs(state: State) -> None:
    if not state.runs:
        raise InputError("There is nothing to export yet. Run a method first.")


def _require_variants(state: State) -> list[MethodVariant]:
    """Return the methods that a study with the current labels would repeat."""
    results = filter(state.has_current_labels, state.runs.values())
    variants = [variant for variant in map(get_variant, results) if variant != UNCORRECTED]
    if not variants:
        raise InputError("There is no run with the current labels to export. Run a method first.")
    return variants


def _build_data_config(state: State, directory: Path) -> dict[str, Any]:
    """Return the study's data settings. Data that is in no file is saved to `directory`, once."""
    _require_runs(state)
    source = state.source
    config = state.design_keys | {"protect_key": state.protect_key}
    if isinstance(state.batch_key, tuple):
        config["batch_key"] = list(state.batch_key)
    is_analyzed = bool(state.clusterings)  # a report takes the QC, clusters and names from the file
    if not is_analyzed:
        config["qc"] = state.qc
        if state.label_key == FROM_MARKERS:
            config |= {"label_key": None, "markers": state.label_markers}
    config = {key: value for key, value in config.items() if value}
    if is_analyzed or not source.files:
        path = _write_copy(state, directory, is_analyzed=is_analyzed)
        return {"data": [str(path)]} | convert_to_storable_keys(config)
    paths = {"data": source.files, "metadata": source.metadata}
    return {key: [*map(str, value)] for key, value in paths.items() if value} | config


def _write_copy(state: State, directory: Path, *, is_analyzed: bool) -> Path:
    """Write the analyzed data, or the data as it was opened, unless `directory` has that copy."""
    cache_key = ("copy", directory.resolve(), is_analyzed and len(state.steps))
    path = state.get_cached(cache_key)
    if path is None or not path.exists():
        files = state.source.files
        stem = files[0].name.partition(".")[0] if files else "data"
        path = find_unused_path(directory.absolute() / f"{stem}.h5ad")
        mnnlab.write(state.adata if is_analyzed else state.source.adata, path)
        state.store_cached(path, cache_key)
    return path


def _make_relative_path(path: str, directory: Path) -> str:
    is_same_drive = Path(path).drive == directory.absolute().drive
    return Path(os.path.relpath(path, directory.resolve())).as_posix() if is_same_drive else path


def _has_content(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()

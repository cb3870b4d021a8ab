"""The history of an AnnData: one record for each public call that changed it.

Steps are stored as JSON text, since `uns` cannot hold a list of dicts. A call that only returns a
table leaves the AnnData alone, and attaches its step to the table instead.
"""

import functools
import inspect
import json
import platform
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.redaction import strip_directories
from mnnlab.data.runs import RunRecord
from mnnlab.errors import translate_memory_errors
from mnnlab.version import __version__

HISTORY_KEY = "mnnlab_history"
STEP_ATTRIBUTE = "step"
_VERSIONED_PACKAGES = ("anndata", "numpy", "pandas", "scipy", "torch")
# Saved files are shared, so the directories of these paths must not be stored.
_PATH_PARAMETERS = {"path", "metadata", "markers"}


@dataclass
class Step:
    """One public call. Its field names are stored keys."""

    name: str
    arguments: dict[str, Any]
    """Every argument but the data, with defaults filled in. Paths are reduced to their names."""
    details: dict[str, Any] = field(default_factory=dict)
    """What the call found or chose, such as the number of PCs."""
    versions: dict[str, str] = field(default_factory=dict)
    cells_before: int | None = None
    cells_after: int | None = None


_current_step: ContextVar[Step | None] = ContextVar("current_step", default=None)


def record_step[**Parameters, Output](
    target: Literal["input", "output"],
) -> Callable[[Callable[Parameters, Output]], Callable[Parameters, Output]]:
    """Decorate a public call so that it is recorded when it succeeds.

    With "input", the step goes to the history of the first argument, which the call modifies. With
    "output", it goes to the returned AnnData, or to the `attrs` of the returned table.
    """

    def decorate_function(function: Callable[Parameters, Output]) -> Callable[Parameters, Output]:
        signature = inspect.signature(function, annotation_format=Format.STRING)

        @functools.wraps(function)
        def call_and_record(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Output:
            step = Step(function.__name__, {})
            token = _current_step.set(step)
            try:
                output = function(*args, **kwargs)
                if _current_step.get() is None:  # see `discard_step`
                    return output
            finally:
                _current_step.reset(token)
            data, step.arguments = _bind_arguments(signature, args, kwargs, step.arguments)
            step.cells_before = data.n_obs if isinstance(data, AnnData) else None
            store_step(data if target == "input" else output, step)
            return output

        return call_and_record

    return decorate_function


def record_details(**details: Any) -> None:
    """Add facts that a methods paragraph needs to the step of the running public call."""
    if step := _current_step.get():
        step.details |= details


def record_arguments(**arguments: Any) -> None:
    """Replace arguments of the running public call by the values that they resolved to."""
    if step := _current_step.get():
        step.arguments |= arguments


def discard_step() -> None:
    """Leave the running public call out of the history, because it changed nothing."""
    _current_step.set(None)


def record_version(package: str) -> None:
    """Add the version of a module that the running public call uses."""
    if step := _current_step.get():
        # A module's name is not always that of its distribution.
        with suppress(PackageNotFoundError):
            module = sys.modules.get(package)
            step.versions[package] = getattr(module, "__version__", None) or version(package)


def store_step(target: AnnData | pd.DataFrame | pd.Series, step: Step) -> None:
    """Append `step` to the history of an AnnData, or attach it to a table."""
    is_anndata = isinstance(target, AnnData)
    step.cells_after = target.n_obs if is_anndata else step.cells_before
    step.versions = _get_versions() | step.versions
    record = _to_json_value(strip_directories(vars(step)))
    if not is_anndata:
        target.attrs[STEP_ATTRIBUTE] = json.dumps(record)
        return
    records = json.loads(str(target.uns.get(HISTORY_KEY, "[]")))
    with suppress_anndata_warnings():
        target.uns[HISTORY_KEY] = json.dumps([*records, record])


def load_steps(source: AnnData | pd.DataFrame | pd.Series) -> list[Step]:
    """Load the history of an AnnData, or the step that produced a table."""
    if isinstance(source, AnnData):
        return [Step(**record) for record in json.loads(str(source.uns.get(HISTORY_KEY, "[]")))]
    if STEP_ATTRIBUTE not in source.attrs:
        return []
    return [Step(**json.loads(source.attrs[STEP_ATTRIBUTE]))]


@translate_memory_errors
def get_history(adata: AnnData) -> pd.DataFrame:
    """List the mnnlab calls that made an AnnData what it is, oldest first.

    Parameters
    ----------
    adata
        Any AnnData. It is not modified.

    Returns
    -------
    DataFrame with a row for each call: its `name`, the dicts `arguments` (with defaults resolved),
    `details` (what it found or chose) and `versions`, and the counts `cells_before` and
    `cells_after`. It is empty for a file that was saved before version 0.8.

    Raises
    ------
    InputError
        If `adata` is not an AnnData.
    """
    require_anndata(adata)
    records = [asdict(step) for step in load_steps(adata)]
    table = pd.DataFrame(records, columns=list(Step.__dataclass_fields__))
    return table.astype({"cells_before": "Int64", "cells_after": "Int64"})


def _bind_arguments(
    signature: inspect.Signature,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    recorded_arguments: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """Return the call's AnnData, if its first argument gives one, and the other arguments.

    `recorded_arguments`, from `record_arguments`, replace those that were passed.
    """
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        arguments |= value if is_variadic else {name: value}
    arguments.pop("cache", None)  # it changes no result
    arguments |= recorded_arguments
    for name in _PATH_PARAMETERS & arguments.keys():
        arguments[name] = strip_directories(arguments[name], is_path=True)
    first_name, first_value = next(iter(arguments.items()))
    data = getattr(first_value, "__dict__", {}).get("adata", first_value)
    if not isinstance(data, AnnData):
        return None, arguments
    del arguments[first_name]
    if arguments.get("key", "") is None:
        is_result = data is not first_value
        latest_key = next(reversed(RunRecord.load_all(data)), None)
        arguments["key"] = first_value.key if is_result else latest_key
    return data, arguments


def _to_json_value(value: Any) -> Any:
    """Convert `value` for JSON. Data too large to store is described instead."""
    match value:
        case np.generic():
            return value.item()
        case None | str() | int() | float():
            return value
        case Mapping():
            return {str(key): _to_json_value(item) for key, item in value.items()}
        case list() | tuple() | np.ndarray() | pd.Index():
            return [_to_json_value(item) for item in value]
        case AnnData():
            return {"type": "AnnData", "n_cells": value.n_obs}
        case pd.DataFrame() | pd.Series():
            return {"type": "table", "steps": [vars(step) for step in load_steps(value)]}
    if isinstance(getattr(value, "run", None), RunRecord):
        return {"type": "Result", "n_cells": value.adata.n_obs, "key": value.key}
    return {"type": type(value).__name__}


@functools.cache
def _get_versions() -> dict[str, str]:
    versions = {"mnnlab": __version__, "python": platform.python_version()}
    return versions | {package: version(package) for package in _VERSIONED_PACKAGES}

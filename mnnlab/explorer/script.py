"""Python source for public calls, and for the steps that recorded them."""

import inspect
from annotationlib import Format
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pprint import pformat
from textwrap import indent
from typing import Any

import pandas as pd

import mnnlab
from mnnlab.data.history import Step, load_steps
from mnnlab.explorer.steps import get_quality_step

_MAX_LINE_LENGTH = 88
_INDENT = "    "


class Variable(str):
    """An argument that is written without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


ADATA = Variable("adata")


def format_call(name: str, /, *arguments: Any, **keywords: Any) -> str:
    """Format a call of `mnnlab.<name>`, without the keywords that have their default values."""
    defaults = _get_defaults(name, keywords.get("method", ""))
    prefixed_values = [("", value) for value in arguments]
    for keyword, value in keywords.items():
        if keyword not in defaults or defaults[keyword] != value:
            prefixed_values.append((f"{keyword}=", value))
    line = f"mnnlab.{name}({', '.join(prefix + repr(value) for prefix, value in prefixed_values)})"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    lines = [
        f"{prefix}{pformat(value, width=_MAX_LINE_LENGTH, compact=True, sort_dicts=False)},"
        for prefix, value in prefixed_values
    ]
    return "\n".join([f"mnnlab.{name}(", *(indent(line, _INDENT) for line in lines), ")"])


def format_step(step: Step, data: Variable = ADATA, **replaced_arguments: Any) -> str:
    """Format the call that `step` recorded. The device is left to the machine that runs it."""
    keywords = step.arguments | replaced_arguments
    keywords.pop("device", None)
    return format_call(step.name, data, **keywords)


def format_table(variable: str, table: pd.DataFrame) -> str:
    """Format the assignment to `variable` of the call that returned `table`."""
    (step,) = load_steps(table)
    return f"{variable} = {format_step(step)}"


def format_history(steps: Sequence[Step]) -> list[str]:
    """Format the statements that repeat `steps` on the variable `adata`."""
    statements = []
    for step in _merge_renames(steps):
        match step.name:
            case "filter_cells":
                statements.append(f"quality = {format_step(get_quality_step(step))}")
                statements.append(
                    f"adata = {format_call(step.name, ADATA, by=Variable('quality'))}"
                )
            case "harmonise_labels":
                column = step.details["key_added"]
                statements.append(f"adata.obs[{column!r}] = {format_step(step)}.array")
            case "annotate":
                statements.append(f"marker_scores = {format_step(step)}")
            case _:
                statements.append(format_step(step))
    return statements


def _merge_renames(steps: Sequence[Step]) -> list[Step]:
    """Merge consecutive calls of `rename_clusters` on the same columns: each name made one."""
    merged_steps: list[Step] = []
    for step in steps:
        previous = merged_steps[-1] if merged_steps else None
        is_rename = previous is not None and step.name == previous.name == "rename_clusters"
        no_names: dict[str, Any] = {"names": None}
        if previous and is_rename and step.arguments | no_names == previous.arguments | no_names:
            names = previous.arguments["names"] | step.arguments["names"]
            merged_steps[-1] = replace(step, arguments=step.arguments | {"names": names})
        else:
            merged_steps.append(step)
    return merged_steps


def _get_defaults(name: str, method: str) -> dict[str, Any]:
    """Return the defaults of `mnnlab.<name>` as a step stores them, with those of `method`."""
    signature = inspect.signature(attrgetter(name)(mnnlab), annotation_format=Format.STRING)
    defaults = {
        keyword: list(parameter.default) if parameter.default == () else parameter.default
        for keyword, parameter in signature.parameters.items()
    }
    if name == "integrate" and method in mnnlab.METHODS:
        defaults |= mnnlab.METHODS[method].options().model_dump(mode="json")
        del defaults["method"]  # named, so that the code does not depend on the default method
    return defaults

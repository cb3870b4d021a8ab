"""The `mnnlab` command: a thin layer over `mnnlab.report` and `mnnlab.run`."""

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from mnnlab.errors import InputError, MnnlabError, ReportError, build_unknown_name_error
from mnnlab.methods.registry import DEFAULT_METHOD, METHODS
from mnnlab.preprocess.thresholds import Thresholds
from mnnlab.schema import Names, split_comma_separated
from mnnlab.study.api import report, run
from mnnlab.study.settings import DataSettings, RunSettings
from mnnlab.study.template import UnparsedValue, copy_template
from mnnlab.version import __version__

_FIELDS = DataSettings.model_fields | Thresholds.model_fields | RunSettings.model_fields
# Keyword arguments of `add_argument`, for options that are not a field with a single value.
_CUSTOM_OPTIONS: dict[str, dict[str, Any]] = {
    "batch_key": {"action": "append"},
    "sample_key": {"action": "append"},
    "integration_batch_key": {"action": "append"},
    "methods": {"action": "append", "help": "Comma-separated: {methods}, or obsm:KEY."},
    "set": {
        "action": "append",
        "metavar": "METHOD.OPTION=VALUE",
        "help": "An option of a method. Several values define a grid.",
    },
    "join": {
        "action": argparse.BooleanOptionalAction,
        "help": "Treat the files as batches of one data set.",
    },
    "metadata": {"action": "extend", "nargs": "+"},
    "marker": {"action": "append", "metavar": "TYPE=GENE,GENE", "help": "A type's marker genes."},
    "contrast": {
        "action": "append",
        "nargs": 2,
        "dest": "contrasts",
        "metavar": ("A", "B"),
        "help": "Two groups to compare.",
    },
    "cluster_names": {"action": "append", "metavar": "CLUSTER=NAME"},
    "previous": {"metavar": "FILE"},
    "viewer": {"action": argparse.BooleanOptionalAction},
    "trials": {"action": argparse.BooleanOptionalAction},
    "doublets": {"action": argparse.BooleanOptionalAction, "help": "Remove likely doublets."},
    "find_doublets": {"action": argparse.BooleanOptionalAction},
    "markers": {"metavar": "TABLE"},
    "template": {"action": "append"},
    "parameter": {
        "action": "append",
        "metavar": "NAME=VALUE",
        "help": "A parameter of a custom template.",
    },
    "scheduler": {"metavar": "ADDRESS", "help": "A Dask scheduler to run the notebooks on."},
}
_LIST_OPTIONS = {
    name: {"action": "extend", "type": split_comma_separated}
    for name, field in _FIELDS.items()
    if Names in (field.annotation, *get_args(field.annotation))
}
_FIELDS_WITHOUT_OPTION = ("data", "qc", "contrasts", "parameters")  # other arguments set these
_OPTIONS = {
    name: (_LIST_OPTIONS | _CUSTOM_OPTIONS).get(name, {})
    for name in _CUSTOM_OPTIONS | _FIELDS
    if name not in _FIELDS_WITHOUT_OPTION
}
_READ_OPTIONS = ("metadata", "metadata_key", "genes_in")


class _StoreOnce(argparse.Action):
    """The action of single-valued options. argparse's default silently keeps the last value."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        previous = getattr(namespace, self.dest)
        if previous is not self.default and previous != values:
            raise InputError(
                f"{option_string} takes one value, but got {previous!r} and {values!r}. Remove one."
            )
        setattr(namespace, self.dest, values)


def program() -> int:
    """Run `main` as the entry point, saving time at import and exit."""
    gc.set_threshold(200_000)
    # If this optional package is installed, importing nbformat spends a second on building its
    # parser, for a JSON Schema format that notebooks do not use.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]
    exit_code = main()
    gc.freeze()
    return exit_code


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`. Return 0, 1 if a report failed, or 2 for invalid input."""
    try:
        options = _parse_arguments(arguments)
        command = options.pop("command")
        if command == "inspect":
            _print_inputs(options)
        else:
            print(f"Open {_run_command(command, options)}")
    except MnnlabError as error:
        _print_error(str(error))
        return 1 if isinstance(error, ReportError) else 2
    except OSError as error:
        _print_error(f"{error}. Fix that and run again; finished reports are kept.")
        return 1
    except KeyboardInterrupt:
        _print_error("interrupted. Run again to finish; finished reports are kept.")
        return 130
    return 0


def _print_error(message: str) -> None:
    print(f"mnnlab: {message}", file=sys.stderr)


def _parse_arguments(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Parse `arguments` into the options that were set, and `command`."""
    namespace, unknown_arguments = _build_parser().parse_known_args(arguments)
    if unknown_arguments:
        flag = unknown_arguments[0].partition("=")[0]
        raise build_unknown_name_error("option", flag, map(_format_flag, _OPTIONS))
    return {name: value for name, value in vars(namespace).items() if value is not None}


def _print_inputs(options: dict[str, Any]) -> None:
    from mnnlab.io.input_table import format_input_table
    from mnnlab.io.read import inspect_inputs

    batch_key = options.get("sample_key") or options.get("batch_key") or "batch"
    read_options = {name: options.get(name) for name in _READ_OPTIONS}
    table, errors = inspect_inputs(options["data"], batch_key=batch_key, **read_options)
    print(format_input_table(table))
    if errors:
        raise InputError(errors)


def _run_command(command: str, options: dict[str, Any]) -> Path:
    """Run `command`, and return the path of the file that the user should open."""
    if command == "demo":
        from mnnlab.study.demo import run_demo

        return run_demo(**options)
    if command == "run":
        return run(**options)
    if command == "template":
        return copy_template(**options)
    if command == "map" and "reference" not in options:
        if len(options["data"]) < 2:
            raise InputError("Name the new data and then the reference: mnnlab map NEW REFERENCE")
        options["reference"] = options["data"].pop()
    return report(**_convert_to_settings(options))


def _convert_to_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Group the flat command-line `options` into the keyword arguments of `report`."""
    settings = dict(options)
    if qc := {name: settings.pop(name) for name in Thresholds.model_fields if name in settings}:
        settings["qc"] = qc
    if markers := _parse_markers(settings.pop("marker", [])):
        if "markers" in settings:
            raise InputError("Give the markers either as --markers TABLE or as --marker, not both.")
        settings["markers"] = markers
    if parameters := _parse_template_parameters(settings.pop("parameter", [])):
        settings["parameters"] = parameters
    if "cluster_names" in settings:
        settings["cluster_names"] = _parse_cluster_names(settings["cluster_names"])
    if "methods" in settings or "set" in settings:
        method_lists = settings.get("methods", [DEFAULT_METHOD])
        settings["methods"] = _parse_methods(method_lists, settings.pop("set", []))
    return settings


def _parse_markers(assignments: list[str]) -> dict[str, list[str]]:
    markers: dict[str, list[str]] = {}
    for assignment in assignments:
        cell_type, genes = _split_assignment(assignment, "--marker TYPE=GENE,GENE")
        markers.setdefault(cell_type, []).extend(split_comma_separated(genes))
    return markers


def _parse_cluster_names(assignments: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for assignment in assignments:
        cluster, name = _split_assignment(assignment, "--cluster-names CLUSTER=NAME", at_first=True)
        if names.setdefault(cluster.strip(), name) != name:
            raise InputError(f"--cluster-names gives {cluster!r} two names. Remove one.")
    return names


def _parse_template_parameters(assignments: list[str]) -> dict[str, UnparsedValue]:
    parameters: dict[str, UnparsedValue] = {}
    for assignment in assignments:
        name, value = _split_assignment(assignment, "--parameter NAME=VALUE", at_first=True)
        if parameters.setdefault(name, UnparsedValue(value)) != value:
            raise InputError(f"--parameter {name} has two values. Write a list as {name}=A,B.")
    return parameters


def _parse_methods(
    method_lists: list[str], assignments: list[str]
) -> dict[str, dict[str, list[str]]]:
    """Combine the values of `--methods` and `--set` into option grids by method name."""
    names = [name.strip() for name in ",".join(method_lists).split(",")]
    grids: dict[str, dict[str, list[str]]] = {name: {} for name in names if name}
    for assignment in assignments:
        target, values = _split_assignment(assignment, "--set METHOD.OPTION=VALUE")
        method, _, option = target.rpartition(".")
        if method and method not in grids:
            raise InputError(
                f"--set {assignment} names {method!r}, which is not in --methods. Add it there."
            )
        for name in [method] if method else grids:
            grids[name].setdefault(option, []).extend(values.split(","))
    return grids


def _split_assignment(assignment: str, usage: str, at_first: bool = False) -> tuple[str, str]:
    """Split `assignment` at its last equals sign, or at its first if `at_first`."""
    name, separator, value = assignment.partition("=") if at_first else assignment.rpartition("=")
    if not separator:
        raise InputError(f"{assignment!r} has no equals sign. Write {usage}.")
    return name, value


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_command(
    subparsers: Any, name: str, summary: str, option_names: Sequence[str] = ()
) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    for option_name in option_names:
        kwargs: dict[str, Any] = {"action": _StoreOnce} | _OPTIONS[option_name]
        help_text = str(kwargs.get("help") or _FIELDS[option_name].description)
        kwargs["help"] = help_text.format(methods=", ".join(METHODS))
        parser.add_argument(_format_flag(option_name), **kwargs)
    return parser


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mnnlab", description="Remove batch effects from single cells."
    )
    parser.add_argument("--version", action="version", version=f"mnnlab {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    summary = "Compare several methods on simulated counts."
    command = _add_command(subparsers, "demo", summary, ["out"])
    command.set_defaults(out="reports/demo")

    summary = "Write a report for each data set and method."
    command = _add_command(subparsers, "report", summary, list(_OPTIONS))
    command.add_argument("data", nargs="+", help="Data files or directories.")

    summary = "List the matrices and samples that would be read."
    option_names = ["sample_key", "batch_key", *_READ_OPTIONS]
    command = _add_command(subparsers, "inspect", summary, option_names)
    command.add_argument("data", nargs="+", help="Data files or directories.")

    summary = "Map new samples onto an integrated reference."
    option_names = ["reference", "label_key", "name", "layer", "batch_key", *_READ_OPTIONS]
    option_names += ["rng", "device", "out", *Thresholds.model_fields]
    command = _add_command(subparsers, "map", summary, option_names)
    command.add_argument("data", nargs="+", help="The query files, followed by the reference.")

    summary = "Run a study file: data sets × methods × parameter grids."
    command = _add_command(subparsers, "run", summary, ["scheduler"])
    command.add_argument("study", help="A YAML file; see docs/reports.md.")

    summary = "Copy a template, to edit and pass as --template."
    command = _add_command(subparsers, "template", summary)
    command.add_argument("name", help="method, comparison, conditions or mapping.")
    command.add_argument("path", help="The new notebook, such as mine.ipynb.")
    return parser

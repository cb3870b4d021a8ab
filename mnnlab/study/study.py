"""A study: data sets × methods × parameter grids, and the YAML file that describes one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mnnlab.errors import InputError, build_unknown_name_error
from mnnlab.io.delimited import open_text
from mnnlab.io.paths import derive_unique_names, expand_paths, is_library_name, resolve_paths
from mnnlab.methods.registry import DEFAULT_METHOD, METHODS
from mnnlab.schema import validate_model
from mnnlab.study.settings import DataSettings, MethodVariant, RunSettings, expand_methods
from mnnlab.study.template import TEMPLATE_DIRECTORY, Template, UnparsedValue

_STUDY_KEYS = ("datasets", "methods", *RunSettings.model_fields, *DataSettings.model_fields)
_RESERVED_PARAMETERS = {*DataSettings.model_fields, "method", "options", "out", "cache", "runs"}


@dataclass(frozen=True)
class DatasetSpec:
    """One data set: its settings with absolute paths, its methods, and its templates by role."""

    name: str
    settings: DataSettings
    variants: list[MethodVariant]
    templates: dict[str, Template]
    has_explicit_methods: bool = False
    resume_parameters: list[dict[str, Any]] = field(default_factory=list)
    """For each variant, the parameters that make its report reuse earlier results."""


@dataclass(frozen=True)
class Study:
    """A validated study. Relative paths in its notebooks start at `base_directory`."""

    datasets: list[DatasetSpec]
    output_directory: Path
    timeout: float
    base_directory: Path


def load_study(path: Path) -> Study:
    """Read and validate the study file at `path`. Paths in it are relative to its directory."""
    try:
        with open_text(resolve_paths(path)[0]) as stream:
            config = yaml.load(stream, _StringLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path.name}, line {mark.line + 1}" if mark else path.name
        raise InputError(
            f"{location}: {getattr(error, 'problem', error)}. "
            "Indent with spaces, give each setting once, and put single quotes around text "
            "that contains a colon or a backslash."
        ) from error
    if not isinstance(config, dict):
        raise InputError(
            f"{path.name} contains no settings. It needs lines such as 'data: file.h5ad'."
        )
    return build_study(config, path.parent)


def build_study(config: dict[str, Any], base_directory: Path) -> Study:
    """Validate `config`. Data settings at its top level are the defaults of every data set."""
    for key in config:
        if key not in _STUDY_KEYS:
            raise build_unknown_name_error("setting", key, _STUDY_KEYS)
    defaults = _drop_none_values(config)
    run_config = {key: defaults.pop(key) for key in RunSettings.model_fields if key in defaults}
    run_settings = validate_model(RunSettings, run_config, "setting")
    entries = defaults.pop("datasets", [{}])
    if not isinstance(entries, list) or not entries:
        raise InputError(
            "`datasets` must be a list, with a line such as '- data: file.h5ad' for each."
        )

    all_settings = []
    all_variants = []
    has_explicit_methods = []
    for entry in entries:
        dataset_config = defaults | (entry if isinstance(entry, dict) else {"data": entry})
        has_explicit_methods.append("methods" in dataset_config)
        variants = expand_methods(dataset_config.pop("methods", DEFAULT_METHOD))
        settings = validate_model(DataSettings, _drop_none_values(dataset_config), "setting")
        _validate_variants(variants, settings)
        all_settings.append(_resolve_input_paths(settings, base_directory))
        all_variants.append(variants)

    names = _name_datasets(all_settings)
    datasets = [
        DatasetSpec(name, settings, variants, _load_templates(settings), is_explicit)
        for name, settings, variants, is_explicit in zip(
            names, all_settings, all_variants, has_explicit_methods, strict=True
        )
    ]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two data sets are called {name!r}. Give each a unique `name`.")
    output_directory = (base_directory / Path(run_settings.out).expanduser()).absolute()
    return Study(datasets, output_directory, run_settings.timeout, base_directory.absolute())


def _drop_none_values(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _validate_variants(variants: list[MethodVariant], settings: DataSettings) -> None:
    has_labels = bool(settings.label_key or settings.markers)
    for variant in variants:
        METHODS[variant.method].require_ready(has_labels, bool(settings.protect_key))
    if settings.cluster_names and len(variants) > 1 and not settings.previous:
        raise InputError(
            f"`cluster_names` cannot apply to {len(variants)} methods, since each numbers its own "
            "clusters. Keep the method whose report you read, or set `previous` to its "
            "integrated.h5ad.",
            parameter="cluster_names",
        )
    if settings.reference and variants != expand_methods(DEFAULT_METHOD):
        raise InputError(
            "`methods` cannot be combined with `reference`: mapping uses the reference's own run."
        )


def _name_datasets(all_settings: list[DataSettings]) -> list[str]:
    """Return each data set's `name`, or else a name derived from its first input path."""
    unnamed_paths = [Path(settings.data[0]) for settings in all_settings if not settings.name]
    unnamed_paths = list(dict.fromkeys(unnamed_paths))
    names_by_path = dict(zip(unnamed_paths, derive_unique_names(unnamed_paths), strict=True))
    names = []
    for settings in all_settings:
        first_path, *other_paths = settings.data
        suffix = f" and {len(other_paths)} more" if other_paths else ""
        names.append(settings.name or names_by_path[Path(first_path)] + suffix)
    return names


def _load_templates(settings: DataSettings) -> dict[str, Template]:
    """Load the template of each role, and verify that every setting reaches a parameter."""
    paths = [
        TEMPLATE_DIRECTORY / f"{settings.template_name}.ipynb",
        TEMPLATE_DIRECTORY / "comparison.ipynb",
        *map(Path, settings.template),  # last, so that they replace the built-in templates
    ]
    templates = {template.role: template for template in map(Template.from_file, paths)}
    required_names = settings.model_fields_set - {"name", "template", "parameters", "metadata_key"}
    if not settings.reference:
        required_names.add("method")
    templates["method"].require_parameters(sorted(required_names))

    declared_names = {name for template in templates.values() for name in template.defaults}
    for name in settings.parameters:
        if name in _RESERVED_PARAMETERS:
            raise InputError(f"{name!r} is a setting of the study. Set it outside `parameters`.")
        if name not in declared_names:
            raise build_unknown_name_error("template parameter", name, declared_names)
    return templates


def _resolve_input_paths(settings: DataSettings, base_directory: Path) -> DataSettings:
    """Return `settings` with glob patterns expanded and all paths absolute."""

    def resolve_path(path: str) -> str:
        return str(resolve_paths([base_directory / Path(path).expanduser()])[0].absolute())

    updates: dict[str, Any] = {}
    for key in ("data", "metadata", "template"):
        if patterns := getattr(settings, key):
            updates[key] = [str(path.absolute()) for path in expand_paths(patterns, base_directory)]
    for key in ("reference", "previous"):
        if path := getattr(settings, key):
            updates[key] = resolve_path(path)
    if isinstance(settings.markers, str):
        updates["markers"] = resolve_path(settings.markers)
    gene_sets = settings.gene_sets
    if gene_sets and ((base_directory / gene_sets).exists() or not is_library_name(gene_sets)):
        updates["gene_sets"] = resolve_path(gene_sets)
    return settings.model_copy(update=updates)


class _StringLoader(yaml.BaseLoader):
    """Leaves scalars for the schema to parse: YAML would read `007` as 7, and `no` as false."""

    def construct_scalar(self, node: Any) -> Any:
        is_quoted = node.style is not None
        if is_quoted:
            return super().construct_scalar(node)
        return None if node.value in ("", "~", "null") else UnparsedValue(node.value)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = []
        for key, _ in node.value:
            if key.value in seen_keys:
                problem = f"{key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen_keys.append(key.value)
        return super().construct_mapping(node, deep)

"""The settings of a report: one schema for `report`, the CLI, study files and templates."""

from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mnnlab.errors import InputError, build_unknown_name_error
from mnnlab.markers.criteria import DegCriteria
from mnnlab.methods.registry import DEFAULT_METHOD, find_method
from mnnlab.metrics.catalog import ALL_METRICS
from mnnlab.preprocess.thresholds import Thresholds
from mnnlab.schema import PRECOMPUTED_PREFIX, Names, StrictModel, split_comma_separated

_CONDITIONS_SETTINGS = (
    "covariates",
    "conditions",
    "control",
    "interaction_key",
    "integration_batch_key",
)


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _expand_cluster_numbers(names: dict[str, str | None]) -> dict[str, str | None]:
    expanded = {f"cluster {key}" if key.isdecimal() else key: name for key, name in names.items()}
    if len(expanded) < len(names):
        raise ValueError("A cluster has two names, by its number and by its label. Remove one")
    return expanded


type StringList = Annotated[list[str], BeforeValidator(_wrap_string)]
type ClusterNames = Annotated[dict[str, str | None], AfterValidator(_expand_cluster_numbers)]


def unwrap_single_item(items: list[str]) -> str | list[str]:
    """Return the only item of `items`, or else the list."""
    return items[0] if len(items) == 1 else items


class RunSettings(StrictModel):
    """Settings of a whole study. The docstrings of the fields are the help of the CLI."""

    out: str = Field(default="reports", min_length=1)
    """The output directory."""
    timeout: float = Field(default=4 * 3600, gt=0)
    """The time limit for each notebook, in seconds."""


class DataSettings(DegCriteria):
    """Settings of one data set. The docstrings of the fields are the help of the CLI."""

    data: StringList = Field(min_length=1)
    """A data file, or several that are the batches of one data set."""
    batch_key: StringList = Field(default_factory=list)
    """The column of batches. With several, each combination is a batch."""
    label_key: str | None = None
    """The column of cell types."""
    name: str | None = None
    """The data set's name in titles and directory names. By default the file name."""
    condition_key: str | None = None
    """A column of experimental conditions, to check for confounding with batch."""
    protect_key: str | None = None
    """A column of conditions whose differences are to be kept."""
    sample_key: StringList = Field(default_factory=list)
    """The column of samples. With condition_key, it makes a conditions report."""
    covariates: Names = Field(default_factory=list)
    """Columns to adjust for when comparing conditions, such as the donor."""
    conditions: Names | None = Field(default=None, min_length=2, max_length=2)
    """The two conditions to compare, treated first. By default each against the control."""
    control: str | None = None
    """The baseline condition. By default one named like a control, or else the first."""
    interaction_key: str | None = None
    """A second factor, such as genotype, to test whether the response differs by it."""
    integration_batch_key: StringList = Field(default_factory=list)
    """The columns to integrate by in a conditions report. By default sample_key."""
    reference: str | None = None
    """An integrated file to map the data onto. label_key is then a column of that file."""
    layer: str | None = None
    """The location of the counts: a layer name, X or raw. By default it is detected."""
    use_rep: str | None = None
    """An obsm key to use as input, for the methods that accept an embedding."""
    metadata: StringList = Field(default_factory=list)
    """Tables with a row for each cell or sample: one for all data files, or one for each."""
    metadata_key: str | None = None
    """The column of the metadata that identifies the samples or cells, if it is ambiguous."""
    genes_in: Literal["rows", "columns"] | None = None
    """The gene axis of a count table, if it cannot be inferred from the names."""
    qc: Thresholds = Thresholds()
    """Quality-control thresholds for keeping cells."""
    find_doublets: bool = True
    """Score doublets, and flag clusters that are mostly doublets. To remove them, set doublets."""
    markers: str | dict[str, Names] = Field(default_factory=dict)
    """Marker genes by cell type, or a marker table. They annotate clusters and replace labels."""
    resolution: float | None = Field(default=None, gt=0)
    """The Leiden resolution. Higher gives more clusters. By default 0.5, or 1 with markers."""
    subcluster: Names = Field(default_factory=list)
    """The cell types or clusters of one lineage, to integrate and cluster again separately."""
    cluster_names: ClusterNames = Field(default_factory=dict)
    """Names for clusters or subclusters. They override those from markers, in every table."""
    previous: str | None = None
    """An earlier integrated file. Matching clusters keep its numbers, colours and names."""
    deg_groups: Literal["labels", "clusters"] = "labels"
    """Compare genes between the labels, or between each result's clusters, named by markers."""
    contrasts: list[tuple[str, str]] | None = Field(default=None, min_length=1)
    """Pairs of groups to compare. By default, each against the rest."""
    gene_sets: str | None = None
    """A GMT file or an Enrichr library, for enrichment."""
    trials: bool = True
    """Run the two control experiments, which repeat the method on small subsets."""
    colour_by: Names = Field(default_factory=list)
    """Further genes and obs columns to colour the UMAPs by."""
    metrics: Names | None = Field(default=None, min_length=1)
    """The metrics to show and save. By default all."""
    n_seeds: int = Field(default=1, ge=1, le=100)
    """Score each method as the mean of this many seeds."""
    viewer: bool = True
    """Write viewer.html, an interactive page of the cells and their genes."""
    template: StringList = Field(default_factory=list)
    """A custom notebook that replaces the method or the comparison template."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """Values for the parameters that a custom template adds."""
    rng: int = Field(default=0, ge=0, lt=2**31)
    """The random seed."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """The compute device: auto, cpu, cuda or cuda:N."""

    @property
    def template_name(self) -> str:
        """The name of the built-in template that these settings select."""
        if self.reference:
            return "mapping"
        return "conditions" if self.sample_key else "method"

    @property
    def read_options(self) -> dict[str, Any]:
        """The keyword arguments of `mnnlab.read`."""
        options = self.model_dump(include={"metadata", "metadata_key", "genes_in"})
        return options | {"batch_key": self.sample_key or self.batch_key or "batch"}

    @model_validator(mode="after")
    def _validate_combination(self) -> DataSettings:
        if not self.batch_key and self.template_name == "method":
            raise ValueError("'batch_key' is required: name the column of batches")
        if self.sample_key and not self.condition_key:
            raise ValueError("sample_key needs condition_key, the column of conditions to compare")
        for name in _CONDITIONS_SETTINGS:
            if getattr(self, name) and not self.sample_key:
                raise ValueError(f"To use {name}, you need sample_key, the column of samples")
        has_named_clusters = self.markers or self.cluster_names or self.previous
        has_named_groups = has_named_clusters or (self.label_key and self.deg_groups == "labels")
        if self.contrasts and not has_named_groups:
            raise ValueError("contrasts need named groups: give label_key or markers")
        for name in self.metrics or []:
            if name not in ALL_METRICS:
                raise build_unknown_name_error("metric", name, ALL_METRICS)
        return self


@dataclass(frozen=True)
class MethodVariant:
    """A method with the options that differ from its defaults."""

    method: str
    options: dict[str, Any]

    @property
    def title(self) -> str:
        name = self.method.removeprefix(PRECOMPUTED_PREFIX)
        assignments = ", ".join(f"{option}={value}" for option, value in self.options.items())
        return f"{name} ({assignments})" if assignments else name


def expand_methods(methods: Any) -> list[MethodVariant]:
    """Expand `methods` into unique variants. It holds names or `{name: options}` dicts."""
    entries = [methods] if isinstance(methods, dict) else split_comma_separated(methods)
    if not isinstance(entries, list | tuple) or not entries:
        raise InputError(
            f"methods={methods!r} is not valid. List names, such as [{DEFAULT_METHOD!r}]."
        )
    variants: list[MethodVariant] = []
    for entry in entries:
        name_option_pairs = entry.items() if isinstance(entry, dict) else [(entry, None)]
        for name, options in name_option_pairs:
            if not isinstance(options, dict | None):
                raise InputError(
                    f"The options of {name!r} must map names to values, but are {options!r}."
                )
            for variant in _expand_grid(f"{name}", options or {}):
                if variant not in variants:
                    variants.append(variant)
    return variants


def _expand_grid(name: str, options: dict[str, Any]) -> list[MethodVariant]:
    """Make a variant of the method `name` for each combination of the lists in `options`."""
    method = find_method(name)
    axes = [value if isinstance(value, list | tuple) else [value] for value in options.values()]
    if not all(map(len, axes)):
        raise InputError(f"An option of {name!r} has an empty list. Give it a value, or remove it.")
    variants = []
    for values in product(*axes):
        validated_options = method.parse_options(dict(zip(options, values, strict=True)))
        changed_options = validated_options.model_dump(mode="json", exclude_defaults=True)
        variants.append(MethodVariant(name, changed_options))
    return variants

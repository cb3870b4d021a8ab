"""The registry of built-in and third-party methods. Each is imported on first use."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from pydantic import Field

from mnnlab.errors import InputError, MissingPackageError, build_unknown_name_error, format_names
from mnnlab.schema import PRECOMPUTED_PREFIX, StrictModel, validate_model

type CorrectionNeeds = Literal["nothing", "variable genes", "every cell"]

DEFAULT_METHOD = "mnnet"
_BUILTIN_METHODS = (
    "uncorrected", "mnnet", "smnnet", "deepmnn", "ismnn", "smnn", "seurat", "mnncorrect",
    "mmd_resnet", "scgen", "harmony", "scanorama", "bbknn",
)  # fmt: skip
# Published methods that mnnlab implements itself, so a paper must not credit the authors' software.
REIMPLEMENTED_METHODS = {"deepmnn", "ismnn", "smnn", "seurat", "mnncorrect", "mmd_resnet", "scgen"}
# Parameters of `integrate`, and keys that are stored beside the options.
_RESERVED_OPTION_NAMES = {
    "adata", "batch_key", "cache", "device", "fit", "format_version", "key_added", "label_key",
    "layer", "method", "protect_key", "rng", "use_rep", "version",
}  # fmt: skip


class Options(StrictModel):
    """Base class of a method's options, a pydantic model.

    Give each field a default, and a docstring that becomes its help text.
    """

    n_genes: int = Field(default=2000, ge=2, le=20_000)
    """Number of highly variable genes."""
    n_pcs: int = Field(default=50, ge=2, le=200)
    """Number of principal components."""


@dataclass(frozen=True)
class Method:
    """A registered method. `register_method` documents the fields."""

    name: str
    run: Callable[..., Any]
    summary: str = ""
    citation: str = ""
    options: type[Options] = Options
    supervised: bool = False
    needs_shared_label: bool = False
    takes_embedding: bool = False
    protects: bool = False
    takes_one_batch: bool = False
    package: str | None = None
    most_cells: int = 20_000_000
    most_batches: int = 1000
    bytes_per_cell: int = 3000
    more_bytes: Callable[[Any, int, int, int], float] = lambda *_: 0
    correct: Callable[..., Any] | None = None
    corrects_any_gene: bool = True
    correction_needs: CorrectionNeeds = "nothing"

    def parse_options(self, raw_options: dict[str, Any]) -> Options:
        return validate_model(self.options, raw_options, f"{self.name} option")

    @property
    def installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None

    def require_ready(self, has_labels: bool, is_protected: bool = False) -> None:
        """Raise if the method's package, its labels or its support for `protect_key` is missing."""
        if is_protected and not self.protects:
            raise InputError(
                f"The method {self.name!r} cannot protect a condition. Use {DEFAULT_METHOD!r} or "
                "'smnnet', or leave protect_key out.",
                parameter="protect_key",
            )
        if not self.installed:
            raise MissingPackageError(
                f"The method {self.name!r} needs the package {self.package}. "
                f"Install it with: pip install {self.package}"
            )
        if self.supervised and not has_labels:
            raise InputError(
                f"The method {self.name!r} needs cell-type labels. Give label_key, make labels "
                f"from marker genes with mnnlab.harmonise_labels, or use {DEFAULT_METHOD!r}.",
                parameter="label_key",
            )


class _Registry(Mapping[str, Method]):
    """Read-only mapping from a method's name to its description.

    Each value has the parameters of `register_method` as attributes, and `installed`.
    """

    def __init__(self) -> None:
        self.loaded_methods: dict[str, Method] = {}

    @cached_property
    def modules(self) -> dict[str, str]:
        """The module of each method that another package declares as an entry point."""
        from importlib.metadata import entry_points

        return {entry.name: entry.module for entry in entry_points(group="mnnlab.methods")}

    def __getitem__(self, name: str) -> Method:
        if str(name).startswith(PRECOMPUTED_PREFIX):
            summary = "An embedding that was already in the data."
            return Method(
                name, NotImplemented, summary, takes_embedding=True, protects=True, bytes_per_cell=0
            )
        if name not in self.loaded_methods:
            module = f"mnnlab.methods.{name}" if name in _BUILTIN_METHODS else self.modules[name]
            try:
                import_module(module)
            except ImportError as error:
                message = (
                    f"The method {name!r} cannot be loaded: {error}. Install its dependencies."
                )
                raise MissingPackageError(message) from error
            if name not in self.loaded_methods:
                raise InputError(f"{module} must call register_method({name!r}) when imported.")
        return self.loaded_methods[name]

    def __contains__(self, name: object) -> bool:
        # Entry points are searched last, since that reads the metadata of every package.
        return (
            name in (*_BUILTIN_METHODS, *self.loaded_methods)
            or str(name).startswith(PRECOMPUTED_PREFIX)
            or name in self.modules
        )

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(_BUILTIN_METHODS) | self.modules | self.loaded_methods)

    def __len__(self) -> int:
        return len(list(iter(self)))


METHODS = _Registry()


def register_method[Function: Callable[..., Any]](
    name: str,
    *,
    summary: str = "",
    citation: str = "",
    options: type[Options] = Options,
    supervised: bool = False,
    needs_shared_label: bool = False,
    takes_embedding: bool = False,
    protects: bool = False,
    takes_one_batch: bool = False,
    package: str | None = None,
    most_cells: int = Method.most_cells,
    most_batches: int = Method.most_batches,
    bytes_per_cell: int = Method.bytes_per_cell,
    more_bytes: Callable[[Any, int, int, int], float] = Method.more_bytes,
    correct: Callable[..., Any] | None = None,
    corrects_any_gene: bool = True,
    correction_needs: CorrectionNeeds = "nothing",
) -> Callable[[Function], Function]:
    """Add a method to `integrate`, reports and the explorer.

    The decorated function `run(task, options)` receives a `Task` and the validated options. It
    returns an `(n_cells, n_dimensions)` array or an `Outcome`.

    Parameters
    ----------
    name
        Name of the method: a letter, then letters, digits, underscores or hyphens.
    summary
        One sentence that describes the method in reports.
    citation
        The reference to cite in reports.
    options
        Subclass of `Options` with the method's options.
    supervised
        Whether the method receives, and requires, the labels of `label_key`.
    needs_shared_label
        Whether at least one label must occur in two batches.
    takes_embedding
        Whether the method needs only `task.points`, so that `use_rep` is allowed.
    protects
        Whether the method preserves the differences between `task.design.protected`, so that
        `protect_key` is allowed.
    takes_one_batch
        Whether the method accepts data with a single batch.
    package
        Name of a module that must be installed.
    most_cells
        Maximum number of cells.
    most_batches
        Maximum number of batches.
    bytes_per_cell
        Peak memory per cell beyond the input, at 2,000 genes and 50 PCs.
    more_bytes
        Function `(options, n_cells, n_genes, n_batches)` that returns any further peak memory.
    correct
        Function `(task, fitted, genes, rows)` that computes corrected log expression from the
        arrays of the `Outcome`.
    corrects_any_gene
        Whether `correct` accepts genes that are not highly variable.
    correction_needs
        What `correct` depends on: `"nothing"`, `"variable genes"` or `"every cell"`. If some of
        those have been removed, the method is run again.

    Returns
    -------
    A decorator that registers the function and returns it unchanged.

    Raises
    ------
    InputError
        If `name` is invalid or belongs to a built-in method, or an option has a reserved name.
    """

    def register_function(run: Function) -> Function:
        is_reserved = name in _BUILTIN_METHODS and run.__module__ != f"mnnlab.methods.{name}"
        if is_reserved or not re.fullmatch(r"[A-Za-z][\w-]*", name):
            raise InputError(f"{name!r} cannot name a method. Choose a new word, without spaces.")
        if conflicts := set(options.model_fields) & _RESERVED_OPTION_NAMES:
            raise InputError(f"mnnlab itself uses {format_names(conflicts)}. Rename that option.")
        METHODS.loaded_methods[name] = Method(
            name,
            run,
            summary=summary,
            citation=citation,
            options=options,
            supervised=supervised,
            needs_shared_label=needs_shared_label,
            takes_embedding=takes_embedding,
            protects=protects,
            takes_one_batch=takes_one_batch,
            package=package,
            most_cells=most_cells,
            most_batches=most_batches,
            bytes_per_cell=bytes_per_cell,
            more_bytes=more_bytes,
            correct=correct,
            corrects_any_gene=corrects_any_gene,
            correction_needs=correction_needs,
        )
        return run

    return register_function


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise build_unknown_name_error("method", name, METHODS)
    return METHODS[name]

"""The stored record of a run: the only code that reads or writes `uns["mnnlab"]`.

anndata does not subset `uns` with the cells, so a fit's arrays keep their original rows. The field
names of `RunInputs` and `RunFit` are stored keys: renaming one changes the file format.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.cell_fingerprints import (
    compute_cell_fingerprints,
    match_cell_fingerprints,
)
from mnnlab.errors import InputError
from mnnlab.version import FORMAT_VERSION, __version__

type Arrays = dict[str, Any]

UNCORRECTED_KEY = "X_uncorrected"
_RUNS_KEY = "mnnlab"
_LAYOUTS_KEY = "mnnlab_layouts"


@dataclass(frozen=True)
class RunInputs:
    """The columns and matrix that a run read. Later calls use the same ones."""

    batch_key: str | list[str] | None = None
    """`None` for an embedding that mnnlab did not compute."""
    label_key: str | None = None
    """Set only if the method received the labels."""
    protect_key: str | None = None
    layer: str | None = None
    use_rep: str | None = None


@dataclass(frozen=True)
class RunFit:
    """The fitted state of a run. Format 1 stored none of it, so every field has a default."""

    id: str | None = None
    order: int = 0
    """Position among the runs of the AnnData; the latest has the highest."""
    seconds: float = np.nan
    added_bytes: float = np.nan
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    """Warnings about uncorrected batches."""
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    pairs: np.ndarray = field(default_factory=lambda: np.empty((0, 2), int))
    """The pairs of all rounds, concatenated."""
    pairs_a_round: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The number of pairs in each round."""
    kept_round: int = 0
    """The selected round, counted from 1."""
    corrects: bool | None = None
    """Whether the run gives corrected expression."""
    marks: np.ndarray | None = None
    """Cell fingerprints; see `data.cell_fingerprints`."""
    source: Arrays | None = None
    """The source record; see `data.fingerprint`."""
    basis: Arrays | None = None
    """The fields of the `PcaModel`."""
    variable_genes: Arrays | None = None
    fitted: Arrays | None = None
    by_cell: Arrays = field(default_factory=dict)
    by_gene: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class RunRecord:
    """One call of `integrate`, as stored under `uns["mnnlab"][key]`."""

    key: str
    method: str
    inputs: RunInputs = RunInputs()
    settings: dict[str, Any] = field(default_factory=dict)
    """`rng`, `device` and the method's options."""
    fit: RunFit = field(default_factory=RunFit)
    version: str = __version__

    @classmethod
    def load_all(cls, adata: AnnData) -> dict[str, RunRecord]:
        """Load the runs by key, oldest first, without those whose result was deleted."""
        runs = [cls._from_dict(*item) for item in adata.uns.get(_RUNS_KEY, {}).items()]
        runs = [run for run in runs if run.key in adata.obsm or run.graph_key in adata.obsp]
        return {run.key: run for run in sorted(runs, key=lambda run: run.fit.order)}

    @classmethod
    def _from_dict(cls, key: str, record: dict[str, Any]) -> RunRecord:
        # Scalars and lists that were read from a file have NumPy types.
        values = {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in record.items()
        }
        if values.pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{key!r} was written by a newer mnnlab. Upgrade mnnlab to use it.")
        inputs = RunInputs(**{item.name: values.pop(item.name, None) for item in fields(RunInputs)})
        method = values.pop("method")
        fit = RunFit(**values.pop("fit", {}))
        version = values.pop("version")
        return cls(key, method, inputs, settings=values, fit=fit, version=version)

    def save(self, adata: AnnData) -> None:
        """Store the record unchanged, for a result that is already under `key`."""
        record = {"format_version": FORMAT_VERSION, "version": self.version}
        record |= self.parameters
        record["fit"] = _drop_none_values(vars(self.fit))
        with suppress_anndata_warnings():
            adata.uns[_RUNS_KEY] = {**adata.uns.get(_RUNS_KEY, {}), self.key: record}

    def save_as_latest(self, adata: AnnData) -> None:
        """Store the record of a new result, and delete any earlier UMAP under `key`."""
        order = 1 + max((run.fit.order for run in RunRecord.load_all(adata).values()), default=0)
        delete_run(adata, self.key)
        fit = replace(self.fit, order=order, marks=compute_cell_fingerprints(adata, self.key))
        replace(self, fit=fit).save(adata)

    @property
    def graph_key(self) -> str:
        """The `obsp` key of a result that is a graph."""
        return f"{self.key}_connectivities"

    @property
    def parameters(self) -> dict[str, Any]:
        """The arguments of `integrate` that repeat the run."""
        return _drop_none_values({"method": self.method} | vars(self.inputs) | self.settings)

    def find_original_rows(self, adata: AnnData) -> np.ndarray | None:
        """Return each cell's row at integration, or `None` if any cell is new or was edited."""
        if self.fit.marks is None:
            return None
        return match_cell_fingerprints(self.fit.marks, adata, self.key)

    def is_outdated(self, adata: AnnData) -> bool:
        """Return whether the result was edited, or concatenated with other cells."""
        return self.fit.marks is not None and self.find_original_rows(adata) is None

    def has_same_source(self, other_run: RunRecord, adata: AnnData) -> bool:
        """Return whether both runs read the same cells and values, as far as they recorded them."""
        if self.fit.marks is None or other_run.fit.marks is None:
            return self.fit.marks is other_run.fit.marks
        rows = self.find_original_rows(adata)
        other_rows = other_run.find_original_rows(adata)
        if rows is None or other_rows is None or len(self.fit.marks) != len(other_run.fit.marks):
            return False
        values = [run.fit.source["values"] for run in (self, other_run) if run.fit.source]
        return np.array_equal(rows, other_rows) and (len(values) < 2 or np.array_equal(*values))


def delete_run(adata: AnnData, key: str) -> None:
    """Delete the record and the UMAP of the run or embedding `key`."""
    with suppress_anndata_warnings():
        adata.obsm.pop(get_umap_key(key), None)
        for uns_key in (_RUNS_KEY, _LAYOUTS_KEY):
            if key in adata.uns.get(uns_key, {}):
                adata.uns[uns_key] = _drop_key(adata.uns[uns_key], key)


def store_umap(adata: AnnData, run: RunRecord, coordinates: np.ndarray) -> None:
    """Store a UMAP, with its embedding's fingerprints if the run's own do not match it."""
    layouts = _drop_key(adata.uns.get(_LAYOUTS_KEY, {}), run.key)
    if run.find_original_rows(adata) is None:
        layouts[run.key] = compute_cell_fingerprints(adata, run.key)
    with suppress_anndata_warnings():
        adata.obsm[get_umap_key(run.key)] = coordinates
        if layouts or _LAYOUTS_KEY in adata.uns:
            adata.uns[_LAYOUTS_KEY] = layouts


def load_umap(adata: AnnData, run: RunRecord) -> np.ndarray | None:
    """Load the UMAP of `run`, or `None` if there is none or its embedding has changed."""
    fingerprints = adata.uns.get(_LAYOUTS_KEY, {}).get(run.key, run.fit.marks)
    if fingerprints is not None and match_cell_fingerprints(fingerprints, adata, run.key) is None:
        return None
    return adata.obsm.get(get_umap_key(run.key))


def get_run_name(key: str) -> str:
    return key.removeprefix("X_")


def get_umap_key(key: str) -> str:
    return f"X_umap_of_{get_run_name(key)}"


def store_graph(
    adata: AnnData, key: str | None, distances: Any, connectivities: Any, **parameters: Any
) -> None:
    """Store a neighbour graph and its parameters under the keys that scanpy uses."""
    prefix = f"{key}_" if key else ""
    with suppress_anndata_warnings():
        adata.obsp[f"{prefix}distances"] = distances
        adata.obsp[f"{prefix}connectivities"] = connectivities
        adata.uns[key or "neighbors"] = {
            "distances_key": f"{prefix}distances",
            "connectivities_key": f"{prefix}connectivities",
            "params": parameters | {"method": "umap", "metric": "euclidean"},
        }


def _drop_key(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}


def _drop_none_values(mapping: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if value is not None}

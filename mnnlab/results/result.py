"""The public view of one run in an AnnData."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

import mnnlab
from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.matrix_lookup import find_embedding, require_anndata
from mnnlab.data.runs import RunRecord, delete_run
from mnnlab.errors import InputError, build_unknown_name_error
from mnnlab.schema import PRECOMPUTED_PREFIX


class Result:
    """A view of one run in an AnnData. Its rows follow the cells that the AnnData has now.

    `integrate` returns one, and `Result(adata)` gives the same view after saving and reading.

    Parameters
    ----------
    adata
        AnnData with a run.
    key
        Key of the run, or of any embedding in `adata.obsm`. If `None`, the latest run.

    Attributes
    ----------
    adata : AnnData
        The data that holds the run.
    key : str
        Key of the run.
    method : str
        Name of the method.
    parameters : dict
        The arguments of `integrate` that repeat the run.
    seconds : float
        Wall-clock time of the run.
    cautions : list of str
        Warnings about batches that were left uncorrected.
    notes : list of str
        Messages on how the input was interpreted.
    is_entered : bool
        Whether the embedding was computed by another tool.

    Raises
    ------
    InputError
        If `adata` has no run, or `key` does not exist.
    """

    def __init__(self, adata: AnnData, key: str | None = None) -> None:
        require_anndata(adata)
        runs = RunRecord.load_all(adata)
        if key is None and not runs:
            raise InputError("This data has not been integrated. Call mnnlab.integrate first.")
        key = key or list(runs)[-1]
        if key not in runs and key not in adata.obsm:
            raise build_unknown_name_error("run or embedding", key, {*runs, *adata.obsm})
        self.adata = adata
        self.key = key
        self.run = runs.get(key) or RunRecord(key, PRECOMPUTED_PREFIX + key)
        self.fit = self.run.fit
        self.method = self.run.method
        self.parameters = self.run.parameters
        self.seconds = float(self.fit.seconds)
        self.cautions = list(self.fit.cautions)
        self.notes = list(self.fit.notes)
        self.is_entered = self.method.startswith(PRECOMPUTED_PREFIX)
        self.is_graph = key not in adata.obsm
        # These keep the result usable after another run has taken its key.
        self._initial_cells = adata.obs_names
        self._initial_values = adata.obsp[self.run.graph_key] if self.is_graph else adata.obsm[key]

    @property
    def is_current(self) -> bool:
        """False once another run has taken `key`. The result then keeps its own values."""
        if self.key not in self.adata.obsm and self.run.graph_key not in self.adata.obsp:
            return False
        stored_run = RunRecord.load_all(self.adata).get(self.key)
        return (stored_run.fit.id if stored_run else None) == self.fit.id

    @property
    def embedding(self) -> np.ndarray | None:
        """The `(n_cells, n_dimensions)` embedding, or `None` if the method gives a graph."""
        return None if self.is_graph else find_embedding(self.to_anndata(), self.key)

    @property
    def graph(self) -> sp.csr_matrix | None:
        """The connectivities, or `None` if the method gives an embedding."""
        return self.to_anndata().obsp[self.run.graph_key] if self.is_graph else None

    @property
    def values(self) -> Any:
        """`graph` if the method gives a graph, and otherwise `embedding`."""
        return self.graph if self.is_graph else self.embedding

    @property
    def history(self) -> pd.DataFrame:
        """The method's training history, with a row for each epoch, round or merge."""
        return self.fit.history.reset_index(drop=True)

    @property
    def pairs_by_round(self) -> pd.DataFrame:
        """The matched cells of every round: `round` (from 1), and rows `first` and `second`."""
        pairs = self.fit.pairs
        if len(pairs) and self.fit.marks is not None:
            current_rows = np.full(len(self.fit.marks), -1)
            current_rows[self.require_original_rows()] = np.arange(self.adata.n_obs)
            pairs = current_rows[pairs]
        round_sizes = self.fit.pairs_a_round
        rounds = np.repeat(np.arange(len(round_sizes)) + 1, round_sizes)
        table = pd.DataFrame({"round": rounds, "first": pairs[:, 0], "second": pairs[:, 1]})
        return table[(pairs >= 0).all(axis=1)].reset_index(drop=True)

    @property
    def pairs(self) -> np.ndarray:
        """The matched cells of the selected round, as `(n_pairs, 2)` row indices."""
        table = self.pairs_by_round
        return table[table["round"] == self.fit.kept_round].to_numpy(int)[:, 1:]

    @property
    def has_expression(self) -> bool:
        """Whether `expression` gives corrected genes."""
        if self.fit.corrects is not None:
            return bool(self.fit.corrects)
        # Format 1 did not store the flag.
        return self.method in mnnlab.METHODS and mnnlab.METHODS[self.method].correct is not None

    def expression(self, genes: str | Sequence[str] | None = None, cells: Any = None) -> AnnData:
        """Compute the corrected log expression, as `mnnlab.expression` does.

        Parameters
        ----------
        genes
            Gene names, symbols or ids. If `None`, the highly variable genes.
        cells
            Cell names, row indices or a Boolean mask. If `None`, all cells.

        Returns
        -------
        A new AnnData of shape `(n_cells, n_genes)`.
        """
        return mnnlab.expression(self, genes=genes, cells=cells)

    def to_anndata(self) -> AnnData:
        """Return `adata`, or a shallow copy with this result if another run has taken its key."""
        if self.is_current:
            return self.adata
        if not self._initial_cells.equals(self.adata.obs_names):
            raise InputError(
                f"{self.key!r} has been replaced, and the cells changed, since this result was "
                "made. Integrate again, with key_added to keep several runs of one method."
            )
        adata = make_shallow_copy(self.adata)
        delete_run(adata, self.key)
        self.run.save(adata)
        adata.obsm.pop(self.key, None)
        if self.is_graph:
            adata.obsp[self.run.graph_key] = self._initial_values
        else:
            adata.obsm[self.key] = self._initial_values
        return adata

    @property
    def original_rows(self) -> np.ndarray | None:
        """Each cell's row at integration, or `None` if any cell is new or was edited."""
        return self.run.find_original_rows(self.to_anndata())

    def require_original_rows(self) -> np.ndarray:
        """Return `original_rows`, and raise `InputError` if they are unknown."""
        rows = self.original_rows
        if rows is None:
            raise InputError(
                f"{self.key!r} has since been edited, or has new cells. Integrate again."
            )
        return rows

    def _summarize_run(self) -> dict[str, str]:
        batch_columns = self.adata.obs.filter(np.atleast_1d(self.run.inputs.batch_key or []))
        n_batches = len(batch_columns.drop_duplicates())
        summary = {
            "Cells": f"{self.adata.n_obs:,} in {n_batches:,} batches",
            "Stored in": f"{'uns' if self.is_graph else 'obsm'}[{self.key!r}]",
        }
        if len(self.fit.pairs_a_round):
            summary["Pairs"] = f"{self.fit.pairs_a_round[self.fit.kept_round - 1]:,}"
        summary["Corrected expression"] = ".expression()" if self.has_expression else "none"
        if not np.isnan(self.seconds):
            summary["Time"] = f"{self.seconds:.1f} s"
        return summary

    def __repr__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self._summarize_run().items()]
        return "\n  ".join([f"Result of {self.method}", *lines, *self.cautions, *self.notes])

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{name}</th><td style='text-align:left'>{escape(value)}</td></tr>"
            for name, value in self._summarize_run().items()
        )
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.cautions + self.notes)
        settings = escape(", ".join(f"{name}={value}" for name, value in self.parameters.items()))
        return (
            f"<div class='tex2jax_ignore mathjax_ignore'><b>Result of {escape(self.method)}</b>"
            f"<table>{rows}</table><ul>{notes}</ul>"
            f"<details><summary>Parameters</summary>{settings}</details></div>"
        )


def to_result(data: AnnData | Result, key: str | None = None) -> Result:
    """Resolve the `adata` and `key` arguments of a public call to a `Result`."""
    if isinstance(data, Result):
        return data if key is None else Result(data.adata, key)
    return Result(data, key)

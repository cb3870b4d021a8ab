"""Corrected expression, computed on demand from the arrays that a run stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from torch import Tensor

from mnnlab.core.device import to_numpy
from mnnlab.data.anndata_utils import suppress_anndata_warnings
from mnnlab.data.expression import CORRECTED_KEY
from mnnlab.data.memory import require_memory
from mnnlab.data.runs import RunFit
from mnnlab.errors import (
    InputError,
    build_unknown_name_error,
    format_names,
    translate_memory_errors,
    warn,
)
from mnnlab.methods.outcome import Outcome
from mnnlab.methods.registry import Method, find_method
from mnnlab.methods.runner import run_method, to_tensors
from mnnlab.methods.task import build_task
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import RunSource, load_source


@translate_memory_errors
def expression(
    adata: AnnData | Result,
    genes: str | Sequence[str] | None = None,
    cells: Any = None,
    *,
    key: str | None = None,
) -> AnnData:
    """Compute the batch-corrected log expression of a run.

    The values do not change after saving the data, normalising it in place, or removing cells.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`. It is not modified.
    genes
        Gene names, symbols or ids. If `None`, the run's highly variable genes.
    cells
        Cell names, row indices or a Boolean mask. If `None`, all cells.
    key
        Key of the run. If `None`, the latest run.

    Returns
    -------
    A new AnnData of shape `(n_cells, n_genes)`, with dense float32 values in `X` and a copy of
    `obs`.

    Raises
    ------
    InputError
        If the method gives no corrected expression, a gene or cell does not exist, or the matrix
        that was integrated is no longer in `adata`.
    LimitError
        If the values would not fit in memory.

    Warns
    -----
    MnnlabWarning
        If the method is run again, because cells or genes that it depends on were removed.
    """
    result = to_result(adata, key)
    if not result.has_expression:
        raise InputError(f"The run {result.key!r} gives no corrected expression. 'mnnet' does.")
    source = load_source(result)
    uncorrected = source.preprocessor.expression
    rows = _resolve_rows(result.adata.obs_names, cells)
    if genes is None:
        columns = source.preprocessor.genes
    else:
        columns = uncorrected.find_columns(np.atleast_1d(genes).tolist())
    sorted_rows, inverse = np.unique(rows, return_inverse=True)
    values = compute_corrected_expression(result, source, columns, sorted_rows)
    with suppress_anndata_warnings():
        return AnnData(
            values if np.array_equal(rows, sorted_rows) else values[inverse],
            obs=result.adata.obs.iloc[rows].copy(),
            var=pd.DataFrame(index=uncorrected.genes[columns]),
            uns={CORRECTED_KEY: "scaled" if uncorrected.value_type == "scaled" else "log"},
        )


def compute_corrected_expression(
    result: Result, source: RunSource, genes: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Compute the corrected values of the columns `genes` in the ascending `rows`."""
    method = find_method(result.method)
    original_rows = None if result.fit.marks is None else result.require_original_rows()
    _validate_request(method, source, genes, rows)

    if reason := _find_rerun_reason(method, source, original_rows):
        warn(f"{result.key!r} {reason}, so its method was run again on the data as it is now.")
        outcome = run_method(method, build_task(source))
        fitted = _select_fitted_arrays(outcome, rows, genes)
        embedding = outcome.embedding
    else:
        assert original_rows is not None
        original_genes = _find_original_genes(source, genes)
        fitted = _select_fitted_arrays(result.fit, original_rows[rows], original_genes)
        embedding = result.embedding
    if embedding is not None:
        fitted["embedding"] = embedding[rows]

    assert method.correct is not None
    task = build_task(source)
    values = method.correct(task, to_tensors(task, fitted), genes, rows)
    return to_numpy(values) if isinstance(values, Tensor) else np.asarray(values, np.float32)


def _validate_request(
    method: Method, source: RunSource, genes: np.ndarray, rows: np.ndarray
) -> None:
    preprocessor = source.preprocessor
    if source.run.fit.source and source.gene_columns is None:
        raise InputError(
            "The values that were integrated are gone: they have been scaled, edited or cut to "
            "some genes. Keep them in layers['counts'] or .raw before that, or integrate again."
        )
    if not method.corrects_any_gene:
        uncorrectable = genes[preprocessor.get_gene_indices(genes) < 0]
        if len(uncorrectable):
            names = format_names(preprocessor.expression.genes[uncorrectable], 5)
            raise InputError(
                f"The method {method.name!r} corrects only the variable genes, which leave out "
                f"{names}. 'mnnet' corrects any gene."
            )
    require_memory(
        8 * len(rows) * len(genes),
        f"Expression of {len(genes):,} genes in {len(rows):,} cells",
        "Ask for fewer at a time, with genes= or cells=.",
    )


def _find_rerun_reason(
    method: Method, source: RunSource, original_rows: np.ndarray | None
) -> str | None:
    """Return why the stored fit cannot be applied, or `None` if it can."""
    fingerprints = source.run.fit.marks
    if original_rows is None or fingerprints is None or source.gene_columns is None:
        return "was saved by a version that kept only its settings"
    if method.correction_needs != "nothing" and source.preprocessor.restored_model is None:
        return "depends on genes that have been removed"
    has_same_cells = np.array_equal(fingerprints[original_rows], fingerprints)
    if method.correction_needs == "every cell" and not has_same_cells:
        return "depends on cells that have been removed or reordered"
    return None


def _find_original_genes(source: RunSource, genes: np.ndarray) -> np.ndarray:
    """Convert current column indices to those of the matrix that was integrated."""
    current_columns = source.gene_columns
    assert current_columns is not None
    by_current_column = pd.Series(np.arange(len(current_columns)), current_columns)
    original_genes = by_current_column[current_columns >= 0].reindex(genes, fill_value=-1)
    new_genes = genes[original_genes.to_numpy() < 0]
    if len(new_genes):
        names = format_names(source.preprocessor.expression.genes[new_genes])
        raise InputError(f"{names} was not integrated.")
    return original_genes.to_numpy()


def _select_fitted_arrays(
    fit: RunFit | Outcome, rows: np.ndarray, genes: np.ndarray
) -> dict[str, Any]:
    by_cell = {name: array[rows] for name, array in fit.by_cell.items()}
    by_gene = {name: array[..., genes] for name, array in fit.by_gene.items()}
    return (fit.fitted or {}) | by_cell | by_gene


def _resolve_rows(cell_names: pd.Index, cells: Any) -> np.ndarray:
    """Convert cell names, row indices or a mask to row indices."""
    selection = np.atleast_1d(np.arange(len(cell_names)) if cells is None else cells)
    if selection.dtype.kind in "OUT":
        rows, missing = cell_names.get_indexer_non_unique(pd.Index(selection))
        if len(missing):
            raise build_unknown_name_error("cell", str(selection[missing[0]]), cell_names[:10_000])
        return rows
    try:
        rows = np.arange(len(cell_names))[selection]
    except IndexError as error:
        raise InputError(f"cells= does not fit the {len(cell_names):,} cells: {error}.") from error
    if len(rows) == 0:
        raise InputError("cells= selects no cell. Give names, row numbers or a mask.")
    return rows

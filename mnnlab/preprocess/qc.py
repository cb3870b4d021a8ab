"""Per-cell QC metrics, and filtering of cells by QC thresholds."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.core.device import resolve_device
from mnnlab.core.sampling import resolve_seed
from mnnlab.data.anndata_utils import ANNOTATION_SLOTS, make_shallow_copy, suppress_anndata_warnings
from mnnlab.data.backed import BackedRowView, count_stored_values, list_backed_matrices
from mnnlab.data.expression import Expression, compute_row_totals
from mnnlab.data.features import is_mitochondrial
from mnnlab.data.groups import Groups
from mnnlab.data.history import load_steps, record_arguments, record_details, record_step
from mnnlab.data.matrix_lookup import find_expression, has_genes, require_anndata, to_row_major
from mnnlab.data.memory import has_memory_headroom, is_in_memory
from mnnlab.data.obs_columns import BatchKey, encode_test_design
from mnnlab.errors import InputError, format_names, translate_memory_errors, warn
from mnnlab.io.cache import CacheDirectory, load_or_compute
from mnnlab.preprocess.doublets import (
    DOUBLET_SCORE_THRESHOLD,
    EXPECTED_DOUBLET_RATE,
    compute_doublet_scores,
)
from mnnlab.preprocess.qc_filters import apply_qc_thresholds, sample_quality
from mnnlab.preprocess.qc_populations import find_distinct_populations
from mnnlab.preprocess.thresholds import QC_TITLES, Thresholds
from mnnlab.schema import validate_model

_BYTES_PER_STORED_VALUE = 8
_DOUBLET_COLUMNS = ["doublet_score", "doublet"]


@translate_memory_errors
@record_step("output")
def quality(
    data: AnnData | pd.DataFrame,
    *,
    batch_key: BatchKey | None = None,
    layer: str | None = None,
    min_genes: float | None = None,
    max_genes: float | None = None,
    min_counts: float | None = None,
    max_counts: float | None = None,
    max_mito: float | None = None,
    mito_genes: str | Sequence[str] | None = None,
    mads: float | None = None,
    doublets: bool | Literal["mark"] = False,
    cache: CacheDirectory = None,
    rng: int = 0,
    device: str = "auto",
) -> pd.DataFrame:
    """Compute per-cell QC metrics, and test each cell against QC thresholds.

    No threshold is applied by default, and no cell is removed: pass the result to
    `filter_cells` as `by`.

    Parameters
    ----------
    data
        AnnData, in memory or backed, which is not modified. Or a table that this function
        returned, whose metrics are tested against the new thresholds without reading the matrix.
        For `mads`, it should have been computed with any value of `mads`.
    batch_key
        Column of `data.obs` that identifies samples, or a list of columns to combine. `mads` and
        `doublets` apply within each sample. If `None`, all cells form one sample.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.
    min_genes, max_genes
        Lower and upper limit on the number of detected genes.
    min_counts, max_counts
        Lower and upper limit on the total counts.
    max_mito
        Upper limit on the percentage of mitochondrial counts, from 0 to 100.
    mito_genes
        Names of the mitochondrial genes. If `None`, they are detected.
    mads
        Maximum number of median absolute deviations between a cell and its sample's median, in
        log detected genes, log total counts and (upwards only) mitochondrial percentage. A
        population with marker genes of its own, such as platelets, is measured from its own median.
    doublets
        If `True`, doublets are scored and fail. If `"mark"`, they are scored and pass. Only cells
        that pass the other thresholds are scored.
    cache
        Directory in which doublet scores and the PCA for `mads` are cached, as in `integrate`.
    rng
        Random seed for simulating doublets.
    device
        Device for `mads` and `doublets`, as in `integrate`.

    Returns
    -------
    pandas.DataFrame
        One row per cell, indexed by `obs_names`, with these columns:

        - `genes`, `counts`, `mito`: detected genes, total counts and mitochondrial percentage,
          where the matrix allows them. Log-normalized values give only `genes`.
        - `batch`: the sample, if `batch_key` is given.
        - `cluster`, `distinct`: if `mads` is set, the cell's cluster, named by its top genes, and
          whether the cell belongs to an atypical population with marker genes of its own.
        - `doublet_score`, `doublet`: a score from 0 to 1 and the call, if `doublets` is set.
        - `min_genes`, `max_genes`, `min_counts`, `max_counts`, `max_mito`: the limits that were
          applied to the cell.
        - `passed`, `reason`: whether the cell passes and, if not, the first limit that it fails.

        `attrs["unapplied"]` describes each requested limit that could not be applied to some
        cells. The same text is issued as a warning.

    Raises
    ------
    InputError
        If a threshold is invalid, the matrix lacks a metric that a fixed threshold needs, or no
        cell passes.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_counts()
    >>> cells = mnnlab.quality(adata, batch_key="batch", min_counts=1500, doublets="mark")
    >>> filtered = mnnlab.filter_cells(adata, by=cells)
    """
    raw_thresholds = {
        "min_genes": min_genes,
        "max_genes": max_genes,
        "min_counts": min_counts,
        "max_counts": max_counts,
        "max_mito": max_mito,
        "mito_genes": mito_genes,
        "mads": mads,
        "doublets": doublets,
    }
    thresholds = validate_model(Thresholds, raw_thresholds, "QC threshold")
    if isinstance(data, pd.DataFrame):
        for step in load_steps(data):
            record_arguments(batch_key=batch_key or step.arguments.get("batch_key"))
        metrics = data.filter(["batch", *QC_TITLES, "cluster", "distinct", *_DOUBLET_COLUMNS])
        return _apply_thresholds_and_warn(metrics, thresholds)

    require_anndata(data)
    batches = encode_test_design(data.obs, batch_key, None).batches
    expression = None
    metrics = pd.DataFrame(index=data.obs_names)
    if has_genes(data):
        expression = find_expression(data, layer, batches if batch_key else None)
        metrics = _compute_qc_metrics(expression, thresholds.mito_genes)
    if batch_key:
        metrics["batch"] = batches.to_categorical()
    if thresholds.mads and expression is not None and "genes" in metrics:
        is_mito_gene = is_mitochondrial(expression.var, thresholds.mito_genes)
        metrics = find_distinct_populations(
            expression, batches, metrics, is_mito_gene, resolve_device(device), cache
        )
    if thresholds.doublets and expression is not None and "counts" in metrics:
        scores = _score_passing_cells(expression, batches, metrics, thresholds, cache, rng, device)
        metrics["doublet_score"] = scores
        metrics["doublet"] = scores > DOUBLET_SCORE_THRESHOLD
    return _apply_thresholds_and_warn(metrics, thresholds)


def _compute_qc_metrics(expression: Expression, mito_genes: list[str] | None) -> pd.DataFrame:
    """Compute those of `genes`, `counts` and `mito` that the matrix's value type allows."""
    mito_indicator = is_mitochondrial(expression.var, mito_genes).astype(np.float32)

    def process_chunk(chunk: sp.csr_array, rows: np.ndarray) -> np.ndarray:
        expression.validate_chunk(chunk, rows)
        n_detected = np.diff(chunk.indptr) if chunk.data.all() else (chunk != 0).sum(axis=1)
        total_counts = compute_row_totals(chunk)
        mito_percentage = 100 * (chunk @ mito_indicator) / np.maximum(total_counts, 1e-9)
        return np.stack([n_detected, total_counts, mito_percentage], axis=1)

    values = np.concatenate(list(expression.map_chunks(process_chunk, "Quality measures")))
    n_metrics_by_value_type = {"scaled": 0, "log": 1, "counts": 3 if mito_indicator.any() else 2}
    n_metrics = n_metrics_by_value_type[expression.value_type]
    metrics = pd.DataFrame(values[:, :n_metrics], expression.cells, list(QC_TITLES)[:n_metrics])
    if expression.counts and expression.inverse_log:
        # The matrix was recovered from normalized logs, so its totals are not the cells' counts.
        return metrics.drop(columns="counts")
    return metrics


def _score_passing_cells(
    expression: Expression,
    batches: Groups,
    metrics: pd.DataFrame,
    thresholds: Thresholds,
    cache: CacheDirectory,
    rng: int,
    device: str,
) -> np.ndarray:
    """Compute doublet scores among the cells that pass all other `thresholds`; NaN elsewhere."""
    other_thresholds = thresholds.model_copy(update={"doublets": False})
    is_passing = apply_qc_thresholds(metrics, other_thresholds)["passed"].to_numpy()
    arguments = (np.where(is_passing, batches.codes, -1), resolve_seed(rng), resolve_device(device))
    matrix_digest = expression.compute_digest() if cache else None
    return load_or_compute(
        cache if matrix_digest else None,
        lambda: {"scores": compute_doublet_scores(expression, *arguments)},
        "doublets",
        matrix_digest,
        *arguments,
    )["scores"]


def _apply_thresholds_and_warn(metrics: pd.DataFrame, thresholds: Thresholds) -> pd.DataFrame:
    table = apply_qc_thresholds(metrics, thresholds)
    if table.attrs["unapplied"]:
        warn(table.attrs["unapplied"])
    record_details(metrics=[name for name in QC_TITLES if name in table])
    if thresholds.mads and "distinct" in table:
        record_details(n_distinct=table["distinct"].sum())
    if thresholds.doublets and "doublet" in table:
        record_details(
            n_doublets=table["doublet"].sum(), expected_doublet_rate=EXPECTED_DOUBLET_RATE
        )
    return table


@translate_memory_errors
@record_step("output")
def filter_cells(
    adata: AnnData,
    *,
    batch_key: BatchKey | None = None,
    layer: str | None = None,
    min_genes: float | None = None,
    max_genes: float | None = None,
    min_counts: float | None = None,
    max_counts: float | None = None,
    max_mito: float | None = None,
    mito_genes: str | Sequence[str] | None = None,
    mads: float | None = None,
    doublets: bool | Literal["mark"] = False,
    by: pd.DataFrame | None = None,
    cache: CacheDirectory = None,
    rng: int = 0,
    device: str = "auto",
) -> AnnData:
    """Return a copy of `adata` with the cells that pass QC thresholds.

    No threshold is applied by default.

    Parameters
    ----------
    adata
        AnnData, in memory or backed. It is not modified.
    batch_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine. `mads` and
        `doublets` apply within each sample. If `None`, all cells form one sample.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.
    min_genes, max_genes
        Lower and upper limit on the number of detected genes.
    min_counts, max_counts
        Lower and upper limit on the total counts.
    max_mito
        Upper limit on the percentage of mitochondrial counts, from 0 to 100.
    mito_genes
        Names of the mitochondrial genes. If `None`, they are detected.
    mads
        Maximum number of median absolute deviations between a cell and its sample's median, in
        log detected genes, log total counts and (upwards only) mitochondrial percentage. A
        population with marker genes of its own, such as platelets, is measured from its own median.
    doublets
        If `True`, doublets are removed.
    by
        A table that `quality` returned for these cells, to use instead of thresholds.
    cache
        Directory in which doublet scores and the PCA for `mads` are cached, as in `integrate`.
    rng
        Random seed for simulating doublets.
    device
        Device for `mads` and `doublets`, as in `integrate`.

    Returns
    -------
    anndata.AnnData
        The cells that pass. Backed matrices are loaded if they fit in memory, and otherwise stay
        on disk. If doublets were scored, `obs` has `mnnlab_doublet_score` and `mnnlab_doublet`.

    Raises
    ------
    InputError
        If a threshold is invalid or cannot be applied, no cell passes, or `by` is combined with
        thresholds or describes other cells.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_counts()
    >>> filtered = mnnlab.filter_cells(adata, batch_key="batch", min_genes=200, doublets=True)
    """
    require_anndata(adata)
    if adata.is_view and adata.isbacked:  # anndata cannot subset a backed view again
        adata = adata.to_memory()
    thresholds: dict[str, Any] = {
        "min_genes": min_genes,
        "max_genes": max_genes,
        "min_counts": min_counts,
        "max_counts": max_counts,
        "max_mito": max_mito,
        "mito_genes": mito_genes,
        "mads": mads,
        "doublets": doublets,
    }
    if by is None:
        by = quality(
            adata,
            batch_key=batch_key,
            layer=layer,
            cache=cache,
            rng=rng,
            device=device,
            **thresholds,
        )
    else:
        _validate_qc_table(by, adata, thresholds)
    record_details(quality=by)
    if "reason" in by:
        record_details(samples=sample_quality(by).to_dict("split"))
    is_passing = by["passed"].to_numpy()
    filtered = _subset_cells(adata, is_passing)
    for name in by.filter(_DOUBLET_COLUMNS):
        filtered.obs[f"mnnlab_{name}"] = by[name].to_numpy()[is_passing]
    return filtered


def _validate_qc_table(by: pd.DataFrame, adata: AnnData, thresholds: dict[str, Any]) -> None:
    requested_names = [
        name
        for name, value in thresholds.items()
        if value is not Thresholds.model_fields[name].default
    ]
    if requested_names:
        raise InputError(
            f"by cannot be combined with {format_names(requested_names)}. Pass the thresholds "
            "to mnnlab.quality, or omit by."
        )
    if not by.index.equals(adata.obs_names):
        raise InputError(
            f"by.index ({len(by):,} rows) does not match adata.obs_names ({adata.n_obs:,} cells). "
            "Recompute by with mnnlab.quality(adata)."
        )


def _subset_cells(adata: AnnData, cell_mask: np.ndarray) -> AnnData:
    """Copy the cells in `cell_mask`. Backed matrices that exceed the free memory stay on disk."""
    backed_matrices = list_backed_matrices(adata)
    with suppress_anndata_warnings():
        if not backed_matrices:
            return adata[cell_mask].copy()
        n_stored_values = sum(map(count_stored_values, backed_matrices))
        if has_memory_headroom(_BYTES_PER_STORED_VALUE * n_stored_values):
            return adata[cell_mask].to_memory()
        annotations = make_shallow_copy(adata, lambda _: None)[cell_mask].copy()

    rows = np.flatnonzero(cell_mask)
    slots: dict[str, Any] = {name: dict(getattr(annotations, name)) for name in ANNOTATION_SLOTS}
    return make_shallow_copy(
        adata,
        lambda matrix: _select_rows(to_row_major(matrix, "a matrix"), rows),
        obs=annotations.obs,
        **slots,
    )


def _select_rows(matrix: Any, rows: np.ndarray) -> Any:
    return matrix[rows] if is_in_memory(matrix) else BackedRowView(matrix, rows)

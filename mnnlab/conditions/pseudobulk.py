"""Aggregation of raw counts by sample and group."""

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.expression import Expression
from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import find_expression, require_anndata
from mnnlab.data.memory import require_memory
from mnnlab.data.obs_columns import BatchKey, encode_test_design
from mnnlab.data.sparse import stack_by_group
from mnnlab.errors import InputError, translate_memory_errors

_MAX_INSPECTED_CELLS = 200


@translate_memory_errors
def sum_counts(
    adata: AnnData, *, sample_key: BatchKey, group_key: str | None = None, layer: str | None = None
) -> AnnData:
    """Aggregate raw counts into one pseudobulk profile per sample and group.

    Parameters
    ----------
    adata
        AnnData with raw counts, in memory or backed. It is not modified.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine.
    group_key
        Column of `adata.obs` with cell types or clusters. Cells with a missing value are excluded.
        If `None`, all cells form one group.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the count matrix is detected.

    Returns
    -------
    anndata.AnnData
        Shape `(n_profiles, n_genes)`, with int64 sums in `X`, and the `obs` columns `sample`,
        `group` and `cells` (the number of cells aggregated).

    Raises
    ------
    InputError
        If a column is missing or the matrix does not contain raw counts.
    """
    require_anndata(adata)
    design = encode_test_design(adata.obs, sample_key, group_key)
    counts = find_raw_counts(adata, layer, design.batches)
    return aggregate_counts(counts, design.batches, design.labels)


def aggregate_counts(counts: Expression, samples: Groups, groups: Groups | None) -> AnnData:
    """Sum `counts` over the cells of each combination of `samples` and `groups` that occurs."""
    groups = groups or Groups(np.zeros_like(samples.codes), ("all cells",))
    cell_keys = np.where(groups.codes < 0, -1, groups.codes * len(samples) + samples.codes)
    profile_keys, profile_codes = np.unique(cell_keys, return_inverse=True)
    n_profiles = len(profile_keys)
    n_genes = len(counts.genes)
    require_memory(16 * n_profiles * n_genes, "Summing counts", "Use fewer groups.")

    def sum_chunk(chunk: sp.csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts.validate_chunk(chunk, rows)
        chunk_codes, stacked = stack_by_group(chunk, profile_codes[rows])
        return chunk_codes, (stacked @ np.ones(len(rows))).reshape(len(chunk_codes), -1)

    sums = np.zeros((n_profiles, n_genes))
    for codes, chunk_sums in counts.map_chunks(sum_chunk, "Summing counts", groups=profile_codes):
        sums[codes] += chunk_sums

    is_labeled = profile_keys >= 0
    group_codes, sample_codes = np.divmod(profile_keys[is_labeled], len(samples))
    obs = pd.DataFrame(
        {
            "sample": np.array(samples.names)[sample_codes],
            "group": np.array(groups.names)[group_codes],
            "cells": np.bincount(profile_codes)[is_labeled],
        }
    )
    var = counts.get_gene_table().set_index("gene").rename_axis(None)
    return AnnData(sums[is_labeled].round().astype(np.int64), obs.rename(index=str), var)


def find_raw_counts(adata: AnnData, layer: str | None, samples: Groups) -> Expression:
    """Find the raw counts of `adata`, or raise `InputError` if it has only transformed values."""
    expression = find_expression(adata, layer, samples)
    if expression.inverse_log and expression.counts:
        expression = expression.counts
    if expression.value_type == "counts" and not _is_normalized(expression):
        return expression
    value_type = "normalised" if expression.value_type == "counts" else expression.value_type
    raise InputError(
        f"Comparing conditions needs raw counts, but {expression.location} holds {value_type} "
        "values. Put the counts in layers['counts'], or name their layer."
    )


def _is_normalized(counts: Expression) -> bool:
    """Distinguish normalized values from estimated counts, which are fractional too.

    Normalized cells have equal totals, or values that are multiples of a per-cell factor.
    """
    if counts.inverse_log:
        return True
    n_cells = len(counts.cells)
    rows = np.arange(0, n_cells, n_cells // _MAX_INSPECTED_CELLS + 1)
    matrix = sp.csr_array(counts.read_unnormalized(None, rows))
    stored_by_cell = np.split(matrix.data, matrix.indptr[1:-1])
    positive_by_cell = [values[values > 0] for values in stored_by_cell if values.any()]
    if not positive_by_cell or _is_integer_valued(matrix.data):
        return False
    totals = np.array([values.sum() for values in positive_by_cell])
    if totals.std() < 0.02 * totals.mean():
        return True
    is_rescaled = [
        _is_integer_valued(values / values.min()) and not _is_integer_valued(values)
        for values in positive_by_cell
    ]
    return bool(np.mean(is_rescaled) > 0.5)


def _is_integer_valued(values: np.ndarray) -> bool:
    return bool(np.mean(np.abs(values - values.round()) < 0.01) > 0.99)

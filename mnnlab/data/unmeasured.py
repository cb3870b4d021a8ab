"""Genes that some cells' files never measured: from the join's record, or else inferred."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.expression import Expression
from mnnlab.data.gene_lists import find_pooled_batches, load_gene_lists
from mnnlab.data.groups import Design, Groups
from mnnlab.data.padding import Absences, exclude_cell_type_markers, sample_batches
from mnnlab.data.sparse import replace_values, stack_by_group

_MAX_PATTERNS = 8


def find_unmeasured_in_cells(
    adata: AnnData, expression: Expression, batches: Groups | None, groups: Groups
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of strata × genes, and each cell's stratum: its batch and gene list."""
    batches = batches or Groups.from_series(np.zeros(adata.n_obs))
    gene_lists = load_gene_lists(adata, expression.location, expression.gene_columns)
    is_pooled = find_pooled_batches(adata, batches) if gene_lists else np.ones(len(batches), bool)
    unmeasured = np.zeros((len(batches), len(expression.genes)), bool)
    if len(batches) > 1 and is_pooled.any():
        unmeasured = _infer_from_cells(expression, batches, groups, is_pooled)
    if gene_lists is None:
        return unmeasured, batches.codes
    strata, pairs = pd.factorize(gene_lists.codes * len(batches) + batches.codes)
    list_codes, batch_codes = np.divmod(pairs, len(batches))
    return unmeasured[batch_codes] | ~gene_lists.measured[list_codes], strata


def find_unmeasured_in_sums(
    adata: AnnData, expression: Expression, samples: Groups, sums: AnnData, conditions: pd.Series
) -> np.ndarray:
    """Return a mask of samples × genes, from `sum_counts` and each sample's condition."""
    names = list(samples.names)
    counts = sums.to_df().astype(float)
    sample_names = sums.obs["sample"]
    by_sample = counts.groupby(sample_names).sum().reindex(names, fill_value=0)
    absences = Absences.from_detections(by_sample.to_numpy())
    is_padded = absences.is_suspect
    if is_padded.any():
        if pd.api.types.is_float_dtype(conditions):  # a dose
            conditions = conditions > conditions.min()
        strata = sums.obs.groupby(["group", sample_names.map(conditions)], dropna=False).ngroup()
        cell_counts = sums.obs["cells"].groupby([sample_names, strata]).sum().unstack(fill_value=0)
        is_padded = absences.is_extensive | absences.is_unexplained(
            counts.groupby(strata).sum().to_numpy(),
            cell_counts.reindex(names, fill_value=0).to_numpy(),
        )
    gene_lists = load_gene_lists(adata, expression.location, expression.gene_columns)
    if gene_lists is None:
        return absences.build_mask(is_padded)
    is_padded = is_padded & find_pooled_batches(adata, samples)
    return absences.build_mask(is_padded) | gene_lists.find_unmeasured(samples)


def find_padded_genes(
    expression: Expression, batches: Groups, detections: np.ndarray
) -> np.ndarray:
    """Return a mask of the genes that are padding in some batch, without knowing cell types."""
    absences = Absences.from_detections(detections)
    is_padded = exclude_cell_type_markers(expression, batches, absences, absences.is_suspect)
    return absences.build_mask(is_padded).any(axis=0)


def split_by_pattern(unmeasured: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield masks of strata, of the genes that all those measured, and of the genes to report.

    The first part has every stratum. The others follow the commonest patterns of unmeasured genes,
    and each also reports the genes of rarer patterns that it covers.
    """
    is_common = ~unmeasured.any(axis=0)
    yield np.ones(len(unmeasured), bool), is_common, is_common
    patterns, sizes = np.unique(unmeasured[:, ~is_common], axis=1, return_counts=True)
    commonest = patterns.T[np.argsort(-sizes, kind="stable")[:_MAX_PATTERNS]]
    is_reported = is_common
    for is_excluded in sorted(commonest, key=np.count_nonzero):
        is_measured = ~unmeasured[~is_excluded].any(axis=0)
        if not is_excluded.all():
            yield ~is_excluded, is_measured, is_measured & ~is_reported
            is_reported = is_reported | is_measured


def _infer_from_cells(
    expression: Expression, batches: Groups, groups: Groups, is_pooled: np.ndarray
) -> np.ndarray:
    """All cells are read only if a sample of them suggests padding."""
    for rows in (sample_batches(batches), np.arange(len(batches.codes))):
        absences = Absences.from_detections(_count_detections(expression, batches, rows))
        if not (is_suspect := absences.is_suspect & is_pooled).any():
            return absences.build_mask(is_suspect)
    is_unexplained = absences.is_unexplained(
        _count_detections(expression, groups, np.flatnonzero(groups.codes >= 0)),
        Design(batches, groups).count_cells().to_numpy()[: len(groups)].T,
    )
    is_doubtful = absences.is_extensive & ~is_unexplained
    is_padded = is_unexplained | exclude_cell_type_markers(
        expression, batches, absences, is_doubtful
    )
    return absences.build_mask(is_padded & is_pooled)


def _count_detections(expression: Expression, groups: Groups, rows: np.ndarray) -> np.ndarray:
    def count_chunk(chunk: sp.csr_array, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_detected = replace_values(chunk, (chunk.data > 0).astype(np.float32))
        present, stacked = stack_by_group(is_detected, groups.codes[indices])
        return present, (stacked @ np.ones(len(indices), np.float32)).reshape(len(present), -1)

    totals = np.zeros((len(groups), len(expression.genes)), np.float32)
    chunk_counts = expression.map_chunks(
        count_chunk, "Finding measured genes", rows, groups.codes[rows]
    )
    for present, counts in chunk_counts:
        totals[present] += counts
    return totals

"""Selection of highly variable genes, from moments accumulated in one pass over the cells."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mnnlab.core.group_merging import merge_similar_groups
from mnnlab.core.sampling import sample_stratified
from mnnlab.data.expression import Expression
from mnnlab.data.groups import Groups
from mnnlab.data.sparse import square_values, stack_by_group
from mnnlab.data.unmeasured import find_padded_genes
from mnnlab.errors import InputError

_N_MEAN_BINS = 20
_MIN_CELLS_PER_BATCH = 200
_N_COMPARED_GENES = 200
_MAX_CHANCE_DIFFERENCE = 2.5

type ChunkCallback = Callable[[sp.csr_array, np.ndarray], None]


class GeneMoments(NamedTuple):
    """Per-batch moments of normalized expression on the linear scale."""

    sums: np.ndarray  # batches × genes
    sums_of_squares: np.ndarray  # batches × genes
    batch_sizes: np.ndarray  # the number of cells summed in each batch
    n_empty_cells: int
    batches: Groups


class _ChunkMoments(NamedTuple):
    """The part of `GeneMoments` from one chunk, with a row for each of `batch_codes`."""

    batch_codes: np.ndarray
    sums: np.ndarray
    sums_of_squares: np.ndarray
    n_empty_cells: int


def compute_gene_moments(
    expression: Expression, batches: Groups, max_cells: int, on_chunk: ChunkCallback
) -> GeneMoments:
    """Compute the moments of each gene on a stratified sample of about `max_cells` cells.

    This is the first pass over the matrix, so it also validates every chunk and passes it to
    `on_chunk(chunk, rows)`, whether or not its cells are sampled.
    """
    n_genes = len(expression.genes)
    rng = np.random.default_rng(0)
    is_sampled = np.zeros(len(batches.codes), bool)
    is_sampled[sample_stratified(batches.codes, max_cells, _MIN_CELLS_PER_BATCH, rng)] = True

    def process_chunk(chunk: sp.csr_array, rows: np.ndarray) -> _ChunkMoments:
        expression.validate_chunk(chunk, rows)
        on_chunk(chunk, rows)
        n_empty_cells = int((np.diff(chunk.indptr) == 0).sum())
        row_mask = is_sampled[rows]
        if not row_mask.all():
            chunk = chunk[row_mask]
            rows = rows[row_mask]
        values, scale_factors = expression.to_linear_scale(chunk)
        batch_codes, stacked_values = stack_by_group(values, batches.codes[rows])
        sums = stacked_values @ scale_factors
        sums_of_squares = square_values(stacked_values) @ np.square(scale_factors)
        return _ChunkMoments(
            batch_codes,
            sums.reshape(-1, n_genes),
            sums_of_squares.reshape(-1, n_genes),
            n_empty_cells,
        )

    sums = np.zeros((len(batches), n_genes))
    sums_of_squares = np.zeros((len(batches), n_genes))
    n_empty_cells = 0
    for moments in expression.map_chunks(process_chunk, "Gene statistics", groups=batches.codes):
        sums[moments.batch_codes] += moments.sums
        sums_of_squares[moments.batch_codes] += moments.sums_of_squares
        n_empty_cells += moments.n_empty_cells
    batch_sizes = np.bincount(batches.codes[is_sampled])
    return GeneMoments(sums, sums_of_squares, batch_sizes, n_empty_cells, batches)


def find_usable_genes(expression: Expression, moments: GeneMoments) -> np.ndarray:
    """Return a mask of the eligible genes that vary, and that every batch measured."""
    n_cells = moments.batch_sizes.sum()
    sums = moments.sums.sum(axis=0)
    sums_of_squares = moments.sums_of_squares.sum(axis=0)
    is_usable = sums_of_squares - sums**2 / n_cells > 1e-5 * sums_of_squares
    if expression.is_eligible is not None:
        is_usable &= expression.is_eligible
    if expression.is_measured is not None:
        is_usable &= expression.is_measured
    if expression.value_type != "scaled" and expression.may_be_padded:
        effective_detections = moments.sums**2 / moments.sums_of_squares.clip(min=1e-20)
        is_usable &= ~find_padded_genes(expression, moments.batches, effective_detections)
    if is_usable.sum() < 2:
        raise InputError(
            f"Only {is_usable.sum()} genes of {expression.location} vary between cells, so there "
            "is nothing to embed. Check that it holds the counts, or name them with layer=."
        )
    return is_usable


def select_highly_variable_genes(
    expression: Expression, moments: GeneMoments, is_usable: np.ndarray, n_genes: int
) -> np.ndarray:
    """Return the ascending columns of the `n_genes` genes with the highest normalized dispersion.

    The ranking follows scanpy's default flavor, with the pooled within-batch variance. A gene is
    then not selected for its batch effect, while markers of a type unique to one batch still are.
    """
    if is_usable.sum() <= n_genes:
        return np.flatnonzero(is_usable)
    n_cells = moments.batch_sizes.sum()
    sums = moments.sums.sum(axis=0)
    sums_of_squares = moments.sums_of_squares.sum(axis=0)
    means = sums / n_cells
    variances = (sums_of_squares - _compute_batch_sum_of_squares(moments)) / n_cells
    if expression.value_type == "scaled":
        scores = np.where(is_usable, variances, -np.inf)
    else:
        # sums² / sums_of_squares is the effective number of cells that express a gene.
        is_in_several_cells = sums**2 > 2 * sums_of_squares
        is_ranked = is_usable & (variances > 0) & is_in_several_cells
        scores = np.where(is_usable, -1e9, -np.inf)
        if is_ranked.any():
            scores[is_ranked] = _normalize_dispersions(means[is_ranked], variances[is_ranked])
    return np.sort(np.argsort(-scores, kind="stable")[:n_genes])


def _compute_batch_sum_of_squares(moments: GeneMoments) -> np.ndarray:
    """Compute `Σ batch size × batch mean²` for each gene.

    Batches that differ only by chance are merged first, so that splitting a batch without a
    technical cause changes no gene's rank.
    """
    sizes = moments.batch_sizes
    gene_order = np.argsort(-moments.sums_of_squares.sum(axis=0), kind="stable")
    compared_genes = gene_order[:_N_COMPARED_GENES]
    means = moments.sums[:, compared_genes] / sizes[:, None]
    mean_squares = moments.sums_of_squares[:, compared_genes] / sizes[:, None]
    variances = (mean_squares - means**2).clip(min=0)
    merged_codes = merge_similar_groups(means, variances, sizes, _MAX_CHANCE_DIFFERENCE)
    n_batches = len(merged_codes)
    membership = sp.csr_array((np.ones(n_batches), (merged_codes, np.arange(n_batches))))
    return (1 / np.maximum(membership @ sizes, 1)) @ np.square(membership @ moments.sums)


def _normalize_dispersions(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Compute z-scores of the log dispersions within bins of mean expression."""
    log_dispersions = pd.Series(np.log(variances / means))
    by_bin = log_dispersions.groupby(pd.cut(np.log1p(means), _N_MEAN_BINS, labels=False))
    z_scores = (log_dispersions - by_bin.transform("mean")) / by_bin.transform("std")
    return z_scores.fillna(1).to_numpy()  # as in scanpy, a gene alone in its bin scores 1

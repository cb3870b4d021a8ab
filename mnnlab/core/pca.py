"""Principal component analysis of matrices of shape `(n_cells, n_genes)`."""

from collections.abc import Callable, Iterable, Iterator

import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import iter_row_copies, to_float_tensor
from mnnlab.core.eigen import compute_top_eigenpairs
from mnnlab.core.scaling import Scaling
from mnnlab.core.sparse_rows import SparseRows, TransposedRows

_MAX_FIT_ROWS = 30_000
_TOLERANCE = 0.015  # approached only by noise components, whose variances are nearly equal
_MAX_SPARSE_DENSITY = 0.3  # above this, an explicit scatter matrix is faster
_DENSE_CHUNK_ROWS = 2048


def fit_principal_axes(chunks: Iterable[Tensor], n_components: int) -> tuple[Tensor, Tensor]:
    """Return the mean of the rows in `chunks`, and loadings of shape `(n_genes, n_components)`."""
    mean, scatter, n_rows = _accumulate_scatter(chunks)
    n_components = _limit_components(n_components, n_rows)
    _, loadings = compute_top_eigenpairs(scatter.matmul, len(scatter), n_components, scatter)
    return mean, loadings


def fit_sparse_principal_axes(
    values: sp.csr_array, scales: Tensor, n_components: int
) -> tuple[Tensor, Tensor]:
    """Fit one PCA of `values * scale` for each row `scale` of `scales`.

    Returns the column means of `values`, and loadings of shape `(n_scales, n_genes, n_components)`.
    """
    n_rows, n_columns = values.shape
    mean, multiply_scatter = _build_scatter_operator(values, scales)

    def multiply_scaled_scatter(vectors: Tensor) -> Tensor:
        # One product serves all scalings, because twice the columns cost little more.
        stacked = (scales[:, :, None] * vectors).transpose(0, 1)
        products = multiply_scatter(stacked.flatten(1)).view(stacked.shape)
        return scales[:, :, None] * products.transpose(0, 1)

    _, loadings = compute_top_eigenpairs(
        multiply_scaled_scatter,
        n_columns,
        _limit_components(n_components, n_rows),
        like=scales,
        tolerance=_TOLERANCE,
        n_operators=len(scales),
        first_check_factor=7,
    )
    return mean, loadings


def compute_pca_scores(
    values: Tensor,
    n_components: int,
    scaling: Scaling | None = None,
    fit_rows: Tensor | None = None,
    output_rows: Tensor | None = None,
) -> Tensor:
    """Project `values[output_rows]` on axes fitted to an evenly spaced sample of `fit_rows`.

    Both default to all rows. `scaling` is applied block by block, to avoid a copy of `values`.
    """

    def iter_scaled_blocks(rows: Tensor | None) -> Iterator[Tensor]:
        for block in iter_row_copies(values, rows):
            yield scaling.scale_dense_(block) if scaling else block

    if fit_rows is None:
        fit_rows = torch.arange(len(values), device=values.device)
    stride = -(-len(fit_rows) // _MAX_FIT_ROWS)
    sample_rows = fit_rows[::stride]
    # Approximate centering avoids a loss of precision in the scatter matrix.
    origin = next(iter_scaled_blocks(sample_rows)).mean(dim=0)
    shifted_blocks = (block.sub_(origin) for block in iter_scaled_blocks(sample_rows))
    residual_mean, loadings = fit_principal_axes(shifted_blocks, n_components)
    origin += residual_mean

    n_output_rows = len(values if output_rows is None else output_rows)
    scores = values.new_empty(n_output_rows, loadings.shape[1])
    start = 0
    for block in iter_scaled_blocks(output_rows):
        scores[start : start + len(block)] = block.sub_(origin) @ loadings
        start += len(block)
    return scores


def _limit_components(n_components: int, n_rows: int) -> int:
    return max(1, min(n_components, n_rows - 1))


def _build_scatter_operator(
    values: sp.csr_array, like: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return the column means of `values`, and a function that multiplies by its scatter matrix."""
    n_rows, n_columns = values.shape
    if values.nnz > _MAX_SPARSE_DENSITY * n_rows * n_columns:
        chunks = (
            to_float_tensor(values[start : start + _DENSE_CHUNK_ROWS].toarray(), like.device)
            for start in range(0, n_rows, _DENSE_CHUNK_ROWS)
        )
        mean, scatter, _ = _accumulate_scatter(chunks)
        return mean, scatter.matmul

    matrix = SparseRows.from_csr(values, like.device)
    transposed = TransposedRows.from_csr(values, like.device)
    mean = (transposed @ like.new_ones(n_rows, 1))[:, 0] / n_rows

    def multiply_scatter(vectors: Tensor) -> Tensor:
        return transposed @ (matrix @ vectors).sub_(mean @ vectors)

    return mean, multiply_scatter


def _accumulate_scatter(chunks: Iterable[Tensor]) -> tuple[Tensor, Tensor, int]:
    """Return the mean, the centered scatter matrix and the number of the rows in `chunks`."""
    n_rows = 0
    for chunk in chunks:
        if n_rows == 0:
            n_columns = chunk.shape[1]
            half = n_columns // 2
            column_sums = chunk.new_zeros(n_columns)
            scatter = chunk.new_zeros(n_columns, n_columns)
        n_rows += len(chunk)
        column_sums += chunk.sum(dim=0)
        # The scatter matrix is symmetric, so its upper right quadrant is copied, not computed.
        scatter[:, :half] += chunk.T @ chunk[:, :half]
        scatter[half:, half:] += chunk[:, half:].T @ chunk[:, half:]
    scatter[:half, half:] = scatter[half:, :half].T
    mean = column_sums / n_rows
    return mean, scatter.sub_(torch.outer(column_sums, mean)), n_rows

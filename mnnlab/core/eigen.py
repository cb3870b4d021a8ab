"""Leading eigenpairs of a symmetric operator that is too large to materialize."""

from collections.abc import Callable

import torch
from torch import Tensor

_BLOCK_SIZE = 16
_CHECK_INTERVAL = 4 * _BLOCK_SIZE  # basis vectors between convergence checks
_MAX_BASIS_VECTORS = 768
_EXTRA_COLUMNS = 14  # random ones, for eigenvectors that the start of a refinement lacks


def compute_top_eigenpairs(
    apply_operator: Callable[[Tensor], Tensor],
    size: int,
    k: int,
    like: Tensor,
    tolerance: float = 2e-3,
    *,
    n_operators: int | None = None,
    first_check_factor: int = 3,
) -> tuple[Tensor, Tensor]:
    """Compute the `k` largest eigenvalues and their eigenvectors by block Lanczos iteration.

    The start vectors are fixed, so the result depends on no seed.

    Parameters
    ----------
    apply_operator
        Multiplies the `(size, size)` operator by a block of column vectors.
    size
        Dimension of the operator.
    k
        Number of eigenpairs, capped at `size`.
    like
        Tensor that supplies the dtype and device.
    tolerance
        Bound on each residual norm, relative to its eigenvalue.
    n_operators
        If set, the input of `apply_operator` and the results have a leading axis of this length.
    first_check_factor
        Convergence checks are expensive, so they start at `first_check_factor * k` basis vectors.

    Returns
    -------
    Eigenvalues in descending order, and eigenvectors of shape `(size, k)`.
    """
    k = min(k, size)
    batch_shape = [n_operators] if n_operators else []
    if size <= max(6 * k, 256):
        identity = torch.eye(size, dtype=like.dtype, device=like.device)
        identity = identity.expand(*batch_shape, -1, -1)
        return _compute_ritz_pairs(identity, apply_operator(identity), k)[:2]

    max_vectors = min(size, max(_MAX_BASIS_VECTORS, 8 * k)) // _BLOCK_SIZE * _BLOCK_SIZE
    basis = like.new_empty(*batch_shape, max_vectors, size).mT
    images = like.new_empty(*batch_shape, max_vectors, size).mT  # the operator times `basis`
    block = torch.randn(size, _BLOCK_SIZE, generator=torch.Generator().manual_seed(0)).to(like)
    for start in range(0, max_vectors, _BLOCK_SIZE):
        stop = start + _BLOCK_SIZE
        block = _orthonormalize_block(block, basis[..., :start])
        basis[..., start:stop] = block
        block = apply_operator(block)
        images[..., start:stop] = block
        is_check_due = stop >= first_check_factor * k and stop % _CHECK_INTERVAL == 0
        if is_check_due or stop == max_vectors:
            values, vectors, residuals = _compute_ritz_pairs(
                basis[..., :stop], images[..., :stop], k
            )
            if (residuals <= tolerance * values.abs() + 1e-6 * values[..., :1].abs()).all():
                break
    return values, vectors


def refine_top_eigenvectors(apply_operator: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Approximate as many leading eigenvectors as `start` has columns, by one subspace iteration.

    If `start` nearly spans them, this one wide product replaces the dozens of a Lanczos iteration.
    """
    generator = torch.Generator().manual_seed(0)
    random_columns = torch.randn(len(start), _EXTRA_COLUMNS, generator=generator).to(start)
    basis = torch.linalg.qr(torch.cat([start, random_columns], dim=1)).Q
    vectors = torch.linalg.svd(apply_operator(basis), full_matrices=False).U
    return _fix_signs(vectors[:, : start.shape[1]])


def _orthonormalize_block(block: Tensor, basis: Tensor) -> Tensor:
    """Make the columns of `block` orthonormal, and orthogonal to those of `basis`."""
    for _ in range(2):  # the second pass repairs a rank-deficient block
        block = torch.linalg.qr(block - basis @ (basis.mT @ block)).Q
    return block


def _compute_ritz_pairs(basis: Tensor, images: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `k` largest Ritz values, their vectors and their residual norms."""
    values, rotation = torch.linalg.eigh(basis.mT @ images)
    values = values[..., -k:].flip(-1)
    rotation = rotation[..., -k:].flip(-1)
    vectors = basis @ rotation
    residuals = (images @ rotation - vectors * values[..., None, :]).norm(dim=-2)
    return values, _fix_signs(vectors), residuals


def _fix_signs(vectors: Tensor) -> Tensor:
    """Make each column's largest entry positive. Signs are arbitrary, and would differ by run."""
    return vectors * vectors.gather(-2, vectors.abs().argmax(dim=-2, keepdim=True)).sign()

"""Seurat's diagonal canonical correlation analysis of two batches."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mnnlab.core.eigen import compute_top_eigenpairs

_MAX_FILTER_GENES = 200
_MAX_GENES_PER_TAIL = 50


def compute_canonical_vectors(
    first: Tensor, second: Tensor, n_components: int
) -> tuple[Tensor, Tensor]:
    """Compute the leading singular vectors U, V of Z₁Z₂ᵀ, where Z has each cell standardized.

    `first` and `second` are cells × genes. The cells × cells product is never formed: its two
    factors are applied in turn to a few vectors at a time.
    """
    if len(second) < len(first):  # the eigenproblem is solved on the smaller batch
        right_vectors, left_vectors = compute_canonical_vectors(second, first, n_components)
        return left_vectors, right_vectors
    first = normalize(first - first.mean(dim=1, keepdim=True))
    second = normalize(second - second.mean(dim=1, keepdim=True))

    def project_to_second(vectors: Tensor) -> Tensor:
        return second @ (first.T @ vectors)

    def apply_gram_matrix(vectors: Tensor) -> Tensor:
        return first @ (second.T @ project_to_second(vectors))

    n_cells, n_genes = first.shape
    n_vectors = max(1, min(n_components, n_cells - 1, n_genes - 1))
    _, left_vectors = compute_top_eigenpairs(apply_gram_matrix, n_cells, n_vectors, first)
    return left_vectors, normalize(project_to_second(left_vectors), dim=0)


def select_top_loading_genes(loadings: Tensor) -> Tensor:
    """Select equally many genes from both tails of each component, up to Seurat's maximum."""
    n_genes, n_components = loadings.shape
    ranks = loadings.argsort(dim=0).argsort(dim=0)
    tail_ranks = torch.minimum(ranks, n_genes - 1 - ranks).amin(dim=1)
    max_genes = max(_MAX_FILTER_GENES, 2 * n_components)
    allowed_tail_sizes = [
        size for size in range(1, _MAX_GENES_PER_TAIL + 1) if (tail_ranks < size).sum() < max_genes
    ]
    return (tail_ranks < max(allowed_tail_sizes, default=1)).nonzero()[:, 0]

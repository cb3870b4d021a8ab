"""Mean profiles of groups of cells, in expression or in an embedding."""

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.expression import Expression
from mnnlab.data.runs import RunRecord

_N_PROFILE_GENES = 1000
_MAX_CELLS_PER_GROUP = 1000


def compute_group_means(values: np.ndarray | sp.csr_array, codes: np.ndarray) -> np.ndarray:
    """Average the rows of `values` by `codes`, which run from 0."""
    weights = 1 / np.bincount(codes)[codes]
    means = sp.csr_array((weights, (codes, np.arange(len(codes))))) @ values
    return means.toarray() if sp.issparse(means) else means


def compute_expression_profiles(expression: Expression, codes: np.ndarray) -> np.ndarray:
    """Compute each group's mean log expression of the genes that vary most between the groups.

    Cells with the code -1 are excluded, and a large group is represented by evenly spaced cells.
    """
    order = np.argsort(codes, kind="stable")
    groups = np.split(order, np.searchsorted(codes[order], np.arange(codes.max() + 1)))[1:]
    subsamples = [group[:: len(group) // _MAX_CELLS_PER_GROUP + 1] for group in groups]
    rows = np.sort(np.concatenate(subsamples))
    sizes = np.bincount(codes[rows])

    def sum_chunk(chunk: sp.csr_array, chunk_rows: np.ndarray) -> sp.csr_array:
        positions = (codes[chunk_rows], np.arange(len(chunk_rows)))
        indicators = sp.csr_array(
            (np.ones(len(chunk_rows)), positions), (len(sizes), len(chunk_rows))
        )
        return indicators @ expression.log_normalize(chunk)

    sums = sp.csr_array(sum(expression.map_chunks(sum_chunk, "Averaging", rows)))
    means = sums.toarray() / np.maximum(sizes, 1)[:, None]
    variances = np.sqrt(sizes) @ np.square(center_profiles(means, sizes))
    return means[:, np.argsort(-variances)[:_N_PROFILE_GENES]]


def center_profiles(profiles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Subtract a mean in which neither the largest group nor many tiny ones dominate."""
    return profiles - np.average(profiles, axis=0, weights=np.sqrt(sizes))


def find_run_embedding(adata: AnnData, key: str | None = None) -> np.ndarray | None:
    """Find the embedding of the run `key`, or else of the latest run that has an unedited one."""
    runs = RunRecord.load_all(adata)
    for run in sorted(runs.values(), key=lambda run: (run.key != key, -run.fit.order)):
        if run.key in adata.obsm and not run.is_outdated(adata):
            return np.asarray(adata.obsm[run.key])
    return None

"""Tabulate the cell pairs of a run by cell type or batch."""

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.groups import Groups
from mnnlab.data.obs_columns import encode_design
from mnnlab.errors import translate_memory_errors
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import get_batch_key


@translate_memory_errors
def count_pairs(
    adata: AnnData | Result,
    *,
    group_key: str | None = None,
    key: str | None = None,
    round: int | None = None,
    between: tuple[str | None, str | None] = (None, None),
) -> pd.DataFrame:
    """Count the cell pairs (MNN pairs or anchors) of a run that join each two groups.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`. It is not modified.
    group_key
        Column of `adata.obs` with cell types or clusters. Pairs with an unlabelled cell are
        excluded. If `None`, the groups are the batches.
    key
        The run. If `None`, the latest.
    round
        The round of an iterative method. If `None`, the round that gave the result.
    between
        The batch of the rows and the batch of the columns. `None` stands for any batch.

    Returns
    -------
    Square DataFrame of pair counts, with one row and one column per group. Its axes are named
    after `between`. It is symmetric if `between` names no batch.

    Raises
    ------
    InputError
        If the run, the column `group_key` or a batch in `between` does not exist.

    Examples
    --------
    >>> counts = mnnlab.count_pairs(adata, group_key="cell_type")
    >>> fraction = mnnlab.mismatched_share(counts)
    """
    result = to_result(adata, key)
    design = encode_design(result.adata.obs, get_batch_key(result), group_key)
    groups = design.labels or design.batches
    pairs = result.pairs
    if round is not None:
        all_pairs = result.pairs_by_round
        pairs = all_pairs[all_pairs["round"] == round].to_numpy(int)[:, 1:]
    if any(between):
        pairs = _select_oriented_pairs(pairs, design.batches, between)

    pair_codes = groups.codes[pairs]
    pair_codes = pair_codes[(pair_codes >= 0).all(axis=1)]
    counts = np.zeros((len(groups), len(groups)), dtype=int)
    np.add.at(counts, tuple(pair_codes.T), 1)
    if not any(between):
        counts = counts + counts.T - np.diag(counts.diagonal())
    index, columns = (pd.Index(groups.names, name=f"In {name or 'any batch'}") for name in between)
    return pd.DataFrame(counts, index, columns)


def mismatched_share(counts: pd.DataFrame) -> float:
    """Compute the fraction of pairs that join cells of different groups.

    Parameters
    ----------
    counts
        Table returned by `count_pairs`.

    Returns
    -------
    The fraction of pairs off the diagonal of `counts`, or NaN if there are no pairs.
    """
    n_pairs = count_total_pairs(counts)
    return 1 - float(np.trace(counts)) / n_pairs if n_pairs else np.nan


def count_total_pairs(counts: pd.DataFrame) -> int:
    """Count the pairs in a table of `count_pairs`, where a symmetric table lists each twice."""
    is_symmetric = counts.columns.name in (counts.index.name, None)
    return int(np.sum(np.triu(counts) if is_symmetric else counts.to_numpy()))


def _select_oriented_pairs(
    pairs: np.ndarray, batches: Groups, batch_names: tuple[str | None, str | None]
) -> np.ndarray:
    """Return `pairs` in each orientation whose two cells are in `batch_names`, in that order."""
    pairs = np.concatenate([pairs, pairs[:, ::-1]])
    for side, name in enumerate(batch_names):
        if name:
            pairs = pairs[batches.codes[pairs[:, side]] == batches.get_code(name, "batch")]
    return pairs

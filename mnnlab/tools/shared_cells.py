"""Candidate pairings of the cells that two versions of a data set share.

Cell names alone do not identify cells: joining adds suffixes, and barcodes repeat between samples.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.expression import Expression
from mnnlab.data.features import find_first_indices
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.data.obs_columns import BatchKey, encode_batches
from mnnlab.data.sparse import replace_values
from mnnlab.errors import InputError
from mnnlab.io.barcodes import extract_sequences

# Sums of these weights are exact in int64, for any number of genes below 2^20.
_MAX_GENE_WEIGHT = 2**43


def iter_cell_pairings(
    adata: AnnData, previous: AnnData, batch_key: BatchKey | None
) -> Iterator[np.ndarray]:
    """Yield candidates for each cell's row in `previous`, with -1 for a cell that is not there."""
    with suppress(InputError):  # the data may have no genes
        yield _pair_by_detected_genes(find_expression(adata), find_expression(previous))
    batch_hashes = [(np.zeros(adata.n_obs, np.uint64), np.zeros(previous.n_obs, np.uint64))]
    if batch_key:
        with suppress(InputError):  # a single sample has no such column
            batch_hashes.append(
                (_hash_batches(adata, batch_key), _hash_batches(previous, batch_key))
            )
    previous_name_hashes = _hash_name_variants(previous.obs_names)
    for hashes in _hash_name_variants(adata.obs_names):
        for previous_hashes in previous_name_hashes:
            for batches, previous_batches in batch_hashes:
                yield _pair_unique_keys(hashes + batches, previous_hashes + previous_batches)


def _pair_by_detected_genes(expression: Expression, previous: Expression) -> np.ndarray:
    """Pair cells that have the same set of detected genes, which normalization does not change."""
    symbols = expression.symbols
    previous_symbols = previous.symbols
    shared_genes = symbols.drop_duplicates(keep=False).intersection(
        previous_symbols.drop_duplicates(keep=False)
    )
    weights = np.random.default_rng(0).integers(1, _MAX_GENE_WEIGHT, len(shared_genes))

    def hash_cells(matrix: Expression, genes: pd.Index) -> np.ndarray:
        gene_weights = np.append(weights, 0)[find_first_indices(shared_genes, genes)]

        def hash_chunk(chunk: sp.csr_array, rows: np.ndarray) -> np.ndarray:
            return replace_values(chunk, (chunk.data > 0).astype(np.int64)) @ gene_weights

        return np.concatenate(list(matrix.map_chunks(hash_chunk, "Matching cells")))

    return _pair_unique_keys(
        hash_cells(expression, symbols), hash_cells(previous, previous_symbols)
    )


def _hash_name_variants(names: pd.Index) -> list[np.ndarray]:
    """Hash the names as they are, without the suffix of a join, and as bare barcodes."""
    names = names.astype(str)
    variants = [names, names.str.replace(r"-[^-]*$", "", regex=True), extract_sequences(names)]
    return [pd.util.hash_array(item.to_numpy(object), categorize=False) for item in variants]


def _hash_batches(adata: AnnData, batch_key: BatchKey) -> np.ndarray:
    batches = encode_batches(adata.obs, batch_key)
    return pd.util.hash_array(np.array(batches.names, object))[batches.codes]


def _pair_unique_keys(keys: np.ndarray, previous_keys: np.ndarray) -> np.ndarray:
    """Return the index of each key in `previous_keys`, or -1 unless it occurs once in both."""
    unique_rows = np.flatnonzero(~pd.Index(previous_keys).duplicated(keep=False))
    rows = np.append(unique_rows, -1)[pd.Index(previous_keys[unique_rows]).get_indexer(keys)]
    return np.where(pd.Index(keys).duplicated(keep=False), -1, rows)

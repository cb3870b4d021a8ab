"""Wilcoxon rank-sum tests between groups of cells, pooled or within batches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from scipy.special import ndtr

from mnnlab.core.false_discovery import adjust_p_values
from mnnlab.core.parallel import map_parallel
from mnnlab.core.ranks import MAX_SEGMENTS, compute_rank_sums, pack_sort_keys
from mnnlab.data.expression import CORRECTED_KEY, Expression
from mnnlab.data.groups import REST_GROUP, Groups
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.data.memory import is_in_memory
from mnnlab.data.value_type import is_z_scored
from mnnlab.errors import InputError
from mnnlab.io.cache import Arrays, CacheDirectory, load_or_compute
from mnnlab.markers.criteria import DegCriteria
from mnnlab.markers.rank_statistics import compute_statistics

type Contrasts = Sequence[tuple[str, str]]

MIN_CELLS = 3
CONTRAST_COLUMNS = ["group", "versus"]
_STATISTIC_COLUMNS = [
    "z", "log_fold_change", "log2_fold_change", "share", "share_versus", "p", "p_adjusted",
    "one_batch_log_fold_change",
]  # fmt: skip
# Limits on one block of genes: its sort keys, and its genes × strata × groups sums.
_MAX_KEYS_PER_BLOCK = 110_000_000
_MIN_KEYS_PER_BLOCK = 2_500_000
_KEYS_PER_STORED_VALUE = 0.26  # four blocks, each with a quarter of the matrix's memory
_MAX_SUMS_PER_BLOCK = 4_000_000


def parse_contrasts(contrasts: Contrasts | None) -> Contrasts | None:
    """Convert `contrasts`, which may be a single pair, to a list of tuples."""
    if contrasts is None:
        return None
    pairs: Any = [contrasts] if contrasts and isinstance(contrasts[0], str) else contrasts
    if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
        raise InputError(
            f"contrasts={contrasts!r} is not valid. Give pairs, as in [('alpha', 'beta')]."
        )
    return [(group, versus) for group, versus in pairs]


def find_log_expression(
    adata: AnnData, layer: str | None = None, batches: Groups | None = None
) -> Expression:
    """Find the matrix to test. Corrected values are on the log scale, but may be negative."""
    if layer is None and adata.uns.get(CORRECTED_KEY) == "log":
        corrected = Expression(adata.X, adata.obs_names, adata.var_names, "corrected", "X")
        # The flag in `uns` remains if the values are scaled later.
        return replace(corrected, value_type="scaled") if is_z_scored(adata.X) else corrected
    return find_expression(adata, layer, batches)


def require_fold_changes(expression: Expression) -> Expression:
    """Return `expression`, or raise `InputError` if it is scaled and so has no fold changes."""
    if expression.value_type == "scaled":
        raise InputError(
            f"{expression.location} holds scaled values, which have no fold changes. "
            "Give counts or log-normalised values, with layer= if they are in a layer."
        )
    return expression


def compare_groups(
    expression: Expression,
    groups: Groups,
    batches: Groups | None = None,
    contrasts: Contrasts | None = None,
    criteria: DegCriteria = DegCriteria(),  # noqa: B008
    cache: CacheDirectory = None,
) -> pd.DataFrame:
    """Test every gene in each of `contrasts`, by default each of `groups` against the rest.

    Contrasts with fewer than `MIN_CELLS` cells on a side, within `batches` if given, are omitted.
    """
    require_fold_changes(expression)
    strata = np.zeros_like(groups.codes) if batches is None else batches.codes
    if contrasts is None:
        contrasts = [(name, REST_GROUP) for name in groups.names]
        tables = _test_one_vs_rest(expression, groups.codes, strata, contrasts, cache)
    else:
        tables = []
        for group, versus in contrasts:
            codes = _encode_contrast(groups, group, versus)
            tables += _test_one_vs_rest(expression, codes, strata, [(group, versus)], cache)
    if not tables:
        columns = [*CONTRAST_COLUMNS, "gene", *_STATISTIC_COLUMNS]
        tables = [pd.DataFrame(columns=columns, dtype=float)]
    table = pd.concat(tables, ignore_index=True)
    table["significant"] = (
        (table["log_fold_change"].abs() > criteria.min_log_fold_change)
        & (table["p_adjusted"] < criteria.max_p_adjusted)
        & (np.maximum(table["share"], table["share_versus"]) > criteria.min_share)
    )
    return table if batches else table.drop(columns="one_batch_log_fold_change")


def _encode_contrast(groups: Groups, group: str, versus: str) -> np.ndarray:
    """Encode the cells of `group` as 0, those of `versus` as 1, and all others as -1."""
    if group == versus:
        raise InputError(f"Cannot compare {group!r} with itself. Choose two groups.")
    is_in_group = groups.codes == groups.get_code(group, "group")
    if versus == REST_GROUP and REST_GROUP not in groups.names:
        is_in_versus = groups.codes >= 0
    else:
        is_in_versus = groups.codes == groups.get_code(versus, "group")
    return np.select([is_in_group, is_in_versus], [0, 1], -1)


def _test_one_vs_rest(
    expression: Expression,
    codes: np.ndarray,
    strata: np.ndarray,
    contrasts: Contrasts,
    cache: CacheDirectory,
) -> list[pd.DataFrame]:
    """Test the cells with code `i` against all other labeled cells, as `contrasts[i]`."""
    is_labeled = codes >= 0
    if not is_labeled.any():
        return []
    sizes = np.zeros((strata.max() + 1, max(codes.max() + 1, len(contrasts))), dtype=int)
    np.add.at(sizes, (strata[is_labeled], codes[is_labeled]), 1)
    digest = expression.compute_digest() if cache else None
    statistics = load_or_compute(
        cache if digest else None,
        lambda: _compute_statistics_in_blocks(expression, codes, strata, sizes),
        "ranks",
        digest,
        codes,
        strata,
    )

    # Only the strata that have both sides count.
    rest_sizes = sizes.sum(axis=1, keepdims=True) - sizes
    n_group_cells = (sizes * (rest_sizes > 0)).sum(axis=0)
    n_rest_cells = (rest_sizes * (sizes > 0)).sum(axis=0)
    is_tested = np.minimum(n_group_cells, n_rest_cells)[: len(contrasts)] >= MIN_CELLS
    tested = {code: contrasts[code] for code in np.flatnonzero(is_tested).tolist()}
    return [_build_table(statistics, tested, expression.get_gene_table())] if tested else []


def _build_table(
    statistics: Arrays, contrasts: dict[int, tuple[str, str]], gene_table: pd.DataFrame
) -> pd.DataFrame:
    """Tabulate the columns of `statistics` that `contrasts` names, each by descending `z`."""
    shape = (len(contrasts), len(gene_table))
    gene_rows = np.empty(shape, np.int32)
    columns = {name: np.empty(shape) for name in _STATISTIC_COLUMNS}

    def fill_contrast(index_and_code: tuple[int, int]) -> None:
        index, code = index_and_code
        gene_rows[index] = order = np.argsort(-statistics["z"][:, code], kind="stable")
        values = {name: array[order, code] for name, array in statistics.items()}
        values["p"] = np.maximum(2 * ndtr(-np.abs(values["z"])), values["least_p"])
        values["p_adjusted"] = adjust_p_values(values["p"])
        values["log2_fold_change"] = values["log_fold_change"] / np.log(2)
        for name, column in columns.items():
            column[index] = values[name]

    list(map_parallel(fill_contrast, enumerate(contrasts)))
    names = pd.DataFrame(list(contrasts.values()), columns=CONTRAST_COLUMNS)
    return pd.DataFrame(
        {name: column.array.repeat(len(gene_table)) for name, column in names.items()}
        | {name: column.array.take(gene_rows.ravel()) for name, column in gene_table.items()}
        | {name: column.ravel() for name, column in columns.items()},
        copy=False,
    )


def _compute_statistics_in_blocks(
    expression: Expression, codes: np.ndarray, strata: np.ndarray, sizes: np.ndarray
) -> Arrays:
    """Compute the statistics of all genes, ranking as many at a time as memory allows."""
    n_genes = len(expression.genes)
    n_strata = len(sizes)
    n_keys = expression.n_stored * np.count_nonzero(codes >= 0) / len(codes)
    max_keys: float = _MAX_KEYS_PER_BLOCK
    if is_in_memory(expression.matrix):  # where another pass over the matrix is cheap
        max_keys = min(
            max(_KEYS_PER_STORED_VALUE * expression.n_stored, _MIN_KEYS_PER_BLOCK), max_keys
        )
    max_block_size = min(
        n_genes * max_keys / max(n_keys, 1),
        _MAX_SUMS_PER_BLOCK / sizes.size,
        MAX_SEGMENTS / n_strata,
    )
    n_blocks = math.ceil(n_genes / max(int(max_block_size), 1))
    blocks = []
    for genes in np.array_split(np.arange(n_genes), n_blocks):
        keys = _collect_sort_keys(expression, genes, codes, strata, n_strata)
        rank_sums = compute_rank_sums(keys, len(genes), sizes)
        del keys  # before the next block's keys are allocated
        blocks.append(compute_statistics(rank_sums, sizes))
    return {name: np.concatenate([block.pop(name) for block in blocks]) for name in list(blocks[0])}


def _collect_sort_keys(
    expression: Expression, genes: np.ndarray, codes: np.ndarray, strata: np.ndarray, n_strata: int
) -> np.ndarray:
    """Pack a sort key for each nonzero value of `genes` in the cells that have a code."""
    columns = genes if len(genes) < len(expression.genes) else None

    def pack_chunk(chunk: sp.csr_array, rows: np.ndarray) -> np.ndarray:
        if genes[0] == 0:  # later blocks read the same chunks
            expression.validate_chunk(chunk, rows)
        log_values = expression.log_normalize(chunk, columns)
        return pack_sort_keys(log_values, strata[rows], codes[rows], n_strata)

    # One buffer that grows in place, since concatenating the chunks would hold them twice.
    keys = np.empty(min(expression.n_stored, _MAX_KEYS_PER_BLOCK), np.uint64)
    n_keys = 0
    labeled_rows = np.flatnonzero(codes >= 0)
    for chunk_keys in expression.map_chunks(pack_chunk, "Ranking genes", labeled_rows):
        end = n_keys + len(chunk_keys)
        if end > len(keys):
            keys.resize(end, refcheck=False)
        keys[n_keys:end] = chunk_keys
        n_keys = end
    return keys[:n_keys]

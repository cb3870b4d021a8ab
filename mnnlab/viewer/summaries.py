"""Each gene's mean expression and detection rate in groups of cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.data.gene_lists import GeneLists
from mnnlab.viewer.cells import Categories
from mnnlab.viewer.packing import (
    Packed,
    measure_size,
    pack_floats,
    pack_gene_blocks,
    pack_within_size,
)

_MAX_CONDITIONS = 8
_MAX_GROUP_CONDITION_PAIRS = 240
_DECIMALS = 3


class Summary(NamedTuple):
    """The bars of one chart. Those with the same name are drawn side by side."""

    title: str
    partition: Categories
    conditions: list[str]
    """The condition of each group of `partition`, or empty strings."""


def plan_summaries(
    groups: tuple[str, Categories] | None,
    samples: tuple[str, Categories] | None,
    conditions: tuple[str, Categories] | None,
) -> list[Summary]:
    """List the summaries for the columns that exist. Each argument is a title and a column."""
    if conditions and len(conditions[1].names) > _MAX_CONDITIONS:
        conditions = None
    summaries = []
    if groups:
        title, column = groups
        summaries.append(Summary(f"By {title}", column, [""] * len(column.names)))
        if conditions and conditions[0] != title:
            summary = _cross_columns(f"By {title} and {conditions[0]}", column, conditions[1])
            if len(summary.conditions) <= _MAX_GROUP_CONDITION_PAIRS:
                summaries.append(summary)
    if samples:
        title, column = samples
        summary = Summary(f"By {title}", column, [""] * len(column.names))
        if conditions:
            crossed = _cross_columns(summary.title, column, conditions[1])
            is_nested = np.array_equal(crossed.partition.sizes, column.sizes)
            summary = crossed if is_nested else summary
        summaries.append(summary)
    return summaries


def pack_summaries(
    summaries: Sequence[Summary],
    totals: Sequence[np.ndarray],
    gene_lists: GeneLists | None,
    max_bytes: float,
) -> list[Packed]:
    """Pack `summaries`. To fit `max_bytes`, drop a decimal, and then pool the smallest groups."""

    def pack_all(max_groups: int, decimals: int = _DECIMALS - 1) -> Packed:
        pairs = zip(summaries, totals, strict=True)
        return {"all": [_pack_summary(*pair, gene_lists, max_groups, decimals) for pair in pairs]}

    n_groups = max((len(summary.conditions) for summary in summaries), default=0)
    packed = pack_all(n_groups, _DECIMALS)
    if measure_size(packed) > max_bytes:
        packed = pack_within_size(pack_all, n_groups, max_bytes)
    return packed["all"]


def _cross_columns(title: str, column: Categories, conditions: Categories) -> Summary:
    """Divide each group of `column` by `conditions`, without the empty combinations."""
    n_conditions = len(conditions.names)
    is_complete = (column.codes >= 0) & (conditions.codes >= 0)
    pair_codes = np.where(is_complete, column.codes * n_conditions + conditions.codes, -1)
    pairs = np.unique(pair_codes[is_complete])
    names = [column.names[pair // n_conditions] for pair in pairs]
    partition = Categories(pd.Index(pairs).get_indexer(pair_codes), names)
    return Summary(title, partition, [conditions.names[pair % n_conditions] for pair in pairs])


def _count_measured_cells(partition: Categories, gene_lists: GeneLists | None) -> np.ndarray:
    """Count each group's cells whose file had each gene. An outer join's zeros are not data."""
    if gene_lists is None:
        return partition.sizes[:, None].astype(np.float32)
    counts = np.zeros((len(partition.names) + 1, len(gene_lists.measured)), np.float32)
    np.add.at(counts, (partition.codes, gene_lists.codes), 1)
    return counts[:-1] @ gene_lists.measured


def _pack_summary(
    summary: Summary,
    totals: np.ndarray,
    gene_lists: GeneLists | None,
    max_groups: int,
    decimals: int,
) -> Packed:
    sizes = summary.partition.sizes
    rows = pd.DataFrame(
        {"name": summary.partition.names, "condition": summary.conditions, "cells": sizes}
    )
    n_measured = _count_measured_cells(summary.partition, gene_lists)
    is_pooled = rows["cells"].rank(method="first", ascending=False).to_numpy() >= max_groups
    n_pooled = int(is_pooled.sum()) if len(rows) > max_groups else 0
    if n_pooled:
        rows = rows[~is_pooled].reset_index(drop=True)
        rows.loc[len(rows)] = [f"{n_pooled:,} smaller groups", "", sizes[is_pooled].sum()]
        totals = np.stack([_pool_rows(matrix, is_pooled) for matrix in totals])
        n_measured = _pool_rows(n_measured, is_pooled)
    means, fractions = totals / np.where(n_measured > 0, n_measured, np.nan)
    # A gene that one cell detects must not be rounded to "detected in none".
    fractions[fractions > 0] = np.maximum(fractions[fractions > 0], 10.0**-decimals)

    def pack_block(genes: slice) -> Packed:
        return {
            "mean": pack_floats(means[:, genes].T, decimals),
            "fraction": pack_floats(fractions[:, genes].T, decimals),
        }

    return {
        "title": summary.title,
        "rows": rows.to_dict("records"),
        "pooledCount": n_pooled,
        "decimals": decimals,
    } | pack_gene_blocks(means.shape[1], means.size, pack_block)


def _pool_rows(matrix: np.ndarray, is_pooled: np.ndarray) -> np.ndarray:
    return np.vstack([matrix[~is_pooled], matrix[is_pooled].sum(axis=0)])

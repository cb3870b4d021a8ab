"""One pass over the expression matrix, which computes all that the viewer needs from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mnnlab.data.expression import Expression, compute_row_totals
from mnnlab.data.features import is_mitochondrial
from mnnlab.data.sparse import replace_values, stack_by_group
from mnnlab.preprocess.thresholds import QC_TITLES
from mnnlab.viewer.cells import Categories


class Scan(NamedTuple):
    totals: list[np.ndarray]
    """For each partition, `(2, n_groups, n_genes)`: sums of log expression, and detections."""
    qc_metrics: dict[str, np.ndarray]
    """A value for each cell, by title."""
    sampled_values: sp.csr_array
    """The rows `sampled_rows` of the matrix, in that order and not normalized."""


def scan_expression(
    expression: Expression, partitions: Sequence[Categories], sampled_rows: np.ndarray
) -> Scan:
    """Sum all cells by each of `partitions`, compute QC metrics, and keep `sampled_rows`."""
    n_cells = len(expression.cells)
    n_genes = len(expression.genes)
    is_sampled = np.isin(np.arange(n_cells), sampled_rows)
    mito_indicator = is_mitochondrial(expression.get_var(), None).astype(np.float32)
    # A chunk is summed once, by the intersection of all partitions.
    strata = np.zeros(n_cells, int)
    for partition in partitions:
        strata = pd.factorize(strata * (len(partition.names) + 1) + partition.codes + 1)[0]
    first_rows = np.unique(strata, return_index=True)[1]
    n_detected = np.empty(n_cells)
    total_counts = np.empty(n_cells)
    mito_counts = np.empty(n_cells)

    def process_chunk(chunk: sp.csr_array, rows: np.ndarray) -> tuple:
        expression.validate_chunk(chunk, rows)
        is_detected = (chunk.data > 0).astype(np.float32)
        n_detected[rows] = compute_row_totals(replace_values(chunk, is_detected))
        total_counts[rows] = compute_row_totals(chunk)
        mito_counts[rows] = chunk @ mito_indicator if mito_indicator.any() else 0
        chunk_strata, stacked = stack_by_group(expression.log_normalize(chunk), strata[rows])
        ones = np.ones(len(rows), np.float32)
        sums = np.stack([stacked @ ones, replace_values(stacked, is_detected) @ ones])
        indices = np.flatnonzero(is_sampled[rows])
        return chunk_strata, sums.reshape(2, -1, n_genes), rows[indices], chunk[indices]

    # The extra last row collects the code -1.
    totals = [np.zeros((2, len(item.names) + 1, n_genes), np.float32) for item in partitions]
    chunk_rows = []
    chunk_values = []
    chunks = expression.map_chunks(process_chunk, "Summarizing genes", groups=strata)
    for chunk_strata, sums, rows, values in chunks:
        for partition, partition_totals in zip(partitions, totals, strict=True):
            for index, code in enumerate(partition.codes[first_rows[chunk_strata]]):
                partition_totals[:, code] += sums[:, index]
        chunk_rows.append(rows)
        chunk_values.append(values)

    qc_metrics = {}
    if expression.value_type in ("counts", "log"):
        qc_metrics[QC_TITLES["genes"]] = n_detected
    if expression.value_type == "counts":
        qc_metrics[QC_TITLES["counts"]] = total_counts
        if mito_indicator.any():
            qc_metrics[QC_TITLES["mito"]] = 100 * mito_counts / np.maximum(total_counts, 1e-9)
    indices = pd.Index(np.concatenate(chunk_rows)).get_indexer(sampled_rows)
    sampled_values = sp.vstack(chunk_values, format="csr")[indices]
    return Scan([item[:, :-1] for item in totals], qc_metrics, sampled_values)

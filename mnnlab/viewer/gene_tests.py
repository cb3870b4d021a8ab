"""The tables of `compare_conditions` and `find_markers`, as matrices of genes × contrasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mnnlab.data.features import find_first_indices
from mnnlab.errors import InputError, format_names
from mnnlab.viewer.packing import (
    Packed,
    pack_floats,
    pack_gene_blocks,
    pack_integers,
    pack_strings,
    pack_within_size,
)

_REQUIRED_COLUMNS = ("group", "gene", "log2_fold_change", "p", "p_adjusted", "significant")
_MIN_P_VALUE = 1e-300  # smaller values underflow to zero
_ABSENT = "Not in the table of results."
_NOT_SIGNIFICANT = "Not significant."
_BELOW_THRESHOLDS = "Fold change or detection too low."


def validate_test_tables(tests: Any) -> list[pd.DataFrame]:
    """Convert the argument `tests` to a list of tables, without empty ones and `None`."""
    tables = list(tests) if isinstance(tests, list | tuple) else [tests]
    tables = [table for table in tables if table is not None]
    for table in tables:
        columns = table.columns if isinstance(table, pd.DataFrame) else []
        missing_columns = [name for name in _REQUIRED_COLUMNS if name not in columns]
        if "comparison" not in columns and "versus" not in columns:
            missing_columns.append("comparison")
        if missing_columns:
            raise InputError(
                f"`tests` has a {type(table).__name__} without the columns "
                f"{format_names(missing_columns)}. Pass tables of `compare_conditions` or "
                "`find_markers`.",
                parameter="tests",
            )
    return [table for table in tables if len(table)]


def pack_tests(tables: Sequence[pd.DataFrame], genes: pd.Index, max_bytes: float) -> Packed | None:
    """Pack `tables`. To fit `max_bytes`, omit the numbers of the least significant rows."""
    if not tables:
        return None
    rows = pd.concat(map(_standardize_table, tables), keys=range(len(tables)), names=["table"])
    by_contrast = rows.groupby(["table", "group", "comparison"], sort=False)
    contrast_indices = by_contrast.ngroup().to_numpy()
    contrasts = by_contrast.size().index.to_frame(index=False)[["group", "comparison"]]
    gene_indices = find_first_indices(genes, rows["gene"])
    is_whole_contrast = (rows["gene"] == "").to_numpy()
    is_known = gene_indices >= 0
    if not is_known.any() and not is_whole_contrast.all():
        raise InputError(
            f"`tests` names genes that `adata` lacks, such as {format_names(rows['gene'][:3])}. "
            "Pass the tables that were computed from this data.",
            parameter="tests",
        )

    # The status is 0 if a gene is absent, 1 if it is significant, and otherwise indexes a reason.
    reason_codes, reasons = pd.factorize(rows["reason"].replace("", _NOT_SIGNIFICANT))
    is_significant = rows["significant"].to_numpy()
    row_status = np.where(is_significant, 1, reason_codes + 2)
    status = np.zeros((len(genes), len(contrasts)), np.int32)
    status[:, contrast_indices[is_whole_contrast]] = row_status[is_whole_contrast]
    status[gene_indices[is_known], contrast_indices[is_known]] = row_status[is_known]

    numbers = rows[["log2_fold_change", "p", "p_adjusted"]].to_numpy(float, copy=True)
    numbers[:, 1:] = -np.log10(np.maximum(numbers[:, 1:], _MIN_P_VALUE))
    numeric_rows = np.flatnonzero(is_known & np.isfinite(numbers).any(axis=1))

    def pack_top_rows(n_rows: int) -> Packed:
        selected = numeric_rows
        if n_rows < len(selected):
            order = np.lexsort((-numbers[selected, 1], ~is_significant[selected]))
            selected = selected[order[:n_rows]]
        values = np.full((*status.shape, 3), np.nan, np.float32)
        values[gene_indices[selected], contrast_indices[selected]] = numbers[selected]

        def pack_block(block: slice) -> Packed:
            return {
                "status": pack_integers(status[block]),
                "logFoldChange": pack_floats(values[block, :, 0], 2),
                "logP": pack_floats(values[block, :, 1], 3),
                "logAdjustedP": pack_floats(values[block, :, 2], 3),
            }

        return {
            "contrasts": contrasts.to_dict("records"),
            "statusTexts": pack_strings([_ABSENT, "Significant.", *reasons]),
            "omittedCount": len(numeric_rows) - len(selected),
        } | pack_gene_blocks(len(genes), status.size, pack_block)

    return pack_within_size(pack_top_rows, len(numeric_rows), max_bytes)


def _standardize_table(table: pd.DataFrame) -> pd.DataFrame:
    """Select the same columns from either kind of table, also after a round trip through CSV."""
    rows = table.reindex(columns=[*_REQUIRED_COLUMNS, "comparison", "reason"])
    if "comparison" not in table:
        rows["comparison"] = "vs " + table["versus"].astype(str)
    for name in ("group", "comparison", "gene", "reason"):
        rows[name] = rows[name].astype(str).fillna("")
    rows["significant"] = rows["significant"].fillna(False).astype(bool)
    if "versus" in table:  # `find_markers` has thresholds besides that on the p-value
        max_significant_p = rows.loc[rows["significant"], "p_adjusted"].max()
        is_weak = (rows["p_adjusted"] <= max_significant_p) & ~rows["significant"]
        rows.loc[is_weak & (rows["reason"] == ""), "reason"] = _BELOW_THRESHOLDS
    return rows

"""Marker genes that are conserved across conditions."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.groups import Design
from mnnlab.data.history import (
    record_step,
)
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import BatchKey, encode_obs_column, encode_test_design
from mnnlab.data.spelling import merge_level_spellings
from mnnlab.errors import translate_memory_errors
from mnnlab.markers.find import compare_measured_genes
from mnnlab.markers.wilcoxon import compare_groups, find_log_expression, require_fold_changes

_MIN_CELLS = 10
# A condition has enough power if it has this many cells of a group, or this fraction of the
# largest number in any condition.
_MIN_POWERED_CELLS = 100
_MIN_POWERED_FRACTION = 0.3


@translate_memory_errors
@record_step("output")
def conserved_markers(
    adata: AnnData,
    *,
    group_key: str,
    condition_key: str,
    sample_key: BatchKey | None = None,
    layer: str | None = None,
) -> pd.DataFrame:
    """Find the marker genes of each group that are upregulated within every condition.

    Each condition is tested separately, as in `find_markers`. A condition with fewer than 10 cells
    of a group is ignored for that group, and a group needs two conditions. A condition with fewer
    than 100 cells of the group, and under 30% of the most in any condition, only has to agree in
    the direction of the change.

    Parameters
    ----------
    adata
        AnnData with counts or log-normalized expression. It is not modified.
    group_key
        Column of `adata.obs` with cell types or clusters.
    condition_key
        Column of `adata.obs` with conditions.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine. If set,
        cells are compared only within their sample.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.

    Returns
    -------
    pandas.DataFrame
        One row per conserved marker, with these columns.

        - `group`, `gene`, and `symbol` if the genes are named by identifiers.
        - `log_fold_change` (natural log), `log2_fold_change`: the minimum over the conditions.
        - `p_adjusted`: the maximum over the conditions that have enough cells.
        - `conditions`: the number of conditions tested.

    Raises
    ------
    InputError
        If a column is missing, or the matrix holds scaled values.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_conditions()
    >>> markers = mnnlab.conserved_markers(adata, group_key="cell_type", condition_key="condition")
    """
    require_anndata(adata)
    conditions = encode_obs_column(adata.obs, condition_key, "condition_key")
    conditions = merge_level_spellings(conditions)
    design = encode_test_design(adata.obs, sample_key, group_key)
    assert design.labels is not None
    groups = design.labels
    samples = design.batches
    expression = require_fold_changes(find_log_expression(adata, layer, samples))

    rows = np.flatnonzero(conditions.codes >= 0)
    cell_counts = Design(conditions.select_rows(rows), groups.select_rows(rows)).count_cells()
    cell_counts = cell_counts.iloc[: len(groups)]  # groups × conditions, without unlabeled cells
    compare = partial(compare_groups, batches=samples)
    tables = []
    for code, condition in enumerate(conditions.names):
        group_codes = np.where(conditions.codes == code, groups.codes, -1)
        tests = compare_measured_genes(
            adata,
            expression,
            replace(groups, codes=group_codes),
            samples if sample_key else None,
            compare,
        )
        tables.append(_filter_by_cell_count(tests, cell_counts, condition))
    return _select_conserved(pd.concat(tables, ignore_index=True), min(2, len(conditions)))


def _filter_by_cell_count(
    tests: pd.DataFrame, cell_counts: pd.DataFrame, condition: str
) -> pd.DataFrame:
    """Keep the `tests` that have enough cells in `condition`, and add the column `is_powered`."""
    n_cells = tests["group"].map(cell_counts[condition])
    n_rest_cells = cell_counts[condition].sum() - n_cells
    max_cells = tests["group"].map(cell_counts.max(axis=1))
    is_powered = (n_cells >= _MIN_POWERED_CELLS) | (n_cells >= _MIN_POWERED_FRACTION * max_cells)
    is_testable = (n_cells >= _MIN_CELLS) & (n_rest_cells >= _MIN_CELLS)
    return tests.assign(is_powered=is_powered)[is_testable]


def _select_conserved(tests: pd.DataFrame, min_conditions: int) -> pd.DataFrame:
    """Aggregate the `tests` of all conditions, and keep the genes that are markers in each."""
    tests = tests.assign(
        is_marker=(tests["z"] > 0) & (tests["significant"] | ~tests["is_powered"]),
        p_adjusted=tests["p_adjusted"].where(tests["is_powered"]),
    )
    keys = [key for key in ("group", "gene", "symbol") if key in tests]
    table = tests.groupby(keys, sort=False).agg(
        log_fold_change=("log_fold_change", "min"),
        log2_fold_change=("log2_fold_change", "min"),
        p_adjusted=("p_adjusted", "max"),
        conditions=("is_marker", "size"),
        is_conserved=("is_marker", "min"),
    )
    is_conserved = table.pop("is_conserved").astype(bool)
    table = table[is_conserved & (table["conditions"] >= min_conditions)].reset_index()
    return table.sort_values(
        ["group", "p_adjusted", "log_fold_change"], ascending=[True, True, False], ignore_index=True
    )

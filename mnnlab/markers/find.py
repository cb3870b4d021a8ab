"""The marker genes of groups of cells."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.expression import Expression, make_names_unique
from mnnlab.data.groups import REST_GROUP, Groups
from mnnlab.data.history import (
    record_step,
)
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import BatchKey, encode_design, encode_test_design
from mnnlab.data.runs import RunRecord
from mnnlab.data.unmeasured import find_unmeasured_in_cells, split_by_pattern
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.io.cache import CacheDirectory
from mnnlab.markers.criteria import validate_criteria
from mnnlab.markers.wilcoxon import (
    CONTRAST_COLUMNS,
    MIN_CELLS,
    Contrasts,
    compare_groups,
    find_log_expression,
    parse_contrasts,
    require_fold_changes,
)


@translate_memory_errors
@record_step("output")
def find_markers(
    adata: AnnData,
    *,
    group_key: str,
    batch_key: BatchKey | None = None,
    contrasts: Contrasts | None = None,
    layer: str | None = None,
    cache: CacheDirectory = None,
    min_log_fold_change: float = 0.25,
    max_p_adjusted: float = 0.05,
    min_share: float = 0.1,
) -> pd.DataFrame:
    """Find differentially expressed genes between groups of cells, by Wilcoxon rank-sum tests.

    Cells are the replicates. To compare conditions across samples, use `compare_conditions`.

    Parameters
    ----------
    adata
        AnnData with counts or log-normalized expression, in memory or backed, or the corrected
        values from `Result.expression`. It is not modified.
    group_key
        Column of `adata.obs` with cell types or clusters.
    batch_key
        Column or columns of `adata.obs` with batches. If set, cells are compared only within their
        batch (van Elteren's test). Report the results of this test on uncorrected data.
    contrasts
        Pairs `(group, versus)` to compare, where `versus` may be "rest". If `None`, each group is
        compared with all other cells.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.
    cache
        Directory in which to store the test statistics, for other processes to reuse.
    min_log_fold_change
        A significant gene's absolute natural-log fold change must exceed this.
    max_p_adjusted
        A significant gene's Benjamini–Hochberg adjusted p-value must be below this.
    min_share
        A significant gene must be detected in more than this fraction of either group.

    Returns
    -------
    pandas.DataFrame
        One row per contrast and gene, by descending `z` within each contrast, with these columns.

        - `group`, `versus`, `gene`, and `symbol` if the genes are named by identifiers.
        - `z`: the standardized rank sum, positive if the gene is upregulated in `group`.
        - `log_fold_change` (natural log), `log2_fold_change`.
        - `share`, `share_versus`: the fraction of cells that detect the gene on each side.
        - `p`, `p_adjusted`, `significant`: the test, adjusted within the contrast.
        - `one_batch_log_fold_change`: with `batch_key`, that in the most informative batch.
        - `reason`: why the contrast was not tested, or an empty string. An untested contrast has
          one row with an empty `gene`.

    Raises
    ------
    InputError
        If a column or group is missing, a threshold is out of range, or the matrix holds scaled
        values.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_counts()
    >>> markers = mnnlab.find_markers(adata, group_key="cell_type", batch_key="batch")
    >>> upregulated = markers.query("significant and log_fold_change > 0")
    """
    require_anndata(adata)
    criteria = validate_criteria(min_log_fold_change, max_p_adjusted, min_share)
    design = encode_test_design(adata.obs, batch_key, group_key)
    assert design.labels is not None
    groups = design.labels
    batches = design.batches if batch_key else None
    expression = require_fold_changes(find_log_expression(adata, layer, batches))
    contrasts = parse_contrasts(contrasts)

    compare = partial(
        compare_groups, batches=batches, contrasts=contrasts, criteria=criteria, cache=cache
    )
    file_batches = batches or _infer_file_batches(adata)
    table = compare_measured_genes(adata, expression, groups, file_batches, compare)
    table = table.assign(reason="")

    requested = contrasts or [(name, REST_GROUP) for name in groups.names]
    names = table[CONTRAST_COLUMNS]  # a contrast's rows are adjacent
    tested = set(names[names.ne(names.shift()).any(axis=1)].itertuples(index=False, name=None))
    untested = [contrast for contrast in requested if contrast not in tested]
    if not untested:
        return table
    reason = f"Under {MIN_CELLS} cells a side" + (" share a batch." if batches else ".")
    untested_rows = pd.DataFrame(untested, columns=CONTRAST_COLUMNS)
    untested_rows = untested_rows.assign(gene="", significant=False, reason=reason)
    return pd.concat([table, untested_rows], ignore_index=True)


def compare_measured_genes(
    adata: AnnData,
    expression: Expression,
    groups: Groups,
    batches: Groups | None,
    compare: Callable[[Expression, Groups], pd.DataFrame],
) -> pd.DataFrame:
    """Apply `compare` to each gene on only the cells whose input files measured that gene."""
    if expression.value_type == "corrected":
        return compare(expression, groups)
    is_unmeasured, strata = find_unmeasured_in_cells(adata, expression, batches, groups)
    if not is_unmeasured.any():
        return compare(expression, groups)

    expression = replace(expression, genes=make_names_unique(expression.genes))
    tables = []
    for is_included, is_measured, is_reported in split_by_pattern(is_unmeasured):
        included_groups = replace(groups, codes=np.where(is_included[strata], groups.codes, -1))
        tests = compare(expression.subset_genes(np.flatnonzero(is_measured)), included_groups)
        tables.append(tests[tests["gene"].isin(expression.genes[is_reported])])
    table = pd.concat(tables, ignore_index=True)
    contrast_codes = table.groupby(CONTRAST_COLUMNS, sort=False).ngroup()
    order = np.lexsort((-table["z"].to_numpy(float), contrast_codes))
    return table.iloc[order].reset_index(drop=True)


def _infer_file_batches(adata: AnnData) -> Groups | None:
    """Infer the batches that an outer join may have padded: the latest run's, or `obs["batch"]`."""
    run_keys = [run.inputs.batch_key for run in RunRecord.load_all(adata).values()]
    batch_key = next(filter(None, reversed(run_keys)), "batch")
    with suppress(InputError):
        return encode_design(adata.obs, batch_key).batches
    return None

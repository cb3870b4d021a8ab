"""The effect of one integration on differential expression, as compared in the iSMNN paper."""

from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.core.sampling import sample_stratified
from mnnlab.data.expression import Expression, make_names_unique
from mnnlab.data.history import (
    record_step,
)
from mnnlab.data.obs_columns import encode_test_design
from mnnlab.errors import translate_memory_errors
from mnnlab.markers.compare import compare_with_reference
from mnnlab.markers.criteria import validate_criteria
from mnnlab.markers.wilcoxon import (
    Contrasts,
    compare_groups,
    parse_contrasts,
    require_fold_changes,
)
from mnnlab.methods.expression import compute_corrected_expression
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import get_batch_key, load_source

_MAX_CELLS = 10_000
_MIN_CELLS_PER_GROUP = 200


@translate_memory_errors
@record_step("output")
def compare_degs(
    adata: AnnData | Result,
    *,
    group_key: str,
    key: str | None = None,
    contrasts: Contrasts | None = None,
    min_log_fold_change: float = 0.25,
    max_p_adjusted: float = 0.05,
    min_share: float = 0.1,
) -> pd.DataFrame:
    """Compare differential expression after a correction with that within uncorrected batches.

    The highly variable genes are tested across batches on corrected expression, or on uncorrected
    expression if the method corrects none. The reference tests the same cells within uncorrected
    batches. Large data sets are subsampled to about 10,000 cells.

    Parameters
    ----------
    adata
        An integrated AnnData, or the `Result` of `integrate`. It is not modified.
    group_key
        Column of `adata.obs` with cell types or clusters.
    key
        Key of the run, such as `"X_mnnet"`. If `None`, the latest run is used.
    contrasts
        Pairs `(group, versus)` to compare, where `versus` may be "rest". If `None`, each group is
        compared with all other cells.
    min_log_fold_change
        A significant gene's absolute natural-log fold change must exceed this.
    max_p_adjusted
        A significant gene's Benjamini–Hochberg adjusted p-value must be below this.
    min_share
        A significant gene must be detected in more than this fraction of either group.

    Returns
    -------
    pandas.DataFrame
        One row per contrast and gene, with the statistics of `find_markers` and these columns.

        - `log_fold_change_reference`, `p_adjusted_reference`: the within-batch test.
        - `fate`: "kept" (both tests call the gene, in the same direction), "gained" (only after
          correction), "lost" (only in the reference), "reversed" (in opposite directions),
          "untestable" (no batch has both groups), or an empty string.
        - `holds_in_one_batch`: 1 if the direction is the same in the most informative uncorrected
          batch, 0 if not, and NaN if untestable.
        - `corrected`: whether corrected expression was tested.

    Raises
    ------
    InputError
        If `adata` has no such run, a column or group is missing, a threshold is out of range, or
        the matrix holds scaled values.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_counts()
    >>> result = mnnlab.integrate(adata, batch_key="batch")
    >>> degs = mnnlab.compare_degs(result, group_key="cell_type")
    >>> counts = mnnlab.count_fates(degs)
    """
    result = to_result(adata, key)
    criteria = validate_criteria(min_log_fold_change, max_p_adjusted, min_share)
    design = encode_test_design(result.adata.obs, get_batch_key(result), group_key)
    groups = design.labels or design.batches
    source = load_source(result)
    expression = require_fold_changes(source.preprocessor.expression)
    genes = source.preprocessor.genes

    labeled_rows = np.flatnonzero(groups.codes >= 0)
    rng = np.random.default_rng(0)
    subsample = sample_stratified(groups.codes[labeled_rows], _MAX_CELLS, _MIN_CELLS_PER_GROUP, rng)
    rows = labeled_rows[subsample]
    groups = groups.subset_cells(rows)
    batches = design.batches.subset_cells(rows)
    uncorrected = _load_submatrix(expression, genes, rows)
    contrasts = parse_contrasts(contrasts)

    is_corrected = result.has_expression and result.method != "uncorrected"
    tested = uncorrected
    if is_corrected:
        matrix = compute_corrected_expression(result, source, genes, rows)
        tested = replace(uncorrected, matrix=matrix, value_type="corrected")
    tests = compare_groups(tested, groups, None, contrasts, criteria)
    reference = compare_groups(uncorrected, groups, batches, contrasts, criteria)
    return compare_with_reference(tests, reference).assign(corrected=is_corrected)


def _load_submatrix(expression: Expression, genes: np.ndarray, rows: np.ndarray) -> Expression:
    """Load the log-normalized values of `genes` in `rows` into memory."""
    gene_names = make_names_unique(expression.genes)[genes]
    matrix = expression.read_sparse(genes, rows)
    var = expression.get_var(genes).set_axis(gene_names)
    return Expression(matrix, expression.cells[rows], gene_names, "log", "X", var=var)

"""Differential expression of one group's pseudobulk counts, with PyDESeq2."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from mnnlab.conditions.design_matrix import Model, UntestableError

# The defaults of edgeR's filterByExpr: min.count, min.total.count, large.n and min.prop.
MIN_COUNT = 10
_MIN_TOTAL_COUNT = 15
_LARGE_ARM_SIZE = 10
_LARGE_ARM_FRACTION = 0.7
_MIN_GENES = 10
PRIOR_DF = 12  # the degrees of freedom credited to the shrinkage of dispersions across genes
_COLUMN_NAMES = {
    "baseMean": "mean_count",
    "log2FoldChange": "log2_fold_change",
    "lfcSE": "standard_error",
    "pvalue": "p",
    "padj": "p_adjusted",
}


def select_expressed_genes(counts: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Keep the genes that pass edgeR's `filterByExpr`, or whose mean count is at least 10.

    Counts are scaled to the median library size. The criterion on the mean, by which DESeq2
    filters, keeps a gene that is strongly induced in only some samples of a condition.
    """
    values = counts.to_numpy()
    scaled = scale_to_median_depth(values)
    min_samples = min(model.arms.value_counts().min(), len(values) // 2)
    if min_samples > _LARGE_ARM_SIZE:
        min_samples = _LARGE_ARM_SIZE + _LARGE_ARM_FRACTION * (min_samples - _LARGE_ARM_SIZE)
    is_expressed = (scaled >= MIN_COUNT).sum(axis=0) >= min_samples
    is_expressed |= scaled.mean(axis=0) >= MIN_COUNT
    expressed_counts = counts.loc[:, is_expressed & (values.sum(axis=0) >= _MIN_TOTAL_COUNT)]
    # Size factors are estimated from the genes that every sample detects.
    if (expressed_counts.to_numpy() > 0).all(axis=0).sum() < _MIN_GENES:
        raise UntestableError(f"Under {_MIN_GENES} genes have enough counts")
    return expressed_counts


def scale_to_median_depth(counts: np.ndarray) -> np.ndarray:
    """Scale each row of `counts` so that it sums to the median of the row sums."""
    depths = counts.sum(axis=1, keepdims=True).clip(min=1)
    return counts * (np.median(depths) / depths)


def run_wald_tests(counts: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Test the last coefficient of `model` for each gene. Without replicates, only estimate it.

    The Wald test treats dispersions as known, so it is anticonservative with few samples.
    `p_group` guards against that: it is the smallest adjusted p-value of any gene when the
    statistics are referred to a t distribution.
    """
    if not model.is_replicated:
        return _estimate_fold_changes(counts, model)
    results = _run_deseq2(counts, model)
    table = results[list(_COLUMN_NAMES)].rename(columns=_COLUMN_NAMES)
    table[["log2_fold_change", "standard_error"]] /= model.effect_unit
    statistics = results.dropna(subset="pvalue")["stat"].abs().to_numpy()
    p_values = 2 * special.stdtr(model.residual_df + PRIOR_DF, -statistics)
    return table.assign(p_group=stats.false_discovery_control(p_values).min(initial=1))


def run_likelihood_ratio_tests(counts: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Test all tested columns of `model` jointly, for each gene."""
    results = _run_deseq2(counts, model, reduced=model.matrix.iloc[:, : -model.n_tested])
    return pd.DataFrame({"p_any": results["pvalue"], "p_any_adjusted": results["padj"]})


def _run_deseq2(counts: pd.DataFrame, model: Model, **test_options: Any) -> pd.DataFrame:
    """Fit `model` to `counts`, and return PyDESeq2's `results_df`."""
    from pydeseq2.ds import DeseqStats

    from mnnlab.conditions.inference import VectorizedDataSet, VectorizedInference

    options = {"inference": VectorizedInference(n_cpus=1), "quiet": True}
    matrix = model.matrix
    contrast = np.eye(matrix.shape[1])[-1]
    with warnings.catch_warnings(action="ignore"):  # about fallbacks that PyDESeq2 handles itself
        dataset = VectorizedDataSet(counts=counts, metadata=matrix[[]], design=matrix, **options)
        dataset.deseq2()
        # select_expressed_genes has replaced independent filtering.
        tests = DeseqStats(dataset, contrast, independent_filter=False, **options, **test_options)
        tests.summary()
    return tests.results_df


def _estimate_fold_changes(counts: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Regress log2 normalized counts on the design matrix, by least squares."""
    from pydeseq2.preprocessing import deseq2_norm

    normalized, _ = deseq2_norm(counts.to_numpy())
    coefficients = np.linalg.pinv(model.matrix)[-1] @ np.log2(normalized + 0.5)
    return pd.DataFrame(
        {
            "mean_count": normalized.mean(axis=0),
            "log2_fold_change": coefficients / model.effect_unit,
        },
        counts.columns,
    )

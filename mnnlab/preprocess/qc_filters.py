"""Application of QC thresholds to per-cell metrics, and per-sample summaries of the result."""

import numpy as np
import pandas as pd

from mnnlab.errors import InputError, format_names
from mnnlab.preprocess.qc_mads import compute_mad_limits
from mnnlab.preprocess.thresholds import QC_TITLES, Thresholds

# The value of the `reason` column for each limit, in the order in which limits are tested.
_FAILURE_REASONS = {
    "min_genes": "few genes",
    "max_genes": "many genes",
    "min_counts": "few counts",
    "max_counts": "many counts",
    "max_mito": "mitochondrial",
}
_MISSING_METRIC_CAUSES = {
    "genes": "the values are scaled, so detected genes cannot be counted",
    "counts": "the data holds no counts",
    "mito": "no counts of mitochondrial genes, such as MT-…, were found; mito_genes can name them",
}
# A sample is an outlier if it differs from the median of the others by more than these.
_OUTLIER_FOLD_CHANGE = 2.5
_OUTLIER_MITO_PERCENTAGE = 10
_OUTLIER_REMOVED_FRACTION = 0.3


def apply_qc_thresholds(metrics: pd.DataFrame, thresholds: Thresholds) -> pd.DataFrame:
    """Copy `metrics`, adding each cell's limits, `passed`, and its first failure as `reason`."""
    table = metrics.copy()
    if thresholds.mads and "genes" not in table:
        raise _build_missing_metric_error("mads", "genes")
    reasons = np.full(len(table), "", object)
    for limit_name, reason in _FAILURE_REASONS.items():
        limits = _compute_cell_limits(table, limit_name, thresholds)
        if limits is None:
            continue
        table[limit_name] = limits
        bound, metric = limit_name.split("_")
        values = table[metric].to_numpy()
        is_failing = values < limits if bound == "min" else values > limits
        reasons[(reasons == "") & is_failing] = reason
        if (reasons != "").all():
            raise InputError(
                f"No cell is left after {limit_name}={limits[0]:g}; {metric} ranges from "
                f"{values.min():g} to {values.max():g}. Loosen the thresholds."
            )
    if thresholds.doublets is True:
        if "doublet" not in table:
            raise InputError(
                "doublets=True cannot be applied: doublets are scored only in an AnnData of "
                "counts. Provide the counts, or omit doublets."
            )
        reasons[(reasons == "") & table["doublet"].to_numpy()] = "doublet"
    table = table.assign(passed=reasons == "", reason=reasons)
    table.attrs["unapplied"] = _describe_unapplied_limits(table, thresholds)
    return table


def _compute_cell_limits(
    metrics: pd.DataFrame, limit_name: str, thresholds: Thresholds
) -> np.ndarray | None:
    """Compute each cell's stricter of the fixed and the MAD limit; `None` if neither applies."""
    bound, metric = limit_name.split("_")
    candidate_limits = []
    fixed_limit = getattr(thresholds, limit_name)
    if fixed_limit is not None:
        if metric not in metrics:
            raise _build_missing_metric_error(limit_name, metric)
        candidate_limits.append(np.full(len(metrics), fixed_limit))
    if thresholds.mads and metric in metrics:
        candidate_limits.append(compute_mad_limits(metrics, metric, bound, thresholds.mads))
    if not candidate_limits:
        return None
    return np.max(candidate_limits, axis=0) if bound == "min" else np.min(candidate_limits, axis=0)


def _build_missing_metric_error(threshold_name: str, metric: str) -> InputError:
    return InputError(
        f"{threshold_name} cannot be applied: {_MISSING_METRIC_CAUSES[metric]}. "
        f"Otherwise, omit {threshold_name}."
    )


def _describe_unapplied_limits(table: pd.DataFrame, thresholds: Thresholds) -> str:
    """Describe each limit that was requested, but had no effect on some or all samples."""
    sentences = []
    missing_metrics = [name for name in QC_TITLES if name not in table]
    if thresholds.mads and missing_metrics:
        cause = _MISSING_METRIC_CAUSES[missing_metrics[0]]
        sentences.append(f"mads was not applied to {format_names(missing_metrics)}: {cause}.")
    if thresholds.mads and "distinct" not in table:
        sentences.append(
            "mads was applied to all cell types alike, because the table has no column 'distinct'. "
            "To keep types with few genes, compute the table with mnnlab.quality(adata, mads=...)."
        )
    sample_names = _get_sample_names(table)
    if "max_mito" in table:
        has_mito_counts = (table["mito"] > 0).groupby(sample_names).any()
        if not has_mito_counts.all():
            names = format_names(has_mito_counts.index[~has_mito_counts])
            sentences.append(f"The limit on 'mito' did not apply to {names}: it is 0 throughout.")
    if thresholds.doublets is True:
        is_unscored = table["doublet_score"].isna() & table["passed"]
        if is_unscored.any():
            names = format_names(pd.unique(sample_names[is_unscored]))
            sentences.append(f"doublets was not applied to {names}: too few cells to score.")
    return " ".join(sentences)


def _get_sample_names(table: pd.DataFrame) -> np.ndarray:
    """Return the name of each cell's sample."""
    return table["batch"].to_numpy() if "batch" in table else np.full(len(table), "all cells")


def sample_quality(cells: pd.DataFrame) -> pd.DataFrame:
    """Summarize per-cell QC metrics by sample, and flag outlier samples.

    Parameters
    ----------
    cells
        A table that `quality` returned. Without a `batch` column, all cells form one sample.

    Returns
    -------
    pandas.DataFrame
        One row per sample, with these columns:

        - `cells`, `kept`: the number of cells before and after filtering.
        - `lost: <reason>`: the number of cells removed for each reason that occurs.
        - `genes`, `counts`, `mito`: the medians of those metrics that `cells` has.
        - `doublets`: the number of doublets, if they were scored.
        - `unusual`: how the sample differs grossly from the others, or an empty string.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_counts()
    >>> cells = mnnlab.quality(adata, batch_key="batch", min_counts=1500)
    >>> samples = mnnlab.sample_quality(cells)
    """
    table = summarize_groups(cells, pd.Series(_get_sample_names(cells), name="sample"))
    return table.assign(unusual=[_describe_sample_outliers(table, name) for name in table.index])


def summarize_groups(cells: pd.DataFrame, groups: pd.Series) -> pd.DataFrame:
    """Count the kept and lost cells of each group, and add the medians of its QC metrics."""
    by_group = cells.reset_index(drop=True).groupby(groups.reset_index(drop=True), sort=False)
    table = by_group["passed"].agg(cells="size", kept="sum")
    reason_counts = by_group["reason"].value_counts().unstack(fill_value=0)
    failure_counts = reason_counts.filter([*_FAILURE_REASONS.values(), "doublet"])
    table = table.join(failure_counts.add_prefix("lost: "))
    metric_names = [name for name in QC_TITLES if name in cells]
    table = table.join(by_group[metric_names].median())
    if "doublet" in cells:
        table["doublets"] = by_group["doublet"].sum()
    return table


def _describe_sample_outliers(samples: pd.DataFrame, sample_name: str) -> str:
    """Describe how the row `sample_name` differs from the median of the other `samples`."""
    if len(samples) < 2:
        return ""
    sample = samples.loc[sample_name]
    baseline = samples.drop(sample_name).median()
    descriptions = []
    for metric in samples.filter(["genes", "counts"]):
        # Of two samples, only the one with the lower value is flagged.
        is_high = len(samples) > 2 and sample[metric] > _OUTLIER_FOLD_CHANGE * baseline[metric]
        is_low = sample[metric] * _OUTLIER_FOLD_CHANGE < baseline[metric]
        if is_high or is_low:
            descriptions.append(
                f"a median of {sample[metric]:,.0f} {metric} a cell, "
                f"against {baseline[metric]:,.0f}"
            )
    if "mito" in samples:
        max_mito = max(baseline["mito"] + _OUTLIER_MITO_PERCENTAGE, 2 * baseline["mito"])
        if sample["mito"] > max_mito:
            descriptions.append(
                f"{sample['mito']:.0f}% mitochondrial counts, against {baseline['mito']:.0f}%"
            )
    removed_fractions = 1 - samples["kept"] / samples["cells"]
    baseline_fraction = removed_fractions.drop(sample_name).median()
    if removed_fractions[sample_name] > baseline_fraction + _OUTLIER_REMOVED_FRACTION:
        descriptions.append(
            f"{removed_fractions[sample_name]:.0%} of its cells removed, "
            f"against {baseline_fraction:.0%}"
        )
    return "; ".join(descriptions)

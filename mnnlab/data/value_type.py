"""Inference of whether a matrix holds counts, log-normalized or scaled values."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mnnlab.data.expression import ValueType, compute_row_totals
from mnnlab.data.groups import Groups
from mnnlab.data.sparse import to_float_csr
from mnnlab.errors import InputError, format_names

# log2(TPM + 1) stays below 20; counts and linear normalizations of a real cell do not.
_MAX_LOG_VALUE = 25
_DESCRIPTIONS = {"counts": "counts", "log": "log-normalised values", "scaled": "scaled values"}


def infer_value_type(
    row_sample: sp.csr_array, batch_codes: np.ndarray, batches: Groups | None, location: str
) -> ValueType:
    """Infer the value type from `row_sample`, and reject batches of different value types."""
    overall_type = _classify_values(row_sample.data)
    if overall_type == "scaled" or _has_unit_variances(row_sample):
        return "scaled"
    if overall_type == "log" and _is_linear(row_sample):
        return "counts"

    batches_by_type: dict[ValueType, list[str]] = {}
    for code, name in enumerate(batches.names if batches else ()):
        batch_sample = row_sample[np.flatnonzero(batch_codes == code)]
        if np.count_nonzero(batch_sample.data) < 100:
            continue
        batch_type = _classify_values(batch_sample.data)
        if batch_type == "log" and overall_type == "counts" and _is_linear(batch_sample):
            batch_type = "counts"
        batches_by_type.setdefault(batch_type, []).append(name)
    if len(batches_by_type) > 1:
        descriptions = [
            f"{_DESCRIPTIONS[value_type]} in {format_names(names, 3)}"
            for value_type, names in batches_by_type.items()
        ]
        raise InputError(
            f"{location} mixes {' with '.join(descriptions)}. Give every batch as counts, "
            "or normalise them all in the same way."
        )
    return overall_type


def is_z_scored(matrix: Any) -> bool:
    """Return whether corrected log values, which may be negative, were centered or scaled."""
    row_sample = to_float_csr(matrix[:: max(1, matrix.shape[0] // 500)])
    is_centered = bool(row_sample.sum() < 0.1 * abs(row_sample).sum())
    return is_centered or _has_unit_variances(row_sample)


def _classify_values(values: np.ndarray) -> ValueType:
    values = values[np.isfinite(values) & (values != 0)]
    if len(values) == 0:
        return "counts"
    integer_fraction = np.mean(values == np.rint(values))
    if values.min() < 0 and integer_fraction < 1:
        return "scaled"
    if integer_fraction == 1 or values.max() > _MAX_LOG_VALUE:
        return "counts"
    # Estimated counts are often integers, but so is log2(count + 1) of counts such as 1, 3 and 7.
    powers = np.exp2(values.astype(float))
    is_log2_of_counts = np.allclose(powers, np.rint(powers), rtol=1e-3)
    return "counts" if integer_fraction > 0.3 and not is_log2_of_counts else "log"


def _is_linear(row_sample: sp.csr_array) -> bool:
    """Return whether small non-integers are proportions or shallow counts, rather than logs."""
    row_sample = row_sample.multiply(row_sample > 0).tocsr()
    row_sample.eliminate_zeros()
    row_sample = row_sample[np.flatnonzero(np.diff(row_sample.indptr) > 1)]
    if row_sample.shape[0] < 3 or not np.isfinite(row_sample.data).all():
        return False
    totals = compute_row_totals(row_sample)
    if totals.max() < 1.001 or totals.std() < 1e-3 * totals.mean():
        return True
    row_sizes = np.diff(row_sample.indptr)
    if np.median(row_sample.data) > 1.3 or row_sizes.mean() > 0.6 * row_sample.shape[1]:
        return False
    if any(_is_log_of_counts(row_sample, log_base) for log_base in (1, np.log(2), np.log(10))):
        return False
    # After log-normalization, cells with more detected genes have lower values.
    medians = [np.median(values) for values in np.split(row_sample.data, row_sample.indptr[1:-1])]
    with np.errstate(invalid="ignore", divide="ignore"):
        return not np.corrcoef(medians, np.log(row_sizes))[0, 1] < -0.3


def _is_log_of_counts(row_sample: sp.csr_array, log_base: float) -> bool:
    """Test whether the inverse log gives equal totals, or multiples of each cell's minimum.

    The multiples remain when genes were removed after normalization; the equal totals do not.
    """
    starts = row_sample.indptr[:-1]
    minima = np.minimum.reduceat(row_sample.data, starts)
    minima = np.repeat(minima, np.diff(row_sample.indptr)).astype(float)
    linear_values = np.expm1(log_base * row_sample.data.astype(float))
    multiples = (linear_values / np.expm1(log_base * minima))[row_sample.data > 1.001 * minima]
    if len(multiples) > 0 and np.mean(np.abs(multiples - np.rint(multiples)) < 0.03) > 0.5:
        return True
    return bool(np.log(np.add.reduceat(linear_values, starts)).std() < 0.1)


def _has_unit_variances(row_sample: sp.csr_array) -> bool:
    """Detect values that were scaled without centering, and so have no negative values."""
    values = row_sample.data
    if not np.isfinite(values).all() or np.mean(values == np.rint(values)) > 0.3:
        return False
    detections = np.bincount(row_sample.indices, minlength=row_sample.shape[1])
    common_genes = np.flatnonzero(detections >= row_sample.shape[0] / 10)
    if len(common_genes) < 20:
        return False
    quartiles = np.quantile(row_sample[:, common_genes].toarray().std(axis=0), [0.25, 0.75])
    return bool(np.abs(quartiles - 1).max() < 0.06)

"""Detection of count matrices that still contain empty droplets."""

import numpy as np

from mnnlab.core.sampling import sample_stratified
from mnnlab.data.expression import Expression, compute_row_totals
from mnnlab.data.groups import Groups
from mnnlab.errors import InputError

_MAX_EMPTY_COUNTS = 100
_MIN_CELL_COUNTS = 5 * _MAX_EMPTY_COUNTS
_MIN_BARCODES = 300
_CELL_RANK = 20  # the barcode at this rank stands for the cells, whatever outliers precede it
_MIN_CELL_TO_MEDIAN_RATIO = 30


def validate_droplets_filtered(expression: Expression, batches: Groups) -> None:
    """Raise `InputError` if most barcodes of any batch in `batches` are empty droplets."""
    if expression.value_type != "counts":
        return
    for batch_code in _find_low_count_batches(expression, batches):
        rows = np.flatnonzero(batches.codes == batch_code)
        descending_totals = np.sort(_read_total_counts(expression, rows))[::-1]
        median_total = np.median(descending_totals)
        min_cell_total = max(_MIN_CELL_TO_MEDIAN_RATIO * median_total, _MIN_CELL_COUNTS)
        if descending_totals[_CELL_RANK] >= min_cell_total:
            min_counts = _find_knee_point(descending_totals)
            n_cells = (descending_totals >= min_counts).sum()
            raise InputError(
                f"Batch {batches.names[batch_code]!r} looks unfiltered: half of its {len(rows):,} "
                f"barcodes have at most {median_total:g} counts, so are empty droplets. Use "
                f"the filtered matrix, or keep the {n_cells:,} cells with "
                f"mnnlab.filter_cells(adata, min_counts={min_counts}), or "
                f"--min-counts {min_counts}."
            )


def _find_low_count_batches(expression: Expression, batches: Groups) -> np.ndarray:
    """Return the codes of the batches in which most of a sample of barcodes have few counts."""
    sampled_rows = sample_stratified(batches.codes, 300, 15, np.random.default_rng(0))
    sampled_codes = batches.codes[sampled_rows]
    has_few_counts = _read_total_counts(expression, sampled_rows) < _MAX_EMPTY_COUNTS
    is_mostly_empty = np.bincount(sampled_codes, has_few_counts) > np.bincount(sampled_codes) / 2
    return np.flatnonzero(is_mostly_empty & (batches.sizes >= _MIN_BARCODES))


def _read_total_counts(expression: Expression, rows: np.ndarray) -> np.ndarray:
    totals = expression.map_chunks(lambda chunk, _: compute_row_totals(chunk), "Counting", rows)
    return np.concatenate(list(totals))


def _find_knee_point(descending_totals: np.ndarray) -> int:
    """Find the count at the steepest drop of the log-log barcode rank plot, to two digits."""
    ranks = np.geomspace(_CELL_RANK, len(descending_totals) - 1, 30).astype(int)
    log_totals = np.log(descending_totals[ranks].clip(min=1))
    starts_among_cells = log_totals[:-1] > log_totals[0] - np.log(_MIN_CELL_TO_MEDIAN_RATIO)
    drops = (log_totals[:-1] - log_totals[1:]) * starts_among_cells
    # The midpoint of the drop, but at most fivefold below its start.
    log_threshold = log_totals[drops.argmax()] - min(drops.max() / 2, np.log(5))
    return int(float(f"{np.exp(log_threshold):.2g}"))

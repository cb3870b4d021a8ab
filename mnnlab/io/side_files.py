"""Tell samples from the other matrices of a directory: results, and other modalities.

These rules apply to files that were found, never to one that the caller named.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.features import get_symbols, is_other_feature
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.errors import InputError
from mnnlab.io.barcodes import extract_sequences, has_sequences
from mnnlab.io.matrix_file import TABLE_FORMATS, MatrixFile

MIN_TABLE_CELLS = 10
_MIN_PLATE_CELLS = 48
_MIN_GENE_FRACTION = 0.05
_MAX_PANEL_FRACTION = 0.2  # a join with fewer shared genes is rejected
_MAX_FILTERED_BARCODES = 100_000  # a raw matrix lists the barcodes of every sample
_N_INSPECTED_CELLS = 200
_MIN_BULK_DEPTH_RATIO = 5
_MIN_BULK_DETECTION = 0.8


def exclude_side_files(matrices: list[MatrixFile]) -> None:
    """`matrices` are those of one input directory, loaded."""
    loaded = {m: m.adata for m in matrices if m.is_used and m.adata is not None}
    if len(loaded) < 2:
        return
    _exclude_other_modalities({m: adata for m, adata in loaded.items() if m.is_pipeline_output})
    outputs = {m: adata for m, adata in loaded.items() if m.is_used and m.is_pipeline_output}
    reference = find_reference(matrices)
    for matrix, adata in loaded.items():
        is_candidate = matrix.format in TABLE_FORMATS or (outputs and not matrix.is_pipeline_output)
        if not is_candidate or reference is None or adata is reference:
            continue
        if not _is_comparable(adata, reference) and (source := _find_source(adata, outputs)):
            matrix.exclude(f"It is a derived copy of the cells in {source.label}.", "note", source)
        elif cause := _describe_non_sample(adata, reference, matrix.format in TABLE_FORMATS):
            matrix.exclude(f"{cause}. To read it as a sample, name it.", "warning")


def find_reference(matrices: list[MatrixFile]) -> AnnData | None:
    """Find the loaded matrix that is most surely a sample, to judge the others against."""
    loaded = (matrix for matrix in matrices if matrix.is_used and matrix.adata is not None)
    best = min(loaded, key=rank_matrix, default=None)
    return best.adata if best else None


def rank_matrix(matrix: MatrixFile) -> tuple[bool, bool, int]:
    """Pipelines' matrices come first, then objects, then tables; and larger files first."""
    size = matrix.path.stat().st_size if matrix.path.is_file() else 0
    return not matrix.is_pipeline_output, matrix.format in TABLE_FORMATS, -size


def _exclude_other_modalities(outputs: dict[MatrixFile, AnnData]) -> None:
    """Exclude peaks by name, and hashtags and antibodies as few features of the same barcodes."""
    genes = {m: adata for m, adata in outputs.items() if is_other_feature(adata.var).mean() < 0.5}
    for matrix, adata in outputs.items():
        larger = {m: a for m, a in genes.items() if adata.n_vars < _MAX_PANEL_FRACTION * a.n_vars}
        if genes and (matrix not in genes or _find_source(adata, larger)):
            matrix.exclude("It has counts of other features than genes, such as peaks or hashtags.")


def _find_source(adata: AnnData, outputs: dict[MatrixFile, AnnData]) -> MatrixFile | None:
    """Find the output with most barcodes of `adata`, if the outputs have over half of them."""
    if not outputs or not has_sequences(adata.obs_names):
        return None
    step = adata.n_obs // _N_INSPECTED_CELLS + 1
    barcodes = extract_sequences(adata.obs_names[::step])
    masks = {
        matrix: extract_sequences(output.obs_names).unique().get_indexer(barcodes) >= 0
        for matrix, output in outputs.items()
        if output.n_obs <= _MAX_FILTERED_BARCODES
    }
    if not masks or np.any(list(masks.values()), axis=0).mean() <= 0.5:
        return None
    return max(masks, key=lambda matrix: masks[matrix].sum())


def _is_comparable(adata: AnnData, reference: AnnData) -> bool:
    """Return whether X has counts of the reference's genes, by which `same_cells` could decide."""
    if adata.X is None or not _is_integer_valued(_sample_rows(adata.X)):
        return False
    return bool(get_symbols(adata.var).isin(get_symbols(reference.var)).mean() > 0.5)


def _describe_non_sample(adata: AnnData, reference: AnnData, is_table: bool) -> str | None:
    """Return why `adata` seems to be a result of an analysis, if it does."""
    reference_values = _sample_rows(reference.X) if reference.X is not None else None
    is_reference_integer = reference_values is not None and _is_integer_valued(reference_values)
    # Averages of clusters pass for estimated counts, but have no barcodes and are few.
    is_averaged = is_table and adata.n_obs < _MIN_PLATE_CELLS and not has_sequences(adata.obs_names)
    if is_reference_integer and not (
        _is_integer_valued(_sample_rows(adata.X)) if is_averaged else _has_counts(adata)
    ):
        return "It has no raw counts, unlike the other samples"
    if not is_table:
        is_numbered = adata.obs_names.astype(str).str.isdecimal().all()
        return "Its cells have no names, so it may repeat other samples" if is_numbered else None
    is_small = adata.n_obs < min(MIN_TABLE_CELLS, reference.n_obs / 2)
    is_small |= adata.n_vars < _MIN_GENE_FRACTION * reference.n_vars
    if is_small or (reference_values is not None and _is_summary(adata, reference_values)):
        return (
            f"With {adata.n_obs:,} cells and {adata.n_vars:,} genes, it may hold markers or bulk "
            "profiles"
        )
    return None


def _is_summary(adata: AnnData, reference_values: sp.csr_array) -> bool:
    """Return `True` for 0/1 flags, and for bulk sums, which are deep and detect most genes."""
    if has_sequences(adata.obs_names):
        return False
    values = _sample_rows(adata.X)
    depth = np.median(values.sum(axis=1))
    is_deep = depth > _MIN_BULK_DEPTH_RATIO * np.median(reference_values.sum(axis=1))
    n_detected = np.median((values > 0).sum(axis=1))
    is_saturated = n_detected > _MIN_BULK_DETECTION * (values.sum(axis=0) > 0).sum()
    return bool(values.max() <= 1 or (is_deep and is_saturated))


def _has_counts(adata: AnnData) -> bool:
    with suppress(InputError):
        return find_expression(adata).value_type == "counts"
    return False


def _sample_rows(matrix: Any) -> sp.csr_array:
    return sp.csr_array(matrix[:: matrix.shape[0] // _N_INSPECTED_CELLS + 1])


def _is_integer_valued(values: sp.csr_array) -> bool:
    return bool((values.data == np.abs(np.rint(values.data))).all())

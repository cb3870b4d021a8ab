"""Find matrices that hold the same cells, by their barcodes and counts, and use only one."""

import posixpath
import re
from collections import defaultdict
from functools import cached_property
from itertools import combinations
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.anndata_utils import get_named_layers
from mnnlab.data.features import get_symbols
from mnnlab.errors import format_names, warn
from mnnlab.io.barcodes import extract_sequences, has_sequences
from mnnlab.io.matrix_file import FILTERED_MARKER, RAW_MARKER, MatrixFile

_N_PROBE_CELLS = 1000
_N_SCREENED_CELLS = 16
_MAX_COMPARED_CELLS = 100
_MIN_BARCODE_OVERLAP = 0.05  # two 10x samples share up to 3% by chance
_MIN_CELLS_TO_RANK = 8  # among fewer, a cell is often its namesake's best match by chance
_SKETCH_SIZE = 1024


class _CellProfiles:
    """What is compared of one matrix. Each part is computed when first needed."""

    def __init__(self, adata: AnnData, projections: dict[tuple[str, ...], sp.csr_array]) -> None:
        """`projections` is a cache by gene list, which most matrices share."""
        self.adata = adata
        self._projections = projections
        self._sketches: dict[int, np.ndarray] = {}

    @cached_property
    def keys(self) -> np.ndarray:
        return pd.util.hash_array(extract_sequences(self.adata.obs_names).to_numpy(object))

    @cached_property
    def unique_rows(self) -> np.ndarray:
        return np.flatnonzero(~pd.Index(self.keys).duplicated())

    @cached_property
    def unique_keys(self) -> pd.Index:
        return pd.Index(self.keys[self.unique_rows])

    @cached_property
    def probe_keys(self) -> pd.Index:
        return pd.Index(self.keys[self.probe_rows])

    @cached_property
    def gene_counts(self) -> np.ndarray:
        """The number of genes detected in each cell."""
        matrix = self.adata.X
        is_csr = sp.issparse(matrix) and matrix.format == "csr"
        return np.diff(matrix.indptr) if is_csr else np.ravel((matrix != 0).sum(axis=1))

    @cached_property
    def probe_rows(self) -> np.ndarray:
        """Cells from all over the matrix, without a raw matrix's empty droplets."""
        high_gene_count = np.sort(self.gene_counts)[-_MAX_COMPARED_CELLS:][:1].sum()
        return _take_evenly(np.flatnonzero(self.gene_counts >= high_gene_count / 3), _N_PROBE_CELLS)

    def get_sketches(self, rows: np.ndarray) -> np.ndarray:
        """Project the cells' log counts, scaled to unit length, to `_SKETCH_SIZE` values."""
        if new_rows := [row for row in rows.tolist() if row not in self._sketches]:
            # A plate is compared with every other plate, so it is sketched once and whole.
            if self.adata.n_obs <= _N_PROBE_CELLS:
                new_rows = list(range(self.adata.n_obs))
            sketches = self._compute_sketches(self.adata.X[new_rows])
            self._sketches.update(zip(new_rows, sketches, strict=True))
        return np.array([self._sketches[row] for row in rows.tolist()])

    @cached_property
    def _projection(self) -> sp.csr_array:
        genes = tuple(get_symbols(self.adata.var).tolist())
        if genes not in self._projections:
            self._projections[genes] = _build_projection(genes)
        return self._projections[genes]

    def _compute_sketches(self, counts: Any) -> np.ndarray:
        values = sp.csr_array(counts, dtype=np.float32, copy=True)
        values.data = np.log1p(np.maximum(values.data, 0))
        return _normalize_rows((values @ self._projection).toarray())


def _build_projection(genes: tuple[str, ...]) -> sp.csr_array:
    """Hash genes by name, so that sketches are comparable whatever the genes' order."""
    hashes = pd.util.hash_array(np.array(genes, object))
    signs = np.where(hashes >> 63, 1, -1).astype(np.float32)
    coordinates = np.arange(len(signs)), (hashes % _SKETCH_SIZE).astype(int)
    return sp.csr_array((signs, coordinates), (len(signs), _SKETCH_SIZE))


def _take_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    return values[:: max(1, -(-len(values) // max_count))]


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    return values / np.sqrt(np.maximum(np.vecdot(values, values), 1e-24))[:, None]


def _find_shared_rows(
    container: _CellProfiles, other: _CellProfiles
) -> tuple[np.ndarray, np.ndarray] | None:
    """Find the probe cells of `other` in both matrices, or `None` if too few are shared."""
    positions = container.unique_keys.get_indexer(other.probe_keys)
    is_shared = positions >= 0
    if not is_shared.any() or is_shared.mean() < _MIN_BARCODE_OVERLAP:
        return None
    return container.unique_rows[positions[is_shared]], other.probe_rows[is_shared]


def _has_same_cells(first: _CellProfiles, second: _CellProfiles) -> bool:
    """Return whether the cells that have equal barcodes in both are the same cells.

    Equal barcodes are not enough: plates reuse well names, and raw matrices list a whole
    whitelist. A copy also shares each cell's sampling noise, even after ambient RNA is removed or
    introns are added, so most cells are more similar to their namesake than to any other cell.
    """
    if (rows := _find_shared_rows(first, second)) is None:
        first, second = second, first
        if (rows := _find_shared_rows(first, second)) is None:
            return False
    # A few cells rule out most pairs, of which a hundred plates have thousands.
    for max_count, min_fraction in ((_N_SCREENED_CELLS, 0.3), (_MAX_COMPARED_CELLS, 0.5)):
        sketches = first.get_sketches(_take_evenly(rows[0], max_count))
        other_sketches = second.get_sketches(_take_evenly(rows[1], max_count))
        if len(sketches) < _MIN_CELLS_TO_RANK:
            return np.allclose(sketches, other_sketches, atol=1e-6)
        similarities = _center_rows(sketches) @ _center_rows(other_sketches).T
        if (similarities.argmax(axis=1) == np.arange(len(sketches))).mean() <= min_fraction:
            return False
    return True


def _center_rows(sketches: np.ndarray) -> np.ndarray:
    return _normalize_rows(sketches - sketches.mean(axis=0))


def exclude_same_cells(matrices: list[MatrixFile]) -> None:
    """Of matrices with the same cells, exclude the inferior ones, or all if none is preferable."""
    projections: dict[tuple[str, ...], sp.csr_array] = {}
    profiles = {
        matrix: _CellProfiles(adata, projections)
        for matrix in matrices
        if matrix.is_used and (adata := _get_compared_values(matrix.adata)) is not None
    }
    pairs = [
        (first, second)
        for first, second in combinations(profiles, 2)
        if _has_same_cells(profiles[first], profiles[second])
    ]
    for first, second in [*pairs, *(pair[::-1] for pair in pairs)]:
        if first.is_used and (description := _describe_inferiority(first, second, profiles)):
            reason = f"It is {description} of the cells in {second.label}."
            n_replaced = sum(
                m.n_cells or 0 for p in pairs if first in p for m in p if m is not first
            )
            # A merged object may also hold samples that are nowhere else.
            has_more_cells = not first.is_pipeline_output and (first.n_cells or 0) > n_replaced
            first.exclude(reason, "warning" if first.is_named or has_more_cells else "note", second)
    _exclude_merged_files([pair for pair in pairs if all(matrix.is_used for matrix in pair)])
    _reject_ties([pair for pair in pairs if all(matrix.is_used for matrix in pair)])


def _exclude_merged_files(pairs: list[tuple[MatrixFile, MatrixFile]]) -> None:
    """Exclude an object or table whose cells are all in several files that share none."""
    partners: dict[MatrixFile, list[MatrixFile]] = defaultdict(list)
    for first, second in pairs:
        partners[first].append(second)
        partners[second].append(first)
    for matrix, subsets in partners.items():
        is_disjoint = all(set(partners[subset]).isdisjoint(subsets) for subset in subsets)
        is_merged = len(subsets) > 1 and is_disjoint
        n_cells = matrix.n_cells or 0
        is_covered = n_cells <= sum(subset.n_cells or 0 for subset in subsets)
        is_covered &= all(subset.is_used for subset in subsets)
        if is_merged and is_covered and not (matrix.is_pipeline_output or matrix.is_named):
            labels = format_names(subset.label for subset in subsets)
            matrix.exclude(f"It merges the cells of {labels}.", "warning")


def _get_compared_values(adata: AnnData | None) -> AnnData | None:
    """`adata` with values in X, or None if it has none in memory."""
    if adata is None:
        return None
    for values in (adata.X, *get_named_layers(adata).values()):
        if sp.issparse(values) or isinstance(values, np.ndarray):
            return adata if values is adata.X else AnnData(values, adata.obs[[]], adata.var)
    return None


def _describe_inferiority(
    matrix: MatrixFile, other: MatrixFile, profiles: dict[MatrixFile, _CellProfiles]
) -> str | None:
    """Describe what makes `matrix` the one to exclude, if anything does."""
    if matrix.is_pipeline_output != other.is_pipeline_output:
        return "a derived copy" if other.is_pipeline_output else None
    gene_counts = profiles[matrix].gene_counts
    other_gene_counts = profiles[other].gene_counts
    if (matrix.format, other.format) == (".mtx", ".h5"):
        counts = profiles[matrix].adata.X
        other_counts = profiles[other].adata.X
        if counts.shape == other_counts.shape and (counts != other_counts).nnz == 0:
            return "an exact copy"
    if len(gene_counts) <= len(other_gene_counts):
        return None
    is_marked_raw = _has_exclusive_marker(matrix, other, RAW_MARKER)
    is_other_marked_filtered = _has_exclusive_marker(other, matrix, FILTERED_MARKER)
    is_mostly_empty = np.median(gene_counts) < 0.2 * np.median(other_gene_counts)
    is_unfiltered = is_marked_raw or is_other_marked_filtered or is_mostly_empty
    return "an unfiltered version" if is_unfiltered else None


def _has_exclusive_marker(matrix: MatrixFile, other: MatrixFile, marker: re.Pattern[str]) -> bool:
    """Return whether `marker` is only in the path of `matrix`, ignoring shared components."""
    parts = set(matrix.path.parts)
    other_parts = set(other.path.parts)
    is_marked = any(map(marker.search, parts - other_parts))
    return is_marked and not any(map(marker.search, other_parts - parts))


def _reject_ties(pairs: list[tuple[MatrixFile, MatrixFile]]) -> None:
    partners: dict[MatrixFile, set[str]] = {}
    for first, second in pairs:
        is_named_pair = first.is_named and second.is_named and not first.is_pipeline_output
        if is_named_pair and first.adata is not None and not has_sequences(first.adata.obs_names):
            # Both were asked for by name, and no barcode proves that they are one library.
            warn(f"{first.label} and {second.label} seem to hold the same cells. Both were read.")
            continue
        for matrix in (first, second):
            partners.setdefault(matrix, set()).update([first.label, second.label])
    for matrix, labels in partners.items():
        matrix.exclude(_describe_tie(sorted(labels)), "error")


def _describe_tie(labels: list[str]) -> str:
    paths = [PurePosixPath(label).parts for label in labels]
    shared_parts = PurePosixPath(posixpath.commonpath(labels)).parts
    names = [path[len(shared_parts) :][:1] for path in paths]
    if len(set(names)) < len(names):
        names = [path[len(shared_parts) :] for path in paths]
    location = f"In {'/'.join(shared_parts)}, " if shared_parts else ""
    return (
        f"{location}{format_names(map('/'.join, names))} hold the same cells. Name the one to "
        "use; for several samples, write a pattern such as 'runs/*/Solo.out/Gene'."
    )

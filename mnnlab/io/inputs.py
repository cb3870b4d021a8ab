"""Resolve input paths to samples. Every matrix that is found is either used or has a reason."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import scipy.io
from anndata import AnnData

from mnnlab.data.features import get_gene_identifiers
from mnnlab.errors import InputError, warn
from mnnlab.io.aggregated import split_aggregated
from mnnlab.io.count_table import find_gene_axis, is_count_table
from mnnlab.io.delimited import find_layout
from mnnlab.io.discovery import find_matrix_files, is_report_directory
from mnnlab.io.formats import read_10x_h5_header
from mnnlab.io.layouts import exclude_by_layout, exclude_counterparts, find_counterparts
from mnnlab.io.matrix_file import MATRIX_FORMATS, TABLE_FORMATS, MatrixFile, Severity
from mnnlab.io.mtx import count_barcodes
from mnnlab.io.paths import FILE_SUFFIX_PATTERN
from mnnlab.io.read_file import read_file, translate_read_errors
from mnnlab.io.same_cells import exclude_same_cells
from mnnlab.io.sample_names import Sample, name_samples
from mnnlab.io.side_files import MIN_TABLE_CELLS, exclude_side_files, find_reference, rank_matrix
from mnnlab.io.table_names import GenesIn

_MAX_LISTED_PROBLEMS = 3


@dataclass
class InputFiles:
    matrices: list[MatrixFile]
    samples: list[Sample]

    def describe_exclusions(self, severity: Severity) -> str:
        """Return the reasons of this severity as one message, or an empty string."""
        labels = {m.reason: m.label for m in self.matrices[::-1] if m.severity == severity}
        lines = [f"{label} was not read. {reason}" for reason, label in reversed(labels.items())]
        n_affected = sum(matrix.severity == severity for matrix in self.matrices)
        if n_affected > len(lines := lines[:_MAX_LISTED_PROBLEMS]):
            lines.append(f"`mnnlab inspect` or mnnlab.list_inputs lists all {n_affected} of these.")
        return "\n".join(lines)

    def validate(self) -> None:
        if message := self.describe_exclusions("error"):
            raise InputError(message)
        if message := self.describe_exclusions("warning"):
            warn(message)


@dataclass
class InputResolver:
    metadata: Mapping[Path, Sequence[pd.DataFrame]]
    """The sheets of each metadata file."""
    genes_in: GenesIn | None
    backed: bool
    may_be_separate: bool
    """Whether the paths may be separate data sets, which are free to hold the same cells."""

    def resolve(self, paths: Sequence[Path]) -> InputFiles:
        matrices = self._find_matrices(paths)
        _exclude_linked_duplicates(matrices)
        is_single_file = len(matrices) == 1 and matrices[0].is_named
        by_root = {path: [matrix for matrix in matrices if matrix.root == path] for path in paths}
        for siblings in by_root.values():
            self._load_all(siblings, is_single_file)
        for raw in find_counterparts(matrices):
            if raw.severity == "error":  # it is damaged, but its cells are probably not needed
                raw.severity = "warning"
        for compared_matrices in by_root.values() if self.may_be_separate else [matrices]:
            exclude_same_cells(compared_matrices)
        _require_matrix_under_each(paths, matrices)
        sheets = [sheet for sheets in self.metadata.values() for sheet in sheets]
        adatas_by_matrix = {}
        for matrix in matrices:
            adata = matrix.adata
            matrix.adata = None
            if matrix.is_used and adata is not None:
                pooled = matrix.is_pipeline_output and split_aggregated(adata, matrix.path, sheets)
                adatas_by_matrix[matrix] = pooled or {"": adata}
        return InputFiles(matrices, name_samples(adatas_by_matrix) if adatas_by_matrix else [])

    @cached_property
    def _metadata_values(self) -> set[str]:
        sheets = (sheet for sheets in self.metadata.values() for sheet in sheets)
        return {value for sheet in sheets for value in sheet.to_numpy().ravel()}

    def _find_matrices(self, paths: Sequence[Path]) -> list[MatrixFile]:
        by_root = [find_matrix_files(path) for path in paths]
        # A pattern such as runs/* also matches the sample sheet and the sidecar files.
        auxiliary_paths = {path.resolve() for path in self.metadata} | {
            path.resolve()
            for candidates in by_root
            for matrix in candidates
            for path in (matrix.sidecars.paths if matrix.sidecars else [])
        }
        label_bases = _find_label_bases(paths)
        matrices = []
        for candidates in by_root:
            for matrix in candidates:
                label = os.path.relpath(matrix.path, label_bases[matrix.root])
                matrix.label = Path(label).as_posix()
            candidates = [
                matrix
                for matrix in candidates
                if (len(paths) == 1 and matrix.is_named)
                or (matrix.path.resolve() not in auxiliary_paths and _read_header(matrix))
            ]
            if candidates and not candidates[0].is_named:
                exclude_by_layout(candidates)
                exclude_counterparts(candidates)
                _exclude_mtx_copies(candidates)
            matrices += candidates
        _exclude_stray_files(matrices)
        return matrices

    def _load_all(self, matrices: list[MatrixFile], is_single_file: bool) -> None:
        """Load the matrices of one input path. The first show which tables are samples too."""
        has_outputs = any(matrix.is_pipeline_output for matrix in matrices)
        reference = None
        for matrix in sorted((matrix for matrix in matrices if matrix.is_used), key=rank_matrix):
            is_side_file = has_outputs and not matrix.is_pipeline_output
            if is_side_file and matrix.format == ".rds":
                reason = "R objects beside a pipeline's matrices are not opened."
                matrix.exclude(f"{reason} To read it, name it.", "warning")
                continue
            with _record_errors(matrix, "warning" if is_side_file else "error", is_single_file):
                self._load(matrix, reference)
            if reference is None:
                reference = find_reference([matrix])
        exclude_side_files(matrices)

    def _load(self, matrix: MatrixFile, reference: AnnData | None) -> None:
        genes_in = self.genes_in
        is_table = matrix.format in TABLE_FORMATS
        if is_table and reference is not None:
            layout = find_layout(matrix.path)
            genes = {
                name for names in get_gene_identifiers(reference.var).values() for name in names
            }
            if (genes_in := find_gene_axis(layout, genes)) is None:
                severity: Severity = "warning" if len(layout.header) > MIN_TABLE_CELLS else "note"
                matrix.exclude("It has none of the other samples' genes.", severity)
                return
        cell_names = self._metadata_values if is_table else set()
        matrix.adata = read_file(matrix.path, genes_in, cell_names, self.backed)
        matrix.n_cells = matrix.adata.n_obs


def _exclude_stray_files(matrices: list[MatrixFile]) -> None:
    """Beside the directories of samples, a shell's runs/* also names scripts, logs and sheets."""
    if all(matrix.is_named for matrix in matrices):
        return
    for matrix in (matrix for matrix in matrices if matrix.is_named):
        is_table = matrix.format in TABLE_FORMATS
        if matrix.format not in MATRIX_FORMATS or (is_table and not is_count_table(matrix.path)):
            matrix.exclude("It is not a count matrix in a supported format.", "warning")


@contextmanager
def _record_errors(matrix: MatrixFile, severity: Severity, is_raised: bool) -> Iterator[None]:
    """Make a file's InputError its reason, so that the other files can still be listed."""
    try:
        with translate_read_errors(matrix.path):
            yield
    except InputError as error:
        if is_raised:
            raise
        matrix.exclude(str(error), severity)


def _find_label_bases(paths: Sequence[Path]) -> dict[Path, Path]:
    """Find the directories that labels are relative to.

    Reports are shared, so labels show no parent directories except to tell namesakes apart.
    """
    absolute_paths = {path: Path(os.path.normpath(path.absolute())) for path in paths}
    parents = defaultdict(list)
    for path in absolute_paths.values():
        parents[path.drive, path.name].append(path.parent)
    return {
        path: Path(os.path.commonpath(parents[absolute.drive, absolute.name]))
        for path, absolute in absolute_paths.items()
    }


def _read_header(matrix: MatrixFile) -> bool:
    """Set `n_cells` where a header states it. False if the file's content is not a matrix.

    A damaged file counts as a matrix: loading it reports the damage, unless it is not needed.
    """
    if matrix.is_named or not matrix.is_used:
        return True
    try:
        with translate_read_errors(matrix.path):
            if matrix.format in TABLE_FORMATS:
                return is_count_table(matrix.path)
            if matrix.sidecars:
                matrix.n_cells = count_barcodes(matrix.path, matrix.sidecars)
            elif matrix.path.suffix.lower() == ".h5":
                header = read_10x_h5_header(matrix.path)
                matrix.n_cells = header and header[1]
                return header is not None
    except InputError as error:
        if matrix.format in TABLE_FORMATS:
            matrix.exclude(str(error), "warning")
    return True


def _exclude_mtx_copies(matrices: list[MatrixFile]) -> None:
    """Cell Ranger writes each matrix in two formats, of which .h5 is the faster to read."""
    h5_files = {
        matrix.path.with_name(
            FILE_SUFFIX_PATTERN.sub("", matrix.path.name).removesuffix("_h5")
        ): matrix
        for matrix in matrices
        if matrix.is_used and matrix.format == ".h5"
    }
    for mtx_file in (matrix for matrix in matrices if matrix.is_used and matrix.format == ".mtx"):
        for h5_file in filter(None, map(h5_files.get, mtx_file.path.parents[:2])):
            if h5_file.n_cells is None:  # it is gzipped or damaged
                h5_file.exclude(f"It is a copy of {mtx_file.label}.", "note", mtx_file)
            elif mtx_file.n_cells is None or (
                scipy.io.mminfo(mtx_file.path)[:3] == read_10x_h5_header(h5_file.path)
            ):
                mtx_file.exclude(f"It is a copy of {h5_file.path.name}.", "note", h5_file)


def _exclude_linked_duplicates(matrices: list[MatrixFile]) -> None:
    """Keep only the real path of a file that is reached twice, as through a link `latest`."""
    real_paths = {matrix: matrix.path.resolve() for matrix in matrices if matrix.is_used}
    originals: dict[Path, MatrixFile] = {}
    for matrix, real_path in real_paths.items():
        if (
            real_path == matrix.root.resolve() / matrix.relative_path
            and not matrix.root.is_symlink()
        ):
            originals.setdefault(real_path, matrix)
    for matrix, real_path in real_paths.items():
        if (original := originals.get(real_path, matrix)) is not matrix:
            matrix.exclude(f"It is the same file as {original.label}.", "note", original)


def _require_matrix_under_each(paths: Sequence[Path], matrices: list[MatrixFile]) -> None:
    """Raise `InputError` for an input directory that yields no cells, rather than skip it."""
    for path in filter(Path.is_dir, paths):
        candidates = [matrix for matrix in matrices if matrix.root == path]
        if not candidates and matrices and is_report_directory(path):
            continue
        if not candidates:
            raise InputError(
                f"The directory {path.absolute().name} holds no count matrix. Name a zarr store, "
                "or a directory with matrix.mtx, barcodes.tsv and features.tsv, a 10x .h5 file "
                "or count tables."
            )
        if not any(m.is_used or m.replacement or m.severity == "error" for m in candidates):
            for matrix in candidates:
                matrix.severity = "error"

"""Exclude matrices by the documented layouts of counting pipelines, before any counts are read.

These are the cases that comparing cells cannot decide, as with Visium HD's bins, or could decide
only by loading millions of empty droplets. `same_cells` decides all others.
"""

import re
from collections import Counter, defaultdict
from pathlib import Path

from mnnlab.io.matrix_file import FILTERED_MARKER, RAW_MARKER, MatrixFile

_BIN_DIRECTORY = re.compile(r"square_\d+um")
_DEFAULT_BINS = "square_008um"
# The name of a file or directory, the directory beside it that supersedes it, and the reason.
_SUPERSEDED_OUTPUTS = (
    (r"multi|\w+_bc_matrix(\.h5)?", "per_sample_outs", "It pools the samples in per_sample_outs."),
    (r"segmented_outputs", "binned_outputs", "It covers the same section as binned_outputs."),
    (r"SJ", "Gene", "It has counts by splice junction, not by gene."),
    (r"SJ", "GeneFull", "It has counts by splice junction, not by gene."),
)
_MIN_RAW_BARCODES = 100_000
# What differs between the paths of one matrix as .h5 and as a Matrix Market directory.
_STORAGE_SUFFIX = re.compile(r"(_h5)?\.h5(\.gz)?$|(?:(?<=_matrices)/[^/]+)?/?matrix\.mtx(\.gz)?$")


def exclude_by_layout(matrices: list[MatrixFile]) -> None:
    """`matrices` are those of one input directory."""
    _exclude_pipeline_byproducts(matrices)
    _exclude_other_bin_sizes(matrices)
    _exclude_count_layers(matrices)


def _exclude_pipeline_byproducts(matrices: list[MatrixFile]) -> None:
    outputs = [matrix for matrix in matrices if matrix.is_used and matrix.is_pipeline_output]
    directories = {parent for matrix in outputs for parent in matrix.path.parents}
    for matrix in (matrix for matrix in matrices if matrix.is_used):
        if "probe_bc_matrix" in matrix.path.name:
            matrix.exclude("It has counts by probe, not by gene.")
        for ancestor in (matrix.relative_path, *matrix.relative_path.parents[:-1]):
            for pattern, sibling_name, reason in _SUPERSEDED_OUTPUTS:
                has_sibling = (matrix.root / ancestor).with_name(sibling_name) in directories
                if has_sibling and re.fullmatch(pattern, ancestor.name):
                    matrix.exclude(reason)
        outs = next((parent for parent in matrix.path.parents if parent.name == "outs"), None)
        if outs in directories and not matrix.is_pipeline_output:
            matrix.exclude("It lies in the outs directory of another matrix.")


def _exclude_other_bin_sizes(matrices: list[MatrixFile]) -> None:
    sections: dict[Path, dict[MatrixFile, str]] = defaultdict(dict)
    for matrix in (matrix for matrix in matrices if matrix.is_used):
        for parent in matrix.relative_path.parents:
            if _BIN_DIRECTORY.fullmatch(parent.name):
                sections[parent.parent][matrix] = parent.name
    for sizes in sections.values():
        selected = _DEFAULT_BINS if _DEFAULT_BINS in sizes.values() else max(sizes.values())
        for matrix in (matrix for matrix, size in sizes.items() if size != selected):
            reason = f"Of the bin sizes, {selected} was read. For another, name its directory."
            matrix.exclude(reason, "warning")


def _exclude_count_layers(matrices: list[MatrixFile]) -> None:
    """Exclude layers such as Velocyto's spliced.mtx, which share one barcodes file."""
    sidecars = {
        matrix: matrix.sidecars for matrix in matrices if matrix.is_used and matrix.sidecars
    }
    usage_counts = Counter(files.barcodes for files in sidecars.values())
    totals = [matrix.path for matrix, files in sidecars.items() if not files.is_borrowed]
    for matrix, files in sidecars.items():
        is_layer = files.is_borrowed and usage_counts[files.barcodes] > 1
        if is_layer or matrix.path.name.startswith("unspliced."):
            # STARsolo writes Velocyto/filtered/spliced.mtx beside Gene/filtered/matrix.mtx.
            run_directory = matrix.path.parent
            if "Velocyto" in matrix.relative_path.parts:
                run_directory = run_directory.parent.parent
            has_total = any(path.is_relative_to(run_directory) for path in totals)
            matrix.exclude(
                "It is one of several layers of the same barcodes. To read it, name the file.",
                "note" if has_total else "warning",
            )


def exclude_counterparts(matrices: list[MatrixFile]) -> None:
    """Exclude the raw matrices that have a filtered counterpart, where the names suffice."""
    for raw, filtered in find_counterparts(matrices).items():
        # A sample may be called "raw", so the name alone decides only if Cell Ranger gave it.
        has_standard_name = "_bc_matri" in raw.relative_path.as_posix()
        is_large = (raw.n_cells or 0) > max(_MIN_RAW_BARCODES, filtered.n_cells or 0)
        if raw.is_used and (has_standard_name or is_large):
            raw.exclude("It is the raw version of a filtered matrix.", "note", filtered)


def find_counterparts(matrices: list[MatrixFile]) -> dict[MatrixFile, MatrixFile]:
    """Find, for each matrix named raw, a used one whose path differs only in that word."""

    def remove_version(matrix: MatrixFile) -> str:
        stem = _STORAGE_SUFFIX.sub("", matrix.path.as_posix())
        return re.sub("[._/-]", "", _remove_last_marker(stem))

    outputs = [matrix for matrix in matrices if matrix.is_pipeline_output]
    filtered = {remove_version(m): m for m in outputs if m.is_used and not _is_raw(m)}
    keys = {matrix: remove_version(matrix) for matrix in outputs if _is_raw(matrix)}
    return {matrix: filtered[key] for matrix, key in keys.items() if key in filtered}


def _find_last_marker(text: str) -> re.Match[str] | None:
    matches = [*RAW_MARKER.finditer(text), *FILTERED_MARKER.finditer(text)]
    return max(matches, key=re.Match.start, default=None)


def _remove_last_marker(text: str) -> str:
    marker = _find_last_marker(text)
    return text[: marker.start()] + text[marker.end() :] if marker else text


def _is_raw(matrix: MatrixFile) -> bool:
    marker = _find_last_marker(matrix.relative_path.as_posix())
    return marker is not None and marker.re is RAW_MARKER

"""List the files under an input path that may hold a count matrix. No counts are read."""

import re
from collections.abc import Iterator
from pathlib import Path

from mnnlab.io.aggregated import find_aggregation_sheets
from mnnlab.io.matrix_file import (
    MATRIX_FORMATS,
    OBJECT_FORMATS,
    PIPELINE_FORMATS,
    MatrixFile,
    Severity,
    get_format,
)
from mnnlab.io.mtx import SidecarIndex, find_sidecars
from mnnlab.io.paths import is_zarr

# Hidden and lock files, and Cell Ranger's working directory and HDF5 files of other things.
_IGNORED_NAME = re.compile(
    r"(\.|~\$).*|__MACOSX|SC_\w+_CS|.*(molecule_info|feature_slice)\.h5(\.gz)?"
)
# Archives and objects that may hold a sample. Cell Ranger's .mri.tgz holds its logs.
_UNSUPPORTED_ENDING = re.compile(
    r"(?i)(?<!\.mri)\.(zip|tar|tar\.gz|tgz|h5seurat|h5mu|rdata|rda|qs2?)(\.gz)?$"
)
_REPORT_MARKER = ".mnnlab.json"


def find_matrix_files(root: Path) -> list[MatrixFile]:
    """`root` itself if it is a file or zarr store, and otherwise every candidate below it."""
    if root.is_dir() and not is_zarr(root):
        return list(_search_directory(root, root, frozenset(root.resolve().parents)))
    file_format = get_format(root)
    sidecars = find_sidecars(root) if file_format == ".mtx" else None
    return [MatrixFile(root, root, file_format, sidecars)]


def is_report_directory(path: Path) -> bool:
    """Return whether mnnlab wrote reports to `path` or directly below it."""
    return (path / _REPORT_MARKER).exists() or any(path.glob(f"*/{_REPORT_MARKER}"))


def list_source_paths(matrix: MatrixFile) -> list[Path]:
    """Every file that reading `matrix` opens."""
    if matrix.format == ".zarr":
        return sorted(path for path in matrix.path.rglob("*") if path.is_file())
    paths = [matrix.path, *(matrix.sidecars.paths if matrix.sidecars else [])]
    if matrix.is_pipeline_output:
        paths += find_aggregation_sheets(matrix.path)
    return [path for path in paths if path.is_file()]


def _search_directory(
    directory: Path, root: Path, ancestors: frozenset[Path]
) -> Iterator[MatrixFile]:
    """Search recursively, following symbolic links except those to `ancestors`, which loop."""
    real_path = directory.resolve()
    if real_path in ancestors or (directory != root and (directory / _REPORT_MARKER).exists()):
        return
    try:
        paths = sorted(p for p in directory.iterdir() if not _IGNORED_NAME.fullmatch(p.name))
    except PermissionError:
        yield _build_excluded(directory, root, "Permission to list it was denied.", "warning")
        return
    subdirectories = [path for path in paths if path.is_dir() and not is_zarr(path)]
    yield from _list_matrices([path for path in paths if path not in subdirectories], root)
    for subdirectory in subdirectories:
        yield from _search_directory(subdirectory, root, ancestors | {real_path})


def _list_matrices(paths: list[Path], root: Path) -> Iterator[MatrixFile]:
    """Return the candidates among the files of one directory."""
    index = SidecarIndex(paths)
    sidecars = {path: index.find_sidecars(path) for path in paths if get_format(path) == ".mtx"}
    sidecar_paths = {path for files in sidecars.values() for path in files.paths}
    has_outputs = any(get_format(path) in PIPELINE_FORMATS for path in paths)
    for path in paths:
        file_format = get_format(path)
        if not path.exists() and file_format in ("", *PIPELINE_FORMATS, *OBJECT_FORMATS):
            yield _build_excluded(path, root, "It is a broken symbolic link.", "warning")
        elif file_format in MATRIX_FORMATS and path.exists() and path not in sidecar_paths:
            yield MatrixFile(path, root, file_format, sidecars.get(path))
        elif (stem := _UNSUPPORTED_ENDING.sub("", path.name)) != path.name:
            is_extracted = has_outputs or path.with_name(stem).is_dir()
            reason = "Its format is not read. If it holds a sample, extract or convert it."
            yield _build_excluded(path, root, reason, "note" if is_extracted else "warning")
    for prefix, barcodes in index.barcodes.items():
        has_features = prefix in index.features or sidecar_paths & {*index.features.values()}
        if has_features and barcodes not in sidecar_paths and get_format(barcodes) == ".tsv":
            yield _build_excluded(barcodes, root, "It has no matrix.mtx beside it.", "warning")


def _build_excluded(path: Path, root: Path, reason: str, severity: Severity) -> MatrixFile:
    return MatrixFile(path, root, "", reason=reason, severity=severity)

"""Snapshots that keep an open zarr store readable after it is replaced, as an open HDF5 file is.

zarr looks up each chunk by its path, and reads a missing chunk as zeros. Overwriting a store that
is being read would therefore save zeros. Hard links preserve the chunks without copying them.
"""

from pathlib import Path
from typing import Any

from mnnlab.io.temporary_files import (
    get_process_directory,
    make_temporary_path,
    remove_at_exit,
    remove_path,
)


def open_snapshot(path: Path) -> Any:
    """Open the root group of a snapshot of `path`, or of `path` itself if hard links fail."""
    import zarr

    path = path.resolve()
    for directory in (get_process_directory(), path.parent):  # links cannot cross file systems
        snapshot_path = make_temporary_path(directory)
        try:
            _link_files(path, snapshot_path)
        except OSError:
            remove_path(snapshot_path)
        else:
            return zarr.open_group(remove_at_exit(snapshot_path), mode="r")
    return zarr.open_group(path, mode="r")


def _link_files(source: Path, target: Path) -> None:
    target.mkdir(mode=0o700)
    for entry in source.iterdir():
        if entry.is_dir():
            _link_files(entry, target / entry.name)
        else:
            (target / entry.name).hardlink_to(entry.resolve() if entry.is_symlink() else entry)

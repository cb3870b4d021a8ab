"""Atomic writes, which leave either the complete new file or the old one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mnnlab.errors import InputError
from mnnlab.io.temporary_files import make_temporary_path, remove_path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path whose file or directory replaces `path` if the block succeeds."""
    path = path.resolve()  # replace a symbolic link's target, not the link
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Choose another name, or allow writing to it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path.parent)
    try:
        yield temporary_path
        _sync_files(temporary_path)
        if path.exists():
            shutil.copymode(path, temporary_path)
        if temporary_path.is_dir() and path.exists():
            _swap_directories(temporary_path, path)
        else:
            temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 with Unix line endings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def _sync_files(path: Path) -> None:
    """Flush the file at `path`, or every file under it, to disk."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def _swap_directories(source: Path, target: Path) -> None:
    """Exchange two directories, which cannot be done atomically.

    Meanwhile the old `target` has a name that cleanup ignores, so a crash does not lose it.
    """
    backup = target.rename(target.with_stem(f"{target.stem}-replaced-{uuid.uuid4().hex[:6]}"))
    try:
        source.rename(target)
    except BaseException:
        backup.rename(target)
        raise
    backup.rename(source)

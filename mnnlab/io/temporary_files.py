"""Temporary files named after their process, so that a later run can remove orphaned ones."""

import atexit
import os
import re
import shutil
import socket
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from mnnlab.core.digest import compute_digest

_SUFFIX = ".mnnlab-partial"


def make_temporary_path(directory: Path) -> Path:
    """Return an unused path in `directory`, after removing the orphaned files there."""
    remove_orphaned_files(directory)
    return directory / f".{_get_machine_id()}-{os.getpid()}-{uuid.uuid4().hex[:12]}{_SUFFIX}"


def get_process_directory() -> Path:
    """Return this process's private temporary directory, which is removed at exit."""
    directory = _reserve_process_directory(os.getpid(), tempfile.gettempdir())
    directory.mkdir(mode=0o700, exist_ok=True)  # the system may delete it while a kernel runs
    return directory


def create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory within this process's own."""
    return tempfile.TemporaryDirectory(dir=get_process_directory())


def remove_orphaned_files(directory: Path | None = None) -> None:
    """Remove the temporary files of this machine's dead processes from `directory`.

    The default is the system's temporary directory.
    """
    for path in Path(directory or tempfile.gettempdir()).glob(f".{_get_machine_id()}-*{_SUFFIX}"):
        pid_match = re.match(r"\.\w+-(\d+)-", path.name)
        if pid_match and not _is_alive(int(pid_match[1])):
            remove_path(path)


def remove_all_temporary_files(directory: Path) -> None:
    """Remove the temporary files of every machine from `directory`, which the caller has locked."""
    for path in directory.glob(f".*{_SUFFIX}"):
        remove_path(path)


def remove_at_exit(path: Path) -> Path:
    """Register `path` for removal when this process exits, and return it."""
    owner_pid = os.getpid()  # forked processes inherit exit handlers
    atexit.register(lambda: remove_path(path) if os.getpid() == owner_pid else None)
    return path


def remove_path(path: Path) -> None:
    """Remove the file or directory at `path`, ignoring errors."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@cache
def _reserve_process_directory(pid: int, parent: str) -> Path:
    """Choose a path in `parent`. `pid` is in the cache key so that a fork gets a new one."""
    return remove_at_exit(make_temporary_path(Path(parent).absolute()))


@cache
def _get_machine_id() -> str:
    """Identify the host and the PID namespace, since containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return compute_digest(socket.gethostname(), namespace.exists() and namespace.stat().st_ino)[:8]


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)

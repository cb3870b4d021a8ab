"""Mutual exclusion of runs in an output directory, also on file systems without locks."""

import tempfile
from pathlib import Path

import h5py
from filelock import AcquireReturnProxy, FileLock, SoftFileLock, Timeout

from mnnlab.errors import InputError


def lock_output_directory(directory: Path) -> AcquireReturnProxy:
    """Lock `directory` without waiting, and return a context manager that releases the lock."""
    try:
        return _acquire_lock(directory)
    except Timeout as error:
        raise InputError(
            f"Another run is writing to {directory}. Wait, or set `out` to another directory. If "
            f"that run was killed, delete {error.lock_file}."
        ) from error


def _acquire_lock(directory: Path) -> AcquireReturnProxy:
    try:
        return FileLock(directory / ".mnnlab.lock", fallback_to_soft=False).acquire(timeout=0)
    except Timeout:  # a subclass of OSError
        raise
    except OSError:
        _verify_hdf5_writable(directory)
        return SoftFileLock(directory / ".mnnlab.running").acquire(timeout=0)


def _verify_hdf5_writable(directory: Path) -> None:
    """Raise `InputError` if HDF5 needs locks. It reads its locking setting only at startup."""
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        try:
            h5py.File(Path(temporary_directory, "probe"), "w").close()
        except OSError as error:
            raise InputError(
                f"The file system of {directory} does not support the locks that HDF5 uses. Set "
                "the environment variable HDF5_USE_FILE_LOCKING=FALSE before Python starts, also "
                "for any Dask workers."
            ) from error

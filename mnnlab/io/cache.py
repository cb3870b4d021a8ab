"""A disk cache of arrays, keyed by the digest of their inputs and shared between processes."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from mnnlab.core.digest import compute_digest
from mnnlab.io.atomic import write_atomically
from mnnlab.version import __version__

type Arrays = dict[str, np.ndarray]
type CacheDirectory = str | Path | None

_LOCK_TIMEOUT_SECONDS = 60


def load_or_compute(
    directory: CacheDirectory, compute: Callable[[], Arrays], *inputs: object
) -> Arrays:
    """Load the arrays that `directory` has for `inputs`, or else call `compute` and store them."""
    if directory is None:
        return compute()
    from filelock import FileLock

    path = Path(directory) / f"{compute_digest(__version__, *inputs)}.npz"
    with ExitStack() as stack:
        # Waiting leaves the CPU to a process that is already computing the arrays. After a
        # timeout, or on a file system without locks, both processes compute them.
        with suppress(OSError):
            stack.enter_context(
                FileLock(path.with_suffix(".lock"), _LOCK_TIMEOUT_SECONDS, fallback_to_soft=False)
            )
        if path.exists():
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive)
        arrays = compute()
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
            np.savez(stream, allow_pickle=False, **arrays)
    return arrays

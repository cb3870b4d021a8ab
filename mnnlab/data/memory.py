"""Available memory, and measurement of the time and memory that a computation uses."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse as sp

from mnnlab.errors import LimitError

GIB = 2**30
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_SAMPLING_INTERVAL_SECONDS = 0.02


def is_in_memory(matrix: object) -> bool:
    return sp.issparse(matrix) or isinstance(matrix, np.ndarray)


def get_available_memory() -> int:
    """Return the free bytes under the machine's memory, any cgroup limit, and `ulimit`."""
    process = psutil.Process()
    usage = process.memory_info()
    headrooms = [psutil.virtual_memory().available]
    headrooms += [limit - usage.rss for limit in _read_cgroup_limits()]
    if psutil.LINUX:
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                headrooms.append(soft_limit - used)
    return max(0, min(headrooms))


def has_memory_headroom(n_bytes: float) -> bool:
    """Return whether loading `n_bytes` would leave at least as much for the computation."""
    return n_bytes <= get_available_memory() / 2


def require_memory(n_bytes: float, description: str, remedy: str) -> None:
    """Raise `LimitError` if the step named by `description` cannot allocate `n_bytes`."""
    available_bytes = get_available_memory()
    if n_bytes > available_bytes:
        raise LimitError(
            f"{description} needs about {n_bytes / GIB:.1f} GiB of memory, but "
            f"{available_bytes / GIB:.1f} GiB is available. {remedy}"
        )


def _read_cgroup_limits() -> list[int]:
    """Read the memory limits of this process's cgroups and their ancestors, v1 or v2."""
    if not _PROCESS_CGROUPS.exists():
        return []
    limits = []
    for line in _PROCESS_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            file = _CGROUP_ROOT / controllers / ancestor / file_name
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return limits


@dataclass
class ResourceUsage:
    seconds: float = 0.0
    added_bytes: int = 0
    """The sampled peak of resident memory, above its value at the start."""


@contextmanager
def measure_resource_usage() -> Iterator[ResourceUsage]:
    """Yield a `ResourceUsage` that is complete when the block ends."""
    usage = ResourceUsage()
    process = psutil.Process()
    finished = threading.Event()
    initial_rss = process.memory_info().rss
    start_time = time.perf_counter()

    def sample_memory() -> None:
        usage.added_bytes = max(usage.added_bytes, process.memory_info().rss - initial_rss)

    def poll_memory() -> None:
        while not finished.wait(_SAMPLING_INTERVAL_SECONDS):
            sample_memory()

    poller = threading.Thread(target=poll_memory, daemon=True)
    poller.start()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start_time
        finished.set()
        poller.join()
        sample_memory()

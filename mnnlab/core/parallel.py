"""Thread pools for independent tasks, within torch's thread budget.

torch parallelizes each operation, which gains little for small operations and nothing in NumPy.
Running whole tasks concurrently, each with a fraction of the threads, scales far better.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING

from mnnlab.core.progress import track_progress

if TYPE_CHECKING:
    from torch import device as Device

_MAX_WORKERS = 8  # each holds a task's memory, and the GIL limits further speedup
_thread_local = threading.local()


def get_worker_count(device: Device | None = None) -> int:
    """Return the number of concurrent tasks: 1 on a GPU, or else torch's thread count, capped."""
    import torch  # deferred: planning a study needs no torch, which takes a second to import

    if device and device.type != "cpu":
        return 1
    return min(torch.get_num_threads(), _MAX_WORKERS)


def map_parallel[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], device: Device | None = None
) -> Iterator[Output]:
    """Map `function` over `items` on a thread pool, in order and with a bounded buffer.

    `function` must not draw from a shared random generator or use `warnings.catch_warnings`.
    """
    items = list(items)
    n_workers = min(get_worker_count(device), len(items))
    if n_workers < 2:
        return map(function, items)
    context = copy_context()  # holds the progress listener, which can cancel the work
    return _get_pool(n_workers).map(
        lambda item: context.copy().run(function, item), items, buffersize=2 * n_workers
    )


def map_with_progress[Item, Output](
    function: Callable[[Item], Output],
    items: Collection[Item],
    description: str,
    device: Device | None = None,
) -> Iterator[Output]:
    """Call `map_parallel`, and report its progress under `description`."""
    outputs = map_parallel(function, items, device)
    return (next(outputs) for _ in track_progress(items, description))


def _get_pool(n_workers: int) -> ThreadPoolExecutor:
    """Return the calling thread's cached pool. A shared pool would deadlock on nested calls."""
    import torch

    n_threads = torch.get_num_threads()
    pools = vars(_thread_local)
    key = f"{os.getpid()} {n_workers} {n_threads}"
    if key not in pools:
        pools[key] = _create_pool(n_workers, n_threads)
    return pools[key]


def _create_pool(n_workers: int, n_threads: int) -> ThreadPoolExecutor:
    """Start `n_workers` threads that divide torch's `n_threads` among them."""
    import torch

    lock = threading.Lock()
    barrier = threading.Barrier(n_workers)

    def initialize_worker(_: int) -> None:
        with lock:
            torch.get_num_threads()  # a thread's first call resets its count, so make it now
            torch.set_num_threads(n_threads // n_workers)
        barrier.wait()

    pool = ThreadPoolExecutor(n_workers, "mnnlab")
    try:
        list(pool.map(initialize_worker, range(n_workers)))
    finally:
        barrier.abort()  # releases the other workers if one failed to start
        torch.set_num_threads(n_threads)  # new threads inherit the value that was set last
    return pool

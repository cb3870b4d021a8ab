"""Execute a study's jobs concurrently, on this machine or on a Dask cluster."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mnnlab.core.progress import track_progress
from mnnlab.data.memory import get_available_memory
from mnnlab.errors import InputError, LimitError
from mnnlab.study.job import Job, run_job
from mnnlab.study.launcher import N_CORES, THREADS_PER_KERNEL, Launcher

_FILE_SYSTEM_HINT = "workers need a shared file system"
_CONNECT_TIMEOUT_SECONDS = 10


@dataclass
class LocalExecutor:
    """Runs each job's kernel on this machine."""

    launcher: Launcher

    def map_items[Item, Output](
        self, function: Callable[[Item], Output], items: list[Item]
    ) -> list[Output]:
        """Apply `function` to `items` sequentially, because its memory use is not yet known."""
        return list(map(function, items))

    def run_jobs(self, jobs: list[Job], bytes_per_job: float) -> None:
        """Run as many `jobs` concurrently as the cores and the available memory allow."""
        # Much of a notebook is single-threaded, so a kernel gets one core per two threads.
        max_by_cores = min(2 * N_CORES // THREADS_PER_KERNEL, N_CORES)
        max_by_memory = int(get_available_memory() // bytes_per_job)
        pool = ThreadPoolExecutor(max(min(max_by_cores, max_by_memory), 1))
        try:
            futures = [pool.submit(run_job, job, self.launcher, len(jobs) == 1) for job in jobs]
            for index in track_progress(range(len(jobs)), "Reports", unit=lambda i: jobs[i].title):
                futures[index].result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self.launcher.close()
            raise
        finally:
            pool.shutdown()


@dataclass
class DaskExecutor:
    """Runs jobs on Dask workers. Dask retries the tasks of a dead worker, so all are idempotent."""

    client: Any

    def map_items[Item, Output](
        self, function: Callable[[Item], Output], items: list[Item]
    ) -> list[Output]:
        """Apply `function` to `items` on the workers."""
        from distributed import KilledWorker

        futures = [self.client.submit(function, item, pure=False) for item in items]
        for future in futures:
            future.exception()  # wait, so that no task writes during the cleanup after a failure
        try:
            return [future.result() for future in futures]
        except FileNotFoundError as error:
            raise InputError(
                f"A worker cannot find {error.filename}; {_FILE_SYSTEM_HINT}."
            ) from error
        except KilledWorker as error:
            raise LimitError(
                "Every worker that read one of the data sets died. Give the workers more memory, "
                "or save the data as .h5ad, which can be read in backed mode."
            ) from error

    def run_jobs(self, jobs: list[Job], bytes_per_job: float) -> None:
        """Run `jobs` on the workers. Dask schedules them, so `bytes_per_job` is unused."""
        from distributed import KilledWorker, as_completed

        jobs_by_future = {self.client.submit(_run_on_worker, job, pure=False): job for job in jobs}
        completed_futures = as_completed(jobs_by_future, loop=self.client.loop)
        for _ in track_progress(jobs, "Reports", unit=lambda _: "on the cluster"):
            future = next(completed_futures)
            job = jobs_by_future[future]
            try:
                future.result()
            except KilledWorker:
                job.record_failure("Every worker that ran it died, most often for lack of memory.")
            except Exception as error:  # one worker's error must not stop the other jobs
                job.record_failure(f"{type(error).__name__} on its worker: {error}")


@contextmanager
def open_executor(
    scheduler: str | None, launcher: Launcher | None
) -> Iterator[LocalExecutor | DaskExecutor]:
    """Yield a local executor if there is a `launcher`, and otherwise connect to `scheduler`.

    Dask workers need mnnlab, and the data and the output directory at the same paths.
    """
    if launcher:
        yield LocalExecutor(launcher)
        return
    from distributed import Client

    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot connect to a Dask scheduler at {scheduler}. Start one with `dask scheduler`, "
            "or omit `scheduler` to run on this machine."
        ) from error
    with client:
        yield DaskExecutor(client)


def _run_on_worker(job: Job) -> None:
    if not job.directory.is_dir():
        raise FileNotFoundError(f"the output directory does not exist; {_FILE_SYSTEM_HINT}")
    # Without `n_threads`, the kernel would inherit Dask's limit of one thread.
    with Launcher(is_concurrent=True, n_threads=THREADS_PER_KERNEL) as launcher:
        run_job(job, launcher)

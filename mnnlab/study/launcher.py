"""Fast kernel startup: a fork server imports the libraries once, and each kernel is its fork."""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil

PRELOADED_MODULES = (
    "ipykernel.kernelapp",
    "mnnlab.pl.comparison",
    "mnnlab.pl.embedding",
    "mnnlab.pl.heatmaps",
    "mnnlab.show",
    "mnnlab.checks.recommend",
    "mnnlab.methods.mnnet.method",
    "mnnlab.viewer.write",
    "mnnlab.study.run_collection",
    "filelock",
    "igraph",
    "matplotlib.backends.backend_svg",
)
N_CORES = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
# Floating-point sums depend on the thread count, so it does not vary with the number of kernels.
THREADS_PER_KERNEL = min(N_CORES, 8)


class ForkedProcess(psutil.Process):
    """A child of the fork server, with the part of the `Popen` interface that Jupyter uses."""

    stdin = stdout = stderr = None

    def poll(self) -> int | None:
        """Return `None` while the process runs, and then 1: only its parent knows the exit code."""
        with suppress(psutil.NoSuchProcess):
            if self.is_running() and self.status() != psutil.STATUS_ZOMBIE:
                return None
        return 1

    def wait(self, timeout: float | None = None) -> int:
        """Return immediately. Jupyter calls this only after `poll` has reported the exit."""
        return 1

    def send_signal(self, sig: int) -> None:
        """Send the signal `sig`, unless the process has exited."""
        with suppress(psutil.NoSuchProcess):
            super().send_signal(sig)


class Launcher:
    """A context manager that forks kernels, and kills those still running when it exits.

    `is_concurrent` tells whether several kernels will share the cores. `n_threads` overrides the
    thread counts in the environment.
    """

    def __init__(self, is_concurrent: bool, n_threads: int | None = None) -> None:
        self.environment = _build_environment(is_concurrent, n_threads)
        self.kernels: list[Any] = []
        self.is_closed = False
        self._server_lock = threading.Lock()
        # On other systems, forking is unsafe once these libraries are loaded.
        self._server = start_server(self.environment) if psutil.LINUX else None

    def __enter__(self) -> Launcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fork_kernel(self, command: list[str], working_directory: str) -> ForkedProcess | None:
        """Fork a kernel that runs `command`, or return `None` if the fork server is unavailable."""
        server = self._server
        with self._server_lock, suppress(OSError, ValueError, psutil.NoSuchProcess):
            if server and server.stdin and server.stdout:
                print(json.dumps([command, working_directory]), file=server.stdin, flush=True)
                return ForkedProcess(int(server.stdout.readline()))
        return None

    def close(self) -> None:
        """Kill the fork server and all kernels."""
        self.is_closed = True
        for process in filter(None, [self._server, *self.kernels]):
            process.send_signal(signal.SIGKILL if psutil.POSIX else signal.SIGTERM)
        if self._server:
            with suppress(OSError, ValueError):
                self._server.communicate()


def _build_environment(is_concurrent: bool, n_threads: int | None) -> dict[str, str]:
    """Return the kernels' environment: `os.environ` with defaults below it and overrides above."""
    defaults = {
        # glibc retains freed memory for reuse.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**29),
        "OMP_NUM_THREADS": str(THREADS_PER_KERNEL),
    }
    # Idle threads must yield their cores: GNU OpenMP's default spin-wait makes a report twenty
    # times as slow beside other processes.
    if is_concurrent:
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"
    else:
        defaults["GOMP_SPINCOUNT"] = "3000"
    overrides = {
        # Progress bars would be saved half drawn.
        "TQDM_DISABLE": "1",
        # With another backend, figures would not appear in the notebook.
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        # pyarrow's allocator would start a thread, and a process with threads cannot safely fork.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
    }
    if n_threads:
        for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            overrides[variable] = str(n_threads)
    return defaults | dict(os.environ) | overrides


def start_server(environment: dict[str, str]) -> subprocess.Popen[str]:
    """Start the fork server with the variables in `environment`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,
    )


def _preload_modules() -> None:
    gc.disable()
    for module_name in PRELOADED_MODULES:
        with suppress(Exception):  # the notebook will raise the same error, and report it
            import_module(module_name)
    gc.freeze()
    gc.enable()


def _serve_requests() -> None:
    """Fork a kernel for each line of JSON on stdin, and reply with its process ID on stdout."""
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the output of libraries goes to stderr, so that it is not read as a reply
    _preload_modules()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for request in sys.stdin:
        # Some libraries stop their threads on fork, so only `os.fork` can warn of remaining ones.
        with warnings.catch_warnings(record=True, action="always") as thread_warnings:
            pid = os.fork()
        if pid == 0:
            reply_stream.close()
            _run_kernel(*json.loads(request))
        if thread_warnings:  # the fork could deadlock; clients fall back to new processes
            os.kill(pid, signal.SIGKILL)
            return
        print(pid, file=reply_stream, flush=True)


def _run_kernel(command: list[str], working_directory: str) -> None:
    """Run `command`, of the form `python -m module ...`, in this process, and then exit."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.chdir(working_directory)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    import_module("numpy.random").seed()  # otherwise all forks share the global random state
    sys.argv = [*command[2:], f"--IPKernelApp.parent_handle={os.getppid()}"]
    runpy.run_module(command[2], run_name="__main__")
    os._exit(0)


if __name__ == "__main__":
    _serve_requests()

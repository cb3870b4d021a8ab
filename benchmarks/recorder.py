"""The record of one process of jobs.py: each job's time, memory and output, under a timeout."""

import json
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

_RECORDS_FILE = "records.json"


@dataclass
class Record:
    """The cost of one job. Unless `is_finished`, `seconds` and `peak_mib` are lower bounds."""

    seconds: float
    peak_mib: float
    is_finished: bool
    quality: str = ""


def read_memory_mib(field: str) -> float:
    """Read `field` of the process status. Unlike `ru_maxrss`, VmHWM is not inherited."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def load_records(directory: Path) -> dict[str, Record]:
    path = directory / _RECORDS_FILE
    fields_by_job = json.loads(path.read_text()) if path.exists() else {}
    return {job: Record(**fields) for job, fields in fields_by_job.items()}


def get_output_path(directory: Path, job: str) -> Path:
    return directory / f"{job}.npy"


class Recorder:
    """Writes a `Record` of each job to `directory`. Create it after the imports.

    SIGALRM terminates the process `timeout` seconds later, even within compiled code.
    """

    def __init__(self, directory: Path, timeout: float) -> None:
        self._directory = directory
        self._records: dict[str, Record] = {}
        self._baseline_mib = read_memory_mib("VmRSS")
        self._deadline = time.perf_counter() + timeout
        signal.setitimer(signal.ITIMER_REAL, timeout)

    @contextmanager
    def time_job(self, job: str) -> Iterator[None]:
        # This lower bound remains on disk if the process times out within the job.
        self._write_record(job, self._deadline - time.perf_counter(), is_finished=False)
        previous_modules = set(sys.modules)
        start_time = time.perf_counter()
        yield
        self._write_record(job, time.perf_counter() - start_time, is_finished=True)
        new_modules = set(sys.modules) - previous_modules - sys.stdlib_module_names
        if packages := sorted(name for name in new_modules if "." not in name):
            print(f"The time of {job!r} includes importing {packages}.", file=sys.stderr)

    def save_output(self, job: str, values: ArrayLike) -> None:
        np.save(get_output_path(self._directory, job), np.asarray(values), allow_pickle=False)

    def _write_record(self, job: str, seconds: float, *, is_finished: bool) -> None:
        peak_mib = read_memory_mib("VmHWM") - self._baseline_mib
        self._records[job] = Record(seconds, peak_mib, is_finished)
        fields_by_job = {name: asdict(record) for name, record in self._records.items()}
        temporary_path = self._directory / "records.tmp"
        temporary_path.write_text(json.dumps(fields_by_job))
        temporary_path.replace(self._directory / _RECORDS_FILE)

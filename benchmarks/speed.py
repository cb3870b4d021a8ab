"""Time every method, metric and step, through each interface.

    python benchmarks/speed.py FILE.h5ad... [--only PATTERN] [--baseline CHECKOUT] [--list]

Each case runs in a fresh process. Functions are timed after imports and after reading the file;
reports and start-up are timed as whole processes. Memory is the peak of the process and its
kernels. The files need `batch` and `cell_type` columns; enlarge.py makes large ones. A GPU is used
if there is one, unless CUDA_VISIBLE_DEVICES is empty.

`--only 'report (mnnet|conditions|mapping)|explorer mnnet'` selects what users wait for.
The conditions report gets eight random samples if the file has no `condition`. The mapping report
maps all cells onto a subsample of 5,000, which is integrated beforehand. `--baseline` also runs
each case with the mnnlab of another checkout, and prints the ratio of the times.
"""

import argparse
import contextlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil

import mnnlab

MEMORY_LIMIT_BYTES = 9 * 2**30  # importing the CUDA build of torch takes 3 GiB of it
MEASUREMENTS_FILE = "measurements.json"
REFERENCE_FILE = "reference.h5ad"
METADATA_FILE = "conditions.csv"
METHODS = [name for name in mnnlab.METHODS if name != "uncorrected"]
STEPS = [
    "preprocessing",
    "from PCs",
    "expression",
    "metrics",
    "UMAPs",
    "checks",
    "DEGs",
    "clusters",
]
INTERFACES = ["function", "report", "explorer"]
CASES = [
    *(f"start {name}" for name in ("import", "help", "refusal")),
    *(f"step {name}" for name in STEPS),
    *(f"{interface} {name}" for interface in INTERFACES for name in METHODS),
    "report conditions",
    "report mapping",
    "function deepmnn:network=paper",
    "capped function",
    "capped report",
]


class CaseError(Exception):
    """A case timed out, or exited with an unexpected status."""


def run_case_in_process(case: str, path: str, directory: Path) -> dict[str, float]:
    import cases

    if case == "reference":
        cases.write_reference(mnnlab.read(path, backed=True), directory / REFERENCE_FILE)
        return {}
    if case == "capped function":
        return cases.time_integration(mnnlab.read(path, backed=True), "mnnet")
    category, _, name = case.partition(" ")
    return cases.TIMERS[category](mnnlab.read(path), name)


def prepare_conditions(path: str, directory: Path) -> list[str]:
    """Return the flags of a conditions report, and write the columns that `path` lacks."""
    import jobs

    flags = ["--sample-key", "sample", "--condition-key", "condition"]
    obs = jobs.read_obs(path)
    stored_columns = list(obs)
    jobs.add_conditions(obs)
    if list(obs) == stored_columns:
        return flags
    obs.drop(columns=stored_columns).to_csv(directory / METADATA_FILE, index_label="cell")
    return [*flags, "--metadata", str(directory / METADATA_FILE)]


def prepare_command(
    case: str, path: str, directory: Path, environment: dict[str, str]
) -> list[str]:
    """Write the inputs of `case` to `directory`, and return the command to time."""
    inside_command = [sys.executable, __file__, path, "--inside"]
    # -P keeps a checkout in the working directory from shadowing that of --baseline.
    python = [sys.executable, "-P"]
    report = [*python, "-m", "mnnlab", "report", path, "--out", str(directory / "reports")]
    report += ["--label-key", "cell_type"]
    if case == "report conditions":
        return [*report, *prepare_conditions(path, directory)]
    report += ["--batch-key", "batch"]
    if case == "report mapping":
        subprocess.run([*inside_command, "reference", directory], env=environment, check=True)
        return [*report, "--reference", str(directory / REFERENCE_FILE)]
    whole_process_commands = {
        "start import": [*python, "-c", "import mnnlab"],
        "start help": [*python, "-m", "mnnlab", "--help"],
        "start refusal": [*report, "--set", "kk=1"],
        "capped report": report,
        **{f"report {name}": [*report, "--methods", name] for name in METHODS},
    }
    return whole_process_commands.get(case, [*inside_command, case, str(directory)])


def limit_memory() -> None:
    """Limit the address space, as `ulimit -v` does. It is larger than the resident memory."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


def measure_peak_memory(process: psutil.Popen, deadline: float) -> int:
    """Wait for `process`, and return the peak resident bytes of it and its descendants.

    At `deadline`, a value of `time.perf_counter()`, kill them and raise `TimeoutError`.
    """
    peak_bytes = 0
    process_tree = []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        if time.perf_counter() > deadline:
            for member in process_tree:
                member.kill()
            raise TimeoutError
        time.sleep(0.05)
    return peak_bytes


def measure_case(case: str, path: str, timeout: float, checkout: Path | None) -> dict[str, float]:
    """Run `case` in a subprocess, with the mnnlab of `checkout` if it is not `None`."""
    environment = dict(os.environ)
    if checkout:
        environment["PYTHONPATH"] = str(checkout.resolve())
    with tempfile.TemporaryDirectory() as directory_name, tempfile.TemporaryFile("w+") as log:
        directory = Path(directory_name)
        command = prepare_command(case, path, directory, environment)
        start_time = time.perf_counter()
        process = psutil.Popen(
            command,
            stdout=log,
            stderr=log,
            env=environment,
            preexec_fn=limit_memory if case.startswith("capped") else None,
        )
        try:
            peak_bytes = measure_peak_memory(process, start_time + timeout)
        except TimeoutError:
            raise CaseError(f"stopped after {timeout:.0f} s") from None
        measurements = {"seconds": time.perf_counter() - start_time, "peak GiB": peak_bytes / 2**30}

        expects_failure = case == "start refusal"
        if bool(process.returncode) != expects_failure:
            log.seek(0)
            error_text = " ".join(log.read().rpartition("Error: ")[2].split())[-400:]
            raise CaseError(f"exit {process.returncode}: {error_text}")
        for page in directory.rglob("report.html"):
            measurements["page MB"] = page.stat().st_size / 1e6
        if (directory / MEASUREMENTS_FILE).exists():
            measurements |= json.loads((directory / MEASUREMENTS_FILE).read_text())
    return measurements


def print_case(case: str, path: str, timeout: float, baseline: Path | None) -> None:
    """Print a line for the `baseline` checkout, if any, and one for this mnnlab."""
    baseline_seconds = None
    for checkout in [baseline, None] if baseline else [None]:
        try:
            measurements = measure_case(case, path, timeout, checkout)
        except (CaseError, subprocess.CalledProcessError) as error:
            summary = str(error)
        else:
            if checkout:
                baseline_seconds = measurements["seconds"]
            elif baseline_seconds:
                measurements["ratio to baseline"] = measurements["seconds"] / baseline_seconds
            summary = ", ".join(f"{name} {value:.3g}" for name, value in measurements.items())
        label = f"{case} (baseline)" if checkout else case
        print(Path(path).stem, label, summary, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*")
    parser.add_argument("--only", default="", help="A regular expression that selects cases")
    parser.add_argument("--baseline", type=Path, help="Another checkout of mnnlab to compare with")
    parser.add_argument("--list", action="store_true", help="List the cases and exit")
    parser.add_argument("--timeout", type=float, default=1800)
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        warnings.simplefilter("ignore")
        case, output_directory = args.inside
        measurements = run_case_in_process(case, args.files[0], Path(output_directory))
        (Path(output_directory) / MEASUREMENTS_FILE).write_text(json.dumps(measurements))
        return
    if args.baseline and not (args.baseline / "mnnlab").is_dir():
        parser.error(f"--baseline {args.baseline} has no mnnlab directory")
    selected_cases = [case for case in CASES if re.search(args.only, case)]
    if args.list:
        print(*selected_cases, sep="\n")
        return
    if not (args.files and selected_cases):
        parser.error("pass a file, and an --only pattern that matches a case in --list")
    for path in args.files:
        for case in selected_cases:
            print_case(case, path, args.timeout, args.baseline)


if __name__ == "__main__":
    main()

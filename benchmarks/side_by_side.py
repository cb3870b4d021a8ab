"""Print Markdown tables of time, memory and quality, in mnnlab and in its peer libraries.

    python benchmarks/side_by_side.py FILE.h5ad... [--peers brisc,crest] [--no-extras]

The peers need Linux and `pip install brisc crest-sc scranpy`. The files need `batch` and
`cell_type`; enlarge.py makes large ones. Each library runs the pipeline of jobs.py in a fresh
process, and imports are not timed. A file's table is printed when it is done, and a summary last.

Quality is computed afterwards from the saved outputs: the score of whole_studies.py for a
correction, the ARI of the clusters with `cell_type`, and the label purity of UMAP neighbors.
A time after ">" is a lower bound, from a process that timed out. A dash is a job that did not run.
"""

import argparse
import math
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import jobs
import measures
import numpy as np
import pandas as pd
from recorder import Record, get_output_path, load_records
from sklearn.metrics import adjusted_rand_score

type Records = dict[str, Record]

TARGET_SPEEDUP = 2
WHOLE_PATH = "**Whole path**"
MEMORY = "Peak memory of the path, beyond imports"
# A timeout also covers the untimed work between jobs.
TIMEOUT_MARGIN = 1.1
ROWS = [WHOLE_PATH, MEMORY, *jobs.PATH_JOBS, jobs.CORRECTION_FROM_PCS, *jobs.EXTRA_JOBS]


def describe_quality(job: str, output: np.ndarray, obs: pd.DataFrame) -> str:
    """Score the `output` of `job` on the cells that have a `cell_type`."""
    is_labeled = obs["cell_type"].notna().to_numpy()
    obs = obs[is_labeled]
    output = output[is_labeled]
    if job == jobs.CLUSTERING:
        ari = adjusted_rand_score(obs["cell_type"], output)
        return f"ARI {ari:.2f} of {len(np.unique(output))} clusters"
    if job == jobs.UMAP:
        neighbors, is_query = measures.find_query_neighbors(output, obs)
        return f"purity {measures.compute_purity(neighbors, obs, is_query):.3f}"
    return f"score {measures.score_embedding(output, obs)['score']:.3f}"


def run_stage(library: str, stage: str, path: Path, timeout: float, obs: pd.DataFrame) -> Records:
    """Run `stage` of `library` in a subprocess, and return its records with their quality."""
    print(f"{path.stem}: {library}, {stage}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, jobs.__file__, library, stage, path, directory, str(timeout)]
        process = subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
        records = load_records(Path(directory))
        if process.returncode != -signal.SIGALRM:  # an error gives no lower bound on the time
            records = {job: record for job, record in records.items() if record.is_finished}
        for job, record in records.items():
            output_path = get_output_path(Path(directory), job)
            if output_path.exists():
                record.quality = describe_quality(job, np.load(output_path), obs)
    if jobs.CORRECTION in records and jobs.CORRECTION_FROM_PCS in records:
        # A peer saves one embedding, which is the output of both jobs.
        from_pcs = records[jobs.CORRECTION_FROM_PCS]
        from_pcs.quality = from_pcs.quality or records[jobs.CORRECTION].quality
    return records


def sum_path(records: Records) -> Records:
    """Return the rows of the whole path, or none if an error ended it."""
    steps = [records[job] for job in jobs.PATH_JOBS if job in records]
    are_steps_finished = all(step.is_finished for step in steps)
    if are_steps_finished and len(steps) < len(jobs.PATH_JOBS):
        return {}
    total = Record(sum(step.seconds for step in steps), steps[-1].peak_mib, are_steps_finished)
    return {WHOLE_PATH: total, MEMORY: total}


def warm_page_cache(path: Path) -> None:
    """Read `path` once, so that the first library does not wait longer for the disk."""
    with path.open("rb") as file:
        while file.read(2**24):
            pass


def measure_file(path: Path, args: argparse.Namespace) -> dict[str, Records]:
    warm_page_cache(path)
    obs = jobs.read_obs(path)
    records_by_library = {}
    path_timeout = args.timeout
    for library in ["mnnlab", *filter(None, args.peers.split(","))]:
        records = run_stage(library, "path", path, path_timeout, obs)
        records |= sum_path(records)
        if library != "mnnlab" and WHOLE_PATH in records and records[WHOLE_PATH].is_finished:
            # A slower peer cannot change the speedup of the whole path.
            peer_timeout = max(TIMEOUT_MARGIN * records[WHOLE_PATH].seconds, args.min_timeout)
            path_timeout = min(path_timeout, peer_timeout)
        if args.extras and jobs.LIBRARIES[library].run_extras:
            records |= run_stage(library, "extras", path, args.timeout, obs)
        records_by_library[library] = records
    return records_by_library


def find_fastest_peer(records: Records) -> str | None:
    """Return the fastest peer that finished, or else the one with the lowest lower bound."""
    peers = [library for library in records if library != "mnnlab"]
    return min(
        peers, key=lambda peer: (not records[peer].is_finished, records[peer].seconds), default=None
    )


def format_record(row: str, record: Record | None) -> str:
    if record is None:
        return "–"
    prefix = "" if record.is_finished else "> "
    if row == MEMORY:
        return f"{prefix}{record.peak_mib:,.0f} MiB"
    text = f"{prefix}{record.seconds:.{2 if record.seconds < 10 else 1}f} s"
    return f"{text} ({record.quality})" if record.quality else text


def format_ratio(row: str, records: Records) -> str:
    """Compare mnnlab with the fastest peer. `records` has the `row` of each library that ran it."""
    peer = find_fastest_peer(records)
    if "mnnlab" not in records or not records["mnnlab"].is_finished:
        return "unfinished, *miss*"
    if peer is None:
        return "no peer ran"
    if row == MEMORY:
        ratio = records["mnnlab"].peak_mib / records[peer].peak_mib
        text = f"{ratio:.2f} of {peer}'s"
        bound = "< "
        is_miss = ratio > 1
    else:
        ratio = records[peer].seconds / records["mnnlab"].seconds
        # Rounding down keeps a miss from reading as the target.
        text = f"{math.floor(10 * ratio) / 10:.1f}× {peer}"
        bound = "> "
        is_miss = ratio < TARGET_SPEEDUP
    if not records[peer].is_finished:
        text = bound + text
    return f"{text}, *miss*" if is_miss else text


def format_summary(row: str, records: Records) -> str:
    text = f"{format_record(row, records.get('mnnlab'))}; {format_ratio(row, records)}"
    peer = find_fastest_peer(records)
    if peer and records[peer].quality:
        return text.replace(peer, f"{peer} ({records[peer].quality})")
    return text


def print_markdown_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    table = pd.DataFrame(columns).fillna("–")
    lines = [[title, *table.columns], ["---"] * (len(table.columns) + 1), *table.itertuples()]
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--peers", default="brisc,crest,scanpy", help="Comma-separated; scranpy is also available"
    )
    parser.add_argument(
        "--timeout", type=float, default=240, help="Seconds for each library's path, and its extras"
    )
    parser.add_argument(
        "--min-timeout",
        type=float,
        default=20,
        help="After this many seconds, a peer is stopped if another has finished the path sooner",
    )
    parser.add_argument(
        "--extras",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Also time pseudobulk tests, doublets and mapping",
    )
    args = parser.parse_args()
    summary = {}
    for path in args.files:
        records_by_library = measure_file(path, args)
        records_by_row = {}
        for row in ROWS:
            records = {name: rows[row] for name, rows in records_by_library.items() if row in rows}
            if records:
                records_by_row[row] = records
        columns = {
            library: {row: format_record(row, records.get(row)) for row in records_by_row}
            for library, records in records_by_library.items()
        }
        columns["Against the fastest"] = {
            row: format_ratio(row, records) for row, records in records_by_row.items()
        }
        print_markdown_table(f"`{path.stem}`", columns)
        summary[f"`{path.stem}`"] = {
            row: format_summary(row, records) for row, records in records_by_row.items()
        }
    print_markdown_table("Job", summary)


if __name__ == "__main__":
    main()

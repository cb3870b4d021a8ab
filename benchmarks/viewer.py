"""Time the viewer: writing it, opening it in Chromium from `file://`, and showing a gene.

    python benchmarks/viewer.py cells.h5ad [more.h5ad ...]

Each file needs counts, `obs["batch"]` and `obs["cell_type"]`. The UMAPs are random, because no time
depends on the positions. The targets are 25 MB, 3 s to open and 0.2 s for a gene. CPU times are
those of this process or of the page's main thread, and depend less on the machine's load.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import Browser, CDPSession, sync_playwright

import mnnlab

N_GENES = 10
BROWSER_ARGUMENTS = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
# Resolves after the frame that shows the gene has been painted.
SHOW_GENE = """gene => new Promise(resolve => {
  const observer = new MutationObserver(() => {
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(resolve));
  });
  observer.observe(document.getElementById("gene-title"), {childList: true});
  const input = document.getElementById("gene");
  input.value = gene;
  input.dispatchEvent(new Event("change"));
})"""


def write_file(data_path: Path, path: Path, has_tests: bool) -> tuple[dict, list[str]]:
    """Write a viewer, and return its measurements and some of its genes."""
    adata = mnnlab.read(data_path, backed="auto")
    rng = np.random.default_rng(0)
    keys = ["uncorrected", "corrected"]
    for key in keys:
        adata.obsm[key] = rng.normal(size=(adata.n_obs, 2))
    tests = mnnlab.find_markers(adata, group_key="cell_type") if has_tests else None
    write_viewer = mnnlab.write_viewer  # imports its modules before the clock starts
    start = np.array([time.perf_counter(), time.process_time()])
    viewer = write_viewer(
        adata, path, key=keys, group_key="cell_type", sample_key="batch", tests=tests
    )
    seconds, cpu_seconds = [time.perf_counter(), time.process_time()] - start
    measurements = {
        "cells": adata.n_obs,
        "genes": adata.n_vars,
        "cells drawn": viewer.n_drawn_cells,
        "cells with expression": viewer.n_expression_cells,
        "MB": path.stat().st_size / 1e6,
        "write, s": seconds,
        "write, CPU s": cpu_seconds,
    }
    return measurements, rng.choice(adata.var_names, N_GENES, replace=False).tolist()


def read_clocks(session: CDPSession) -> np.ndarray:
    metrics = session.send("Performance.getMetrics")["metrics"]
    cpu_seconds = next(item["value"] for item in metrics if item["name"] == "TaskDuration")
    return np.array([time.perf_counter(), cpu_seconds])


def time_page(browser: Browser, path: Path, genes: list[str]) -> dict:
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    clocks = [read_clocks(session)]
    page.goto(path.as_uri())
    page.wait_for_selector("body[aria-busy=false]")
    clocks.append(read_clocks(session))
    for gene in genes:
        page.evaluate(SHOW_GENE, gene)
        clocks.append(read_clocks(session))
    page.close()
    opening, *showing = np.diff(clocks, axis=0)
    return {
        "open, s": opening[0],
        "open, CPU s": opening[1],
        "median gene, s": np.median(showing, axis=0)[0],
        "median gene, CPU s": np.median(showing, axis=0)[1],
        "slowest gene, s": np.max(showing, axis=0)[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--no-tests", action="store_true", help="do not include marker tests")
    parser.add_argument("--out", type=Path, help="directory in which to keep the viewers")
    arguments = parser.parse_args()
    executable = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=BROWSER_ARGUMENTS)
        for data_path in arguments.paths:
            path = Path(arguments.out or temporary_directory, f"{data_path.stem}.html").resolve()
            measurements, genes = write_file(data_path, path, not arguments.no_tests)
            results[data_path.stem] = measurements | time_page(browser, path, genes)
    print(pd.DataFrame(results).to_string(float_format="{:,.2f}".format))


if __name__ == "__main__":
    main()

"""The cases that speed.py times from inside a process."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jobs
import torch
from anndata import AnnData
from markupsafe import Markup

import mnnlab

# Importing these names loads their modules now, outside the timed calls.
from mnnlab import check, cluster, explore, find_markers, integrate, plot, score

type Measurements = dict[str, float]

KEYS = {"batch_key": "batch", "label_key": "cell_type"}


def measure_seconds(function: Callable[[], object]) -> float:
    """Time `function`. Public calls return host arrays, so the GPU needs no synchronization."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_integration(adata: AnnData, variant: str) -> Measurements:
    """Time `integrate` for a `variant` of the form `method:option=value`."""
    method, *assignments = variant.split(":")
    options = dict(assignment.split("=") for assignment in assignments)

    def run_integration() -> None:
        adata.uns.pop("mnnlab", None)  # prevents reuse of an earlier run's preprocessing
        integrate(adata, method=method, **KEYS, **options)

    measurements = {"seconds": measure_seconds(run_integration)}
    # The first call on a GPU also initializes CUDA and loads kernels, so time a second one.
    if torch.cuda.is_initialized():
        measurements["again"] = measure_seconds(run_integration)
        measurements["GPU GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return measurements


def time_explorer(adata: AnnData, method: str) -> Measurements:
    """Time a click on Run until both UMAPs are drawn, and then each choice of color."""
    app = explore(adata, **KEYS)
    app.method.method.value = method

    def run_method() -> None:
        app.method.run.click()
        app.wait()

    # Version 0.6.1 has the British spelling.
    color_dropdown = getattr(app.view, "color", None) or app.view.colour

    def select_color(color: str) -> None:
        color_dropdown.value = color

    seconds = measure_seconds(run_method)
    if method not in app.results:
        raise mnnlab.MnnlabError(Markup(app.worker.message.value).striptags())
    app.view.gene.value = adata.var_names[0]
    redraw_seconds = [
        measure_seconds(partial(select_color, color)) for color in color_dropdown.options[::-1]
    ]
    return {"seconds": seconds, "slowest recolouring": max(redraw_seconds)}


def time_step(adata: AnnData, name: str) -> Measurements:
    """Time the step `name` of `speed.STEPS`, after running its prerequisites."""
    if name == "preprocessing":
        return time_integration(adata, "uncorrected")
    if name == "DEGs":
        return {"seconds": measure_seconds(lambda: find_markers(adata, group_key="cell_type"))}
    uncorrected = integrate(adata, method="uncorrected", **KEYS)
    if name == "from PCs":
        return time_integration(adata, "mnnet:use_rep=X_uncorrected")
    result = integrate(adata, **KEYS)
    if name == "metrics":
        return time_metrics(adata, result.key)
    steps = {
        "expression": result.expression,
        "UMAPs": lambda: plot(uncorrected, result),
        "clusters": lambda: cluster(result),
        "checks": lambda: check(result, label_key="cell_type"),
    }
    return {"seconds": measure_seconds(steps[name])}


def time_metrics(adata: AnnData, key: str) -> Measurements:
    """Time `score` on `obsm[key]`, then profile a second call to split the time by metric."""
    # It imports internal modules, which the checkout of `speed.py --baseline` may lack.
    from metric_profile import profile_metrics

    compute_scores = partial(score, adata, embeddings=key, **KEYS)
    seconds = measure_seconds(compute_scores)
    return {"seconds": seconds} | profile_metrics(lambda: compute_scores().loc[key])


def write_reference(adata: AnnData, path: Path) -> None:
    """Write an integrated subsample of `adata`, with its UMAP, as a mapping reference."""
    reference = jobs.sample_reference(adata)
    mnnlab.umap(integrate(reference, batch_key="batch"))
    mnnlab.write(reference, path)


TIMERS = {"function": time_integration, "explorer": time_explorer, "step": time_step}

"""Collect the saved runs of one data set for the comparison template."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.history import HISTORY_KEY, Step, load_steps, store_step
from mnnlab.data.runs import UNCORRECTED_KEY, RunRecord, delete_run, get_run_name, get_umap_key
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.io.cache import CacheDirectory
from mnnlab.io.read import read
from mnnlab.io.tables import read_csv
from mnnlab.methods.integrate import integrate
from mnnlab.metrics.catalog import HELD_OUT_SUFFIX, METRICS
from mnnlab.results.result import Result
from mnnlab.results.source import get_batch_key
from mnnlab.study.output_directory import STATUS_FILE, get_failure_reason, read_record
from mnnlab.study.run_reader import COST_COLUMNS, RunTables, read_run_tables
from mnnlab.tools.score import score


@dataclass
class RunCollection:
    """The result of `read_runs`, which documents the fields."""

    adata: AnnData
    batch_key: str | list[str]
    label_key: str | None
    scores: pd.DataFrame
    checks: dict[str, pd.DataFrame]
    degs: dict[str, pd.DataFrame]
    pages: dict[str, str]
    failures: dict[str, str]
    markers: pd.DataFrame | None


@translate_memory_errors
def read_runs(folders: Sequence[str | Path], *, cache: CacheDirectory = None) -> RunCollection:
    """Read the runs that `save_run` wrote for one data set, without integrating again.

    If any run used cell-type labels, held-out scores are computed for the runs that lack them.

    Parameters
    ----------
    folders
        Output directories of `save_run`, one per run.
    cache
        Cache directory for the held-out scores, as in `score`.

    Returns
    -------
    An object with these attributes. The key of a run is `X_<title>`.

    - `adata`: the cells, with the uncorrected data and every run under its key. The column
      `mnnlab_cluster` is the first run's, and `mnnlab_cluster_of_<title>` is each run's.
    - `batch_key`, `label_key`: the `obs` columns that the runs used.
    - `scores`: the table of `score`, with a row per key.
    - `checks`: the tables of `check`, by key.
    - `degs`: the tables of `compare_degs` whose groups have names, by title.
    - `pages`: the relative URLs of the reports, by key.
    - `failures`: the reasons why runs failed, by title.
    - `markers`: the first run's table of `find_markers`, or `None` if it saved none.

    Raises
    ------
    InputError
        If no directory contains a finished run, or the runs have different cells.

    Examples
    --------
    >>> runs = mnnlab.read_runs(["reports/cells/mnnet", "reports/cells/harmony"])
    >>> runs.scores["scib_total"]
    """
    tables_by_key: dict[str, RunTables] = {}
    directories = {}
    failures = {}
    for directory in map(Path, folders):
        status = read_record(directory / STATUS_FILE)
        title = status.get("name", directory.name)
        if reason := get_failure_reason(status):
            failures[title] = reason
        elif tables := read_run_tables(directory):
            tables_by_key[f"X_{title}"] = tables
            directories[f"X_{title}"] = directory
        else:
            failures[title] = "Its directory contains no saved run."
    if not tables_by_key:
        raise InputError("No run has finished, so there is nothing to compare.")

    adata = None
    degs = {}
    for key, directory in directories.items():
        tables = tables_by_key[key]
        result = Result(read(directory / "integrated.h5ad", backed=True), tables.key)
        if adata is None:
            adata = _make_baseline_adata(result)
        _copy_run(adata, key, result, cost=tables.scores[COST_COLUMNS].iloc[-1].to_dict())
        deg_table = _read_named_degs(directory / "degs_compared.csv", result)
        if deg_table is not None:
            degs[get_run_name(key)] = deg_table
    assert adata is not None

    batch_key = get_batch_key(result)
    label_key = next(iter(tables_by_key.values())).scores["label_key"].iloc[0] or None
    scores = _combine_scores(tables_by_key)
    if label_key and any(record.inputs.label_key for record in RunRecord.load_all(adata).values()):
        scores = _fill_held_out_scores(scores, adata, batch_key, label_key, cache)
    store_step(scores, Step("score", {"label_key": label_key}, cells_before=adata.n_obs))
    checks = {key: tables.checks for key, tables in tables_by_key.items()}
    pages = {key: f"{directory.name}/report.html" for key, directory in directories.items()}
    markers = _read_markers(next(iter(directories.values())) / "degs_within_batches.csv")
    return RunCollection(
        adata, batch_key, label_key, scores, checks, degs, pages, failures, markers
    )


def _make_baseline_adata(result: Result) -> AnnData:
    """Return a shallow copy of `result.adata` that contains only the uncorrected run."""
    adata = result.adata
    if UNCORRECTED_KEY not in RunRecord.load_all(adata):
        inputs = result.run.inputs
        integrate(
            adata,
            method="uncorrected",
            batch_key=get_batch_key(result),
            layer=inputs.layer,
            use_rep=inputs.use_rep,
        )
    adata = make_shallow_copy(adata)
    for key in {*RunRecord.load_all(adata), *adata.obsm} - {UNCORRECTED_KEY}:
        delete_run(adata, key)
    # Later steps, such as clustering, belong to the report of this run.
    _store_steps(adata, takewhile(lambda step: step.name != "integrate", load_steps(adata)))
    return adata


def _copy_run(adata: AnnData, key: str, result: Result, cost: dict[str, Any]) -> None:
    """Store `result` in `adata` under `key`, with the time and memory in `cost`."""
    if not result.adata.obs_names.equals(adata.obs_names):
        raise InputError(
            f"{get_run_name(key)} was run on other cells. Compare the runs of one data set."
        )
    adata.obsm.pop(key, None)
    delete_run(adata, key)
    if result.is_graph:
        adata.obsp[f"{key}_connectivities"] = result.values
    else:
        adata.obsm[key] = result.values
    if get_umap_key(result.key) in result.adata.obsm:
        adata.obsm[get_umap_key(key)] = result.adata.obsm[get_umap_key(result.key)]
    if "mnnlab_cluster" in result.adata.obs:
        clusters = result.adata.obs["mnnlab_cluster"].array
        adata.obs[f"mnnlab_cluster_of_{get_run_name(key)}"] = clusters
    replace(result.run, key=key, fit=replace(result.fit, **cost)).save(adata)
    run_steps = []
    for step in load_steps(result.adata):
        if step.name == "integrate" and step.details.get("run_id") == result.fit.id:
            run_steps.append(replace(step, arguments=step.arguments | {"key_added": key}))
        elif step.name == "umap" and result.key in to_key_list(step.arguments.get("key")):
            run_steps.append(replace(step, arguments=step.arguments | {"key": key}))
    _store_steps(adata, [*load_steps(adata), *run_steps])


def _store_steps(adata: AnnData, steps: Iterable[Step]) -> None:
    """Replace the history of `adata` by `steps`, with their recorded numbers of cells."""
    adata.uns[HISTORY_KEY] = json.dumps([vars(step) for step in steps])


def _read_markers(path: Path) -> pd.DataFrame | None:
    """Read a table of `find_markers`, and add a row per contrast for the genes that it omits."""
    if not path.exists():
        return None
    markers = read_csv(path, ["group", "versus", "gene", "symbol", "reason"])
    contrasts = markers.loc[markers["gene"] != "", ["group", "versus"]].drop_duplicates()
    omitted = contrasts.assign(gene="", significant=False, reason="Detected in too few cells.")
    return pd.concat([markers, omitted], ignore_index=True)


def _read_named_degs(path: Path, result: Result) -> pd.DataFrame | None:
    """Read a table of `compare_degs`, unless it is absent or its groups are numbered clusters."""
    if not path.exists():
        return None
    degs = read_csv(path, ["group", "versus", "gene", "symbol", "fate"])
    if degs["group"].str.fullmatch(r"cluster \d+").all():  # the numbering differs between runs
        return None
    return degs.assign(corrected=result.has_expression and result.method != "uncorrected")


def _combine_scores(tables_by_key: dict[str, RunTables]) -> pd.DataFrame:
    """Build a table of `score` from the first run's uncorrected row and each run's own row."""
    rows = {UNCORRECTED_KEY: next(iter(tables_by_key.values())).scores.iloc[0]}
    rows |= {key: tables.scores.iloc[-1] for key, tables in tables_by_key.items()}
    scores = pd.DataFrame(rows).T.drop(columns=["label_key", *COST_COLUMNS]).astype(float)
    scores = scores[[*METRICS, *scores.columns.drop(list(METRICS))]]
    scores["is_baseline"] = (scores.index == UNCORRECTED_KEY).astype(int)
    return scores


def _fill_held_out_scores(
    scores: pd.DataFrame,
    adata: AnnData,
    batch_key: str | list[str],
    label_key: str,
    cache: CacheDirectory,
) -> pd.DataFrame:
    """Return `scores` with held-out metrics for the rows that have none."""
    missing_keys = scores.index[scores.filter(like=HELD_OUT_SUFFIX).isna().all(axis=1)]
    if missing_keys.empty:
        return scores
    new_scores = score(
        adata,
        batch_key=batch_key,
        label_key=label_key,
        embeddings=list(missing_keys),
        held_out=True,
        cache=cache,
    )
    held_out_scores = new_scores.filter(like=HELD_OUT_SUFFIX)
    columns = scores.columns.union(held_out_scores.columns, sort=False)
    return scores.reindex(columns=columns).fillna(held_out_scores)

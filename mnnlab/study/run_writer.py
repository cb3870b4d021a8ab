"""Write a run's data and tables to its output directory."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mnnlab.data.runs import RunRecord, get_run_name, get_umap_key
from mnnlab.errors import translate_memory_errors
from mnnlab.io.write import write
from mnnlab.metrics.catalog import HELD_OUT_SUFFIX, select_metrics
from mnnlab.metrics.pairs import count_pairs, mismatched_share
from mnnlab.metrics.table import explain_missing_metrics, get_baseline_key, get_standard_errors
from mnnlab.results.result import Result
from mnnlab.study.run_reader import CHECKS_FILE, COST_COLUMNS, RANKING_FILE, SCORES_FILE

_PAIRWISE_ADVICE = "See index.html. This table compares only one method with no correction."


@translate_memory_errors
def save_run(
    result: Result,
    out: str | Path,
    *,
    scores: pd.DataFrame,
    checks: pd.DataFrame,
    label_key: str | None = None,
    cluster_key: str | None = None,
    annotation_key: str | None = None,
    metrics: str | Sequence[str] | None = None,
    **tables: pd.DataFrame,
) -> None:
    """Write a run to a directory, in the form that `read_runs` and the index page read.

    The files are `integrated.h5ad`, `cells.csv.gz`, `scores.csv`, `checks.csv` and `metrics.csv`.

    Parameters
    ----------
    result
        The run to save, with its AnnData.
    out
        Output directory.
    scores
        Table of `score`, with rows for the run and for the uncorrected data.
    checks
        Table of `check` for the run.
    label_key
        Column of `obs` with the cell types that `scores` used.
    cluster_key
        Column of `obs` to write as `cluster` in `cells.csv.gz`.
    annotation_key
        Column of `obs` to write as `annotation` in `cells.csv.gz`.
    metrics
        Metrics to write to `metrics.csv`. If `None`, all are written.
    **tables
        Further tables, each written to `<keyword>.csv`.

    Returns
    -------
    None

    Raises
    ------
    InputError
        If `metrics` contains an unknown name.
    KeyError
        If `scores` has no row for the run, or `obs` lacks `cluster_key` or `annotation_key`.

    Examples
    --------
    >>> scores = mnnlab.score(adata, batch_key="batch")
    >>> mnnlab.save_run(result, "results", scores=scores, checks=mnnlab.check(result))
    """
    runs = RunRecord.load_all(result.adata)
    if result.is_current and result.key in runs:
        # The latest run is the file's default, and the uncorrected one may have been added since.
        order = 1 + max(run.fit.order for run in runs.values())
        replace(result.run, fit=replace(result.fit, order=order)).save(result.adata)
    scores = scores.loc[list(dict.fromkeys([get_baseline_key(scores), result.key]))]
    tables["metrics"] = _tabulate_metrics(scores, metrics)
    if label_key and metrics is None and len(result.pairs):
        mismatch_fraction = mismatched_share(count_pairs(result, group_key=label_key))
        tables["metrics"].loc["mismatched_pairs", "corrected"] = mismatch_fraction
    cost = {name: getattr(result.fit, name) for name in COST_COLUMNS}
    contents = {
        "cells.csv.gz": cell_table(result, cluster=cluster_key, annotation=annotation_key),
        "integrated.h5ad": result.adata,
        SCORES_FILE: scores.assign(label_key=label_key, **cost),
        CHECKS_FILE: checks,
    }
    contents |= {f"{name}.csv": table for name, table in tables.items()}
    paths = [Path(out, file_name) for file_name in contents]
    with ThreadPoolExecutor(2) as pool:  # compression overlaps with disk I/O
        list(pool.map(write, contents.values(), paths))


@translate_memory_errors
def cell_table(result: Result, **columns: str | None) -> pd.DataFrame:
    """Tabulate the identifiers and coordinates of a run's cells, for export to other programs.

    Parameters
    ----------
    result
        The run whose embedding and UMAP are tabulated.
    **columns
        Columns of `obs` to add, by output name, as in `cluster="leiden"`. `None` is skipped.

    Returns
    -------
    DataFrame with a row per cell and the columns `cell`, those of `columns`, `barcode`, `file`
    (if several files were joined), `umap_<n>` (if the run has a UMAP) and `mnnlab_<n>` (if it
    has an embedding).

    Raises
    ------
    KeyError
        If a value of `columns` is not a column of `obs`.
    """
    adata = result.adata
    obs = adata.obs
    annotations = {"cell": adata.obs_names}
    annotations |= {name: obs[key].array for name, key in columns.items() if key}
    if "file" in obs and "barcode" in obs:
        annotations["barcode"] = obs["barcode"].array
        annotations["file"] = obs["file"].array
    else:
        annotations["barcode"] = adata.obs_names

    tables = [pd.DataFrame(annotations)]
    embeddings = {"umap": adata.obsm.get(get_umap_key(result.key)), "mnnlab": result.embedding}
    for name, embedding in embeddings.items():
        if embedding is not None:
            coordinates = pd.DataFrame(embedding).rename(columns=lambda index: index + 1)
            tables.append(coordinates.add_prefix(f"{name}_"))
    return pd.concat(tables, axis=1)


def save_ranking(ranking: pd.DataFrame, out: str | Path) -> None:
    """Write a ranking of runs as `ranking.csv`, which the index page reads.

    A table of one method beside the uncorrected data cannot say which method to use, so its
    `advice` column refers to the index.

    Parameters
    ----------
    ranking
        Table of `recommend`.
    out
        Output directory.

    Returns
    -------
    None
    """
    table = ranking.reset_index(names="embedding")
    table.insert(0, "method", table["embedding"].map(get_run_name))
    if len(table) <= 2:
        table["advice"] = _PAIRWISE_ADVICE
    write(table, Path(out, RANKING_FILE))


def _tabulate_metrics(scores: pd.DataFrame, metrics: str | Sequence[str] | None) -> pd.DataFrame:
    """Transpose `scores` to a row per metric, with uncorrected and corrected values and errors."""
    names = select_metrics(scores, metrics)
    suffixes = ["", HELD_OUT_SUFFIX] if "ilisi" + HELD_OUT_SUFFIX in scores else [""]
    columns = {}
    for suffix in suffixes:
        score_columns = [name + suffix for name in names]
        values = scores.reindex(columns=score_columns)
        standard_errors = get_standard_errors(scores, score_columns)
        for row_index, stage in ((0, "uncorrected"), (-1, "corrected")):
            columns[stage + suffix] = values.iloc[row_index].to_numpy()
            columns[f"{stage}{suffix}_standard_error"] = standard_errors.iloc[row_index].to_numpy()
    table = pd.DataFrame(columns, pd.Index(names, name="metric"))
    return table.assign(note=pd.Series(explain_missing_metrics(scores.iloc[-1]), dtype=str))

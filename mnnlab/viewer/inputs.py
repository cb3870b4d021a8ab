"""Resolve the arguments of `write_viewer` to UMAPs, columns and an expression matrix."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.expression import Expression
from mnnlab.data.gene_lists import GENE_LIST_COLUMN
from mnnlab.data.history import load_steps
from mnnlab.data.obs_columns import BatchKey, encode_batches, encode_test_design
from mnnlab.data.runs import UNCORRECTED_KEY, RunRecord, get_run_name
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError
from mnnlab.methods.integrate import integrate
from mnnlab.pl.expression import load_plot_expression
from mnnlab.results.result import Result
from mnnlab.tools.umap import load_or_compute_umaps
from mnnlab.viewer.cells import Categories, Column, encode_column
from mnnlab.viewer.payload import ViewerColumns

_SCANPY_UMAP_KEY = "X_umap"
_REPORT_PREFIX = "mnnlab_"  # of the columns that a report computes
_GROUPING_STEPS = ("cluster", "annotate", "rename_clusters")


def load_expression(adata: AnnData, layer: str | None) -> Expression | None:
    """Load the expression matrix, or return `None` if the data is only an embedding."""
    if layer is None and (adata.X is None or adata.n_vars == 0):
        with suppress(InputError):
            return load_plot_expression(adata, layer)
        return None
    return load_plot_expression(adata, layer)


def resolve_keys(adata: AnnData, key: str | Sequence[str] | None) -> list[str]:
    """List the keys to draw. By default they are the runs, latest first, and the baseline."""
    runs = RunRecord.load_all(adata)
    if key is not None:
        if not to_key_list(key):
            raise InputError("`key` is an empty list. Name a run, or omit `key`.", parameter="key")
        return list(dict.fromkeys(to_key_list(key)))
    if not runs and _SCANPY_UMAP_KEY in adata.obsm:
        return [_SCANPY_UMAP_KEY]
    has_baseline = any(run.method == "uncorrected" for run in runs.values())
    return [*reversed(runs), *([] if has_baseline else [UNCORRECTED_KEY])]


def load_umaps(adata: AnnData, keys: list[str]) -> dict[str, np.ndarray]:
    """Load or compute the UMAPs of `keys` by title. A two-dimensional embedding is its own UMAP."""
    runs = RunRecord.load_all(adata)
    results = [Result(adata, key) for key in keys if key != UNCORRECTED_KEY or key in adata.obsm]
    if len(results) < len(keys):
        results += _compute_uncorrected_run(results[0] if results else Result(adata))
    if not results:
        raise InputError(f"There is no run {UNCORRECTED_KEY!r}. Omit `key`.", parameter="key")
    results.sort(key=lambda result: result.method != "uncorrected")

    umaps: dict[str, Any] = dict.fromkeys(result.key for result in results)
    for result in results:
        if result.key not in runs and np.shape(adata.obsm.get(result.key))[1:] == (2,):
            umaps[result.key] = np.asarray(adata.obsm[result.key], float)
    results = [result for result in results if umaps[result.key] is None]
    for result, points in zip(results, load_or_compute_umaps(results), strict=True):
        umaps[result.key] = points
    return {get_run_name(run_key): points for run_key, points in umaps.items()}


def _compute_uncorrected_run(result: Result) -> list[Result]:
    """Compute the uncorrected run on a copy. Return an empty list if its input is gone."""
    inputs = result.run.inputs
    if inputs.batch_key is None:
        return []
    with suppress(InputError):
        uncorrected = integrate(
            make_shallow_copy(result.adata),
            method="uncorrected",
            batch_key=inputs.batch_key,
            layer=inputs.layer,
            use_rep=inputs.use_rep,
            key_added=UNCORRECTED_KEY,
        )
        return [uncorrected]
    return []


def resolve_columns(
    adata: AnnData,
    run_keys: list[str],
    tests: Sequence[pd.DataFrame],
    group_key: str | None,
    sample_key: BatchKey | None,
    condition_key: str | None,
    other_keys: list[str],
) -> ViewerColumns:
    """Encode the named columns. A role without one takes the column that an earlier call used."""
    obs = adata.obs
    test_arguments = [step.arguments for table in tests for step in load_steps(table)]
    runs = RunRecord.load_all(adata)
    run_inputs = [vars(run.inputs) for key, run in reversed(runs.items()) if key in run_keys]
    steps = load_steps(adata)[::-1]

    def find_key(records: Sequence[dict[str, Any]], name: str) -> Any:
        keys = (record.get(name) for record in records)
        return next((key for key in keys if key and set(to_key_list(key)) <= set(obs)), None)

    batch_key = find_key(run_inputs, "batch_key")
    sample_key = sample_key or find_key(test_arguments, "sample_key") or batch_key
    condition_key = (
        condition_key
        or find_key(test_arguments, "condition_key")
        or find_key(run_inputs, "protect_key")
    )
    group_key = (
        group_key
        or find_key(test_arguments, "group_key")
        or find_key([*run_inputs, *(step.arguments for step in steps)], "label_key")
        or find_key([step.arguments for step in steps if step.name in _GROUPING_STEPS], "key_added")
    )

    columns: dict[Any, Column] = {}
    for key in filter(None, (sample_key, batch_key)):
        names = to_key_list(key)
        for name in names:
            encode_column(obs, name, "sample_key")  # its error names the right parameter
        batches = Categories.from_groups(encode_batches(obs, names), obs[names[0]])
        columns[" | ".join(names)] = batches
    if group_key:
        # As in the tests, spellings of one type that differ between batches are merged.
        groups = encode_test_design(obs, batch_key, group_key).labels
        assert groups is not None
        columns = {group_key: Categories.from_groups(groups, obs[group_key])} | columns
    if condition_key:
        columns.setdefault(condition_key, encode_column(obs, condition_key, "condition_key"))
    for key in other_keys:
        columns.setdefault(key, encode_column(obs, key, "columns"))
    for key in obs.columns.drop([*columns, GENE_LIST_COLUMN], errors="ignore"):
        if str(key).startswith(_REPORT_PREFIX):
            with suppress(InputError):  # too many categories to draw
                columns[key] = encode_column(obs, key, "columns")

    titles = {key: _format_title(key, obs) for key in columns}
    return ViewerColumns(
        {titles[key]: column for key, column in columns.items()},
        group=titles.get(group_key),
        sample=titles.get(" | ".join(to_key_list(sample_key))),
        condition=titles.get(condition_key),
    )


def _format_title(key: str, obs: pd.DataFrame) -> str:
    """Remove the prefix of a column that a report added, unless the result names another."""
    title = str(key).removeprefix(_REPORT_PREFIX).replace("_", " ")
    return title if str(key).startswith(_REPORT_PREFIX) and title not in obs else str(key)

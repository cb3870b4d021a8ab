"""Score the embeddings of an AnnData."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from operator import call
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from anndata import AnnData

from mnnlab.core.device import resolve_device
from mnnlab.core.parallel import map_with_progress
from mnnlab.data.groups import Design, Groups
from mnnlab.data.history import record_details, record_step
from mnnlab.data.matrix_lookup import find_embedding, find_expression, has_genes, require_anndata
from mnnlab.data.obs_columns import BatchKey, encode_design, encode_protected_column
from mnnlab.data.runs import UNCORRECTED_KEY, RunRecord
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.io.cache import Arrays, CacheDirectory, load_or_compute
from mnnlab.methods.registry import find_method
from mnnlab.methods.runner import run_method
from mnnlab.methods.task import build_task
from mnnlab.metrics.catalog import HELD_OUT_SUFFIX
from mnnlab.metrics.evaluate import (
    MAX_EXACT_CELLS,
    SAMPLE_CELLS,
    evaluate_embedding,
    evaluate_graph,
)
from mnnlab.metrics.pseudo_labels import build_labeled_subsample
from mnnlab.metrics.table import compute_mean_square
from mnnlab.metrics.table_builder import (
    ScoreRow,
    average_over_seeds,
    build_score_table,
    extract_label_free_scores,
)
from mnnlab.preprocess.preprocessor import N_GENES, N_PCS, Preprocessor
from mnnlab.results.result import Result
from mnnlab.results.source import UncorrectedData, build_preprocessor, load_source

_LABEL_FREE_VARIANT = "label-free"


@translate_memory_errors
@record_step("output")
def score(
    adata: AnnData,
    *,
    batch_key: BatchKey,
    label_key: str | None = None,
    embeddings: str | Sequence[str] | None = None,
    before: str | None = None,
    layer: str | None = None,
    protect_key: str | None = None,
    held_out: bool = False,
    n_seeds: int = 1,
    cache: CacheDirectory = None,
    rng: int = 0,
    device: str = "auto",
) -> pd.DataFrame:
    """Score embeddings by the scIB metrics and by those of the deepMNN and iSMNN papers.

    Parameters
    ----------
    adata
        AnnData with the embeddings. It is not modified.
    batch_key
        Column of `adata.obs` that identifies batches, or a list of columns to combine.
    label_key
        Column of `adata.obs` with cell types. If `None`, the metrics of biological conservation
        are NaN, and label-free scores are computed from the clusters of each batch.
    embeddings
        Keys of `adata.obsm`, or of graphs that `integrate` stored. If `None`, the uncorrected PCs,
        every run of `integrate`, and any other `X_*` key with more than three dimensions.
    before
        Key of the uncorrected embedding in `adata.obsm`. If `None`, the shared PCA of the matrix
        that the latest scored run was computed from.
    layer
        Layer name, `"X"` or `"raw"` of the expression matrix, for PCs that are not stored and for
        the label-free scores. If `None`, the matrix of the latest scored run, or else it is
        detected.
    protect_key
        Column of `adata.obs` with conditions. Each is scored separately, and the scores are
        averaged. If `None`, a run uses its own `protect_key`, and any other embedding uses the one
        that all scored runs share.
    held_out
        Whether to add the columns `<metric>_held_out`, which score half of the cells. A supervised
        method is run again without the labels of that half. This needs `label_key`.
    n_seeds
        Number of seeds to average each run over. Each additional seed runs the method again.
    cache
        Directory in which to store each embedding's metrics for other processes to reuse.
    rng
        Seed for subsampling and k-means.
    device
        Torch device to compute on, such as `"cpu"` or `"cuda"`, or `"auto"`.

    Returns
    -------
    DataFrame indexed by embedding, with one column per metric, starting with `scib_total`,
    `scib_bio` and `scib_batch`. Without labels it also has `label_free_total`, `label_free_bio`
    and `label_free_batch`. `<metric>_error` is a standard error, from seeds or, above 20,000
    cells, from sampling. `<metric>_p<n>` and `<metric>_draw_<n>` hold the percentiles and subsample
    scores for box plots. `is_baseline`, `seeds` and `mean_square` describe the row. A metric that
    does not apply is NaN, with its reason in `attrs["missing"]`, and `attrs["standard_errors"]`
    has the errors as a dict.

    Raises
    ------
    InputError
        If a column or embedding does not exist, there is only one batch, or `n_seeds` is not a
        positive integer.

    Examples
    --------
    >>> result = mnnlab.integrate(adata, batch_key="batch")
    >>> scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type")
    >>> summary = scores[["scib_total", "scib_bio", "scib_batch"]]
    """
    require_anndata(adata)
    design = encode_design(adata.obs, batch_key, label_key)
    torch_device = resolve_device(device)
    if len(design.batches) < 2:
        raise InputError(
            f"batch_key={batch_key!r} has one batch, so there is no mixing to score. "
            "Pass a column with two or more batches."
        )
    if not isinstance(n_seeds, int | np.integer) or n_seeds < 1:
        raise InputError(f"n_seeds={n_seeds!r} is not valid. Pass a positive integer.")
    keys = select_embedding_keys(adata, embeddings, before)
    results = {key: Result(adata, key) for key in keys if key != UNCORRECTED_KEY or key == before}
    all_runs = RunRecord.load_all(adata)
    runs = {key: run for key, run in all_runs.items() if key in keys and key != UNCORRECTED_KEY}
    conditions = _encode_conditions(adata.obs, design.batches, keys, runs, protect_key)

    labels = design.labels if design.labels and len(design.labels) > 1 else None
    latest_run = next(reversed(runs.values()), None)
    stored = find_embedding(adata, before) if before else _find_stored_baseline(adata, latest_run)
    baseline = _Baseline(stored, None)
    if stored is None or labels is None:
        source_run = latest_run or all_runs.get(UNCORRECTED_KEY)
        baseline = _load_baseline(
            adata, stored, source_run, batch_key, design.batches, layer, torch_device
        )
    subsample = None
    if labels is None:
        subsample = build_labeled_subsample(
            baseline.points, Design(design.batches), baseline.optional_preprocessor, torch_device
        )
    is_held_out = _make_holdout_mask(labels) if held_out and labels else None
    evaluator = _Evaluator(baseline.points, design, torch_device, rng, cache)

    # By embedding and variant (all cells, label-free or held-out), one job for each seed.
    jobs: dict[tuple[str, str], list[Callable[[], Arrays]]] = {}
    rows: dict[str, ScoreRow] = {}
    for key in keys:
        result = results.get(key)
        outputs = [baseline.points]
        if result:
            outputs = [result.values, *_rerun_method(result, range(1, n_seeds))]
        rows[key] = {
            "is_baseline": int(key == (before or UNCORRECTED_KEY)),
            "seeds": int(n_seeds),
            "mean_square": compute_mean_square(outputs[0]),
        }
        make_jobs = partial(evaluator.make_jobs, conditions[key])
        jobs[key, ""] = make_jobs(outputs)
        if subsample:
            jobs[key, _LABEL_FREE_VARIANT] = make_jobs(outputs, subsample.rows, subsample.design)
        if is_held_out is not None:
            if result and result.run.inputs.label_key:
                outputs = _rerun_method(result, range(n_seeds), is_labeled=~is_held_out)
            jobs[key, HELD_OUT_SUFFIX] = make_jobs(outputs, np.flatnonzero(is_held_out))

    all_jobs = list(chain.from_iterable(jobs.values()))
    evaluations = map_with_progress(call, all_jobs, "Scoring", torch_device)
    for (key, variant), seed_jobs in jobs.items():
        seed_evaluations = [next(evaluations) for _ in seed_jobs]
        if variant == _LABEL_FREE_VARIANT:
            rows[key] |= extract_label_free_scores(average_over_seeds(seed_evaluations))
        else:
            rows[key] |= average_over_seeds(seed_evaluations, suffix=variant)
    if adata.n_obs > MAX_EXACT_CELLS:
        record_details(sample_cells=SAMPLE_CELLS)
    return build_score_table(rows)


def select_embedding_keys(
    adata: AnnData, embeddings: str | Sequence[str] | None, before: str | None
) -> list[str]:
    """Return `embeddings` as a list, or by default the baseline and all candidates in `adata`."""
    if embeddings is not None:
        return np.atleast_1d(embeddings).tolist()
    runs = RunRecord.load_all(adata)
    obsm_keys = [
        key
        for key, points in adata.obsm.items()
        if key in runs or (key.startswith("X_") and np.ndim(points) == 2 and points.shape[1] > 3)
    ]
    return list(dict.fromkeys([before or UNCORRECTED_KEY, *obsm_keys, *runs]))


@dataclass(frozen=True)
class _Baseline(UncorrectedData):
    """The uncorrected data that all embeddings are scored against."""

    input_embedding: np.ndarray | None
    optional_preprocessor: Preprocessor | None


@dataclass(frozen=True)
class _Evaluator:
    """The arguments that all evaluations of one `score` call share."""

    uncorrected: np.ndarray
    design: Design
    device: torch.device
    seed: int
    cache: CacheDirectory

    def make_jobs(
        self,
        conditions: Groups | None,
        outputs: list[Any],
        rows: np.ndarray | None = None,
        design: Design | None = None,
    ) -> list[Callable[[], Arrays]]:
        """Make a job that evaluates each embedding or graph in `outputs`.

        `rows` restricts the evaluation to those cells, and `design` replaces their design.
        """
        return [
            partial(self._evaluate_graph, output, rows)
            if sp.issparse(output)
            else partial(self._evaluate_embedding, output, conditions, rows, design)
            for output in outputs
        ]

    def _evaluate_graph(self, graph: sp.csr_matrix, rows: np.ndarray | None) -> Arrays:
        design = self.design
        if rows is not None:
            # A subgraph would be disconnected, so the other cells only lose their labels.
            is_selected = np.isin(np.arange(graph.shape[0]), rows)
            design = _mask_labels(design, is_selected)
        return evaluate_graph(graph, design, self.seed)

    def _evaluate_embedding(
        self,
        corrected: np.ndarray,
        conditions: Groups | None,
        rows: np.ndarray | None,
        design: Design | None,
    ) -> Arrays:
        uncorrected = self.uncorrected
        if rows is not None:
            corrected = corrected[rows]
            uncorrected = uncorrected[rows]
            conditions = conditions and conditions.subset_cells(rows)
            design = design or self.design.subset_cells(rows)
        design = replace(design or self.design, protected=conditions or None)
        return load_or_compute(
            self.cache,
            partial(evaluate_embedding, corrected, uncorrected, design, self.device, self.seed),
            "metrics",
            corrected,
            uncorrected,
            design.batches.codes,
            design.stratum_codes,
            design.protected and design.protected.codes,
            self.seed,
        )


def _encode_conditions(
    obs: pd.DataFrame,
    batches: Groups,
    keys: list[str],
    runs: dict[str, RunRecord],
    protect_key: str | None,
) -> dict[str, Groups | None]:
    """Return, for each of `keys`, the conditions within which it is scored."""
    run_columns = {key: run.inputs.protect_key for key, run in runs.items()}
    distinct_columns = set(run_columns.values())
    shared_column = distinct_columns.pop() if len(distinct_columns) == 1 else None
    columns = {key: protect_key or run_columns.get(key, shared_column) for key in keys}
    encoded = {name: encode_protected_column(obs, name, batches) for name in set(columns.values())}
    return {key: encoded[name] for key, name in columns.items()}


def _find_stored_baseline(adata: AnnData, latest_run: RunRecord | None) -> np.ndarray | None:
    """Find the stored uncorrected embedding, unless a join or a subset has made it stale."""
    if UNCORRECTED_KEY not in adata.obsm:
        return None
    baseline_run = RunRecord.load_all(adata).get(UNCORRECTED_KEY)
    if latest_run is None or (baseline_run and baseline_run.has_same_source(latest_run, adata)):
        return find_embedding(adata, UNCORRECTED_KEY)
    if latest_run.inputs.use_rep in adata.obsm:
        return find_embedding(adata, str(latest_run.inputs.use_rep))
    return None if has_genes(adata) else find_embedding(adata, UNCORRECTED_KEY)


def _load_baseline(
    adata: AnnData,
    embedding: np.ndarray | None,
    run: RunRecord | None,
    batch_key: BatchKey,
    batches: Groups,
    layer: str | None,
    device: torch.device,
) -> _Baseline:
    """Pair `embedding` with default preprocessing of the matrix of `run`, as X may have changed."""
    if run and layer in (None, run.inputs.layer):
        source = load_source(Result(adata, run.key))
        preprocessor = source.optional_preprocessor
        if preprocessor is None:
            return _Baseline(source.input_embedding if embedding is None else embedding, None)
        has_default_sizes = preprocessor.n_genes == N_GENES and preprocessor.n_pcs == N_PCS
        if has_default_sizes and run.inputs.batch_key == batch_key:
            return _Baseline(embedding, preprocessor)
        expression = preprocessor.expression
    elif embedding is not None and not has_genes(adata):
        return _Baseline(embedding, None)
    else:
        expression = find_expression(adata, layer, batches)
    return _Baseline(embedding, build_preprocessor(adata, expression, batches, device))


def _rerun_method(
    result: Result, seed_offsets: range, is_labeled: np.ndarray | None = None
) -> list[Any]:
    """Return the embedding or graph for each of `seed_offsets`, with labels only where marked."""
    if not seed_offsets or result.method == "uncorrected" or result.is_entered:
        return []
    task = build_task(load_source(result))
    method = find_method(result.method)
    if is_labeled is not None:
        task = replace(task, design=_mask_labels(task.design, is_labeled))
    outputs = []
    for offset in seed_offsets:
        outcome = run_method(method, replace(task, seed=task.seed + offset))
        outputs.append(outcome.graph[1] if outcome.graph else outcome.embedding)
    return outputs


def _mask_labels(design: Design, is_labeled: np.ndarray) -> Design:
    """Remove the labels of the cells outside `is_labeled`, without re-encoding the rest."""
    if not design.labels:
        return design
    codes = np.where(is_labeled, design.labels.codes, -1)
    return replace(design, labels=Groups(codes, design.labels.names))


def _make_holdout_mask(labels: Groups) -> np.ndarray:
    """Mark a random half of each type. The seed is fixed, so that all methods share the split."""
    order = np.lexsort((np.random.default_rng(0).random(len(labels.codes)), labels.codes))
    return np.argsort(order) % 2 == 1

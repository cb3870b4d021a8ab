"""Recommend which embedding to use."""

from collections.abc import Mapping, Sequence

import pandas as pd
from anndata import AnnData

from mnnlab.checks.advice import format_advice
from mnnlab.checks.ranking import rank_embeddings
from mnnlab.checks.run import check
from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.matrix_lookup import has_genes, require_anndata
from mnnlab.data.obs_columns import BatchKey
from mnnlab.data.runs import UNCORRECTED_KEY, RunRecord
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.methods.integrate import integrate
from mnnlab.metrics.catalog import ALL_METRICS, HELD_OUT_SUFFIX, get_summary_metrics
from mnnlab.metrics.table import get_standard_errors, has_current_scores
from mnnlab.results.result import Result
from mnnlab.schema import PRECOMPUTED_PREFIX
from mnnlab.tools.score import score, select_embedding_keys


@translate_memory_errors
def recommend(
    adata: AnnData,
    *,
    batch_key: BatchKey,
    label_key: str | None = None,
    embeddings: str | Sequence[str] | None = None,
    before: str | None = None,
    scores: pd.DataFrame | None = None,
    checks: Mapping[str, pd.DataFrame] | None = None,
) -> pd.DataFrame:
    """Rank the embeddings of an AnnData, and recommend one.

    The highest score wins, unless that run lost the cells' structure, merged labelled types, or
    lost an order of the samples that another run kept. A tie goes to the uncorrected data, then to
    the run with the fewest warnings, and then to one that is much faster. If no batch effect is
    evident, the uncorrected data is recommended. If any run is supervised, all are ranked on
    held-out labels.

    Parameters
    ----------
    adata
        AnnData with the embeddings. It is not modified.
    batch_key
        Column of `adata.obs` that identifies batches, or a list of columns to combine.
    label_key
        Column of `adata.obs` with cell types. If `None`, the score is `label_free_total` rather
        than `scib_total`.
    embeddings
        Keys of the embeddings or graphs to rank beside the uncorrected data. If `None`, all that
        `score` selects.
    before
        Key of the uncorrected embedding in `adata.obsm`. If `None`, the shared PCA.
    scores
        Table returned by `score`. It is computed if it is `None`, or if an embedding has changed.
    checks
        Tables returned by `check`, by embedding key. They are computed, without the control
        experiments, if this is `None` or `scores` is stale.

    Returns
    -------
    The table of `score` in order of rank, with further columns. `rank` starts at 1, and `reason`
    explains it. `ranked_by` names the score, and `standard_error` is its error. `seconds` and
    `added_mib` are the run's time and memory, `supervised` is whether it used labels, and `advice`
    is the recommendation in a few sentences.

    Raises
    ------
    InputError
        If there is no corrected embedding, or a column or embedding does not exist.

    Examples
    --------
    >>> ranking = mnnlab.recommend(adata, batch_key="batch", label_key="cell_type")
    >>> best_key = ranking.index[0]
    """
    require_anndata(adata)
    baseline_key = before or UNCORRECTED_KEY
    all_runs = RunRecord.load_all(adata)
    keys = list(dict.fromkeys([baseline_key, *select_embedding_keys(adata, embeddings, before)]))
    if len(keys) < 2 and scores is None:
        raise InputError("There is no corrected embedding to rank. Call mnnlab.integrate first.")
    supervised_keys = [key for key in keys if key in all_runs and all_runs[key].inputs.label_key]
    if scores is not None and _has_stale_rows(scores, adata, baseline_key):
        keys = list(dict.fromkeys([baseline_key, *scores.index]))
        scores = None
        checks = None
    if scores is None:
        # Scores are comparable only if all are computed within the same conditions.
        protect_keys = (all_runs[key].inputs.protect_key for key in keys if key in all_runs)
        scores = score(
            adata,
            batch_key=batch_key,
            label_key=label_key,
            embeddings=keys,
            before=before,
            protect_key=next(filter(None, protect_keys), None),
            held_out=bool(supervised_keys),
        )
    if checks is None:
        external_keys = [key for key in keys[1:] if key not in all_runs]
        working_copy = _register_embeddings(adata, external_keys, batch_key, before)
        checks = {
            key: check(working_copy, key=key, label_key=label_key, trials=False, scores=scores)
            for key in keys[1:]
        }

    score_column = get_summary_metrics(scores)[0]
    score_title = ALL_METRICS[score_column].title.lower()
    if supervised_keys and score_column + HELD_OUT_SUFFIX in scores:
        score_column += HELD_OUT_SUFFIX
        score_title += " on held-out labels"
    table = scores.copy()
    table["standard_error"] = get_standard_errors(scores, [score_column]).iloc[:, 0]
    _add_resource_columns(table, all_runs, baseline_key)
    table["supervised"] = table.index.isin(supervised_keys)

    reasons = rank_embeddings(table, score_column, score_title, checks, baseline_key)
    ranking = pd.DataFrame(
        {"rank": range(1, len(table) + 1), "reason": list(reasons.values())},
        index=pd.Index(list(reasons), name="embedding"),
    )
    ranking = ranking.join(table).assign(ranked_by=score_column)
    ranking["advice"] = format_advice(ranking)
    ranking.attrs = scores.attrs
    return ranking


def _has_stale_rows(scores: pd.DataFrame, adata: AnnData, baseline_key: str) -> bool:
    keys = scores.index.drop(baseline_key, errors="ignore")
    return not all(has_current_scores(scores, key, Result(adata, key).values) for key in keys)


def _register_embeddings(
    adata: AnnData, keys: list[str], batch_key: BatchKey, before: str | None
) -> AnnData:
    """Return a shallow copy of `adata` with a run for each of `keys`, as `check` requires."""
    working_copy = make_shallow_copy(adata)
    use_rep = before or (None if has_genes(adata) else UNCORRECTED_KEY)
    for key in keys:
        method = PRECOMPUTED_PREFIX + key
        integrate(working_copy, batch_key=batch_key, method=method, use_rep=use_rep)
    return working_copy


def _add_resource_columns(
    table: pd.DataFrame, runs: Mapping[str, RunRecord], baseline_key: str
) -> None:
    """Add `seconds` and `added_mib` to `table`, for the corrections that mnnlab computed."""
    fits = {
        key: run.fit
        for key, run in runs.items()
        if key != baseline_key and PRECOMPUTED_PREFIX not in run.method
    }
    table["seconds"] = pd.Series({key: fit.seconds for key, fit in fits.items()}, dtype=float)
    table["added_mib"] = pd.Series(
        {key: fit.added_bytes / 2**20 for key, fit in fits.items()}, dtype=float
    )

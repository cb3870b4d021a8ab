"""Run all checks on one integration result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from mnnlab.checks.batch_effect import check_batch_effect
from mnnlab.checks.columns import find_nested_columns
from mnnlab.checks.confounding import (
    check_condition_confounding,
    check_population_confounding,
    check_type_confounding,
)
from mnnlab.checks.control_experiment import ControlExperiment
from mnnlab.checks.finding import NEGATIVE_CONTROL_TOPIC, UNSHARED_TYPES_TOPIC, Finding
from mnnlab.checks.fine_structure import check_fine_structure
from mnnlab.checks.negative_control import check_random_split
from mnnlab.checks.neighbors import find_neighbor_indices
from mnnlab.checks.order import check_order
from mnnlab.checks.overcorrection import check_merged_populations, check_unshared_types
from mnnlab.checks.score_summary import summarize_degs, summarize_scores
from mnnlab.checks.undercorrection import check_undercorrection
from mnnlab.checks.unmixed_clusters import check_unmixed_clusters
from mnnlab.checks.variance_lost import check_variance_lost
from mnnlab.data.groups import Design, Groups
from mnnlab.data.obs_columns import encode_design, encode_obs_column, encode_protected_column
from mnnlab.data.runs import UNCORRECTED_KEY
from mnnlab.errors import InputError, MnnlabError, translate_memory_errors
from mnnlab.io.cache import CacheDirectory
from mnnlab.methods.subset import integrate_subset
from mnnlab.metrics.pseudo_labels import LabeledSubsample, build_labeled_subsample, extend_labels
from mnnlab.metrics.table import has_current_scores
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import RunSource, get_batch_key, load_source
from mnnlab.tools.score import score


@translate_memory_errors
def check(
    adata: AnnData | Result,
    *,
    key: str | None = None,
    label_key: str | None = None,
    condition_key: str | None = None,
    trials: bool = True,
    scores: pd.DataFrame | None = None,
    degs: pd.DataFrame | None = None,
    cache: CacheDirectory = None,
) -> pd.DataFrame:
    """Check whether a batch correction was needed, and whether it preserved the biology.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`. It is not modified. Its sample-level `obs` columns are
        searched for an order that the run lost, and for conditions that dominate a cluster.
    key
        The run. If `None`, the latest.
    label_key
        Column of `adata.obs` with cell types. If `None`, the run's own `label_key`, or else the
        pseudo-labels of `find_populations`.
    condition_key
        Column of `adata.obs` with conditions to test for confounding with batch.
    trials
        Whether to include the two control experiments, which run the method again on about 1,500
        cells.
    scores
        Table returned by `score`, for the topic `"Result"`. It is computed if it is `None` or
        stale.
    degs
        Table returned by `compare_degs`, which adds the topic `"Differential genes"`.
    cache
        Directory in which the clusters of each uncorrected batch are cached, for the checks of
        other runs.

    Returns
    -------
    DataFrame with one row per check, indexed by topic. `level` is `"good"`, `"note"` or
    `"warning"`, `text` explains the finding, `figures` is a dict of the statistics behind it, and
    `brief` is a short form for tables of several runs.

    Raises
    ------
    InputError
        If `trials` is not a boolean, the run or a column does not exist, or there is one batch.

    Examples
    --------
    >>> findings = mnnlab.check(adata, label_key="cell_type", condition_key="treatment")
    >>> warnings = findings.loc[findings["level"] == "warning", "text"]
    """
    if trials not in (True, False):
        raise InputError(f"trials={trials!r} is not valid. Write True or False, with a capital.")
    result = to_result(adata, key)
    source = load_source(result)
    obs = result.adata.obs
    inputs = result.run.inputs
    label_key = label_key or inputs.label_key
    batch_key = get_batch_key(result)
    design = replace(encode_design(obs, batch_key, label_key), protected=source.design.protected)
    conditions = {}
    if condition_key:
        condition_column = encode_obs_column(obs, condition_key, "condition_key")
        if len(condition_column):
            conditions[condition_key] = condition_column
    if len(design.batches) < 2:
        raise InputError(
            f"batch_key={batch_key!r} has one batch, so there is no correction to check."
        )
    corrected = result.values
    if scores is None or not has_current_scores(scores, result.key, corrected):
        scores = _score_run(result, source, label_key)

    uncorrected = source.points
    batches = design.batches
    device = source.device
    subsample = build_labeled_subsample(uncorrected, design, source.optional_preprocessor, device)
    types = design.labels or extend_labels(subsample, uncorrected, batches, device)
    uncorrected_neighbors = find_neighbor_indices(uncorrected, device, subsample.rows)
    corrected_neighbors = find_neighbor_indices(corrected, device, subsample.rows)
    nested_columns = find_nested_columns(obs, batches)

    effect_finding = check_batch_effect(subsample, uncorrected, uncorrected_neighbors, device)
    has_batch_effect = bool(effect_finding.figures["evident"])
    score_finding = summarize_scores(
        scores,
        result.key,
        is_graph=result.is_graph,
        is_supervised=bool(inputs.label_key),
        has_batch_effect=has_batch_effect,
    )
    # mnnlab's own columns, such as doublet scores, do not describe samples.
    covariates = obs[
        [name for name in obs if name != label_key and not str(name).startswith("mnnlab_")]
    ]
    order_finding = check_order(covariates, uncorrected, corrected, batches, subsample.rows, device)

    findings: list[Finding | None] = [effect_finding, score_finding]
    if score_finding.level == "warning":
        findings.reverse()
    if result.cautions:
        # With `protect_key`, a condition that has one batch is meant to stay uncorrected.
        is_unexpected = has_batch_effect and not design.protected
        findings.append(_report_uncorrected_batches(result.cautions, is_unexpected))
    if has_batch_effect:
        # Stages that are rightly apart must not count as a failure to mix.
        stages = design.protected or _find_replicated_stages(obs, batches, order_finding)
        findings += _check_mixing(
            corrected,
            corrected_neighbors,
            replace(design, labels=types, protected=stages),
            conditions | nested_columns.batch_groupings,
            subsample,
            device,
        )
    findings.append(check_merged_populations(subsample, uncorrected_neighbors, corrected_neighbors))
    findings.append(order_finding)
    if trials and not result.is_entered:
        findings += _run_control_experiments(result.method, source, subsample)
    if not result.is_graph:
        subdivisions = nested_columns.batch_subdivisions
        findings.append(check_variance_lost(uncorrected, corrected, batches, device))
        findings.append(
            check_fine_structure(
                uncorrected, corrected, batches, types, subsample, subdivisions, device, cache
            )
        )
    findings += _check_confounding(design, subsample, conditions, inputs.protect_key)
    if degs is not None and len(degs):
        findings.append(summarize_degs(degs))
    return pd.DataFrame([asdict(finding) for finding in findings if finding]).set_index("topic")


def _score_run(result: Result, source: RunSource, label_key: str | None) -> pd.DataFrame:
    """Score `result` and the embedding or PCs that it started from."""
    before = None if source.input_embedding is None else result.run.inputs.use_rep
    return score(
        result.to_anndata(),
        batch_key=get_batch_key(result),
        label_key=label_key,
        embeddings=list(dict.fromkeys([before or UNCORRECTED_KEY, result.key])),
        before=before,
        device=str(source.device),
    )


def _report_uncorrected_batches(messages: list[str], is_unexpected: bool) -> Finding:
    text = " ".join(messages)
    if is_unexpected:
        text += " Do not compare clusters across those batches, or use another method."
    return Finding("Not corrected", "warning" if is_unexpected else "note", text)


def _find_replicated_stages(
    obs: pd.DataFrame, batches: Groups, order_finding: Finding | None
) -> Groups | None:
    """Return the first column that orders the samples and is valid as `protect_key`."""
    if order_finding is None:
        return None
    for name in order_finding.figures["order kept"]:
        with suppress(InputError):
            return encode_protected_column(obs, name, batches)
    return None


def _check_mixing(
    corrected: Any,
    corrected_neighbors: np.ndarray,
    design: Design,
    conditions: dict[str, Groups],
    subsample: LabeledSubsample,
    device: torch.device,
) -> list[Finding]:
    """Check that batches mix within each label and protected condition of `design`."""
    protected = design.protected and design.protected.subset_cells(subsample.rows)
    stratified_subsample = replace(subsample, design=replace(subsample.design, protected=protected))
    return [
        check_undercorrection(stratified_subsample, corrected_neighbors),
        check_unmixed_clusters(corrected, design, conditions, subsample, device),
    ]


def _run_control_experiments(
    method: str, source: RunSource, subsample: LabeledSubsample
) -> list[Finding]:
    experiment = ControlExperiment(subsample, partial(integrate_subset, method, source))
    checks: dict[str, Callable[[], Finding]] = {
        UNSHARED_TYPES_TOPIC: partial(
            check_unshared_types, experiment, source.points, source.device
        ),
        NEGATIVE_CONTROL_TOPIC: partial(
            check_random_split, experiment, source.optional_preprocessor, source.device
        ),
    }
    findings = []
    for topic, run_check in checks.items():
        try:
            findings.append(run_check())
        except MnnlabError as error:  # the method may reject the reduced design
            findings.append(Finding(topic, "note", f"Not tested: {error}"))
    return findings


def _check_confounding(
    design: Design,
    subsample: LabeledSubsample,
    conditions: dict[str, Groups],
    protect_key: str | None,
) -> list[Finding]:
    """Check the association of batch with cell type, and with each column of `conditions`."""
    if design.labels:
        findings = [check_type_confounding(design)]
    else:
        findings = [check_population_confounding(subsample)]
    for name, column in conditions.items():
        is_protected = name == protect_key
        findings.append(check_condition_confounding(design.batches, column, name, is_protected))
    return findings

"""Diagnostics of the model that a design leads to: confounding, replication and column types."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import pandas as pd
from anndata import AnnData

from mnnlab.conditions.columns import is_continuous
from mnnlab.conditions.design_matrix import Model, is_confounded, require_model
from mnnlab.conditions.samples import Covariates, SampleDesign, resolve_sample_design
from mnnlab.data.obs_columns import BatchKey
from mnnlab.data.spelling import find_ambiguous_spellings
from mnnlab.errors import format_names, translate_memory_errors, warn


class DesignFinding(NamedTuple):
    level: Literal["good", "note", "warning"]
    text: str


@translate_memory_errors
def check_design(
    adata: AnnData,
    *,
    sample_key: BatchKey,
    condition_key: str,
    covariates: Covariates = (),
    batch_key: BatchKey | None = None,
    interaction_key: str | None = None,
    control: str | None = None,
    contrast: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Report how `compare_conditions` models each column, and what the design cannot test.

    Parameters
    ----------
    adata
        Annotated data matrix. Only `obs` is read.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine.
    condition_key
        Column of `adata.obs` with each sample's condition: categories, or numbers such as a dose.
    covariates
        Columns of `adata.obs` to adjust for, such as donor or age, with one value per sample.
        Samples of the same donor and condition are pooled into one replicate.
    batch_key
        Column or columns of `adata.obs` with batches. Each is adjusted for if it can be estimated.
    interaction_key
        Column of `adata.obs` with a second factor, such as genotype. If set, the test is whether
        the effect of the condition differs between its levels.
    control
        The reference level. If `None`, it is the first category of an ordered categorical, or else
        a level named like a control ("ctrl", "WT", "vehicle"), or else the first level.
    contrast
        One pair `(treated, control)` to compare. If `None`, each level is compared with `control`.

    Returns
    -------
    pandas.DataFrame
        One row per `topic`, warnings first, with the columns `level` ("good", "note" or
        "warning") and `text`, as in `check`. A topic is a column's name, "Replicates" or
        "No replicates".

    Raises
    ------
    InputError
        If a column is missing or varies within a sample, if a covariate is confounded with the
        condition, or if the covariates leave no residual degrees of freedom.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_conditions()
    >>> findings = mnnlab.check_design(
    ...     adata, sample_key="sample", condition_key="condition", covariates="donor"
    ... )
    """
    design = resolve_sample_design(
        adata,
        sample_key=sample_key,
        condition_key=condition_key,
        covariates=covariates,
        batch_key=batch_key,
        interaction_key=interaction_key,
        control=control,
        contrast=contrast,
    )
    table = pd.DataFrame.from_dict(diagnose_design(design), "index", columns=["level", "text"])
    return table.rename_axis("topic")


def validate_design(design: SampleDesign) -> None:
    """Raise `InputError` if `design` cannot be fitted, and warn of what it cannot test."""
    for finding in diagnose_design(design).values():
        if finding.level == "warning":
            warn(finding.text)


def diagnose_design(design: SampleDesign) -> dict[str, DesignFinding]:
    """Build the model of every comparison, and return the findings by topic, warnings first."""
    models = [require_model(design, comparison) for comparison in design.comparisons]
    findings = _diagnose_batches(design, models)
    findings |= _diagnose_replication(design, models)
    findings |= _describe_columns(design)
    return dict(sorted(findings.items(), key=lambda item: item[1].level != "warning"))


def _diagnose_batches(design: SampleDesign, models: list[Model]) -> dict[str, DesignFinding]:
    findings = {}
    for key, fractions in design.batch_fractions.items():
        has_shared_batch = (fractions > 0).sum().max() > 1
        if all(key in model.batch_keys for model in models):
            findings[key] = DesignFinding(
                "good", f"The batch {key!r} is accounted for in every test."
            )
        elif has_shared_batch and any(is_confounded(design, model, key) for model in models):
            findings[key] = DesignFinding(
                "warning",
                f"The batch {key!r} fixes the condition, so a difference between batches would "
                "pass for an effect of the condition. Confirm the results in another experiment.",
            )
    return findings


def _diagnose_replication(design: SampleDesign, models: list[Model]) -> dict[str, DesignFinding]:
    findings = {}
    unreplicated_titles = [
        comparison.title
        for comparison, model in zip(design.comparisons, models, strict=True)
        if not model.is_replicated
    ]
    if unreplicated_titles:
        findings["No replicates"] = DesignFinding(
            "warning",
            f"{'; '.join(unreplicated_titles)}: a condition has one sample, so there are fold "
            "changes but no p-values. The cells of one sample cannot show how samples vary. Add "
            "replicates, at least 2 samples of each condition, before reporting a change.",
        )
    if design.pooling_key:
        findings["Replicates"] = DesignFinding(
            "note",
            f"Each {design.pooling_key!r} counts once in a condition, with its samples summed, "
            "since those are not independent.",
        )
    return findings


def _describe_columns(design: SampleDesign) -> dict[str, DesignFinding]:
    findings = {}
    for key, column in design.conditions.to_frame().join(design.covariates).items():
        if is_continuous(column):
            encoding = "a measurement, with a straight-line effect on the log scale"
        else:
            encoding = f"{column.nunique()} categories"
        findings[key] = DesignFinding("note", f"{key!r} was taken as {encoding}.")
        if not is_continuous(column) and (spellings := find_ambiguous_spellings(column)):
            findings[key] = DesignFinding(
                "warning",
                f"{key!r} was taken as {encoding}, of which {format_names(spellings)} differ only "
                "in case. If they are one category, give them one spelling.",
            )
    for key in design.dropped_covariates:
        findings[key] = DesignFinding(
            "note", f"{key!r} was left out, since it varies within a replicate."
        )
    return findings

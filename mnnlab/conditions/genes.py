"""Pseudobulk differential expression between conditions."""

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from mnnlab.conditions.deseq import MIN_COUNT, PRIOR_DF
from mnnlab.conditions.design_matrix import record_models, require_model
from mnnlab.conditions.group_tests import PseudobulkTester
from mnnlab.conditions.model import validate_design
from mnnlab.conditions.pseudobulk import aggregate_counts, find_raw_counts
from mnnlab.conditions.samples import Covariates, SampleDesign, resolve_sample_design
from mnnlab.core.progress import track_progress
from mnnlab.data.history import record_details, record_step, record_version
from mnnlab.data.obs_columns import BatchKey, encode_test_design
from mnnlab.data.unmeasured import find_unmeasured_in_sums
from mnnlab.errors import InputError, format_names, translate_memory_errors, warn


@translate_memory_errors
@record_step("output")
def compare_conditions(
    adata: AnnData,
    *,
    sample_key: BatchKey,
    condition_key: str,
    group_key: str | None = None,
    covariates: Covariates = (),
    batch_key: BatchKey | None = None,
    interaction_key: str | None = None,
    control: str | None = None,
    contrast: Sequence[str] | None = None,
    layer: str | None = None,
    min_cells: int = 10,
    max_p_adjusted: float = 0.05,
) -> pd.DataFrame:
    """Test the genes of each cell group for differential expression between conditions.

    Raw counts are summed by sample and group, and each group is tested with PyDESeq2. Samples are
    the replicates, and batch-corrected values are never used.

    Parameters
    ----------
    adata
        AnnData with raw counts, in memory or backed. It is not modified.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine.
    condition_key
        Column of `adata.obs` with each sample's condition: categories, or numbers such as a dose.
    group_key
        Column of `adata.obs` with cell types or clusters. If `None`, all cells form one group.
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
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the count matrix is detected.
    min_cells
        A sample with fewer cells of a group is excluded from that group's test.
    max_p_adjusted
        The threshold that `p_adjusted` and `p_group` of a significant gene must be below.

    Returns
    -------
    pandas.DataFrame
        One row per group, gene and comparison, with these columns. A gene that was not tested has
        only `mean_count` and `reason`, and follows the tested genes of its group.

        - `group`, `gene`, and `symbol` if the genes are named by identifiers.
        - `comparison`, `treated`, `control`: what is compared.
        - `mean_count`: the mean normalized pseudobulk count.
        - `log2_fold_change`, `standard_error`: the effect, per unit for a continuous condition.
        - `p`, `p_adjusted`: the Wald test, adjusted within the group and comparison.
        - `p_group`: a test for any change in the group that is valid with few samples.
        - `ambient`: whether ambient RNA from another group would explain the change.
        - `significant`: whether `p_adjusted` and `p_group` pass, and `ambient` is false.
        - `reason`: why the gene was not tested or not called, or an empty string.
        - `p_any`, `p_any_adjusted`: with three or more conditions, a likelihood-ratio test for
          any difference among them.

        A group that cannot be tested has one row with an empty `gene`. `attrs["untested"]` maps
        those groups to their reasons.

    Raises
    ------
    InputError
        If there are no raw counts, no group has enough cells and samples, or the design cannot be
        fitted. See `check_design`.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_conditions()
    >>> genes = mnnlab.compare_conditions(
    ...     adata,
    ...     sample_key="sample",
    ...     condition_key="condition",
    ...     group_key="cell_type",
    ...     covariates="donor",
    ... )
    >>> significant_genes = genes[genes["significant"]]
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
    validate_design(design)
    counts = find_raw_counts(adata, layer, design.replicates)
    groups = encode_test_design(adata.obs, sample_key, group_key).labels
    pseudobulk = aggregate_counts(counts, design.replicates, groups)
    is_unmeasured = find_unmeasured_in_sums(
        adata, counts, design.replicates, pseudobulk, design.conditions
    )
    tester = PseudobulkTester.from_pseudobulk(design, pseudobulk, is_unmeasured, min_cells)
    jobs = [
        (group, comparison) for comparison in design.comparisons for group in tester.counts_by_group
    ]
    tables = [
        tester.test_group(group, comparison, max_p_adjusted)
        for group, comparison in track_progress(jobs, "Comparing conditions")
    ]
    table = pd.concat(tables, ignore_index=True)

    untested = table[table["gene"] == ""]
    if len(untested) == len(table):
        raise InputError(
            f"No group can be tested. {table['reason'].iloc[0]} Use coarser groups, or a lower "
            "min_cells.",
            parameter="group_key",
        )
    if len(untested):
        warn(
            f"Too few cells or samples to test {format_names(untested['group'].unique(), 20)}. "
            f"Merge each with a related group, or lower min_cells={min_cells}."
        )
    if len(design.comparisons) > 1 and not interaction_key:
        table = tester.add_omnibus_tests(table)
    if "symbol" in pseudobulk.var:
        table.insert(2, "symbol", table["gene"].map(pseudobulk.var["symbol"]).fillna(""))
    table.attrs["untested"] = dict(zip(untested["group"], untested["reason"], strict=True))
    _record_model(design)
    return table


def _record_model(design: SampleDesign) -> None:
    """Record the fitted terms and the replicates, for the methods paragraph."""
    models = [require_model(design, comparison) for comparison in design.comparisons]
    record_version("pydeseq2")
    record_models(design, models)
    record_details(
        pooling_key=design.pooling_key,
        comparisons=[comparison.title for comparison in design.comparisons],
        is_replicated=any(model.is_replicated for model in models),
        min_count=MIN_COUNT,
        prior_df=PRIOR_DF,
    )

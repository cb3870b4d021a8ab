"""Differential abundance of cell groups between conditions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from mnnlab.conditions.comparisons import Comparison
from mnnlab.conditions.counterparts import find_counterparts
from mnnlab.conditions.design_matrix import Model, record_models, require_model
from mnnlab.conditions.model import validate_design
from mnnlab.conditions.proportions import compare_proportions
from mnnlab.conditions.samples import Covariates, SampleDesign, resolve_sample_design
from mnnlab.data.groups import Design, Groups
from mnnlab.data.history import record_details, record_step
from mnnlab.data.obs_columns import BatchKey, encode_test_design
from mnnlab.errors import InputError, format_names, translate_memory_errors, warn

_SPLIT_REASON = "Its share cannot be interpreted: its counterpart seems to be the same cell type."


@translate_memory_errors
@record_step("output")
def compare_composition(
    adata: AnnData,
    *,
    sample_key: BatchKey,
    condition_key: str,
    group_key: str,
    covariates: Covariates = (),
    batch_key: BatchKey | None = None,
    interaction_key: str | None = None,
    control: str | None = None,
    contrast: Sequence[str] | None = None,
    max_p_adjusted: float = 0.05,
    layer: str | None = None,
) -> pd.DataFrame:
    """Test the proportion of each cell group for a difference between conditions.

    The cell counts of each group are fitted by overdispersed logistic regression, with samples as
    the replicates, and tested by an F test. A sample with few cells gets less weight.

    Groups that lie mostly in opposite conditions and have similar expression are counterparts:
    probably one cell type in two states. They are not tested, and a warning names them.

    Parameters
    ----------
    adata
        Annotated data matrix. Expression, or else a run's embedding, is read only to find
        counterparts.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine.
    condition_key
        Column of `adata.obs` with each sample's condition: categories, or numbers such as a dose.
    group_key
        Column of `adata.obs` with cell types or clusters.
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
    max_p_adjusted
        A group is significant if its Benjamini–Hochberg adjusted p-value is below this.
    layer
        Layer name, `"X"` or `"raw"`. If `None`, the matrix is detected.

    Returns
    -------
    pandas.DataFrame
        One row per group and comparison, with these columns.

        - `group`, `comparison`, `treated`, `control`: what is compared.
        - `share_treated`, `share_control`: the group's mean proportion in each condition.
        - `log2_odds_ratio`, `standard_error`: the effect, per unit for a continuous condition.
        - `p`, `p_adjusted`, `significant`: the test, adjusted within the comparison.
        - `p_any`: with three or more conditions, the test for any difference among them.
        - `reason`: why the group was not tested, or an empty string.
        - `counterpart`: the group's counterparts, or an empty string.
        - `by_sample`: a dict from each sample to its condition and the group's proportion.
          `show.sample_shares` expands it into a long table.

    Raises
    ------
    InputError
        If `group_key` has only one group, or the design cannot be fitted. See `check_design`.

    Examples
    --------
    >>> adata = mnnlab.datasets.simulate_conditions()
    >>> composition = mnnlab.compare_composition(
    ...     adata, sample_key="sample", condition_key="condition", group_key="cell_type"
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
    validate_design(design)
    groups = encode_test_design(adata.obs, sample_key, group_key).labels
    assert groups is not None
    cell_counts = Design(design.replicates, groups).count_cells().T
    if cell_counts.shape[1] < 2:
        raise InputError(
            f"{group_key!r} has one group, so no proportion can differ. Name another column."
        )
    proportions = cell_counts.div(cell_counts.sum(axis=1), axis=0)
    tables = []
    for comparison in design.comparisons:
        counterparts = _list_counterparts(adata, layer, groups, proportions, design, comparison)
        tables.append(_test_comparison(cell_counts, proportions, design, comparison, counterparts))
    if len(tables) > 1 and not interaction_key:
        p_any = _test_groups(cell_counts, require_model(design, None))["p"].to_numpy()
        is_split = np.any([table["counterpart"] != "" for table in tables], axis=0)
        tables = [table.assign(p_any=np.where(is_split, np.nan, p_any)) for table in tables]

    table = pd.concat(tables, ignore_index=True)
    table["significant"] = table["p_adjusted"] < max_p_adjusted
    conditions = design.conditions.to_dict()
    table["by_sample"] = [
        {sample: [conditions[sample], value] for sample, value in proportions[group].items()}
        for group in table["group"]
    ]
    split_groups = table.loc[table["counterpart"] != "", "group"].unique()
    if len(split_groups):
        warn(
            f"The shares of {format_names(split_groups)} cannot be interpreted: "
            f"these groups seem to be split by {condition_key!r}, and were not tested. Give each "
            "the name of its `counterpart` with mnnlab.rename_clusters."
        )
    record_models(design, [require_model(design, comparison) for comparison in design.comparisons])
    record_details(split_groups=split_groups.tolist())
    return table


def _list_counterparts(
    adata: AnnData,
    layer: str | None,
    groups: Groups,
    proportions: pd.DataFrame,
    design: SampleDesign,
    comparison: Comparison,
) -> pd.Series:
    """Join the counterparts of each group in `comparison`, indexed like `proportions.columns`."""
    conditions = design.conditions
    if design.is_continuous:
        arm_codes = (conditions > conditions.mean()).to_numpy(int)
    else:
        arm_codes = pd.Index([comparison.control, comparison.treated]).get_indexer(conditions)
    group_proportions = proportions[list(groups.names)]
    shares = np.array([group_proportions[arm_codes == code].mean() for code in (0, 1)])
    counterparts = find_counterparts(
        adata, layer, groups, arm_codes[design.replicates.codes], shares
    )
    joined_names = pd.Series(map(", ".join, counterparts), list(groups.names))
    return joined_names.reindex(proportions.columns, fill_value="")


def _test_comparison(
    cell_counts: pd.DataFrame,
    proportions: pd.DataFrame,
    design: SampleDesign,
    comparison: Comparison,
    counterparts: pd.Series,
) -> pd.DataFrame:
    """Build the rows of one `comparison`. Both tables are samples × groups."""
    levels = {"treated": comparison.treated, "control": comparison.control}
    table = pd.DataFrame({"group": cell_counts.columns, "comparison": comparison.title, **levels})
    for role, level in levels.items():
        table[f"share_{role}"] = proportions[design.conditions == level].mean().to_numpy()
    model = require_model(design, comparison)
    table = table.join(_test_groups(cell_counts, model))
    is_split = (counterparts != "").to_numpy()
    table.loc[is_split, "p"] = np.nan
    is_tested = table["p"].notna()
    table.loc[is_tested, "p_adjusted"] = stats.false_discovery_control(table["p"][is_tested])
    if model.is_replicated:
        reason = "These samples have no such cell."
    else:
        reason = "Without replicates there is no test."
    reasons = np.select([is_split, ~is_tested], [_SPLIT_REASON, reason], "")
    return table.assign(reason=reasons, counterpart=counterparts.to_numpy())


def _test_groups(cell_counts: pd.DataFrame, model: Model) -> pd.DataFrame:
    counts = cell_counts.loc[model.matrix.index].to_numpy(float).T
    tests = compare_proportions(
        counts, model.matrix.to_numpy(), model.n_tested, model.is_replicated
    )
    scale = np.log(2) * model.effect_unit
    return pd.DataFrame(
        {
            "log2_odds_ratio": tests.log_odds_ratios / scale,
            "standard_error": tests.standard_errors / scale,
            "p": tests.p_values,
        }
    )

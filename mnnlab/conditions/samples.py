"""The replicates of a design, with their conditions, covariates and batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.conditions.columns import is_continuous, parse_continuous_covariate
from mnnlab.conditions.comparisons import Comparison, list_comparisons, list_levels
from mnnlab.conditions.replicates import find_pooling, is_nested, pool_covariates
from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import (
    BatchKey,
    encode_batches,
    encode_complete_column,
    encode_design,
    encode_obs_column,
)
from mnnlab.data.spelling import merge_level_spellings
from mnnlab.data.text import sort_naturally, to_key_list
from mnnlab.errors import InputError, MnnlabError, translate_memory_errors

type Covariates = str | Sequence[str]


@dataclass(frozen=True)
class SampleDesign:
    """A design with a row per replicate: one sample, or the pooled samples of one donor."""

    replicates: Groups
    """The replicate of each cell."""
    conditions: pd.Series
    comparisons: list[Comparison]
    interaction: pd.Series | None
    covariates: pd.DataFrame
    batch_fractions: dict[str, pd.DataFrame]
    """For each batch column, the fraction of each replicate's cells in each batch."""
    pooling_key: str | None
    """The column by which samples were pooled, if any were."""
    dropped_covariates: list[str]
    """Categorical covariates that vary within a replicate after pooling."""

    @property
    def is_continuous(self) -> bool:
        return is_continuous(self.conditions)


@translate_memory_errors
def sample_table(
    adata: AnnData, *, sample_key: BatchKey, condition_key: str, covariates: Covariates = ()
) -> pd.DataFrame:
    """Tabulate the condition, covariates and number of cells of each sample.

    Parameters
    ----------
    adata
        Annotated data matrix. Only `obs` is read.
    sample_key
        Column of `adata.obs` that identifies samples, or a list of columns to combine.
    condition_key
        Column of `adata.obs` with the condition of each sample.
    covariates
        Further columns of `adata.obs` that have one value per sample.

    Returns
    -------
    pandas.DataFrame
        One row per sample, sorted by condition, with the columns `condition_key`, `covariates`
        and `cells` (the number of cells).

    Raises
    ------
    InputError
        If a column is missing, has missing values, or varies within a sample.
    """
    samples = _encode_samples(adata, sample_key)
    columns = [_get_sample_values(adata.obs, samples, condition_key, "condition_key")]
    for key in dict.fromkeys(to_key_list(covariates)):
        columns.append(_parse_covariate(adata.obs, samples, key))
    table = pd.concat(columns, axis=1).assign(cells=samples.sizes).rename_axis("sample")
    return table.loc[sort_naturally(table.index)].sort_values(condition_key, kind="stable")


def resolve_sample_design(
    adata: AnnData,
    *,
    sample_key: BatchKey,
    condition_key: str,
    covariates: Covariates = (),
    batch_key: BatchKey | None = None,
    interaction_key: str | None = None,
    control: str | None = None,
    contrast: Sequence[str] | None = None,
) -> SampleDesign:
    """Resolve the design parameters of `compare_conditions` against `adata.obs`."""
    samples = _encode_samples(adata, sample_key)
    obs = adata.obs
    conditions = _get_sample_values(obs, samples, condition_key, "condition_key")
    if control is None and contrast is None:
        conditions = _convert_if_continuous(conditions, obs, samples, is_covariate=False)
    comparisons = list_comparisons(conditions, obs[condition_key], control, contrast)

    tested_columns = conditions.to_frame()
    if interaction_key is not None:
        if interaction_key == condition_key:
            raise InputError(
                "interaction_key is the condition itself. Name a second factor.",
                parameter="interaction_key",
            )
        interaction = _get_sample_values(obs, samples, interaction_key, "interaction_key")
        tested_columns[interaction_key] = interaction
        reference, *levels = list_levels(interaction, obs[interaction_key], "interaction_key")
        comparisons = [
            comparison._replace(interaction_levels=(level, reference))
            for comparison in comparisons
            for level in levels
        ]

    covariate_keys = [key for key in to_key_list(covariates) if key != interaction_key]
    covariate_table = pd.DataFrame(
        {key: _parse_covariate(obs, samples, key) for key in covariate_keys}, conditions.index
    )
    batch_keys = [key for key in to_key_list(batch_key) if key not in covariate_table]
    batches = {key: encode_batches(obs, key) for key in batch_keys}

    factors = covariate_table.select_dtypes(exclude="float")
    factors = factors.assign(**_find_sample_batches(batches, samples))
    pooling_key, replicate_names = find_pooling(factors, tested_columns)
    replicates = samples.rename_groups(replicate_names.tolist())
    if pooling_key in covariate_table and is_nested(covariate_table[pooling_key], conditions):
        del covariate_table[pooling_key]
    covariate_table, dropped_covariates = pool_covariates(covariate_table, replicate_names)

    replicate_index = pd.Index(replicates.names, name="sample")
    tested_columns = tested_columns.groupby(replicate_names).first().reindex(replicate_index)
    return SampleDesign(
        replicates=replicates,
        conditions=tested_columns[condition_key],
        comparisons=comparisons,
        interaction=tested_columns[interaction_key] if interaction_key else None,
        covariates=covariate_table.groupby(replicate_names).first().reindex(replicate_index),
        batch_fractions={
            key: _compute_batch_fractions(replicates, batches[key]) for key in batches
        },
        pooling_key=pooling_key if len(replicates) < len(samples) else None,
        dropped_covariates=dropped_covariates,
    )


def _encode_samples(adata: AnnData, sample_key: BatchKey) -> Groups:
    require_anndata(adata)
    for key in to_key_list(sample_key):
        encode_obs_column(adata.obs, key, "sample_key")  # so that an error names this parameter
    try:
        return encode_design(adata.obs, sample_key).batches
    except MnnlabError as error:
        error.parameter = error.parameter and "sample_key"
        raise


def _get_sample_values(obs: pd.DataFrame, samples: Groups, key: str, parameter: str) -> pd.Series:
    """Get each sample's value of `obs[key]` as a string. Errors name `parameter`."""
    levels = merge_level_spellings(encode_complete_column(obs, key, parameter))
    codes_by_sample = pd.Series(levels.codes).groupby(samples.codes)
    codes = codes_by_sample.min()
    is_mixed = codes != codes_by_sample.max()
    if is_mixed.any():
        raise InputError(
            f"The sample {samples.names[is_mixed.idxmax()]!r} has several values of {key!r}. Name "
            "a column with one value per sample, or several columns that together identify "
            "samples.",
            parameter=parameter,
        )
    return pd.Series(np.array(levels.names, object)[codes], list(samples.names), name=key)


def _parse_covariate(obs: pd.DataFrame, samples: Groups, key: str) -> pd.Series:
    sample_values = _get_sample_values(obs, samples, key, "covariates")
    return _convert_if_continuous(sample_values, obs, samples, is_covariate=True)


def _convert_if_continuous(
    sample_values: pd.Series, obs: pd.DataFrame, samples: Groups, *, is_covariate: bool
) -> pd.Series:
    """Replace the strings in `sample_values` by floats if their column of `obs` is continuous."""
    _, first_cells = np.unique(samples.codes, return_index=True)
    raw_values = obs[sample_values.name].iloc[first_cells]
    numbers = parse_continuous_covariate(raw_values, is_covariate=is_covariate)
    return sample_values if numbers is None else numbers.set_axis(sample_values.index)


def _compute_batch_fractions(samples: Groups, batches: Groups) -> pd.DataFrame:
    """Compute the fraction of each sample's cells in each batch, as samples × batches."""
    counts = np.zeros((len(samples), len(batches)))
    np.add.at(counts, (samples.codes, batches.codes), 1)
    return pd.DataFrame(counts / samples.sizes[:, None], list(samples.names), list(batches.names))


def _find_sample_batches(batches: dict[str, Groups], samples: Groups) -> dict[str, pd.Series]:
    """Find each sample's batch, for the columns in which no sample spans several batches."""
    sample_batches = {}
    for key in batches:
        fractions = _compute_batch_fractions(samples, batches[key])
        if fractions.max(axis=1).min() == 1:
            sample_batches[key] = fractions.idxmax(axis=1)
    return sample_batches

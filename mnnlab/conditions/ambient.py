"""Detection of differential expression that ambient RNA would explain.

A droplet also contains RNA from lysed cells. The contamination of one group by a source group is
estimated from the markers of that source. If they all rise with the condition, so does the rest of
the source's RNA. Ambient RNA reaches every cell type, so the other groups of the same samples must
show the change too.
"""

import numpy as np
import pandas as pd

from mnnlab.conditions.design_matrix import Model

_MAX_SOURCES = 30
_MAX_SOURCE_MARKERS = 15
_MIN_SOURCE_MARKERS = 3
# A source marker's expression in the tested group, divided by its expression in the source.
_MAX_EXPRESSION_RATIO = 0.35
# A gene is ambient if the source explains this fraction of its change, at this quantile of the
# markers' estimates.
_MIN_EXPLAINED_FRACTION = 0.4
_MARKER_QUANTILE = 0.2
# RNA with a gene at the group's own level cannot change that gene. Without this limit, two clusters
# of one cell type would each explain the response of the other.
_MIN_SOURCE_ENRICHMENT = 2
# With fewer counts, a source's profile in one sample is shrunk towards its pooled profile.
_PRIOR_COUNTS = 10_000
_Z_SCORE = 1.645  # of a one-sided test at 5%


def find_ambient_sources(
    counts_by_group: dict[str, pd.DataFrame],
    cell_counts: pd.DataFrame,
    group: str,
    genes: pd.Index,
    model: Model,
) -> pd.Series:
    """Find the source group of each of `genes` whose change in `group` ambient RNA explains.

    `counts_by_group` has each group's pseudobulk counts, as samples × genes, and `cell_counts` has
    the numbers of cells, as samples × groups.
    """
    if genes.empty:
        return pd.Series([], dtype=str)
    sources = _match_source_markers(counts_by_group, group, genes, model)
    if sources.empty:
        return sources
    return sources[~_is_group_specific(counts_by_group, cell_counts, group, sources, model)]


def _match_source_markers(
    counts_by_group: dict[str, pd.DataFrame], group: str, genes: pd.Index, model: Model
) -> pd.Series:
    """Find the source of each of `genes` whose change the markers of that source predict."""
    samples = model.matrix.index
    counts = counts_by_group[group].loc[samples].to_numpy(float)
    profiles = counts / counts.sum(axis=1, keepdims=True)
    gene_totals = counts.sum(axis=0)
    pooled_profile = gene_totals / gene_totals.sum()
    upper_bounds = (gene_totals + 2 * np.sqrt(gene_totals) + 3) / gene_totals.sum()
    gene_indices = counts_by_group[group].columns.get_indexer(genes)
    effect_weights = np.linalg.pinv(model.matrix)[-1]
    scaled_weights = effect_weights * _compute_profile_scales(counts)
    observed_changes = scaled_weights @ profiles[:, gene_indices]

    explained_by_source = {}
    for source, abundance in _rank_sources(counts_by_group, group).items():
        source_counts = counts_by_group[source].reindex(samples, fill_value=0)
        source_profiles, pooled_source_profile = _estimate_profiles(source_counts)
        ratios = upper_bounds / pooled_source_profile.clip(min=1e-12)
        n_markers = min(_MAX_SOURCE_MARKERS, (ratios < _MAX_EXPRESSION_RATIO).sum())
        if n_markers < _MIN_SOURCE_MARKERS:
            continue
        markers = np.argsort(ratios)[:n_markers]
        contamination = (profiles[:, markers] / source_profiles[:, markers]).T
        # A rare source cannot contaminate this much. Its markers are then also expressed by a
        # related cell type, and change with that type's own expression.
        if abs(np.median(contamination @ effect_weights)) < 2 * abundance:
            # Ambient RNA also displaces the group's own RNA from the profile.
            excess = source_profiles[:, gene_indices] - pooled_profile[gene_indices]
            expected_changes = (contamination * scaled_weights) @ excess
            fractions = expected_changes / np.where(observed_changes == 0, np.inf, observed_changes)
            is_enriched = pooled_source_profile > _MIN_SOURCE_ENRICHMENT * pooled_profile
            fractions *= is_enriched[gene_indices]
            explained_by_source[source] = np.quantile(fractions, _MARKER_QUANTILE, axis=0)

    explained = pd.DataFrame(explained_by_source, genes)
    explained = explained[(explained > _MIN_EXPLAINED_FRACTION).any(axis=1)]
    return explained.idxmax(axis=1) if len(explained) else pd.Series([], dtype=str)


def _is_group_specific(
    counts_by_group: dict[str, pd.DataFrame],
    cell_counts: pd.DataFrame,
    group: str,
    sources: pd.Series,
    model: Model,
) -> np.ndarray:
    """Flag the genes of `sources.index` whose change in `group` the other groups do not share.

    For each gene, the control groups are pooled: all but `group`, the gene's source, and those
    that express it more highly than `group`. Their change must be too small whether ambient RNA is
    a fixed number of counts per cell or a fixed fraction of a cell's counts.
    """
    samples = model.matrix.index
    names = np.array(list(counts_by_group))
    index = list(counts_by_group).index(group)
    tables = counts_by_group.values()
    # `counts` is groups × samples × genes. Both exposures are groups × samples.
    counts = np.array([table[sources.index].reindex(samples, fill_value=0) for table in tables])
    depths = np.array([table.sum(axis=1).reindex(samples, fill_value=0) for table in tables])
    cells = cell_counts.loc[samples, names].to_numpy().T
    profiles = counts[index] / depths[index, :, None]
    # The second exposure is the depth that each group would have with the cell size of `group`.
    exposures = [depths, cells * depths[index] / cells[index]]

    totals = counts.sum(axis=1)
    is_control = totals - _Z_SCORE * np.sqrt(totals) <= np.maximum(*exposures) @ profiles
    is_control &= (names[:, None] != sources.to_numpy(str)) & (names[:, None] != group)
    control_counts = np.einsum("tsg,tg->sg", counts, is_control)

    scales = _compute_profile_scales(counts_by_group[group].loc[samples].to_numpy())[:, None]
    is_specific = np.ones(len(sources), bool)
    for exposure in exposures:
        control_exposures = (exposure.T @ is_control).clip(min=1) / scales
        is_specific &= _is_change_smaller(
            control_counts, control_exposures, profiles * scales, model
        )
    return is_specific


def _is_change_smaller(
    counts: np.ndarray, exposures: np.ndarray, profiles: np.ndarray, model: Model
) -> np.ndarray:
    """Test whether `counts / exposures` changes by too small a fraction of `profiles`' change.

    All three are samples × genes. A sample without exposure has a variance that fails the test.
    """
    matrix = model.matrix.to_numpy()
    projection = np.linalg.pinv(matrix)
    effect_weights = projection[-1]
    deficits = _MIN_EXPLAINED_FRACTION * profiles - counts / exposures
    residuals = deficits - matrix @ projection @ deficits
    residual_variances = np.square(residuals).sum(axis=0) / model.residual_df
    poisson_variances = (counts + 1) / np.square(exposures)
    variances = np.square(effect_weights) @ np.maximum(residual_variances, poisson_variances)
    signs = np.sign(effect_weights @ profiles)
    return signs * (effect_weights @ deficits) > _Z_SCORE * np.sqrt(variances)


def _compute_profile_scales(counts: np.ndarray) -> np.ndarray:
    """Compute each sample's factor from fractions of its `counts` to DESeq2's normalized counts.

    A few strongly induced genes lower the fractions of all others, which can cancel a real change.
    """
    from pydeseq2.preprocessing import deseq2_norm

    _, size_factors = deseq2_norm(counts)
    return counts.sum(axis=1) / size_factors


def _rank_sources(counts_by_group: dict[str, pd.DataFrame], group: str) -> pd.Series:
    """Return the fraction of all counts in each of the largest groups other than `group`."""
    totals = pd.Series({name: counts.to_numpy().sum() for name, counts in counts_by_group.items()})
    return (totals / totals.sum()).drop(group).nlargest(_MAX_SOURCES)


def _estimate_profiles(counts: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each gene's fraction of `counts`, per sample and pooled over samples."""
    values = counts.to_numpy(float)
    pooled_profile = values.sum(axis=0) / max(values.sum(), 1)
    shrunk_counts = values + _PRIOR_COUNTS * pooled_profile
    return shrunk_counts / shrunk_counts.sum(axis=1, keepdims=True).clip(min=1), pooled_profile

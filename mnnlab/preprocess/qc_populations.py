"""Detection of populations whose atypical QC metrics are biology, not damage.

A damaged cell or an empty droplet holds a part of the RNA of intact cells, and a doublet holds a
mixture. So a population is distinct if it has markers: genes of which it has more molecules per
cell, and a larger fraction, than each population of its sample that it could derive from.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

from mnnlab.core.sampling import sample_groups
from mnnlab.data.expression import Expression, compute_row_totals
from mnnlab.data.groups import Groups
from mnnlab.data.sparse import replace_values, select_columns
from mnnlab.io.cache import CacheDirectory
from mnnlab.preprocess.qc_clusters import cluster_cells
from mnnlab.preprocess.qc_mads import compute_deviations, encode_populations

_MIN_CELLS = 30
_MAX_TYPICAL_MADS = 2
_MIN_SOURCE_MADS = 3  # by which an atypical population must be less extreme, to be a source
_MAX_PROFILE_CELLS = 100
_MIN_MARKERS = 3
_MIN_FOLD_CHANGE = 2
_MIN_DETECTION_RATE = 0.15
_MIN_DETECTED_CELLS = 7
_STANDARD_ERRORS = 2
_PSEUDOCOUNT = 0.05
_MIN_MEMBER_EXPRESSION = 0.25  # of the markers, relative to the population's mean
# Damage enriches these: mitochondrial pseudogenes, nuclear RNAs and the stress response.
_DAMAGE_GENE_PATTERN = (
    r"(?i)(?:.*[-_])?(?:MTRNR2L\d+|MT(?:ND|CO|ATP|CYB)\w*P\d+|MALAT1|NEAT1|Gm42418|Gm26917|Lars2"
    r"|AY036118|FOSB?|JUN[BD]?|ATF3|EGR1|DUSP1|IER[23]|ZFP36|HSP\w+|DNAJ[AB]1)"
)


class _Profiles(NamedTuple):
    """The expression of each population, in arrays with a row for each."""

    means: np.ndarray  # counts per cell, with the samples scaled to equal depth
    n_detected: np.ndarray
    n_cells: np.ndarray
    depths: np.ndarray  # the mean of the non-mitochondrial total, on the scale of `means`

    def compute_lower_bounds(self, codes: np.ndarray | int, n_errors: float) -> np.ndarray:
        """Subtract `n_errors` standard errors, estimated from the detecting cells, from `means`."""
        relative_errors = 1 / np.sqrt(self.n_detected[codes].clip(min=1))
        return self.means[codes] * (1 - n_errors * relative_errors)


def find_distinct_populations(
    expression: Expression,
    batches: Groups,
    metrics: pd.DataFrame,
    is_mitochondrial: np.ndarray,
    device: torch.device,
    cache: CacheDirectory,
) -> pd.DataFrame:
    """Add each cell's `cluster` to `metrics`, and whether it belongs to a `distinct` population."""
    if len(metrics) < _MIN_CELLS:
        return metrics.assign(cluster=pd.Categorical(["1"] * len(metrics)), distinct=False)
    deviations = compute_deviations(metrics)
    if "mito" in deviations:
        deviations["mito"] = deviations["mito"].clip(lower=0)
    clusters = cluster_cells(expression, batches, deviations.to_numpy(), device, cache)
    codes = encode_populations(clusters.codes, batches.codes)
    is_damage_gene = is_mitochondrial | expression.symbols.str.fullmatch(_DAMAGE_GENE_PATTERN)
    reader = _CountReader(
        expression, clusters.genes[~is_damage_gene[clusters.genes]], metrics, batches
    )
    profiles = reader.compute_profiles(codes)

    marker_weights = np.zeros_like(profiles.means)
    count_weights = np.zeros(len(marker_weights))
    medians = deviations.groupby(codes).median()
    for code, sources in _find_sources(medians, codes, batches.codes).items():
        markers = _find_markers(profiles, code, sources)
        if len(markers) >= _MIN_MARKERS:
            mean_fractions = profiles.means[code, markers] / profiles.depths[code]
            marker_weights[code, markers] = 1 / (len(markers) * mean_fractions)
            count_weights[code] = 1 / mean_fractions.sum()
    # Empty droplets can share a cluster with a shallow cell type, but lack its markers. Each cell
    # gets a pseudocount of one, since weak markers are often absent by chance.
    marker_sums = reader.compute_weighted_sums(codes, marker_weights) + count_weights[codes]
    return metrics.assign(
        cluster=pd.Categorical.from_codes(clusters.codes, pd.Index(clusters.names)),
        distinct=marker_sums >= _MIN_MEMBER_EXPRESSION * reader.depths,
    )


def _find_sources(
    medians: pd.DataFrame, codes: np.ndarray, sample_codes: np.ndarray
) -> dict[int, np.ndarray]:
    """Map each atypical population to the populations that it could derive from.

    `medians` holds each population's QC metrics, in MADs. A source shares a sample with the
    population, and is typical, or else clearly less extreme in some metric and no more damaged.
    """
    values = medians.to_numpy()
    is_mito = medians.columns == "mito"
    is_extreme = np.abs(values) > _MAX_TYPICAL_MADS
    is_typical = ~is_extreme.any(axis=1)
    damage = np.where(is_mito, values, -values).max(axis=1)
    # Depth varies severalfold within a shallow type such as platelets, so it shows no damage there.
    is_shallow = (values < -_MAX_TYPICAL_MADS).any(axis=1)
    is_informative = is_mito | ~is_shallow[:, None]
    is_in_sample = np.zeros((len(values), sample_codes.max() + 1), bool)
    is_in_sample[codes, sample_codes] = True
    sources = {}
    for code in np.flatnonzero(~is_typical).tolist():
        gaps = np.sign(values[code]) * (values[code] - values)
        is_less_extreme = ((gaps > _MIN_SOURCE_MADS) & is_extreme[code] & is_informative).any(
            axis=1
        )
        is_intact = damage <= max(damage[code], _MAX_TYPICAL_MADS)
        shares_sample = is_in_sample[:, is_in_sample[code]].any(axis=1)
        sources[code] = np.flatnonzero(shares_sample & (is_typical | is_less_extreme & is_intact))
    return sources


def _find_markers(profiles: _Profiles, code: int, sources: np.ndarray) -> np.ndarray:
    """Find the genes that population `code` expresses more than any of `sources` could explain."""
    # Discounting the sources by one standard error keeps a stray cell from hiding a marker.
    source_means = profiles.compute_lower_bounds(sources, 1) + _PSEUDOCOUNT
    # A marker exceeds a source in molecules per cell, and by a factor as a fraction of the RNA.
    scales = (_MIN_FOLD_CHANGE * profiles.depths[code] / profiles.depths[sources]).clip(min=1)
    explained_means = (source_means * scales[:, None]).max(axis=0, initial=0)
    is_enriched = profiles.compute_lower_bounds(code, _STANDARD_ERRORS) > explained_means
    min_detected = max(_MIN_DETECTION_RATE * profiles.n_cells[code], _MIN_DETECTED_CELLS)
    return np.flatnonzero(is_enriched & (profiles.n_detected[code] >= min_detected))


class _CountReader:
    """Reads the columns `genes` as counts, with all samples scaled to one median depth."""

    def __init__(
        self, expression: Expression, genes: np.ndarray, metrics: pd.DataFrame, batches: Groups
    ):
        self._expression = expression
        self._genes = genes
        # Log-normalized values have lost their totals, which detected genes then stand in for.
        totals = metrics["counts" if "counts" in metrics else "genes"].clip(lower=1)
        sample_medians = totals.groupby(batches.codes).transform("median")
        self._totals = (totals * totals.median() / sample_medians).to_numpy()
        cytosolic_fractions = 1 - np.asarray(metrics.get("mito", 0)) / 100
        self.depths = (self._totals * cytosolic_fractions).clip(min=1)

    def compute_profiles(self, codes: np.ndarray) -> _Profiles:
        """Average a subsample of the cells of each code."""
        n_codes = codes.max() + 1
        rows = sample_groups(codes, np.full(n_codes, _MAX_PROFILE_CELLS), np.random.default_rng(0))
        sums = np.zeros((n_codes, len(self._genes)), np.float32)
        n_detected = np.zeros_like(sums)
        for counts, chunk_rows in self._expression.map_chunks(
            lambda chunk, rows: (self._select_counts(chunk, rows), rows), "Finding markers", rows
        ):
            indices = (np.repeat(codes[chunk_rows], np.diff(counts.indptr)), counts.indices)
            np.add.at(sums, indices, counts.data)
            np.add.at(n_detected, indices, np.sign(counts.data))
        n_cells = np.bincount(codes[rows])
        depths = np.bincount(codes[rows], self.depths[rows]) / n_cells
        return _Profiles(sums / n_cells[:, None], n_detected, n_cells, depths)

    def compute_weighted_sums(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sum each cell's counts, weighted by its code's row of `weights`."""
        sums = np.zeros(len(codes))

        def process_chunk(chunk: sp.csr_array, rows: np.ndarray) -> None:
            counts = self._select_counts(chunk, rows)
            counts.data *= weights[np.repeat(codes[rows], np.diff(counts.indptr)), counts.indices]
            sums[rows] = compute_row_totals(counts)

        weighted_rows = np.flatnonzero(weights.any(axis=1)[codes])
        list(self._expression.map_chunks(process_chunk, "Scoring markers", weighted_rows))
        return sums

    def _select_counts(self, chunk: sp.csr_array, rows: np.ndarray) -> sp.csr_array:
        values, _ = self._expression.to_linear_scale(chunk)
        scale_factors = self._totals[rows] / compute_row_totals(values).clip(min=1e-9)
        selected = select_columns(values, self._genes)
        value_factors = np.repeat(scale_factors.astype(np.float32), np.diff(selected.indptr))
        return replace_values(selected, selected.data * value_factors)

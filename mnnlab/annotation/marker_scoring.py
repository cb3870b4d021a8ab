"""The marker genes of each cell type, and their levels of expression in clusters."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mnnlab.annotation.markers import Markers, resolve_markers
from mnnlab.data.cluster_profiles import compute_group_means
from mnnlab.data.expression import Expression
from mnnlab.data.features import find_genes
from mnnlab.errors import InputError, build_unknown_name_error, format_names, warn

_MIN_PEAK_MEAN = 0.6  # a mean log expression at which a marker is clearly expressed
_PSEUDO_CELLS = 3
_BASELINE_QUANTILE = 0.35


class MarkerLevels(NamedTuple):
    """The expression of each type's markers in each cluster, from 0 to 1."""

    positive: dict[str, np.ndarray]
    """For each type, clusters × its positive markers."""
    factors: pd.DataFrame
    """Clusters × types: the penalty for negative markers, or 0 if no positive one is detected."""


@dataclass(frozen=True)
class MarkerGenes:
    """Each type's markers as columns of the expression matrix."""

    columns: dict[str, np.ndarray]
    """The columns of the positive markers, for the types that have any in the data."""
    absent: dict[str, list[str]]
    """The positive markers that the data lacks, for every type."""
    negative_columns: dict[str, np.ndarray] = field(default_factory=dict)
    """The columns of the negative markers, for the types that have any in the data."""
    absent_negative: tuple[str, ...] = ()
    """The negative markers that the data lacks."""
    genes: dict[str, list[str]] = field(default_factory=dict)
    """Every marker as listed, with a trailing minus sign if it is negative."""

    @classmethod
    def from_markers(cls, expression: Expression, markers: Markers) -> MarkerGenes:
        """Read `markers`, and look up each gene in `expression`."""
        if expression.value_type == "scaled":
            raise InputError(
                f"Markers need counts or log-normalised values, but {expression.location} is "
                "scaled. Name another matrix with layer=."
            )
        var = expression.get_var()
        table = resolve_markers(markers, var)
        table["column"] = find_genes(var, table["gene"].tolist())
        is_positive = table["sign"] > 0
        is_present = table["column"] >= 0
        if not (is_positive & is_present).any():
            raise build_unknown_name_error(
                "gene", table["gene"][is_positive].iloc[0], expression.symbols
            )

        def group_columns(row_mask: pd.Series) -> dict[str, np.ndarray]:
            return table[row_mask].groupby("cell_type", sort=False)["column"].unique().to_dict()

        absent: dict[str, list[str]] = {name: [] for name in table["cell_type"].unique()}
        for marker in table[is_positive & ~is_present].itertuples():
            absent[marker.cell_type].append(marker.gene)
        signed_genes = table["gene"].where(is_positive, table["gene"] + "-")
        return cls(
            group_columns(is_positive & is_present),
            absent,
            group_columns(~is_positive & is_present),
            tuple(table["gene"][~is_positive & ~is_present]),
            signed_genes.groupby(table["cell_type"], sort=False).agg(list).to_dict(),
        )

    @property
    def type_names(self) -> list[str]:
        """Every type, in the order of the marker table."""
        return list(self.absent)

    def warn_absent_markers(self) -> None:
        """Warn about markers that the data lacks, and types that have no positive marker left."""
        genes = [gene for type_genes in self.absent.values() for gene in type_genes]
        sentences = []
        if distinct_genes := dict.fromkeys([*genes, *self.absent_negative]):
            sentences.append(f"The data lacks the markers {format_names(distinct_genes, 50)}.")
        if unusable_types := [name for name in self.type_names if name not in self.columns]:
            sentences.append(f"No cluster can be called {format_names(unusable_types)}.")
        if sentences:
            warn(" ".join(sentences))

    def read_values(self, expression: Expression) -> sp.csr_array:
        """Read the log expression of cells × distinct markers, for `compute_levels`."""
        return expression.read_sparse(self._distinct_columns)

    def compute_levels(
        self,
        values: sp.csr_array,
        cluster_codes: np.ndarray,
        min_fraction: float,
        min_mean: float = 0,
    ) -> MarkerLevels:
        """Scale each marker's mean in each cluster between its baseline and its highest cluster.

        `cluster_codes` run from 0 without gaps. A marker is detected if `min_fraction` of a
        cluster's cells express it, with a mean of `min_mean` among them.
        """
        sizes = np.bincount(cluster_codes)
        means = compute_group_means(values, cluster_codes)
        fractions = compute_group_means((values > 0).astype(float), cluster_codes)
        # Shrinkage keeps a tiny cluster, such as one of doublets, from setting a marker's scale.
        peaks = (means * (sizes / (sizes + _PSEUDO_CELLS))[:, None]).max(axis=0)
        # The baseline is ambient RNA. Only half is removed, since all clusters may be one type.
        baselines = np.minimum(np.quantile(means, _BASELINE_QUANTILE, axis=0), peaks) / 2
        levels = ((means - baselines) / (np.maximum(peaks, _MIN_PEAK_MEAN) - baselines)).clip(0, 1)
        is_detected = (fractions >= max(min_fraction, 1e-9)) & (means >= min_mean * fractions)

        distinct_columns = self._distinct_columns
        positive = {}
        factors = {}
        for name, columns in self.columns.items():
            indices = np.searchsorted(distinct_columns, columns)
            positive[name] = levels[:, indices]
            factors[name] = is_detected[:, indices].any(axis=1).astype(float)
            if name in self.negative_columns:
                indices = np.searchsorted(distinct_columns, self.negative_columns[name])
                # Squaring tolerates a negative marker that is merely lower than elsewhere.
                factors[name] *= 1 - np.square(levels[:, indices]).mean(axis=1)
        return MarkerLevels(positive, pd.DataFrame(factors))

    @property
    def _distinct_columns(self) -> np.ndarray:
        return np.unique(np.concatenate([*self.columns.values(), *self.negative_columns.values()]))

    @property
    def present_fractions(self) -> pd.Series:
        """The fraction of each type's positive markers that the data has."""
        sizes = pd.Series({name: len(columns) for name, columns in self.columns.items()})
        return sizes / (sizes + [len(self.absent[name]) for name in self.columns])

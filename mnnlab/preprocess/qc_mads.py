"""Limits in median absolute deviations (MADs), for each sample and each distinct population."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.preprocess.thresholds import QC_TITLES

# If most cells have one value, as `mito` is 0 in nuclei, the MAD is 0 and any other would fail.
_MIN_MAD = {"genes": 0.05, "counts": 0.05, "mito": 1.0}
_MIN_POPULATION_CELLS = 20


class _Distribution(NamedTuple):
    """Each cell's value, and the median and MAD of its group. The MAD has no consistency factor."""

    values: np.ndarray
    medians: np.ndarray
    mads: np.ndarray

    @classmethod
    def from_groups(cls, values: np.ndarray, codes: np.ndarray, min_mad: float) -> _Distribution:
        medians = pd.Series(values).groupby(codes).transform("median").to_numpy()
        mads = pd.Series(np.abs(values - medians)).groupby(codes).transform("median").to_numpy()
        return cls(values, medians, mads.clip(min=min_mad))

    def compute_deviations(self) -> np.ndarray:
        return (self.values - self.medians) / self.mads


def encode_samples(metrics: pd.DataFrame) -> np.ndarray:
    """Return a code for each cell's sample. Without a `batch` column, all cells are one sample."""
    if "batch" not in metrics:
        return np.zeros(len(metrics), int)
    return pd.factorize(metrics["batch"], use_na_sentinel=False)[0]


def encode_populations(cluster_codes: np.ndarray, sample_codes: np.ndarray) -> np.ndarray:
    """Split each cluster by sample. Its parts of few cells are pooled into one population."""
    n_slots = sample_codes.max() + 2
    first_slots = cluster_codes.astype(np.int64) * n_slots
    slots = first_slots + sample_codes + 1
    is_pooled = np.bincount(slots)[slots] < _MIN_POPULATION_CELLS
    return pd.factorize(np.where(is_pooled, first_slots, slots))[0]


def compute_deviations(metrics: pd.DataFrame) -> pd.DataFrame:
    """Compute each metric's signed distance from its sample's median, in MADs."""
    sample_codes = encode_samples(metrics)
    return pd.DataFrame(
        {
            metric: _describe_samples(metrics, metric, sample_codes).compute_deviations()
            for metric in metrics.filter(QC_TITLES)
        }
    )


def compute_mad_limits(metrics: pd.DataFrame, metric: str, bound: str, n_mads: float) -> np.ndarray:
    """Compute each cell's `"min"` or `"max"` `bound` at `n_mads` from its sample's median.

    A cell that is `distinct` gets the limit around its population's median, if that is looser.
    """
    sign = -1 if bound == "min" else 1
    sample_codes = encode_samples(metrics)
    samples = _describe_samples(metrics, metric, sample_codes)
    tolerances = np.full(len(metrics), float(n_mads))
    if "distinct" in metrics and metrics["distinct"].any():
        rows = np.flatnonzero(metrics["distinct"])
        codes = encode_populations(pd.factorize(metrics["cluster"])[0][rows], sample_codes[rows])
        populations = _Distribution.from_groups(samples.compute_deviations()[rows], codes, 1)
        tolerances[rows] = (sign * populations.medians + n_mads * populations.mads).clip(min=n_mads)
    limits = samples.medians + sign * tolerances * samples.mads
    return limits if metric == "mito" else np.expm1(limits)


def _describe_samples(
    metrics: pd.DataFrame, metric: str, sample_codes: np.ndarray
) -> _Distribution:
    values = metrics[metric].to_numpy(float)
    values = values if metric == "mito" else np.log1p(values)
    return _Distribution.from_groups(values, sample_codes, _MIN_MAD[metric])

"""Simulators and public benchmarks."""

from mnnlab.datasets.conditions import simulate_conditions
from mnnlab.datasets.public import pancreas, pbmc
from mnnlab.datasets.simulate import simulate_counts, simulate_gaussian

__all__ = ["pancreas", "pbmc", "simulate_conditions", "simulate_counts", "simulate_gaussian"]

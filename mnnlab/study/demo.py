"""The `mnnlab demo` command. It uses simulated counts, so nothing is downloaded."""

from pathlib import Path

from mnnlab.datasets.simulate import simulate_counts
from mnnlab.methods.registry import METHODS
from mnnlab.study.api import report

_DEMO_METHODS = ("ismnn", "seurat", "smnnet", "mnnet", "harmony")  # the slowest start first


def run_demo(out: str | Path) -> Path:
    """Write reports to `out` for three batches of six types, one of them only in batch 1."""
    composition = [[5, 4, 3, 2, 1, 2], [4, 5, 2, 3, 1, 0], [5, 3, 4, 1, 2, 0]]
    adata = simulate_counts((900, 700, 500), composition=composition)
    methods = [name for name in _DEMO_METHODS if METHODS[name].installed]
    return report(
        adata, name="simulated", batch_key="batch", label_key="cell_type", methods=methods, out=out
    )

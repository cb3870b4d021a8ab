"""The data that is open in the explorer, and the files that it was read from."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

import mnnlab
from mnnlab.annotation.cluster_records import list_clusterings
from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.history import load_steps
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import MAX_BATCHES
from mnnlab.data.runs import RunRecord
from mnnlab.data.text import to_key_list
from mnnlab.explorer.steps import get_thresholds, get_written_key
from mnnlab.io.paths import Paths, expand_paths

# Patterns of column names, in descending order of priority.
BATCH_PATTERNS = (
    "^batch$",
    "batch",
    "^tech|protocol|platform",
    "dataset|study",
    "sample|orig.ident",
    "donor|patient|library",
    "^file$",
)
LABEL_PATTERNS = (
    "^cell.?types?$",
    "cell.?type|cell.?line",
    "annotation|label",
    "^group$|^type$|cluster|leiden|louvain",
)
_ANY_MADS = 5


class Source:
    """A data set as it was opened, with any work that it was saved with, and its states' caches."""

    def __init__(self, data: AnnData | Paths, metadata: Paths | None = None) -> None:
        self.files: list[Path] = []  # empty for an AnnData that was passed in
        self.metadata = [path.absolute() for path in expand_paths(metadata)] if metadata else []
        self.caches: dict[str, dict[str, Any]] = {}
        """One cache for each combination of batch column, protected column and QC thresholds."""
        if isinstance(data, str | Path | list | tuple):
            self.files = [path.absolute() for path in expand_paths(data)]
            data = mnnlab.read(self.files, metadata=self.metadata, backed="auto")
        require_anndata(data)
        self.modification_times = read_modification_times([*self.files, *self.metadata])
        self.adata = make_shallow_copy(data)
        self.qc_metrics = mnnlab.quality(self.adata)
        self._outlier_metrics: dict[object, pd.DataFrame] = {}

        steps = load_steps(self.adata)
        self.n_steps = len(steps)
        self.applied_thresholds = get_thresholds(steps)
        """Those by which cells were removed before the data was opened."""
        self.n_removed_cells = sum(
            (step.cells_before or 0) - (step.cells_after or 0)
            for step in steps
            if step.name == "filter_cells"
        )
        self._derived_columns = {get_written_key(step) for step in steps}
        self._derived_columns |= {item.lineage_key for item in list_clusterings(self.adata)}
        max_groups = min(MAX_BATCHES, self.adata.n_obs / 2)
        self.grouping_columns = [
            name for name, column in self.adata.obs.items() if 2 <= column.nunique() <= max_groups
        ]

        runs = list(RunRecord.load_all(self.adata).values())
        self.run_ids = [run.fit.id for run in runs]
        batch_columns = self._get_last_input(runs, "batch_key")
        self.saved_batch_key = (
            batch_columns if len(batch_columns) > 1 else _get_first(batch_columns)
        )
        self.saved_label_key = _get_first(self._get_last_input(runs, "label_key"))
        self.saved_protect_key = _get_first(self._get_last_input(runs, "protect_key"))

    def _get_last_input(self, runs: list[RunRecord], name: str) -> tuple[str, ...]:
        """Return the columns that the latest of `runs` to have the input `name` read."""
        for run in reversed(runs):
            columns = tuple(to_key_list(getattr(run.inputs, name)))
            if columns and set(columns) <= set(self.adata.obs):
                return columns
        return ()

    def get_outlier_metrics(self, batch_key: str | tuple[str, ...] | None) -> pd.DataFrame:
        """Return the QC metrics with the columns that `mads` needs, whatever its value."""
        if batch_key not in self._outlier_metrics:
            metrics = mnnlab.quality(self.adata, batch_key=batch_key, mads=_ANY_MADS)
            self._outlier_metrics[batch_key] = metrics
        return self._outlier_metrics[batch_key]

    def guess_column(self, patterns: Sequence[str], excluded: Sequence[str]) -> str | None:
        """Return the grouping column that matches the earliest of `patterns`, if any.

        A column that also matches `excluded` is ambiguous, and is left for the user to select. So
        are the clusters and names that mnnlab wrote.
        """
        columns = [name for name in self.grouping_columns if name not in self._derived_columns]
        for pattern in patterns:
            for name in columns:
                if _has_match(name, [pattern]) and not _has_match(name, excluded):
                    return name
        return None


def _get_first(columns: Sequence[str]) -> str | None:
    return next(iter(columns), None)


def _has_match(name: object, patterns: Sequence[str]) -> bool:
    return any(re.search(pattern, str(name), re.IGNORECASE) for pattern in patterns)


def read_modification_times(paths: list[Path]) -> list[tuple[Path, int]]:
    """Return the modification time of `paths` and of everything under them, to detect changes."""
    entries = (entry for path in paths for entry in (path, *sorted(path.rglob("*"))))
    return [(entry.resolve(), entry.stat().st_mtime_ns) for entry in entries]

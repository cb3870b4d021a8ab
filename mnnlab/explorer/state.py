"""The explorer's settings, and the one AnnData that holds the work done with them.

Runs, clusters and names exist only in that AnnData, and are written only by public calls. Its
history is therefore complete, and a file that is opened again needs no other state.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import pandas as pd
from anndata import AnnData

import mnnlab
from mnnlab import InputError, Result
from mnnlab.annotation.cluster_records import Clustering, get_naming_keys, list_clusterings
from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.history import Step, load_steps, store_step
from mnnlab.data.obs_columns import encode_test_design
from mnnlab.data.runs import RunRecord, get_run_name
from mnnlab.data.text import to_key_list
from mnnlab.errors import format_names
from mnnlab.explorer.source import BATCH_PATTERNS, LABEL_PATTERNS, Source
from mnnlab.explorer.steps import find_last_write, get_group_key, get_markers, get_variant
from mnnlab.io.paths import derive_unique_names
from mnnlab.study.settings import MethodVariant

UNCORRECTED = MethodVariant("uncorrected", {})
# Values of `State.label_key` for labels that the explorer derives.
FROM_MARKERS = "(from markers)"
FROM_NAMES = "(cluster names)"
MARKER_LABEL_COLUMN = "marker_label"


def suppress_warnings() -> warnings.catch_warnings[None]:
    """Ignore `MnnlabWarning`, for calls whose warnings the panels report themselves."""
    return warnings.catch_warnings(action="ignore", category=mnnlab.MnnlabWarning)


@dataclass(frozen=True)
class State:
    """The explorer's settings. It is immutable, so a running job keeps those it started with.

    States that differ only in `label_key` share an analysis: one AnnData and one cache.
    """

    source: Source
    batch_key: str | tuple[str, ...] | None
    label_key: str | None
    """A column of `obs`, `FROM_MARKERS` or `FROM_NAMES`."""
    protect_key: str | None = None
    qc: dict[str, Any] = field(default_factory=dict)
    """The thresholds to apply, beyond `Source.applied_thresholds`."""

    @classmethod
    def from_source(
        cls, source: Source, batch_key: str | None = None, label_key: str | None = None
    ) -> State:
        """Create the initial state. A key that is `None` is that of the saved runs, or a guess."""
        batch_column = (
            batch_key
            or source.saved_batch_key
            or source.guess_column(BATCH_PATTERNS, excluded=LABEL_PATTERNS)
        )
        label_column = (
            label_key
            or source.saved_label_key
            or source.guess_column(LABEL_PATTERNS, excluded=BATCH_PATTERNS)
        )
        if batch_column == label_column:  # a guess must not repeat the other key
            batch_column = batch_key or source.saved_batch_key
            label_column = label_key
        state = cls(source, batch_column, label_column, source.saved_protect_key)
        if state.names_key and label_column in (None, state.names_key):
            return replace(state, label_key=FROM_NAMES)
        if label_column in (None, MARKER_LABEL_COLUMN) and state.label_markers:
            return replace(state, label_key=FROM_MARKERS)
        return state

    @property
    def cache(self) -> dict[str, Any]:
        """The AnnData of this analysis, and the tables and figures computed from it."""
        settings = (self.batch_key, self.protect_key, self.qc)
        return self.source.caches.setdefault(repr(settings), {})

    def get_or_compute[Value](self, compute: Callable[[], Value], *cache_key: object) -> Value:
        """Return the value cached under `cache_key`, calling `compute` if there is none."""
        if repr(cache_key) not in self.cache:
            self.store_cached(compute(), *cache_key)
        return self.get_cached(*cache_key)

    def get_cached(self, *cache_key: object) -> Any:
        """Return the value cached under `cache_key`, or `None`."""
        return self.cache.get(repr(cache_key))

    def store_cached(self, value: object, *cache_key: object) -> None:
        self.cache[repr(cache_key)] = value

    def release_cells(self) -> None:
        """Free the filtered copy of the cells, unless it holds runs."""
        if not self.runs:
            self.store_cached(None, "adata")

    @property
    def qc_table(self) -> pd.DataFrame:
        """The output of `mnnlab.quality` with the current thresholds."""
        return self.get_or_compute(self._compute_qc_table, "qc_table")

    def _compute_qc_table(self) -> pd.DataFrame:
        data: AnnData | pd.DataFrame = self.source.qc_metrics
        if "doublets" in self.qc:  # the scores depend on which cells pass the other thresholds
            data = self.source.adata
        elif "mads" in self.qc:
            data = self.source.get_outlier_metrics(self.batch_key)
        elif self.batch_key:
            batches = encode_test_design(self.source.adata.obs, self.batch_key, None).batches
            data = self.source.qc_metrics.assign(batch=batches.to_categorical())
        return mnnlab.quality(data, batch_key=self.batch_key, **self.qc)

    @property
    def adata(self) -> AnnData:
        """The cells that pass QC, with all work on them. Use `edit_adata` to change it."""
        if self.get_cached("adata") is None:
            adata = make_shallow_copy(self.source.adata)
            if self.qc:
                adata = mnnlab.filter_cells(adata, by=self.qc_table)
            self.store_cached(adata, "adata")
        return self.get_cached("adata")

    @contextmanager
    def edit_adata(self) -> Iterator[AnnData]:
        """Yield a shallow copy of `adata`, which replaces it unless the block raises.

        Panels never draw a partial change, and Stop or an error leaves none.
        """
        adata = make_shallow_copy(self.adata)
        with suppress_warnings():
            yield adata
        self.store_cached(adata, "adata")

    @property
    def _has_saved_settings(self) -> bool:
        """Whether the work that the source came with was done with these settings."""
        source = self.source
        settings = (self.batch_key, self.protect_key, self.qc)
        return settings == (source.saved_batch_key, source.saved_protect_key, {})

    @property
    def _worked_adata(self) -> AnnData:
        """`adata` if it has been built, and otherwise the source. It never filters."""
        adata = self.get_cached("adata")
        return self.source.adata if adata is None else adata

    @property
    def steps(self) -> list[Step]:
        """The history of the work that belongs to these settings."""
        first_index = 0 if self._has_saved_settings else self.source.n_steps
        return load_steps(self._worked_adata)[first_index:]

    @property
    def runs(self) -> dict[str, Result]:
        """The runs that belong to these settings, by title, starting with the baseline."""
        hidden_ids = [] if self._has_saved_settings else self.source.run_ids
        records = RunRecord.load_all(self._worked_adata).values()
        return {
            get_run_name(record.key): Result(self.adata, record.key)
            for record in sorted(records, key=lambda record: record.method != UNCORRECTED.method)
            if record.fit.id not in hidden_ids
        }

    @property
    def clusterings(self) -> list[Clustering]:
        """The clusters and subclusters of `runs`, oldest first."""
        written_keys = {
            step.arguments["key_added"] for step in self.steps if step.name == "cluster"
        }
        run_keys = {result.key for result in self.runs.values()}
        return [
            clustering
            for clustering in list_clusterings(self._worked_adata)
            if clustering.key in written_keys and clustering.run_key in run_keys
        ]

    @property
    def names_key(self) -> str | None:
        """The column with the table of names: that of the clusters that were named last."""
        names_keys = {clustering.names_key for clustering in self.clusterings}
        for step in reversed(self.steps):
            if (keys := get_naming_keys(step)) and keys[1] in names_keys:
                return keys[1]
        return None

    @property
    def label_markers(self) -> dict[str, list[str]]:
        """The markers that `MARKER_LABEL_COLUMN` was assigned from. Empty if there is none."""
        steps = load_steps(self._worked_adata)
        return get_markers([step for step in steps if step.name == "harmonise_labels"])

    @property
    def label_column(self) -> str | None:
        """The column of `adata.obs` that `label_key` stands for, if these cells have it."""
        if self.label_key == FROM_NAMES:
            return self.names_key
        if self.label_key == FROM_MARKERS:
            return MARKER_LABEL_COLUMN if self.label_markers else None
        return self.label_key

    @property
    def design_keys(self) -> dict[str, Any]:
        """The `batch_key` and `label_key` arguments for calls on `adata`."""
        if self.batch_key is None:
            raise InputError("Choose the batch column first, on the Data tab.")
        return {"batch_key": self.batch_key, "label_key": self.label_column}

    @property
    def group_keys(self) -> list[str]:
        """The columns of `adata.obs` with names, labels or clusters, in order of preference."""
        cluster_keys = [get_group_key(item) for item in reversed(self.clusterings)]
        return list(dict.fromkeys(filter(None, [self.names_key, self.label_column, *cluster_keys])))

    def hash_column(self, column: str | None) -> int | None:
        """Hash the values of an `obs` column, for the cache key of what is computed from it."""
        if column is None:
            return None
        if pd.api.types.is_float_dtype(self.adata.obs[column]):  # a category for each cell is slow
            return hash((column, self.adata.obs[column].to_numpy(float).tobytes()))
        values = pd.Categorical(self.adata.obs[column])
        return hash((column, tuple(values.categories), values.codes.tobytes()))

    @property
    def description(self) -> str:
        """The settings, as text for the user."""
        phrases = [
            format_names(derive_unique_names(self.source.files), 2) or "data from the notebook",
            f"batches in {self.batch_key!r}",
            f"labels from {self.label_key!r}" if self.label_column else "no labels",
        ]
        if self.protect_key:
            phrases.append(f"protecting {self.protect_key}")
        thresholds = [f"{name.replace('_', ' ')} {value}" for name, value in self.qc.items()]
        return ", ".join(phrases + (thresholds or ["all cells"]))

    def assign_labels(self, markers: dict[str, list[str]]) -> None:
        """Write `MARKER_LABEL_COLUMN`, and add the step of its table to the history."""
        with self.edit_adata() as adata:
            batch_key = self.design_keys["batch_key"]
            labels = mnnlab.harmonise_labels(adata, batch_key=batch_key, markers=markers)
            if labels.isna().all():
                raise InputError(f"No cluster matches the markers of {format_names(markers)}.")
            adata.obs[MARKER_LABEL_COLUMN] = labels.array
            (step,) = load_steps(labels)
            step.details["key_added"] = MARKER_LABEL_COLUMN
            store_step(adata, step)

    def has_current_labels(self, result: Result) -> bool:
        """Return whether `result` is unsupervised, or was given the labels as they are now."""
        label_key = result.run.inputs.label_key
        if label_key is None:
            return True
        steps = self.steps
        is_unchanged = find_last_write(steps, label_key) <= find_last_write(steps, result.key)
        return label_key == self.label_column and is_unchanged

    def run_variant(self, variant: MethodVariant) -> str:
        """Run the uncorrected baseline and `variant`, unless they exist. Return the run's title."""
        if title := self._find_run(variant):
            return title
        pending = [variant] if self._find_run(UNCORRECTED) else [UNCORRECTED, variant]
        with self.edit_adata() as adata:
            keys = [self._integrate_variant(adata, item).key for item in pending]
            mnnlab.umap(adata, key=keys, key_added=None)
        return get_run_name(keys[-1])

    def _find_run(self, variant: MethodVariant) -> str | None:
        protect_key = None if variant == UNCORRECTED else self.protect_key
        for title, result in self.runs.items():
            inputs = result.run.inputs
            is_same_design = to_key_list(inputs.batch_key) == to_key_list(self.batch_key)
            is_same_design &= inputs.protect_key == protect_key
            if (
                is_same_design
                and get_variant(result) == variant
                and self.has_current_labels(result)
            ):
                return title
        return None

    def _integrate_variant(self, adata: AnnData, variant: MethodVariant) -> Result:
        # A run with other labels keeps its title, since clusters may have been made from it.
        titles = (variant.title if n == 1 else f"{variant.title} {n}" for n in count(1))
        title = next(title for title in titles if title not in self.runs)
        design_keys = self.design_keys
        if not mnnlab.METHODS[variant.method].supervised:
            design_keys["label_key"] = None
        return mnnlab.integrate(
            adata,
            method=variant.method,
            key_added=f"X_{title}",
            protect_key=None if variant == UNCORRECTED else self.protect_key,
            **design_keys,
            **variant.options,
        )

    def get_cell_metrics(self, result: Result) -> pd.DataFrame:
        """Return the output of `measure_cells`, cached so that recoloring computes nothing."""
        return self.get_or_compute(lambda: mnnlab.measure_cells(result), "cell_metrics", result.key)

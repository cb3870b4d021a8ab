"""The Data tab: the input files, the batch and label columns, and the QC thresholds."""

import math
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import pandas as pd

import mnnlab
from mnnlab import InputError, pl, show
from mnnlab.explorer.controls import (
    FULL_LABEL_STYLE,
    build_dropdown_options,
    create_dropdown,
    create_path_field,
    list_files,
    parse_paths,
)
from mnnlab.explorer.panel import App, Panel, render_html
from mnnlab.explorer.script import ADATA, format_call
from mnnlab.explorer.source import Source, read_modification_times
from mnnlab.explorer.state import FROM_MARKERS, FROM_NAMES, State
from mnnlab.io.paths import find_unused_path, resolve_paths
from mnnlab.preprocess.thresholds import QC_TITLES
from mnnlab.show.markup import Html

_DATA_SUFFIXES = {".h5ad", ".zarr", ".h5", ".loom", ".rds", ".csv", ".tsv", ".gz", ".xlsx"}


class DataPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.path = create_path_field("Data", "A file, or batches as a.h5; b.h5 or *.h5")
        self.metadata = create_path_field("Metadata", "Optional table")
        self.open = self.create_button("Open", self._open_files)
        self.batch = create_dropdown("Batch column")
        self.label = create_dropdown("Label column")
        self.protect = create_dropdown("Protect")
        self.sliders = {
            metric: widgets.IntRangeSlider(
                description=title,
                continuous_update=False,
                style={"description_width": "170px"},
                layout={"width": "620px"},
            )
            for metric, title in QC_TITLES.items()
        }
        self.mads = widgets.BoundedFloatText(
            0,
            max=20,
            description="Outliers in each batch, in MADs (0 is off)",
            style=FULL_LABEL_STYLE,
            layout={"width": "350px"},
        )
        self.doublets = widgets.Checkbox(
            description="Remove doublets", indent=False, layout={"width": "auto"}
        )
        self.save = self.create_button("Save the QC table", self._save_qc_table)
        dropdowns = [self.batch, self.label, self.protect]
        self.widget = widgets.VBox(
            [
                self.create_row(self.path, self.metadata, self.open),
                self.create_row(*dropdowns),
                *map(self.create_row, self.sliders.values()),
                self.create_row(self.mads, self.doublets),
                self.create_row(self.save),
                self.output,
            ]
        )
        controls = [*dropdowns, *self.sliders.values(), self.mads, self.doublets]
        self.worker.locked_controls += controls
        self.watch_controls(controls, self._apply_settings)

    def render_contents(self, state: State) -> list[Any]:
        file_names = list_files(_DATA_SUFFIXES)
        self.path.options = file_names
        self.metadata.options = file_names
        self._update_dropdowns(state)
        self._update_thresholds(state)
        qc_table = state.qc_table
        summary = (
            f"{qc_table['passed'].sum():,} of {len(qc_table):,} cells are kept. "
            f"There are {state.source.adata.n_vars:,} genes."
        )
        if n_removed := state.source.n_removed_cells:
            summary += f" QC had removed {n_removed:,} more cells before this data was opened."
        return [
            summary,
            state.get_or_compute(lambda: _render_qc_summary(qc_table), "qc_summary"),
        ]

    def list_statements(self, state: State) -> list[str]:
        if "genes" not in state.qc_table:
            return []
        figure = "quality_figure = mnnlab.pl.quality(quality)"
        if state.qc:  # the history has assigned `quality`
            return [figure]
        return [f"quality = {format_call('quality', ADATA, batch_key=state.batch_key)}", figure]

    def _update_dropdowns(self, state: State) -> None:
        columns = state.source.grouping_columns
        derived_labels = []
        if state.label_markers:
            derived_labels.append(FROM_MARKERS)
        if state.names_key:
            derived_labels.append(FROM_NAMES)
        _select_column(self.batch, state.batch_key, columns, "(choose one)")
        _select_column(self.label, state.label_key, [*derived_labels, *columns], "(none)")
        _select_column(self.protect, state.protect_key, columns, "(no condition)")

    def _update_thresholds(self, state: State) -> None:
        qc_metrics = state.source.qc_metrics
        thresholds = state.source.applied_thresholds | state.qc
        for metric, slider in self.sliders.items():
            is_available = metric in qc_metrics
            slider.layout.display = "flex" if is_available else "none"
            upper = thresholds.get(f"max_{metric}")
            largest_value = max(qc_metrics[metric].max(), upper or 0) if is_available else 0
            slider.max = math.ceil(largest_value) + 1
            lower = math.floor(thresholds.get(f"min_{metric}", 0))
            slider.value = (lower, slider.max if upper is None else math.ceil(upper))
        self.mads.value = thresholds.get("mads", 0)
        self.doublets.value = "doublets" in thresholds

    def _read_thresholds(self) -> dict[str, Any]:
        """Return the arguments of `mnnlab.quality` for the controls that are not at their ends."""
        thresholds: dict[str, Any] = {}
        for metric, slider in self.sliders.items():
            is_percentage = metric == "mito"
            if slider.lower > 0 and not is_percentage:
                thresholds[f"min_{metric}"] = slider.lower
            if slider.upper < slider.max:
                upper = min(slider.upper, 100) if is_percentage else slider.upper
                thresholds[f"max_{metric}"] = upper
        if self.mads.value:
            thresholds["mads"] = self.mads.value
        if self.doublets.value:
            thresholds["doublets"] = True
        return thresholds

    def _apply_settings(self) -> None:
        previous_state = self.app.state
        thresholds = self._read_thresholds()
        applied_thresholds = previous_state.source.applied_thresholds
        state = replace(
            previous_state,
            batch_key=self.batch.value,
            label_key=self.label.value,
            protect_key=self.protect.value,
            qc={
                name: value
                for name, value in thresholds.items()
                if _is_stricter(name, value, applied_thresholds.get(name))
            },
        )
        if state == previous_state and applied_thresholds:
            self.worker.show_message(
                "The cells that failed this threshold are not in this data. "
                "Open the original files to relax it."
            )
        needs_labels = state.label_key == FROM_MARKERS and not state.label_markers
        markers = previous_state.label_markers if needs_labels else {}
        reads_matrix = {"doublets", "mads"} & state.qc.keys() and state.get_cached(
            "qc_table"
        ) is None

        def switch_state() -> str:
            qc_table = state.qc_table
            if markers:
                state.assign_labels(markers)
            self.app.state = state
            if "doublet" not in qc_table:
                return ""
            return f"{qc_table['doublet'].sum():,} doublets are removed."

        if reads_matrix or markers:
            self.start_job("Quality control", switch_state)
        else:
            self.app.state = state
            self.app.refresh_panels()

    def _save_qc_table(self, state: State) -> str:
        path = find_unused_path(self.app.output_directory / "quality.csv")
        mnnlab.write(state.qc_table, path)
        return f"Wrote {path}"

    def _open_files(self, state: State) -> None:
        """Read the files. If they were open before and are unchanged, restore that state."""
        data_paths = parse_paths(self.path.value)
        if not data_paths:
            raise InputError("Type or pick the path of a data file first.")
        metadata_paths = parse_paths(self.metadata.value)
        all_paths = [*resolve_paths(data_paths)]
        if metadata_paths:
            all_paths += resolve_paths(metadata_paths)
        modification_times = read_modification_times(all_paths)
        for candidate in (state, *reversed(self.app.get_previous_states())):
            if candidate.source.modification_times == modification_times:
                self.app.state = candidate
                return
        self.app.state = State.from_source(Source(data_paths, metadata_paths or None))


def _is_stricter(name: str, value: float, applied_value: float | None) -> bool:
    """Return whether the threshold `name` would remove more cells than it already has."""
    if applied_value is None:
        return True
    return value > applied_value if name.startswith("min_") else value < applied_value


def _select_column(
    dropdown: widgets.Dropdown, selection: object, columns: list[str], empty_label: str
) -> None:
    """List `columns` in `dropdown` and select `selection`, which is appended if it is missing."""
    values = list(dict.fromkeys([None, *columns, selection]))
    dropdown.options = build_dropdown_options(values[1:], empty_label)
    dropdown.index = values.index(selection)


def _render_qc_summary(qc_table: pd.DataFrame) -> Html:
    if "genes" not in qc_table:  # scaled values have no QC metrics
        return Html()
    return Html(render_html([pl.quality(qc_table), show.quality(qc_table)]))

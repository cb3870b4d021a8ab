"""The Markers tab: load or type marker genes, and assign types to each batch's clusters."""

import re
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from mnnlab import InputError, pl
from mnnlab.annotation.markers import convert_to_dict, resolve_markers
from mnnlab.explorer.controls import FULL_LABEL_STYLE, create_path_field, list_files, parse_path
from mnnlab.explorer.panel import App, Panel
from mnnlab.explorer.script import ADATA, format_call
from mnnlab.explorer.state import FROM_MARKERS, State
from mnnlab.explorer.steps import get_markers
from mnnlab.io.paths import FILE_SUFFIX_PATTERN

_MARKER_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".json", ".yml", ".yaml"}


class LabelsPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.path = create_path_field("Marker file", "A table or workbook of markers")
        self.tissue = widgets.Text(
            description="Tissue", placeholder="Optional", style=FULL_LABEL_STYLE
        )
        self.load = self.create_button("Load", self._load_markers)
        self.markers = widgets.Textarea(
            placeholder="B cell: MS4A1, CD79A\nNK cell: GNLY, CD3E-",
            rows=10,
            layout={"width": "720px"},
        )
        self.selectors.append(self.markers)
        self.assign = self.create_button("Assign types", self._assign_labels)
        help_label = widgets.Label(
            "For labels that need no run, each batch is clustered alone and its clusters are named."
        )
        self.widget = widgets.VBox(
            [
                self.create_row(self.path, self.tissue, self.load),
                self.markers,
                help_label,
                self.create_row(self.assign),
                self.output,
            ]
        )

    def render_contents(self, state: State) -> list[Any]:
        self.path.options = list_files(_MARKER_SUFFIXES)
        if not _has_marker_labels(state):
            return []
        return [
            f"The labels are from {'; '.join(_format_lines(state.label_markers))}.",
            pl.composition(state.adata, **state.design_keys),
        ]

    def list_statements(self, state: State) -> list[str]:
        if not _has_marker_labels(state):
            return []
        return [f"labels_figure = {format_call('pl.composition', ADATA, **state.design_keys)}"]

    def restore_controls(self, state: State) -> None:
        if markers := get_markers(state.steps):
            self.markers.value = "\n".join(_format_lines(markers))

    def _load_markers(self, state: State) -> str:
        if not self.path.value.strip():
            raise InputError("Type or pick the path of a marker file first.")
        tissues = [tissue] if (tissue := self.tissue.value.strip()) else []
        path = parse_path(self.path.value)
        table = resolve_markers(path, state.source.adata.var, tissues=tissues)
        markers = convert_to_dict(table)
        self.markers.value = "\n".join(_format_lines(markers))
        return f"Loaded {len(table):,} markers of {len(markers):,} types. You can edit them below."

    def _assign_labels(self, state: State) -> str:
        markers = parse_markers(self.markers.value)
        if markers != state.label_markers:
            state.assign_labels(markers)
        self.app.state = replace(state, label_key=FROM_MARKERS)
        return "These types are now the labels. Choose a label column to go back."


def _has_marker_labels(state: State) -> bool:
    return state.label_key == FROM_MARKERS and state.label_column is not None


def _format_lines(markers: dict[str, list[str]]) -> list[str]:
    return [f"{cell_type}: {', '.join(genes)}" for cell_type, genes in markers.items()]


def parse_markers(text: str) -> dict[str, list[str]]:
    """Parse lines of `type: gene, gene`, or read a marker table if `text` is its path."""
    if FILE_SUFFIX_PATTERN.search(text.strip()):
        return convert_to_dict(text.strip())
    markers: dict[str, list[str]] = {}
    for line in filter(str.strip, text.splitlines()):
        cell_type, _, genes = line.rpartition(":")
        if not cell_type.strip() or not genes.strip(" ,;"):
            raise InputError(
                f"Cannot read the line {line!r}. Write it like 'B cell: MS4A1, CD79A'."
            )
        markers.setdefault(cell_type.strip(), []).extend(re.findall(r"[^\s,;]+", genes))
    if not markers:
        raise InputError(
            "On Markers, load a file or write a line for each type, like 'B cell: MS4A1, CD79A'."
        )
    return markers

"""The Export tab: buttons that write the current state to files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from mnnlab import show
from mnnlab.explorer import export
from mnnlab.explorer.controls import FULL_LABEL_STYLE
from mnnlab.explorer.panel import App, Panel
from mnnlab.explorer.state import State
from mnnlab.show.markup import render_tag

type Writer = Callable[[State, Path], Path]


class ExportPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.directory = widgets.Text(
            "reports/explorer", description="Folder", style=FULL_LABEL_STYLE
        )
        self.data = self._create_export_button("Save .h5ad", export.write_data)
        self.study = self._create_export_button("Save study.yml", export.write_study)
        self.code = self._create_export_button("Save Python code", self._write_code)
        self.report = self._create_export_button("Write HTML report", export.write_report)
        # JupyterLab opens a link to a file only if the link is in an output area.
        self.links = widgets.Output()
        help_label = widgets.Label(
            "Exports hold the runs, clusters and names made with the current settings. "
            "Open a saved .h5ad file to continue."
        )
        controls = self.create_row(self.directory, self.data, self.study, self.code, self.report)
        self.widget = widgets.VBox([help_label, controls, self.links, self.output])

    def render_contents(self, state: State) -> list[Any]:
        path = state.get_cached(_get_cache_key(state))
        self.links.outputs = ()
        if path is None or path.suffix == ".h5ad":
            return []
        if path.suffix == ".html":
            data = {"text/html": show.reports(path)._repr_html_()}
            self.links.outputs = ({"output_type": "display_data", "data": data, "metadata": {}},)
            return [f"To share the reports, zip {path.parent}."]
        return [render_tag("pre", path.read_text(encoding="utf-8"))]

    def _create_export_button(self, description: str, writer: Writer) -> widgets.Button:
        return self.create_button(description, partial(self._export_state, writer))

    def _write_code(self, state: State, directory: Path) -> Path:
        return export.write_code(state, directory, self.app.list_statements(state))

    def _export_state(self, writer: Writer, state: State) -> str:
        path = writer(state, self.app.output_directory)
        state.store_cached(path, _get_cache_key(state))
        return f"Wrote {path}"


def _get_cache_key(state: State) -> object:
    return "export", state.label_column, len(state.steps)

"""The explorer widget, which connects its panels to one state."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from anndata import AnnData

import mnnlab
from mnnlab.data.anndata_utils import ANNOTATION_SLOTS, make_shallow_copy
from mnnlab.data.memory import is_in_memory
from mnnlab.data.obs_columns import encode_obs_column
from mnnlab.errors import translate_memory_errors
from mnnlab.explorer.checks_panel import ChecksPanel
from mnnlab.explorer.clusters_panel import ClustersPanel
from mnnlab.explorer.conditions_panel import ConditionsPanel
from mnnlab.explorer.controls import parse_path
from mnnlab.explorer.data_panel import DataPanel
from mnnlab.explorer.degs_panel import DegsPanel
from mnnlab.explorer.export_panel import ExportPanel
from mnnlab.explorer.history_panel import HistoryPanel
from mnnlab.explorer.labels_panel import LabelsPanel, parse_markers
from mnnlab.explorer.map_panel import MapPanel
from mnnlab.explorer.method_panel import MethodPanel
from mnnlab.explorer.pairs_panel import PairsPanel
from mnnlab.explorer.panel import Panel
from mnnlab.explorer.source import Source
from mnnlab.explorer.state import State
from mnnlab.explorer.status_panel import StatusPanel
from mnnlab.explorer.view_panel import ViewPanel
from mnnlab.explorer.worker import Worker
from mnnlab.io.paths import Paths

_STYLESHEET = """<style>
.mnnlab table { border-collapse: collapse; line-height: 1.5; margin: 10px 0; }
.mnnlab th, .mnnlab td { padding: 2px 10px; text-align: left; border-bottom: 1px solid #8884; }
.mnnlab .number { text-align: right; }
.mnnlab .findings { padding: 0; list-style: none; line-height: 1.5; }
.mnnlab .findings li { margin: 6px 0; }
.mnnlab .headline { display: flex; gap: 28px; line-height: 1.4; }
.mnnlab .headline dt { float: none; width: auto; padding: 0; font-weight: normal; }
.mnnlab .headline dd { float: none; width: auto; margin: 0; padding: 0; font-size: 18px; }
.mnnlab .name-row { line-height: 1.4; margin: 5px 8px; }
.mnnlab figure { margin: 0; }
.mnnlab p, .mnnlab pre, .mnnlab figcaption { line-height: 1.4; }
</style>"""
_TAB_HINTS = {
    "Data": "Check the columns and the cells' quality. Then press Run, above.",
    "View": "Batches should mix, and types stay apart. Then ask Checks whether to trust the run.",
    "Checks": "See which run to use. Then name its cells, on Markers and Clusters.",
    "Pairs": "Optional: pairs off the diagonal show which types a run may have merged.",
    "Markers": ("Load or type each type's genes. Then name clusters with them on Clusters."),
    "Clusters": ("Cluster a run and name its clusters. The other tabs follow the names."),
    "DEGs": "Find the genes that differ between two groups. For a treatment, go to Conditions.",
    "Conditions": (
        "Choose the sample and condition columns, and compare. Then save, or go to Export."
    ),
    "Map": "Optional: place a new sample in a run, and predict its types.",
    "Export": "Save the data, a report, or the code that repeats this work.",
}


class Explorer:
    """The widget that `explore` returns. `adata` and `results` expose its work to the notebook."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.worker = Worker()
        self.status = StatusPanel(self)
        self.method = MethodPanel(self)
        self.history = HistoryPanel(self)
        self.data = DataPanel(self)
        self.view = ViewPanel(self)
        self.checks = ChecksPanel(self)
        self.pairs = PairsPanel(self)
        self.labels = LabelsPanel(self)
        self.clusters = ClustersPanel(self)
        self.degs = DegsPanel(self)
        self.conditions = ConditionsPanel(self)
        self.map = MapPanel(self)
        self.export = ExportPanel(self)
        self.panels: dict[str, Panel] = {
            "Data": self.data,
            "View": self.view,
            "Checks": self.checks,
            "Pairs": self.pairs,
            "Markers": self.labels,
            "Clusters": self.clusters,
            "DEGs": self.degs,
            "Conditions": self.conditions,
            "Map": self.map,
            "Export": self.export,
        }
        pages = [
            widgets.VBox([widgets.HTML(f"<i>{_TAB_HINTS[title]}</i>"), panel.widget])
            for title, panel in self.panels.items()
        ]
        self.tabs = widgets.Tab(pages, titles=list(self.panels))
        stylesheet = widgets.HTML(_STYLESHEET, layout={"display": "none"})
        header = [self.status.widget, self.method.widget, self.worker.widget, self.history.widget]
        self.widget = widgets.VBox([stylesheet, *header, self.tabs]).add_class("mnnlab")
        self.tabs.observe(lambda _: self.worker.move_progress_to_header(), "selected_index")
        self._displayed_state: State | None = None
        self._displayed_names_key: str | None = None
        self.refresh_panels()

    @property
    def results(self) -> dict[str, mnnlab.Result]:
        """The `Result` of each run that matches the current settings, by title."""
        runs = self.state.runs
        adata = make_shallow_copy(self.state.adata) if runs else None
        return {title: mnnlab.Result(adata, result.key) for title, result in runs.items()}

    @property
    def adata(self) -> AnnData:
        """A copy of the cells that passed QC, with every run, UMAP, clustering and cluster name."""
        adata = self.state.adata
        slots: dict[str, Any] = {name: dict(getattr(adata, name)) for name in ANNOTATION_SLOTS}
        return make_shallow_copy(
            adata,
            lambda matrix: matrix.copy() if is_in_memory(matrix) else matrix,
            **deepcopy(slots),
        )

    @property
    def output_directory(self) -> Path:
        """The directory that is entered on the Export tab."""
        return parse_path(self.export.directory.value)

    @property
    def typed_markers(self) -> dict[str, list[str]]:
        """The marker genes that are entered on the Markers tab."""
        return parse_markers(self.labels.markers.value)

    def get_previous_states(self) -> list[State]:
        """Return the states that have runs, oldest first."""
        return self.history.states

    def wait(self) -> None:
        """Block until the running job ends. Call it after clicking a button from code."""
        self.worker.wait_until_idle()

    def list_statements(self, state: State) -> list[str]:
        """Return the Python statements that compute the tables and figures of every tab."""
        statements = []
        for title, panel in self.panels.items():
            if panel_statements := panel.list_statements(state):
                statements += ["", f"# {title}", *panel_statements]
        return statements

    def refresh_panels(self) -> None:
        """Render every panel from the current state."""
        state = self.state
        previous_state = self._displayed_state
        if previous_state is None or previous_state.cache is not state.cache:
            self._switch_analysis(previous_state, state)
        elif state.names_key not in (None, self._displayed_names_key):
            self._select_names(state)
        self._displayed_state = state
        self._displayed_names_key = state.names_key
        for panel in (self.status, self.method, self.history, *self.panels.values()):
            panel.refresh_output()

    def _switch_analysis(self, previous_state: State | None, state: State) -> None:
        """Set the menus as `state` was left, or else to the latest work in its history."""
        panels = self.panels.values()
        if previous_state and previous_state.runs:
            selections = [(panel, item, item.value) for panel in panels for item in panel.selectors]
            previous_state.store_cached(selections, "selections")
        elif previous_state:
            previous_state.release_cells()
        if selections := state.get_cached("selections"):
            for panel, control, value in selections:
                panel.preselect(control, value)
            return
        for panel in panels:
            panel.restore_controls(state)
        if titles := list(state.runs):
            self.view.preselect(self.view.left, titles[0])
            self.view.preselect(self.view.right, titles[-1])
        self._select_names(state)

    def _select_names(self, state: State) -> None:
        if names_key := state.names_key:
            for panel in self.panels.values():
                panel.select_names(names_key)

    def show_run(self, title: str) -> None:
        """Select the run `title` in the panels, and open the View tab."""
        self.view.preselect(self.view.right, title)
        self.pairs.preselect(self.pairs.run, title)
        self.degs.preselect(self.degs.run, title)
        if not self.state.names_key:  # otherwise the tab stays on the clusters that have names
            self.clusters.preselect(self.clusters.run, title)
        self.tabs.selected_index = list(self.panels).index("View")

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return self.widget._repr_mimebundle_(**options) | {"text/plain": "<mnnlab explorer>"}


@translate_memory_errors
def explore(
    data: AnnData | Paths | None = None,
    *,
    batch_key: str | None = None,
    label_key: str | None = None,
) -> Explorer:
    """Open an interactive widget in JupyterLab to filter, integrate, annotate and compare cells.

    Parameters
    ----------
    data
        An AnnData, which is not modified, or the paths that `read` accepts. Its runs, QC
        thresholds, clusters and names are restored. If `None`, simulated counts are opened.
    batch_key
        Column of `obs` with the batches. If `None`, that of the runs, or else a guess.
    label_key
        Column of `obs` with the cell types. If `None`, that of the runs, or else a guess.

    Returns
    -------
    Explorer
        The widget. Its `adata` is a copy of the cells that passed QC, with every run, UMAP,
        clustering and name. Its `results` holds the `Result` of each run, by title. Its
        `wait()` blocks until the running job ends.

    Raises
    ------
    InputError
        If `data` cannot be read, or `batch_key` or `label_key` is not a column of `obs`.

    Examples
    --------
    >>> explorer = mnnlab.explore("study.h5ad", batch_key="sample")
    >>> explorer  # displays the widget
    >>> adata = explorer.adata  # in a later cell
    """
    source = Source(mnnlab.datasets.simulate_counts() if data is None else data)
    for parameter, key in (("batch_key", batch_key), ("label_key", label_key)):
        if key is not None:
            encode_obs_column(source.adata.obs, key, parameter)  # validates the column
    return Explorer(State.from_source(source, batch_key, label_key))

"""The Clusters tab: cluster a run or a lineage, and edit the table of names."""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import ipywidgets as widgets
import pandas as pd

import mnnlab
from mnnlab import InputError, pl, show
from mnnlab.annotation.cluster_records import Clustering
from mnnlab.data.runs import get_run_name
from mnnlab.explorer.controls import FULL_LABEL_STYLE, create_dropdown, set_dropdown_options
from mnnlab.explorer.name_table import (
    NameRow,
    NameTable,
    get_annotation_markers,
    get_marker_scores,
    get_top_markers,
)
from mnnlab.explorer.panel import App, Panel, get_selected_run, render_cached, render_html
from mnnlab.explorer.script import ADATA, format_call
from mnnlab.explorer.state import FROM_NAMES, State
from mnnlab.explorer.steps import get_group_key
from mnnlab.show.markup import Html, render_tag

_N_PLOTTED_MARKERS = 3
_ALL_CELLS = ""


class ClustersPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.run = create_dropdown("Run")
        self.within = create_dropdown("Within")
        """`_ALL_CELLS`, the key of a subclustering, or a lineage that has none yet."""
        self.resolution = widgets.FloatText(
            0.5,
            step=0.1,
            description="Resolution",
            style=FULL_LABEL_STYLE,
            layout={"width": "170px"},
        )
        self.cluster = self.create_button("Cluster", self._cluster_cells)
        self.annotate = self.create_button("Fill in names from Markers", self._annotate_clusters)
        self.use_names = self.create_button("Use the names as labels", self._use_names_as_labels)
        self.name_fields: dict[str, widgets.Text] = {}
        """The text field of each cluster and subcluster."""
        self._rows: dict[tuple[str, str], widgets.HBox] = {}  # by column and cluster
        self.name_table = widgets.VBox()
        self.absent_markers = widgets.HTML()
        self.widget = widgets.VBox(
            [
                self.create_row(self.run, self.resolution, self.within, self.cluster),
                self.output,
                self.create_row(self.annotate, self.use_names),
                self.name_table,
                self.absent_markers,
            ]
        )
        self.watch_controls([self.run, self.resolution, self.within])

    def render_contents(self, state: State) -> list[Any]:
        set_dropdown_options(self.run, list(state.runs), default_index=-1)
        table = self._get_table(state)
        set_dropdown_options(self.within, _build_lineage_options(state, table))
        self._update_name_table(state, table)
        if table is None:
            return []
        figures = [
            _render_figure(state, name, keywords)
            for name, keywords in self._list_figures(state, table)
        ]
        return [*figures, "Name each cluster by its markers. Clusters may share a name."]

    def list_statements(self, state: State) -> list[str]:
        table = self._get_table(state)
        if table is None:
            return []
        statements = ["top_markers = {}"]
        for clustering in table.levels:
            statements += get_top_markers(state, clustering).statements
        for name, keywords in self._list_figures(state, table):
            statements.append(f"{name}_figure = {format_call(f'pl.{name}', ADATA, **keywords)}")
        return statements

    def restore_controls(self, state: State) -> None:
        tables = NameTable.list_all(state)
        named_tables = [table for table in tables if table.names_key == state.names_key]
        if tables:
            root = (named_tables or tables)[-1].root
            self.preselect(self.run, get_run_name(root.run_key or ""))
            self.preselect(self.resolution, root.resolution)
            self.preselect(self.within, _ALL_CELLS)

    def _get_table(self, state: State) -> NameTable | None:
        """Return the table of the selected run and resolution."""
        selection = (self.run.value, self.resolution.value)
        for table in reversed(NameTable.list_all(state)):
            if (get_run_name(table.root.run_key or ""), table.root.resolution) == selection:
                return table
        return None

    def _get_level(self, table: NameTable) -> Clustering:
        """Return the subclustering that Within selects, or else the clustering of all cells."""
        return next((item for item in table.children if item.key == self.within.value), table.root)

    def _list_figures(self, state: State, table: NameTable) -> list[tuple[str, dict[str, Any]]]:
        """List the function in `pl` and the keyword arguments of each figure."""
        clustering = self._get_level(table)
        group_key = get_group_key(clustering)
        key = clustering.embedding_key if clustering.is_nested else clustering.run_key
        colors = [group_key, table.names_key] if table.has_names else [group_key]
        titles = ["Cluster", "Name"][: len(colors)]
        figures: list[tuple[str, dict[str, Any]]] = [
            ("umaps", {"key": key, "colour": colors, "title": titles})
        ]
        markers = get_annotation_markers(state, clustering) or {
            cluster: genes[:_N_PLOTTED_MARKERS]
            for cluster, genes in get_top_markers(state, clustering).genes.items()
        }
        if markers:
            figures.append(("dots", {"markers": markers, "group_key": group_key}))
        return figures

    def _update_name_table(self, state: State, table: NameTable | None) -> None:
        """Show a row for each cluster and subcluster. Rows are reused, to keep the cursor."""
        children = []
        absent_markers: dict[str, list[str]] = {}
        self.name_fields = {}
        for clustering in table.levels if table else []:
            assert table is not None
            scores = get_marker_scores(state, clustering)
            absent_markers |= {} if scores is None else scores.attrs["absent"]
            top_markers = get_top_markers(state, clustering).genes
            for row in _get_rows(state, table, clustering):
                box = self._get_row_box(clustering.key, row.cluster)
                name_field, summary, _ = box.children
                name_field.value = row.name
                name_field.placeholder = row.lineage_name or "Name"
                summary.value = render_html([_describe_row(row, top_markers, scores)])
                self.name_fields[row.cluster] = name_field
                children.append(box)
        self.name_table.children = children
        lines = [f"{name}: {', '.join(genes)}" for name, genes in absent_markers.items()]
        findings = {"Markers that the data lacks": "; ".join(lines)} if lines else {}
        self.absent_markers.value = render_html([show.findings(findings, "note")])

    def _get_row_box(self, cluster_key: str, cluster: str) -> widgets.HBox:
        if (cluster_key, cluster) not in self._rows:
            name_field = widgets.Text(
                description=cluster,
                continuous_update=False,
                style={"description_width": "150px"},
                layout={"width": "380px", "flex": "none"},
            )
            self.worker.locked_controls.append(name_field)
            rename = partial(self._rename_cluster, cluster_key, cluster, name_field)
            self.watch_controls([name_field], rename)
            slot = self.worker.create_slot([name_field])
            slot.layout.flex = "0 1 auto"
            summary = widgets.HTML(layout={"flex": "1"})
            self._rows[cluster_key, cluster] = widgets.HBox([name_field, summary, slot])
        return self._rows[cluster_key, cluster]

    def _rename_cluster(self, cluster_key: str, cluster: str, name_field: widgets.Text) -> None:
        if self.worker.is_busy:  # the job's AnnData would replace the renamed one
            raise InputError(f"Name {cluster} again when the running job has ended.")
        state = self.app.state
        names_key = self._require_table(state).names_key
        is_first_name = state.names_key is None
        with state.edit_adata() as adata:
            mnnlab.rename_clusters(
                adata, {cluster: name_field.value}, cluster_key=cluster_key, key_added=names_key
            )
        self._adopt_names(state, is_first_name)
        self.app.refresh_panels()

    def _adopt_names(self, state: State, is_first_name: bool) -> None:
        """Make the first names the labels, unless there are labels that no run produced."""
        if is_first_name and state.label_column is None:
            self.app.state = replace(state, label_key=FROM_NAMES)

    def _require_table(self, state: State) -> NameTable:
        if table := self._get_table(state):
            return table
        raise InputError("Press Cluster first.")

    def _cluster_cells(self, state: State) -> str:
        result = get_selected_run(state, self.run)
        resolution = self.resolution.value
        lineage = self.within.value
        table = self._get_table(state)
        stem = f"leiden_{self.run.value}_{resolution:g}"
        keys = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        within = None
        if table and lineage in (_ALL_CELLS, *(item.key for item in table.children)):
            return "These cells are already clustered at this resolution."
        if table:
            keys = (f"{table.root.key}_sub{number}" for number in count(1))
            within = {table.lineage_source_key: [lineage]}
        # A file may have clusters from other settings, and their names.
        key = next(key for key in keys if {key, f"{key}_name"}.isdisjoint(state.adata.obs))
        with state.edit_adata() as adata:
            mnnlab.cluster(
                adata, key=result.key, resolution=resolution, within=within, key_added=key
            )
        self.preselect(self.within, key if within else _ALL_CELLS)
        clustering = state.clusterings[-1]
        get_top_markers(state, clustering)  # here, it shows progress and can be stopped
        n_clusters = state.adata.obs[get_group_key(clustering)].nunique()
        return f"Found {n_clusters} {'subclusters' if within else 'clusters'}."

    def _annotate_clusters(self, state: State) -> str:
        table = self._require_table(state)
        clustering = self._get_level(table)
        markers = self.app.typed_markers
        is_first_name = state.names_key is None
        with state.edit_adata() as adata:
            scores = mnnlab.annotate(
                adata, markers=markers, cluster_key=clustering.key, key_added=table.names_key
            )
        markers = get_annotation_markers(state, clustering)
        state.store_cached(scores, "marker_scores", clustering.key, markers)
        self._adopt_names(state, is_first_name)
        clusters = state.adata.obs[get_group_key(clustering)].dropna().unique().tolist()
        n_named = scores.loc[clusters, "name"].count()
        return f"{n_named} of {len(clusters)} clusters got a name. Names that you typed are kept."

    def _use_names_as_labels(self, state: State) -> str:
        table = self._require_table(state)
        if not table.has_names:
            raise InputError("Name at least one cluster first.")
        if table.names_key != state.names_key:  # the table that was written last is the one in use
            with state.edit_adata() as adata:
                mnnlab.rename_clusters(
                    adata, {}, cluster_key=table.root.key, key_added=table.names_key
                )
        self.app.state = replace(state, label_key=FROM_NAMES)
        return "These names are now the labels, which Checks, smnnet and ismnn use."


def _get_rows(state: State, table: NameTable, clustering: Clustering) -> list[NameRow]:
    list_rows = partial(table.list_rows, state.adata, clustering)
    return state.get_or_compute(list_rows, "name_rows", clustering.key, len(state.steps))


def _build_lineage_options(state: State, table: NameTable | None) -> list[tuple[str, str]]:
    options = [("All cells", _ALL_CELLS)]
    if table is None:
        return options
    for clustering in table.children:
        names = dict.fromkeys(row.lineage_name for row in _get_rows(state, table, clustering))
        options.append((f"{' + '.join(names)} (subclusters)", clustering.key))
    return options + [(name, name) for name in table.list_unsplit_lineages(state.adata)]


def _render_figure(state: State, name: str, keywords: dict[str, Any]) -> Html:
    hashes = [state.hash_column(column) for column in keywords.get("colour", [])]
    draw_figure = partial(getattr(pl, name), state.adata, **keywords)
    return render_cached(state, lambda: [draw_figure()], keywords, hashes)


def _describe_row(
    row: NameRow, top_markers: dict[str, list[str]], scores: pd.DataFrame | None
) -> Html:
    genes = ", ".join(top_markers.get(row.cluster, [])) or "no markers"
    description = render_tag("div", f"{row.n_cells:,} cells: {genes}")
    if scores is not None and row.cluster in scores.index:
        description = render_tag("div", _describe_scores(scores.loc[row.cluster])) + description
    return render_tag('div class="name-row"', description)


def _describe_scores(scores: Any) -> Html:
    """Describe one row of the table of `annotate`."""
    if pd.isna(scores["best_guess"]):
        return Html() + scores["reason"]
    runner_up = "none" if pd.isna(scores["runner_up"]) else scores["runner_up"]
    text = (
        f": score {scores['score']:.2f}, runner-up {runner_up}, margin {scores['margin']:.2f}. "
        f"{scores['reason']}"
    )
    return render_tag("b", scores["best_guess"]) + text

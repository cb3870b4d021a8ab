"""The Map tab: map a query sample onto one of the runs."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as widgets
import pandas as pd
from anndata import AnnData

import mnnlab
from mnnlab import InputError, pl, show
from mnnlab.data.history import load_steps
from mnnlab.explorer.controls import (
    FULL_LABEL_STYLE,
    create_dropdown,
    parse_paths,
    set_dropdown_options,
)
from mnnlab.explorer.panel import App, Panel, get_selected_run
from mnnlab.explorer.script import ADATA, Variable, format_call, format_step
from mnnlab.explorer.state import State
from mnnlab.io.paths import find_unused_path

_QUERY = Variable("query")
_CLUSTER_KEY = "mapped_cluster"


class _MappedQuery(NamedTuple):
    adata: AnnData
    populations: pd.DataFrame | None
    warning_text: str
    statements: list[str]


class MapPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.path = widgets.Text(
            description="New sample", placeholder="Its file, or several", style=FULL_LABEL_STYLE
        )
        self.run = create_dropdown("Onto")
        self.label_key = create_dropdown("Predict")
        self.map = self.create_button("Map", self._run_mapping)
        self.save = self.create_button("Save the mapped cells", self._save_query)
        controls = [self.path, self.run, self.label_key]
        self.widget = widgets.VBox([self.create_row(*controls, self.map, self.save), self.output])
        self.watch_controls(controls)

    def render_contents(self, state: State) -> list[Any]:
        titles = [title for title, result in state.runs.items() if "mnnet" in result.method]
        set_dropdown_options(self.run, titles, default_index=-1)
        set_dropdown_options(self.label_key, state.group_keys if state.runs else [])
        query = state.get_cached(self._get_cache_key(state))
        if query is None:
            return []
        label_key = self.label_key.value
        if not label_key:
            return [query.warning_text, pl.mapping(query.adata, state.adata)]
        return [
            query.warning_text,
            pl.mapping(query.adata, state.adata, colour=label_key),
            pl.mapping(query.adata, state.adata, colour=f"{label_key}_confidence"),
            show.table(query.populations),
        ]

    def list_statements(self, state: State) -> list[str]:
        query = state.get_cached(self._get_cache_key(state))
        return query.statements if query else []

    def select_names(self, names_key: str) -> None:
        self.preselect(self.label_key, names_key)

    def _get_cache_key(self, state: State) -> object:
        return "map", self.path.value, self.run.value, state.hash_column(self.label_key.value)

    def _run_mapping(self, state: State) -> None:
        self._get_query(state, use_cache=False)  # the file may have changed

    def _save_query(self, state: State) -> str:
        query = self._get_query(state, use_cache=True)
        path = find_unused_path(self.app.output_directory / "mapped.h5ad")
        mnnlab.write(query.adata, path)
        return f"Wrote {path}"

    def _get_query(self, state: State, *, use_cache: bool) -> _MappedQuery:
        reference = get_selected_run(state, self.run)
        cache_key = self._get_cache_key(state)
        if not (use_cache and state.get_cached(cache_key)):
            paths = [str(Path(path).absolute()) for path in parse_paths(self.path.value)]
            if not paths:
                raise InputError("Type the path of the new sample's file first.")
            state.store_cached(_map_files(paths, reference, self.label_key.value), cache_key)
        return state.get_cached(cache_key)


def _map_files(paths: list[str], reference: mnnlab.Result, label_key: str | None) -> _MappedQuery:
    """Read `paths` as the batches of a query, map it, and look for novel populations."""
    query = mnnlab.read(paths, backed="auto")
    batch_key = "batch" if len(paths) > 1 else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mnnlab.MnnlabWarning)
        mnnlab.map_query(query, reference, label_key=label_key, batch_key=batch_key)
    statements = [
        f"query = {format_call('read', paths, backed='auto')}",
        format_step(load_steps(query)[-1], _QUERY, reference=ADATA, key=reference.key),
        f"mapping_figure = {format_call('pl.mapping', _QUERY, ADATA, colour=label_key)}",
    ]
    populations = None
    if label_key:
        mnnlab.cluster(query, key=reference.key, resolution=1, key_added=_CLUSTER_KEY)
        keys: dict[str, Any] = {"label_key": label_key, "group_key": _CLUSTER_KEY}
        populations = mnnlab.new_populations(query, **keys)
        statements.append(format_step(load_steps(query)[-1], _QUERY))
        statements.append(f"populations = {format_call('new_populations', _QUERY, **keys)}")
    warning_text = " ".join(str(warning.message) for warning in caught)
    return _MappedQuery(query, populations, warning_text, statements)

"""The Conditions tab: differential expression and abundance between conditions."""

from typing import Any

import ipywidgets as widgets
import pandas as pd

import mnnlab
from mnnlab import InputError, pl, show
from mnnlab.explorer.controls import (
    build_dropdown_options,
    create_dropdown,
    set_dropdown_options,
)
from mnnlab.explorer.paged_table import PagedTable
from mnnlab.explorer.panel import App, Panel, render_cached
from mnnlab.explorer.script import ADATA, format_call, format_table
from mnnlab.explorer.state import State, suppress_warnings
from mnnlab.io.paths import find_unused_path

_DISPLAYED_COLUMNS = [
    "group",
    "gene",
    "symbol",
    "comparison",
    "log2_fold_change",
    "log2_odds_ratio",
    "p_adjusted",
    "significant",
    "reason",
]


class ConditionsPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.sample = create_dropdown("Sample")
        self.condition = create_dropdown("Condition")
        self.control = create_dropdown("Control")
        self.treated = create_dropdown("Treated")
        self.covariate = create_dropdown("Covariate")
        self.interaction = create_dropdown("Interaction")
        self.group_key = create_dropdown("Groups of")
        self._design_dropdowns = [
            self.sample,
            self.condition,
            self.control,
            self.treated,
            self.covariate,
            self.interaction,
            self.group_key,
        ]
        self.compare = self.create_button("Compare", self._run_comparison)
        self.group_filter = create_dropdown("Show")
        self.table = PagedTable()
        self.save = self.create_button("Save the tables", self._save_tables)
        table_controls = [self.group_filter, *self.table.controls]
        self.widget = widgets.VBox(
            [
                self.create_row(*self._design_dropdowns, self.compare),
                self.create_row(*table_controls, self.save),
                self.output,
            ]
        )
        self.watch_controls([*self._design_dropdowns, *table_controls])

    def render_contents(self, state: State) -> list[Any]:
        self._update_design_options(state)
        cache_key = self._get_cache_key(state)
        tables = state.get_cached(cache_key)
        groups = tables["genes"]["group"].unique() if tables else []
        set_dropdown_options(self.group_filter, build_dropdown_options(groups, "All groups", ""))
        if tables is None:
            group_key = self.group_key.value
            is_renamed = group_key and state.get_cached("compared", self._list_selections())
            return ["The names have changed. Press Compare to test them."] if is_renamed else []
        genes = tables["genes"]
        composition = tables["composition"]
        group = self.group_filter.value
        listed_genes = genes[genes["group"] == group] if group else genes

        def create_figures() -> list[Any]:
            return [show.gene_counts(genes), pl.volcanoes(genes), pl.shares(composition)]

        return [
            show.findings(tables["design"]) + show.changes(genes, composition),
            self.table.render_page(listed_genes.filter(_DISPLAYED_COLUMNS)),
            render_cached(state, create_figures, cache_key),
            show.table(composition.filter(_DISPLAYED_COLUMNS)),
        ]

    def list_statements(self, state: State) -> list[str]:
        tables = state.get_cached(self._get_cache_key(state))
        if tables is None:
            return []
        return [
            f"design = {format_call('check_design', ADATA, **self._read_design(state))}",
            format_table("genes", tables["genes"]),
            format_table("composition", tables["composition"]),
            "volcano_figure = mnnlab.pl.volcanoes(genes)",
            "composition_figure = mnnlab.pl.shares(composition)",
        ]

    def select_names(self, names_key: str) -> None:
        self.preselect(self.group_key, names_key)

    def _update_design_options(self, state: State) -> None:
        column_options = build_dropdown_options(state.source.grouping_columns, "(none)")
        for dropdown in (self.sample, self.condition, self.covariate, self.interaction):
            set_dropdown_options(dropdown, column_options)
        levels = []
        if self.condition.value:
            conditions = state.adata.obs[self.condition.value]
            levels = conditions.astype("category").cat.categories.tolist()
        set_dropdown_options(self.control, build_dropdown_options(levels, "(automatic)"))
        set_dropdown_options(self.treated, build_dropdown_options(levels, "(each)"))
        set_dropdown_options(self.group_key, state.group_keys if state.batch_key else [])

    def _list_selections(self) -> list[Any]:
        return [dropdown.value for dropdown in self._design_dropdowns]

    def _get_cache_key(self, state: State) -> object:
        return "conditions", state.hash_column(self.group_key.value), self._list_selections()

    def _read_design(self, state: State) -> dict[str, Any]:
        treated = self.treated.value
        control = self.control.value
        if treated is not None and control is None:
            raise InputError(f"Choose the control to compare {treated!r} with.")
        return {
            "sample_key": self.sample.value,
            "condition_key": self.condition.value,
            "control": control,
            "covariates": [self.covariate.value] if self.covariate.value else [],
            "interaction_key": self.interaction.value,
            "batch_key": state.batch_key,
            "contrast": None if treated is None else (treated, control),
        }

    def _run_comparison(self, state: State) -> None:
        self._get_tables(state)

    def _save_tables(self, state: State) -> str:
        paths = []
        for name, table in self._get_tables(state).items():
            path = find_unused_path(self.app.output_directory / f"conditions_{name}.csv")
            mnnlab.write(table, path)
            paths.append(str(path))
        return f"Wrote {', '.join(paths)}"

    def _get_tables(self, state: State) -> dict[str, pd.DataFrame]:
        """Return the result tables for the current selection, computing them if necessary."""
        # The menus stay enabled during a job, so all of them are read before it starts.
        cache_key = self._get_cache_key(state)
        group_key = self.group_key.value
        selections = self._list_selections()
        design = self._read_design(state)
        if None in (design["sample_key"], design["condition_key"], group_key):
            raise InputError(
                "Choose the sample and condition columns, and have labels or clusters."
            )

        def compute_tables() -> dict[str, pd.DataFrame]:
            adata = state.adata
            return {
                "genes": mnnlab.compare_conditions(adata, group_key=group_key, **design),
                "composition": mnnlab.compare_composition(adata, group_key=group_key, **design),
                "design": mnnlab.check_design(adata, **design),
            }

        with suppress_warnings():
            tables = state.get_or_compute(compute_tables, cache_key)
        state.store_cached(True, "compared", selections)
        return tables

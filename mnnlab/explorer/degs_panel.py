"""The DEGs tab: differentially expressed genes between two groups."""

from typing import Any, NamedTuple

import ipywidgets as widgets
import pandas as pd

import mnnlab
from mnnlab import InputError, show
from mnnlab.data.groups import REST_GROUP
from mnnlab.data.obs_columns import BatchKey, encode_obs_column
from mnnlab.explorer.controls import create_dropdown, set_dropdown_options
from mnnlab.explorer.paged_table import PagedTable
from mnnlab.explorer.panel import App, Panel, get_selected_run
from mnnlab.explorer.script import format_table
from mnnlab.explorer.state import State
from mnnlab.io.paths import find_unused_path

_DISPLAYED_COLUMNS = ["gene", "symbol", "log_fold_change", "p_adjusted", "significant", "fate"]


class _Degs(NamedTuple):
    table: pd.DataFrame
    statements: list[str]


class DegsPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.run = create_dropdown("Run")
        self.group_key = create_dropdown("Groups of")
        self.group = create_dropdown("Group")
        self.versus = create_dropdown("Against")
        self._dropdowns = [self.run, self.group_key, self.group, self.versus]
        self.compare = self.create_button("Find genes", self._run_comparison)
        self.table = PagedTable()
        self.save = self.create_button("Save the whole table", self._save_table)
        self.widget = widgets.VBox(
            [
                self.create_row(*self._dropdowns, self.compare),
                self.create_row(*self.table.controls, self.save),
                self.output,
            ]
        )
        self.watch_controls([*self._dropdowns, *self.table.controls])

    def render_contents(self, state: State) -> list[Any]:
        set_dropdown_options(self.run, list(state.runs), default_index=-1)
        set_dropdown_options(self.group_key, state.group_keys if state.runs else [])
        groups: tuple[str, ...] = ()
        if self.group_key.value:
            groups = encode_obs_column(state.adata.obs, self.group_key.value, "group_key").names
        set_dropdown_options(self.group, groups)
        versus_options = list(dict.fromkeys([*groups, REST_GROUP])) if groups else []
        set_dropdown_options(self.versus, versus_options, default_index=1)
        degs = state.get_cached(self._get_cache_key(state))
        if degs is None:
            return []
        tests = degs.table
        summary = (
            f"{tests['significant'].sum():,} genes differ between {self.group.value} and "
            f"{self.versus.value} within batches; these are the ones to report. The last column "
            f"says whether a test of all batches together, after {self.run.value}, finds them too."
        )
        return [show.text(summary), self.table.render_page(tests.filter(_DISPLAYED_COLUMNS))]

    def list_statements(self, state: State) -> list[str]:
        degs = state.get_cached(self._get_cache_key(state))
        return degs.statements if degs else []

    def select_names(self, names_key: str) -> None:
        self.preselect(self.group_key, names_key)

    def _get_cache_key(self, state: State) -> object:
        selections = [dropdown.value for dropdown in self._dropdowns]
        return "degs", state.hash_column(self.group_key.value), selections

    def _run_comparison(self, state: State) -> None:
        self._get_tests(state)

    def _save_table(self, state: State) -> str:
        tests = self._get_tests(state)
        path = find_unused_path(self.app.output_directory / "degs.csv")
        mnnlab.write(tests, path)
        return f"Wrote {path}"

    def _get_tests(self, state: State) -> pd.DataFrame:
        """Return the tests for the current selection, computing them if necessary."""
        result = get_selected_run(state, self.run)
        group_key = self.group_key.value
        if group_key is None:
            raise InputError("Choose a label column, or make clusters, first.")
        contrast = (self.group.value, self.versus.value)
        return state.get_or_compute(
            lambda: _test_contrast(result, state.batch_key, group_key, contrast),
            self._get_cache_key(state),
        ).table


def _test_contrast(
    result: mnnlab.Result, batch_key: BatchKey | None, group_key: str, contrast: tuple[str, str]
) -> _Degs:
    """Test `contrast` within batches, and add each gene's concordance with the corrected test."""
    tests = mnnlab.find_markers(
        result.adata, batch_key=batch_key, group_key=group_key, contrasts=[contrast]
    )
    if tests["reason"].any():
        raise InputError(
            "No batch has 3 cells of both groups, so their genes cannot be told from batch effects."
        )
    comparison = mnnlab.compare_degs(result, group_key=group_key, contrasts=[contrast])
    statements = [format_table("degs", tests), format_table("corrected_degs", comparison)]
    concordance = comparison[["gene", "fate"]].drop_duplicates("gene")
    tests = tests.merge(concordance, how="left", on="gene").fillna({"fate": "–"})
    return _Degs(tests.sort_values("z", key=abs, ascending=False, ignore_index=True), statements)

"""The Pairs tab: a run's mutual nearest neighbor pairs, by cell type, batch and round."""

from functools import partial
from typing import Any

import ipywidgets as widgets
import pandas as pd

import mnnlab
from mnnlab import pl, show
from mnnlab.explorer.controls import (
    build_dropdown_options,
    create_dropdown,
    set_dropdown_options,
)
from mnnlab.explorer.panel import App, Panel, get_selected_run, render_cached
from mnnlab.explorer.script import ADATA, Variable, format_call
from mnnlab.explorer.state import State


class PairsPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.run = create_dropdown("Run")
        self.round = create_dropdown("Round")
        self.from_batch = create_dropdown("From batch")
        self.to_batch = create_dropdown("To batch")
        dropdowns = [self.run, self.round, self.from_batch, self.to_batch]
        self.widget = widgets.VBox([self.create_row(*dropdowns), self.output])
        self.watch_controls(dropdowns)

    def render_contents(self, state: State) -> list[Any]:
        titles = [title for title, result in state.runs.items() if len(result.pairs)]
        set_dropdown_options(self.run, titles, default_index=-1)
        if not titles:
            for dropdown in (self.round, self.from_batch, self.to_batch):
                dropdown.options = ()
            return ["No run so far has paired any cells."]
        result = get_selected_run(state, self.run)
        rounds = result.pairs_by_round["round"].unique().tolist()
        set_dropdown_options(self.round, rounds, default_index=rounds.index(result.fit.kept_round))
        batch_options = build_dropdown_options(mnnlab.count_pairs(result).columns, "(any)", "")
        set_dropdown_options(self.from_batch, batch_options)
        set_dropdown_options(self.to_batch, batch_options)
        selections = [control.value for control in self.selectors]
        create_contents = partial(self._summarize_pairs, result, state.label_column)
        labels_hash = state.hash_column(state.label_column)
        return [render_cached(state, create_contents, "pairs", selections, labels_hash)]

    def _summarize_pairs(self, result: mnnlab.Result, label_key: str | None) -> list[Any]:
        between = (self.from_batch.value, self.to_batch.value)
        counts_by_round = {
            number: mnnlab.count_pairs(result, group_key=label_key, round=number, between=between)
            for number in self.round.options
        }
        statistics = {"Pairs in all": result.pairs_by_round["round"].value_counts(sort=False)}
        if label_key:
            statistics["Share that join different types"] = {
                number: mnnlab.mismatched_share(counts)
                for number, counts in counts_by_round.items()
            }
        summary = pd.DataFrame(statistics).reset_index(names="Round")
        return [pl.pairs(counts_by_round[self.round.value]), show.table(summary)]

    def list_statements(self, state: State) -> list[str]:
        if self.run.value not in state.runs:
            return []
        call = format_call(
            "count_pairs",
            Variable(format_call("Result", ADATA, state.runs[self.run.value].key)),
            group_key=state.label_column,
            round=self.round.value,
            between=(self.from_batch.value, self.to_batch.value),
        )
        return [f"pairs = {call}", "pairs_figure = mnnlab.pl.pairs(pairs)"]

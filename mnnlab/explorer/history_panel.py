"""The list of runs that were made with other settings, with buttons to restore or discard them."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from mnnlab.explorer.controls import create_row
from mnnlab.explorer.panel import App, Panel
from mnnlab.explorer.state import UNCORRECTED, State
from mnnlab.show.markup import Html, render_tag


class HistoryPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.states: list[State] = []
        """One for each analysis that has runs, oldest first."""
        self.restore_buttons: list[widgets.Button] = []
        self.discard_buttons: list[widgets.Button] = []
        self._rows = widgets.VBox()
        self.widget = widgets.VBox([self.output, self._rows])

    def render_contents(self, state: State) -> list[Any]:
        previous_states = [item for item in self.states if item.cache is not state.cache]
        self.states = [*previous_states, state] if state.runs else previous_states
        self.restore_buttons = []
        self.discard_buttons = []
        rows = []
        for previous in previous_states:
            restore_button = self._create_state_button("Bring back", self._restore_state, previous)
            discard_button = self._create_state_button("Discard", self._discard_state, previous)
            label = widgets.HTML(_describe_state(previous)._repr_html_())
            self.restore_buttons.append(restore_button)
            self.discard_buttons.append(discard_button)
            rows.append(create_row(restore_button, discard_button, label))
        self._rows.children = rows
        return [render_tag("b", "Earlier work, with the settings that made it")] if rows else []

    def _create_state_button(
        self, description: str, action: Callable[[State, widgets.Button], None], state: State
    ) -> widgets.Button:
        """Create a button that calls `action` on `state`, unless a job is running."""

        def handle_click(button: widgets.Button) -> None:
            if not self.worker.is_busy:
                action(state, button)

        button = widgets.Button(description=description, layout={"width": "auto"})
        button.on_click(handle_click)
        return button

    def _restore_state(self, state: State, button: widgets.Button) -> None:
        self.worker.activate_slot(button)
        self.app.state = state
        self.app.refresh_panels()

    def _discard_state(self, state: State, button: widgets.Button) -> None:
        """Ask for confirmation on the first click, and delete the runs of `state` on the second."""
        if button.button_style != "danger":
            button.description = "Discard for good? Click again"
            button.button_style = "danger"
            return
        self.states = [item for item in self.states if item is not state]
        state.cache.clear()
        self.app.refresh_panels()


def _describe_state(state: State) -> Html:
    titles = [title for title in state.runs if title != UNCORRECTED.title]
    summary = ", ".join(titles) or UNCORRECTED.title
    if state.names_key:
        summary += ", with named clusters"
    elif state.clusterings:
        summary += ", with clusters"
    return Html() + f"{summary}: {state.description}"

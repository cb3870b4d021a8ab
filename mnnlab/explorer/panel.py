"""The base class of the explorer's panels.

A panel displays only what `render_contents` derives from the state and from its own controls. A
button stores its result in the state and draws nothing, so no output can outlive its settings.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import ipywidgets as widgets

from mnnlab import InputError, Result, listening
from mnnlab.explorer.controls import create_row, set_dropdown_options
from mnnlab.explorer.state import State
from mnnlab.explorer.worker import Job, Worker, format_error
from mnnlab.show import Html

NO_RUN_MESSAGE = "Run a method first."


class App(Protocol):
    """The part of `Explorer` that panels use."""

    state: State
    worker: Worker

    @property
    def output_directory(self) -> Path: ...
    @property
    def typed_markers(self) -> dict[str, list[str]]: ...
    def get_previous_states(self) -> list[State]: ...
    def list_statements(self, state: State) -> list[str]: ...
    def refresh_panels(self) -> None: ...
    def show_run(self, title: str) -> None: ...


class Panel:
    """A group of controls, with an HTML output that is rendered from the state."""

    widget: widgets.Widget
    # matplotlib's settings are global, and both the worker and the main thread draw.
    _drawing_lock = threading.RLock()

    def __init__(self, app: App) -> None:
        self.app = app
        self.worker = app.worker
        self.output = widgets.HTML()
        self.selectors: list[widgets.Widget] = []
        """The controls that select what the panel shows. Each analysis keeps their values."""
        self._are_handlers_suppressed = False

    def render_contents(self, state: State) -> Sequence[Any]:
        """Update the controls to match `state`, and return the text, tables and figures to show."""
        raise NotImplementedError

    def list_statements(self, state: State) -> list[str]:
        """Return the Python statements that compute the panel's tables and figures from `adata`."""
        return []

    def restore_controls(self, state: State) -> None:
        """Select the latest work in the history of an analysis that has just been opened."""

    def select_names(self, names_key: str) -> None:
        """Make the column `names_key`, which has become the table of names, the default."""

    def refresh_output(self) -> None:
        with self._suppress_handlers():
            try:
                self.output.value = render_html(self.render_contents(self.app.state))
            except Exception as error:  # shown in this panel, so that the rest still refresh
                self.output.value = render_html([format_error(error)])

    def preselect(self, control: widgets.Widget, value: Any) -> None:
        """Set `control` ahead of the next refresh, which keeps a valid selection."""
        with self._suppress_handlers():
            if isinstance(control, widgets.Dropdown):
                set_dropdown_options(control, [(str(value), value)])
            else:
                control.value = value

    def watch_controls(
        self, controls: Sequence[widgets.Widget], handler: Callable[[], None] | None = None
    ) -> None:
        """Call `handler` when the user changes one of `controls`. By default, refresh the panel."""

        def handle_change(change: Any) -> None:
            with self._drawing_lock, self.worker.display_errors():
                if not self._are_handlers_suppressed:
                    self.worker.activate_slot(change.owner)
                    (handler or self.refresh_output)()

        for control in controls:
            control.observe(handle_change, "value")
        if handler is None:
            self.selectors += controls

    def create_row(self, *controls: widgets.Widget) -> widgets.HBox:
        """Lay out `controls`, followed by the progress and messages that they cause."""
        return create_row(*controls, self.worker.create_slot(controls))

    def create_button(
        self, description: str, action: Callable[[State], Html | str | None], **traits: Any
    ) -> widgets.Button:
        """Create a button that runs `action` as a job."""

        def handle_click(button: widgets.Button) -> None:
            self.worker.activate_slot(button)
            self.start_job(description, lambda: action(self.app.state))

        button = widgets.Button(description=description, layout={"width": "auto"}, **traits)
        button.on_click(handle_click)
        self.worker.locked_controls.append(button)
        return button

    def start_job(self, description: str, job: Job) -> None:
        """Run `job` in the worker, and then refresh every panel."""

        def run_and_refresh() -> Html | str | None:
            try:
                return job()
            finally:
                # Replace the worker's callback, so that Stop cannot leave a panel half drawn.
                with listening(lambda *_: None):
                    self.app.refresh_panels()

        self.worker.start_job(description, run_and_refresh)

    @contextmanager
    def _suppress_handlers(self) -> Iterator[None]:
        """Allow changes to controls that do not trigger their handlers."""
        with self._drawing_lock:
            self._are_handlers_suppressed = True
            try:
                yield
            finally:
                self._are_handlers_suppressed = False


def get_selected_run(state: State, dropdown: widgets.Dropdown) -> Result:
    if dropdown.value not in state.runs:
        raise InputError(NO_RUN_MESSAGE)
    return state.runs[dropdown.value]


def render_cached(state: State, create_contents: Callable[[], Sequence[Any]], *key: object) -> Html:
    """Render the output of `create_contents` once for each `key`, which must determine it.

    Every job refreshes every panel, and a figure takes up to a second to draw.
    """
    return state.get_or_compute(lambda: Html(render_html(create_contents())), "html", *key)


def render_html(contents: Sequence[Any]) -> str:
    """Concatenate `contents`: strings, which are escaped, and objects with `_repr_html_`."""
    elements = (Html() + item if isinstance(item, str) else item for item in contents)
    return "".join(element._repr_html_() for element in elements)

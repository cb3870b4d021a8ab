"""A background thread for long jobs, with a progress bar, a Stop button and a message.

The three are displayed in the row of the control that the user last used.
"""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import ipywidgets as widgets

from mnnlab import MnnlabError, listening
from mnnlab.explorer.controls import create_row
from mnnlab.show.markup import Html, render_tag

type Job = Callable[[], Html | str | None]

_ALERT_TAG = 'b role="alert" style="color:#c24e00"'
_PROGRESS_STEPS = 20
# Library errors name a parameter. The explorer's user needs the control that sets it.
_CONTROLS_BY_PARAMETER = {
    "batch_key": "Batch column, on Data",
    "label_key": "Label column, on Data",
    "protect_key": "Protect, on Data",
    "group_key": "Groups of",
    "sample_key": "Sample, on Conditions",
    "condition_key": "Condition, on Conditions",
    "interaction_key": "Interaction, on Conditions",
    "covariates": "Covariate, on Conditions",
}


class _JobCancelledError(Exception):
    """Raised from the progress callback once the user has pressed Stop."""


class Worker:
    """Runs one job at a time off the kernel's main thread, so that the widgets stay responsive."""

    def __init__(self) -> None:
        self.progress_bar = widgets.FloatProgress(max=1, layout={"width": "220px"})
        self.stage = widgets.Label()
        self.stop = widgets.Button(description="Stop", icon="stop", layout={"width": "90px"})
        self.message = widgets.HTML()
        self._progress_row = create_row(self.stop, self.progress_bar, self.stage)
        self._progress_row.layout.display = "none"
        self.widget = widgets.VBox()
        """Above the tabs. It holds the progress of a job whose own tab was left."""
        self._slots: dict[widgets.Widget, widgets.VBox] = {}
        self._active_slot = self.widget
        self.locked_controls: list[widgets.Widget] = []
        """Controls that are disabled while a job runs."""
        self._stop_requested = threading.Event()
        self._thread: threading.Thread | None = None
        self.stop.on_click(self._request_stop)

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def create_slot(self, controls: Sequence[widgets.Widget]) -> widgets.VBox:
        """Create the box for the progress and messages that `controls` cause."""
        slot = widgets.VBox(layout={"flex": "1 1 240px", "margin": "0 8px"})
        self._slots |= dict.fromkeys(controls, slot)
        return slot

    def activate_slot(self, control: widgets.Widget) -> None:
        """Clear the message, and show later ones beside `control`. A running job keeps its slot."""
        if self.is_busy:
            return
        self.message.value = ""
        self.widget.children = ()
        self._active_slot.children = ()
        self._active_slot = self._slots.get(control, self.widget)
        self._active_slot.children = (self._progress_row, self.message)

    def move_progress_to_header(self) -> None:
        """Keep the progress bar and Stop in view when the user opens another tab."""
        if self.is_busy and self._active_slot is not self.widget:
            self._active_slot.children = (self.message,)
            self.widget.children = (self._progress_row,)

    def start_job(self, description: str, job: Job) -> None:
        """Run `job` in a new thread, then show the message that it returns."""
        if self.is_busy:
            self.show_message("Still busy. Wait, or press Stop.")
            return
        self._stop_requested.clear()
        self.message.value = ""
        self.progress_bar.value = 0
        self.stage.value = description
        self._set_busy(True)
        self._thread = threading.Thread(target=self._run_job, args=(job,), daemon=True)
        self._thread.start()

    def wait_until_idle(self) -> None:
        if self._thread:
            self._thread.join()

    def show_message(self, message: Html | str) -> None:
        self.message.value = (Html() + message)._repr_html_()

    @contextmanager
    def display_errors(self) -> Iterator[None]:
        """Show an exception as the message. From a callback, it would only reach Jupyter's log."""
        try:
            yield
        except _JobCancelledError:
            self.show_message("Stopped. Earlier runs are kept.")
        except Exception as error:
            self.show_message(format_error(error))

    def _run_job(self, job: Job) -> None:
        try:
            with self.display_errors(), listening(self._update_progress):
                self.show_message(job() or "")
        finally:
            self._set_busy(False)

    def _update_progress(self, description: str, n_done: int, n_total: int) -> None:
        if self._stop_requested.is_set():
            raise _JobCancelledError
        self.stage.value = description
        # Rounding keeps a loop of thousands of steps from sending thousands of messages.
        self.progress_bar.value = round(_PROGRESS_STEPS * n_done / n_total) / _PROGRESS_STEPS

    def _request_stop(self, _: widgets.Button) -> None:
        self._stop_requested.set()
        self.stage.value = "Stopping after the current step"

    def _set_busy(self, is_busy: bool) -> None:
        for control in self.locked_controls:
            control.disabled = is_busy
        self._progress_row.layout.display = "flex" if is_busy else "none"


def format_error(error: Exception) -> Html:
    """Render `error` as an alert. An unexpected exception also gets its traceback."""
    if isinstance(error, MnnlabError) and error.parameter in _CONTROLS_BY_PARAMETER:
        hint = f"Here, {error.parameter} is the menu {_CONTROLS_BY_PARAMETER[error.parameter]}."
        return render_tag(_ALERT_TAG, f"{error} {hint}")
    if isinstance(error, MnnlabError | OSError):
        return render_tag(_ALERT_TAG, str(error))
    alert = render_tag(_ALERT_TAG, f"Something unexpected went wrong: {error}")
    stack_trace = render_tag("pre", "".join(traceback.format_exception(error)))
    return alert + render_tag("details", render_tag("summary", "Details") + stack_trace)

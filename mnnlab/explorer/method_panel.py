"""The method selector and its Run button. Option controls are generated from the schema."""

from typing import Literal, get_args, get_origin

import ipywidgets as widgets
from pydantic.fields import FieldInfo

from mnnlab import METHODS, InputError
from mnnlab.explorer.controls import create_dropdown, create_row, set_dropdown_options
from mnnlab.explorer.panel import App, Panel
from mnnlab.explorer.state import State
from mnnlab.study.settings import expand_methods

_WIDGETS_BY_TYPE: dict[object, type] = {
    bool: widgets.Checkbox,
    int: widgets.IntText,
    float: widgets.FloatText,
}


class MethodPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.method = create_dropdown("Method")
        set_dropdown_options(self.method, [name for name in METHODS if name != "uncorrected"])
        self.run = self.create_button("Run", self._run_method, button_style="primary", icon="play")
        self._form = widgets.VBox()
        self._displayed_method = ""
        self._controls_by_method: dict[str, dict[str, widgets.Widget]] = {}
        options = widgets.Accordion([self._form], titles=["Options"])
        self.widget = widgets.VBox([self.create_row(self.method, self.run), self.output, options])
        self.watch_controls([self.method])

    @property
    def controls(self) -> dict[str, widgets.Widget]:
        """The selected method's controls, by option. Each method keeps its own values."""
        name = self.method.value
        if name not in self._controls_by_method:
            fields = METHODS[name].options.model_fields
            self._controls_by_method[name] = {
                option: _create_option_control(option, field) for option, field in fields.items()
            }
        return self._controls_by_method[name]

    def render_contents(self, state: State) -> list[str]:
        method = METHODS[self.method.value]
        if self._displayed_method != method.name:
            self._form.children = [
                create_row(self.controls[option], widgets.Label(field.description or ""))
                for option, field in method.options.model_fields.items()
            ]
            self._displayed_method = method.name
        return [f"{method.summary} Needs labels." if method.supervised else method.summary]

    def _run_method(self, state: State) -> str:
        options = {
            option: control.value
            for option, control in self.controls.items()
            if control.value != ""  # an empty text field keeps the default
        }
        (variant,) = expand_methods({self.method.value: options})
        _validate_method(variant.method, state)
        title = state.run_variant(variant)
        self.app.show_run(title)
        self.app.refresh_panels()  # the UMAPs need not wait for the metrics below
        result = state.runs[title]
        for key in ("uncorrected", title):
            if key in state.runs:
                state.get_cell_metrics(state.runs[key])
        status = f"Finished {title} in {result.seconds:.1f} s."
        return " ".join([status, *result.cautions, *result.notes])


def _validate_method(name: str, state: State) -> None:
    """Check what `integrate` would, with remedies that name controls instead of parameters."""
    has_labels = state.design_keys["label_key"] is not None
    if state.protect_key is not None and not METHODS[name].protects:
        raise InputError(
            f"The method {name!r} cannot protect a condition. Use 'mnnet' or 'smnnet', or set "
            "Protect to no condition."
        )
    if METHODS[name].supervised and not has_labels:
        raise InputError(
            f"The method {name!r} needs cell-type labels. Choose a label column on Data, make "
            "labels on Markers or Clusters, or use 'mnnet'."
        )


def _create_option_control(name: str, field: FieldInfo) -> widgets.Widget:
    traits = {
        "description": name,
        "style": {"description_width": "120px"},
        "layout": {"width": "260px"},
    }
    if get_origin(field.annotation) is Literal:
        return widgets.Dropdown(options=get_args(field.annotation), value=field.default, **traits)
    if field.annotation in _WIDGETS_BY_TYPE:
        return _WIDGETS_BY_TYPE[field.annotation](value=field.default, **traits)
    return widgets.Text(placeholder=str(field.default), **traits)

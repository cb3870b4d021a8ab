"""The View tab: the UMAPs of two runs, side by side."""

from typing import Any

import ipywidgets as widgets

from mnnlab import Result, pl
from mnnlab.data.groups import Groups
from mnnlab.data.obs_columns import encode_design, encode_obs_column
from mnnlab.explorer.controls import (
    FULL_LABEL_STYLE,
    create_dropdown,
    set_dropdown_options,
)
from mnnlab.explorer.panel import App, Panel, get_selected_run, render_cached
from mnnlab.explorer.script import ADATA, Variable, format_call
from mnnlab.explorer.state import State

_BATCH_OPTION = "Batch"
_TYPE_OPTION = "Cell type"
_NAMES_OPTION = "Cluster name"
_GENE_OPTION = "A gene"
_METRICS_BY_OPTION = {"Local mixing": "mixing", "Distance moved": "moved"}
_COLUMN_PREFIX = "Column: "


class ViewPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.left = create_dropdown("Left")
        self.right = create_dropdown("Right")
        self.color = create_dropdown("Colour by")
        self.gene = widgets.Text(
            description="Gene",
            placeholder="Name, then Enter",
            continuous_update=False,
            style=FULL_LABEL_STYLE,
            layout={"width": "230px"},
        )
        self.highlight = create_dropdown("Highlight")
        controls = [self.left, self.right, self.color, self.gene, self.highlight]
        self.widget = widgets.VBox([self.create_row(*controls), self.output])
        self.watch_controls(controls)
        self._is_drawn = False

    def render_contents(self, state: State) -> list[Any]:
        self._is_drawn = False
        set_dropdown_options(self.left, list(state.runs))
        set_dropdown_options(self.right, list(state.runs), default_index=-1)
        self.gene.layout.display = "flex" if self.color.value == _GENE_OPTION else "none"
        if not state.runs:
            return ["Press Run to see the cells before and after correction."]
        groupings = _get_groupings(state)
        column_options = [f"{_COLUMN_PREFIX}{column}" for column in state.adata.obs]
        color_options = [*groupings, _GENE_OPTION, *_METRICS_BY_OPTION, *column_options]
        set_dropdown_options(self.color, color_options)
        group_options = [
            f"{option}: {name}" for option, groups in groupings.items() for name in groups.names
        ]
        set_dropdown_options(self.highlight, ["(nothing)", *group_options])

        if self.color.value == _GENE_OPTION and not self.gene.value.strip():
            return ["Type a gene's name and press Enter."]
        figure = render_cached(
            state,
            lambda: [self._draw_figure(state, groupings)],
            "view",
            [control.value for control in self.selectors],
            [state.hash_column(column) for column in self._list_drawn_columns(state)],
        )
        self._is_drawn = True
        return [figure]

    def _list_drawn_columns(self, state: State) -> list[str]:
        """List the columns of `obs` that the color and the highlight are read from."""
        grouping = self.highlight.value.partition(": ")[0]
        keys = [self._get_color_key(state), _get_grouping_columns(state).get(grouping)]
        return [key for key in keys if key and key in state.adata.obs]

    def _draw_figure(self, state: State, groupings: dict[str, Groups]) -> Any:
        results = self._get_results(state)
        grouping, _, group = self.highlight.value.partition(": ")
        mask = groupings[grouping].to_categorical() == group if group else None
        color: Any = self._get_color_key(state)
        if metric := _METRICS_BY_OPTION.get(self.color.value):
            color = {result.key: state.get_cell_metrics(result)[metric] for result in results}
        is_titled = self.color.value in (_TYPE_OPTION, _NAMES_OPTION, *_METRICS_BY_OPTION)
        title = self.color.value if is_titled else None
        return pl.umaps(*results, colour=color, title=title, highlight=mask)

    def list_statements(self, state: State) -> list[str]:
        if not self._is_drawn:
            return []
        keys = [result.key for result in self._get_results(state)]
        color: Any = self._get_color_key(state)
        if metric := _METRICS_BY_OPTION.get(self.color.value):
            calls = {key: format_call("measure_cells", ADATA, key=key) for key in keys}
            color = {key: Variable(f"{call}[{metric!r}]") for key, call in calls.items()}
        grouping, _, group = self.highlight.value.partition(": ")
        mask = None
        if group:
            column = _get_grouping_columns(state)[grouping]
            mask = Variable(f"adata.obs[{column!r}].astype(str) == {group!r}")
        call = format_call("pl.umaps", ADATA, key=keys, colour=color, highlight=mask)
        return [f"view_figure = {call}"]

    def select_names(self, names_key: str) -> None:
        self.preselect(self.color, _NAMES_OPTION)

    def _get_results(self, state: State) -> list[Result]:
        return [get_selected_run(state, dropdown) for dropdown in (self.left, self.right)]

    def _get_color_key(self, state: State) -> str | None:
        """Return the selected column or gene. `None` is the batches."""
        option = self.color.value
        if option == _BATCH_OPTION:
            return None
        if option == _GENE_OPTION:
            return self.gene.value.strip()
        return _get_grouping_columns(state).get(option) or option.removeprefix(_COLUMN_PREFIX)


def _get_grouping_columns(state: State) -> dict[str, Any]:
    """Return the column of each option that has groups to highlight."""
    columns = {
        _BATCH_OPTION: state.batch_key,
        _NAMES_OPTION: state.names_key,
        _TYPE_OPTION: state.label_column if state.label_column != state.names_key else None,
    }
    return {option: column for option, column in columns.items() if column}


def _get_groupings(state: State) -> dict[str, Groups]:
    obs = state.adata.obs
    groupings = {_BATCH_OPTION: encode_design(obs, state.design_keys["batch_key"]).batches}
    for option, column in _get_grouping_columns(state).items():
        if option != _BATCH_OPTION:
            groupings[option] = encode_obs_column(obs, column, "label_key")
    return groupings

"""The status line, which names the open data and counts its cells, batches and labels."""

from typing import Any

from mnnlab import MnnlabError
from mnnlab.data.obs_columns import encode_design
from mnnlab.errors import format_names
from mnnlab.explorer.panel import App, Panel
from mnnlab.explorer.state import State
from mnnlab.explorer.worker import format_error
from mnnlab.io.paths import derive_unique_names
from mnnlab.show.markup import render_tag


class StatusPanel(Panel):
    def __init__(self, app: App) -> None:
        super().__init__(app)
        self.widget = self.output

    def render_contents(self, state: State) -> list[Any]:
        file_names = derive_unique_names(state.source.files)
        title = format_names(file_names, 3) if file_names else "Data from the notebook"
        line = render_tag("b", title) + ": "
        try:
            line += _describe_cells(state)
            line += _describe_design(state)
        except MnnlabError as error:
            line += format_error(error)
        return [line]


def _describe_cells(state: State) -> str:
    n_passed = state.adata.n_obs
    n_total = state.source.adata.n_obs + state.source.n_removed_cells
    return f"{n_passed:,} of {n_total:,} cells. " if n_passed < n_total else f"{n_total:,} cells. "


def _describe_design(state: State) -> str:
    keys = state.design_keys
    design = encode_design(state.adata.obs, **keys)
    batches = f"{len(design.batches)} batches in {keys['batch_key']!r}"
    if not design.labels:
        return f"{batches}, and no labels."
    return f"{batches}, and {len(design.labels)} labels in {keys['label_key']!r}."

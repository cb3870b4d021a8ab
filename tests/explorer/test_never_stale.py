"""After any sequence of actions, a panel shows what an explorer of the saved file would."""

import random
import re
from functools import partial

import ipywidgets as widgets
import pytest

import mnnlab
from tests.explorer.test_explorer import click_and_wait, run_method
from tests.helpers import simulate_with_markers

CONTROL_TYPES = (
    widgets.Dropdown,
    widgets.Text,
    widgets.Checkbox,
    widgets.FloatText,
    widgets.BoundedIntText,
)


pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fast_figures")]


def list_controls(widget):
    if isinstance(widget, widgets.Box):
        return [control for child in widget.children for control in list_controls(child)]
    return [widget] if isinstance(widget, CONTROL_TYPES) else []


def list_result_panels(explorer):
    return [panel for title, panel in explorer.panels.items() if title not in ("Data", "Export")]


def select_random_option(dropdown, rng):
    dropdown.index = rng.randrange(len(dropdown.options)) if dropdown.options else None


def run_random_method(explorer, rng):
    run_method(explorer, rng.choice(["mnnet", "smnnet"]), k=rng.choice([0, 20, 40, 40]))


def change_dropdown(explorer, rng):
    dropdowns = [
        control
        for panel in list_result_panels(explorer)
        for control in list_controls(panel.widget)
        if isinstance(control, widgets.Dropdown)
    ]
    select_random_option(rng.choice(dropdowns), rng)


def change_column(explorer, rng):
    data = explorer.data
    select_random_option(rng.choice([data.label, data.label, data.batch]), rng)


def change_threshold(explorer, rng):
    slider = explorer.data.sliders["counts"]
    slider.lower = rng.choice([0, 0, 2000, slider.max])


def select_gene(explorer, rng):
    if explorer.results:
        explorer.view.color.label = "A gene"
    explorer.view.gene.value = rng.choice(["Gene1", "absent"])


def assign_labels(explorer, rng):
    explorer.labels.markers.value = rng.choice(["A: Gene1\nB: Gene2", "C: Gene3", "D: absent", "?"])
    click_and_wait(explorer, explorer.labels.assign)


def open_file(explorer, rng):
    explorer.data.path.value = rng.choice(["a.h5ad", "b.h5ad", "absent.h5ad", "absent.h5"])
    click_and_wait(explorer, explorer.data.open)


def change_resolution(explorer, rng):
    explorer.clusters.resolution.value = rng.choice([0.5, 1.0, -1])


def name_clusters(explorer, rng):
    click_and_wait(explorer, explorer.clusters.cluster)
    for field in list(explorer.clusters.name_fields.values())[:2]:
        field.value = rng.choice(["A", "B", ""])
    click_and_wait(explorer, explorer.clusters.use_names)


def click_button(explorer, rng):
    buttons = [explorer.degs.compare, explorer.checks.check, explorer.export.study]
    click_and_wait(explorer, rng.choice(buttons))


ACTIONS = [
    *[run_random_method] * 2,
    *[change_dropdown] * 4,
    *[name_clusters] * 2,
    change_column,
    change_threshold,
    select_gene,
    assign_labels,
    open_file,
    change_resolution,
    click_button,
]
STEPS_PER_COMPARISON = 3


def reopen_explorer(explorer):
    """Open the saved data in a new explorer, and select and compute what `explorer` shows."""
    mnnlab.write(explorer.adata, "saved.h5ad")
    reopened = mnnlab.explore("saved.h5ad")
    reopened.data.label.value = explorer.data.label.value if explorer.state.label_column else None
    for panel, reopened_panel in zip(*map(list_result_panels, (explorer, reopened)), strict=True):
        for control, reopened_control in zip(
            panel.selectors, reopened_panel.selectors, strict=True
        ):
            reopened_panel.preselect(reopened_control, control.value)
    for title, button_name in (("Checks", "check"), ("DEGs", "compare")):
        if explorer.panels[title].output.value:
            click_and_wait(reopened, getattr(reopened.panels[title], button_name))
    reopened.refresh_panels()
    return reopened


def get_names(explorer):
    return {cluster: field.value for cluster, field in explorer.clusters.name_fields.items()}


def get_stable_output(panel):
    """Return the panel's HTML without run times and memory use."""
    return re.sub(r"[\d.,]+ (s|MiB)<", "", panel.output.value)


def test_panels_never_show_stale_output(monkeypatch):
    monkeypatch.setattr(mnnlab, "check", partial(mnnlab.check, trials=False))
    adata = simulate_with_markers()[0][::2].copy()
    adata.write_h5ad("a.h5ad")
    adata[20:].copy().write_h5ad("b.h5ad")
    explorer = mnnlab.explore("a.h5ad")
    run_method(explorer, "mnnet")
    rng = random.Random(0)
    for step, action in enumerate(rng.sample(ACTIONS, len(ACTIONS)), 1):
        action(explorer, rng)
        explorer.wait()
        outputs = [panel.output.value for panel in explorer.panels.values()]
        assert "Something unexpected" not in "".join([*outputs, explorer.worker.message.value])
        if not explorer.results:
            explorer.history.restore_buttons[-1].click()
        if step % STEPS_PER_COMPARISON:
            continue
        reopened = reopen_explorer(explorer)
        assert get_names(explorer) == get_names(reopened)
        for panels in zip(*map(list_result_panels, (explorer, reopened)), strict=True):
            assert get_stable_output(panels[0]) == get_stable_output(panels[1]), step
    assert explorer.state.names_key

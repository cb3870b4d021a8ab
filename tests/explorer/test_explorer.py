"""The explorer, driven through its widgets without a browser."""

import re
import runpy
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import mnnlab
from mnnlab.explorer.worker import format_error
from tests.helpers import simulate_adata, simulate_with_markers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fast_figures")]


def click_and_wait(explorer, button):
    """Click `button`, and return the message that its job leaves."""
    button.click()
    explorer.wait()
    return explorer.worker.message.value


def run_method(explorer, method, **options):
    explorer.method.method.value = method
    for name, value in options.items():
        explorer.method.controls[name].value = value
    return click_and_wait(explorer, explorer.method.run)


@pytest.fixture
def explorer():
    return mnnlab.explore(simulate_with_markers()[0])


def test_explore_guesses_columns_and_does_not_modify_its_input():
    adata = simulate_adata()
    adata.obs.columns = ["orig.ident", "CellType"]
    adata.obs.insert(0, "sex", np.arange(160) % 2)
    explorer = mnnlab.explore(adata)
    assert explorer.data.batch.value == "orig.ident"
    assert explorer.data.label.value == "CellType"
    assert "Finished mnnet" in run_method(explorer, "mnnet")
    assert not adata.obsm
    assert not adata.uns


def test_explore_never_guesses_a_label_column_as_the_batch():
    adata = simulate_adata()
    adata.obs.columns = ["day", "cell_type"]
    explorer = mnnlab.explore(adata)
    assert "Choose the batch column" in explorer.status.output.value
    assert "Choose the batch column" in run_method(explorer, "mnnet")
    explorer.data.batch.value = "day"
    assert "Finished" in run_method(explorer, "mnnet")


def test_method_panel_builds_its_controls_from_each_schema(explorer):
    for method in explorer.method.method.options:
        explorer.method.method.value = method
        actual = {option: control.value for option, control in explorer.method.controls.items()}
        assert actual == mnnlab.METHODS[method].options().model_dump()


def test_view_panel_redraws_every_color_option_without_recomputing(explorer, monkeypatch):
    run_method(explorer, "mnnet")
    run_method(explorer, "seurat")
    monkeypatch.setattr(mnnlab, "integrate", None)
    monkeypatch.setattr("mnnlab.tools.umap.embed_points", None)
    assert "Finished" in run_method(explorer, "mnnet")
    view = explorer.view
    view.left.value = "seurat"
    view.gene.value = "Gene1"
    outputs = set()
    for option in view.color.options:
        view.color.value = option
        outputs.add(view.output.value)
    view.highlight.index = 1
    assert len(outputs | {view.output.value}) == len(view.color.options) + 1
    assert all("<img" in output for output in outputs)


def test_refresh_draws_only_the_figures_whose_input_changed(explorer, monkeypatch):
    run_method(explorer, "mnnet")
    outputs = [explorer.view.output.value, explorer.pairs.output.value]
    monkeypatch.setattr(mnnlab.pl, "umaps", None)
    monkeypatch.setattr(mnnlab.pl, "pairs", None)
    explorer.refresh_panels()
    assert [explorer.view.output.value, explorer.pairs.output.value] == outputs
    assert all("<img" in output for output in outputs)


def test_data_panel_filters_cells_and_restores_the_runs_of_earlier_thresholds(explorer):
    run_method(explorer, "mnnet")
    unfiltered_id = explorer.results["mnnet"].fit.id
    slider = explorer.data.sliders["counts"]
    slider.lower = 2500
    assert explorer.results == {}
    run_method(explorer, "mnnet")
    assert 0 < len(explorer.results["mnnet"].embedding) < 360
    slider.lower = 0
    assert explorer.results["mnnet"].fit.id == unfiltered_id


def test_data_panel_applies_thresholds_that_remove_every_cell(explorer):
    slider = explorer.data.sliders["counts"]
    slider.lower = slider.max
    assert slider.lower == slider.max
    assert "No cell is left" in explorer.status.output.value
    assert "No cell is left" in run_method(explorer, "mnnet")


@pytest.mark.parametrize("path_text", ["day1.h5ad; day2.h5ad", "day*.h5ad"])
def test_data_panel_opens_several_files_as_batches(explorer, path_text):
    for day in (1, 2):
        adata = simulate_adata(40, 30, rng=day)
        del adata.obs["batch"]
        adata.write_h5ad(f"day{day}.h5ad")
    explorer.data.path.value = path_text
    click_and_wait(explorer, explorer.data.open)
    assert re.search(r"day2&#(x27|39);</b>: 140 cells\. 2 batches", explorer.status.output.value)


def test_stop_keeps_earlier_runs(explorer):
    run_method(explorer, "mnnet")
    training_started = threading.Event()
    explorer.worker.stage.observe(
        lambda change: "Training" in change.new and training_started.set(), "value"
    )
    explorer.method.method.value = "mmd_resnet"
    explorer.method.run.click()
    assert training_started.wait(60)
    assert "Stopped" in click_and_wait(explorer, explorer.worker.stop)
    assert list(explorer.results) == ["uncorrected", "mnnet"]
    assert not explorer.method.run.disabled


def test_stop_at_the_end_of_a_job_does_not_interrupt_the_redraw(explorer):
    run_method(explorer, "mnnet")
    explorer.view.color.value = "A gene"
    explorer.view.gene.value = "Gene1"
    button = explorer.view.create_button("Late", lambda _: explorer.worker.stop.click())
    click_and_wait(explorer, button)
    assert "<img" in explorer.view.output.value


def test_explorer_displays_input_errors_and_keeps_its_runs(explorer):
    assert "Run a method first" in click_and_wait(explorer, explorer.export.study)
    assert "k=0 is not valid" in run_method(explorer, "mnnet", k=0)
    explorer.data.label.index = 0
    assert "needs cell-type labels. Choose a label column" in run_method(explorer, "ismnn")
    run_method(explorer, "seurat")
    explorer.view.color.value = "A gene"
    explorer.view.gene.value = "Gen7"
    assert re.search("Did you mean &#(x27|39);Gene7", explorer.view.output.value)
    explorer.data.path.value = "absent.h5ad"
    assert "There is no file" in click_and_wait(explorer, explorer.data.open)
    assert "seurat" in explorer.results


def test_format_error_names_the_control_of_the_invalid_parameter():
    error = mnnlab.InputError("Any wording.", parameter="protect_key")
    assert "Any wording. Here, protect_key is the menu Protect" in str(format_error(error))


def test_pairs_checks_and_degs_panels_show_a_supervised_run(explorer):
    run_method(explorer, "ismnn", stopping="fixed", rounds=3)
    pairs = explorer.pairs
    unfiltered_output = pairs.output.value
    assert pairs.round.options == (1, 2, 3)
    pairs.from_batch.index = 2
    assert "<img" in pairs.output.value
    assert pairs.output.value != unfiltered_output
    click_and_wait(explorer, explorer.checks.check)
    for expected in ("Use ismnn", "saw the labels", "Over-correction trial"):
        assert expected in explorer.checks.output.value
    click_and_wait(explorer, explorer.degs.compare)
    assert ">Gene1</td>" in explorer.degs.output.value


def test_degs_panel_pages_searches_and_saves_the_whole_table(explorer):
    run_method(explorer, "mnnet")
    degs = explorer.degs
    degs.table.only_significant.value = False
    click_and_wait(explorer, degs.compare)
    listed_genes = []
    for page in range(1, degs.table.page.max + 1):
        degs.table.page.value = page
        listed_genes += re.findall(r">(Gene\d+)<", degs.output.value)
    degs.table.search.value = "gene11"
    assert len(re.findall(r">Gene11\d?<", degs.output.value)) == 11
    click_and_wait(explorer, degs.save)
    assert listed_genes == pd.read_csv("reports/explorer/degs.csv")["gene"].tolist()
    assert len(listed_genes) == 120
    degs.versus.index = len(degs.versus.options) - 1
    assert degs.output.value == ""


def test_exports_repeat_a_run_on_marker_labels_and_overwrite_nothing(explorer):
    explorer.labels.markers.value = "A: Gene1\nB/b: Gene2, Gene3\n"
    assert "now the labels" in click_and_wait(explorer, explorer.labels.assign)
    explorer.data.sliders["counts"].lower = 1800
    explorer.wait()  # the remaining cells are labeled again
    run_method(explorer, "smnnet", k=15)
    expected = explorer.results["smnnet (k=15)"].embedding
    explorer.export.directory.value = "out"
    Path("out").mkdir()
    Path("out/analysis.py").write_text("# The user's script")

    assert "analysis-2.py" in click_and_wait(explorer, explorer.export.code)
    actual = runpy.run_path("out/analysis-2.py")["adata"].obsm["X_smnnet (k=15)"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    for _ in range(2):
        assert "study.yml" in click_and_wait(explorer, explorer.export.study)
    assert yaml.safe_load(Path("out/study.yml").read_text()) == {
        "data": ["data.h5ad"],
        "batch_key": "batch",
        "qc": {"min_counts": 1800},
        "markers": {"A": ["Gene1"], "B/b": ["Gene2", "Gene3"]},
        "methods": [{"smnnet": {"k": 15}}],
        "out": "reports",
    }
    run_method(explorer, "mnnet")
    assert "study-2.yml" in click_and_wait(explorer, explorer.export.study)
    assert "out: reports-2" in Path("out/study-2.yml").read_text()


def test_history_panel_restores_clusters_and_menus_and_confirms_before_discarding(explorer):
    run_method(explorer, "mnnet")
    clusters = explorer.clusters
    clusters.resolution.value = 0.3
    click_and_wait(explorer, clusters.cluster)
    clusters.name_fields["cluster 1"].value = "T cell"
    explorer.conditions.sample.value = "batch"
    explorer.data.sliders["counts"].lower = 2000
    history = explorer.history
    assert "mnnet" not in explorer.results
    assert not clusters.name_fields
    clusters.resolution.value = 1
    explorer.conditions.sample.index = 0
    history.discard_buttons[0].click()
    assert "Click again" in history.discard_buttons[0].description
    history.restore_buttons[0].click()
    assert explorer.results["mnnet"].adata.n_obs == 360
    assert explorer.data.sliders["counts"].lower == 0
    assert (clusters.run.value, clusters.resolution.value) == ("mnnet", 0.3)
    assert clusters.name_fields["cluster 1"].value == "T cell"
    assert explorer.conditions.sample.value == "batch"
    assert explorer.conditions.group_key.value == "leiden_mnnet_0.3_name"

    explorer.data.sliders["counts"].lower = 2000
    for button in 2 * history.discard_buttons:
        button.click()
    assert history.restore_buttons == []
    explorer.data.sliders["counts"].lower = 0
    assert explorer.results == {}


def test_message_is_displayed_in_the_row_of_its_button(explorer):
    for button in (explorer.export.study, explorer.clusters.annotate, explorer.data.open):
        assert click_and_wait(explorer, button)
        (slot,) = find_parents(explorer.widget, explorer.worker.message)
        assert find_parents(explorer.widget, slot) == find_parents(explorer.widget, button)


def test_doublet_removal_reports_progress_and_saves_its_scores(explorer):
    stages = []
    explorer.worker.stage.observe(lambda change: stages.append(change.new), "value")
    explorer.data.doublets.value = True
    explorer.wait()
    assert any("doublets" in stage for stage in stages)
    click_and_wait(explorer, explorer.data.save)
    table = pd.read_csv("reports/explorer/quality.csv", index_col=0)
    assert len(table) == 360
    expected = table.loc[table["passed"], "doublet_score"]
    np.testing.assert_allclose(explorer.adata.obs["mnnlab_doublet_score"], expected, atol=1e-6)


def find_parents(widget, child):
    children = getattr(widget, "children", ())
    parents = [parent for item in children for parent in find_parents(item, child)]
    return [widget, *parents] if child in children else parents

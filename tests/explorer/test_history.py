"""The explorer's table of names, exported code and saved file all follow one history."""

import runpy
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mnnlab
from tests.explorer.test_explorer import click_and_wait, run_method
from tests.explorer.test_never_stale import get_names
from tests.helpers import simulate_adata, simulate_with_markers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fast_figures")]

NAMES_KEY = "leiden_mnnet_0.5_name"


@pytest.fixture
def explorer(fast_figures):
    """Filter, integrate, name three types from a file, and name one subcluster of type A."""
    adata = simulate_with_markers()[0]
    # Weak variation within type A, which only its own clustering divides.
    adata.X[np.flatnonzero(adata.obs["cell_type"] == "type 1")[::2], -5:] *= 3
    del adata.obs["cell_type"]
    adata.obs["mouse"] = [f"mouse {row % 6}" for row in range(adata.n_obs)]
    adata.obs["diet"] = [("control", "fat")[row % 2] for row in range(adata.n_obs)]
    adata.write_h5ad("cells.h5ad")
    Path("markers.csv").write_text("cell_type,gene\nA,Gene1\nB,Gene2\nC,Gene3\nD,Absent1\n")
    explorer = mnnlab.explore("cells.h5ad")
    explorer.data.sliders["counts"].lower = 1800
    run_method(explorer, "mnnet")
    clusters = explorer.clusters
    click_and_wait(explorer, clusters.cluster)
    explorer.labels.path.value = "markers.csv"
    assert "4 markers of 4 types" in click_and_wait(explorer, explorer.labels.load)
    assert "3 of 3 clusters got a name" in click_and_wait(explorer, clusters.annotate)
    clusters.within.value = "A"
    assert "subclusters" in click_and_wait(explorer, clusters.cluster)
    assert "A 2" in clusters.name_fields
    clusters.name_fields["A 1"].value = "naive A"
    return explorer


def rename_type(explorer, old_name, new_name):
    (field,) = (item for item in explorer.clusters.name_fields.values() if item.value == old_name)
    field.value = new_name


def get_table_text(explorer):
    rows = explorer.clusters.name_table.children
    return [row.children[1].value for row in rows] + [explorer.clusters.absent_markers.value]


def compare_diets(explorer):
    explorer.conditions.sample.value = "mouse"
    explorer.conditions.condition.value = "diet"
    assert "Wrote" in click_and_wait(explorer, explorer.conditions.save)


def test_every_tab_follows_the_table_of_names(explorer):
    *rows, absent_markers = get_table_text(explorer)
    assert all("score " in row and "runner-up" in row and "margin" in row for row in rows[:3])
    assert "D: Absent1" in absent_markers
    menus = [explorer.degs.group_key, explorer.conditions.group_key, explorer.map.label_key]
    assert [menu.value for menu in menus] == [NAMES_KEY] * 3
    assert explorer.state.label_column == NAMES_KEY
    compare_diets(explorer)

    rename_type(explorer, "A", "T cell")
    expected = {"naive A", "T cell", "B", "C"}
    assert set(explorer.adata.obs[NAMES_KEY]) == set(explorer.degs.group.options) == expected
    assert explorer.clusters.name_fields["A 1"].value == "naive A"
    assert explorer.clusters.name_fields["A 2"].placeholder == "T cell"
    assert explorer.clusters.within.label == "T cell (subclusters)"
    assert "Cluster name: T cell" in explorer.view.highlight.options
    assert "names have changed" in explorer.conditions.output.value
    click_and_wait(explorer, explorer.conditions.compare)
    assert "T cell" in explorer.conditions.group_filter.value + explorer.conditions.output.value

    click_and_wait(explorer, explorer.clusters.annotate)
    assert explorer.clusters.name_fields["A 1"].value == "naive A"
    explorer.clusters.name_fields["A 1"].value = ""
    assert "naive A" not in set(explorer.adata.obs[NAMES_KEY])


def test_exported_code_repeats_cells_clusters_names_and_every_table(explorer, monkeypatch):
    monkeypatch.setattr(mnnlab, "check", partial(mnnlab.check, trials=False))
    rename_type(explorer, "B", 'B\'s "precursor"')
    run_method(explorer, "smnnet")
    rename_type(explorer, "C", "first guess")
    rename_type(explorer, "first guess", "NK")
    compare_diets(explorer)
    mnnlab.read("cells.h5ad")[::3].copy().write_h5ad("query.h5ad")
    explorer.map.path.value = "query.h5ad"
    for button in (explorer.degs.save, explorer.map.save, explorer.checks.check):
        assert "alert" not in click_and_wait(explorer, button)
    assert "other labels than these" in explorer.checks.output.value
    explorer.view.color.value = "Local mixing"
    explorer.view.highlight.value = "Cluster name: NK"
    click_and_wait(explorer, explorer.export.code)

    directory = Path("reports/explorer").absolute()
    monkeypatch.chdir(directory)
    assert "first guess" not in Path("analysis.py").read_text()
    with pytest.warns(mnnlab.MnnlabWarning):  # of the absent marker
        variables = runpy.run_path("analysis.py")
    expected = explorer.adata
    assert expected.n_obs < 360
    pd.testing.assert_frame_equal(variables["adata"].obs, expected.obs, check_categorical=False)
    assert set(variables["adata"].obsm) == set(expected.obsm)
    for key, embedding in expected.obsm.items():
        np.testing.assert_allclose(variables["adata"].obsm[key], embedding, atol=1e-3)
    for name in ("genes", "composition"):
        saved = pd.read_csv(f"conditions_{name}.csv")
        assert variables[name]["group"].tolist() == saved["group"].tolist()
        np.testing.assert_allclose(variables[name]["p_adjusted"], saved["p_adjusted"], atol=1e-4)
    degs = pd.read_csv("degs.csv").set_index("gene").loc[variables["degs"]["gene"]]
    np.testing.assert_allclose(variables["degs"]["z"], degs["z"], atol=1e-4)
    column = f"{NAMES_KEY}_predicted"
    assert (
        variables["query"].obs[column].tolist() == mnnlab.read("mapped.h5ad").obs[column].tolist()
    )
    assert set(variables["checks"]) == {"X_mnnet", "X_smnnet"}
    assert {"view_figure", "umaps_figure", "dots_figure", "pairs", "ranking"} <= set(variables)


def test_saved_file_reopens_with_its_qc_runs_clusters_and_names(explorer, monkeypatch):
    rename_type(explorer, "B", "B cell")
    click_and_wait(explorer, explorer.export.data)
    with monkeypatch.context() as patch:
        for name in ("integrate", "cluster", "filter_cells"):
            patch.setattr(mnnlab, name, None)
        reopened = mnnlab.explore("reports/explorer/explored.h5ad")
    assert list(reopened.results) == ["uncorrected", "mnnet"]
    assert "of 360 cells" in reopened.status.output.value
    assert "<img" in reopened.view.output.value
    assert get_names(reopened) == get_names(explorer)
    assert get_table_text(reopened) == get_table_text(explorer)
    assert reopened.labels.markers.value == explorer.labels.markers.value
    assert reopened.conditions.group_key.value == reopened.state.label_column == NAMES_KEY

    slider = reopened.data.sliders["counts"]
    slider.lower = 0
    assert slider.lower == 1800
    assert "Open the original files" in reopened.worker.message.value
    slider.lower = 2200
    assert reopened.results == {}
    reopened.history.restore_buttons[0].click()

    reopened.clusters.name_fields["A 2"].value = "memory A"
    click_and_wait(reopened, reopened.export.code)
    actual = runpy.run_path("reports/explorer/analysis.py")["adata"].obs[NAMES_KEY]
    assert actual.tolist() == reopened.adata.obs[NAMES_KEY].tolist()
    assert {"naive A", "memory A", "B cell"} <= set(actual)


def test_explore_restores_work_that_was_done_in_code():
    adata = mnnlab.filter_cells(simulate_adata(), min_counts=1500.5)
    adata.obs["lane"] = np.arange(adata.n_obs) % 2
    mnnlab.integrate(adata, batch_key=["batch", "lane"])
    mnnlab.cluster(adata, resolution=0.7)
    mnnlab.rename_clusters(adata, {"cluster 1": "MAIT"})
    original = adata.copy()
    explorer = mnnlab.explore(adata)
    assert explorer.state.qc == {}
    explorer.data.label.index = 0
    assert list(explorer.results) == ["mnnet"]
    assert explorer.clusters.name_fields["cluster 1"].value == "MAIT"
    explorer.clusters.name_fields["cluster 2"].value = "Treg"
    assert {"MAIT", "Treg"} <= set(explorer.adata.obs["annotation"])
    explorer.adata.X.data[:] = 0
    assert (adata.X != original.X).nnz == 0
    assert adata.obs.equals(original.obs)
    assert mnnlab.get_history(adata).equals(mnnlab.get_history(original))


@pytest.mark.parametrize(
    "pattern",
    [
        "version_1/**/integrated",
        "version_2/**/integrated",
        "version_3/reference",
        "version_4/integrated",
    ],
)
def test_file_without_history_reopens_with_its_runs(pattern):
    shutil.copy(min(Path(__file__).parents[1].glob(f"fixtures/{pattern}.h5ad")), "old.h5ad")
    adata = mnnlab.read("old.h5ad")
    explorer = mnnlab.explore("old.h5ad")
    assert {result.key for result in explorer.results.values()} == set(adata.uns["mnnlab"])
    assert "<img" in explorer.view.output.value
    assert "Found" in click_and_wait(explorer, explorer.clusters.cluster)

"""Check that the manual matches the code, and that its examples run."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KDTree

import mnnlab
from mnnlab.metrics.catalog import METRICS
from mnnlab.study.settings import DataSettings
from mnnlab.study.study import load_study

ROOT = Path(__file__).parents[1]
SUBMODULES = ("pl", "show", "datasets")
DISTRIBUTION_NAMES = {"bs4": "beautifulsoup4", "sklearn": "scikit-learn", "yaml": "pyyaml"}


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def find_code_blocks(text, language):
    return re.findall(rf"^```{re.escape(language)}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_python_blocks(page_name):
    """Execute the Python blocks of a page in order, and return their variables."""
    namespace = {}
    for block in find_code_blocks(read_page(page_name), "python"):
        exec(compile(block, page_name, "exec"), namespace)
    plt.close("all")
    return namespace


def list_anchors(path):
    """List the anchors that GitHub and MyST derive from the headings of a Markdown file."""
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("method", mnnlab.METHODS.values(), ids=mnnlab.METHODS)
def test_methods_page_lists_every_option_and_limit(method):
    text = read_page("methods.md")
    limits_row = rf"\| `{method.name}` \|.* {method.most_cells:,} \| {method.most_batches:,} \|"
    assert re.search(limits_row, text)
    for name, field in method.options.model_fields.items():
        assert f"| `{name}` | {field.default} |" in text


def test_reports_page_lists_every_setting():
    text = read_page("reports.md")
    assert [name for name in DataSettings.model_fields if f"`{name}`" not in text] == []


def test_metrics_page_lists_every_metric():
    text = read_page("metrics.md")
    assert [name for name in METRICS if f"`{name}`" not in text] == []


def test_load_study_accepts_the_example(tmp_path):
    for name in ("pancreas.h5ad", "day1.csv", "day2.csv", "cells.csv"):
        (tmp_path / name).touch()
    study_path = tmp_path / "study.yml"
    study_path.write_text(find_code_blocks(read_page("reports.md"), "yaml")[0])
    assert [len(entry.variants) for entry in load_study(study_path).datasets] == [5, 2]


def test_links_point_to_existing_files_and_headings():
    for source in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^):]+)\)", source.read_text(encoding="utf-8")):
            relative_path, _, anchor = link.partition("#")
            target = source.parent / relative_path if relative_path else source
            assert target.exists(), f"{source.name} links to {link}"
            assert not anchor or anchor in list_anchors(target), f"{source.name} links to {link}"


def test_api_page_lists_every_public_name_once():
    expected = [name for name in mnnlab.__all__ if name not in (*SUBMODULES, "__version__")]
    for submodule in SUBMODULES:
        expected += [f"{submodule}.{name}" for name in getattr(mnnlab, submodule).__all__]
    actual = re.findall(r"(?m)^   mnnlab\.([\w.]+)$", read_page("api.md"))
    assert sorted(actual) == sorted(expected)


def test_imported_packages_are_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["peers"]
    declared = {re.match(r"[\w-]+", line)[0].lower().replace("-", "_") for line in requirements}
    source = "".join(path.read_text() for path in (ROOT / "mnnlab").rglob("*.py"))
    matches = re.findall(r"(?m)^ *(?:import (\w+)[\w. ]*$|from (\w+)[\w.]* import )", source)
    modules = set(map("".join, matches)) - sys.stdlib_module_names - {"mnnlab"}
    imported = {DISTRIBUTION_NAMES.get(name, name).lower().replace("-", "_") for name in modules}
    assert imported - declared == set()


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Run the tutorial, and return its variables with its working `directory`."""
    directory = tmp_path_factory.mktemp("tutorial")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        return run_python_blocks("tutorial.md") | {"directory": directory}


@pytest.mark.slow
def test_tutorial_for_scanpy_users_finds_the_simulated_response(tutorial):
    simulated = tutorial["simulated"]
    adata = tutorial["adata"]
    true_types = simulated.obs.loc[adata.obs_names, "cell_type"]
    assert np.mean(adata.obs["annotation"].astype(str) == true_types.astype(str)) > 0.95
    warned_checks = tutorial["checks"].query("level == 'warning'")
    assert set(warned_checks.index) <= {"Over-correction trial"}
    assert tutorial["checks"].loc["Batch effect", "figures"]["evident"]

    responding = tutorial["responding"]
    assert set(responding["group"]) == {"type 1"}
    assert set(responding["gene"]) == set(simulated.var_names[simulated.var["responds"]])

    expanded_type = tutorial["composition"].set_index("group").loc["type 4"]
    assert expanded_type["share_treated"] > 2 * expanded_type["share_control"]
    assert (tutorial["directory"] / "reports" / "index.html").exists()


class ExactNNDescent:
    """Replaces the index of `scanpy.tl.ingest`, which numba takes over a minute to compile."""

    def __init__(self, data, metric, init_graph, **_):
        assert len(init_graph) == len(data)  # as pynndescent requires
        self.tree = KDTree(data, metric=metric)

    def query(self, points, k, _):
        distances, indices = self.tree.query(points, k)
        return indices, distances


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize(
    "pattern", ["integrated.h5ad", "reports/*/*/integrated.h5ad"], ids=["write", "report"]
)
def test_scanpy_and_export_recipes_work_on_saved_files(tutorial, pattern, tmp_path, monkeypatch):
    monkeypatch.setattr("pynndescent.NNDescent", ExactNNDescent)
    monkeypatch.chdir(tmp_path)
    shutil.copy(next(tutorial["directory"].glob(pattern)), "integrated.h5ad")
    simulated = tutorial["simulated"]
    new_sample = anndata.AnnData(simulated.X[:100], var=simulated.var[[]])
    mnnlab.write(new_sample, "new_sample.h5ad")

    variables = run_python_blocks("other_tools.md")

    top_markers = variables["markers"].groupby("group").head(3)
    assert top_markers["logfoldchanges"].between(0.5, 8).all()
    is_differential = simulated.var["marker_of"].notna() | simulated.var["responds"]
    assert is_differential[top_markers["names"]].all()

    query = variables["query"]
    cluster_key = variables["cluster_key"]
    true_types = simulated.obs["cell_type"].to_numpy()[: query.n_obs]
    for column in (cluster_key, f"{cluster_key}_predicted"):
        confusion = pd.crosstab(query.obs[column].to_numpy(), true_types)
        assert confusion.max(axis=1).sum() > 0.95 * query.n_obs
    assert np.isfinite(query.obsm["X_umap_of_mnnet"]).all()

    browser_data = anndata.read_h5ad("cellxgene.h5ad")
    assert browser_data.var_names.is_unique
    assert browser_data.X.max() < np.log1p(10_000)
    assert browser_data.obsm["X_umap"].shape == (browser_data.n_obs, 2)

    cells = pd.read_csv("cells.csv.gz")
    assert {"cell", "barcode", "cluster", "umap_1", "mnnlab_1"} <= set(cells)

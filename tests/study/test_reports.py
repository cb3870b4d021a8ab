"""Complete reports, executed in real kernels, from data whose names need escaping."""

import html
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

import numpy as np
import pandas as pd
import pytest

import mnnlab
from mnnlab.metrics.catalog import METRICS
from mnnlab.study.index import write_index
from tests.helpers import run_integration, simulate_adata

pytestmark = pytest.mark.slow

CELL_TYPES = ["<script>alert(1)</script>", "=SUM(A1) {x} $a$", "T/NK \"细胞\" 'b'"]
DATASET_NAME = "{odd} $x$ <i>données"


class FinishedStudy(NamedTuple):
    data_path: Path
    arguments: dict
    dataset_directory: Path
    output_directory: Path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("confidential {folder}")
    adata = simulate_adata(150, 130, n_genes=200)
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(CELL_TYPES)
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories(["007", "</td><img src=x>"])
    del adata.varm["true_expression"]
    adata.obsm["X_external"] = np.random.default_rng(0).normal(size=(adata.n_obs, 8))
    data_path = directory / f"{DATASET_NAME}.h5ad"
    adata.write_h5ad(data_path)
    markers = adata.var.groupby("marker_of", observed=True).groups
    gene_sets = [[f"<b>{cell_type}", "", *genes] for cell_type, genes in markers.items()]
    gene_sets.append(["all", "", *adata.var_names])
    (directory / "sets.gmt").write_text("\n".join(map("\t".join, gene_sets)))
    output_directory = directory / "out"
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("user data")
    arguments = {
        "batch_key": "batch",
        "label_key": "cell_type",
        "methods": ["mnnet", "ismnn", "obsm:X_external"],
        "out": output_directory,
        "gene_sets": directory / "sets.gmt",
        "qc": {"min_counts": np.int64(1500)},
    }
    original_bytes = data_path.read_bytes()
    index_path = mnnlab.report(data_path, **arguments)
    assert data_path.read_bytes() == original_bytes
    dataset_directory = next(index_path.parent.glob("*/comparison.html")).parent
    return FinishedStudy(data_path, arguments, dataset_directory, output_directory)


def open_expanded(page, path):
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")


def test_pages_are_self_contained_and_relocatable(study, page, tmp_path):
    directory = shutil.copytree(study.output_directory, tmp_path / "relocated")
    problems = []

    def record_request(request):
        if not request.url.startswith("data:") and not request.is_navigation_request():
            problems.append(request.url)

    def record_dialog(dialog):
        problems.append("a script ran")
        dialog.dismiss()

    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", record_dialog)
    page.on("request", record_request)
    pending_paths = {directory / "index.html"}
    visited_paths = set()
    while pending_paths:
        path = pending_paths.pop()
        visited_paths.add(path)
        open_expanded(page, path)
        widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
        assert all(widths)
        assert len(widths) >= (1 if path.name == "index.html" else 5)
        assert page.locator("i").count() == 0
        assert page.locator("script").count() == 1
        assert DATASET_NAME in page.inner_text("body")
        for url in page.eval_on_selector_all("a:not([download])", "all => all.map(a => a.href)"):
            target = Path(unquote(urlparse(url).path))
            assert target.is_file()
            assert target.is_relative_to(directory)
            if target.suffix == ".html" and target not in visited_paths:
                # The viewer is an application with its own tests; here it only has to be linked.
                (visited_paths if target.name == "viewer.html" else pending_paths).add(target)
    assert problems == []
    assert visited_paths == set(directory.rglob("*.html"))


def test_write_index_takes_the_summary_figure_from_the_status_record(study, tmp_path):
    directory = shutil.copytree(study.output_directory, tmp_path / "copy")
    for path in directory.glob("*/**/*.html"):
        path.write_text("")
    expected = (directory / "index.html").read_text()
    assert expected.count("<figure>") == 1
    assert write_index(directory, []).read_text() == expected


def test_show_reports_labels_links_with_page_titles(study):
    links = html.unescape(str(mnnlab.show.reports(study.output_directory / "index.html")))
    for title in (f"{DATASET_NAME}: methods compared", f"{DATASET_NAME}: mnnet", "Reports"):
        assert f">{title}</a>" in links


def test_report_orders_sections_and_escapes_names(study, page):
    open_expanded(page, study.dataset_directory / "ismnn" / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        "Summary", "Findings", "Quality control", "Clusters", "Cells", "Before and after",
        "Metrics", "Inside the method", "Differentially expressed genes", "Variance lost",
        "Using the result", "Methods",
    ]  # fmt: skip
    text = page.inner_text("body")
    for expected in [*CELL_TYPES, "007", "<b>type 1", "labels were hidden", "Lost: few counts"]:
        assert expected in text


def test_report_shows_the_verdict_first_and_expands_sections_from_the_contents(study, page):
    page.goto((study.dataset_directory / "mnnet" / "report.html").as_uri())
    for element in (page.get_by_text("Verdict."), page.locator("img").first):
        assert element.bounding_box()["y"] < 600
    table = page.locator("table", has_text="Meaning")
    assert not table.is_visible()
    page.locator("nav").get_by_text("Metrics", exact=True).click()
    assert table.is_visible()


def test_long_table_sorts_and_searches(study, page):
    open_expanded(page, study.dataset_directory / "mnnet" / "report.html")
    table = page.locator("table", has_text="Meaning")
    table.locator("th", has_text="mnnet").click()
    values = list(map(float, table.locator("tbody td:nth-child(3)").all_inner_texts()))
    assert values in (sorted(values), sorted(values, reverse=True))
    page.locator("details", has=table).last.get_by_placeholder("Search").fill("kBET")
    assert 1 <= table.locator("tbody tr:visible").count() < 4 < len(values)


def test_report_files_match_the_python_api(study):
    directory = study.dataset_directory / "mnnet"
    expected = mnnlab.filter_cells(mnnlab.read(study.data_path), min_counts=1500)
    result = run_integration(expected)
    actual = mnnlab.read(directory / "integrated.h5ad")
    assert actual.n_obs < 280
    assert (actual.X != expected.X).nnz == 0
    np.testing.assert_allclose(actual.obsm["X_mnnet"], result.embedding, atol=1e-3)
    metrics = pd.read_csv(directory / "metrics.csv", index_col="metric")["corrected"]
    scores = mnnlab.score(expected, batch_key="batch", label_key="cell_type").loc["X_mnnet"]
    np.testing.assert_allclose(metrics[list(METRICS)], scores[list(METRICS)], atol=0.01)
    groups = set(pd.read_csv(directory / "degs_to_report.csv")["group"])
    assert groups == {CELL_TYPES[0], f"'{CELL_TYPES[1]}", CELL_TYPES[2]}


def test_comparison_ranks_on_held_out_labels(study):
    ranking = pd.read_csv(study.dataset_directory / "ranking.csv", index_col="method")
    metrics = pd.read_csv(study.dataset_directory / "ismnn" / "metrics.csv", index_col="metric")
    total = metrics.loc["scib_total"]
    expected = {"mnnet": False, "ismnn": True, "uncorrected": False, "X_external": False}
    assert ranking["supervised"].to_dict() == expected
    assert ranking["scib_total_held_out"]["ismnn"] == total["corrected_held_out"]
    assert total["corrected_held_out"] != total["corrected"]
    assert ranking["scib_total"]["ismnn"] == total["corrected"]
    assert set(ranking.index[:2]) == {"mnnet", "ismnn"}


def test_only_the_comparison_recommends_a_method(study):
    advice = pd.read_csv(study.dataset_directory / "ranking.csv")["advice"].iloc[0]
    assert advice.startswith("Use ")
    assert advice in html.unescape((study.output_directory / "index.html").read_text())
    paths = list(study.dataset_directory.glob("*/ranking.csv"))
    assert len(paths) == 3
    for path in paths:
        assert pd.read_csv(path)["advice"].str.startswith("See index.html").all()


def test_first_screens_give_the_size_of_the_data_and_count_the_warnings(study):
    adata = mnnlab.read(study.dataset_directory / "mnnet" / "integrated.h5ad")
    median_genes = np.median((adata.X > 0).sum(axis=1).tolist())
    reports = [*study.dataset_directory.glob("*/report.html")]
    for path in [*reports, study.dataset_directory / "comparison.html"]:
        markup = path.read_text()
        assert f"<dd>{adata.n_obs}</dd></div><div><dt>Samples</dt><dd>2</dd>" in markup
        assert f"Median genes per cell</dt><dd>{median_genes:.0f}</dd>" in markup
        assert f"<b>{markup.count('<li class="warning"')} warning" in markup


def test_scores_agree_between_pages_and_tables(study, page):
    def read_table(path, text):
        open_expanded(page, path)
        table = page.locator("table", has_text=text).first
        rows = [row.locator("th, td").all_inner_texts() for row in table.locator("tr").all()]
        return pd.DataFrame(rows[1:], columns=rows[0])

    directory = study.dataset_directory
    index = read_table(study.output_directory / "index.html", "Rank")
    comparison = read_table(directory / "comparison.html", "Rank")
    pd.testing.assert_frame_equal(index, comparison)
    ranking = pd.read_csv(directory / "ranking.csv", index_col="method")["scib_total"]
    assert index["Method"].str.removesuffix(" †").tolist() == ranking.index.tolist()
    np.testing.assert_allclose(index["Overall score"].astype(float), ranking, atol=6e-4)
    for method in ("mnnet", "ismnn"):
        row = read_table(directory / method / "report.html", "Meaning").iloc[0]
        metrics = pd.read_csv(directory / method / "metrics.csv", index_col="metric")
        for name, column in ((method, "corrected"), ("uncorrected", "uncorrected")):
            assert float(row[name]) == pytest.approx(ranking[name], abs=6e-4)
            assert metrics.loc["scib_total", column] == ranking[name]


@pytest.mark.parametrize(("media", "width"), [("screen", 375), ("print", 718)])
def test_pages_fit_phone_and_print_widths(study, page, media, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    for path in study.output_directory.rglob("*.html"):
        open_expanded(page, path)
        edges = page.eval_on_selector_all(
            "td, img", "all => all.map(e => e.getBoundingClientRect().right)"
        )
        assert max(edges) <= width, path


def test_report_r_code_fills_a_seurat_object(study, page):
    rscript = shutil.which("Rscript")
    if not rscript or subprocess.run([rscript, "-e", "library(SeuratObject)"]).returncode:
        pytest.skip("R with Seurat is not installed")
    open_expanded(page, study.dataset_directory / "mnnet" / "report.html")
    names = ", ".join(map(json.dumps, mnnlab.read(study.data_path).obs_names[::-1]))
    script = f"""library(SeuratObject)
obj <- CreateSeuratObject(matrix(1, 3, 280, dimnames = list(c("a", "b", "c"), c({names}))))
{page.inner_text("pre")}
write.csv(data.frame(obj$mnnlab_cluster, Embeddings(obj, "umap"), Embeddings(obj, "mnnlab")))"""
    process = subprocess.run(
        [rscript, "-"],
        input=script,
        cwd=study.dataset_directory / "mnnet",
        text=True,
        capture_output=True,
        check=True,
    )
    expected = mnnlab.read(study.dataset_directory / "mnnet" / "integrated.h5ad")
    actual = (
        pd.read_csv(io.StringIO(process.stdout), index_col=0)
        .rename(index=str)
        .loc[expected.obs_names]
    )
    assert actual.iloc[:, 0].tolist() == expected.obs["mnnlab_cluster"].tolist()
    np.testing.assert_allclose(
        actual.iloc[:, 1:],
        np.hstack([expected.obsm["X_umap"], expected.obsm["X_mnnet"]]),
        rtol=1e-4,
    )


def test_outputs_contain_no_local_paths(study):
    for path in study.output_directory.rglob("*.*"):
        if path.is_file():
            content = path.read_bytes()
            assert b"confidential" not in content, path
            assert sys.prefix.encode() not in content, path


def test_rerun_executes_only_stale_reports(study):
    def get_modification_times():
        paths = study.dataset_directory.glob("*/report.html")
        return {path.parent.name: path.stat().st_mtime_ns for path in paths}

    directory = study.dataset_directory / "mnnet"
    old_times = get_modification_times()
    (directory / "metrics.csv").unlink()
    (directory / "my notes.txt").write_text("user data")
    mnnlab.report(study.data_path, **study.arguments)
    new_times = get_modification_times()
    assert [name for name in new_times if new_times[name] != old_times[name]] == ["mnnet"]
    assert (directory / "my notes.txt").read_text() == "user data"
    assert (study.output_directory / "notes.txt").read_text() == "user data"
    assert json.loads((directory / "status.json").read_text())["format_version"] == 5

"""The viewer in Chromium, opened from `file://`, against the values of the AnnData."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import mnnlab
from tests.viewer.helpers import make_adata, normalize_counts

pytestmark = pytest.mark.slow

KEYS = {"group_key": "cell_type", "sample_key": "sample"}
MARKUP = "</script><img src=x onerror=alert(1)>$x$"
DISABLE_WEBGL = """
const getContext = HTMLCanvasElement.prototype.getContext;
HTMLCanvasElement.prototype.getContext = function (type, ...options) {
  return type === "2d" ? getContext.call(this, type, ...options) : null;
};
"""
COUNT_PIXELS = """canvas => new Uint32Array(
  canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer
).filter(pixel => pixel && pixel !== BACKGROUND_PIXEL).length"""


@pytest.fixture
def open_viewer(page):
    """Open a viewer without WebGL, and fail the test on a script error or a network request."""
    problems = []
    page.add_init_script(DISABLE_WEBGL)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url[:4] == "http" and problems.append(request.url))

    def open_page(viewer):
        page.goto(viewer.path.as_uri())
        page.wait_for_selector("body[aria-busy=false]")

    yield open_page
    assert not problems


def choose_gene(page, gene):
    page.fill("#gene", gene.lower())
    page.press("#gene", "Enter")
    page.wait_for_selector(f"#gene-title:has-text('{gene}')")


def read_table(locator):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return locator.locator("tbody tr").evaluate_all(script)


def assert_summary_matches(page, index, values, keys):
    rows = read_table(page.locator(".summary").nth(index))
    expected = values.groupby(keys).agg(["mean", lambda group: (group > 0).mean(), "size"])
    assert len(rows) == len(expected)
    for name, condition, _, mean, percentage, size in rows:
        row = expected.loc[(name, condition) if len(keys) > 1 else name]
        assert float(mean) == pytest.approx(row.iloc[0], abs=6e-4)
        assert float(percentage[:-1]) == pytest.approx(100 * row.iloc[1], abs=0.06)
        assert int(size.replace(",", "")) == row.iloc[2]


def locate_points(page, umap):
    """Convert UMAP coordinates to page coordinates in the first panel."""
    box = page.locator("#panels .point-plot").first.bounding_box()
    centered = (umap - (umap.min(axis=0) + umap.max(axis=0)) / 2) / np.ptp(umap, axis=0).max()
    return [box["x"], box["y"]] + box["width"] * (0.5 + centered * [1, -1] / 1.08)


def hover_point(page, point):
    page.mouse.move(*map(float, point))
    name, *lines = page.inner_text("#tooltip").split("\n")
    return name, dict(line.partition(": ")[::2] for line in lines)


def save_selection(page, path):
    with page.expect_download() as download:
        page.click("#save-selection")
    download.value.save_as(path)


def test_viewer_shows_values_and_tests_of_gene(page, open_viewer, tmp_path):
    adata = make_adata()
    counts = adata.X.toarray()
    counts[:, 3] += 20 * (adata.obs["condition"] == "treated")
    counts[:, 4] = 0
    adata.X = counts
    with pytest.warns(mnnlab.MnnlabWarning, match="rare"):
        genes = mnnlab.compare_conditions(adata, condition_key="condition", **KEYS)
    open_viewer(mnnlab.write_viewer(adata, tmp_path / "viewer.html", tests=genes, columns="score"))

    choose_gene(page, "GENE7")
    obs = adata.obs
    values = normalize_counts(adata)["GENE7"]
    assert_summary_matches(page, 0, values, [obs["cell_type"]])
    assert_summary_matches(page, 1, values, [obs["cell_type"], obs["condition"]])
    assert_summary_matches(page, 2, values, [obs["sample"], obs["condition"]])
    points = locate_points(page, adata.obsm["X_umap"])
    for row in (values.argmax(), *range(-5, 0)):
        name, fields = hover_point(page, points[row])
        assert np.hypot(*(points[obs.index.get_loc(name)] - points[row])) < 2
        assert float(fields["GENE7"]) == pytest.approx(values[name], abs=0.006)
        assert float(fields["score"]) == pytest.approx(obs.loc[name, "score"], abs=1e-4)
        assert int(fields["Total counts"]) == adata[name].X.sum()
        assert fields["sample"] == obs.loc[name, "sample"]

    choose_gene(page, "GENE4")
    assert "Not detected in any cell" in page.inner_text("#gene-overview")
    expected_reasons = genes.loc[genes["gene"].isin(["GENE4", ""]), "reason"]
    assert [row[-1] for row in read_table(page.locator("#tests"))] == expected_reasons.tolist()

    # The highest point of the volcano plot is at 1 / 1.1 of the axis, and furthest to the right.
    canvas = page.locator("#volcano canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    point = (box["x"] + box["width"] * 2.06 / 2.12, box["y"] + box["height"] * 0.1 / 1.133)
    assert hover_point(page, point)[0] == "GENE3"
    page.mouse.click(*point)
    page.wait_for_selector("#gene-title:text-is('GENE3')")
    results = genes[genes["gene"] == "GENE3"]
    rows = read_table(page.locator("#tests"))[: len(results)]
    for row, result in zip(rows, results.itertuples(), strict=True):
        assert row[0] == f"{result.group}: {result.comparison}"
        assert float(row[1]) == pytest.approx(result.log2_fold_change, abs=0.006)
        assert float(row[3]) == pytest.approx(result.p_adjusted, rel=0.06, abs=0)
        assert row[4] == "Significant."

    page.fill("#gene", "ENE5")
    page.press("#gene", "Enter")
    assert "Similar names: GENE5" in page.inner_text("#gene-message")


def test_viewer_selects_cells_and_keeps_text_literal(page, open_viewer, tmp_path):
    adata = make_adata()
    adata.obs_names = ["=1+1", 'a,"b"', *adata.obs_names[2:]]
    adata.obs["condition"] = adata.obs["condition"].replace("treated", MARKUP)
    adata.var_names = [MARKUP, *adata.var_names[1:]]
    cell_type = adata.obs["cell_type"].iloc[0]
    adata.obsm["X_umap"][1] = adata.obsm["X_umap"][0]
    adata.obs.iloc[1, 0] = cell_type
    path = tmp_path / "viewer.html"
    open_viewer(mnnlab.write_viewer(adata, path, condition_key="condition", title=MARKUP, **KEYS))
    assert page.inner_text("h1") == MARKUP
    page.fill("#gene", MARKUP)
    page.press("#gene", "Enter")
    page.wait_for_selector(".summary")
    assert page.inner_text("#gene-title") == MARKUP

    is_selected = (adata.obs["cell_type"] == cell_type).to_numpy()
    points = locate_points(page, adata.obsm["X_umap"])[is_selected]
    left, top = map(float, points.min(axis=0) - 8)
    right, bottom = map(float, points.max(axis=0) + 8)
    page.select_option("#drag-mode", "lasso")
    page.mouse.move(left, top)
    page.mouse.down()
    for corner in [(right, top), (right, bottom), (left, bottom)]:
        page.mouse.move(*corner, steps=2)
    page.mouse.up()
    page.fill("#selection-label", "-/- cells")
    save_selection(page, tmp_path / "selection.csv")
    assert "'=1+1,'-/- cells" in (tmp_path / "selection.csv").read_text().splitlines()
    mnnlab.write(adata, tmp_path / "cells.h5ad")
    with pytest.warns(mnnlab.MnnlabWarning, match="no row for"):
        obs = mnnlab.read(tmp_path / "cells.h5ad", metadata=tmp_path / "selection.csv").obs
    np.testing.assert_array_equal(obs["selection"] == "-/- cells", is_selected)
    page.click("#clear-selection")

    # By keyboard: isolate a type, select it, and pan it out of view.
    canvas = page.locator("#panels canvas").first
    n_pixels = canvas.evaluate(COUNT_PIXELS)
    page.press("#legend button:text-is('rare')", "Enter")
    assert 0 < canvas.evaluate(COUNT_PIXELS) < n_pixels / 10
    page.press("#select-visible", "Enter")
    assert page.inner_text("#selection-count") == "5 cells selected"
    for key in "+++":
        page.press("#panels .point-plot", key)
    page.press("#select-visible", "Enter")
    assert page.is_hidden("#selection")

    page.click("#show-all")
    page.select_option("#split", label="condition")
    assert page.locator("figcaption").all_inner_texts() == [MARKUP, "control"]
    assert page.locator("img").count() == 0
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_viewer_summarizes_all_cells_when_it_draws_sample(page, open_viewer, tmp_path):
    adata = make_adata(n_cells=5000, n_genes=1000)
    values = normalize_counts(adata)
    adata.X = values.to_numpy(np.float32) * np.float32(1.37)  # the counts cannot be recovered
    adata.X[adata.X > 0] += np.random.default_rng(0).uniform(0, 0.1, (adata.X > 0).sum())
    viewer = mnnlab.write_viewer(adata, tmp_path / "viewer.html", max_megabytes=6, **KEYS)
    open_viewer(viewer)
    choose_gene(page, "GENE999")
    expected = adata.to_df()["GENE999"]
    assert_summary_matches(page, 0, expected, [adata.obs["cell_type"]])
    assert f"sample of {viewer.n_expression_cells:,} of the 5,000" in page.inner_text(
        "#sample-note"
    )
    for point in locate_points(page, adata.obsm["X_umap"])[-5:]:
        name, fields = hover_point(page, point)
        assert fields["cell_type"] == "rare"
        assert float(fields["GENE999"]) == pytest.approx(expected[name], abs=0.006)


def test_viewer_marks_gene_that_one_file_lacks(page, open_viewer, tmp_path):
    adata = make_adata(n_samples=2)
    mnnlab.write(adata[::2].copy(), tmp_path / "a.h5ad")
    mnnlab.write(adata[1::2, 1:].copy(), tmp_path / "b.h5ad")
    with pytest.warns(mnnlab.MnnlabWarning):
        joined = mnnlab.read([tmp_path / "a.h5ad", tmp_path / "b.h5ad"])
    open_viewer(mnnlab.write_viewer(joined, tmp_path / "viewer.html", **KEYS))
    choose_gene(page, "GENE0")
    assert read_table(page.locator(".summary").nth(1))[1][3] == "not measured"
    measured = adata[::2]
    expected = normalize_counts(measured)["GENE0"].groupby(measured.obs["cell_type"]).mean()
    means = {row[0]: float(row[3]) for row in read_table(page.locator(".summary").first)}
    assert means == pytest.approx(expected.to_dict(), abs=6e-4)


def test_viewer_shows_embedding_without_genes_in_notebook(page, tmp_path):
    source = make_adata()
    adata = AnnData(obs=pd.DataFrame(index=source.obs_names), obsm=dict(source.obsm))
    viewer = mnnlab.write_viewer(adata, tmp_path / "viewer.html")
    notebook_path = tmp_path / "notebook.html"
    notebook_path.write_text(f"<meta charset=utf-8>{viewer._repr_html_()}", encoding="utf-8")
    page.goto(notebook_path.as_uri())
    frame = page.frame_locator("iframe")
    frame.locator("body[aria-busy=false]").wait_for()
    assert frame.locator("#gene").is_hidden()
    assert "expression" not in frame.locator("header").inner_text()
    assert frame.locator("#panels canvas").evaluate(COUNT_PIXELS) > 0

"""The palette, UMAP panels and their legends."""

import base64
import re

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib.colors import to_rgba_array
from scipy.spatial.distance import pdist

import mnnlab
from mnnlab.data.groups import Groups
from mnnlab.pl.panels import DOUBTED_LABEL, Coloring, draw_umap_panels
from mnnlab.pl.style import PALETTE, apply_plot_style
from tests.helpers import compute_neighbor_purity, run_integration, simulate_adata

# Machado, Oliveira and Fernandes (2009), on linear RGB.
COLOR_VISION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
}
RGB_TO_XYZ = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])


def render_svg(figure):
    return base64.b64decode(re.search('base64,([^"]+)', figure._repr_html_())[1]).decode()


@pytest.mark.parametrize("vision", COLOR_VISION_MATRICES)
def test_palette_has_30_distinguishable_colors(vision):
    linear_rgb = to_rgba_array(PALETTE)[:, :3] ** 2.2
    perceived_rgb = (linear_rgb @ np.transpose(COLOR_VISION_MATRICES[vision])).clip(0, 1)
    x, y, z = np.cbrt(perceived_rgb @ RGB_TO_XYZ.T).T
    cielab = np.stack([116 * y, 500 * (x - y), 200 * (y - z)], axis=1)
    assert len(PALETTE) == 30
    assert pdist(cielab).min() > 9


def test_draw_umap_panels_fits_30_long_names_below_the_panels(rng):
    names = tuple(f"effector memory T cell, kind {number}" for number in range(30))
    groups = Groups(np.arange(600) % 30, names)
    figure = draw_umap_panels(
        {"a": rng.normal(size=(600, 2))}, [Coloring(groups, "Cell type", numbered=True)]
    )
    with apply_plot_style():
        figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert figure.bbox.contains(legend.x0, legend.y0)
    assert figure.bbox.contains(legend.x1, legend.y1)
    assert legend.y1 <= figure.axes[0].bbox.y0


def test_draw_umap_panels_renders_special_characters_as_text(rng):
    groups = Groups(np.arange(8) % 4, ("$\\oops$", "_first", "<script>", "细胞"))
    svg = render_svg(draw_umap_panels({"a": rng.normal(size=(8, 2))}, [Coloring(groups)]))
    assert all(name in svg for name in ("$\\oops$", "_first", "&lt;script&gt;", "细胞"))


@pytest.mark.parametrize(
    ("names", "expected_legend", "expected_tags"),
    [
        (("cluster 3", "cluster 1"), ["cluster 1", "cluster 3"], ["1", "3"]),
        (("monocyte", "B cell"), ["1  B cell", "2  monocyte"], ["1", "2"]),
    ],
)
def test_draw_umap_panels_does_not_number_doubted_cells(rng, names, expected_legend, expected_tags):
    groups = Groups(np.arange(9) % 3, (DOUBTED_LABEL, *names))
    figure = draw_umap_panels({"a": rng.normal(size=(9, 2))}, [Coloring(groups, numbered=True)])
    actual_legend = [text.get_text().strip() for text in figure.legends[0].texts]
    assert actual_legend == [*expected_legend, DOUBTED_LABEL]
    assert [text.get_text() for text in figure.axes[0].texts] == [*expected_tags, "?"]


@pytest.mark.parametrize(
    ("ordered", "expected"), [(True, ["before", "after"]), (False, ["after", "before"])]
)
def test_umaps_split_by_follows_an_ordered_category(rng, ordered, expected):
    times = pd.Categorical(["after", "before"] * 5, ["before", "during", "after"], ordered=ordered)
    coordinates = rng.normal(size=(10, 2))
    obs = pd.DataFrame({"time": times}).rename(index=str)
    adata = AnnData(obs=obs, obsm={"X_pca": coordinates, "X_umap_of_pca": coordinates})
    figure = mnnlab.pl.umaps(adata, key="X_pca", colour="time", split_by="time")
    assert [axes.get_title() for axes in figure.axes] == expected


@pytest.mark.slow
def test_umap_of_large_data_projects_every_cell_and_keeps_a_rare_type_apart(monkeypatch):
    adata = simulate_adata(12_000, n_genes=200, composition=(600, 398, 2))
    monkeypatch.setattr("mnnlab.tools.umap.MAX_EMBEDDED_CELLS", 400)
    monkeypatch.setattr("mnnlab.tools.umap._MIN_CELLS_PER_STRATUM", 20)
    monkeypatch.setattr("mnnlab.core.ivf_search._MAX_EXACT_DISTANCES", 0)
    monkeypatch.setattr("mnnlab.pl.embedding.MAX_DRAWN_CELLS", 1000)
    run_integration(adata, "uncorrected")
    mnnlab.umap(adata)
    purity = compute_neighbor_purity(adata.obsm["X_umap"], adata.obs["cell_type"])
    assert purity.mean() > 0.99
    assert purity[adata.obs["cell_type"] == "type 3"].mean() > 0.8
    assert "A sample of 1,0" in mnnlab.plot(adata, colour="Gene1").caption


def test_umaps_accepts_both_spellings_and_a_column_added_to_a_view():
    view = simulate_adata()[:120]
    result = run_integration(view)
    view.obs["parity"] = np.arange(120) % 2
    expected = render_svg(mnnlab.pl.umaps(view, colour="parity"))
    assert render_svg(mnnlab.plot(result, color="parity")) == expected
    assert render_svg(mnnlab.plot(view)) != expected


@pytest.mark.slow
def test_umaps_redraws_a_replaced_run_and_keeps_the_old_result():
    adata = simulate_adata()
    old_result = run_integration(adata, n_units=1)
    old_svg = render_svg(mnnlab.plot(adata))
    old_embedding = old_result.embedding.copy()
    run_integration(adata, denoise=0)
    assert render_svg(mnnlab.plot(adata)) != old_svg
    assert render_svg(mnnlab.plot(old_result)) == old_svg
    np.testing.assert_array_equal(old_result.embedding, old_embedding)


def test_umaps_suggests_close_matches_for_an_unknown_color():
    with pytest.raises(mnnlab.InputError, match="Did you mean 'cell_type'"):
        mnnlab.plot(run_integration(simulate_adata()), colour="celltype")

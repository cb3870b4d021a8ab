"""Labels, outliers, lists of colors, panels by batch, and the resolution of saved figures."""

import base64
import io
import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib.colors import to_hex
from matplotlib.image import imread
from matplotlib.text import Text

import mnnlab
from mnnlab.pl.labels import find_inlier_range
from mnnlab.pl.style import PALETTE, apply_plot_style
from tests.helpers import run_integration, simulate_adata


def make_embedded_adata(coordinates, **columns):
    obs = pd.DataFrame(columns).rename(index=str)
    return AnnData(obs=obs, obsm={"X_pca": coordinates, "X_umap_of_pca": coordinates})


def assert_labels_are_disjoint(figure, axes):
    with apply_plot_style():
        figure.draw_without_rendering()
        boxes = [Text.get_window_extent(label) for label in axes.texts]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


@pytest.mark.parametrize(
    ("extra_values", "expected"), [([500], (0, 99)), ([-500, 120], (0, 120)), ([], (0, 99))]
)
def test_find_inlier_range_excludes_only_isolated_values(extra_values, expected):
    assert find_inlier_range(np.array([*range(100), *extra_values])) == expected


def test_umaps_draws_an_outlier_at_the_edge_and_omits_cells_without_coordinates(rng):
    coordinates = np.vstack([rng.uniform(size=(500, 2)), [100, 100], [np.nan, np.nan]])
    adata = make_embedded_adata(coordinates, group=["a"] * 501 + ["absent"])
    figure = mnnlab.plot(adata, key="X_pca", color="group")
    assert (figure.axes[0].images[0].get_array() < 255).any(axis=2).mean() > 0.05
    assert "Distant cells (1)" in figure.caption
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["a"]


@pytest.mark.slow
def test_umaps_separates_the_labels_of_overlapping_groups(rng):
    groups = [f"cell type {index % 20}" for index in range(2000)]
    adata = make_embedded_adata(rng.normal(size=(2000, 2)), group=groups)
    figure = mnnlab.plot(adata, key="X_pca", color="group")
    assert {label.get_text() for label in figure.axes[0].texts} == set(groups)
    assert_labels_are_disjoint(figure, figure.axes[0])


@pytest.mark.parametrize(("distance", "expected_labels"), [(0, []), (10, ["a", "b"])])
def test_umaps_labels_few_groups_only_if_they_are_separate(rng, distance, expected_labels):
    coordinates = rng.normal(size=(2000, 2)) + distance * (np.arange(2000) % 2)[:, None]
    adata = make_embedded_adata(coordinates, group=["a", "b"] * 1000)
    figure = mnnlab.plot(adata, key="X_pca", color="group")
    assert [label.get_text() for label in figure.axes[0].texts] == expected_labels


def test_umaps_colors_clusters_by_number(rng):
    adata = make_embedded_adata(rng.normal(size=(8, 2)), group=["cluster 7", "cluster 2"] * 4)
    legend = mnnlab.plot(adata, key="X_pca", color="group").legends[0]
    assert [to_hex(line.get_color()) for line in legend.get_lines()] == [PALETTE[1], PALETTE[6]]


@pytest.mark.slow
def test_plot_draws_each_color_of_a_list_and_each_batch():
    adata = simulate_adata(40, 30, 20)
    run_integration(adata, "uncorrected")
    type_block, gene_block = mnnlab.plot(adata, color=["cell_type", "Gene1"]).subfigs
    assert type_block.legends[0].get_title().get_text() == "cell_type"
    expected_image = mnnlab.plot(adata, color="Gene1").axes[0].images[0].get_array()
    np.testing.assert_array_equal(gene_block.axes[0].images[0].get_array(), expected_image)
    assert not mnnlab.plot(adata, color=adata.obs["cell_type"].tolist()).subfigs
    with pytest.raises(mnnlab.InputError, match="Did you mean 'cell_type'"):
        mnnlab.plot(adata, color=["Gene1", "celltype"])

    panels = mnnlab.pl.batch_umaps(adata).axes
    assert [axes.get_title() for axes in panels] == ["batch 1", "batch 2", "batch 3"]
    colored_areas = [(axes.images[0].get_array()[..., 0] == 0).sum() for axes in panels]
    assert colored_areas[0] > colored_areas[1] > colored_areas[2] > 0


def test_mixing_draws_percentages_of_each_group():
    obs = pd.DataFrame({"group": list("aaaaaabbbb"), "batch": range(10)})
    obs["condition"] = list("xxxyyyxyyy")
    obs = obs.iloc[np.tile(range(10), 30)].reset_index(drop=True).rename(index=str)
    figure = mnnlab.pl.mixing(
        AnnData(obs=obs), group_key="group", batch_key="batch", condition_key="condition"
    )
    heatmap, bars = figure.axes
    np.testing.assert_allclose(heatmap.images[0].get_array()[2], [0] * 6 + [25] * 4)
    assert [row.get_paths()[0].get_extents().width for row in bars.collections] == pytest.approx(
        [40, 50, 25]
    )


@pytest.mark.slow
def test_volcanoes_join_names_to_points_and_save_at_print_resolution(rng):
    fold_changes = np.concatenate([np.linspace(3, 3.1, 4), [-50], rng.normal(size=300)])
    p_values = np.concatenate([np.full(4, 1e-5), [0.5], 10 ** -rng.uniform(0, 4, 300)])
    tests = pd.DataFrame({"log2_fold_change": fold_changes, "p": p_values}).assign(
        gene=[f"GENE{index}" for index in range(305)],
        significant=p_values <= 1e-5,
        group="T cell",
        treated="drug",
        control="control",
        comparison="drug against control",
    )
    figure = mnnlab.pl.volcanoes(tests)
    axes = figure.axes[0]
    assert axes.get_xlim()[1] < 5
    assert len(axes.texts) == 4
    for label in axes.texts:
        assert label.arrow_patch is not None
        expected_point = (tests.set_index("gene")["log2_fold_change"][label.get_text()], 5)
        assert label.xy == pytest.approx(expected_point)
    assert_labels_are_disjoint(figure, axes)
    opacity = axes.images[0].get_array()[::-1, :, 3]
    positions = axes.transLimits.transform(np.column_stack([fold_changes, -np.log10(p_values)])[5:])
    columns, rows = (positions * opacity.shape[::-1]).astype(int).T
    assert opacity[rows, columns].min() == 255
    assert opacity.mean() < 0.1 * 255

    svg = base64.b64decode(re.search('base64,([^"]+)', figure._repr_html_())[1]).decode()
    bitmap = re.search('base64,([^"]+)', svg)[1]
    n_pixels = imread(io.BytesIO(base64.b64decode(bitmap))).shape[1]
    assert n_pixels / axes.bbox.width * figure.dpi == pytest.approx(300, abs=1)

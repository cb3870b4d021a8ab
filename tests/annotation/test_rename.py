"""Names by hand, for clusters and subclusters in one column, and the colors that follow them."""

import pandas as pd
import pytest

import mnnlab
from mnnlab import InputError
from mnnlab.annotation.cluster_colors import get_color_indices
from mnnlab.annotation.cluster_names import get_cluster_names
from tests.helpers import run_integration, simulate_adata

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def subclustered():
    """Clusters of which two are named "T" and subclustered, and the third is named "B"."""
    adata = simulate_adata(200, 200, n_types=4)
    run_integration(adata, "uncorrected")
    mnnlab.cluster(adata)
    mnnlab.rename_clusters(adata, {1: "T", 2: "T", 3: "B"})
    mnnlab.cluster(adata, within={"annotation": "T"}, key_added="fine")
    return adata


@pytest.fixture
def adata(subclustered):
    return subclustered.copy()


def get_names(adata, key, group, names_key="annotation"):
    return set(adata.obs[names_key][adata.obs[key] == group])


def test_rename_clusters_changes_only_the_named_clusters(adata):
    adata.obs.loc[adata.obs["leiden"] == "cluster 4", "annotation"] = None
    expected = adata.obs["annotation"].astype(object).replace("B", "MAIT")
    clusters = adata.obs["leiden"].copy()
    mnnlab.rename_clusters(adata, {"cluster 3": " MAIT "})
    pd.testing.assert_series_equal(adata.obs["annotation"].astype(object), expected)
    assert adata.obs["leiden"].equals(clusters)
    assert "B" not in adata.obs["annotation"].cat.categories
    assert get_names(adata, "leiden", "cluster 3", "fine") == {"MAIT"}
    assert mnnlab.get_history(adata)["arguments"].iloc[-1]["names"] == {"cluster 3": "MAIT"}


def test_rename_clusters_keeps_numbers_of_unnamed_and_blank_clusters(adata):
    mnnlab.rename_clusters(adata, {3: None})
    assert set(adata.obs["annotation"]) == {"T", "cluster 3", "cluster 4"}


def test_rename_clusters_keeps_named_subclusters_and_updates_blank_ones(adata):
    mnnlab.rename_clusters(adata, {"T 1": "Treg", "T 2": ""}, cluster_key="fine")
    assert get_names(adata, "fine", "T 2") == {"T"}
    mnnlab.rename_clusters(adata, {1: "T cell", 2: "T cell"})
    assert get_names(adata, "fine", "T 1") == {"Treg"}
    assert get_names(adata, "fine", "T 2") == {"T cell"}
    assert get_cluster_names(adata, "leiden", "annotation")["cluster 1"] == "T cell"
    mnnlab.rename_clusters(adata, {"T 1": ""}, cluster_key="fine")
    assert get_names(adata, "fine", "T 1") == {"T cell"}


def test_rename_clusters_gives_lineage_name_to_subclusters_in_new_column(adata):
    mnnlab.rename_clusters(adata, {"T 1": "Treg"}, cluster_key="fine", key_added="names")
    assert set(adata.obs["names"]) == {"Treg", "T", "B", "cluster 4"}


def test_cluster_within_stores_embedding_and_umap_of_lineage(adata, tmp_path):
    mnnlab.write(adata, tmp_path / "saved.h5ad")
    adata = mnnlab.read(tmp_path / "saved.h5ad")
    in_lineage = (adata.obs["annotation"] == "T").tolist()
    assert adata.obs["fine_lineage"].notna().tolist() == in_lineage
    for key in ("fine_lineage", "X_umap_of_fine_lineage"):
        assert pd.DataFrame(adata.obsm[key]).notna().all(axis=1).tolist() == in_lineage


def test_find_markers_compares_subclusters_with_rest_of_lineage(adata):
    actual = mnnlab.find_markers(adata, group_key="fine_lineage")
    expected = mnnlab.find_markers(adata[adata.obs["annotation"] == "T"].copy(), group_key="fine")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


def test_get_color_indices_follows_cluster_numbers(adata):
    assert get_color_indices(adata, "annotation") == {"T": 0, "B": 2, "cluster 4": 3}
    mnnlab.rename_clusters(adata, {3: "Z", 4: "A"})
    assert get_color_indices(adata, "annotation") == {"T": 0, "Z": 2, "A": 3}
    assert get_color_indices(adata, "fine").items() >= {"Z": 2, "A": 3}.items()
    subset = adata[adata.obs["leiden"] != "cluster 2"]
    assert get_color_indices(subset, "leiden")["cluster 3"] == 2


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ({"cluster 99": "B"}, {}, "no cluster in obs.'leiden'. called 'cluster 99'"),
        (["B"], {}, "must map clusters to names"),
        ({1: ["B", "T"]}, {}, "is not text"),
        ({1: "B", "cluster 1": "T"}, {}, "both 'B' and 'T'"),
        ({1: "B"}, {"key_added": "leiden"}, "would overwrite the clusters"),
        ({1: "B"}, {"cluster_key": "louvain"}, "cluster_key must name a column"),
    ],
)
def test_rename_clusters_rejects_invalid_input(adata, names, options, message):
    with pytest.raises(InputError, match=message):
        mnnlab.rename_clusters(adata, names, **options)


def test_annotate_keeps_corrections_until_clusters_are_computed_again(adata):
    markers = {name: list(var.index[:3]) for name, var in adata.var.groupby("marker_of")}
    mnnlab.rename_clusters(adata, {3: ""})
    mnnlab.rename_clusters(adata, {"T 1": "Treg"}, cluster_key="fine")
    mnnlab.annotate(adata, markers=markers)
    assert set(adata.obs["annotation"]) - markers.keys() == {"T", "Treg"}
    mnnlab.cluster(adata)
    mnnlab.annotate(adata, markers=markers)
    assert set(adata.obs["annotation"]) == markers.keys()

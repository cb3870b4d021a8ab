"""Annotating clusters from marker genes, and subclustering one lineage."""

import pandas as pd
import pytest

import mnnlab
from tests.helpers import run_integration, simulate_adata, simulate_with_markers

TYPE_NAMES = ["type 1", "type 2", "type 3"]


@pytest.fixture
def adata():
    """Cells whose `leiden` clusters are their types, each with one exclusive marker gene."""
    adata, _ = simulate_with_markers()
    adata.obs["leiden"] = adata.obs["cell_type"].cat.codes.astype(str)
    return adata


def test_annotate_names_matching_clusters_and_keeps_labels_of_others(adata):
    markers = {"type 1": ["GENE1", "Absent1"], "type 2": "gene2"}
    with pytest.warns(mnnlab.MnnlabWarning, match="Absent1"):
        table = mnnlab.annotate(adata, markers=markers)
    assert table["name"].iloc[:2].tolist() == ["type 1", "type 2"]
    assert pd.isna(table["name"]["2"])
    assert (table["margin"].iloc[:2] > 0.4).all()
    assert table["absent"]["0"] == "Absent1"
    assert (adata.obs["annotation"] == "2").equals(adata.obs["leiden"] == "2")
    assert table["cells"].sum() == adata.n_obs


@pytest.mark.parametrize(
    "text",
    [
        "cell_type,gene\ntype 1,Gene1\ntype 2,Gene2\ntype 3,Gene3\n",
        "Marker;Cell type\r\ngene1;type 1\r\ngene2;type 2\r\ngene3;type 3\r\n",
        "type 1,type 2,type 3\nGene1,Gene2,Gene3\n",
        "type 1\tGene1\ntype 2\tGene2\ntype 3\tGene3\n",
    ],
)
def test_annotate_reads_markers_from_common_table_layouts(adata, tmp_path, text):
    path = tmp_path / "markers.csv"
    path.write_text(text)
    assert mnnlab.annotate(adata, markers=path)["name"].tolist() == TYPE_NAMES


def test_annotate_and_dots_find_symbols_when_var_names_are_ids(adata):
    _, markers = simulate_with_markers()
    adata.var["feature_name"] = adata.var_names
    adata.var_names = [f"ENSG{number:011}" for number in range(adata.n_vars)]
    assert mnnlab.annotate(adata, markers=markers)["name"].notna().all()
    figure = mnnlab.pl.dots(adata, markers, group_key="leiden")
    tick_labels = [label.get_text() for axes in figure.axes for label in axes.get_xticklabels()]
    assert "Gene2" in tick_labels


@pytest.mark.slow
def test_cluster_within_lineage_writes_subclusters_and_keeps_embedding():
    adata = simulate_adata(300, 300, n_genes=300, n_types=4)
    cell_types = adata.obs["cell_type"].astype(str)
    adata.obs["coarse"] = cell_types.replace({"type 1": "T", "type 2": "T"})
    original_embedding = run_integration(adata).embedding.copy()
    mnnlab.cluster(adata, within={"coarse": "T"}, resolution=0.2, key_added="fine")
    in_lineage = adata.obs["coarse"] == "T"
    fine_labels = adata.obs["fine"].astype(str)
    assert set(fine_labels[in_lineage]) == {"T 1", "T 2"}
    assert fine_labels[~in_lineage].equals(cell_types[~in_lineage])
    contingency_table = pd.crosstab(fine_labels[in_lineage], cell_types[in_lineage])
    assert contingency_table.max().sum() > 0.95 * in_lineage.sum()
    assert (adata.obsm["X_mnnet"] == original_embedding).all()


def test_annotate_uses_negative_marker_to_separate_types_with_shared_marker(adata):
    adata.X[:, 1] += adata.X[:, 0]
    markers = {"without Gene1": ["Gene2", "Gene1-"], "with Gene1": ["Gene2", "Gene1"]}
    names = mnnlab.annotate(adata, markers=mnnlab.read_markers(markers))["name"]
    assert names.iloc[:2].tolist() == ["with Gene1", "without Gene1"]


def test_annotate_accepts_find_markers_table(adata):
    degs = mnnlab.find_markers(adata, group_key="cell_type")
    assert mnnlab.annotate(adata, markers=degs)["name"].tolist() == TYPE_NAMES
    many_markers = dict.fromkeys("AB", adata.var_names)
    assert "first 75" in mnnlab.pl.dots(adata, many_markers).caption

"""When a cluster takes a name, and when it keeps its number."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import mnnlab

pytestmark = pytest.mark.filterwarnings("ignore:The data lacks")

LOG_MEANS = {
    "cluster 1": {"CD14": 3, "LYZ": 3, "CST3": 3},
    "cluster 2": {"FCGR3A": 3, "MS4A7": 3, "CST3": 3},
    "cluster 3": {"FCER1A": 3, "CST3": 3},
    "cluster 4": {"CD3E": 3},
    "cluster 5": {"CD79A": 3},
}
MARKERS = {
    "CD14 monocyte": ["CD14", "LYZ"],
    "CD16 monocyte": ["FCGR3A", "MS4A7"],
    "DC": ["FCER1A", "CST3"],
    "T": ["CD3E"],
    "B": ["CD79A"],
}


def build_clusters(log_means=LOG_MEANS, programs=None):
    """Build 50 cells per cluster. Clusters with equal `programs` share 40 further genes."""
    means = pd.DataFrame(log_means).T.fillna(0).astype(float)
    programs = range(len(means)) if programs is None else programs
    program_means = np.repeat(2 * np.eye(len(means))[list(programs)], 40, axis=1)
    means = means.join(pd.DataFrame(program_means, means.index).add_prefix("Gene"))
    cell_means = means.loc[means.index.repeat(50)]
    values = cell_means.to_numpy() * np.random.default_rng(0).uniform(0.9, 1.1, cell_means.shape)
    obs = pd.DataFrame({"leiden": cell_means.index}).rename(index=str)
    return AnnData(values, obs, pd.DataFrame(index=means.columns))


def annotate(adata, markers):
    return mnnlab.annotate(adata, markers=markers, layer="X:log")


@pytest.mark.parametrize("withheld_type", MARKERS)
def test_annotate_leaves_only_the_withheld_type_unnamed(withheld_type):
    markers = {name: genes for name, genes in MARKERS.items() if name != withheld_type}
    adata = build_clusters()
    annotate(adata, markers)
    expected = [
        cluster if name == withheld_type else name
        for cluster, name in zip(LOG_MEANS, MARKERS, strict=True)
    ]
    assert adata.obs["annotation"].unique().tolist() == expected


def test_annotate_does_not_name_from_the_shared_marker_that_remains():
    adata = build_clusters()
    adata = adata[:, adata.var_names != "FCER1A"].copy()
    table = annotate(adata, {name: MARKERS[name] for name in ["CD16 monocyte", "DC", "T"]})
    row = table.loc["cluster 1"]
    assert pd.isna(row["name"])
    assert (row["best_guess"], row["absent"]) == ("DC", "FCER1A")
    assert "Other types" in row["reason"]
    assert table.attrs["absent"] == {"DC": ["FCER1A"]}


def test_annotate_does_not_name_a_type_that_no_cluster_expresses():
    adata = build_clusters(LOG_MEANS | {"cluster 3": {"FCER1A": 0.001, "Other": 3}})
    row = annotate(adata, {"DC": MARKERS["DC"], "T": MARKERS["T"]}).loc["cluster 1"]
    assert pd.isna(row["name"])
    assert row["unexpressed"] == "FCER1A"


def test_annotate_does_not_name_a_near_tie():
    adata = build_clusters(LOG_MEANS | {"cluster 6": {"CD3E": 2.9, "CD79A": 2.8}})
    row = annotate(adata, MARKERS).loc["cluster 6"]
    assert pd.isna(row["name"])
    assert (row["best_guess"], row["runner_up"]) == ("T", "B")
    assert "runner-up" in row["reason"]


@pytest.mark.parametrize(("program", "expected"), [(0, "CD14 monocyte"), (5, "cluster 6")])
def test_annotate_accepts_weak_markers_only_near_the_reference_cluster(program, expected):
    log_means = LOG_MEANS | {"cluster 6": {"CD14": 1, "LYZ": 1.5}}
    adata = build_clusters(log_means, [0, 1, 2, 3, 4, program])
    assert annotate(adata, MARKERS)["annotation"]["cluster 6"] == expected


def test_annotate_accepts_long_lists_with_mostly_unexpressed_markers():
    silent_genes = [f"Silent{index}" for index in range(20)]
    adata = build_clusters(LOG_MEANS | {"cluster 6": dict.fromkeys(silent_genes, 0)})
    markers = MARKERS | {"CD14 monocyte": ["CD14", "LYZ", "Gene0", "Gene1", "Gene2", *silent_genes]}
    assert annotate(adata, markers)["name"]["cluster 1"] == "CD14 monocyte"


def test_annotate_keeps_an_unnamed_cluster_apart_from_a_type_of_the_same_name():
    adata = build_clusters()
    annotate(adata, {"cluster 1": ["CD3E"]})
    assert adata.obs["annotation"].nunique() == len(LOG_MEANS)


def test_unnamed_clusters_lists_reason_and_absent_markers_as_text():
    markers = {"CD16 monocyte": MARKERS["CD16 monocyte"], "<i>DC": ["CST3", "CLEC10A"]}
    html = str(mnnlab.show.unnamed_clusters(annotate(build_clusters(), markers)))
    assert all(text in html for text in ["cluster 1", "&lt;i&gt;DC", "CLEC10A", "Other types"])
    assert "cluster 2" not in html
    assert not str(mnnlab.show.unnamed_clusters(annotate(build_clusters(), MARKERS)))

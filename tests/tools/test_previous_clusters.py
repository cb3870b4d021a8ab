"""Clusters that keep the numbers and names of an earlier analysis when a sample is added."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mnnlab
from mnnlab import InputError
from mnnlab.data.history import HISTORY_KEY
from mnnlab.show.clusters import cluster_changes
from tests.helpers import run_integration

pytestmark = pytest.mark.filterwarnings("ignore:Observation names are not unique")


def simulate_sample(name, type_sizes, seed):
    """Simulate separate types in `X_pca`, with cell names that every sample shares."""
    rng = np.random.default_rng(seed)
    types = rng.permutation(np.repeat(np.arange(len(type_sizes)), type_sizes))
    points = (20 * np.eye(8)[types] + rng.normal(size=(len(types), 8))).astype(np.float32)
    obs = pd.DataFrame({"batch": name, "type": types}, [f"cell{i}" for i in range(len(types))])
    counts = sp.csr_matrix(rng.poisson(0.7, (len(types), 200)).astype(np.float32))
    return ad.AnnData(counts, obs, obsm={"X_pca": points})


def join_and_cluster(samples, index_unique=None, **options):
    adata = ad.concat(samples, index_unique=index_unique)
    run_integration(adata, "uncorrected", use_rep="X_pca", label_key=None)
    mnnlab.cluster(adata, resolution=0.1, **options)
    return adata


def get_labels_by_type(adata, key):
    return adata.obs.groupby("type")[key].agg(lambda labels: "/".join(labels.unique())).tolist()


@pytest.fixture
def samples():
    # The added sample, which comes first, reverses the order of sizes and brings a fourth type.
    sizes = {"added": [0, 60, 120, 200], "a": [50, 35, 20], "b": [50, 35, 20]}
    return [simulate_sample(*item, seed) for seed, item in enumerate(sizes.items())]


@pytest.mark.slow
@pytest.mark.parametrize("has_genes", [True, False])
@pytest.mark.parametrize(("n_earlier", "index_unique"), [(1, "-"), (2, "-"), (2, None)])
def test_cluster_previous_keeps_numbers_and_names(samples, n_earlier, index_unique, has_genes):
    if not has_genes:
        samples = [sample[:, :0].copy() for sample in samples]
    previous = join_and_cluster(samples[-n_earlier:], index_unique if n_earlier > 1 else None)
    mnnlab.rename_clusters(previous, {1: "T", 3: "B"})
    adata = join_and_cluster(samples, index_unique, previous=previous)
    assert get_labels_by_type(adata, "leiden") == [f"cluster {number}" for number in range(1, 5)]
    assert get_labels_by_type(adata, "annotation") == ["T", "cluster 2", "B", "cluster 4"]


def test_cluster_previous_pairs_cells_by_genes_if_names_are_row_numbers(samples):
    previous = join_and_cluster(samples[1:])
    previous.obs = previous.obs.drop(columns="batch")
    previous.obs_names = np.arange(previous.n_obs).astype(str)
    previous.X = previous.X.log1p()
    adata = join_and_cluster(samples, previous=previous)
    assert get_labels_by_type(adata, "leiden") == [f"cluster {number}" for number in range(1, 5)]


def test_cluster_previous_reads_names_without_history(samples):
    previous = join_and_cluster(samples[1:], key_added="mnnlab_cluster")
    previous.obs["mnnlab_named_cluster"] = np.array(["T", "NK", "B"])[previous.obs["type"]]
    del previous.uns[HISTORY_KEY]
    adata = join_and_cluster(samples, previous=previous)
    assert get_labels_by_type(adata, "annotation") == ["T", "NK", "B", "cluster 4"]


def test_cluster_previous_numbers_split_part_and_lists_changes(samples):
    previous = join_and_cluster(samples[1:])
    previous.obs["leiden"] = np.array(["cluster 1", "cluster 1", "cluster 7"])[previous.obs["type"]]
    mnnlab.rename_clusters(previous, {1: "T", 7: "<B>"})
    adata = join_and_cluster(samples, previous=previous)
    assert get_labels_by_type(adata, "leiden") == [f"cluster {number}" for number in (1, 9, 7, 8)]
    assert get_labels_by_type(adata, "annotation") == ["T", "T", "<B>", "cluster 8"]
    assert "0 cells have another name" in str(cluster_changes(adata))
    mnnlab.rename_clusters(adata, {9: "NK"})
    html = str(cluster_changes(adata))
    assert "Of 210 cells that both analyses have, 140 (66.7%) keep" in html
    assert "2 kept, 2 new, 0 removed. 70 cells have another name" in html
    assert "&lt;B&gt;" in html


@pytest.mark.parametrize(("corrections", "expected"), [({}, "NK"), ({1: "MAIT"}, "MAIT")])
def test_annotate_renames_split_part_unless_its_name_was_corrected(samples, corrections, expected):
    for sample in samples:
        counts = sample.X.toarray()
        counts[:, :4] = 30 * np.eye(4)[sample.obs["type"]]
        sample.X = sp.csr_matrix(counts)
    previous = join_and_cluster(samples[1:])
    previous.obs["leiden"] = np.array(["cluster 1", "cluster 1", "cluster 2"])[previous.obs["type"]]
    mnnlab.annotate(previous, markers={"T": ["0"], "B": ["2"]})
    mnnlab.rename_clusters(previous, corrections)
    adata = join_and_cluster(samples, previous=previous)
    mnnlab.annotate(adata, markers={"other": ["0"], "NK": ["1"], "B": ["2"]})
    assert get_labels_by_type(adata, "annotation")[:2] == [corrections.get(1, "T"), expected]


@pytest.mark.slow
def test_cluster_previous_keeps_subcluster_numbers_and_names(samples):
    options = {"within": {"annotation": "T"}, "key_added": "fine", "resolution": 0.1}
    previous = join_and_cluster(samples[1:])
    mnnlab.rename_clusters(previous, {1: "T", 2: "T"})
    mnnlab.cluster(previous, **options)
    mnnlab.rename_clusters(previous, {"T 2": "Treg"}, cluster_key="fine")
    adata = join_and_cluster(samples, previous=previous)
    assert get_labels_by_type(adata, "annotation")[:2] == ["T", "T"]
    mnnlab.cluster(adata, previous=previous, **options)
    assert get_labels_by_type(adata, "fine")[:2] == ["T 1", "T 2"]
    assert get_labels_by_type(adata, "annotation")[:2] == ["T", "Treg"]


def test_cluster_previous_rejects_unusable_data(samples):
    unrelated = join_and_cluster(samples[:1])
    unrelated.obs_names = "other_" + unrelated.obs_names
    cases = {"must be an AnnData": "a.h5ad", "has no clusters": samples[0], "None of": unrelated}
    for message, previous in cases.items():
        with pytest.raises(InputError, match=message):
            join_and_cluster(samples[1:], previous=previous)

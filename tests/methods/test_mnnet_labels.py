"""`match_labels` and `smnnet` on labels that are inconsistent across batches."""

import itertools
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

import mnnlab
from mnnlab.core.label_propagation import is_label_enriched, propagate_labels
from tests.helpers import (
    compute_mixing,
    run_integration,
    run_template,
    simulate_adata,
    simulate_unshared_types,
)
from tests.methods.mnnet_helpers import compute_min_type_mixing, compute_type_purity

KEYS = {"batch_key": "batch", "label_key": "annotation"}
RENAMINGS = {
    "different names": {f"type {number}": f"Kind no. {number}" for number in range(1, 5)},
    "two swapped": {"type 1": "type 2", "type 2": "type 1"},
    "coarser": {"type 1": "other", "type 2": "other"},
    "coarser, under a finer name": {"type 2": "type 1"},
    "unlabeled": {f"type {number}": "Unknown" for number in range(1, 5)},
}


def simulate_renamed_labels(renaming, batch="batch 2"):
    """Simulate three batches whose `annotation` is the cell type, with `renaming` in `batch`."""
    adata = simulate_adata(300, 260, 220, n_genes=300, n_types=4)
    types = adata.obs["cell_type"].astype(str)
    adata.obs["annotation"] = types.mask(adata.obs["batch"] == batch, types.replace(renaming))
    return adata


def simulate_cluster_numbers():
    """Simulate three batches that each number the cell types in a different order."""
    adata = simulate_renamed_labels({})
    rng = np.random.default_rng(0)
    numbers = np.array([rng.permutation(4) for _ in range(3)])
    batch_codes = adata.obs["batch"].cat.codes
    type_codes = adata.obs["cell_type"].cat.codes
    adata.obs["annotation"] = numbers[batch_codes, type_codes]
    return adata


@pytest.fixture(scope="module")
def unsupervised_embedding():
    """The mnnet embedding of `simulate_renamed_labels`, which does not depend on the labels."""
    return run_integration(simulate_renamed_labels({})).embedding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "batch"),
    [*itertools.product(RENAMINGS, ["batch 1", "batch 3"]), ("cluster numbers", None)],
)
def test_smnnet_mixes_batches_and_separates_types_for_any_naming(case, batch):
    if case == "cluster numbers":
        adata = simulate_cluster_numbers()
    else:
        adata = simulate_renamed_labels(RENAMINGS[case], batch)
    result = run_integration(adata, "smnnet", label_key="annotation")
    assert compute_type_purity(result, adata) > 0.98
    assert compute_min_type_mixing(result.embedding, adata.obs) > 0.8
    assert any("match_labels" in note for note in result.notes) == (case != "unlabeled")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["different names", "two swapped"])
@pytest.mark.parametrize("batch", ["batch 1", "batch 3"])
def test_match_labels_uses_name_of_most_batches(case, batch):
    adata = simulate_renamed_labels(RENAMINGS[case], batch)
    table = mnnlab.match_labels(adata, key_added="common", **KEYS)
    assert list(adata.obs["common"]) == list(adata.obs["cell_type"])
    assert not adata.obsm
    assert len(table) == 12
    assert table["cells"].sum() == adata.n_obs
    assert table["support"].between(0.7, 1).all()


@pytest.mark.slow
def test_match_labels_makes_cluster_numbers_usable_by_ismnn():
    adata = simulate_cluster_numbers()
    mnnlab.match_labels(adata, key_added="common", **KEYS)
    assert (pd.crosstab(adata.obs["common"], adata.obs["cell_type"]) > 0).sum(axis=None) == 4
    result = run_integration(adata, "ismnn", label_key="common")
    assert compute_type_purity(result, adata) > 0.95


def test_match_labels_lists_types_of_coarser_label():
    adata = simulate_renamed_labels(RENAMINGS["coarser"])
    table = mnnlab.match_labels(adata, key_added="common", **KEYS).set_index("label")
    assert table.loc["other", "common"] == "type 1 + type 2"
    assert list(adata.obs["common"].isna()) == list(adata.obs["annotation"] == "other")


def test_match_labels_keeps_names_of_unshared_types():
    table = mnnlab.match_labels(simulate_unshared_types(), batch_key="batch", label_key="cell_type")
    assert list(table["common"]) == list(table["label"])
    assert set(table.loc[table["support"].isna(), "label"]) == {"type 1", "type 2"}


def test_match_labels_has_no_support_for_single_batch():
    table = mnnlab.match_labels(simulate_adata(80), batch_key="batch", label_key="cell_type")
    assert len(table) == 3
    assert table["support"].isna().all()


@pytest.mark.slow
@pytest.mark.parametrize(("case", "expected"), [("different names", True), ("unlabeled", False)])
def test_method_template_shows_label_match_only_if_names_disagree(tmp_path, case, expected):
    path = tmp_path / "data.h5ad"
    simulate_renamed_labels(RENAMINGS[case]).write_h5ad(path)
    _, html = run_template("method", data=path, label_key="annotation", trials=False, out=tmp_path)
    assert ("Labels across batches" in html) == expected
    assert (tmp_path / "labels.csv").exists() == expected


def test_ismnn_suggests_match_labels_without_shared_label():
    adata = simulate_renamed_labels({})
    adata.obs["annotation"] = adata.obs["batch"].astype(str) + adata.obs["annotation"]
    with pytest.raises(mnnlab.InputError, match="match_labels"):
        run_integration(adata, "ismnn", label_key="annotation")


@pytest.mark.slow
@pytest.mark.parametrize("template", ["malignant {batch}", "clone {number}"])
@pytest.mark.parametrize("labeled_fraction", [1, 0.5])
def test_smnnet_separates_unshared_labels(rng, unsupervised_embedding, template, labeled_fraction):
    adata = simulate_renamed_labels({})
    batches = adata.obs["batch"]
    is_malignant = (adata.obs["cell_type"] == "type 1").to_numpy()
    malignant_labels = [
        template.format(batch=batch, number=code + 7)
        for batch, code in zip(batches, batches.cat.codes, strict=True)
    ]
    labels = adata.obs["annotation"].mask(is_malignant, malignant_labels)
    adata.obs["annotation"] = labels.where(rng.random(adata.n_obs) < labeled_fraction)
    result = run_integration(adata, "smnnet", label_key="annotation")

    malignant_mixing = compute_mixing(result.embedding[is_malignant], batches[is_malignant])
    baseline_mixing = compute_mixing(unsupervised_embedding[is_malignant], batches[is_malignant])
    assert malignant_mixing < baseline_mixing - 0.2
    assert compute_mixing(result.embedding[~is_malignant], batches[~is_malignant]) > 0.85
    assert any("kept apart" in note for note in result.notes)
    adata.obsm["X_unsupervised"] = unsupervised_embedding
    table = mnnlab.match_labels(adata, key="X_unsupervised", **KEYS)
    assert list(table["common"]) == list(table["label"])


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["Type_1", "type 1 cells", "TYPE-1", "typ. 1"])
def test_match_labels_matches_spelling_variant(unsupervised_embedding, spelling):
    adata = simulate_renamed_labels({"type 1": spelling})
    adata.obsm["X_unsupervised"] = unsupervised_embedding
    table = mnnlab.match_labels(adata, key="X_unsupervised", **KEYS).set_index("label")
    assert table.loc[spelling, "common"] == "type 1"


def test_is_label_enriched_keeps_rare_label_whose_cells_are_adjacent():
    types = torch.zeros(100, dtype=torch.long)
    types[[0, 1, 2, 50]] = 1
    neighbors = (torch.arange(100)[:, None] + torch.tensor([0, 1, -1, 2, -2, 3, -3, 4])) % 100
    assert (propagate_labels(types, neighbors) != 1).all()
    is_enriched = is_label_enriched(types, neighbors, torch.zeros_like(types))
    assert is_enriched.nonzero()[:, 0].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_match_labels_caches_the_embedding_by_matrix(tmp_path, monkeypatch):
    adata = simulate_adata(80, 80)
    kwargs = {"batch_key": "batch", "label_key": "cell_type", "cache": tmp_path}
    expected = mnnlab.match_labels(adata, **kwargs)
    monkeypatch.setattr("mnnlab.tools.match_labels.integrate", Mock(side_effect=RuntimeError))
    assert mnnlab.match_labels(adata, **kwargs).equals(expected)
    adata.X = adata.X * 2
    with pytest.raises(RuntimeError):
        mnnlab.match_labels(adata, **kwargs)

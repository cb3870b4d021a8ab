"""Labelling the clusters of each batch from marker genes."""

import pytest

import mnnlab
from tests.helpers import get_dataset_path, simulate_with_markers


def test_harmonise_labels_recovers_types_that_have_markers():
    adata, markers = simulate_with_markers()
    del markers["type 3"]
    actual = mnnlab.harmonise_labels(adata, batch_key="batch", markers=markers)
    expected = adata.obs["cell_type"]
    has_markers = expected != "type 3"
    is_correct = actual.astype(str) == expected.astype(str)
    assert is_correct[has_markers].mean() > 0.95
    assert actual[~has_markers].isna().mean() > 0.95


def test_harmonise_labels_suggests_genes_for_misspelled_marker():
    adata, _ = simulate_with_markers()
    with pytest.raises(mnnlab.InputError, match="Did you mean 'Gene1"):
        mnnlab.harmonise_labels(adata, batch_key="batch", markers={"a": "Gen1"})


def test_harmonise_labels_reproduces_ismnn_tutorial():
    adata = mnnlab.read(get_dataset_path("ismnn_tutorial.h5ad"))
    markers = {
        "fibroblast": ["Col1a1", "Pdgfra"],
        "macrophage": "Ptprc",
        "endothelial cells": "Pecam1",
    }
    actual = mnnlab.harmonise_labels(adata, batch_key="batch", markers=markers)
    is_correct = actual.astype(str) == adata.obs["cell_type"].astype(str)
    assert actual.notna().mean() > 0.85
    assert is_correct[actual.notna()].mean() > 0.95

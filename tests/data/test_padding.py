"""Zeros in a file that arrived joined are padding only where biology cannot explain them."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import mnnlab
from tests.helpers import run_integration, simulate_adata


def find_variable_genes(adata):
    return set(run_integration(adata, "uncorrected", label_key=None).fit.variable_genes["name"])


def test_markers_of_sorted_batches_are_not_padding(rng):
    means = np.tile(rng.lognormal(0, 1, 200), (2, 1))
    means[:, :60] = 5 * np.repeat(np.eye(2), 30, axis=1)
    obs = pd.DataFrame({"batch": np.repeat(["B", "T"], 80)}).rename(index=str)
    adata = AnnData(rng.poisson(np.repeat(means, 80, axis=0)).astype(np.float32), obs)
    markers = set(adata.var_names[:60])
    assert find_variable_genes(adata) >= markers
    degs = mnnlab.find_markers(adata, group_key="batch")
    assert set(degs.loc[degs["significant"], "gene"]) >= markers


@pytest.mark.parametrize("is_one_type", [True, False])
def test_genes_of_one_batch_are_padding_unless_one_type_has_them(rng, is_one_type):
    adata = simulate_adata(150, 150)
    is_expressing = adata.obs["batch"] == "batch 1"
    if is_one_type:
        is_expressing &= adata.obs["cell_type"] == "type 1"
    adata.X = adata.X.toarray()
    adata.X[:, :15] = rng.poisson(5, (300, 15)) * is_expressing.to_numpy()[:, None]
    n_variable = len(find_variable_genes(adata) & set(adata.var_names[:15]))
    assert n_variable == (15 if is_one_type else 0)


@pytest.mark.parametrize(("n_genes", "is_biology"), [(12, True), (90, False)])
def test_treatment_explains_some_zeros_but_not_most(rng, n_genes, is_biology):
    adata = mnnlab.datasets.simulate_conditions(3, 30)
    is_treated = (adata.obs["condition"] == "treated").to_numpy()
    adata.X = adata.X.toarray()
    adata.X[:, :n_genes] = rng.poisson(4, (adata.n_obs, n_genes)) * is_treated[:, None]
    table = mnnlab.compare_conditions(adata, sample_key="sample", condition_key="condition")
    is_significant = table.set_index("gene")["significant"][adata.var_names[:n_genes]]
    assert (is_significant == is_biology).all()

"""The contract of `integrate`, for every method."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import mnnlab
from mnnlab.methods import registry, resource_limits
from mnnlab.version import FORMAT_VERSION
from tests.helpers import (
    CORRECTION_METHODS,
    compute_mixing,
    compute_neighbor_purity,
    get_dense_values,
    run_integration,
    simulate_adata,
)

TRAINING_OPTIONS = {
    "deepmnn": {"epochs": 40},
    "mmd_resnet": {"epochs": 200},
    "scgen": {"epochs": 30},
}
WITH_EXPRESSION = [
    name for name in CORRECTION_METHODS if name not in ("mmd_resnet", "harmony", "bbknn")
]


@pytest.mark.slow
@pytest.mark.parametrize("method", CORRECTION_METHODS)
def test_mixes_three_batches_and_keeps_the_types(method):
    adata = simulate_adata(200, 170, 150, n_genes=250, batch_effect=0.3)
    before = run_integration(adata, "uncorrected")
    after = run_integration(adata, method, **TRAINING_OPTIONS.get(method, {}))
    assert (
        compute_mixing(after, adata.obs["batch"]) > compute_mixing(before, adata.obs["batch"]) + 0.1
    )
    assert compute_neighbor_purity(after, adata.obs["cell_type"]).mean() > 0.8
    assert after.cautions == []


@pytest.mark.slow
@pytest.mark.parametrize("method", CORRECTION_METHODS)
def test_is_seeded_and_leaves_global_randomness_alone(method):
    state = torch.get_rng_state()
    first, second = (
        get_dense_values(run_integration(simulate_adata(), method, rng=3)) for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize("method", CORRECTION_METHODS)
def test_writes_only_its_own_keys_and_can_be_saved(method, tmp_path):
    adata = simulate_adata()
    adata.obsm["X_pca"] = np.ones((adata.n_obs, 2))
    original = adata.copy()
    result = run_integration(adata, method)
    assert (adata.X != original.X).nnz == 0
    pd.testing.assert_frame_equal(adata.obs, original.obs)
    pd.testing.assert_frame_equal(adata.var, original.var)
    assert (adata.obsm["X_pca"] == 1).all()
    assert set(adata.obsm) == {"X_pca", result.key} - {"bbknn"}
    adata.write_h5ad(tmp_path / "saved.h5ad")
    record = mnnlab.read(tmp_path / "saved.h5ad").uns["mnnlab"][result.key]
    assert (record["method"], record["format_version"]) == (method, FORMAT_VERSION)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [m for m in CORRECTION_METHODS if not mnnlab.METHODS[m].supervised]
)
def test_unsupervised_methods_never_see_labels(method, monkeypatch):
    seen = []
    spec = mnnlab.METHODS[method]

    def record_labels(task, options):
        seen.append(task.design.labels)
        return spec.run(task, options)

    monkeypatch.setitem(mnnlab.METHODS.loaded_methods, method, replace(spec, run=record_labels))
    run_integration(simulate_adata(), method)
    assert seen == [None]


@pytest.mark.slow
@pytest.mark.parametrize("method", WITH_EXPRESSION)
def test_expression_reduces_batch_difference_and_supports_subsets(method):
    adata = simulate_adata(130, 110)
    result = run_integration(adata, method, **TRAINING_OPTIONS.get(method, {}))
    corrected = result.expression()

    def compute_batch_difference(expression):
        means = (
            expression.to_df()
            .groupby([adata.obs["cell_type"], adata.obs["batch"]], observed=True)
            .mean()
        )
        return means.groupby(level=0, observed=True).diff().abs().mean().mean()

    assert compute_batch_difference(corrected) < 0.75 * compute_batch_difference(
        run_integration(adata, "uncorrected").expression()
    )
    subset = result.expression(["Gene10", "Gene2"], cells=[200, 3])
    np.testing.assert_allclose(subset.X, corrected[[200, 3], ["Gene10", "Gene2"]].X, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [m for m in CORRECTION_METHODS if mnnlab.METHODS[m].takes_embedding]
)
def test_starts_from_any_embedding(method):
    adata = simulate_adata()
    adata.obsm["mine"] = run_integration(adata, "uncorrected").embedding.copy()
    # From counts, mnnet fits a basis of its own instead of starting from the shared PCs.
    expected = get_dense_values(
        run_integration(adata, method, use_rep="mine" if "mnnet" in method else None)
    )
    adata.X = None
    np.testing.assert_array_equal(
        get_dense_values(run_integration(adata, method, use_rep="mine", key_added="k")), expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "harmoney"}, "Did you mean 'harmony'"),
        ({"method": "deepmnn", "alfa": 1}, "Did you mean 'alpha'"),
        ({"method": "deepmnn", "alpha": -1}, "alpha=-1"),
        ({"method": "ismnn"}, "needs cell-type labels"),
        ({"method": "seurat", "use_rep": "X_pca"}, "needs expression"),
        ({"use_rep": "X_pca"}, "no embedding"),
        ({"key_added": "a/b"}, "slash"),
        ({"layer": "count"}, "no layer"),
        ({"device": "cuda:99"}, "no such GPU"),
        ({"rng": "one"}, "not a seed"),
    ],
)
def test_bad_parameters_are_refused(options, message):
    with pytest.raises(mnnlab.InputError, match=message):
        mnnlab.integrate(simulate_adata(), batch_key="batch", **options)


def test_a_missing_package_names_its_install_command(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda _: None)
    with pytest.raises(mnnlab.MissingPackageError, match="pip install harmonypy"):
        mnnlab.integrate(simulate_adata(), batch_key="batch", method="harmony")


def test_too_many_batches_names_a_method_that_takes_them():
    adata = simulate_adata(330)
    adata.obs["batch"] = np.arange(330) // 3
    with pytest.raises(mnnlab.LimitError, match=r"up to 100 batches.*'mnnet'"):
        run_integration(adata, "seurat")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's address-space limit")
def test_a_run_that_cannot_fit_under_a_memory_cap_is_refused():
    script = """
import resource, anndata, numpy as np, psutil, scipy.sparse as sp, mnnlab
adata = anndata.AnnData(sp.eye(150_000, 2000, format="csr"), {"batch": np.arange(150_000) % 2})
integrate, cap = mnnlab.integrate, psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
integrate(adata, batch_key="batch", method="seurat")
"""
    failure = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "LimitError: The method 'seurat' needs about" in failure
    assert "Methods that can run it: 'mnnet'" in failure


def test_the_html_repr_escapes_names():
    adata = simulate_adata()
    adata.obs["<script>"] = adata.obs["batch"]
    markup = run_integration(adata, batch_key="<script>")._repr_html_()
    assert "160 in 2 batches" in markup
    assert "&lt;script&gt;" in markup and "<script>" not in markup


def test_bbknn_is_refused_when_its_batches_give_too_many_edges(monkeypatch):
    monkeypatch.setattr(resource_limits, "get_available_memory", lambda: 8 * 2**30)
    bbknn = mnnlab.METHODS["bbknn"]
    resource_limits.check_limits(bbknn, bbknn.options(), 500_000, 2000, n_batches=4)
    with pytest.raises(mnnlab.LimitError, match="'bbknn' needs about"):
        resource_limits.check_limits(bbknn, bbknn.options(), 500_000, 2000, n_batches=100)


@pytest.mark.parametrize(("method", "remedy"), [("mnnet", "X_pca"), ("seurat", "Choose a method")])
def test_data_without_genes_gets_the_remedy_that_suits_the_method(method, remedy):
    adata = simulate_adata()[:, :0].copy()
    adata.obsm["X_pca"] = np.ones((adata.n_obs, 5))
    with pytest.raises(mnnlab.InputError, match=remedy):
        run_integration(adata, method)

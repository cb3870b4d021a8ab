"""A stored run survives saving, and the steps that scanpy users take next."""

import pickle
import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import mnnlab
from tests.helpers import CORRECTION_METHODS, run_integration, simulate_adata

INSTALLED = [name for name in mnnlab.METHODS if mnnlab.METHODS[name].installed]
PER_CELL_METHODS = ["uncorrected", "mnnet", "smnnet", "deepmnn", "scgen"]
JOINT_METHODS = ["seurat", "ismnn", "mnncorrect", "smnn", "scanorama"]


def collect_outputs(adata, key):
    result = mnnlab.Result(adata, key)
    return {
        "checks": mnnlab.check(adata, key=key, trials=key == "X_mnnet")["text"].tolist(),
        "plot": mnnlab.plot(adata, key=key, colour="Gene3")._repr_html_(),
        "expression": mnnlab.expression(adata, key=key).X.tolist()
        if result.has_expression
        else None,
        "pairs": result.pairs_by_round.to_dict("list"),
        "history": result.history.to_dict("list"),
        "summary": (result.parameters, result.notes, result.cautions, repr(result)),
    }


@pytest.mark.slow
def test_every_method_gives_the_same_in_a_new_process(tmp_path):
    adata = simulate_adata()
    keys = [run_integration(adata, method).key for method in INSTALLED]
    adata.write_h5ad(tmp_path / "saved.h5ad")
    script = (
        "import pickle, sys, mnnlab; from tests.methods.test_stored_runs import collect_outputs\n"
        "adata = mnnlab.read(sys.argv[1])\n"
        "outputs = {k: collect_outputs(adata, k) for k in sys.argv[3:]}\n"
        "open(sys.argv[2], 'wb').write(pickle.dumps((outputs, mnnlab.Result(adata).key)))"
    )
    files = tmp_path / "saved.h5ad", tmp_path / "outputs.pickle"
    subprocess.run([sys.executable, "-c", script, *files, *keys], check=True)
    actual, latest = pickle.loads(files[1].read_bytes())
    assert latest == keys[-1]
    for key in keys:
        assert [
            name
            for name, value in collect_outputs(adata, key).items()
            if value != actual[key][name]
        ] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("method", CORRECTION_METHODS)
def test_a_result_can_be_pickled_and_its_data_saved_as_zarr(method, tmp_path):
    result = run_integration(simulate_adata(), method)
    result.adata.write_zarr(tmp_path / "a.zarr")
    for copy in (
        pickle.loads(pickle.dumps(result)),
        mnnlab.Result(ad.read_zarr(tmp_path / "a.zarr")),
    ):
        assert repr(copy) == repr(result)
        if result.has_expression:
            np.testing.assert_array_equal(copy.expression().X, result.expression().X)


def log_normalize(adata, target=None, **kwargs):
    sc.pp.normalize_total(adata, target_sum=target)
    sc.pp.log1p(adata, **kwargs)


def scale_genes(adata):
    adata.X = sc.pp.scale(adata.X.toarray())


def subset_variable_genes(adata):
    sc.pp.highly_variable_genes(adata, n_top_genes=60, subset=True)


STEPS = {
    "normalised": sc.pp.normalize_total,
    "to a sum of 1": lambda a: sc.pp.normalize_total(a, target_sum=1),
    "logged": log_normalize,
    "to base 2": lambda a: log_normalize(a, 1e6, base=2),
    "logs of plain counts": sc.pp.log1p,
    "scaled, with raw": lambda a: (
        log_normalize(a),
        setattr(a, "raw", a.copy()),
        subset_variable_genes(a),
        scale_genes(a),
    ),
    "scaled, with counts": lambda a: (
        a.layers.update(counts=a.X.copy()),
        log_normalize(a),
        scale_genes(a),
    ),
    "cells renamed": lambda a: setattr(a, "obs_names", a.obs_names + "-1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mnnet", "seurat", "deepmnn"])
@pytest.mark.parametrize("step", STEPS)
def test_expression_is_unchanged_by_steps_in_place(step, method):
    result = run_integration(simulate_adata(), method)
    expected = result.expression().X
    STEPS[step](result.adata)
    np.testing.assert_allclose(result.expression().X, expected, atol=2e-3)


def collect_diagnostics(adata):
    limits = mnnlab.plot(adata, colour="Gene3").axes[0].get_xlim()
    checks = mnnlab.check(adata, trials=False)
    return [*limits, checks.loc["Batch effect", "figures"]["effect size"]]


@pytest.fixture(scope="module")
def diagnosed_run():
    adata = run_integration(simulate_adata()).adata
    return adata, collect_diagnostics(adata)


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_plots_and_checks_are_unchanged_by_steps_in_place(step, diagnosed_run):
    adata, expected = diagnosed_run
    adata = adata.copy()
    STEPS[step](adata)
    np.testing.assert_allclose(collect_diagnostics(adata), expected, atol=2e-3)


@pytest.mark.slow
def test_expression_survives_gene_subset_and_rejects_scaled_matrix():
    adata = simulate_adata()
    before = run_integration(adata).expression()
    log_normalize(adata)
    subset_variable_genes(adata)
    np.testing.assert_allclose(mnnlab.expression(adata).X, before[:, adata.var_names].X, atol=1e-3)
    scale_genes(adata)
    with pytest.raises(mnnlab.InputError, match=r"are gone.*layers\['counts'\]"):
        mnnlab.expression(adata)
    assert len(mnnlab.check(adata, trials=False))


@pytest.mark.slow
@pytest.mark.parametrize("method", PER_CELL_METHODS)
def test_the_cells_that_remain_keep_their_values(method):
    adata = simulate_adata()
    result = run_integration(adata, method)
    before = result.expression()
    pairs = set(map(tuple, adata.obs_names.to_numpy()[result.pairs]))
    sc.pp.filter_cells(adata, min_counts=2600)
    assert 10 < adata.n_obs < 100 and len(result.embedding) == adata.n_obs
    assert set(map(tuple, adata.obs_names.to_numpy()[result.pairs])) == {
        pair for pair in pairs if set(pair) <= set(adata.obs_names)
    }
    for subset in (adata, adata[::-1], adata[adata.obs["batch"] == "batch 2"], adata[:1]):
        np.testing.assert_allclose(
            mnnlab.expression(subset).X, before[subset.obs_names].X, atol=1e-4
        )


@pytest.mark.parametrize("method", JOINT_METHODS)
def test_expression_reruns_method_after_cells_are_removed(method):
    adata = simulate_adata()
    result = run_integration(adata, method)
    sc.pp.filter_cells(adata, min_counts=2200)
    with pytest.warns(mnnlab.MnnlabWarning, match="run again"):
        assert result.expression("Gene1").obs_names.equals(adata.obs_names)


def test_cells_by_name_position_or_mask():
    adata = simulate_adata()
    result = run_integration(adata)
    mask = np.isin(np.arange(160), [4, 100])
    for cells in (["cell5", "cell101"], adata.obs_names[mask], pd.Series(mask), [4, 100]):
        np.testing.assert_allclose(
            result.expression(cells=cells).X, result.expression().X[mask], atol=1e-5
        )
    for cells, message in (("cel5", "Did you mean 'cell5'"), ([160], "does not fit")):
        with pytest.raises(mnnlab.InputError, match=message):
            result.expression(cells=cells)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["check", "plot", "expression", "umap", "cluster", "count_pairs"])
def test_a_missing_step_or_key_is_named(call):
    adata = simulate_adata()
    with pytest.raises(mnnlab.InputError, match=r"Call mnnlab\.integrate first"):
        getattr(mnnlab, call)(adata)
    run_integration(adata)
    with pytest.raises(mnnlab.InputError, match="Did you mean 'X_mnnet'"):
        getattr(mnnlab, call)(adata, key="mnnet")


@pytest.mark.slow
def test_umap_and_cluster_write_what_scanpy_reads():
    adata = simulate_adata(200, 150)
    run_integration(adata)
    mnnlab.umap(adata)
    mnnlab.cluster(adata, resolution=0.2)
    assert adata.obsm["X_umap"].shape == (350, 2)
    assert (pd.crosstab(adata.obs["leiden"], adata.obs["cell_type"]) > 0).sum(axis=1).max() == 1


@pytest.mark.slow
def test_what_mnnet_stores_hardly_grows_with_cells_or_batches(tmp_path):
    adata = simulate_adata(*[120] * 50, n_genes=6000, depth=300)
    fit = run_integration(adata, n_genes=500).fit
    by_cell = fit.marks.nbytes + fit.by_cell["pool"].nbytes
    assert by_cell <= 10 * adata.n_obs and fit.by_gene["effects"].nbytes <= 6e6

"""Scores, checks and UMAPs of a run use the data that the run was computed from."""

import itertools

import anndata as ad
import numpy as np
import pytest
import scanpy as sc

import mnnlab
from mnnlab.core.digest import hash_rows
from mnnlab.results.source import load_source
from tests.helpers import run_integration, simulate_adata

KEYS = {"batch_key": "batch", "label_key": "cell_type"}


def integrate_with_baseline(adata):
    run_integration(adata, "uncorrected")
    run_integration(adata)
    return adata


def concatenate_runs(**kwargs):
    adata = simulate_adata(100, 100, 100, 100)
    first = adata.obs["batch"].isin(["batch 1", "batch 2"])
    return ad.concat(
        [integrate_with_baseline(adata[rows].copy()) for rows in (first, ~first)], **kwargs
    )


def subset_run():
    adata = integrate_with_baseline(simulate_adata(200, 200))
    return adata[adata.obs["cell_type"] != "type 1"].copy()


def replace_counts():
    adata = integrate_with_baseline(simulate_adata())
    adata.X = simulate_adata(batch_effect=0, rng=1).X
    return adata


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [concatenate_runs, lambda: concatenate_runs(uns_merge="first"), subset_run, replace_counts],
)
def test_a_new_run_is_judged_against_its_own_cells_and_values(make):
    reused = make()
    fresh = ad.AnnData(reused.X.copy(), reused.obs.copy(), reused.var.copy())
    actual, expected = (
        mnnlab.score(run_integration(adata).adata, **KEYS) for adata in (reused, fresh)
    )
    np.testing.assert_allclose(actual.loc[expected.index], expected, atol=1e-4)


@pytest.mark.slow
def test_a_baseline_that_was_cut_with_its_run_is_kept():
    scores = [mnnlab.score(subset_run(), before=name, **KEYS) for name in (None, "X_uncorrected")]
    np.testing.assert_array_equal(*scores)


@pytest.mark.slow
@pytest.mark.parametrize("in_x", [None, "other counts"])
def test_check_reads_the_layer_that_was_integrated(in_x):
    def compute_gain(adata, **kwargs):
        checks = mnnlab.check(
            run_integration(adata, n_pcs=20, **kwargs), label_key="cell_type", trials=False
        )
        return checks.loc["Result", "figures"]["gain"]

    adata = simulate_adata()
    adata.layers["spliced"] = adata.X
    adata.X = in_x and simulate_adata(batch_effect=0, rng=1).X
    assert compute_gain(adata, layer="spliced") == pytest.approx(compute_gain(simulate_adata()))


@pytest.mark.slow
@pytest.mark.parametrize("key", ["X_mnnet", "X_other"])
def test_a_umap_is_kept_through_a_subset_and_made_again_after_an_edit(key, rng):
    adata = run_integration(simulate_adata()).adata
    name = f"X_umap_of_{key[2:]}"
    adata.obsm["X_other"] = adata.obsm["X_mnnet"].copy()
    for _ in range(2):
        mnnlab.plot(adata, key=key, colour="batch")
        first = adata.obsm[name][::2]
        adata = adata[::2].copy()
        mnnlab.plot(adata, key=key, colour="batch")
        np.testing.assert_array_equal(adata.obsm[name], first)
        adata.obsm[key] = rng.normal(size=adata.obsm[key].shape)
        mnnlab.plot(adata, key=key, colour="batch")
        assert not np.allclose(adata.obsm[name], first)


def test_umap_is_recomputed_after_an_interior_dimension_is_edited():
    adata = run_integration(simulate_adata()).adata
    mnnlab.umap(adata)
    previous_layout = adata.obsm["X_umap_of_mnnet"].copy()
    adata.obsm["X_mnnet"][:, 1] = 0
    mnnlab.plot(adata)
    assert not np.array_equal(adata.obsm["X_umap_of_mnnet"], previous_layout)


def test_hash_rows_depends_on_every_value_and_is_stable():
    signs = np.array(list(itertools.product([1, -1], repeat=8)), np.float32)
    assert len(set(hash_rows(signs))) == len(signs)
    assert hash_rows(np.array([[1.0, 2.0, 3.0]])).tolist() == [1672223669721497600]


def test_load_source_reads_the_recorded_location():
    adata = simulate_adata()
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    result = run_integration(adata)
    assert load_source(result).preprocessor.expression.location == "layers['counts']"
    del adata.layers["counts"]
    source = load_source(result)
    assert source.preprocessor.expression.location == "X"
    assert source.gene_columns is not None


def test_a_reference_joined_from_two_runs_is_refused():
    with pytest.raises(mnnlab.InputError, match="joined with other cells"):
        mnnlab.map_query(simulate_adata(), concatenate_runs(uns_merge="first"))


@pytest.mark.slow
def test_each_run_is_scored_with_its_own_protection():
    adata = mnnlab.datasets.simulate_conditions(2, 80)
    keys = KEYS | {"batch_key": "sample"}
    run_integration(adata, **keys)
    run_integration(adata, protect_key="condition", key_added="X_kept", **keys)
    together = mnnlab.score(adata, **keys)["scib_total"]
    for key, protect_key in (("X_mnnet", None), ("X_kept", "condition")):
        alone = mnnlab.score(adata, embeddings=key, protect_key=protect_key, **keys)
        assert together[key] == alone.loc[key, "scib_total"]


@pytest.mark.parametrize("is_centred", [True, False])
def test_corrected_values_that_were_scaled_give_no_fold_changes(is_centred):
    corrected = run_integration(simulate_adata()).expression()
    corrected.X = (corrected.X - is_centred * corrected.X.mean(axis=0)) / corrected.X.std(axis=0)
    with pytest.raises(mnnlab.InputError, match="no fold changes"):
        mnnlab.find_markers(corrected, group_key="cell_type")


def test_one_key_may_be_a_string_and_a_seed_may_be_numpys():
    adata = run_integration(simulate_adata()).adata
    assert len(mnnlab.recommend(adata, embeddings="X_mnnet", **KEYS)) == 2
    mnnlab.cluster(adata, rng=1)
    mnnlab.cluster(adata, rng=np.int64(1), key_added="again")
    assert adata.obs["leiden"].equals(adata.obs["again"])

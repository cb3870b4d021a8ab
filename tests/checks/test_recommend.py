from copy import deepcopy

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import mnnlab
from tests.helpers import run_integration, simulate_adata, simulate_unshared_types

pytestmark = pytest.mark.slow

KEYS = {"batch_key": "batch", "label_key": "cell_type"}


def test_recommend_ranks_every_embedding_without_modifying_adata(rng):
    adata = simulate_adata()
    run_integration(adata)
    adata.obsm["X_noise"] = rng.normal(size=(160, 10))
    ranking = mnnlab.recommend(adata, **KEYS)
    assert ranking.index.tolist() == ["X_mnnet", "X_uncorrected", "X_noise"]
    assert "Refused" in ranking["reason"]["X_noise"]
    assert list(adata.uns["mnnlab"]) == ["X_mnnet"]
    scores = mnnlab.score(adata, **KEYS)
    pd.testing.assert_frame_equal(ranking.loc[scores.index, scores.columns], scores)


@pytest.fixture(scope="module")
def fast_and_slow_runs():
    """An AnnData with mnnet and a much slower seurat, their scores, and their findings by key."""
    adata = simulate_adata()
    keys = [run_integration(adata, method).key for method in ("mnnet", "seurat")]
    adata.uns["mnnlab"]["X_seurat"]["fit"]["seconds"] = 999
    scores = mnnlab.score(adata, **KEYS)
    checks = {key: mnnlab.check(adata, key=key, trials=False) for key in keys}
    return adata, scores, checks


@pytest.mark.parametrize(
    ("totals", "seurat_merge_level", "expected_order", "expected_advice"),
    [
        ((0.9, 0.95), "good", ["X_seurat", "X_mnnet"], "Use seurat"),
        ((0.9, 0.905), "good", ["X_mnnet", "X_seurat"], "tied"),
        ((0.9, 0.95), "warning", ["X_mnnet", "X_uncorrected"], "Use mnnet"),
        ((0.1, 0.2), "good", ["X_uncorrected", "X_seurat"], "No method"),
    ],
)
def test_recommend_breaks_ties_by_speed_and_excludes_merging_runs(
    fast_and_slow_runs, totals, seurat_merge_level, expected_order, expected_advice
):
    adata, scores, checks = fast_and_slow_runs
    scores = scores.copy()
    scores.loc[["X_mnnet", "X_seurat"], "scib_total"] = totals
    # Copying a DataFrame does not copy the dicts in it.
    checks = {
        key: findings.assign(level="good", figures=findings["figures"].map(deepcopy))
        for key, findings in checks.items()
    }
    checks["X_seurat"].loc["Merged populations", "level"] = seurat_merge_level
    merge_statistics = checks["X_seurat"]["figures"]["Merged populations"]
    merge_statistics.update({"share of cells": 0.2, "labelled": 1})
    ranking = mnnlab.recommend(adata, scores=scores, checks=checks, **KEYS)
    assert ranking.index[:2].tolist() == expected_order
    assert expected_advice in ranking["advice"].iloc[0]


def test_recommend_agrees_with_the_verdict_on_a_negligible_gain(fast_and_slow_runs):
    adata, scores, _ = fast_and_slow_runs
    scores = scores.loc[["X_uncorrected", "X_mnnet"]].copy()
    scores = scores.assign(scib_total=[0.5, 0.515], scib_total_standard_error=0.0)
    findings = mnnlab.check(adata, key="X_mnnet", trials=False, scores=scores)
    verdict = str(mnnlab.show.verdict("X_mnnet", findings, scores))
    assert "mnnet did not help. No better than the uncorrected data." in verdict
    assert findings.loc["Result", "text"] not in verdict
    ranking = mnnlab.recommend(adata, scores=scores, checks={"X_mnnet": findings}, **KEYS)
    assert ranking["advice"].iloc[0].startswith("Use the uncorrected data.")


def test_recommend_without_labels_ranks_overcorrection_and_decoys_lower(rng):
    adata = simulate_unshared_types()
    embedding = run_integration(adata).embedding
    run_integration(adata, "seurat")
    type_codes = adata.obs["cell_type"].cat.codes.to_numpy()
    decoys = {
        "X_noise": rng.normal(size=embedding.shape),
        "X_shuffled": rng.permutation(embedding),
        "X_points": np.eye(4)[type_codes],
    }
    adata.obsm.update(decoys)
    ranking = mnnlab.recommend(adata, batch_key="batch")
    assert ranking.index[0] == "X_mnnet"
    assert set(ranking.index[-3:]) == set(decoys)
    assert ranking["label_free_bio"]["X_mnnet"] > ranking["label_free_bio"]["X_seurat"]


def test_recommend_without_genes_advises_correcting_pure_batches_beside_a_mixed_batch():
    composition = ((1, 0), (0, 1), (1, 1))
    adata = simulate_adata(
        250, 240, 230, n_genes=300, n_types=2, composition=composition, batch_effect=0.2
    )
    embeddings = {
        "X_pca": run_integration(adata, "uncorrected").embedding,
        "X_external": run_integration(adata).embedding,
    }
    without_genes = ad.AnnData(obs=adata.obs, obsm=embeddings)
    run_integration(without_genes, "uncorrected", use_rep="X_pca")
    assert mnnlab.recommend(without_genes, batch_key="batch").index[0] == "X_external"

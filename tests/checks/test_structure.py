"""Lost order, blurred groups and unmixed clusters, each in an embedding built to have the fault."""

from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.neighbors import kneighbors_graph

import mnnlab
from mnnlab.checks import order
from mnnlab.data.groups import Groups
from tests.helpers import run_integration

N_DIMENSIONS = 12


def make_adata(rng, signal, batch_codes, **columns):
    """Make `obsm["truth"]` from `signal` and noise; `obsm["uncorrected"]` adds batch shifts."""
    truth = rng.normal(size=(len(batch_codes), N_DIMENSIONS))
    truth[:, : signal.shape[1]] += signal
    shifts = rng.normal(0, 1.2, (batch_codes.max() + 1, N_DIMENSIONS))
    shifts[:, : signal.shape[1]] = 0
    obs = pd.DataFrame({"batch": np.char.add("batch ", batch_codes.astype(str)), **columns})
    return ad.AnnData(
        obs=obs.rename(index=str), obsm={"truth": truth, "uncorrected": truth + shifts[batch_codes]}
    )


def run_checks(adata, key, **kwargs):
    result = run_integration(adata, f"obsm:{key}", use_rep="uncorrected", label_key=None)
    return mnnlab.check(result, trials=False, **kwargs)


def run_order_check(adata, corrected):
    batches = Groups.from_series(adata.obs["batch"])
    rows = np.arange(adata.n_obs)
    uncorrected = adata.obsm["uncorrected"].astype(np.float32)
    return order.check_order(adata.obs, uncorrected, corrected, batches, rows, torch.device("cpu"))


def make_time_course(rng, n_times=5, n_replicates=2):
    batch_codes = np.repeat(np.arange(n_times * n_replicates), 40)
    stages = batch_codes // n_replicates
    adata = make_adata(rng, 6.0 * stages[:, None], batch_codes, hours=2.0**stages)
    adata.obsm["flat"] = adata.obsm["truth"] * np.r_[0.1, np.ones(N_DIMENSIONS - 1)]
    return adata


@pytest.mark.slow
def test_check_warns_of_a_flattened_time_course_and_recommend_excludes_it(rng):
    adata = make_time_course(rng)
    checks = {key: run_checks(adata, key) for key in ("flat", "truth")}
    assert [findings["level"]["Sample order"] for findings in checks.values()] == [
        "warning",
        "good",
    ]
    mixing_levels = checks["truth"]["level"][["Under-correction", "Unmixed clusters"]]
    assert "warning" not in mixing_levels.tolist()
    assert "protect_key='hours'" in checks["flat"]["text"]["Sample order"]
    kwargs = {"batch_key": "batch", "embeddings": list(checks), "before": "uncorrected"}
    ranking = mnnlab.recommend(adata, checks=checks, **kwargs)
    assert "lost the order" in ranking["reason"]["flat"]


@pytest.mark.parametrize(
    "convert",
    [
        lambda hours: hours.astype(str).astype("category"),
        lambda hours: hours.astype("Int64").where(hours > 1),
    ],
    ids=["text", "missing"],
)
def test_check_order_reads_numbers_in_any_column_type(rng, convert):
    adata = make_time_course(rng)
    adata.obs["hours"] = convert(adata.obs["hours"])
    adata.obs["lists"] = [[1]] * adata.n_obs
    assert run_order_check(adata, adata.obsm["flat"]).level == "warning"


@pytest.mark.parametrize(("key", "expected"), [("flat", "warning"), ("truth", "good")])
def test_check_order_reads_a_graph(rng, key, expected):
    adata = make_time_course(rng)
    graph = sp.csr_array(kneighbors_graph(adata.obsm[key], 15))
    assert run_order_check(adata, graph).level == expected


@pytest.mark.parametrize(
    ("n_times", "n_replicates", "expected"), [(6, 1, "warning"), (3, 2, "note"), (3, 1, "good")]
)
def test_check_order_grades_the_evidence_of_small_designs(rng, n_times, n_replicates, expected):
    adata = make_time_course(rng, n_times, n_replicates)
    finding = run_order_check(adata, adata.obsm["flat"])
    assert finding.level == expected
    assert ("protect_key" in finding.text) == (n_replicates > 1)


def test_check_order_ignores_identifiers_and_unrelated_covariates(rng):
    """The identifiers run through two technologies in turn, so they do predict position."""
    batch_codes = np.repeat(np.arange(12), 40)
    ages = rng.integers(20, 80, 12)[batch_codes]
    depths = rng.normal(size=len(batch_codes))
    adata = make_adata(
        rng, np.zeros((480, 1)), batch_codes, donor=batch_codes, age=ages, depth=depths
    )
    adata.obsm["uncorrected"][:, 0] += 20 * (batch_codes >= 6)
    finding = run_order_check(adata, adata.obsm["truth"])
    assert finding.level == "good"
    assert "along 'donor', 'age' that" in finding.text


def test_check_does_not_warn_that_protected_stages_stay_apart(rng, monkeypatch):
    def align_replicates(task, _):
        points = pd.DataFrame(task.points)
        batch_means = points.groupby(task.design.batches.codes).transform("mean")
        stage_means = points.groupby(task.design.condition_codes).transform("mean")
        embedding = (points - batch_means + stage_means).to_numpy()
        return mnnlab.Outcome(embedding, untouched={0: "it has no replicate"})

    method = replace(mnnlab.METHODS["mnnet"], run=align_replicates, correct=None)
    monkeypatch.setitem(mnnlab.METHODS.loaded_methods, "mnnet", method)
    adata = make_time_course(rng)
    adata = adata[adata.obs["batch"] != "batch 0"].copy()
    adata.obs["stage"] = adata.obs["hours"].astype(str) + " h"
    result = run_integration(adata, use_rep="uncorrected", label_key=None, protect_key="hours")
    findings = mnnlab.check(result, label_key="stage", condition_key="hours")
    assert findings.index[findings["level"] == "warning"].tolist() == []
    assert findings["level"]["Not corrected"] == "note"
    assert not findings["text"].str.contains("without protect_key").any()


def make_two_types(rng, n_batches):
    batch_codes = np.arange(720) % n_batches
    is_beta = np.arange(720) < 360
    return make_adata(
        rng, 12.0 * is_beta[:, None], batch_codes, cell_type=np.where(is_beta, "beta", "alpha")
    )


@pytest.mark.slow
def test_check_names_a_third_of_a_type_that_is_separate_in_one_batch(rng):
    adata = make_two_types(rng, 2)
    adata.obsm["split"] = adata.obsm["truth"].copy()
    adata.obsm["split"][:120:2, 1] += 12
    faulty = run_checks(adata, "split", label_key="cell_type")
    correct = run_checks(adata, "truth", label_key="cell_type")
    assert faulty["level"][["Under-correction", "Unmixed clusters"]].tolist() == ["good", "warning"]
    assert "60 cells of 'beta', 100% from batch 'batch 0'" in faulty["text"]["Unmixed clusters"]
    assert correct["level"]["Unmixed clusters"] == "good"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_batches", "condition_key", "expected"), [(6, None, "warning"), (3, "treatment", "note")]
)
def test_check_names_clusters_of_one_condition(rng, n_batches, condition_key, expected):
    """With three batches, each holds both treatments, so correction was not asked to mix them."""
    adata = make_two_types(rng, n_batches)
    adata.obs["treatment"] = np.where(np.arange(720) % 2, "stimulated", "control")
    adata.obsm["split"] = adata.obsm["truth"].copy()
    adata.obsm["split"][1:360:2, 1] += 12
    findings = run_checks(adata, "split", label_key="cell_type", condition_key=condition_key)
    finding = findings.loc["Unmixed clusters"]
    assert finding["level"] == expected
    assert "'beta', 100% from treatment 'stimulated'" in finding["text"]


def test_check_only_notes_a_type_that_one_batch_has(rng):
    adata = make_two_types(rng, 2)
    adata = adata[(adata.obs["cell_type"] == "alpha") | (adata.obs["batch"] == "batch 0")].copy()
    assert run_checks(adata, "truth", label_key="cell_type")["level"]["Unmixed clusters"] == "note"


def make_subtype(rng, n_cells, n_subtype_cells):
    """The subtype differs along one dimension, which `obsm["blurred"]` lacks."""
    is_subtype = np.arange(n_cells) < n_subtype_cells
    adata = make_adata(rng, 12.0 * is_subtype[:, None], np.arange(n_cells) % 2)
    adata.obsm["blurred"] = adata.obsm["truth"][:, 1:].copy()
    return adata


@pytest.mark.slow
def test_check_finds_a_blurred_subtype_that_its_sample_misses(rng, monkeypatch, tmp_path):
    monkeypatch.setattr("mnnlab.metrics.pseudo_labels._TARGET_CELLS", 300)
    adata = make_subtype(rng, 3000, 44)
    correct = run_checks(adata, "truth", cache=tmp_path).loc["Fine structure"]
    monkeypatch.delattr("mnnlab.checks.fine_structure.cluster_each_batch")  # now cached
    faulty = run_checks(adata, "blurred", cache=tmp_path).loc["Fine structure"]
    assert faulty["level"] == "warning"
    assert correct["level"] == "good"
    assert "a cluster of 22 " in faulty["text"]


@pytest.mark.slow
def test_check_names_a_blurred_label_without_excluding_the_embedding(rng):
    adata = make_subtype(rng, 600, 60)
    adata.obs["cell_type"] = np.where(np.arange(600) < 60, "rare", "common")
    findings = run_checks(adata, "blurred", label_key="cell_type")
    assert "'rare', from 100% to" in findings["text"]["Fine structure"]
    kwargs = {"batch_key": "batch", "label_key": "cell_type", "before": "uncorrected"}
    ranking = mnnlab.recommend(adata, embeddings="blurred", checks={"blurred": findings}, **kwargs)
    assert "Refused" not in ranking["reason"]["blurred"]


@pytest.mark.slow
def test_check_accepts_mixing_of_a_donor_specific_cluster(rng):
    adata = make_subtype(rng, 600, 60)
    adata.obs["donor"] = adata.obs["batch"] + np.where(np.arange(600) < 200, " a", " b")
    assert run_checks(adata, "blurred")["level"]["Fine structure"] == "good"

import re
from dataclasses import replace

import numpy as np
import pytest
import scanpy as sc

import mnnlab
from tests.helpers import get_dataset_path, run_integration, simulate_adata, simulate_unshared_types

pytestmark = pytest.mark.slow

OPPOSITE_COMPOSITIONS = ((8, 1, 1), (1, 1, 8))


def run_checks(adata, method="mnnet", *, label_key="cell_type", trials=False, **kwargs):
    result = run_integration(adata, method)
    return mnnlab.check(result, label_key=label_key, trials=trials, **kwargs)


def test_check_distinguishes_a_batch_effect_from_composition():
    strong_effect = run_checks(simulate_adata(200, 200)).loc["Batch effect"]
    assert "strong" in strong_effect["text"]
    assert strong_effect["figures"]["p"] <= 0.005
    adata = simulate_adata(200, 200, batch_effect=0, composition=OPPOSITE_COMPOSITIONS)
    findings = run_checks(adata)
    assert abs(findings.loc["Batch effect", "figures"]["effect size"]) < 0.1
    assert findings["level"]["Batch effect"] == "good"
    assert findings["level"]["Batch and cell type"] == "warning"


def test_check_warns_of_a_condition_nested_in_batch():
    adata = simulate_adata(60, 60, 60)
    adata.obs["nested"] = adata.obs["batch"] == "batch 1"
    adata.obs["crossed"] = np.arange(180) % 2
    nested = run_checks(adata, condition_key="nested").loc["Batch and condition"]
    crossed = run_checks(adata, condition_key="crossed").loc["Batch and condition"]
    assert nested["level"] == "warning"
    assert crossed["level"] == "good"
    assert "also removes" in nested["text"]


def test_check_control_experiments_detect_overcorrection():
    adata = simulate_adata(500, 450, n_genes=300, n_types=4, composition=(2, 2, 1, 1))
    mnnet = run_checks(adata, "mnnet", trials=True)["figures"]
    seurat = run_checks(adata, "seurat", trials=True)["figures"]
    expected = {"neighbours changed": 0, "false DEGs": 0}
    assert mnnet["Invented changes"] == pytest.approx(expected, abs=0.1)
    assert seurat["Invented changes"]["neighbours changed"] > 0.15
    assert mnnet["Over-correction trial"]["purity kept"] > 0.95
    assert seurat["Over-correction trial"]["purity kept"] < 0.85


@pytest.fixture(scope="module")
def unshared_type_results():
    adata = simulate_unshared_types()
    return {method: run_integration(adata, method) for method in ("seurat", "mnnet")}


@pytest.mark.parametrize(
    ("label_key", "expected_text"), [("cell_type", "now lies among 'type"), (None, "high in Gene")]
)
def test_check_warns_of_merged_populations(unshared_type_results, label_key, expected_text):
    merged, distinct = (
        mnnlab.check(result, label_key=label_key, trials=False).loc["Merged populations"]
        for result in unshared_type_results.values()
    )
    assert merged["level"] == "warning"
    assert distinct["level"] == "good"
    assert expected_text in merged["text"]


@pytest.fixture(scope="module", params=["cell_type", None])
def correct_run(request):
    """A correct integration, the `label_key` to check it with, and its findings."""
    result = run_integration(simulate_adata(250, 250, n_genes=300))
    return result, request.param, mnnlab.check(result, label_key=request.param, trials=False)


def make_faulty_embedding(result, topic, rng):
    """Return an embedding that should fail the check `topic`."""
    points = result.embedding
    obs = result.adata.obs
    type_codes = obs["cell_type"].cat.codes.to_numpy()
    centroids = np.array([points[type_codes == code].mean(axis=0) for code in range(3)])
    match topic:
        case "Result":
            return run_integration(result.adata.copy(), "uncorrected").embedding
        case "Under-correction":
            is_shifted = (type_codes == 1) & (obs["batch"] == "batch 1").to_numpy()
            return points + 30 * is_shifted[:, None]
        case "Merged populations":
            return points + (type_codes == 1)[:, None] * (centroids[0] - centroids[1])
        case "Fine structure":
            return centroids[type_codes] + rng.normal(0, 0.3, points.shape)


@pytest.mark.parametrize(
    "topic", ["Result", "Under-correction", "Merged populations", "Fine structure"]
)
def test_check_warns_of_an_injected_fault_only(correct_run, topic, rng):
    result, label_key, correct_findings = correct_run
    adata = result.adata.copy()
    adata.obsm["faulty"] = make_faulty_embedding(result, topic, rng)
    findings = run_checks(adata, "obsm:faulty", label_key=label_key)
    assert findings["level"][topic] == "warning"
    assert correct_findings["level"][topic] == "good"
    if topic == "Result":
        assert findings.index[0] == topic
    if topic == "Under-correction":
        assert findings["figures"][topic]["divided"] == 1
        assert "high in Gene" in findings["text"][topic]


def test_check_warns_of_a_method_that_separates_random_halves(monkeypatch):
    def shift_batches_randomly(task, _):
        shifts = 5 * np.random.default_rng(0).normal(size=(9, 50))
        return task.points + shifts[task.batches.numpy()]

    adata = simulate_adata(300, 200)
    assert run_checks(adata, trials=True)["level"]["Invented changes"] == "good"
    faulty_method = replace(mnnlab.METHODS["mnnet"], run=shift_batches_randomly, correct=None)
    monkeypatch.setitem(mnnlab.METHODS.loaded_methods, "mnnet", faulty_method)
    assert run_checks(adata, trials=True)["level"]["Invented changes"] == "warning"


def test_check_names_types_that_are_too_small_to_test():
    adata = simulate_adata(200, 200)
    adata.obs["cell_type"] = np.where(np.arange(400) < 6, "rare", adata.obs["cell_type"])
    text = run_checks(adata)["text"]["Merged populations"]
    assert "Not checked, with under 20 cells: 'rare'" in text


@pytest.mark.parametrize(("simulation_options", "expected"), [({"batch_effect": 0}, 0), ({}, 1)])
def test_check_without_labels_distinguishes_a_batch_effect_from_composition(
    simulation_options, expected
):
    adata = simulate_adata(
        300, 300, composition=OPPOSITE_COMPOSITIONS, n_genes=300, **simulation_options
    )
    assert run_checks(adata, label_key=None)["figures"]["Batch effect"]["evident"] == expected


def test_check_variance_lost_is_invariant_to_rotation_and_scale(rng):
    adata = simulate_adata(200, 200)
    points = run_integration(adata, "uncorrected").embedding
    rotation = np.linalg.qr(rng.normal(size=(50, 50)))[0]
    adata.obsm["rotated"] = 7 * points @ rotation
    adata.obsm["noise"] = rng.normal(size=(400, 10))
    rotated = run_checks(adata, "obsm:rotated").loc["Variance lost"]
    noise = run_checks(adata, "obsm:noise").loc["Variance lost"]
    assert rotated["figures"]["most"] < 0.01
    assert rotated["level"] == "good"
    assert noise["level"] == "warning"


@pytest.mark.parametrize("method", ["harmony", "bbknn", "smnnet"])
def test_check_accepts_embeddings_and_graphs_of_scaled_values(method):
    adata = simulate_adata(150, 150)
    adata.X = sc.pp.scale(adata.X.toarray())
    findings = run_checks(adata, method, label_key=None, trials=True)
    assert 0 <= findings.loc["Invented changes", "figures"]["neighbours changed"] < 1


def test_check_finds_no_batch_effect_in_randomly_split_pbmcs(rng):
    adata = mnnlab.read(get_dataset_path("pbmc3k.h5ad"))
    adata.obs["batch"] = rng.choice(["a", "b"], adata.n_obs)
    assert run_checks(adata).loc["Batch effect", "text"].startswith("No batch effect")


def test_check_finds_a_strong_effect_and_merged_alpha_and_beta_cells_in_pancreas():
    adata = mnnlab.read(get_dataset_path("pancreas_baron_segerstolpe.h5ad"))
    removed_types = np.where(adata.obs["batch"] == "Baron_inDrop", "alpha", "beta")
    adata = adata[adata.obs["cell_type"] != removed_types].copy()
    seurat_texts = run_checks(adata, "seurat")["text"]
    assert "strong" in seurat_texts["Batch effect"]
    assert re.match("'beta' .*INS.* now lies among 'alpha'", seurat_texts["Merged populations"])
    assert run_checks(adata).loc["Merged populations", "level"] == "good"

import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import silhouette_score

import mnnlab
from mnnlab.metrics import evaluate
from mnnlab.metrics.catalog import ALL_METRICS, METRICS
from mnnlab.version import FORMAT_VERSION
from tests.helpers import FIXTURES, find_neighbors, run_integration, simulate_adata

KEYS = {"batch_key": "batch", "label_key": "cell_type"}


def test_score_follows_the_deepmnn_formulas():
    adata = simulate_adata(150, 120, 100, batch_effect=0.15)
    points = run_integration(adata, "uncorrected").embedding
    actual = mnnlab.score(adata, **KEYS).iloc[0]

    batch_codes = adata.obs["batch"].cat.codes.to_numpy()
    neighbor_counts = np.eye(3)[batch_codes[find_neighbors(points, 20)]].sum(axis=1)
    expected_entropy = scipy.stats.entropy(neighbor_counts, base=3, axis=1).mean()
    assert actual["batch_entropy"] == pytest.approx(expected_entropy, abs=1e-3)

    batch_width = (silhouette_score(points, adata.obs["batch"]) + 1) / 2
    type_width = (silhouette_score(points, adata.obs["cell_type"]) + 1) / 2
    expected_f1 = scipy.stats.hmean([1 - batch_width, type_width])
    assert actual["asw_f1"] == pytest.approx(expected_f1, abs=0.003)
    # The type ARI is 1, and the batch ARI is 0.
    assert actual["ari_f1"] == pytest.approx(2 / 3, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("embedding", ["X_uncorrected", "X_harmony", "X_mnnet"])
def test_score_matches_scib_metrics(embedding):
    """benchmarks/against_scib_metrics.py writes the fixture."""
    adata = mnnlab.read(FIXTURES / "scib_metrics.h5ad")
    expected = adata.uns["expected"][embedding]
    actual = mnnlab.score(adata, **KEYS, embeddings=embedding).iloc[0]
    assert len(expected) == 13
    assert actual[list(expected)].to_dict() == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_score_estimates_from_samples_are_within_their_standard_errors(monkeypatch):
    adata = simulate_adata(2000, 1500, depth=300, batch_effect=0.2, composition=(60, 39, 1))
    exact = mnnlab.score(adata, **KEYS)
    monkeypatch.setattr(evaluate, "MAX_EXACT_CELLS", 1000)
    monkeypatch.setattr(evaluate, "SAMPLE_CELLS", 900)
    sampled = mnnlab.score(adata, **KEYS)
    assert not any(exact.attrs["standard_errors"]["X_uncorrected"].values())
    for name in ("batch_entropy", "ilisi", "asw_f1", "silhouette_label", "bras", "isolated_labels"):
        error = sampled.attrs["standard_errors"]["X_uncorrected"][name]
        assert error > 0
        assert sampled[name].item() == pytest.approx(exact[name].item(), abs=4 * error + 0.005)


@pytest.mark.slow
@pytest.mark.parametrize("n_labeled", [120, 300])
def test_score_keeps_sampling_errors_with_partial_labels(monkeypatch, n_labeled):
    adata = simulate_adata(200, 180, depth=300, batch_effect=0.2)
    is_labeled = np.arange(380) % 19 < n_labeled / 20
    adata.obs["cell_type"] = adata.obs["cell_type"].where(is_labeled)
    monkeypatch.setattr(evaluate, "MAX_EXACT_CELLS", 200)
    monkeypatch.setattr(evaluate, "SAMPLE_CELLS", 160)
    errors = mnnlab.score(adata, **KEYS).attrs["standard_errors"]["X_uncorrected"]
    assert errors["batch_entropy"] > 0
    assert errors["ilisi"] > 0
    assert (errors["silhouette_label"] > 1e-9) == (n_labeled > 200)


def test_score_without_labels_computes_batch_metrics_and_explains_the_rest():
    adata = simulate_adata()
    run_integration(adata)
    scores = mnnlab.score(adata, batch_key="batch")
    actual = [name for name in scores.dropna(axis=1) if name in ALL_METRICS]
    expected = [name for name, metric in METRICS.items() if not metric.needs_labels]
    expected += ["label_free_total", "label_free_bio", "label_free_batch"]
    assert actual == expected
    assert scores["scib_batch"]["X_mnnet"] > scores["scib_batch"]["X_uncorrected"] + 0.3
    assert scores.attrs["missing"]["X_mnnet"]["nmi"] == "needs cell-type labels"


@pytest.mark.slow
def test_score_with_partial_labels_computes_type_metrics_on_labeled_cells():
    adata = simulate_adata()
    run_integration(adata, "uncorrected")
    all_cell_scores = mnnlab.score(adata, **KEYS).iloc[0]
    labeled_cell_scores = mnnlab.score(adata[::2].copy(), **KEYS).iloc[0]
    adata.obs["cell_type"] = adata.obs["cell_type"].iloc[::2]
    actual = mnnlab.score(adata, **KEYS).iloc[0]
    assert actual["silhouette_label"] == pytest.approx(labeled_cell_scores["silhouette_label"])
    assert actual["ilisi"] == pytest.approx(all_cell_scores["ilisi"])


@pytest.mark.slow
def test_score_includes_bbknn_graphs_and_external_embeddings(rng):
    adata = simulate_adata()
    run_integration(adata, "bbknn")
    adata.obsm["X_scVI"] = rng.random((160, 10))
    adata.obsm["X_umap"] = rng.random((160, 2))
    scores = mnnlab.score(adata, **KEYS)
    assert scores.index.tolist() == ["X_uncorrected", "X_scVI", "bbknn"]
    actual = scores.loc["bbknn", list(METRICS)].dropna().index.tolist()
    assert actual == [name for name, metric in METRICS.items() if metric.works_on_graph]
    assert "only a graph" in scores.attrs["missing"]["bbknn"]["ilisi"]


def test_score_rejects_runs_of_a_newer_format():
    adata = simulate_adata()
    run_integration(adata)
    adata.uns["mnnlab"]["X_mnnet"]["format_version"] = FORMAT_VERSION + 1
    with pytest.raises(mnnlab.InputError, match="newer mnnlab"):
        mnnlab.score(adata, **KEYS)


@pytest.mark.slow
def test_score_averages_seeds_and_reports_their_standard_error():
    adata = simulate_adata(200, 150)
    keys = [run_integration(adata, rng=seed, key_added=f"X_{seed}").key for seed in (5, 6, 7)]
    seed_scores = mnnlab.score(adata, embeddings=keys, **KEYS)["silhouette_label"]
    averaged = mnnlab.score(adata, embeddings="X_5", n_seeds=3, **KEYS)
    assert averaged["silhouette_label"].item() == pytest.approx(seed_scores.mean())
    error = averaged.attrs["standard_errors"]["X_5"]["silhouette_label"]
    assert error > 0
    assert error == pytest.approx(seed_scores.sem())


@pytest.mark.slow
def test_score_withholds_the_held_out_labels_from_a_supervised_method():
    @mnnlab.register_method("one_hot", supervised=True)
    def encode_labels(task, options):
        return np.eye(4)[task.design.labels.codes] + task.rng.normal(0, 0.01, (160, 4))

    adata = simulate_adata()
    try:
        run_integration(adata, "one_hot")
        scores = mnnlab.score(adata, held_out=True, **KEYS).loc["X_one_hot"]
    finally:
        del mnnlab.METHODS.loaded_methods["one_hot"]
    assert scores["ari"] > 0.99
    assert scores["ari_held_out"] < 0.1


@pytest.mark.slow
def test_score_reuses_the_cache_only_for_unchanged_embeddings(tmp_path, monkeypatch):
    def fail_evaluation(*_):
        raise RuntimeError("cache miss")

    adata = simulate_adata()
    run_integration(adata)
    expected = mnnlab.score(adata, cache=tmp_path, **KEYS)
    monkeypatch.setattr("mnnlab.tools.score.evaluate_embedding", fail_evaluation)
    assert mnnlab.score(adata, cache=tmp_path, **KEYS).equals(expected)
    adata.obsm["X_mnnet"] = adata.obsm["X_mnnet"][:, :5]
    with pytest.raises(RuntimeError, match="cache miss"):
        mnnlab.score(adata, cache=tmp_path, **KEYS)

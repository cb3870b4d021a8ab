"""Doublet scores, and the threshold at which doublets are called."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.metrics import roc_auc_score

import mnnlab
from mnnlab.preprocess import doublets
from mnnlab.preprocess.doublet_model import DoubletModel
from tests.helpers import get_dataset_path, simulate_adata


def simulate_sample(n_singlets, n_pairs):
    """Simulate one sample in which the names of heterotypic doublets end with "+"."""
    cells = simulate_adata(n_singlets + 2 * n_pairs, n_genes=400, n_types=4)
    cell_types = cells.obs["cell_type"].to_numpy()
    rows = np.flatnonzero(cell_types[:n_pairs] != cell_types[n_pairs : 2 * n_pairs])
    sums = cells[rows].copy()
    sums.X = cells.X[rows] + cells.X[rows + n_pairs]
    sums.obs_names = sums.obs_names + "+"
    return ad.concat([cells[2 * n_pairs :], sums])


@pytest.mark.slow
@pytest.mark.parametrize(("n_singlets", "max_fit_cells"), [(140, 2000), (900, 500)])
def test_quality_calls_doublets_alike_for_two_seeds(n_singlets, max_fit_cells, monkeypatch):
    monkeypatch.setattr(doublets, "_MAX_FIT_CELLS", max_fit_cells)
    adata = simulate_sample(n_singlets, n_singlets // 10)
    is_doublet = adata.obs_names.str.endswith("+")
    cells, reseeded = (mnnlab.quality(adata, doublets="mark", rng=seed) for seed in (0, 1))
    assert cells["passed"].all()
    assert roc_auc_score(is_doublet, cells["doublet_score"]) > 0.95
    assert cells["doublet"][is_doublet].mean() > 0.6
    assert cells["doublet"][~is_doublet].mean() < 0.02
    assert (cells["doublet"] != reseeded["doublet"]).sum() <= 0.2 * cells["doublet"].sum()


def test_filter_cells_keeps_nearly_all_cells_without_doublets():
    adata = simulate_adata(400, n_genes=400, n_types=4)
    assert mnnlab.filter_cells(adata, doublets=True).n_obs >= 392


def test_model_tells_unseen_type_from_doublets_with_the_same_markers(rng):
    profiles = np.full((5, 200), 0.02)
    profiles[:, 100:] = 3
    for type_index in range(4):
        profiles[type_index, 20 * type_index : 20 * type_index + 20] = 8
    profiles[4, :40] = 4
    profiles[4, 80:90] = 5

    def simulate_counts(means):
        return sp.csr_array(rng.poisson(means), dtype=np.float32)

    model = DoubletModel(
        simulate_counts(profiles[:4].repeat(100, 0)), 400, rng, torch.device("cpu")
    )
    threshold = doublets.find_doublet_threshold(model.observed_scores, model.simulated_scores)
    assert (model.score_cells(simulate_counts([profiles[0] + profiles[1]] * 5)) > threshold).all()
    assert (model.score_cells(simulate_counts([2 * profiles[4]] * 5)) < threshold).all()


def test_filter_cells_stores_scores_of_kept_cells(tmp_path):
    adata = simulate_sample(140, 14)
    cells = mnnlab.quality(adata, doublets=True, cache=tmp_path)
    assert len(list(tmp_path.glob("*.npz"))) == 1
    filtered = mnnlab.filter_cells(adata, doublets=True, cache=tmp_path)
    assert filtered.n_obs < adata.n_obs
    expected = cells["doublet_score"][~cells["doublet"]]
    np.testing.assert_array_equal(filtered.obs["mnnlab_doublet_score"], expected)
    assert "mnnlab_doublet_score" not in adata.obs


@pytest.mark.slow
def test_doublet_scores_of_sample_ignore_other_samples():
    adata = simulate_adata(100, 80)
    is_selected = (adata.obs["batch"] == "batch 2").to_numpy()
    together = mnnlab.quality(adata, batch_key="batch", doublets="mark")
    alone = mnnlab.quality(adata[is_selected].copy(), doublets="mark")
    np.testing.assert_allclose(together["doublet_score"][is_selected], alone["doublet_score"], 1e-3)


@pytest.mark.parametrize("rate", [0, 0.05, 0.25])
def test_threshold_follows_the_doublet_rate(rate, rng):
    is_doublet = np.arange(2000) < 2000 * rate
    observed_scores = rng.normal(5 * is_doublet)
    threshold = doublets.find_doublet_threshold(observed_scores, rng.normal(5, size=2000))
    assert (observed_scores > threshold).mean() == pytest.approx(rate, rel=0.2, abs=0.005)


@pytest.mark.slow
def test_quality_detects_hashed_doublets():
    adata = mnnlab.read(get_dataset_path("cell_lines_hashed.h5ad"))
    cells = mnnlab.quality(adata, batch_key="batch", doublets="mark")
    is_doublet = adata.obs["doublet"].to_numpy(bool)
    assert roc_auc_score(is_doublet, cells["doublet_score"]) > 0.65
    assert cells["doublet"][is_doublet].mean() > 0.15
    assert is_doublet[cells["doublet"]].mean() > 0.5


def test_quality_ranks_shallow_mixtures_above_singlets(rng):
    adata = simulate_sample(140, 14)
    is_doublet = adata.obs_names.str.endswith("+")
    sampling_rates = np.where(is_doublet, 0.15, 1)[:, None]
    adata.X = rng.binomial(adata.X.toarray().astype(int), sampling_rates).astype(np.float32)
    assert roc_auc_score(is_doublet, mnnlab.quality(adata, doublets="mark")["doublet_score"]) > 0.75

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

from mnnlab.core.group_merging import merge_similar_groups
from mnnlab.core.kmeans import fit_kmeans
from mnnlab.core.sampling import sample_stratified
from mnnlab.core.sketch import sample_sketch
from mnnlab.core.top_k import argsort_codes


def test_fit_kmeans_matches_scikit_learn_inertia(rng):
    points, _ = make_blobs(600, 5, centers=8, cluster_std=2, random_state=1)
    all_centroids, all_labels = fit_kmeans(torch.tensor(points).float(), 8, rng, n_init=5)
    actual = min(
        np.square(points - centroids[labels].numpy()).sum()
        for centroids, labels in zip(all_centroids, all_labels, strict=True)
    )
    expected = KMeans(8, n_init=5, random_state=0).fit(points).inertia_
    assert actual == pytest.approx(expected, rel=0.01)


def test_sample_stratified_keeps_rare_groups(rng):
    codes = np.repeat([0, 1, 2], [9900, 80, 20])
    rows = sample_stratified(codes, 1000, 50, rng)
    assert np.bincount(codes[rows]).tolist() == [990, 50, 20]


def test_sample_sketch_oversamples_rare_populations_and_small_batches(rng):
    points = rng.normal(size=(40_000, 20)).astype(np.float32)
    points[:40] += 4
    batches = np.zeros(40_000, int)
    batches[-100:] = 1
    rows = sample_sketch(points, batches, 5000, rng, torch.device("cpu"))
    assert len(rows) < 5200
    assert (batches[rows] == 1).sum() == 100
    assert (rows < 40).sum() >= 15  # 5 in a uniform sample


def test_merge_similar_groups_skips_shifted_and_small_groups(rng):
    sizes = np.array([400, 300, 200, 400, 20])
    shifts = [0, 0, 0, 0.3, 0]
    groups = [rng.normal(shift, 1, (size, 40)) for size, shift in zip(sizes, shifts, strict=True)]
    means = np.array([group.mean(axis=0) for group in groups])
    variances = np.array([group.var(axis=0) for group in groups])
    assert merge_similar_groups(means, variances, sizes, 2).tolist() == [0, 0, 0, 3, 4]


def test_argsort_codes_is_stable(rng):
    codes = rng.integers(7, size=1025)
    actual = argsort_codes(torch.from_numpy(codes))
    np.testing.assert_array_equal(actual, np.argsort(codes, kind="stable"))


def test_fit_kmeans_finds_many_separate_clusters(rng):
    centers = rng.normal(0, 100, (120, 10))
    points = torch.tensor(np.repeat(centers, 10, axis=0) + rng.normal(size=(1200, 10))).float()
    labels = fit_kmeans(points, 140, rng).labels[0].view(120, 10)
    assert len(labels[:, 0].unique()) == 120

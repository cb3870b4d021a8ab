"""Joining files whose genes or batch labels differ."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mnnlab

DESIGN = {"sample_key": "batch", "condition_key": "condition"}
GENES = pd.Index([f"g{index}" for index in range(200)])
SPECIAL = GENES[:4]

pytestmark = pytest.mark.filterwarnings("ignore::mnnlab.MnnlabWarning")


def simulate_samples(control_mean=3.0):
    """Three controls and three treated samples. The last 50 genes are rare."""
    rng = np.random.default_rng(0)
    samples = {}
    for index, condition in enumerate(np.repeat(["control", "treated"], 3)):
        means = np.r_[np.full(150, 3.0), np.full(50, 0.06)]
        means[: len(SPECIAL)] = control_mean if condition == "control" else 3.0
        counts = sp.csr_matrix(rng.poisson(means, (40, len(GENES))), dtype=np.float32)
        obs = pd.DataFrame({"condition": condition}, [f"s{index}-{cell}" for cell in range(40)])
        samples[f"s{index}"] = ad.AnnData(counts, obs, pd.DataFrame(index=GENES))
    return samples


def join_files(samples, directory, **options):
    for name, sample in samples.items():
        sample.copy().write_h5ad(directory / f"{name}.h5ad")
    return mnnlab.read([directory / f"{name}.h5ad" for name in samples], **options)


def find_significant(table):
    return set(table.loc[table["significant"], "gene"])


def find_variable_genes(adata):
    result = mnnlab.integrate(adata, batch_key="batch", method="uncorrected")
    return set(result.fit.variable_genes["name"])


@pytest.fixture
def unmeasured_in_controls(tmp_path):
    samples = simulate_samples()
    for name in ("s0", "s1", "s2"):
        samples[name] = samples[name][:, len(SPECIAL) :]
    with pytest.warns(mnnlab.MnnlabWarning, match="4 genes were not measured.*'g0'"):
        return join_files(samples, tmp_path)


@pytest.mark.slow
def test_induced_genes_survive_a_filter_of_each_sample(tmp_path):
    samples = simulate_samples(control_mean=0.01)
    filtered = {name: s[:, s.X.getnnz(axis=0) >= 3] for name, s in samples.items()}
    adata = join_files(filtered, tmp_path)
    assert find_significant(mnnlab.compare_conditions(adata, **DESIGN)) >= set(SPECIAL)
    assert find_variable_genes(adata) >= set(SPECIAL)


def test_unmeasured_genes_are_kept_but_neither_differential_nor_variable(unmeasured_in_controls):
    adata = unmeasured_in_controls
    assert set(adata.var_names) == set(GENES)
    table = mnnlab.compare_conditions(adata, **DESIGN).set_index("gene")
    assert table.loc[SPECIAL, "reason"].str.contains("measured").all()
    assert not find_significant(mnnlab.find_markers(adata, group_key="condition")) & set(SPECIAL)
    assert not find_variable_genes(adata) & set(SPECIAL)


@pytest.mark.slow
def test_record_follows_subsets_raw_and_a_second_join(unmeasured_in_controls, tmp_path):
    adata = unmeasured_in_controls
    assert find_variable_genes(adata[adata.obs["condition"] == "treated"].copy()) >= set(SPECIAL)
    assert not find_variable_genes(adata[:, ::-1].copy()) & set(SPECIAL)
    adata.raw = adata.copy()
    adata.X = adata.X.log1p()
    rejoined = join_files({"first": adata, "extra": simulate_samples()["s5"]}, tmp_path)
    assert not find_variable_genes(rejoined) & set(SPECIAL)


def test_listed_zeros_are_true_zeros_however_many(tmp_path):
    samples = simulate_samples()
    for name in ("s0", "s1", "s2"):
        samples[name].X = sp.csr_matrix(samples[name].X.toarray() * (np.arange(200) >= 40))
    adata = join_files(samples, tmp_path)
    assert find_significant(mnnlab.compare_conditions(adata, **DESIGN)) >= set(GENES[:40])
    assert find_variable_genes(adata) >= set(GENES[:40])


def test_dense_counts_layers_and_gene_annotations_are_aligned(tmp_path):
    samples = dict(list(simulate_samples().items())[:2])
    for sample in samples.values():
        sample.X = sample.X.toarray()
        sample.layers["doubled"] = 2 * sample.X
        sample.var["length"] = np.arange(len(GENES))
    expected = ad.concat(samples).to_df()
    expected.iloc[:40, :10] = 0
    adata = join_files(samples | {"s0": samples["s0"][:, :9:-1]}, tmp_path)[:, GENES]
    pd.testing.assert_frame_equal(adata.to_df(), expected)
    pd.testing.assert_frame_equal(adata.to_df("doubled"), 2 * expected)
    assert adata.var["length"].tolist() == list(range(len(GENES)))


@pytest.mark.parametrize(
    ("labels", "n_batches"),
    [([0, 1], 4), (["batch1", "batch2"], 4), (["v2", "v3"], 2), ([101, 107], 2)],
)
def test_only_positional_batch_labels_are_local_to_a_file(tmp_path, labels, n_batches):
    samples = dict(list(simulate_samples().items())[:2])
    for sample in samples.values():
        sample.obs["batch"] = np.repeat(labels, 20)
    assert join_files(samples, tmp_path).obs["batch"].nunique() == n_batches


def test_batch_numbers_from_one_metadata_table_are_shared(tmp_path):
    samples = dict(list(simulate_samples().items())[:2])
    cells = pd.Index(ad.concat(samples).obs_names, name="cell")
    pd.DataFrame({"batch": [1, 2] * 40}, cells).to_csv(tmp_path / "cells.csv")
    adata = join_files(samples, tmp_path, metadata=tmp_path / "cells.csv")
    assert adata.obs["batch"].nunique() == 2

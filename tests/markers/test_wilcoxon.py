import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy.stats import mannwhitneyu, rankdata

import mnnlab
from mnnlab.markers import wilcoxon
from tests.helpers import run_integration, simulate_adata


def find_type_markers(adata, **options):
    return mnnlab.find_markers(adata, group_key="cell_type", **options)


@pytest.mark.slow
def test_find_markers_matches_scanpy():
    adata = simulate_adata(300, 200, depth=300)
    actual = find_type_markers(adata).set_index(["group", "gene"])
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.tl.rank_genes_groups(adata, "cell_type", method="wilcoxon", tie_correct=True)
    expected = (
        sc.get.rank_genes_groups_df(adata, None).set_index(["group", "names"]).loc[actual.index]
    )
    np.testing.assert_allclose(actual["z"], expected["scores"], atol=2e-3)
    np.testing.assert_allclose(
        np.log(actual["p_adjusted"]), np.log(expected["pvals_adj"]), atol=0.05
    )


def test_find_markers_handles_corrected_values_with_negatives_zeros_and_ties(rng):
    values = rng.integers(-2, 4, (60, 8)) / 2
    groups = np.repeat(["a", "b", "c"], 20)
    adata = ad.AnnData(values, {"cell_type": groups}, uns={"mnnlab_corrected": "log"})
    table = find_type_markers(adata, contrasts=[("a", "c")]).sort_values("gene")
    np.testing.assert_allclose(
        table["p"], mannwhitneyu(values[:20], values[40:], use_continuity=False).pvalue
    )
    expected = np.log(np.exp(values[:20]).mean(0) / np.exp(values[40:]).mean(0))
    np.testing.assert_allclose(table["log_fold_change"], expected, atol=1e-5)


def test_find_markers_within_batches_is_van_elterens_test():
    adata = simulate_adata(100, 60, depth=200)
    values = run_integration(adata, "uncorrected").expression().to_df()
    rank_sums = variance = 0
    for _, rows in adata.obs.groupby("batch", observed=True):
        ranks = rankdata(values.loc[rows.index], axis=0) / (len(rows) + 1)
        is_in_group = rows["cell_type"] == "type 1"
        rank_sums += (ranks - 0.5)[is_in_group].sum(0)
        variance += is_in_group.sum() * (~is_in_group).sum() / len(rows) * ranks.var(0, ddof=1)
    tests = find_type_markers(adata, batch_key="batch")
    actual = tests.query("group == 'type 1'").set_index("gene")["z"]
    np.testing.assert_allclose(actual[values.columns], rank_sums / np.sqrt(variance), atol=1e-4)


def test_find_markers_is_the_same_in_blocks_of_genes(monkeypatch):
    expected = find_type_markers(simulate_adata(), batch_key="batch")
    monkeypatch.setattr(wilcoxon, "_MAX_KEYS_PER_BLOCK", 3000)
    pd.testing.assert_frame_equal(find_type_markers(simulate_adata(), batch_key="batch"), expected)


@pytest.mark.slow
def test_find_markers_controls_false_discoveries_only_within_batches():
    """Two types are unevenly spread over two batches, whose effect is the same for both."""
    accuracies = {"batch": [], None: []}
    for seed in range(5):
        adata = simulate_adata(
            400, 400, n_genes=600, batch_effect=0, composition=((6, 1, 2), (1, 6, 2)), rng=seed
        )
        rng = np.random.default_rng(seed)
        counts = adata.X.toarray().astype(int)
        counts[400:] = rng.binomial(counts[400:], rng.uniform(0.2, 1, 600))
        adata.X = counts
        for key, rows in accuracies.items():
            tests = find_type_markers(adata, batch_key=key, contrasts=[("type 1", "type 2")])
            rows.append(mnnlab.deg_accuracy(adata, tests, group_key="cell_type"))
    within, pooled = (pd.DataFrame(rows).mean() for rows in accuracies.values())
    assert within["precision"] >= 0.95
    assert within["recall"] > 0.9
    assert pooled["precision"] < 0.7


def test_find_markers_gives_a_poisson_p_for_one_count_in_a_tiny_group(rng):
    counts = rng.poisson(5, (1000, 40))
    counts[:, 0] = 0
    counts[0, 0] = 1
    counts[:4, 1] = 200
    table = (
        find_type_markers(ad.AnnData(counts, {"cell_type": ["tiny"] * 4 + ["rest"] * 996}))
        .query("group == 'tiny'")
        .set_index("gene")
    )
    assert table["z"]["0"] > 10
    assert table["p"]["0"] == pytest.approx(4 / 1000, rel=0.01)
    assert table["significant"]["1"]


def test_find_markers_reports_groups_that_share_no_batch():
    adata = simulate_adata(60, 60, composition=((1, 0, 1), (0, 1, 1)))
    (row,) = find_type_markers(
        adata, batch_key="batch", contrasts=[("type 1", "type 2")]
    ).itertuples()
    assert row.gene == ""
    assert "share a batch" in row.reason
    assert not row.significant


def test_find_markers_rejects_scaled_values():
    adata = simulate_adata()
    adata.X = sc.pp.scale(adata.X.toarray())
    for scaled in (adata, run_integration(adata).expression()):
        with pytest.raises(mnnlab.InputError, match="no fold changes"):
            find_type_markers(scaled)

"""Differential expression, composition and integration on simulated and real conditions."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import mnnlab
from tests.helpers import compute_neighbor_purity, get_dataset_path, run_integration

DESIGN = {"sample_key": "sample", "condition_key": "condition", "group_key": "cell_type"}


@pytest.fixture
def adata():
    return mnnlab.datasets.simulate_conditions(4, 150, n_genes=100)


def run_pydeseq2(adata, genes):
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    counts = adata.to_df().groupby(adata.obs["sample"].astype(str)).sum()[genes].astype(int)
    samples = adata.obs.astype(str).groupby("sample").first()
    contrast = ["condition", "treated", "control"]
    with warnings.catch_warnings(action="ignore"):
        dataset = DeseqDataSet(
            counts=counts, metadata=samples, design="~donor + condition", n_cpus=1
        )
        dataset.deseq2()
        tests = DeseqStats(dataset, contrast, independent_filter=False, n_cpus=1)
        tests.summary()
    return tests.results_df


@pytest.mark.slow
def test_compare_conditions_finds_simulated_changes_and_matches_pydeseq2(adata):
    genes = mnnlab.compare_conditions(adata, covariates=["donor"], **DESIGN)
    upregulated = genes.query("significant and log2_fold_change > 1")
    assert set(upregulated["group"]) == {"type 1"}
    assert set(upregulated["gene"]) == set(adata.var_names[adata.var["responds"]])

    actual = genes[genes["group"] == "type 1"].dropna(subset="p_group").set_index("gene")
    expected = run_pydeseq2(adata[adata.obs["cell_type"] == "type 1"], actual.index)
    np.testing.assert_allclose(actual["log2_fold_change"], expected["log2FoldChange"], atol=1e-3)
    np.testing.assert_allclose(
        np.log(actual["p_adjusted"]), np.log(expected["padj"]), rtol=0.02, atol=0.01
    )


def test_compare_composition_finds_the_simulated_change(adata):
    tests = mnnlab.compare_composition(adata, **DESIGN).set_index("group")
    assert tests["p"].idxmin() == "type 4"
    assert tests.loc["type 4", "significant"]
    reversed_tests = mnnlab.compare_composition(adata, contrast=("control", "treated"), **DESIGN)
    np.testing.assert_allclose(reversed_tests["log2_odds_ratio"], -tests["log2_odds_ratio"])


@pytest.mark.slow
def test_compare_composition_has_few_false_positives():
    n_false_positives = 0
    for seed in range(20):
        adata = mnnlab.datasets.simulate_conditions(4, 100, n_genes=50, effect=1, rng=seed)
        n_false_positives += mnnlab.compare_composition(adata, **DESIGN)["significant"].any()
    assert n_false_positives <= 3


@pytest.fixture
def adata_with_rare_type(adata):
    is_rare = np.arange(adata.n_obs) % 40 == 0
    adata.obs["cell_type"] = np.where(is_rare, "rare", adata.obs["cell_type"])
    return adata


def test_compare_conditions_reports_an_untestable_group(adata_with_rare_type):
    with pytest.warns(mnnlab.MnnlabWarning, match="rare"):
        genes = mnnlab.compare_conditions(adata_with_rare_type, **DESIGN)
    assert list(genes.attrs["untested"]) == ["rare"]
    (row,) = genes[genes["group"] == "rare"].itertuples()
    assert row.gene == ""
    assert "too few" in row.reason
    assert not row.significant


@pytest.mark.slow
def test_summary_names_leading_genes_and_counts_rows(adata_with_rare_type):
    with pytest.warns(mnnlab.MnnlabWarning, match="lower min_cells"):
        genes = mnnlab.compare_conditions(adata_with_rare_type, covariates="donor", **DESIGN)
    both_groups = pd.concat([genes, genes.query("group == 'type 1'").assign(group="copy")])
    markup = mnnlab.show.changes(both_groups).markup
    upregulated = genes.query("significant and group == 'type 1' and log2_fold_change > 0")
    lower_bounds = upregulated.set_index("gene").eval("log2_fold_change - 2 * standard_error")
    assert f"{len(upregulated)} up ({lower_bounds.idxmax()}, " in markup
    assert f">{both_groups['significant'].sum()}<" in markup
    assert markup.count('class="warning"') == 1


def test_conserved_markers_are_markers_within_the_controls(adata_with_rare_type):
    adata = adata_with_rare_type
    conserved = mnnlab.conserved_markers(adata, **DESIGN).query("group == 'type 1'")
    controls = adata[adata.obs["condition"] == "control"].copy()
    tests = mnnlab.find_markers(controls, group_key="cell_type", batch_key="sample")
    control_markers = tests.query("significant and z > 0 and group == 'type 1'")
    assert len(conserved) > 0
    assert set(conserved["gene"]) <= set(control_markers["gene"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_key": "donor"}, "several values of 'condition'"),
        ({"covariates": ["day"]}, "'day' fixes the condition"),
        ({"contrast": ("treatd", "control")}, "Did you mean 'treated'"),
        ({"layer": "normalized"}, "holds normalised values"),
        ({"layer": "log"}, "needs raw counts"),
    ],
)
def test_compare_conditions_rejects_an_invalid_design(adata, options, message):
    adata.obs["day"] = adata.obs["condition"].cat.codes
    sc.pp.normalize_total(adata, out="layers.normalized")
    adata.layers["log"] = adata.layers["normalized"].log1p()
    with pytest.raises(mnnlab.InputError, match=message) as error:
        mnnlab.compare_conditions(adata, **DESIGN | options)
    assert error.type is mnnlab.InputError  # reports recognize it by its name


@pytest.mark.slow
@pytest.mark.parametrize("batch_key", ["sample", "donor"])
def test_integrate_preserves_a_protected_condition_and_mixes_its_batches(batch_key):
    adata = mnnlab.datasets.simulate_conditions(3, 200, effect=8)
    result = run_integration(adata, batch_key=batch_key, protect_key="condition")
    conditions = adata.obs["condition"]
    is_responding = (adata.obs["cell_type"] == "type 1").to_numpy()
    assert compute_neighbor_purity(result, conditions)[is_responding].mean() > 0.95
    assert not result.cautions
    assert compute_neighbor_purity(result, adata.obs["donor"]).mean() < 0.45

    expression = result.expression(adata.var_names[adata.var["responds"]]).to_df()
    responses = expression[is_responding].mean(axis=1)
    mean_responses = responses.groupby(conditions[is_responding], observed=True).mean()
    assert mean_responses.diff().iloc[1] > 1.2

    levels = mnnlab.check(result, label_key="cell_type", condition_key="condition")["level"]
    assert levels[["Result", "Under-correction"]].tolist() == ["good", "good"]
    assert levels["Batch and condition"] != "warning"


def test_integrate_rejects_a_condition_that_it_cannot_protect(adata):
    with pytest.raises(mnnlab.InputError, match="cannot protect"):
        run_integration(adata, "seurat", batch_key="sample", protect_key="condition")
    with pytest.raises(mnnlab.InputError, match="cannot be told apart"):
        run_integration(adata, batch_key="condition", protect_key="condition")


def test_compare_conditions_finds_interferon_genes_in_real_data():
    adata = mnnlab.read(get_dataset_path("pbmc_kang_16samples.h5ad"))
    adata = adata[adata.obs["cell_type"].isin(["NK", "B Activated"])].copy()
    genes = mnnlab.compare_conditions(adata, covariates="donor", **DESIGN)
    induced = genes.query("gene in ['ISG15', 'IFIT1'] and significant and log2_fold_change > 2")
    assert len(induced) == 4

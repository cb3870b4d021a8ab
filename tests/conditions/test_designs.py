"""Common experimental designs, on simulated counts with known effects."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats

import mnnlab
from mnnlab.data.history import load_steps
from mnnlab.data.obs_columns import encode_design

DESIGN = {"sample_key": "sample", "condition_key": "condition"}
N_GENES = 300
N_CELLS = 40
CHANGED_GENES = [f"g{n}" for n in range(20)]


def simulate_study(sheet, log2_changes=0.0, types=("A",)):
    """Simulate a sample for each row of `sheet`, with `log2_changes` in `CHANGED_GENES`."""
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame(sheet)
    sheet["sample"] = [f"s{n}" for n in range(len(sheet))]
    means = rng.lognormal(0.5, 0.7, N_GENES) * rng.lognormal(0, 0.1, (len(sheet), N_GENES))
    means[:, : len(CHANGED_GENES)] *= 2 ** np.reshape(log2_changes, (-1, 1))
    obs = sheet.merge(pd.DataFrame({"type": np.repeat(types, N_CELLS)}), how="cross")
    counts = rng.poisson(np.repeat(means, N_CELLS * len(types), axis=0)).astype(np.float32)
    var = pd.DataFrame(index=[f"g{n}" for n in range(N_GENES)])
    return AnnData(counts, obs.rename(index=str), var)


def get_significant_genes(table):
    return set(table["gene"][table["significant"]])


def get_median_change(table):
    return table["log2_fold_change"][table["gene"].isin(CHANGED_GENES)].median()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("control", "treated"),
    [("ctrl", "IFN"), ("WT", "KO"), ("vehicle", "drug"), ("uninjured", "injured"), ("0h", "12h")],
)
def test_compare_conditions_takes_a_named_control_as_the_reference(control, treated):
    adata = simulate_study({"condition": [treated] * 3 + [control] * 3}, [1.5] * 3 + [0] * 3)
    table = mnnlab.compare_conditions(adata, **DESIGN)
    assert set(table["comparison"]) == {f"{treated} against {control}"}
    assert get_median_change(table) > 1
    assert get_significant_genes(table) >= set(CHANGED_GENES)


def test_compare_conditions_prefers_control_then_category_order_then_names():
    adata = simulate_study({"condition": ["control", "Control", "control ", "b", "b", "b"]})
    assert len(set(mnnlab.compare_conditions(adata, **DESIGN)["comparison"])) == 1
    names = adata.obs["condition"].str.strip().str.lower()
    adata.obs["condition"] = pd.Categorical(names, ["b", "control"], ordered=True)
    assert set(mnnlab.compare_conditions(adata, **DESIGN)["control"]) == {"b"}
    assert set(mnnlab.compare_conditions(adata, control="Control", **DESIGN)["treated"]) == {"b"}


def test_compare_conditions_adjusts_for_a_batch_and_check_design_warns_if_confounded():
    batch = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1])
    adata = simulate_study({"condition": ["control"] * 5 + ["b"] * 5, "run": batch}, 2.0 * batch)
    assert get_median_change(mnnlab.compare_conditions(adata, **DESIGN)) > 0.7
    table = mnnlab.compare_conditions(adata, batch_key="run", **DESIGN)
    assert abs(get_median_change(table)) < 0.2
    assert not get_significant_genes(table)
    adata.obs["run"] = adata.obs["condition"] + " run"
    first_finding = mnnlab.check_design(adata, batch_key="run", **DESIGN).iloc[0]
    assert first_finding["level"] == "warning"
    assert "fixes the condition" in first_finding["text"]


def test_compare_conditions_gives_the_change_per_unit_of_a_dose():
    dose = np.array([0, 0, 2, 2, 5, 5, 10, 10])
    table = mnnlab.compare_conditions(
        simulate_study({"dose": dose}, 0.2 * dose), sample_key="sample", condition_key="dose"
    )
    assert set(table["comparison"]) == {"per unit of dose"}
    assert get_median_change(table) == pytest.approx(0.2, abs=0.03)
    assert get_significant_genes(table) >= set(CHANGED_GENES)


def test_check_design_takes_age_as_continuous_and_donor_number_as_categorical():
    sheet = {"condition": ["control", "b"] * 4, "age": np.repeat([31, 45, 52, 60], 2)}
    adata = simulate_study(sheet | {"donor": np.repeat([11, 12, 13, 14], 2)})
    for key, expected_text in {"age": "a measurement", "donor": "4 categories"}.items():
        assert expected_text in mnnlab.check_design(adata, covariates=key, **DESIGN)["text"][key]
    adata.obs["age"] = adata.obs["age"].astype(str).replace("60", "n/a")
    with pytest.raises(mnnlab.InputError, match="'age' is a measurement, but has 'n/a'"):
        mnnlab.check_design(adata, covariates="age", **DESIGN)


def test_compare_conditions_tests_an_interaction_and_not_a_shared_response():
    sheet = {"condition": ["control", "b"] * 6, "genotype": ["WT"] * 6 + ["KO"] * 6}
    is_treated = np.tile([0, 1], 6)
    is_mutant = np.repeat([0, 1], 6)
    design = DESIGN | {"interaction_key": "genotype"}
    adata = simulate_study(sheet, 1.5 * is_treated * is_mutant)
    table = mnnlab.compare_conditions(adata, **design)
    adata.obs["group"] = np.resize(["first", "second"], adata.n_obs)
    composition = mnnlab.compare_composition(adata, **design | {"group_key": "group"})
    for (step,) in map(load_steps, (table, composition)):
        assert step.details["formula"] == "~ genotype * condition"
    assert set(table["comparison"]) == {"b against control, in KO against WT"}
    assert get_median_change(table) > 1.1
    assert len(get_significant_genes(table) & set(CHANGED_GENES)) > 17
    assert not get_significant_genes(
        mnnlab.compare_conditions(simulate_study(sheet, 1.5 * is_treated), **design)
    )


def test_compare_conditions_tests_three_conditions_jointly():
    adata = simulate_study(
        {"condition": np.repeat(["control", "a", "b"], 3)}, np.repeat([0, 0, 1.5], 3)
    )
    table = mnnlab.compare_conditions(adata, **DESIGN)
    p = table[table["treated"] == "a"].set_index("gene")["p_any_adjusted"]
    assert p[CHANGED_GENES].max() < 0.01
    assert (p.drop(CHANGED_GENES) < 0.05).mean() < 0.05


def test_compare_conditions_gives_only_fold_changes_without_replicates():
    with pytest.warns(mnnlab.MnnlabWarning, match="no p-values"):
        table = mnnlab.compare_conditions(
            simulate_study({"condition": ["control", "b"]}, [0, 2]), **DESIGN
        )
    assert get_median_change(table) > 1.5
    assert table["p"].isna().all()
    assert not get_significant_genes(table)
    assert table.dropna(subset="log2_fold_change")["reason"].str.contains("replicates").all()


def test_compare_conditions_pools_the_libraries_of_a_donor():
    donors = np.repeat(range(6), 3)
    sheet = {"condition": np.repeat(["control", "b"], 9), "donor": [f"d{n}" for n in donors]}
    adata = simulate_study(sheet, np.array([0, 0.5, -0.3, 1.0, 0.1, 0.9])[donors])
    by_library, by_donor = (
        mnnlab.compare_conditions(adata, covariates=covariates, **DESIGN).set_index("gene")
        for covariates in ((), "donor")
    )
    assert (by_donor["standard_error"] / by_library["standard_error"])[CHANGED_GENES].median() > 1.2
    findings = mnnlab.check_design(adata, covariates="donor", **DESIGN)
    assert "counts once" in findings["text"]["Replicates"]


@pytest.mark.slow
def test_compare_conditions_flags_ambient_rna_and_calls_real_changes():
    is_treated = np.repeat([0, 1], 4)
    adata = simulate_study(
        {"condition": np.repeat(["control", "b"], 4)}, 1.5 * is_treated, ("A", "B", "B")
    )
    rng = np.random.default_rng(1)
    is_b = (adata.obs["type"] == "B").to_numpy()
    adata.X[:, -30:] = rng.poisson(np.where(is_b, 40, 0.05)[:, None], (adata.n_obs, 30))
    contamination = np.where(adata.obs["condition"] == "b", 0.05, 0.01)
    adata.X += rng.poisson(contamination[:, None] * adata.X[is_b].mean(axis=0))
    table = mnnlab.compare_conditions(adata, group_key="type", **DESIGN).query("group == 'A'")
    source_markers = table[table["gene"].isin(adata.var_names[-30:])]
    assert (source_markers["p_adjusted"] < 0.05).mean() > 0.9
    assert not source_markers["significant"].any()
    assert source_markers["reason"].str.contains("Ambient RNA from B").mean() > 0.9
    assert get_significant_genes(table) >= set(CHANGED_GENES)


@pytest.mark.slow
def test_clusters_of_one_type_do_not_explain_each_others_response():
    adata = simulate_study({"condition": np.repeat(["control", "b"], 4)}, 0, ("A", "B"))
    rng = np.random.default_rng(1)
    is_b = (adata.obs["type"] == "B").to_numpy()
    is_treated = (adata.obs["condition"] == "b").to_numpy()
    # Both clusters induce the same 30 genes, and differ only in the level of 20 others.
    adata.X[:, -20:] = rng.poisson(np.where(is_b, 10, 2)[:, None], (adata.n_obs, 20))
    responses = np.where(is_treated, np.where(is_b, 50, 20), 10)
    adata.X[:, :30] = rng.poisson(responses[:, None], (adata.n_obs, 30))
    table = mnnlab.compare_conditions(adata, group_key="type", **DESIGN).query("group == 'A'")
    induced = table[table["gene"].isin(adata.var_names[:30])]
    assert not induced["ambient"].any()
    assert induced["significant"].mean() > 0.8


def simulate_shared_markers(recipient_types):
    """Simulate the last 30 genes as markers of B, which rise in treated `recipient_types`."""
    adata = simulate_study({"condition": np.repeat(["control", "b"], 4)}, 0, ("A", "B", "B", "C"))
    rng = np.random.default_rng(1)
    is_recipient = adata.obs["type"].isin(recipient_types) & (adata.obs["condition"] == "b")
    means = np.select([adata.obs["type"] == "B", is_recipient], [40, 2], 0.4)
    adata.X[:, -30:] = rng.poisson(means[:, None], (adata.n_obs, 30))
    return adata


@pytest.mark.slow
@pytest.mark.parametrize(("recipient_types", "is_ambient"), [(["A", "C"], True), (["A"], False)])
def test_a_change_is_ambient_only_if_other_groups_share_it(recipient_types, is_ambient):
    adata = simulate_shared_markers(recipient_types)
    table = mnnlab.compare_conditions(adata, group_key="type", **DESIGN).query("group == 'A'")
    source_markers = table[table["gene"].isin(adata.var_names[-30:])]
    assert (source_markers["ambient"] == is_ambient).all()
    assert (source_markers["significant"] != is_ambient).all()


@pytest.mark.slow
def test_every_gene_has_a_test_or_a_reason():
    adata = simulate_study({"condition": np.repeat(["control", "b"], 8)})
    adata.X[:, :3] = 0
    adata.X[::N_CELLS, 1] = 1
    adata.X[adata.obs["sample"].isin(["s8", "s9", "s10"]).to_numpy(), 2] = 10
    table = mnnlab.compare_conditions(adata, **DESIGN).set_index("gene")
    assert sorted(table.index) == sorted(adata.var_names)
    assert (table["p"].notna() | (table["reason"] != "")).all()
    assert table["reason"]["g0"] == "Not detected in this group."
    assert table["reason"]["g1"] == "Too few counts to test."
    assert table["mean_count"]["g1"] == pytest.approx(1, abs=0.05)
    assert table["log2_fold_change"]["g2"] > 2  # induced in 3 of 8 samples


@pytest.mark.parametrize(
    ("first", "second", "is_merged"),
    [
        ("Control", "control ", True),
        ("WT", "wt", True),
        ("day 1", "Day1", True),
        ("Aa mice", "Aa Mice", True),
        ("Aa", "aa", False),
        ("AaBb", "aabb", False),
        ("Aa mice", "aa mice", False),
        ("Db/db", "db/db", False),
        ("B/b", "b/b", False),
        ("Sh", "sh", False),
        ("line 1 12", "line 11 2", False),
    ],
)
def test_spellings_are_merged_only_if_they_are_one_word(first, second, is_merged):
    adata = simulate_study({"condition": ["other", first, second]})
    adata.obs["covariate"] = adata.obs["condition"]
    samples = mnnlab.sample_table(adata, covariates="covariate", **DESIGN)
    labels = encode_design(adata.obs, "sample", "condition").labels
    level_counts = [samples["condition"].nunique(), samples["covariate"].nunique(), len(labels)]
    assert level_counts == [3 - is_merged] * 3


@pytest.mark.slow
def test_check_design_warns_of_codes_that_differ_in_case_but_not_of_genotypes():
    sheet = {"condition": ["Aa", "aa", "WT"] * 2, "line": np.repeat(["p1", "P1"], 3)}
    adata = simulate_study(sheet)
    levels = mnnlab.check_design(adata, covariates="line", **DESIGN)["level"]
    assert levels[["line", "condition"]].tolist() == ["warning", "note"]
    assert set(mnnlab.compare_conditions(adata, **DESIGN)["control"]) == {"WT"}
    with pytest.raises(mnnlab.InputError, match="no condition 'AA'"):
        mnnlab.check_design(adata[adata.obs["condition"] != "aa"], control="AA", **DESIGN)


@pytest.mark.parametrize(
    ("parameter", "column"),
    [
        ("covariates", "day"),
        ("covariates", "barcode"),
        ("condition_key", "type"),
        ("condition_key", "barcode"),
        ("sample_key", "barcode"),
    ],
)
def test_design_errors_name_their_parameter(parameter, column):
    adata = simulate_study({"condition": ["control", "b"] * 2, "day": ["x", "y"] * 2})
    adata.obs["barcode"] = adata.obs_names
    with pytest.raises(mnnlab.InputError) as error:
        mnnlab.check_design(adata, **DESIGN | {parameter: column})
    assert error.value.parameter == parameter


@pytest.mark.slow
def test_unmeasured_genes_are_not_differential_markers_or_variable():
    adata = simulate_study({"condition": np.repeat(["control", "b"], 4), "batch": list("xxxyyyyx")})
    adata.X[(adata.obs["batch"] == "y").to_numpy(), :40] = 0
    assert not get_significant_genes(mnnlab.compare_conditions(adata, **DESIGN))
    markers = mnnlab.find_markers(adata, group_key="condition", batch_key="batch")
    pooled = mnnlab.find_markers(adata, group_key="condition")
    for table in (markers, pooled):
        assert table[table["gene"].isin(adata.var_names[:40])]["log2_fold_change"].abs().max() < 0.8
    result = mnnlab.integrate(adata, batch_key="batch", method="uncorrected")
    assert not set(result.fit.variable_genes["name"]) & set(adata.var_names[:40])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The dispersion trend")
def test_vectorized_inference_matches_pydeseq2():
    sheet = {"condition": ["control", "b"] * 6, "donor": np.repeat(list("uvwxyz"), 2)}
    adata = simulate_study(sheet, np.tile([0, 0.6], 6))
    actual = mnnlab.compare_conditions(adata, covariates="donor", **DESIGN).set_index("gene")
    actual = actual.dropna(subset="p_group")
    counts = adata.to_df().groupby(adata.obs["sample"]).sum().astype(int)[actual.index]
    metadata = adata.obs.groupby("sample").first()
    dataset = DeseqDataSet(
        counts=counts, metadata=metadata, design="~donor+condition", n_cpus=1, quiet=True
    )
    dataset.deseq2()
    tests = DeseqStats(dataset, ["condition", "b", "control"], n_cpus=1, quiet=True)
    tests.summary()
    expected = tests.results_df
    np.testing.assert_allclose(actual["log2_fold_change"], expected["log2FoldChange"], atol=0.002)
    np.testing.assert_allclose(actual["standard_error"], expected["lfcSE"], rtol=0.02)


@pytest.mark.slow
def test_compare_composition_has_few_false_positives_with_small_samples():
    rng = np.random.default_rng(0)
    n_false_positives = 0
    sizes = np.repeat([2000, 60], 5)
    proportions = [0.6, 0.3, 0.08, 0.015, 0.005]
    obs = pd.DataFrame({"sample": np.repeat(range(10), sizes)}).rename(index=str)
    obs["condition"] = np.where(obs["sample"] < 5, "control", "b")
    for _ in range(20):
        adata = AnnData(obs=obs.assign(type=rng.choice(list("ABCDE"), len(obs), p=proportions)))
        tests = mnnlab.compare_composition(adata, group_key="type", **DESIGN)
        n_false_positives += tests["significant"].any()
    assert n_false_positives <= 2


def test_check_design_reports_no_pooling_if_each_batch_is_one_sample():
    adata = simulate_study({"condition": ["control", "b"] * 3, "batch": list("uvwxyz")})
    assert "Replicates" not in mnnlab.check_design(adata, batch_key="batch", **DESIGN).index

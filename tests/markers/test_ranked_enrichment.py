"""`enrich_ranked` finds coordinated changes, and not correlated noise or single genes."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mnnlab
from mnnlab import enrich_ranked
from mnnlab.data.history import load_steps
from tests.conditions.test_designs import CHANGED_GENES, DESIGN, N_GENES, simulate_study
from tests.helpers import get_dataset_path

pytestmark = pytest.mark.slow

GENE_SETS = {f"set {n}": [f"G{n + index}" for index in range(20)] for n in range(0, N_GENES, 20)}
SHEET = {"condition": np.repeat(["control", "b"], 4)}


@pytest.fixture(scope="module")
def genes():
    return mnnlab.compare_conditions(simulate_study(SHEET, np.repeat([0, -1.0], 4)), **DESIGN)


def test_enrich_ranked_calls_the_changed_set_with_a_camera_score(genes):
    terms = enrich_ranked(genes, gene_sets=GENE_SETS)
    (term,) = terms[terms["significant"]].itertuples()
    assert (term.term, term.way, term.size) == ("set 0", "down", 20)
    assert set(term.genes.split()) == set(CHANGED_GENES)

    assert term.genes.split()[0] in mnnlab.show.terms(terms, "way").markup
    assert "set 20" not in mnnlab.show.terms(terms, "way").markup

    genes = genes.dropna(subset="log2_fold_change")
    shrunk = genes["log2_fold_change"] * genes["mean_count"] / (genes["mean_count"] + 10)
    is_member = genes["gene"].isin(CHANGED_GENES)
    t_value = stats.ttest_ind(shrunk[is_member], shrunk[~is_member]).statistic
    assert term.score == pytest.approx(t_value / np.sqrt(1.19), rel=1e-3)


def test_enrich_ranked_records_the_file_name_or_the_number_of_sets(genes, tmp_path):
    path = tmp_path / "sets.gmt"
    path.write_text("\t".join(["changed", "", *CHANGED_GENES]))
    summary = {"type": "gene sets", "n_sets": len(GENE_SETS)}
    for gene_sets, expected in [(str(path), "sets.gmt"), (GENE_SETS, summary)]:
        (step,) = load_steps(enrich_ranked(genes, gene_sets=gene_sets))
        assert step.arguments["gene_sets"] == expected


def test_enrich_ranked_does_not_call_a_module_that_varies_between_samples():
    adata = simulate_study(SHEET, [0, 1.5, -1, 0.2, 1.8, -0.4, 0.5, 1.4])
    terms = enrich_ranked(mnnlab.compare_conditions(adata, **DESIGN), gene_sets=GENE_SETS)
    assert terms.set_index("term")["score"]["set 0"] > 5
    assert not terms["significant"].any()


def test_enrich_ranked_does_not_call_a_set_for_one_gene():
    adata = simulate_study(SHEET)
    adata.X[(adata.obs["condition"] == "b").to_numpy(), 0] *= 100
    terms = enrich_ranked(mnnlab.compare_conditions(adata, **DESIGN), gene_sets=GENE_SETS)
    assert terms.set_index("term")["score"]["set 0"] > 3
    assert not terms["significant"].any()


def test_enrich_ranked_ignores_ambient_genes_and_reads_a_saved_table(genes, tmp_path):
    genes.assign(ambient=genes["gene"].isin(CHANGED_GENES[:5])).to_csv(tmp_path / "genes.csv")
    terms = enrich_ranked(pd.read_csv(tmp_path / "genes.csv"), gene_sets=GENE_SETS)
    assert set(terms["genes"][0].split()) == set(CHANGED_GENES[5:])


def test_enrich_ranked_gives_only_scores_without_replicates():
    with pytest.warns(mnnlab.MnnlabWarning, match="no p-values"):
        genes = mnnlab.compare_conditions(
            simulate_study({"condition": ["control", "b"]}, [0, 2]), **DESIGN
        )
    terms = enrich_ranked(genes, gene_sets=GENE_SETS)
    assert terms["term"][0] == "set 0"
    assert terms[["p", "p_adjusted"]].isna().all(axis=None)
    assert not terms["significant"].any()


def test_enrich_ranked_rejects_invalid_input(genes):
    for table, gene_sets, message in [
        (CHANGED_GENES, GENE_SETS, "use enrich for a list"),
        (genes[genes["significant"]], GENE_SETS, "unfiltered table"),
        (genes, {"other species": ["a", "b"]}, "for this species"),
    ]:
        with pytest.raises(mnnlab.InputError, match=message):
            enrich_ranked(table, gene_sets=gene_sets)


def test_enrich_ranked_warns_if_every_set_is_too_small(genes):
    small_sets = {"small": CHANGED_GENES[:6]}
    with pytest.warns(mnnlab.MnnlabWarning, match="min_size=10"):
        terms = enrich_ranked(genes, gene_sets=small_sets)
    assert "Gene sets" not in mnnlab.show.provenance(simulate_study(SHEET), terms).markup
    assert "none was tested" in mnnlab.show.terms(terms, "way").markup
    assert enrich_ranked(genes, gene_sets=small_sets, min_size=5)["significant"].all()


def test_enrich_ranked_leads_with_interferon_in_covid_monocytes():
    adata = mnnlab.read(get_dataset_path("pbmc_covid_liu.h5ad"))
    adata = adata[adata.obs["cell_type"] == "Mono_Classical"].copy()
    genes = mnnlab.compare_conditions(adata, covariates="donor", batch_key="batch", **DESIGN)
    terms = enrich_ranked(genes, gene_sets=get_dataset_path("go_bp_human.gmt.gz")).head(3)
    assert terms["term"].str.contains("interferon").all()
    assert terms["significant"].all()

import gzip

import pandas as pd
import pytest
from scipy.stats import fisher_exact

import mnnlab
from mnnlab.markers import compare, enrichment
from tests.helpers import get_dataset_path

GENES = [f"G{n}" for n in range(100)]


def build_tests(**fold_changes):
    values = pd.Series(fold_changes, dtype=float)
    columns = {
        "group": "a",
        "versus": "b",
        "gene": values.index,
        "log_fold_change": values,
        "p_adjusted": 0.0,
    }
    return pd.DataFrame(columns | {"significant": values.abs() > 0.25}).reset_index(drop=True)


def test_compare_with_reference_classifies_genes_for_overlaps_and_counts():
    reference = build_tests(kept=1, gained=0.1, lost=1, reversed=1, unchanged=0)
    reference["one_batch_log_fold_change"] = reference["log_fold_change"]
    tests = compare.compare_with_reference(
        build_tests(kept=1, gained=1, lost=0, reversed=-1, unchanged=0, untestable=1), reference
    )
    assert tests["fate"].tolist() == ["kept", "gained", "lost", "reversed", "", "untestable"]
    tests_by_method = {
        "method": tests,
        "reference": compare.compare_with_reference(reference.iloc[:, :-1], reference),
    }
    calls = mnnlab.compare_calls(tests_by_method)
    assert set(calls.query("made_by == 'method only'")["gene"]) == {
        "gained",
        "reversed",
        "untestable",
    }
    assert compare.compute_jaccard_indices(calls).loc["method", "reference"] == 1 / 6
    assert mnnlab.count_fates(tests_by_method).loc["method", ["own", "own_holding"]].tolist() == [
        3,
        0.5,
    ]


def test_enrich_matches_fishers_exact_test_on_the_background():
    gene_sets = {"hit": {*GENES[:10], "UNTESTED"}, "rest": set(GENES[10:]), "tiny": set(GENES[:2])}
    genes = [gene.lower() for gene in GENES[4:16]]
    terms = mnnlab.enrich(genes, background=GENES, gene_sets=gene_sets)
    assert terms["term"].tolist() == ["hit", "rest"]
    assert terms["p"][0] == pytest.approx(fisher_exact([[6, 6], [4, 84]], "greater").pvalue)


def test_enrich_rejects_gene_sets_without_background_genes():
    with pytest.raises(mnnlab.InputError, match="None of the tested genes"):
        mnnlab.enrich(["ENSG1"], background=["ENSG1"], gene_sets={"a": set(GENES)})


def test_read_gene_sets_accepts_gzip_bom_and_crlf(tmp_path):
    (tmp_path / "a.gmt.gz").write_bytes(
        gzip.compress("\ufeffone\tabout\tA\tb\t\r\n\r\ntwo\t\tC,1.0\r\n".encode())
    )
    assert enrichment.read_gene_sets(tmp_path / "a.gmt.gz") == {"one": {"A", "B"}, "two": {"C"}}


@pytest.mark.slow
def test_read_gene_sets_downloads_a_library_once_and_discards_an_error_page(server, monkeypatch):
    directory, url, requests = server
    monkeypatch.setattr(enrichment, "LIBRARY_URL", url + "/{name}")
    (directory / "GO_2023").write_text("<html>busy</html>")
    with pytest.raises(mnnlab.InputError, match="no gene sets"):
        enrichment.read_gene_sets("GO_2023")
    (directory / "GO_2023").write_text("one\t\tA\tB\n")
    assert (
        enrichment.read_gene_sets("GO_2023")
        == enrichment.read_gene_sets("GO_2023")
        == {"one": {"A", "B"}}
    )
    assert len(requests) == 2


@pytest.mark.slow
def test_enrich_finds_b_cell_terms_for_b_cell_markers():
    tests = mnnlab.find_markers(
        mnnlab.read(get_dataset_path("pbmc3k.h5ad")),
        group_key="cell_type",
        contrasts=[("B", "rest")],
    )
    upregulated = tests.query("significant and log_fold_change > 0")["gene"]
    terms = mnnlab.enrich(
        upregulated, background=tests["gene"], gene_sets=get_dataset_path("go_bp_human.gmt.gz")
    )
    assert terms["term"].head(10).str.contains("B cell").any()


@pytest.mark.parametrize("source", ["~/sets.gmt", "sets"])
def test_read_gene_sets_never_deletes_an_invalid_file(source, tmp_path, monkeypatch):
    """The second source is a library that the user saved in the cache by hand."""
    for variable in ("HOME", "USERPROFILE", "MNNLAB_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path))
    path = tmp_path / "sets.gmt"
    path.write_text("B cell,description,MS4A1,CD79A\n")
    with pytest.raises(mnnlab.InputError, match=r"sets\.gmt gave no gene sets"):
        mnnlab.read_gene_sets(source)
    assert path.exists()


def test_read_gene_sets_merges_repeated_names_and_drops_weights(tmp_path):
    path = tmp_path / "sets.gmt"
    path.write_text("one\t\tA,1.0\tb,0.5\t\none\tna\tC, D\nempty\tna\t\n")
    assert mnnlab.read_gene_sets(path) == {"one": {"A", "B", "C", "D"}}


def test_strongest_markers_takes_the_direction_from_the_fold_change():
    tests = pd.DataFrame({"gene": ["a", "b"], "z": [4, 3], "log_fold_change": [1, -1]})
    tests = tests.assign(group="T", versus="rest", significant=True)
    assert mnnlab.strongest_markers(tests).to_numpy().tolist() == [[1, 1, "a"]]

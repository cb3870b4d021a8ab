"""Tables as CSV files."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

import mnnlab


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz"])
@pytest.mark.parametrize("text", ["plain é", 'a "b", c\nd'])
def test_write_preserves_every_column_type(tmp_path, name, text):
    table = pd.DataFrame(
        {
            text: pd.Categorical([text, None, "007x"]),
            "number": [1.234567e-200, np.nan, -np.inf],
            "single": np.float32([0.1, 123456.7, 0]),
            "whole": pd.array([1, None, 2**40], "Int64"),
            "flag": [True, False, True],
            "mixed": [1, "=1+1", None],
        }
    )
    mnnlab.write(table, tmp_path / name)
    actual = pd.read_csv(tmp_path / name, dtype=str, keep_default_na=False)
    assert actual.to_dict("list") == {
        text: [text, "", "007x"],
        "number": ["1.234567e-200", "", "-inf"],
        "single": ["0.1", "123456.7", "0"],
        "whole": ["1", "", str(2**40)],
        "flag": ["True", "False", "True"],
        "mixed": ["1", "'=1+1", ""],
    }


def test_write_does_not_quote_plain_text(tmp_path):
    mnnlab.write(pd.DataFrame({"gene": ["CD4"], "z": [1.5]}), tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text() == "gene,z\nCD4,1.5\n"


@pytest.fixture(scope="module")
def public_tables():
    adata = mnnlab.datasets.simulate_conditions(3, 60)
    batch = {"batch_key": "sample"}
    label = {"label_key": "cell_type"}
    design = {"sample_key": "sample", "condition_key": "condition"}
    group = {"group_key": "cell_type"}
    result = mnnlab.integrate(adata, **batch)
    scores = mnnlab.score(adata, **batch, **label)
    degs = mnnlab.compare_degs(adata, **group)
    return {
        "score": scores,
        "compare_scores": mnnlab.compare_scores(scores),
        "check": mnnlab.check(adata, trials=False, scores=scores, **label),
        "recommend": mnnlab.recommend(adata, scores=scores, **batch),
        "quality": mnnlab.quality(adata, **batch),
        "measure_cells": mnnlab.measure_cells(adata),
        "count_pairs": mnnlab.count_pairs(adata, **group),
        "history": result.history,
        "compare_degs": degs,
        "count_fates": mnnlab.count_fates(degs),
        "sample_table": mnnlab.sample_table(adata, **design),
        "compare_composition": mnnlab.compare_composition(adata, **design, **group),
        "a series": adata.obs["cell_type"],
    }


@pytest.mark.slow
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("A.TSV.GZ", "\t")])
def test_write_preserves_the_tables_of_public_calls(public_tables, tmp_path, name, separator):
    for call_name, data in public_tables.items():
        mnnlab.write(data, tmp_path / name)
        table = pd.DataFrame(data)
        actual = pd.read_csv(tmp_path / name, sep=separator)
        n_index_columns = actual.shape[1] - table.shape[1]
        assert list(actual)[n_index_columns:] == list(map(str, table)), call_name
        index_values = table.index.to_frame().to_numpy().tolist()
        assert actual.iloc[:, :n_index_columns].to_numpy().tolist() == index_values or (
            isinstance(table.index, pd.RangeIndex) and n_index_columns == 0
        ), call_name
        numbers = table.select_dtypes("number")
        np.testing.assert_allclose(
            actual[list(map(str, numbers))], numbers, 1e-6, err_msg=call_name
        )


@pytest.mark.slow
def test_write_converts_dicts_to_json(public_tables, tmp_path):
    checks = public_tables["check"]
    mnnlab.write(checks, tmp_path / "checks.csv")
    actual = pd.read_csv(tmp_path / "checks.csv", index_col=0)["figures"].map(json.loads)
    assert actual["Result"] == pytest.approx(checks.loc["Result", "figures"])


def test_write_preserves_a_multiindex_with_a_repeated_name(tmp_path):
    rows = pd.MultiIndex.from_tuples([("=a", 1)], names=["gene", None])
    mnnlab.write(pd.DataFrame({"gene": [2]}, rows), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "gene,name,gene\n'=a,1,2\n"


@pytest.mark.parametrize("n_rows", [0, 4, 5])
def test_write_compresses_blocks_of_rows_to_the_same_text(n_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("mnnlab.io.tables._ROWS_PER_BLOCK", 2)
    table = pd.DataFrame({"name": ["a", "b", "c", "d,e", "f"], "value": range(5)}).head(n_rows)
    mnnlab.write(table, tmp_path / "table.csv")
    mnnlab.write(table, tmp_path / "table.csv.gz")
    actual = gzip.decompress((tmp_path / "table.csv.gz").read_bytes())
    assert actual == (tmp_path / "table.csv").read_bytes()

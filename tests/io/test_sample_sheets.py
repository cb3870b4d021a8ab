"""Each sample takes exactly one row of a sheet, and each column has one type."""

import numpy as np
import pandas as pd
import pytest

import mnnlab
from mnnlab.cli import main
from mnnlab.study import run_study
from tests.helpers import simulate_adata
from tests.io.test_directories import simulate_sample, write_samples


@pytest.fixture
def read_sheet(tmp_path):
    def read_sheet(names, text, **options):
        """One row of `obs` for each sample directory."""
        if not (tmp_path / "runs").exists():
            write_samples(tmp_path / "runs", names.split())
        (tmp_path / "sheet.csv").write_text(text.replace(" ", "\n"))
        paths = [tmp_path / "runs" / name for name in names.split()]
        return mnnlab.read(paths, metadata=tmp_path / "sheet.csv", **options).obs.iloc[::30]

    return read_sheet


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "sheet", "options"),
    [
        ("1 2", "donor,sample,arm 1,2,y 2,1,x", {"batch_key": "sample"}),
        ("1 2", "Donor,Sample,arm 1,2.0,y 2,1.0,x", {"batch_key": "sample"}),
        ("1 2", "donor,library,arm 1,2,y 2,1,x", {"metadata_key": "library"}),
        ("1 2", '"","id","arm" "1",2,"y" "2",1,"x"', {}),
        ("1 2", "X,id,arm 1,2,y 2,1,x", {}),
        ("1 2", "batch,id,arm 1,2,y 1,1,x", {}),
        ("101 107", ",age,arm 107,30,y 101,40,x", {}),
        ("P1 P1_late", "donor,id,arm P1,P1_late,y P1,P1,x", {}),
        ("a b", "path,arm data/b/outs,y data/a/outs,x", {}),
        ("1_a 2_b", "replicate,id,arm 1,2_b,y 2,1_a,x", {}),
        ("day1/outs day2/outs", "id,arm day2,y day1,x day3,z", {}),
    ],
)
def test_samples_take_the_rows_of_their_key_column(read_sheet, names, sheet, options):
    obs = read_sheet(names, sheet, **options)
    assert obs["arm"].tolist() == ["x", "y"]
    assert "X" not in obs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "sheet", "message"),
    [
        ("1 2", "donor,library,arm 1,2,y 2,1,x", "Both 'donor' and 'library' .* metadata_key"),
        ("1 2 3", "donor,sample 1,3 2,1 3,4", "'sample' .* no row for '2'"),
        ("1 2 3", ",id,arm 1,3,x 2,1,x 3,4,y", "'id' .* no row for '2'"),
        ("1 2", ",id,arm 1,S2,y 2,S1,x", "Row numbers name the samples only if metadata_key"),
        ("P1_post P2_pre", "id,donor P1_pre,P1 P2_pre,P2", "no row for 'P1_post'"),
        ("P1_post P2_post", "id,donor P1_pre,P1 P2_pre,P2", "'P1_post', 'P2_post'"),
        ("P1_late P2", "sample,arm P1,x P2,y", "no row for 'P1_late'"),
        ("P1_a P1_b", "sample,arm P1,x P2,y", "no single row of its own for 'P1_a', 'P1_b'"),
        ("a b", "sample,arm a,x b,y b,z", "no single row of its own for 'b'"),
    ],
)
def test_sheet_that_is_not_one_to_one_is_rejected(read_sheet, names, sheet, message):
    with pytest.raises(mnnlab.InputError, match=message):
        read_sheet(names, sheet, batch_key="sample")


def test_unknown_metadata_key_is_rejected(read_sheet):
    with pytest.raises(mnnlab.InputError, match="Did you mean 'library'"):
        read_sheet("a b", "library,arm a,x b,y", metadata_key="libary")


def test_metadata_key_reaches_the_study_from_the_command_line(tmp_path, monkeypatch, capsys):
    studies = []
    monkeypatch.setattr(run_study, "run_study", lambda study, *_: studies.append(study))
    monkeypatch.chdir(tmp_path)
    write_samples(tmp_path / "runs", "12")
    (tmp_path / "sheet.csv").write_text("donor,library\n1,2\n2,1\n")
    arguments = ["report", "runs/*", "--metadata", "sheet.csv", "--batch-key", "batch"]
    assert main(arguments) == 2
    assert "--metadata-key" in capsys.readouterr().err
    assert main([*arguments, "--metadata-key", "library"]) == 0
    (entry,) = studies[0].datasets
    assert entry.settings.read_options["metadata_key"] == "library"


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["runs", "runs/*"])
def test_pools_with_equal_sample_ids_stay_apart(pattern, tmp_path):
    directories = [f"{pool}/outs/per_sample_outs/{sample}" for pool in "AB" for sample in "xy"]
    write_samples(tmp_path / "runs", directories)
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("sample,donor\nB-y,4\nB-x,3\nA-y,2\nA-x,1\n")
    obs = mnnlab.read(tmp_path / pattern, metadata=sheet, batch_key="sample").obs
    assert obs["donor"].iloc[::30].tolist() == [1, 2, 3, 4]
    sheet.write_text("sample,donor\nx,1\ny,2\n")
    with pytest.raises(mnnlab.InputError, match="'A-x', 'A-y', 'B-x', 'B-y'"):
        mnnlab.read(tmp_path / pattern, metadata=sheet, batch_key="sample")


def test_each_column_has_one_type(read_sheet):
    expected = {
        "3.1 3.10 3.2": ["3.1", "3.10", "3.2"],
        "3.10 3.2 4.1": ["3.10", "3.2", "4.1"],
        "3.10 3.11 3.25": ["3.10", "3.11", "3.25"],
        "2E5 3E4 1E2": ["2E5", "3E4", "1E2"],
        "007 8 9": ["007", "8", "9"],
        "1 2 x": ["1", "2", "x"],
        "1 2 3": [1, 2, 3],
        "0.10 1e-3 2": [0.1, 0.001, 2],
        "1.50 2.25 3.00": [1.5, 2.25, 3],
        "0,5 1,250 2,125": [0.5, 1.25, 2.125],
        "0.5 1,000 2": [0.5, 1000, 2],
        "2,5 1.500 7": [2.5, 1500, 7],
        "True False True": [True, False, True],
        "10 100 1,000": ["10", "100", "1,000"],
    }
    sheet = pd.DataFrame({f"c{i}": text.split() for i, text in enumerate(expected)}, list("abc"))
    with pytest.warns(mnnlab.MnnlabWarning, match="'1,000' could mean 1000 or 1.000"):
        obs = read_sheet("a b c", sheet.to_csv(index_label="sample", lineterminator="\n"))
    assert [obs[name].tolist() for name in sheet] == list(expected.values())


def test_decimals_stay_text_under_an_identifier_heading_or_a_batch_key(read_sheet):
    sheet = "sample,PatientID,cage,donor_age a,3.10,3.10,3.10 b,4.25,4.25,4.25"
    obs = read_sheet("a b", sheet, batch_key=["sample", "cage"])
    assert obs[["PatientID", "cage", "donor_age"]].iloc[0].tolist() == ["3.10", "3.10", 3.1]


def test_sample_without_a_row_does_not_take_that_of_a_donor_with_its_number(read_sheet):
    with pytest.raises(mnnlab.InputError, match=r"'id' .* no row for '3'"):
        read_sheet("1 2 3", "donor,id 1,1 2,2 3,4")


def test_written_table_is_read_back_unchanged(tmp_path):
    adata = simulate_adata(20)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    columns = {
        "-dox": ["+/+", "-/-", "'=x", "@a"] * 5,
        "markers": ["CD3;CD4", "a, b", "CD8;CD3", "CD19;CD20"] * 5,
        "score": np.random.default_rng(0).normal(size=20),
        "flag": [True, False] * 10,
    }
    mnnlab.write(pd.DataFrame(columns, adata.obs_names), tmp_path / "cells.csv")
    obs = mnnlab.read(tmp_path / "cells.h5ad", metadata=tmp_path / "cells.csv").obs
    assert obs[list(columns)].to_dict("list") == {k: list(v) for k, v in columns.items()}


@pytest.mark.parametrize("name", ["cell_type", "batch", "depth"])
def test_partial_metadata_keeps_the_values_of_unlisted_cells(name, tmp_path):
    adata = simulate_adata(20, 20)
    adata.obs["depth"] = np.arange(40)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    adata.obs[[]][:10].assign(**{name: 77}).to_csv(tmp_path / "cells.csv")
    with pytest.warns(mnnlab.MnnlabWarning, match="no row for 30 of the cells"):
        obs = mnnlab.read(tmp_path / "cells.h5ad", metadata=tmp_path / "cells.csv").obs
    assert obs[name].tolist() == [77 if name == "depth" else "77"] * 10 + list(adata.obs[name][10:])


@pytest.mark.parametrize(
    "template", ["{sample}_{barcode}", "{barcode}-{sample}", "{barcode}_{index}"]
)
def test_cell_table_of_a_merged_object_matches_each_sample(template, tmp_path):
    write_samples(tmp_path / "runs", "ab")
    names = [
        template.format(sample=sample, barcode=barcode, index=index)
        for index, sample in enumerate("ab")
        for barcode in simulate_sample(index).obs_names
    ]
    pd.DataFrame({"number": range(60)}, names)[::-1].to_csv(tmp_path / "cells.csv")
    obs = mnnlab.read(tmp_path / "runs", metadata=tmp_path / "cells.csv").obs
    assert obs["number"].tolist() == list(range(60))


def test_cluster_numbers_of_a_cell_table_are_not_sample_names(tmp_path):
    write_samples(tmp_path / "runs", "12")
    names = [*simulate_sample(0).obs_names, *simulate_sample(1).obs_names]
    pd.DataFrame({"cluster": [1, 2] * 30}, names).to_csv(tmp_path / "cells.csv")
    obs = mnnlab.read(tmp_path / "runs", metadata=tmp_path / "cells.csv").obs
    assert obs["cluster"].tolist() == [1, 2] * 30


def test_hashtags_are_matched_within_each_pool(tmp_path):
    for seed, pool in enumerate("AB"):
        adata = simulate_sample(seed)
        adata.obs["tag"] = np.repeat(["HTO1", "HTO2", "Doublet"], 10)
        adata.write_h5ad(tmp_path / f"{pool}.h5ad")
    sheet = tmp_path / "tags.csv"
    sheet.write_text("pool,tag,donor\nA,HTO1,w\nA,HTO2,x\nB,HTO1,y\nB,HTO2,z\n")
    with pytest.warns(mnnlab.MnnlabWarning, match="no row for 20 .* 'Doublet' in 'tag'"):
        obs = mnnlab.read(tmp_path / "*.h5ad", metadata=sheet).obs
    assert obs["donor"].iloc[::10].astype(str).fillna("-").tolist() == list("wx-yz-")


def test_samples_within_a_file_outrank_the_leading_words_of_its_name(tmp_path):
    adata = simulate_sample(0)
    adata.obs["id"] = np.repeat(["a", "b"], 15)
    adata.write_h5ad(tmp_path / "P1_and_P2.h5ad")
    (tmp_path / "sheet.csv").write_text("donor,id\nP1,a\nP2,b\n")
    obs = mnnlab.read(tmp_path / "P1_and_P2.h5ad", metadata=tmp_path / "sheet.csv").obs
    assert obs["donor"].tolist() == ["P1"] * 15 + ["P2"] * 15


def test_workbook_sheets_that_disagree_are_rejected(tmp_path):
    write_samples(tmp_path / "runs", "ab")
    with pd.ExcelWriter(tmp_path / "sheet.xlsx") as book:
        for name, arms in {"old": "xy", "new": "yx"}.items():
            pd.DataFrame({"arm": list(arms)}, list("ab")).to_excel(book, sheet_name=name)
    with pytest.raises(mnnlab.InputError, match=r"Two sheets .* different values of 'arm'"):
        mnnlab.read(tmp_path / "runs", metadata=tmp_path / "sheet.xlsx")


def test_partial_metadata_keeps_a_boolean_column_boolean(tmp_path):
    adata = simulate_sample(0)
    adata.obs["keep"] = True
    adata.write_h5ad(tmp_path / "cells.h5ad")
    pd.Series(False, adata.obs_names[:10], name="keep").to_csv(tmp_path / "cells.csv")
    with pytest.warns(mnnlab.MnnlabWarning, match="no row for 20"):
        obs = mnnlab.read(tmp_path / "cells.h5ad", metadata=tmp_path / "cells.csv").obs
    assert obs["keep"].dtype == bool
    assert obs["keep"].tolist() == [False] * 10 + [True] * 20


def test_column_has_one_type_in_joined_files(tmp_path):
    for seed, donor in enumerate([7, "7"]):
        adata = simulate_sample(seed)
        adata.obs["donor"] = donor
        adata.write_h5ad(tmp_path / f"{seed}.h5ad")
    assert set(mnnlab.read(tmp_path).obs["donor"]) == {"7"}

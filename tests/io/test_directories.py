"""Every matrix in a directory is used or has a reason, and no cell is read twice."""

import gzip
import shutil

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

import mnnlab
from mnnlab.cli import main
from mnnlab.study.plan import compute_content_digest
from tests.helpers import simulate_adata
from tests.io.writers import write_10x_directory, write_10x_h5


def simulate_sample(seed, n_cells=30, barcode_seed=None):
    source = simulate_adata(n_cells, rng=seed)
    rng = np.random.default_rng(seed if barcode_seed is None else barcode_seed)
    barcodes = ["".join(row) + "-1" for row in rng.choice(list("ACGT"), (n_cells, 16))]
    return ad.AnnData(source.X, pd.DataFrame(index=barcodes), source.var[[]])


def add_empty_droplets(adata):
    empty = simulate_sample(99, 100)
    empty.X = sp.csr_matrix(np.random.default_rng(0).poisson(0.03, empty.shape), dtype=np.float32)
    return ad.concat([adata, empty])


def thin_counts(adata, fraction):
    copy = adata.copy()
    counts = np.random.default_rng(0).binomial(adata.X.toarray().astype(int), fraction)
    copy.X = sp.csr_matrix(counts, dtype=np.float32)
    return copy


def write_samples(directory, names):
    for seed, name in enumerate(names):
        write_10x_directory(simulate_sample(seed), directory / name)


def count_batches(path, **options):
    return mnnlab.read(path, **options).obs["batch"].value_counts().to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [1, 0.8, 0.2])
def test_two_versions_of_the_same_cells_are_rejected_whatever_their_names(fraction, tmp_path):
    adata = simulate_sample(0)
    write_10x_directory(adata, tmp_path / "first")
    write_10x_h5(thin_counts(adata[:4:-1, ::-1], fraction), tmp_path / "second.h5")
    for path in (tmp_path, tmp_path / "*"):
        with pytest.raises(mnnlab.InputError, match=r"'first', 'second\.h5' hold the same cells"):
            mnnlab.read(path)
    with pytest.warns(mnnlab.MnnlabWarning, match="same cells"):
        assert not mnnlab.list_inputs(tmp_path)["used"].any()


def test_samples_with_equal_barcodes_and_other_counts_are_both_read(tmp_path):
    for seed, name in enumerate(["Gene", "GeneFull"]):
        write_10x_directory(simulate_sample(seed, barcode_seed=0), tmp_path / name)
    assert count_batches(tmp_path) == {"Gene": 30, "GeneFull": 30}


@pytest.mark.parametrize(
    ("filtered_name", "raw_name"),
    [("filter_matrix", "raw_matrix"), ("a_MEX", "a_Unfiltered_MEX"), ("cells", "everything")],
)
def test_unfiltered_version_is_listed_and_not_used(filtered_name, raw_name, tmp_path):
    adata = simulate_sample(0)
    write_10x_directory(adata, tmp_path / filtered_name)
    write_10x_directory(add_empty_droplets(adata), tmp_path / raw_name)
    table = mnnlab.list_inputs(tmp_path)
    assert table[["cells", "used"]].to_numpy().tolist() == [[30, True], [130, False]]
    assert filtered_name in table["reason"][1]
    assert mnnlab.read(tmp_path).obs_names.equals(adata.obs_names)


def test_velocyto_layers_and_splice_junctions_of_starsolo_are_not_samples(tmp_path):
    adata = simulate_sample(0)
    junctions = add_empty_droplets(simulate_sample(1, barcode_seed=0))
    junctions.var_names = [f"junction{index}" for index in range(junctions.n_vars)]
    write_10x_directory(junctions, tmp_path / "SJ/raw")
    write_10x_directory(adata, tmp_path / "Gene/filtered")
    directory = tmp_path / "Velocyto/filtered"
    write_10x_directory(thin_counts(adata, 0.5), directory)
    shutil.copy(directory / "matrix.mtx.gz", directory / "unspliced.mtx.gz")
    (directory / "matrix.mtx.gz").rename(directory / "spliced.mtx.gz")
    assert (mnnlab.read(tmp_path).X != adata.X).nnz == 0
    assert mnnlab.list_inputs(tmp_path)["used"].tolist() == [True, False, False, False]


def test_one_matrix_in_two_formats_is_read_once(tmp_path):
    adata = simulate_sample(0)
    write_10x_directory(adata, tmp_path / "filtered_feature_bc_matrix")
    write_10x_h5(adata, tmp_path / "GSM1.h5")
    (tmp_path / "filtered_feature_bc_matrix.h5").write_text("truncated")
    assert mnnlab.read(tmp_path).obs_names.equals(adata.obs_names)


def test_only_pooled_matrices_beside_per_sample_outs_are_excluded(tmp_path):
    write_samples(tmp_path, ["per_sample_outs/a", "c", "multi/count/raw_feature_bc_matrix"])
    assert mnnlab.list_inputs(tmp_path)["used"].tolist() == [True, True, False]


def test_sample_names_are_never_taken_for_pipeline_files(tmp_path):
    names = ["analysis", "milk_filtered", "milk_raw", "multi", "posterior", "SJ"]
    write_samples(tmp_path, names)
    assert count_batches(tmp_path) == dict.fromkeys(names, 30)


def test_symbolic_links_are_followed_once(tmp_path):
    write_samples(tmp_path, ["runs/a", "archive/b"])
    (tmp_path / "runs/b").symlink_to(tmp_path / "archive/b")
    (tmp_path / "runs/latest").symlink_to(tmp_path / "runs/a")
    (tmp_path / "runs/a/loop").symlink_to(tmp_path)
    assert count_batches(tmp_path / "runs") == {"a": 30, "b": 30}
    (tmp_path / "runs/c").symlink_to(tmp_path / "unmounted")
    with pytest.warns(mnnlab.MnnlabWarning, match="runs/c was not read. It is a broken"):
        mnnlab.read(tmp_path / "runs")


def test_samples_in_other_formats_are_read_and_other_tables_are_not(tmp_path):
    write_samples(tmp_path, ["a", "b"])
    simulate_sample(2).to_df().T.astype(int).to_csv(tmp_path / "c.csv.gz")
    simulate_sample(3).write_h5ad(tmp_path / "d.h5ad")
    merged = ad.concat({"a": simulate_sample(0), "b": simulate_sample(1)}, index_unique="_")
    merged.X = merged.X.log1p()
    merged.write_h5ad(tmp_path / "merged.h5ad")
    statistics = np.random.default_rng(0).random((merged.n_vars, 5))
    pd.DataFrame(statistics, merged.var_names).to_csv(tmp_path / "degs.csv")
    (tmp_path / "notes.txt").write_text("Sequenced in May.")
    assert count_batches(tmp_path) == dict.fromkeys("abcd", 30)
    (unused,) = mnnlab.list_inputs(tmp_path).query("not used").itertuples()
    assert unused.path.endswith("merged.h5ad")
    assert "derived copy" in unused.reason


@pytest.mark.parametrize("name", ["barcodes.tsv", "features.tsv"])
def test_sample_without_a_sidecar_file_is_an_error_and_is_listed(name, tmp_path, capsys):
    write_samples(tmp_path, ["day1", "day2"])
    (tmp_path / "day2" / name).unlink()
    with pytest.raises(mnnlab.InputError, match=f"day2/matrix.* has no {name}"):
        mnnlab.read(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 2
    _, first_line, second_line = capsys.readouterr().out.splitlines()
    assert "day1" in first_line
    assert "yes" in first_line
    assert name in second_line


def test_damaged_raw_matrix_does_not_block_the_filtered_one(tmp_path):
    write_samples(tmp_path, ["filtered", "raw"])
    (tmp_path / "raw/barcodes.tsv").unlink()
    with pytest.warns(mnnlab.MnnlabWarning, match=r"raw/matrix.* has no barcodes"):
        assert mnnlab.read(tmp_path).n_obs == 30


def test_table_of_a_few_profiles_is_reported_and_not_read(tmp_path):
    write_samples(tmp_path, "ab")
    simulate_sample(2)[:4].to_df().T.astype(int).to_csv(tmp_path / "bulk.csv")
    with pytest.warns(mnnlab.MnnlabWarning, match=r"bulk\.csv was not read\. With 4 cells"):
        assert count_batches(tmp_path) == {"a": 30, "b": 30}


def test_sample_without_its_matrix_is_reported(tmp_path):
    write_samples(tmp_path, ["day1", "day2"])
    (tmp_path / "day2/matrix.mtx.gz").unlink()
    with pytest.warns(mnnlab.MnnlabWarning, match="day2/barcodes.tsv .* no matrix.mtx"):
        mnnlab.read(tmp_path)


def test_inspect_and_read_give_the_table_of_list_inputs(tmp_path, capsys):
    for seed, name in enumerate("ab"):
        outs = tmp_path / "runs" / name / "outs"
        adata = simulate_sample(seed)
        write_10x_directory(adata, outs / "filtered_feature_bc_matrix")
        write_10x_h5(adata, outs / "filtered_feature_bc_matrix.h5")
        write_10x_h5(add_empty_droplets(adata), outs / "raw_feature_bc_matrix.h5")
    sheet = tmp_path / "runs/samples.csv"
    sheet.write_text("sample,donor\nb,007\na,1\n")
    table = mnnlab.list_inputs(tmp_path / "runs/*", metadata=sheet)
    assert list(table) == ["path", "sample", "cells", "used", "reason", "donor"]
    assert table[table["used"]].drop(columns=["used", "reason"]).to_numpy().tolist() == [
        ["a/outs/filtered_feature_bc_matrix.h5", "a", 30, "1"],
        ["b/outs/filtered_feature_bc_matrix.h5", "b", 30, "007"],
    ]
    assert table["sample"].tolist() == list("abaabb")
    assert all(table["reason"][2:])
    mnnlab.read(tmp_path / "runs/*", metadata=sheet).write_h5ad(tmp_path / "saved.h5ad")
    stored_table = ad.read_h5ad(tmp_path / "saved.h5ad").uns["mnnlab_inputs"]
    assert stored_table.to_numpy().tolist() == table.to_numpy().tolist()
    assert main(["inspect", str(tmp_path / "runs/*"), "--metadata", str(sheet)]) == 0
    first_row = capsys.readouterr().out.splitlines()[1]
    assert first_row.split() == [table["path"][0], "a", "30", "yes", "1"]


def test_alevin_fry_splicing_states_are_summed_and_named(tmp_path):
    adata = simulate_sample(0)
    directory = tmp_path / "alevin"
    directory.mkdir()
    scipy.io.mmwrite(directory / "quants_mat.mtx", sp.hstack([4 * adata.X, 2 * adata.X, adata.X]))
    columns = [f"id{gene}{suffix}" for suffix in ("", "-U", "-A") for gene in adata.var_names]
    (directory / "quants_mat_cols.txt").write_text("\n".join(columns))
    (directory / "quants_mat_rows.txt").write_text("\n".join(adata.obs_names))
    lines = [f"id{gene}\t{gene}\n" for gene in adata.var_names[::-1]]
    (tmp_path / "gene_id_to_name.tsv").write_text("".join(lines))
    actual = mnnlab.read(tmp_path)
    assert actual.var_names.tolist() == adata.var_names.tolist()
    assert (actual.X != 7 * adata.X).nnz == 0


@pytest.fixture
def aggregated():
    adata = simulate_sample(0)
    adata.obs_names = [f"{name[:-1]}{1 + (i >= 20)}" for i, name in enumerate(adata.obs_names)]
    return adata


def test_aggr_samples_are_named_by_sheet_else_attribute_else_number(aggregated, tmp_path):
    path = tmp_path / "GSE1_filtered_feature_bc_matrix.h5"
    write_10x_h5(aggregated, path)
    assert count_batches(path) == {"1": 20, "2": 10}
    with h5py.File(path, "r+") as file:
        file.attrs["library_ids"] = np.array([b"liver", b"gut"])
    (tmp_path / "GSE2_aggregation.csv").write_text("sample_id\nother\nstudy\n")
    assert count_batches(path) == {"liver": 20, "gut": 10}
    sheet = gzip.compress(b"sample_id,molecule_h5\nday1,a.h5\nday2,b.h5\n")
    (tmp_path / "GSE1_aggregation.csv.gz").write_bytes(sheet)
    assert count_batches(tmp_path) == {"day1": 20, "day2": 10}


@pytest.mark.parametrize(
    ("sheet", "expected"),
    [
        ("well,arm\n2,y\n1,x\n", {"x": 20, "y": 10}),
        ("library_id,molecule_h5,arm\nliver,a.h5,x\ngut,b.h5,y\n", {"x": 20, "y": 10}),
        ("file,arm\npool,x\nother,y\n", {"x": 30}),
    ],
)
def test_aggr_samples_take_their_rows_of_the_metadata(aggregated, sheet, expected, tmp_path):
    write_10x_directory(aggregated, tmp_path / "pool")
    (tmp_path / "sheet.csv").write_text(sheet)
    obs = mnnlab.read(tmp_path / "pool", metadata=tmp_path / "sheet.csv").obs
    assert obs["arm"].value_counts().to_dict() == expected


@pytest.mark.parametrize("input_name", ["", "outs/matrix", "outs/matrix/matrix.mtx.gz"])
@pytest.mark.parametrize("edited_name", ["aggregation.csv", "archive/barcodes.tsv"])
def test_content_digest_covers_every_file_that_is_read(input_name, edited_name, tmp_path):
    write_samples(tmp_path, ["archive"])
    outs = tmp_path / "run/outs"
    outs.mkdir(parents=True)
    (outs / "matrix").symlink_to(tmp_path / "archive")
    (outs / "aggregation.csv").write_text("sample_id\na\nb\n")
    path = tmp_path / "run" / input_name
    digest = compute_content_digest(path)
    (outs / "reads.bam").write_text("not read")
    assert compute_content_digest(path) == digest
    ((tmp_path if "/" in edited_name else outs) / edited_name).write_text("edited")
    assert compute_content_digest(path) != digest

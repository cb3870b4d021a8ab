"""Reading each supported format, and several files as batches."""

import numpy as np
import pandas as pd
import pytest

import mnnlab
from mnnlab.cli import main
from tests.helpers import (
    FIXTURES,
    compute_mixing,
    get_dataset_path,
    run_integration,
    simulate_adata,
)
from tests.io.writers import write_10x_directory, write_10x_h5, write_loom

WRITERS = {
    "a.h5ad": lambda adata, path: adata.write_h5ad(path),
    "a.zarr": lambda adata, path: adata.write_zarr(path),
    "directory": write_10x_directory,
    "a.h5": write_10x_h5,
    "a.loom": write_loom,
    "a.tsv.gz": lambda adata, path: adata.to_df().to_csv(path, sep="\t"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.filterwarnings("ignore:.*zarr")
def test_read_returns_the_matrix_of_each_format(name, tmp_path):
    adata = simulate_adata(20)
    adata.var_names = ["NaN", *adata.var_names[1:]]
    WRITERS[name](adata, tmp_path / name)
    pd.testing.assert_frame_equal(
        mnnlab.read(tmp_path / name).to_df(),
        adata.to_df(),
        check_index_type=False,
        check_column_type=False,
    )


R_OBJECTS = (
    "seurat3 seurat5 seurat5_split seurat5_odd seurat5_cite sce sce_dense sce_nameless sce_old"
)


@pytest.mark.slow
@pytest.mark.parametrize("name", R_OBJECTS.split())
def test_read_converts_r_objects(name):
    """tests/fixtures/make_rds.R writes the files."""
    adata = mnnlab.read(FIXTURES / f"{name}.rds")
    np.testing.assert_array_equal(adata.X.toarray().ravel(), np.arange(1, 49) * 7 % 5)
    assert (adata.obs_names[-1], adata.var_names[-1]) == ("cell8", "Gene6")
    assert adata.obs[["batch", "kind"]].iloc[[0, 7]].to_numpy().tolist() == [
        ["007", "NA"],
        ["b", "T"],
    ]
    assert ("X_pca" in adata.obsm) == (
        name not in ("seurat3", "seurat5_cite", "sce", "sce_nameless")
    )


def test_read_converts_unusual_r_columns_and_active_identities():
    obs = mnnlab.read(FIXTURES / "seurat5_odd.rds").obs
    assert obs["ident"][:2].tolist() == ["B", "NK"]
    assert obs["wide.2"].tolist() == [*range(9, 17)]
    assert obs["with_na"].dropna().tolist() == ["é"] * 7
    assert obs["gaps"].isna().sum() == 1
    assert obs["scaled"].std() == pytest.approx(1)
    assert mnnlab.read(FIXTURES / "matrix.rds").var_names[-1] == "Gene6"


@pytest.mark.slow
def test_cli_reports_on_a_fully_processed_seurat_object(tmp_path):
    file = FIXTURES / "seurat5_workflow.rds"
    adata = mnnlab.read(file)
    np.testing.assert_array_equal(adata.X.sum(axis=1).A1, adata.obs["nCount_RNA"])
    assert {"X_pca", "X_umap", "X_integrated.dr"} == set(adata.obsm)
    assert "ident" not in adata.obs
    assert main(["report", str(file), "--batch-key", "batch", "--out", str(tmp_path)]) == 0


def test_read_suggests_the_conversion_command_for_other_r_objects():
    with pytest.raises(mnnlab.InputError, match="zellkonverter::writeH5AD"):
        mnnlab.read(FIXTURES / "data_frame.rds")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.h5ad", "Cannot read a.h5ad"),
        ("a.h5", "Cannot read"),
        ("a.pdf", "known type"),
        ("a.rds", "saveRDS"),
    ],
)
def test_read_rejects_damaged_unknown_or_missing_files(name, message, tmp_path):
    (tmp_path / name).write_text("not that")
    with pytest.raises(mnnlab.InputError, match=message):
        mnnlab.read(tmp_path / name)
    with pytest.raises(mnnlab.InputError, match="Did you mean"):
        mnnlab.read(tmp_path / f"x{name}")


def test_read_joins_files_as_batches_by_gene_name(tmp_path):
    first = simulate_adata(20)
    second = simulate_adata(15, rng=1)
    write_10x_directory(first, tmp_path / "007" / "outs")
    write_10x_directory(second[:, :9:-1].copy(), tmp_path / "b" / "outs")
    with pytest.warns(mnnlab.MnnlabWarning, match="10 genes were not measured .* 'b-outs'"):
        joined = mnnlab.read([tmp_path / "007" / "outs", tmp_path / "b" / "outs"])
    assert "10 genes were not measured" in run_integration(joined, label_key=None).notes[-1]
    assert joined.obs["batch"].value_counts().to_dict() == {"007-outs": 20, "b-outs": 15}
    assert joined.obs_names.is_unique
    assert joined.n_vars == 120
    np.testing.assert_array_equal(joined.X[20:, 10:].toarray(), second.X[:, 10:].toarray())


def test_read_keeps_labels_that_only_some_files_have(tmp_path):
    simulate_adata(20).write_h5ad(tmp_path / "a.h5ad")
    write_loom(simulate_adata(15), tmp_path / "b.loom")
    obs = mnnlab.read([tmp_path / "a.h5ad", tmp_path / "b.loom"]).obs
    assert obs["cell_type"].notna().sum() == 20
    assert obs["batch"].value_counts().to_dict() == {"batch 1": 20, "b": 15}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (str.upper, "human and mouse"),
        (lambda gene: f"ENSG{gene[4:]:0>11}", "Ensembl ids"),
        (lambda gene: f"{gene}.2", "version"),
        (lambda gene: f"x{gene}", "same gene annotation"),
    ],
)
def test_read_explains_a_small_overlap_of_genes(rename, message, tmp_path):
    adata = simulate_adata(20)
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata.var_names = adata.var_names.map(rename)
    adata.write_h5ad(tmp_path / "b.h5ad")
    with pytest.raises(mnnlab.InputError, match=message):
        mnnlab.read([tmp_path / "a.h5ad", tmp_path / "b.h5ad"])


def test_read_gives_the_same_matrix_from_a_real_10x_directory_and_h5():
    name = "native/10x_v3/filtered_feature_bc_matrix"
    from_directory = mnnlab.read(get_dataset_path(name))
    from_h5 = mnnlab.read(get_dataset_path(f"{name}.h5"))
    assert from_directory.var_names.equals(from_h5.var_names)
    assert (from_directory.X != from_h5.X).nnz == 0


@pytest.mark.slow
def test_read_of_real_r_tables_can_be_integrated():
    prefixes = [f"native/csv_cellbench/sc_{protocol}" for protocol in ("celseq2", "dropseq")]
    counts = [get_dataset_path(f"{prefix}.count.csv.gz") for prefix in prefixes]
    tables = [get_dataset_path(f"{prefix}.metadata.csv.gz") for prefix in prefixes]
    with pytest.warns(mnnlab.MnnlabWarning, match="Joining kept"):
        adata = mnnlab.read(counts, metadata=tables)
    assert adata.obs["batch"].unique().tolist() == ["sc_celseq2", "sc_dropseq"]
    result = run_integration(adata, label_key="cell_line_demuxlet")
    assert compute_mixing(result, adata.obs["batch"]) > 0.7


@pytest.mark.slow
def test_read_of_a_real_seurat_object_can_be_integrated():
    adata = mnnlab.read(get_dataset_path("native/seurat/cider_pancreas_seurat.rds"))
    assert adata.n_obs == 350
    result = run_integration(adata, "smnnet", batch_key="Batch", label_key="Group")
    assert compute_mixing(result, adata.obs["Batch"]) > 0.5

"""The directory and file layouts of common pipelines and tools."""

import gzip

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io

import mnnlab
from tests.helpers import DATA_DIRECTORY, run_integration, simulate_adata
from tests.io.writers import write_10x_directory, write_10x_h5


def assert_same_matrix(actual, adata):
    assert actual.var_names.tolist() == adata.var_names.tolist()
    assert actual.obs_names.tolist() == adata.obs_names.tolist()
    np.testing.assert_array_equal(actual.X[:].toarray(), adata.X.toarray())


def write_h5_version_2(adata, path, genomes):
    with h5py.File(path, "w") as file:
        for genome, columns in genomes.items():
            subset = adata[:, columns].copy()
            for name in ("data", "indices", "indptr"):
                file[f"{genome}/{name}"] = getattr(subset.X, name)
            file[f"{genome}/shape"] = subset.shape[::-1]
            file[f"{genome}/barcodes"] = subset.obs_names.to_numpy("S")
            file[f"{genome}/genes"] = file[f"{genome}/gene_names"] = subset.var_names.to_numpy("S")


def write_cell_ranger_count(adata, directory):
    outs = directory / "outs"
    unfiltered = simulate_adata(50)
    write_10x_directory(adata, outs / "filtered_feature_bc_matrix")
    write_10x_directory(unfiltered, outs / "raw_feature_bc_matrix")
    write_10x_h5(adata, outs / "filtered_feature_bc_matrix.h5")
    write_10x_h5(unfiltered, outs / "raw_feature_bc_matrix.h5")
    for name in (
        "molecule_info.h5",
        "._filtered_feature_bc_matrix.h5",
        "filtered_feature_bc_matrix/._matrix.mtx.gz",
    ):
        (outs / name).write_bytes(b"\0\5")


def write_cell_ranger_multi(adata, directory):
    write_10x_directory(
        adata, directory / "outs/per_sample_outs/a/count/sample_filtered_feature_bc_matrix"
    )
    write_10x_directory(simulate_adata(50), directory / "outs/multi/count/raw_feature_bc_matrix")


def write_kallisto(adata, directory):
    directory = directory / "counts_unfiltered"
    directory.mkdir(parents=True)
    scipy.io.mmwrite(directory / "cells_x_genes.mtx", adata.X)
    ids = "id" + adata.var_names
    for name, lines in (
        ("barcodes", adata.obs_names),
        ("genes", ids),
        ("genes.names", adata.var_names),
    ):
        (directory / f"cells_x_genes.{name}.txt").write_text("\n".join(lines) + "\n")


def write_parse(adata, directory):
    directory = directory / "DGE_filtered"
    directory.mkdir(parents=True)
    scipy.io.mmwrite(directory / "count_matrix.mtx", adata.X)
    adata.obs.to_csv(directory / "cell_metadata.csv", index_label="bc_wells")
    genes = {"gene_id": "id" + adata.var_names, "gene_name": adata.var_names, "genome": "hg38"}
    pd.DataFrame(genes).to_csv(directory / "all_genes.csv", index=False)


@pytest.mark.slow
@pytest.mark.parametrize("n_cells", [20, 120], ids=["oblong", "square"])
@pytest.mark.parametrize(
    "write", [write_cell_ranger_count, write_cell_ranger_multi, write_kallisto, write_parse]
)
def test_read_selects_the_filtered_matrix_of_a_pipeline(write, n_cells, tmp_path):
    adata = simulate_adata(n_cells)
    write(adata, tmp_path / "run")
    assert_same_matrix(mnnlab.read(tmp_path / "run"), adata)
    assert_same_matrix(mnnlab.read(next((tmp_path / "run").iterdir())), adata)


@pytest.mark.parametrize("pattern", ["{}_{}", "{1}_{0}"])
def test_read_takes_prefixed_geo_files_as_batches(pattern, tmp_path):
    for sample, size in (("GSM1_ctrl", 20), ("GSM11_stim", 15)):
        write_10x_directory(simulate_adata(size), tmp_path / sample)
        for file in (tmp_path / sample).iterdir():
            role, _, suffix = file.name.partition(".")
            file.rename(tmp_path / f"{pattern.format(sample, role)}.{suffix}")
    assert mnnlab.read(tmp_path).obs["batch"].value_counts().to_dict() == {
        "GSM1_ctrl": 20,
        "GSM11_stim": 15,
    }


def test_read_rejects_two_quantifications_of_the_same_cells(tmp_path):
    for name in ("Gene", "GeneFull"):
        write_10x_directory(simulate_adata(20), tmp_path / "Solo.out" / name / "filtered")
    with pytest.raises(mnnlab.InputError, match="'Gene', 'GeneFull' hold the same cells"):
        mnnlab.read(tmp_path)


def test_read_accepts_two_genomes_untyped_features_and_gzipped_h5ad(tmp_path):
    adata = simulate_adata(20)
    write_h5_version_2(adata, tmp_path / "two.h5", {"hg19": slice(70), "mm10": slice(70, None)})
    write_10x_h5(adata, tmp_path / "bender.h5")
    with h5py.File(tmp_path / "bender.h5", "r+") as file:
        file["matrix/features/feature_type"][:] = b"NA"
        file["droplet_latents/cell_probability"] = [1.0]
    adata.write_h5ad(tmp_path / "a.h5ad")
    (tmp_path / "a.h5ad.gz").write_bytes(gzip.compress((tmp_path / "a.h5ad").read_bytes()))
    for name in ("two.h5", "bender.h5", "a.h5ad.gz"):
        assert_same_matrix(mnnlab.read(tmp_path / name), adata)


@pytest.mark.filterwarnings("ignore")
def test_read_opens_an_h5ad_of_anndata_0_6_backed_as_in_memory(tmp_path):
    adata = simulate_adata()
    with h5py.File(tmp_path / "old.h5ad", "w") as file:
        for name in ("data", "indices", "indptr"):
            file[f"X/{name}"] = getattr(adata.X, name)
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=adata.shape)
        columns = [adata.obs_names.to_numpy("S"), adata.obs["batch"].cat.codes]
        file["obs"] = np.rec.fromarrays(columns, names=["index", "batch"])
        file["var"] = np.rec.fromarrays([adata.var_names.to_numpy("S")], names=["index"])
        file["uns/batch_categories"] = np.array([b"batch 1", b"batch 2"])
    backed, loaded = (mnnlab.read(tmp_path / "old.h5ad", backed=b) for b in (True, False))
    assert (
        backed.obs["batch"].tolist() == loaded.obs["batch"].tolist() == adata.obs["batch"].tolist()
    )
    np.testing.assert_array_equal(
        run_integration(backed, label_key=None).embedding, run_integration(adata).embedding
    )


@pytest.mark.parametrize("backed", [True, False])
def test_annotations_survive_read_filter_and_write(backed, tmp_path):
    adata = simulate_adata()
    adata.obsp["links"] = np.eye(160)
    adata.varp["similarities"] = np.eye(120)
    adata.write_h5ad(tmp_path / "a.h5ad")
    filtered = mnnlab.filter_cells(mnnlab.read(tmp_path / "a.h5ad", backed=backed), min_counts=2500)
    mnnlab.write(filtered, tmp_path / "b.h5ad")
    saved = mnnlab.read(tmp_path / "b.h5ad")
    assert saved.obsp["links"].shape == (filtered.n_obs,) * 2
    assert "similarities" in saved.varp
    assert "true_expression" in saved.varm


def test_read_joins_on_gene_ids_wherever_the_counts_are(tmp_path):
    first = simulate_adata(20)
    second = simulate_adata(15, rng=1)
    ids = [f"ENSG{n:011}" for n in range(120)]
    expected = ad.concat([first, second], index_unique="-")
    first.var["gene_ids"] = ids
    first.layers["counts"] = first.X
    first.X = first.X.log1p()
    second.var_names = [f"{name}.7" for name in ids]
    second.raw = second.copy()
    second.X = second.X.log1p()
    for name, adata in (("a", first), ("b", second)):
        adata.obs["tech"] = f"tech {name}"
        adata.write_h5ad(tmp_path / f"{name}.h5ad")
    joined = mnnlab.read([tmp_path / "a.h5ad", tmp_path / "b.h5ad"], batch_key="tech")
    assert joined.var_names.equals(expected.var_names)
    assert (joined.X != expected.X).nnz == 0
    assert joined.obs["tech"].unique().tolist() == ["tech a", "tech b"]


def test_read_rejects_joining_a_small_panel(tmp_path):
    simulate_adata(20).write_h5ad(tmp_path / "whole.h5ad")
    simulate_adata(20, rng=1)[:, :12].copy().write_h5ad(tmp_path / "panel.h5ad")
    with pytest.raises(mnnlab.InputError, match="'whole' from 120 genes to 12, since 'panel'"):
        mnnlab.read([tmp_path / "whole.h5ad", tmp_path / "panel.h5ad"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "counts"), [("v[35]*", "workflow*"), ("[cdfim]*.rds", "small*")]
)
def test_read_matches_the_counts_of_real_seurat_objects(pattern, counts):
    directory = DATA_DIRECTORY.parent / "inputs" / "seurat"
    if not directory.exists():
        pytest.skip("the real inputs are absent")
    expected = mnnlab.read(next(directory.glob(counts)), genes_in="rows")
    for file in directory.glob(pattern):
        np.testing.assert_array_equal(mnnlab.read(file).X.toarray(), expected.X.toarray())


def test_read_splits_aggr_samples_with_the_columns_of_their_sheet(tmp_path):
    adata = simulate_adata()
    adata.obs_names = [f"AAAC{n}-{1 + (n >= 90)}" for n in range(160)]
    write_10x_directory(adata, tmp_path / "outs/count/filtered_feature_bc_matrix")
    sheet = "sample_id,molecule_h5,arm\nliver,/a/molecule_info.h5,x\ngut,/b/molecule_info.h5,y\n"
    (tmp_path / "outs/aggregation.csv").write_text(sheet)
    obs = mnnlab.read(tmp_path).obs
    assert obs.groupby(["batch", "arm"]).size().to_dict() == {("liver", "x"): 90, ("gut", "y"): 70}
    assert "molecule_h5" not in obs


def test_read_takes_multi_cells_once_and_one_visium_hd_bin_size(tmp_path):
    adata = simulate_adata()
    outs = tmp_path / "multi/outs"
    write_10x_directory(adata, outs / "filtered_feature_bc_matrix")
    for name, subset in {"a": adata[:90], "b": adata[90:]}.items():
        write_10x_directory(
            subset.copy(), outs / f"per_sample_outs/{name}/sample_filtered_feature_bc_matrix"
        )
    assert mnnlab.read(outs).obs["batch"].value_counts().to_dict() == {"a": 90, "b": 70}
    for size, n in {"002": 160, "008": 50, "016": 20}.items():
        write_10x_directory(
            adata[:n].copy(),
            tmp_path / f"hd/binned_outputs/square_{size}um/filtered_feature_bc_matrix",
        )
    with pytest.warns(mnnlab.MnnlabWarning, match="square_008um was read"):
        assert mnnlab.read(tmp_path / "hd").n_obs == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "{symbol}\t{id}",
        "{n}\t{id}\t{symbol}",
        "{symbol}\tGene Expression",
        "{id} {symbol}",
        "{id}\t{symbol}\tGene Expression\tchr1\t{n}\t9999",
    ],
)
def test_read_detects_feature_columns_by_their_contents(tmp_path, line):
    adata = simulate_adata()
    directory = tmp_path / "a"
    write_10x_directory(adata, directory)
    lines = (
        line.format(n=n, id=f"ENSG{n:011}", symbol=name) for n, name in enumerate(adata.var_names)
    )
    next(directory.glob("features*")).write_text("\n".join(lines))
    assert_same_matrix(mnnlab.read(directory), adata)


def test_read_joins_census_exports_on_genes_and_keeps_barcodes(tmp_path):
    adata = simulate_adata()
    files = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    adata.var = pd.DataFrame(
        {"feature_id": [f"ENSG{n:011}" for n in range(120)], "feature_name": adata.var_names},
        adata.var_names,
    )
    for file, order in zip(files, (slice(None), slice(None, None, -1)), strict=True):
        subset = adata[:, order].copy()
        subset.var_names = np.arange(120).astype(str)
        subset.write_h5ad(file)
    with pytest.warns(mnnlab.MnnlabWarning, match="seem to hold the same cells"):
        joined = mnnlab.read(files, batch_key="export")
    expected = np.tile(adata.X.toarray(), (2, 1))
    np.testing.assert_array_equal(joined[:, adata.var_names].X.toarray(), expected)
    assert joined.obs["barcode"].tolist() == 2 * adata.obs_names.tolist()
    assert joined.obs_names.is_unique
    assert set(joined.obs["file"]) == {"a", "b"}


def test_read_joins_counts_from_a_layer_and_from_raw(tmp_path):
    first = simulate_adata()
    second = simulate_adata(rng=1)
    expected = np.vstack([first.X.toarray(), second.X.toarray()])
    first.layers["counts"] = first.X.copy()
    second.raw = second.copy()
    first.X = (first.X / 7.3).log1p()
    second.X = second.X / 2.9
    for name, subset in {"a": first, "b": second}.items():
        subset.write_h5ad(tmp_path / f"{name}.h5ad")
    joined = mnnlab.read([tmp_path / "a.h5ad", tmp_path / "b.h5ad"], batch_key="study")
    np.testing.assert_array_equal(joined.X.toarray(), expected)

"""Results and other modalities in a directory of samples are listed, and never read as samples."""

import shutil
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import mnnlab
from tests.io.test_directories import count_batches, simulate_sample, write_samples
from tests.io.writers import write_10x_directory

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*was not read")

SAMPLES = {"a": 30, "b": 30}


def merge_samples():
    return ad.concat([simulate_sample(0), simulate_sample(1)])


def write_table(path, values):
    genes = simulate_sample(0).var_names
    columns = [f"type {number}" for number in range(len(values))]
    pd.DataFrame(np.resize(values, (len(values), len(genes))).T, genes, columns).to_csv(path)


def write_side_file(file_type, directory):
    merged = merge_samples()
    rng = np.random.default_rng(0)
    match file_type:
        case "pseudobulk":
            write_table(directory / "side.csv", rng.poisson(400, (16, 50)))
        case "averages":
            write_table(directory / "side.csv", 40 * rng.random((16, 50)))
        case "marker flags":
            write_table(directory / "side.csv", rng.integers(0, 2, (16, 50)))
        case "no X":
            side = ad.AnnData(obs=merged.obs, var=merged.var, layers={"counts": merged.X})
            side.write_h5ad(directory / "side.h5ad")
        case "embedding":
            ad.AnnData(rng.normal(size=(60, 5)), merged.obs).write_h5ad(directory / "side.h5ad")
        case "other gene names":
            ad.AnnData(merged.X, merged.obs).write_h5ad(directory / "side.h5ad")
        case "numbered cells":
            ad.AnnData(merged.X, var=merged.var).write_h5ad(directory / "side.h5ad")
        case "normalized reference":
            normalized = simulate_sample(5)
            normalized.X = normalized.X.log1p()
            normalized.write_h5ad(directory / "side.h5ad")
        case "damaged":
            (directory / "side.h5ad").write_text("incomplete")
        case "archive":
            (directory / "side.tar.gz").write_text("")
        case "hashtags" | "peaks":
            side = simulate_sample(5, barcode_seed=0)[
                :, : 4 if file_type == "hashtags" else None
            ].copy()
            prefix = "tag" if file_type == "hashtags" else "chr1:1000-200"
            side.var_names = [f"{prefix}{number}" for number in range(side.n_vars)]
            write_10x_directory(side, directory / "a" / "side")


@pytest.mark.slow
@pytest.mark.parametrize(
    "file_type",
    [
        *("pseudobulk", "averages", "marker flags", "no X", "embedding", "other gene names"),
        *("numbered cells", "normalized reference", "damaged", "archive", "hashtags", "peaks"),
    ],
)
def test_side_file_is_listed_and_not_read(file_type, tmp_path):
    write_samples(tmp_path, "ab")
    write_side_file(file_type, tmp_path)
    assert count_batches(tmp_path) == SAMPLES
    (path,) = mnnlab.list_inputs(tmp_path).query("not used")["path"]
    assert "side" in path


def test_pattern_may_match_sheets_scripts_and_reports(tmp_path):
    write_samples(tmp_path, "ab")
    (tmp_path / "samples.csv").write_text("sample,arm\na,x\nb,y\n")
    (tmp_path / "run.sh").write_text("true")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/version_2/reports", tmp_path / "reports")
    with pytest.warns(mnnlab.MnnlabWarning, match="not a count matrix"):
        assert count_batches(tmp_path / "*") == SAMPLES


def test_merged_object_beside_its_parts_is_not_read(tmp_path):
    for seed, name in enumerate(SAMPLES):
        simulate_sample(seed).write_h5ad(tmp_path / f"{name}.h5ad")
    merge_samples().write_h5ad(tmp_path / "all.h5ad")
    with pytest.warns(mnnlab.MnnlabWarning, match="merges the cells"):
        assert count_batches(tmp_path) == SAMPLES


def test_numeric_sheet_beside_count_tables_is_not_read(tmp_path):
    for seed, name in enumerate(SAMPLES):
        simulate_sample(seed).to_df().T.to_csv(tmp_path / f"{name}.csv")
    pd.DataFrame({"age": range(12), "dose": range(12)}).to_csv(tmp_path / "clinical.csv")
    assert count_batches(tmp_path) == SAMPLES


def test_object_with_counts_only_in_a_layer_is_compared(tmp_path):
    adata = simulate_sample(0)
    adata.write_h5ad(tmp_path / "a.h5ad")
    copy = ad.AnnData(obs=adata.obs, var=adata.var, layers={"counts": adata.X})
    copy.write_h5ad(tmp_path / "b.h5ad")
    with pytest.raises(mnnlab.InputError, match="hold the same cells"):
        mnnlab.read(tmp_path)

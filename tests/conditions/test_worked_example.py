"""The README's command, from Cell Ranger's output to a comparison of named types."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from anndata import AnnData

import mnnlab
from mnnlab.cli import main
from tests.helpers import get_dataset_path
from tests.io.writers import write_10x_directory

BLOOD_MARKERS = {
    "CD14 Mono": ["CD14", "LYZ", "S100A8", "S100A9"],
    "CD16 Mono": ["FCGR3A", "MS4A7"],
    "T": ["CD3D", "CD3E"],
    "NK": ["GNLY", "NKG7"],
    "B": ["MS4A1", "CD79A"],
    "DC": ["FCER1A", "CST3"],
}


def run_readme_command(adata, markers, *extra_flags):
    """Write the inputs of the README's command, run it, and return the report's directory."""
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    command = re.search(r"mnnlab (report runs/.*?)```", readme, re.DOTALL)[1].replace("\\\n", "")
    for name, sample_obs in adata.obs.groupby("sample", observed=True):
        sample = adata[sample_obs.index].copy()
        sample.X = sample.X.astype(int)
        sample.obs_names = [f"AAAC{n}-1" for n in range(sample.n_obs)]
        write_10x_directory(sample, Path("runs", name, "outs/filtered_feature_bc_matrix"))
    sheet = adata.obs[["sample", "donor", "condition"]].rename(columns={"condition": "treatment"})
    sheet.drop_duplicates().to_csv("samples.csv", index=False)
    markers.to_csv("markers.csv")

    subcommand, _, *flags = shlex.split(command)
    assert main([subcommand, *map(str, sorted(Path("runs").iterdir())), *flags, *extra_flags]) == 0
    return next(Path("reports").glob("*/*/report.html")).parent


@pytest.mark.slow
def test_readme_command_compares_conditions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adata = mnnlab.datasets.simulate_conditions(3)
    adata.obs["sample"] = adata.obs["sample"].str.replace(" ", "_")
    markers = adata.var["marker_of"].dropna().rename("cell_type").rename_axis("gene")
    report_directory = run_readme_command(adata, markers.groupby(markers).head(4))
    genes = pd.read_csv(report_directory / "genes.csv").query(
        "significant and log2_fold_change > 1"
    )
    assert set(genes["group"]) == {"type 1"}
    assert set(genes["comparison"]) == {"treated against control"}
    assert "doublets" in pd.read_csv(report_directory / "quality_by_sample.csv")
    cells = pd.read_csv(report_directory / "cells.csv.gz")
    assert set(cells["file"]) == set(adata.obs["sample"])
    assert cells["barcode"].duplicated().any()
    assert "genes change most in" in Path("reports/index.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_readme_command_agrees_with_published_labels_on_kang(tmp_path, monkeypatch):
    adata = mnnlab.read(get_dataset_path("pbmc_kang_16samples.h5ad"))
    monkeypatch.chdir(tmp_path)
    markers = pd.Series(BLOOD_MARKERS, name="gene").explode().rename_axis("cell_type")
    report_directory = run_readme_command(adata, markers, "--no-trials", "--no-viewer")

    obs = adata.obs.astype(str)
    obs["published"] = obs["cell_type"].replace({r".*\bT\b.*": "T", "B .*": "B"}, regex=True)
    obs["barcode"] = obs.groupby("sample").cumcount().map("AAAC{}-1".format)
    cells = pd.read_csv(
        report_directory / "cells.csv.gz", usecols=["file", "barcode", "annotation"]
    )
    cells = obs.merge(cells, left_on=["sample", "barcode"], right_on=["file", "barcode"])
    is_named = cells["annotation"].isin(list(BLOOD_MARKERS))
    is_wrong = is_named & (cells["annotation"] != cells["published"])
    assert is_named.mean() > 0.85
    assert is_wrong.mean() < 0.03
    error_rates = is_wrong.groupby([cells["published"], cells["condition"]]).mean()
    assert error_rates["CD14 Mono"].max() < 0.02
    genes = pd.read_csv(report_directory / "genes.csv")
    assert genes["ambient"].sum() < 0.02 * genes["significant"].sum()

    expected = mnnlab.compare_composition(
        AnnData(obs=cells.rename(index=str)),
        sample_key="sample",
        condition_key="condition",
        group_key="published",
        covariates="donor",
    ).set_index("group")
    actual = pd.read_csv(report_directory / "composition.csv", index_col="group")
    # Each call, also for an unnamed cluster, must hold for the published type of most of its cells.
    calls = actual.query("significant")
    main_types = pd.crosstab(cells["annotation"], cells["published"]).idxmax(axis=1)
    expected_calls = expected.loc[main_types[calls.index]]
    assert (expected_calls["p"] < 0.05).all()
    assert (calls["log2_odds_ratio"] * expected_calls["log2_odds_ratio"].to_numpy() > 0).all()
    effect_errors = (actual["log2_odds_ratio"] - expected["log2_odds_ratio"]).abs()
    assert (effect_errors[["CD14 Mono", "T", "B"]] < 0.3).all()
    for column in ["share_treated", "share_control"]:
        # Cells between the two monocyte types may form an unnamed cluster.
        assert (actual[column] - expected[column]).abs().max() < 0.1

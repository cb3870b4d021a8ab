"""The CLI, study files and the explorer give the same results as the Python API."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mnnlab
from mnnlab.cli import main
from tests.explorer.test_explorer import click_and_wait, run_method

DESIGN = {"sample_key": "sample", "condition_key": "condition", "group_key": "cell_type"}


@pytest.fixture
def adata(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adata = mnnlab.datasets.simulate_conditions(3, 120, n_genes=80)
    adata.write_h5ad("all.h5ad")
    adata[adata.obs["sample"] == "donor 1 control"].copy().write_h5ad("new.h5ad")
    return adata


def assert_genes_match_api(path, adata):
    expected = mnnlab.compare_conditions(adata, covariates="donor", **DESIGN)
    np.testing.assert_allclose(
        pd.read_csv(path)["log2_fold_change"], expected["log2_fold_change"], atol=1e-3
    )


@pytest.mark.slow
def test_cli_compares_conditions_and_maps_onto_the_result(adata, capsys):
    lines = [
        "\t".join([f"responds {is_responding}", "", *genes]) + "\n"
        for is_responding, genes in adata.var.groupby("responds").groups.items()
    ]
    Path("sets.gmt").write_text("".join(lines))
    Path("study.yml").write_text(
        "data: all.h5ad\nsample_key: sample\ncondition_key: condition\nprotect_key: condition\n"
        "covariates: donor\nbatch_key: donor\ntrials: false\nlabel_key: cell_type\n"
        "gene_sets: sets.gmt\n"
    )
    assert main(["run", "study.yml"]) == 0
    report_directory = Path("reports/all/conditions-mnnet")
    assert_genes_match_api(report_directory / "genes.csv", adata)
    assert (
        pd.read_csv(report_directory / "enrichment.csv")["term"].tolist().count("responds True")
        == 1
    )
    assert "Under-correction" in set(pd.read_csv(report_directory / "checks.csv")["topic"])
    history = mnnlab.get_history(mnnlab.read(report_directory / "integrated.h5ad"))
    assert history.set_index("name")["arguments"]["integrate"]["batch_key"] == "sample"

    assert main(["map", "new.h5ad", "all.h5ad"]) == 2
    assert "has not been integrated" in capsys.readouterr().err
    assert (
        main(
            [
                "map",
                "new.h5ad",
                str(report_directory / "integrated.h5ad"),
                "--label-key",
                "cell_type",
            ]
        )
        == 0
    )
    predicted = pd.read_csv("reports/new/mapping/predictions.csv")["cell_type_predicted"]
    assert (predicted == mnnlab.read("new.h5ad").obs["cell_type"].to_numpy()).mean() > 0.95
    assert "new/mapping/report.html" in Path("reports/index.html").read_text()


@pytest.mark.slow
def test_explorer_protects_compares_and_maps(adata):
    app = mnnlab.explore(adata, batch_key="sample")
    app.data.protect.value = "condition"
    assert "cannot protect" in run_method(app, "seurat")
    assert "Finished" in run_method(app, "mnnet")
    assert app.results["mnnet"].parameters["protect_key"] == "condition"
    panel = app.conditions
    panel.sample.value = "sample"
    panel.condition.value = "condition"
    panel.covariate.value = "donor"
    click_and_wait(app, panel.save)
    assert_genes_match_api("reports/explorer/conditions_genes.csv", adata)
    assert "<img" in panel.output.value
    app.map.path.value = "new.h5ad"
    click_and_wait(app, app.map.save)
    assert "<img" in app.map.output.value
    assert "cell_type_confidence" in mnnlab.read("reports/explorer/mapped.h5ad").obs
    panel.covariate.index = 0
    app.map.path.value = "other.h5ad"
    assert panel.output.value == app.map.output.value == ""

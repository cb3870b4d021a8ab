"""Reports that reuse an analysis, apply `cluster_names`, or follow a `previous` analysis."""

from pathlib import Path

import pandas as pd
import pytest

import mnnlab
from mnnlab import InputError
from mnnlab.cli import main
from mnnlab.study.plan import compute_content_digest, list_input_paths, plan_dataset
from mnnlab.study.resume import resume_dataset
from mnnlab.study.study import build_study
from tests.helpers import run_template, simulate_with_markers

pytestmark = pytest.mark.slow

QC = {"min_counts": 2000, "doublets": True}


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    """A directory with `raw.h5ad` and `analysed.h5ad`, the analysed AnnData, and its markers."""
    directory = tmp_path_factory.mktemp("analysis")
    adata, markers = simulate_with_markers()
    mnnlab.write(adata, directory / "raw.h5ad")
    adata = mnnlab.filter_cells(adata, batch_key="batch", **QC)
    mnnlab.integrate(adata, batch_key="batch", k=12, key_added="X_custom")
    mnnlab.cluster(adata, resolution=0.7)
    mnnlab.annotate(adata, markers=markers)
    mnnlab.rename_clusters(adata, {1: "MAIT"})
    mnnlab.cluster(adata, resolution=3, key_added="unused")
    mnnlab.write(adata, directory / "analysed.h5ad")
    return directory, adata, markers


@pytest.fixture(autouse=True)
def working_directory(analysis, monkeypatch):
    monkeypatch.chdir(analysis[0])


def plan_job(**settings):
    config = {"data": "analysed.h5ad", "batch_key": "batch", "trials": False} | settings
    study = build_study(config, Path.cwd())
    study.output_directory.mkdir(exist_ok=True)
    (dataset,) = study.datasets
    digests = {path: compute_content_digest(path) for path in list_input_paths(dataset)}
    plan = plan_dataset(resume_dataset(dataset), study, digests)
    plan.prepare_input()
    return plan.jobs[0]


def render_report(out, **settings):
    return run_template("method", **plan_job(**settings).parameters | {"out": out, "cache": None})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("X_custom", "leiden")),
        ({"qc": QC, "resolution": 0.7, "methods": {"mnnet": {"k": 12}}}, ("X_custom", "leiden")),
        ({"resolution": 3}, ("X_custom", "unused")),
        ({"resolution": 2}, ("X_custom", None)),
        ({"previous": "analysed.h5ad"}, ("X_custom", None)),
        ({"methods": "mnnet"}, (None, None)),
        ({"qc": {"min_genes": 10}}, (None, None)),
        ({"rng": 1}, (None, None)),
        ({"batch_key": "cell_type"}, (None, None)),
    ],
)
def test_resume_dataset_reuses_only_steps_that_agree_with_settings(settings, expected):
    parameters = plan_job(**settings).parameters
    assert (parameters.get("run_key"), parameters.get("cluster_key")) == expected


def test_report_uses_cells_run_clusters_and_names_of_analysis(analysis, tmp_path):
    _, adata, markers = analysis
    variables, page = render_report(tmp_path, markers=markers, qc=QC)
    saved = mnnlab.read(tmp_path / "integrated.h5ad")
    assert (mnnlab.Result(saved).values == adata.obsm["X_custom"]).all()
    cells = pd.read_csv(tmp_path / "cells.csv.gz")
    assert cells["cluster"].tolist() == adata.obs["leiden"].tolist()
    assert cells["annotation"].tolist() == adata.obs["annotation"].tolist()
    assert set(variables["within"]["group"]) == set(adata.obs["annotation"])
    assert pd.read_csv(tmp_path / "cluster_names.csv")["name"][0] == "MAIT"
    assert pd.read_csv(tmp_path / "quality_by_sample.csv")["cells"].sum() > adata.n_obs
    assert "Before this report, quality control removed" in page
    assert "No cell was removed" not in page


def test_report_keeps_previous_names_and_applies_cluster_names(tmp_path):
    settings = {"previous": "analysed.h5ad", "subcluster": ["MAIT", "NK"]}
    names = {2: "NK", "MAIT + NK 1": "Treg"}
    variables, page = render_report(tmp_path, data="raw.h5ad", cluster_names=names, **settings)
    obs = variables["adata"].obs
    is_treg = obs["mnnlab_fine_cluster"] == "MAIT + NK 1"
    assert (obs["mnnlab_named_cluster"] == "Treg").equals(is_treg)
    assert "Treg" in set(variables["within"]["group"])
    assert variables["cluster_table"]["name"].tolist()[:2] == ["MAIT", "NK"]
    assert "keep their cluster" in page


def test_job_is_stale_after_previous_file_changes(analysis):
    adata = analysis[1].copy()
    digests = []
    for name in ("NK", "NK", "B"):
        if name not in adata.obs["annotation"].cat.categories:
            mnnlab.rename_clusters(adata, {2: name})
            mnnlab.write(adata, "earlier.h5ad")
        digests.append(plan_job(data="raw.h5ad", previous="earlier.h5ad").input_digest)
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("raw.h5ad --previous raw.h5ad", "has no clusters"),
        ("raw.h5ad --previous missing.h5ad", "missing.h5ad"),
        ("raw.h5ad --cluster-names clustr=B", "There is no cluster 'clustr'"),
        ("raw.h5ad --cluster-names 1=B --cluster-names 1=T", "two names"),
        ("raw.h5ad --cluster-names 1=B --methods mnnet,seurat", "cannot apply to 2 methods"),
        ("analysed.h5ad --cluster-names 99=B", "There is no cluster 'cluster 99'"),
        ("raw.h5ad --integration-batch-key batch", "you need sample_key"),
    ],
)
def test_main_rejects_invalid_cluster_settings_before_starting_a_kernel(arguments, message, capsys):
    assert main(["report", "--batch-key", "batch", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_plan_rejects_previous_analysis_of_other_cells(analysis):
    other = analysis[1].copy()
    other.obs_names = "other_" + other.obs_names
    other.X = other.X[:, ::-1]
    mnnlab.write(other, "other.h5ad")
    with pytest.raises(InputError, match="has none of these cells"):
        plan_job(data="raw.h5ad", previous="other.h5ad")

"""The content of reports for unusual data and settings. Templates run in this process."""

import re

import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import mnnlab
from tests.helpers import QUICK_OPTIONS, run_template, simulate_adata, simulate_with_markers

pytestmark = pytest.mark.slow


def render_reports(adata, methods, directory, **settings):
    """Run the method template for each of `methods`, and return the HTML by method."""
    adata.write_h5ad(directory / "data.h5ad")
    defaults = {
        "data": directory / "data.h5ad",
        "cache": directory / "cache",
        "label_key": "cell_type",
        "trials": False,
    }
    pages = {}
    for method in methods:
        if not mnnlab.METHODS[method].installed:
            pytest.skip(f"{method} is not installed")
        options = QUICK_OPTIONS.get(method, {})
        _, pages[method] = run_template(
            "method", method=method, options=options, out=directory / method, **defaults | settings
        )
    return pages


def render_with_comparison(adata, methods, directory, **settings):
    """Return the pages of `render_reports`, and that of the comparison under `"comparison"`."""
    pages = render_reports(adata, methods, directory, **settings)
    runs = [directory / method for method in methods]
    _, pages["comparison"] = run_template("comparison", runs=runs, out=directory)
    return pages


@pytest.fixture(scope="module")
def default_page(tmp_path_factory):
    return render_reports(simulate_adata(), ["mnnet"], tmp_path_factory.mktemp("default"))["mnnet"]


def test_every_method_can_be_reported_and_compared(tmp_path):
    pages = render_with_comparison(simulate_adata(), list(mnnlab.METHODS), tmp_path)
    assert "needs an embedding" in pages["bbknn"]
    assert "Unranked: a graph" in pages["comparison"]
    assert re.search("harmony</th><td[^>]*>uncorrected<", pages["comparison"])
    assert "truly differing genes" in pages["comparison"]
    assert "within batches" in pages["comparison"]


def test_report_uses_clusters_without_labels(tmp_path):
    pages = render_with_comparison(simulate_adata(), ["mnnet", "seurat"], tmp_path, label_key=None)
    assert "cluster 1" in pages["mnnet"]
    assert "needs cell-type labels" not in pages["mnnet"]
    assert "stand in for cell types" in pages["comparison"]
    adata = mnnlab.read(tmp_path / "mnnet/integrated.h5ad")
    cells = pd.read_csv(tmp_path / "mnnet/cells.csv.gz")
    assert cells["cluster"].tolist() == adata.obs["mnnlab_cluster"].tolist()
    np.testing.assert_allclose(cells.filter(like="umap_"), adata.obsm["X_umap"], rtol=1e-4)
    np.testing.assert_allclose(cells.filter(like="mnnlab_"), adata.obsm["X_mnnet"], rtol=1e-4)


def test_report_tests_genes_between_annotated_clusters(tmp_path):
    adata, markers = simulate_with_markers()
    settings = {
        "label_key": None,
        "markers": markers,
        "deg_groups": "clusters",
        "contrasts": [("type 1", "type 2")],
    }
    pages = render_with_comparison(adata, ["mnnet", "ismnn"], tmp_path, **settings)
    assert '"Against">type 2</th>' in pages["ismnn"]
    assert "Jaccard" in pages["comparison"]
    assert "type 1,type 2,Gene1," in (tmp_path / "mnnet" / "degs_to_report.csv").read_text()


def test_report_passes_use_rep_only_to_methods_that_accept_it(tmp_path):
    adata = simulate_adata()
    mnnlab.integrate(adata, batch_key="batch", method="uncorrected", n_pcs=7)
    render_with_comparison(adata, ["mnnet", "seurat"], tmp_path, use_rep="X_uncorrected")
    for method, expected_width in {"mnnet": 7, "seurat": 50}.items():
        integrated = mnnlab.read(tmp_path / method / "integrated.h5ad")
        assert integrated.obsm[f"X_{method}"].shape[1] == expected_width


def test_report_omits_fold_changes_for_scaled_values(tmp_path):
    adata = simulate_adata()
    adata.X = sc.pp.scale(adata.X.toarray())
    page = render_with_comparison(adata, ["mnnet", "seurat"], tmp_path)["mnnet"]
    assert "X holds scaled" in page
    assert "No genes were compared" in page


def test_comparison_recommends_no_correction_without_batch_effect(tmp_path):
    pages = render_with_comparison(simulate_adata(batch_effect=0), ["mnnet", "seurat"], tmp_path)
    assert "Use the uncorrected data. No batch effect" in pages["comparison"]


def test_report_accepts_data_with_only_an_embedding(tmp_path):
    adata = simulate_adata()
    uncorrected = mnnlab.integrate(adata.copy(), batch_key="batch", method="uncorrected")
    adata.obsm["X_pca"] = uncorrected.embedding
    adata = adata[:, :0].copy()
    pages = render_with_comparison(adata, ["mnnet", "uncorrected"], tmp_path, use_rep="X_pca")
    assert "Use mnnet" in pages["comparison"]


def test_report_applies_thresholds_metrics_seeds_and_colors(default_page, tmp_path):
    settings = {
        "min_log_fold_change": 1.2,
        "metrics": ["ari", "kbet"],
        "n_seeds": 2,
        "colour_by": "Gene7",
    }
    page = render_with_comparison(simulate_adata(), ["mnnet"], tmp_path, **settings)["mnnet"]
    assert page.count("<figure>") >= default_page.count("<figure>") + 1
    assert "over 2 seeds" in page
    assert "iLISI" in default_page
    assert "iLISI" not in page
    assert pd.read_csv(tmp_path / "mnnet/metrics.csv")["metric"].tolist() == ["ari", "kbet"]
    assert pd.read_csv(tmp_path / "mnnet/degs_to_report.csv")["log_fold_change"].abs().min() > 1.2


def test_report_lists_checks_that_did_not_run(default_page):
    assert default_page.count("Did not run") == 2
    assert "2 did not run" in default_page

"""Fixed QC thresholds, MAD thresholds within samples, and doublets."""

import inspect

import numpy as np
import pytest

import mnnlab
from mnnlab.preprocess.thresholds import Thresholds
from tests.helpers import simulate_adata


@pytest.mark.parametrize("function", [mnnlab.quality, mnnlab.filter_cells])
def test_qc_functions_declare_every_threshold_with_its_default(function):
    parameters = inspect.signature(function).parameters
    actual = {name: parameters[name].default for name in Thresholds.model_fields}
    assert actual == Thresholds().model_dump()


def test_filter_cells_applies_each_threshold():
    adata = simulate_adata()
    adata.var_names = ["mt-Co1", "MT-ND1", *adata.var_names[2:]]
    counts = adata.X.toarray()
    n_detected = (counts > 0).sum(axis=1)
    total_counts = counts.sum(axis=1)
    mito_percentage = 100 * counts[:, :2].sum(axis=1) / total_counts
    min_genes = np.quantile(n_detected, 0.2)
    max_counts = np.median(total_counts)
    max_mito = mito_percentage.mean()
    is_passing = (
        (n_detected >= min_genes) & (total_counts <= max_counts) & (mito_percentage <= max_mito)
    )
    actual = mnnlab.filter_cells(
        adata, min_genes=min_genes, max_counts=max_counts, max_mito=max_mito
    )
    assert actual.obs_names.tolist() == adata.obs_names[is_passing].tolist()
    assert adata.n_obs == 160


@pytest.mark.parametrize(
    ("thresholds", "error_type", "message"),
    [
        ({"min_gene": 5}, TypeError, "Did you mean 'min_genes'"),
        ({"min_genes": -1}, mnnlab.InputError, "min_genes=-1"),
        ({"min_genes": 9999}, mnnlab.InputError, "No cell is left"),
        ({"max_mito": 5}, mnnlab.InputError, "MT-"),
    ],
)
def test_filter_cells_rejects_invalid_thresholds(thresholds, error_type, message):
    with pytest.raises(error_type, match=message):
        mnnlab.filter_cells(simulate_adata(), **thresholds)


def test_filter_cells_rejects_table_with_thresholds_or_of_other_cells():
    adata = simulate_adata()
    cells = mnnlab.quality(adata)
    with pytest.raises(mnnlab.InputError, match="by cannot be combined with 'min_genes'"):
        mnnlab.filter_cells(adata, by=cells, min_genes=0)
    with pytest.raises(mnnlab.InputError, match=r"159 rows.*160 cells"):
        mnnlab.filter_cells(adata, by=cells.iloc[1:])


@pytest.mark.filterwarnings("ignore:mads was not applied")
def test_quality_applies_mads_within_each_sample_only_on_request(rng):
    adata = simulate_adata(300, 300, 300, n_genes=400)
    is_shallow = (adata.obs["batch"] == "batch 3").to_numpy()
    sampling_rates = np.where(is_shallow, 0.2, 1)
    sampling_rates[:5] = 0.02
    counts = adata.X.toarray().astype(int)
    adata.X = rng.binomial(counts, sampling_rates[:, None]).astype(np.float32)
    assert mnnlab.quality(adata, batch_key="batch")["passed"].all()
    cells = mnnlab.quality(adata, batch_key="batch", mads=5)
    assert cells["reason"].iloc[:5].str.startswith("few").all()
    assert cells["passed"][is_shallow].mean() > 0.97
    samples = mnnlab.sample_quality(cells)
    assert samples.filter(like="lost").sum(axis=1).equals(samples["cells"] - samples["kept"])
    assert samples.index[samples["unusual"] != ""].tolist() == ["batch 3"]
    assert mnnlab.filter_cells(adata, batch_key="batch", mads=5).n_obs == cells["passed"].sum()


def test_filter_cells_requires_counts_for_doublets():
    adata = simulate_adata()
    adata.X = np.log1p(adata.X.toarray() / 3.7)
    with pytest.raises(mnnlab.InputError, match="counts"):
        mnnlab.filter_cells(adata, doublets=True)


def test_quality_reports_unapplied_limits_in_warning_and_report():
    adata = simulate_adata(60, 30)
    with pytest.warns(mnnlab.MnnlabWarning, match="mads was not applied to 'mito'"):
        cells = mnnlab.quality(adata, mads=5)
    assert "mito_genes" in mnnlab.show.quality(cells)._repr_html_()
    with pytest.warns(mnnlab.MnnlabWarning, match="doublets was not applied to 'batch 2'"):
        mnnlab.quality(adata, batch_key="batch", doublets=True)
    adata.X = adata.X.toarray()
    adata.X[:, 0] = adata.obs["batch"] == "batch 1"
    with pytest.warns(mnnlab.MnnlabWarning, match="'mito' did not apply to 'batch 2'"):
        mnnlab.filter_cells(adata, batch_key="batch", max_mito=20, mito_genes=["Gene1"])

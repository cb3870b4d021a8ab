"""Which matrix is used, on what scale, and which of its columns are genes."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp

import mnnlab
from tests.helpers import run_integration, simulate_adata


def log_normalize(adata, target=None, **kwargs):
    sc.pp.normalize_total(adata, target_sum=target)
    sc.pp.log1p(adata, **kwargs)
    return adata


def get_uncorrected_expression(adata, **kwargs):
    return run_integration(adata, "uncorrected", **kwargs).expression()


@pytest.mark.parametrize("raw_is_logged", [True, False])
@pytest.mark.parametrize("layer", [None, "counts"])
def test_a_cut_counts_layer_takes_cells_totals_from_raw(raw_is_logged, layer):
    adata = simulate_adata()
    adata.layers["counts"] = adata.X.copy()
    adata.raw = log_normalize(simulate_adata()) if raw_is_logged else simulate_adata()
    actual = get_uncorrected_expression(log_normalize(adata)[:, 30:70].copy(), layer=layer)
    np.testing.assert_allclose(
        actual.X, get_uncorrected_expression(simulate_adata())[:, 30:70].X, atol=1e-4
    )


def test_removed_genes_do_not_come_back_through_raw():
    adata = simulate_adata()
    adata.raw = simulate_adata()
    filtered = log_normalize(adata)[:, 10:].copy()
    np.testing.assert_allclose(
        run_integration(filtered).embedding,
        run_integration(simulate_adata()[:, 10:].copy()).embedding,
        atol=1e-3,
    )


def test_layer_with_empty_batch_is_skipped_or_rejected():
    adata = simulate_adata()
    adata.layers["counts"] = sp.vstack([adata.X[:90], 0 * adata.X[90:]], "csr")
    log_normalize(adata)
    np.testing.assert_array_equal(
        run_integration(adata).embedding, run_integration(adata, layer="X").embedding
    )
    assert mnnlab.filter_cells(adata, min_genes=1).n_obs == 160
    with pytest.raises(mnnlab.InputError, match="empty for the batch 'batch 2'"):
        run_integration(adata, layer="counts")


def test_a_log_base_and_cells_that_sum_to_one():
    proportions = simulate_adata()
    sc.pp.normalize_total(proportions, target_sum=1)
    for adata in (log_normalize(simulate_adata(), 1e4, base=2), proportions):
        np.testing.assert_allclose(
            get_uncorrected_expression(adata).X,
            get_uncorrected_expression(simulate_adata()).X,
            atol=1e-4,
        )


def remove_ambient_counts(adata):
    adata.X.data *= np.random.default_rng(0).uniform(0.7, 1, adata.X.nnz).astype(np.float32)
    return adata


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "expected_type"),
    [
        (remove_ambient_counts, "counts"),
        (log_normalize, "log"),
        (lambda a: log_normalize(a)[:, :150].copy(), "log"),
        (lambda a: log_normalize(remove_ambient_counts(a)), "log"),
        (lambda a: log_normalize(remove_ambient_counts(a))[:, :300].copy(), "log"),
        (lambda a: sc.pp.log1p(a) or a, "log"),
    ],
)
def test_shallow_fractional_counts_are_told_from_logs(make, expected_type):
    adata = make(simulate_adata(200, 200, n_genes=900, depth=120))
    adata.uns.clear()
    assert (
        adata.X.max() < 25
        and f"X holds {expected_type}" in run_integration(adata, "uncorrected").notes[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("feature_type", ["Antibody Capture", "CRISPR Guide Capture", "Peaks"])
def test_other_features_are_not_genes_unless_there_is_nothing_else(feature_type, rng):
    extra_features = ad.AnnData(
        sp.csr_matrix(rng.poisson(90, (160, 15))), var={"var_names": list("abcdefghijklmno")}
    )
    both = ad.concat(
        [
            simulate_adata(),
            ad.AnnData(extra_features.X, simulate_adata().obs[[]], extra_features.var),
        ],
        axis="var",
        merge="first",
    )
    both.var["feature_types"] = ["Gene Expression"] * 120 + [feature_type] * 15
    np.testing.assert_allclose(
        run_integration(both).embedding, run_integration(simulate_adata()).embedding, atol=1e-4
    )
    assert mnnlab.quality(both).equals(mnnlab.quality(simulate_adata()))
    assert "a" not in set(mnnlab.find_markers(both, group_key="cell_type")["gene"])
    assert run_integration(both[:, 120:].copy()).embedding.shape == (160, 15)


@pytest.mark.parametrize(
    "name",
    [
        "MT-CO1",
        "mm10___mt-Nd1",
        "GRCh38_MT-ND4L",
        "mt:CoI",
        "MT.ND2",
        "COX1",
        "nduo-1",
        "ATMG00020",
        "ENSG00000198804.2",
        "ENSMUSG00000064351",
        "mine",
    ],
)
def test_mitochondrial_genes_under_other_names(name):
    adata = simulate_adata()
    nuclear_genes = [f"ENSG{n:011}" for n in range(116)] if "ENS" in name else adata.var_names[4:]
    adata.var_names = [name, "MT2A", "MTOR", "COX10", *nuclear_genes]
    actual = mnnlab.quality(adata, mito_genes=[name] if name == "mine" else None)["mito"]
    np.testing.assert_allclose(
        actual, 100 * adata.X[:, 0].toarray().ravel() / adata.X.sum(1).A1, rtol=1e-4
    )


def test_seuratdisks_raw_keeps_its_names(tmp_path):
    adata = simulate_adata()
    adata.raw = ad.AnnData(
        adata.X.copy(), var=pd.DataFrame({"_index": adata.var_names}, map(str, range(120)))
    )
    adata.X = sc.pp.scale(adata.X.toarray())
    assert get_uncorrected_expression(adata).var_names.equals(adata.var_names)
    mnnlab.write(adata, tmp_path / "a.h5ad")
    assert mnnlab.read(tmp_path / "a.h5ad").raw.var_names.equals(adata.var_names)


def test_placeholder_labels_are_missing():
    adata = simulate_adata()
    placeholders = pd.Series(["Unknown", "unassigned", "nan", "NA"] * 10, adata.obs_names[::4])
    adata.obs["worded"] = placeholders.reindex(adata.obs_names).fillna(
        adata.obs["cell_type"].astype(str)
    )
    adata.obs["blank"] = adata.obs["cell_type"].mask(adata.obs_names.isin(placeholders.index))
    worded, blank = (run_integration(adata, "smnnet", label_key=key) for key in ("worded", "blank"))
    np.testing.assert_array_equal(worded.embedding, blank.embedding)
    assert "40 cells called 'Unknown'" in " ".join(worded.notes)


def test_empty_droplets_get_the_threshold_that_removes_them():
    empty_droplets = simulate_adata(3000, depth=8)
    adata = ad.concat([simulate_adata(), empty_droplets], index_unique="-")
    with pytest.raises(mnnlab.InputError, match="'batch 1' looks unfiltered") as raised:
        run_integration(adata)
    min_counts = int(str(raised.value).split()[-1].rstrip("."))
    assert mnnlab.filter_cells(adata, min_counts=min_counts).n_obs == 160
    assert run_integration(simulate_adata(400, 400, depth=40)).embedding.shape[0] == 800


def test_value_type_can_be_stated():
    adata = simulate_adata()
    adata.X = adata.X.log1p()
    guessed = mnnlab.integrate(adata.copy(), batch_key="batch", method="uncorrected")
    stated = mnnlab.integrate(adata, batch_key="batch", method="uncorrected", layer="X:counts")
    assert "holds counts" in stated.notes[0] and "holds counts" not in guessed.notes[0]
    assert not np.allclose(guessed.embedding, stated.embedding, atol=0.1)
    with pytest.raises(mnnlab.InputError, match="Did you mean 'counts'"):
        mnnlab.integrate(adata, batch_key="batch", layer="X:count")

"""Every method on the matrices and designs that users really bring."""

from functools import cache

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp

import mnnlab
from tests.helpers import (
    CORRECTION_METHODS,
    QUICK_OPTIONS,
    compute_neighbor_purity,
    get_dense_values,
    run_integration,
    simulate_adata,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* names are not unique")
every_method = pytest.mark.parametrize("method", CORRECTION_METHODS)


def transform_x(transform):
    def apply_transform(adata):
        adata.X = transform(adata.X)
        return adata

    return apply_transform


def transform_obs(key, transform):
    def apply_transform(adata):
        adata.obs[key] = transform(adata.obs)
        return adata

    return apply_transform


def set_value(value, row=7, column=11):
    def transform_matrix(matrix):
        matrix = matrix.toarray()
        matrix[row, column] = value
        return matrix

    return transform_x(transform_matrix)


def log_normalize(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


def scale_genes(adata):
    adata.X = sc.pp.scale(log_normalize(adata).X.toarray())
    return adata


def move_counts_to_layer(adata):
    adata.layers["counts"] = adata.X.copy()
    return scale_genes(adata)


def move_counts_to_raw(adata):
    adata.raw = adata.copy()
    return scale_genes(adata)


def make_view(adata):
    return ad.concat([adata, adata], index_unique="-")[: adata.n_obs]


def duplicate_names(adata):
    adata.obs_names = ["cell"] * adata.n_obs
    adata.var_names = ["gene", "gene", *adata.var_names[2:]]
    return adata


def add_constant_genes(adata):
    return ad.AnnData(sp.hstack([adata.X, sp.csr_matrix((adata.n_obs, 30))], "csr"), adata.obs)


def split_entries(matrix):
    halves = np.stack([matrix.data // 2, matrix.data - matrix.data // 2], axis=1).ravel()
    return sp.csr_matrix((halves, matrix.indices.repeat(2), 2 * matrix.indptr), matrix.shape)


def widen_indptr(matrix):
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


def respell_labels(obs):
    respelled = obs["cell_type"].str.upper().str.replace(" ", "") + " "
    return obs["cell_type"].astype(str).where(obs["batch"] == "batch 1", respelled)


EQUIVALENT_INPUTS = {
    "dense": transform_x(lambda x: x.toarray()),
    "dense by column, float64": transform_x(lambda x: np.asfortranarray(x.toarray(), float)),
    "csc": transform_x(sp.csc_matrix),
    "sparse array": transform_x(sp.csr_array),
    "integers": transform_x(lambda x: x.astype(np.uint16)),
    "repeated entries": transform_x(split_entries),
    "64-bit pointers with 32-bit indices": transform_x(widen_indptr),
    "view": make_view,
    "counts in a layer": move_counts_to_layer,
    "counts in raw": move_counts_to_raw,
    "repeated names": duplicate_names,
    "constant genes": add_constant_genes,
    "integer batches": transform_obs("batch", lambda obs: 7 - obs["batch"].cat.codes),
    "boolean batches": transform_obs("batch", lambda obs: obs["batch"] == "batch 1"),
    "unused categories": transform_obs("batch", lambda obs: obs["batch"].cat.add_categories("a")),
    "labels in another case and spacing": transform_obs("cell_type", respell_labels),
}


def add_small_batch(size):
    return lambda _: simulate_adata(90, 70, size)


def set_composition(*composition):
    return lambda _: simulate_adata(*[70] * len(composition), composition=composition)


def duplicate_cells(adata):
    return ad.AnnData(
        adata.X[np.arange(adata.n_obs) // 10 * 10],
        adata.obs.iloc[np.arange(adata.n_obs) // 10 * 10],
    )


DEGENERATE_INPUTS = {
    "estimated counts": transform_x(
        lambda x: x.multiply(np.random.default_rng(0).uniform(0.8, 1.2, x.shape)).tocsr()
    ),
    "log-normalised": log_normalize,
    "scaled": scale_genes,
    "identical cells": duplicate_cells,
    "empty cells": set_value(0, [3, 100], slice(None)),
    "12 genes": lambda adata: adata[:, adata.var["marker_of"].notna()][:, :12].copy(),
    "interleaved batches": lambda adata: adata[
        np.argsort(np.arange(adata.n_obs) % 80, kind="stable")
    ].copy(),
    "a batch of 2": add_small_batch(2),
    "a batch of 31": add_small_batch(31),
    "a batch of 39": add_small_batch(39),
    "fewer anchors than any k": lambda _: simulate_adata(40, 12),
    "one shared type": set_composition((1, 1, 0), (0, 1, 1)),
    "overlap only through a third batch": set_composition((1, 0, 0), (0, 1, 0), (1, 1, 1)),
    "missing labels": transform_obs(
        "cell_type", lambda obs: obs["cell_type"].where(np.arange(len(obs)) % 3 > 0)
    ),
    "a batch without labels": lambda _: transform_obs(
        "cell_type", lambda obs: obs["cell_type"].where(obs["batch"] != "batch 3")
    )(simulate_adata(90, 70, 60)),
}


# Here several published methods merge unlike types, as the checks of a report would show.
UNSHARED_TYPES = {"one shared type", "overlap only through a third batch"}


def log_second_batch(adata):
    adata.X = sp.vstack([adata.X[:90], log_normalize(adata.copy()).X[90:]])
    return adata


INVALID_INPUTS = {
    "NaN": (set_value(np.nan), r"NaN at cell 'cell8' \(row 7\), gene 'Gene12'"),
    "infinity": (set_value(np.inf), r"inf at cell 'cell8'"),
    "a negative count": (set_value(-1), r"-1 at cell 'cell8'"),
    "all zero": (transform_x(lambda x: 0 * x), "nothing to embed"),
    "one batch already logged": (log_second_batch, "mixes counts in 'batch 1' with log-normalised"),
    "missing batches": (
        transform_obs("batch", lambda obs: obs["batch"].iloc[2:]),
        "2 cells have no batch",
    ),
    "barcodes as batches": (transform_obs("batch", lambda obs: obs.index), "looks like barcodes"),
    "a misspelt key": (
        lambda a: ad.AnnData(a.X, a.obs.rename(columns={"batch": "Batches"})),
        "Did you mean 'Batches'",
    ),
}


def compute_values(adata, method):
    """Integrate for a comparison of inputs, which does not need a network to converge."""
    options = {"epochs": 2} if "epochs" in QUICK_OPTIONS.get(method, {}) else {}
    return get_dense_values(run_integration(adata, method, **options))


@cache
def get_clean_result(method):
    return compute_values(simulate_adata(), method)


@pytest.mark.slow
@every_method
@pytest.mark.parametrize("case", EQUIVALENT_INPUTS)
def test_equivalent_input_gives_same_result(case, method):
    np.testing.assert_allclose(
        compute_values(EQUIVALENT_INPUTS[case](simulate_adata()), method),
        get_clean_result(method),
        atol=1e-4,
    )


@pytest.mark.slow
@every_method
@pytest.mark.parametrize("name", ["data.h5ad", "data.zarr"])
@pytest.mark.filterwarnings("ignore:.*zarr")
def test_backed_files_give_the_clean_result(name, method, tmp_path):
    getattr(simulate_adata(), f"write_{name[5:]}")(tmp_path / name)
    adata = mnnlab.read(tmp_path / name, backed=True)
    assert not sp.issparse(adata.X)
    np.testing.assert_allclose(compute_values(adata, method), get_clean_result(method), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [sp.csr_matrix, sp.csc_matrix, lambda x: x.toarray()])
def test_anndatas_own_backed_mode(layout, tmp_path):
    transform_x(layout)(simulate_adata()).write_h5ad(tmp_path / "data.h5ad")
    adata = ad.read_h5ad(tmp_path / "data.h5ad", backed="r")
    np.testing.assert_allclose(
        run_integration(adata).embedding, get_clean_result("mnnet"), atol=1e-4
    )
    assert 0 < mnnlab.filter_cells(adata, min_counts=2500).n_obs < adata.n_obs


@pytest.mark.slow
@every_method
@pytest.mark.parametrize("case", DEGENERATE_INPUTS)
def test_degenerate_input_is_corrected_or_warned_of(case, method):
    adata = DEGENERATE_INPUTS[case](simulate_adata())
    few_steps = method == "scgen" and adata.n_obs < 100
    result = run_integration(adata, method, **{"epochs": 100} if few_steps else {})
    values = get_dense_values(result)
    batches = adata.obs["batch"]
    assert len(values) == adata.n_obs and np.isfinite(values).all()
    if case not in UNSHARED_TYPES or method in ("mnnet", "smnnet", "ismnn"):
        is_labelled = adata.obs["cell_type"].notna().to_numpy()
        types = adata.obs["cell_type"].cat.add_categories("none").fillna("none")
        chance = (types.value_counts(normalize=True) ** 2).sum()
        assert compute_neighbor_purity(result, types)[is_labelled].mean() > chance + 0.1
    if result.has_expression:
        assert np.isfinite(result.expression().X).all()
    if result.embedding is not None:
        after, before = (
            r.expression().X if result.has_expression else r.embedding
            for r in (result, run_integration(adata, "uncorrected"))
        )
        unmoved = [
            b
            for b in batches.unique()
            if np.allclose(after[batches == b], before[batches == b], atol=1e-4)
        ]
        unexplained = [
            b for b in unmoved if not any(b in text or "All" in text for text in result.cautions)
        ]
        assert len(unexplained) <= 1  # a reference stays where it is


@pytest.mark.slow
@every_method
@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_raises_with_cause(case, method):
    make, message = INVALID_INPUTS[case]
    adata = make(simulate_adata())
    with pytest.raises(mnnlab.InputError, match=message):
        run_integration(adata, method)
    assert not adata.obsm and "mnnlab" not in adata.uns


@pytest.mark.slow
@every_method
def test_no_shared_type(method):
    adata = simulate_adata(70, 70, n_types=4, composition=((1, 1, 0, 0), (0, 0, 1, 1)))
    if mnnlab.METHODS[method].supervised and method != "smnnet":
        with pytest.raises(mnnlab.InputError, match="occurs in two batches"):
            run_integration(adata, method)
    else:
        assert np.isfinite(get_dense_values(run_integration(adata, method))).all()


@pytest.mark.slow
@every_method
def test_several_batch_columns_act_as_their_combination(method):
    adata = simulate_adata(60, 50, 40, 30)
    expected = get_dense_values(run_integration(adata, method))
    codes = adata.obs["batch"].cat.codes
    adata.obs = adata.obs.assign(site=codes // 2, day=codes % 2)
    np.testing.assert_array_equal(
        get_dense_values(run_integration(adata, method, batch_key=["site", "day"])), expected
    )


@pytest.mark.parametrize("method", ["seurat", "ismnn", "mmd_resnet"])
def test_a_batch_too_small_to_correct_raises_a_warning(method):
    with pytest.warns(mnnlab.MnnlabWarning, match="'batch 3' left uncorrected"):
        options = {"epochs": 2} if method == "mmd_resnet" else {}
        mnnlab.integrate(
            simulate_adata(90, 70, 2),
            batch_key="batch",
            label_key="cell_type",
            method=method,
            **options,
        )


def scale_without_centering(adata):
    sc.pp.scale(log_normalize(adata), zero_center=False)
    return adata


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "expected_note"),
    [
        (DEGENERATE_INPUTS["estimated counts"], "X holds counts"),
        (log_normalize, "X holds log-normalised"),
        (transform_x(lambda x: np.log2(x.toarray() // 12 + 1)), "X holds log-normalised"),
        (scale_genes, "X holds scaled"),
        (scale_without_centering, "X holds scaled"),
        (move_counts_to_raw, "raw.X holds counts"),
        (DEGENERATE_INPUTS["empty cells"], "2 cells are empty"),
        (EQUIVALENT_INPUTS["labels in another case and spacing"], "were taken as one type"),
    ],
)
def test_notes_describe_the_input(make, expected_note):
    assert expected_note in " ".join(run_integration(make(simulate_adata()), "smnnet").notes)


def test_log_normalised_input_is_not_normalised_again():
    from_logs, from_counts = (
        run_integration(a, "uncorrected").expression().X
        for a in (log_normalize(simulate_adata()), simulate_adata())
    )
    np.testing.assert_allclose(from_logs, from_counts, atol=1e-5)


def test_labels_that_one_batch_tells_apart_by_case_stay_apart():
    adata = simulate_adata()
    adata.obs["cell_type"] = pd.Series(["cDC", "CDC", "T"]).to_numpy()[
        adata.obs["cell_type"].cat.codes
    ]
    assert set(mnnlab.count_pairs(run_integration(adata, "smnnet"), group_key="cell_type")) == {
        "cDC",
        "CDC",
        "T",
    }

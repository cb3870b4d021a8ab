"""Data that is too large to load gives the results that it would in memory."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mnnlab
from mnnlab.data import backed
from mnnlab.data.backed import list_backed_matrices
from mnnlab.explorer.export import write_code, write_data
from mnnlab.preprocess import preprocessor
from mnnlab.study.settings import MethodVariant
from tests.helpers import run_integration, run_template, simulate_adata

pytestmark = pytest.mark.filterwarnings("ignore:.*zarr")


@pytest.fixture(params=["csr.h5ad", "dense.h5ad", "csr.zarr", "dense.zarr"])
def save_adata(request, tmp_path):
    def write_file(adata):
        adata = adata.copy()
        path = tmp_path / request.param
        if path.stem == "dense":
            adata.X = adata.X.toarray()
        if path.suffix == ".h5ad":
            path.unlink(missing_ok=True)  # HDF5 will not overwrite a file that is open
        getattr(adata, f"write_{path.suffix[1:]}")(path)
        return path

    return write_file


@pytest.fixture
def low_memory(monkeypatch):
    for module in ("mnnlab.io.read", "mnnlab.preprocess.qc"):
        monkeypatch.setattr(f"{module}.has_memory_headroom", lambda _: False)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [[0, 1, 2], [3, 5, 9], [2, 150], [159], []])
def test_rows_are_read_whether_close_or_far_apart(save_adata, rows):
    adata = simulate_adata()
    rows = np.array(rows, dtype=int)
    actual = backed.read_rows(mnnlab.read(save_adata(adata), backed=True).X, rows)
    np.testing.assert_array_equal(actual.toarray(), adata.X[rows].toarray())


@pytest.mark.slow
def test_filtering_leaves_large_matrices_on_disk(save_adata, low_memory):
    adata = simulate_adata()
    adata.layers["doubled"] = 2 * adata.X
    adata.raw = adata.copy()
    adata.obsm["X_own"] = np.arange(320.0).reshape(-1, 2)
    on_disk = mnnlab.read(save_adata(adata), backed=True)
    for thresholds in ({"min_counts": 2200}, {"max_counts": 4000}):
        n_before = adata.n_obs
        on_disk, adata = (mnnlab.filter_cells(data, **thresholds) for data in (on_disk, adata))
        assert adata.n_obs < n_before

    assert len(list_backed_matrices(on_disk)) == 3
    assert list(on_disk.obs_names) == list(adata.obs_names)
    np.testing.assert_array_equal(on_disk.obsm["X_own"], adata.obsm["X_own"])
    np.testing.assert_array_equal(
        on_disk.raw.X[[7, 2], 3:9].toarray(), adata.X[[7, 2], 3:9].toarray()
    )
    loaded = on_disk[5:40].to_memory()
    assert sp.issparse(loaded.X) and (loaded.layers["doubled"] != 2 * adata.X[5:40]).nnz == 0
    np.testing.assert_allclose(
        run_integration(on_disk).embedding, run_integration(adata).embedding, atol=1e-4
    )
    pd.testing.assert_frame_equal(
        *(mnnlab.find_markers(data, group_key="cell_type") for data in (on_disk, adata))
    )


@pytest.mark.slow
def test_a_report_and_the_explorer_leave_a_large_file_on_disk(save_adata, low_memory):
    path = save_adata(simulate_adata())
    variables, _ = run_template("method", data=path, qc={"min_counts": 2200}, trials=False)
    assert (
        list_backed_matrices(variables["adata"])
        and variables["adata"].n_obs == variables["quality"].passed.sum() < 160
    )
    assert list_backed_matrices(mnnlab.explore(path).state.source.adata)


@pytest.mark.slow
def test_the_explorer_exports_and_saves_data_that_is_on_disk(save_adata, low_memory, tmp_path):
    path = save_adata(simulate_adata())
    by_path, by_object = (mnnlab.explore(data) for data in (path, mnnlab.read(path, backed=True)))
    for explorer in (by_path, by_object):
        explorer.state.run_variant(MethodVariant("mnnet", {}))
    assert "backed=True" in write_code(by_path.state, tmp_path).read_text()
    write_code(by_object.state, tmp_path / "copied")
    for file in (tmp_path / "copied" / "data.h5ad", write_data(by_path.state, tmp_path)):
        assert mnnlab.read(file).X.sum() == simulate_adata().X.sum()


@pytest.mark.slow
def test_preprocessing_is_reused_until_the_file_changes(save_adata, monkeypatch):
    adata = simulate_adata()
    passes = []
    compute_gene_moments = preprocessor.compute_gene_moments
    monkeypatch.setattr(
        preprocessor,
        "compute_gene_moments",
        lambda *a: passes.append(1) or compute_gene_moments(*a),
    )
    backed = mnnlab.read(save_adata(adata), backed=True)
    run_integration(backed, "uncorrected")
    run_integration(backed)
    assert len(passes) == 1

    adata.X.data[::3] += 5
    rewritten = mnnlab.read(save_adata(adata), backed=True)
    rewritten.uns = backed.uns
    rewritten.obsm = dict(backed.obsm)
    changed = run_integration(rewritten, "uncorrected").embedding
    np.testing.assert_allclose(changed, run_integration(adata, "uncorrected").embedding, atol=1e-4)


def test_a_file_that_is_open_for_writing_is_read_afresh(tmp_path):
    simulate_adata().write_h5ad(tmp_path / "data.h5ad")
    adata = ad.read_h5ad(tmp_path / "data.h5ad", backed="r+")
    first = run_integration(adata, "uncorrected").embedding
    adata.X.group["data"][:500] = 40
    assert not np.allclose(run_integration(adata, "uncorrected").embedding, first, atol=0.01)


@pytest.mark.slow
def test_relative_path_survives_a_change_of_directory(save_adata, monkeypatch):
    path = save_adata(simulate_adata())
    monkeypatch.chdir(path.parent)
    adata = mnnlab.read(path.name, backed=True)
    monkeypatch.chdir(path.parents[1])
    expected = run_integration(simulate_adata(), "uncorrected").embedding
    np.testing.assert_allclose(run_integration(adata, "uncorrected").embedding, expected, atol=1e-4)

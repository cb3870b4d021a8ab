"""Each public call that changes an AnnData is recorded in it."""

import anndata as ad
import numpy as np
import pytest

import mnnlab
from mnnlab.data.history import HISTORY_KEY
from mnnlab.data.redaction import strip_directories
from tests.helpers import FIXTURES, run_integration, simulate_adata


def test_get_history_lists_resolved_arguments_and_cell_counts():
    adata = simulate_adata()
    filtered = mnnlab.filter_cells(adata, min_counts=2200)
    mnnlab.integrate(filtered, batch_key="batch", k=10, rng=np.random.default_rng(1))
    mnnlab.cluster(filtered)
    history = mnnlab.get_history(filtered).set_index("name")
    assert history.index.tolist() == ["filter_cells", "integrate", "cluster"]
    assert history["cells_before"].tolist() == [160, filtered.n_obs, filtered.n_obs]
    assert (history["cells_after"] == filtered.n_obs).all() and filtered.n_obs < 160
    arguments = history.loc["integrate", "arguments"]
    assert arguments["k"] == 10 and arguments["n_pcs"] == 50
    assert arguments["rng"] == mnnlab.Result(filtered).parameters["rng"]
    assert history.loc["cluster", "arguments"]["key"] == "X_mnnet"
    assert history.loc["cluster", "versions"]["mnnlab"] == mnnlab.__version__
    assert mnnlab.get_history(adata).empty


def test_failed_and_read_only_calls_are_not_recorded():
    adata = run_integration(simulate_adata(), "uncorrected").adata
    with pytest.raises(mnnlab.InputError):
        mnnlab.cluster(adata, resolution=0)
    mnnlab.find_markers(adata, group_key="cell_type")
    assert mnnlab.get_history(adata)["name"].tolist() == ["integrate"]


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("name", ["saved.h5ad", "saved.zarr"])
def test_history_survives_saving(name, tmp_path):
    adata = mnnlab.filter_cells(simulate_adata(), min_counts=2200)
    mnnlab.write(adata, tmp_path / name)
    assert mnnlab.get_history(mnnlab.read(tmp_path / name)).equals(mnnlab.get_history(adata))


def test_joining_files_starts_a_history_without_directories(tmp_path):
    for name in ("a", "b"):
        adata = mnnlab.filter_cells(simulate_adata(40, rng=ord(name)), min_counts=1)
        adata.obs = adata.obs[[]].set_axis(name + adata.obs_names)
        mnnlab.write(adata, tmp_path / f"{name}.h5ad")
    joined = mnnlab.read([str(tmp_path / "a.h5ad"), tmp_path / "b.h5ad"])
    (step,) = mnnlab.get_history(joined).itertuples()
    assert step.arguments["path"] == ["a.h5ad", "b.h5ad"]
    assert step.cells_after == 80
    assert tmp_path.name not in joined.uns[HISTORY_KEY]


def test_strip_directories_reduces_only_paths(tmp_path):
    settings = {"data": (str(tmp_path), tmp_path / "absent.h5ad"), "label": "CD4/CD8"}
    expected = {"data": [tmp_path.name, "absent.h5ad"], "label": "CD4/CD8"}
    assert strip_directories(settings) == expected
    assert strip_directories(["runs/*.h5ad", None], is_path=True) == ["*.h5ad", None]
    assert strip_directories({"T": ["CD4/CD8"]}, is_path=True) == {"T": ["CD4/CD8"]}


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_earlier_formats_have_an_empty_history(version):
    paths = list((FIXTURES / f"version_{version}").rglob("*.h5ad"))
    assert paths
    for path in paths:
        assert mnnlab.get_history(mnnlab.read(path)).empty
        assert HISTORY_KEY not in ad.read_h5ad(path).uns

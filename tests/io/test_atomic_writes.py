"""Writes lose no data: over an open input, to an invalid path, or when the process is killed."""

import os
import subprocess
import sys
from compression import gzip, zstd
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mnnlab
from mnnlab.data import backed
from mnnlab.io import temporary_files
from tests.helpers import FIXTURES, run_integration, simulate_adata

LAYOUTS = {"csr": sp.csr_matrix, "csc": sp.csc_matrix, "dense": lambda x: x.toarray()}
STORE_SUFFIXES = pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(backed, "_BLOCK_VALUES", 7000)  # three blocks a matrix


def simulate_with_layer_and_raw(layout="csr"):
    adata = simulate_adata()
    adata.X = LAYOUTS[layout](adata.X)
    adata.layers["exact"] = adata.X.astype(np.float64) / 3
    adata.raw = adata.copy()
    return adata[:, 10:].copy()


def assert_same_values(actual, expected):
    for actual_matrix, expected_matrix in (
        (actual.X, expected.X),
        (actual.layers["exact"], expected.layers["exact"]),
        (actual.raw.X, expected.raw.X),
    ):
        assert (sp.csr_array(actual_matrix[:]) != sp.csr_array(expected_matrix)).nnz == 0
    assert list(actual.raw.var_names) == list(expected.raw.var_names)
    assert list(actual.obs_names) == list(expected.obs_names)


@pytest.mark.slow
@STORE_SUFFIXES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_write_replaces_the_file_of_backed_data_twice(tmp_path, suffix, layout):
    original = simulate_with_layer_and_raw(layout)
    path = tmp_path / f"cells{suffix}"
    mnnlab.write(original, path)
    adata = mnnlab.read(path, backed=True)
    result = run_integration(adata, "uncorrected")  # it stores the fewest arrays
    other_format_path = tmp_path / ("other.zarr" if suffix == ".h5ad" else "other.h5ad")
    for target in (path, path, other_format_path):
        mnnlab.write(adata, target)
        saved = (ad.read_zarr if target.is_dir() else ad.read_h5ad)(target)
        assert_same_values(saved, original)
        np.testing.assert_array_equal(mnnlab.Result(saved).embedding, result.embedding)
    assert set(tmp_path.iterdir()) == {path, other_format_path}


@pytest.mark.slow
@STORE_SUFFIXES
@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_write_replaces_the_file_of_filtered_backed_data(tmp_path, monkeypatch, suffix, layout):
    monkeypatch.setattr("mnnlab.preprocess.qc.has_memory_headroom", lambda _: False)
    original = simulate_with_layer_and_raw(layout)
    path = tmp_path / f"cells{suffix}"
    mnnlab.write(original, path)
    unfiltered = mnnlab.read(path, backed=True)
    filtered = mnnlab.filter_cells(unfiltered, min_counts=2200)
    for _ in range(2):
        mnnlab.write(filtered, path)
        assert_same_values(mnnlab.read(path), original[filtered.obs_names].copy())
    assert filtered.n_obs < unfiltered.n_obs
    assert_same_values(unfiltered, original)


def test_write_supports_the_backed_mode_of_anndata(tmp_path):
    original = simulate_with_layer_and_raw()
    path = tmp_path / "cells.h5ad"
    original.write_h5ad(path)
    mnnlab.write(ad.read_h5ad(path, backed="r"), path)
    assert_same_values(mnnlab.read(path), original)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_write_zarr_of_anndata_can_replace_a_backed_store(tmp_path, layout):
    original = simulate_with_layer_and_raw(layout)
    path = tmp_path / "cells.zarr"
    mnnlab.write(original, path)
    mnnlab.read(path, backed=True).write_zarr(path)
    assert_same_values(ad.read_zarr(path), original)


def test_write_does_not_replace_an_open_store_without_hard_links(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    original = simulate_with_layer_and_raw()
    path = tmp_path / "cells.zarr"
    mnnlab.write(original, path)
    monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    adata = mnnlab.read(path, backed=True)
    with pytest.raises(mnnlab.InputError, match="still being read"):
        mnnlab.write(adata, path)
    assert_same_values(adata, original)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a.rds", "a.loom", "a.xlsx", "a.h5ad.gz", "a"])
def test_write_rejects_an_unsupported_format(tmp_path, name):
    for data, suggested_suffix in ((simulate_adata(), ".zarr"), (pd.DataFrame({"a": [1]}), ".csv")):
        with pytest.raises(mnnlab.InputError, match=f"End the name in .*{suggested_suffix}"):
            mnnlab.write(data, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_write_does_not_replace_a_directory_of_other_files(tmp_path):
    (tmp_path / "a.zarr").mkdir()
    user_file = tmp_path / "a.zarr" / "notes.txt"
    user_file.touch()
    with pytest.raises(mnnlab.InputError, match="holds something else"):
        mnnlab.write(simulate_adata(), user_file.parent)
    assert user_file.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
def test_write_preserves_permissions_and_symbolic_links(tmp_path):
    target = tmp_path / "real.h5ad"
    target.touch(0o600)
    link = tmp_path / "link.h5ad"
    link.symlink_to(target)
    mnnlab.write(simulate_adata(), link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert mnnlab.read(target).n_obs == 160


KILLED_WHILE_WRITING = """
import os, sys, mnnlab, mnnlab.io.store
mnnlab.io.store._copy_matrix = lambda *_: os._exit(9)
mnnlab.write(mnnlab.read(sys.argv[1], backed=True), sys.argv[1])
"""


@pytest.mark.slow
@STORE_SUFFIXES
def test_killed_write_leaves_the_old_file_and_the_next_write_cleans_up(tmp_path, suffix):
    original = simulate_with_layer_and_raw()
    path = tmp_path / f"cells{suffix}"
    mnnlab.write(original, path)
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, path]).returncode == 9
    assert len(list(tmp_path.iterdir())) == 2
    assert_same_values(mnnlab.read(path), original)
    live_temporary_path = temporary_files.make_temporary_path(tmp_path)
    live_temporary_path.touch()
    mnnlab.write(original, path)
    assert set(tmp_path.iterdir()) == {path, live_temporary_path}


KILLED_WHILE_COMPARING = """
import os, signal, mnnlab
from mnnlab.conditions import group_tests
from mnnlab.io import temporary_files
temporary_files.get_process_directory()
group_tests.find_ambient_sources = lambda *_: os.killpg(0, signal.SIGKILL)
adata = mnnlab.datasets.simulate_conditions(3, 60)[:, :100].copy()
keys = {"sample_key": "sample", "condition_key": "condition", "group_key": "cell_type"}
mnnlab.compare_conditions(adata, **keys)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_killed_run_leaves_no_shared_memory_and_its_directory_is_removed(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", KILLED_WHILE_COMPARING]
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    process.wait()
    assert process.returncode == -9
    assert list(tmp_path.glob(".*"))
    temporary_files.remove_orphaned_files(tmp_path)
    assert not [*Path("/dev/shm").glob(f"*-{process.pid}-*"), *tmp_path.glob(".*")]


def test_read_accepts_rds_compressed_with_zstd(tmp_path):
    source = FIXTURES / "seurat5.rds"
    path = tmp_path / "packed.rds"
    path.write_bytes(zstd.compress(gzip.decompress(source.read_bytes())))
    pd.testing.assert_frame_equal(mnnlab.read(path).to_df(), mnnlab.read(source).to_df())

"""The parallel reader of HDF5 vectors, against h5py and anndata."""

import sys

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import mnnlab
from mnnlab.io import hdf5_arrays

VALUES = np.arange(1003) * 7919


@pytest.fixture(autouse=True)
def use_small_tasks(monkeypatch):
    monkeypatch.setattr(hdf5_arrays, "_BYTES_PER_TASK", 1000)


@pytest.mark.parametrize("dtype", ["<f4", "<i8", ">i4"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (100,)},
        {"chunks": (100,), "compression": "gzip"},
        {"chunks": (400,), "compression": "gzip", "shuffle": True},
    ],
)
def test_read_vector_reads_common_layouts_without_h5py_or_torch(
    tmp_path, monkeypatch, options, dtype
):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=VALUES, dtype=dtype, **options)
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    monkeypatch.setitem(sys.modules, "torch", None)
    with h5py.File(tmp_path / "a.h5") as file:
        actual = hdf5_arrays.read_vector(file["a"])
    np.testing.assert_array_equal(actual, VALUES.astype(dtype), strict=True)


def test_read_vector_leaves_other_layouts_to_h5py(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("lzf", data=VALUES, compression="lzf")
        file.create_dataset("checksum", data=VALUES, compression="gzip", fletcher32=True)
        file.create_dataset("unwritten", (1000,), "i8", fillvalue=3)
        file.create_dataset("partial", (1000,), "i8", chunks=(100,), fillvalue=3)[:150] = 1
        unfiltered = file.create_dataset("unfiltered", (1003,), "i8", chunks=(1003,), compression=4)
        unfiltered.id.write_direct_chunk((0,), VALUES.tobytes(), filter_mask=1)
    with h5py.File(tmp_path / "a.h5") as file:
        for dataset in file.values():
            np.testing.assert_array_equal(hdf5_arrays.read_vector(dataset), dataset[()])


@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
def test_read_returns_the_matrices_that_anndata_does(tmp_path, rng, sparse_format):
    counts = sp.csr_matrix(rng.poisson(1, (40, 30)).astype(np.float32)).asformat(sparse_format)
    adata = ad.AnnData(counts, layers={"doubled": 2 * counts})
    adata.raw = ad.AnnData(3 * counts)
    adata.write_h5ad(tmp_path / "a.h5ad", compression="gzip")
    actual = mnnlab.read(tmp_path / "a.h5ad")
    for factor, matrix in enumerate([actual.X, actual.layers["doubled"], actual.raw.X], 1):
        assert type(matrix) is type(counts)
        np.testing.assert_array_equal(matrix.toarray(), factor * counts.toarray())


def test_read_reports_a_damaged_chunk(tmp_path, rng):
    path = tmp_path / "a.h5ad"
    ad.AnnData(sp.csr_matrix(rng.poisson(1.0, (40, 30)))).write_h5ad(path, compression="gzip")
    with h5py.File(path) as file:
        byte_offset = file["X/data"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(byte_offset + 10)
        file.write(bytes(8))
    with pytest.raises(mnnlab.InputError, match=r"Cannot read a\.h5ad"):
        mnnlab.read(path)

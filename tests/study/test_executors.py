"""Dask workers, and output directories on file systems without locks."""

import errno
import json
import os
import sys
from pathlib import Path

import h5py
import nbformat
import pytest
from distributed import LocalCluster

import mnnlab
from mnnlab.io.cache import load_or_compute
from mnnlab.study import launcher, plan
from mnnlab.study.lock import lock_output_directory
from tests.helpers import simulate_adata

pytestmark = pytest.mark.slow

PARAMETER_NAMES = ["data", "batch_key", "method", "gene_sets", "genes_in", "out"]
PROBE_CELL = """
import json, pathlib, torch
probe = {"threads": torch.get_num_threads(), "sets": pathlib.Path(gene_sets).read_text()}
pathlib.Path(out, "probe.json").write_text(json.dumps(probe))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scheduler():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, **options) as cluster:
        yield cluster.scheduler_address


def test_dask_executor_reads_data_on_workers_and_uses_their_cores(scheduler, monkeypatch):
    adata = simulate_adata()
    for batch, cells in adata.obs.groupby("batch", observed=True).groups.items():
        adata[cells].to_df().to_csv(f"{batch}.csv")
    gmt_text = "\t".join(["a set", "", *adata.var_names[:20]])
    Path("sets.gmt").write_text(gmt_text)
    fetched_libraries = []

    def fetch_library(name):
        fetched_libraries.append(name)
        return "sets.gmt"

    monkeypatch.setattr(plan, "resolve_gene_set_file", fetch_library)
    monkeypatch.setattr(plan, "read", lambda *_, **__: pytest.fail("the client read the data"))
    parameters = "".join(f"{name} = None\n" for name in PARAMETER_NAMES)
    cells = [
        nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(PROBE_CELL),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "custom.ipynb")

    settings = {"template": "custom.ipynb", "gene_sets": "A_Library", "genes_in": "columns"}
    paths = sorted(Path().glob("*.csv"))
    mnnlab.report(paths, batch_key="batch", join=True, scheduler=scheduler, **settings)
    (probe_path,) = Path("reports").rglob("probe.json")
    expected = {"threads": launcher.THREADS_PER_KERNEL, "sets": gmt_text}
    assert json.loads(probe_path.read_text()) == expected
    assert fetched_libraries == ["A_Library"]


def test_dask_executor_propagates_input_errors(scheduler):
    simulate_adata().write_h5ad("data.h5ad")
    with pytest.raises(mnnlab.InputError, match=r"^data: .*'bach'"):
        mnnlab.report("data.h5ad", batch_key="bach", scheduler=scheduler)
    assert not Path("reports/data").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")
@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_lock_output_directory_excludes_runs_without_flock(error_code, monkeypatch, tmp_path):
    def raise_os_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    with lock_output_directory(tmp_path):  # an earlier run, from a machine with locks
        pass
    monkeypatch.setattr("fcntl.flock", raise_os_error)
    for _ in range(2):
        with lock_output_directory(tmp_path), pytest.raises(mnnlab.InputError, match="Another run"):
            lock_output_directory(tmp_path)
        assert load_or_compute(tmp_path, lambda: {"x": 1}, "inputs") == {"x": 1}

    monkeypatch.setattr(h5py, "File", raise_os_error)
    with pytest.raises(mnnlab.InputError, match="HDF5_USE_FILE_LOCKING=FALSE"):
        lock_output_directory(tmp_path)

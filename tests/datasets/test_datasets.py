"""The simulators, and the download of public data sets."""

import socket
from urllib.error import HTTPError
from urllib.parse import urlparse
from urllib.request import urlopen

import numpy as np
import pytest

import mnnlab
from mnnlab.datasets import public
from mnnlab.markers.enrichment import LIBRARY_URL
from tests.helpers import simulate_adata

HDF5_SIGNATURE = b"\x89HDF"
PORTS = {"ftp": 21, "https": 443}


def test_simulate_counts_matches_true_expression():
    adata = simulate_adata(3000, batch_effect=0)
    type_totals = adata.to_df().groupby(adata.obs["cell_type"], observed=True).sum().T
    expected = adata.varm["true_expression"]
    np.testing.assert_allclose(type_totals / type_totals.sum() * 1e4, expected, rtol=0.2, atol=2)
    assert (expected.nunique(axis=1) == 1).mean() > 0.6
    marked_types = adata.var["marker_of"].dropna()
    assert (expected.idxmax(axis=1)[marked_types.index] == marked_types.astype(str)).all()


def test_simulate_gaussian_has_rank_three_and_batch_shift():
    values = mnnlab.datasets.simulate_gaussian((300, 300), n_genes=100, composition=(1, 1, 1)).X
    singular_values = np.linalg.svd(values - values.mean(axis=0), compute_uv=False)
    assert singular_values[2] > 5 * singular_values[3]
    assert np.abs(values[:300].mean(axis=0) - values[300:].mean(axis=0)).mean() > 3


@pytest.mark.slow
def test_pancreas_downloads_once(server):
    served_directory, base_url, requests = server
    adata = simulate_adata()
    adata.obs.columns = ["tech", "celltype"]
    adata.layers["counts"] = adata.X
    adata.X = adata.X.log1p()
    adata.write_h5ad(served_directory / "pancreas")
    for _ in range(2):
        actual = mnnlab.datasets.pancreas(f"{base_url}/pancreas")
    assert len(requests) == 1
    assert (actual.X != simulate_adata().X).nnz == 0
    assert actual.obs["batch"].nunique() == 2


@pytest.mark.slow
def test_pbmc_drops_cells_without_annotation(server):
    served_directory, base_url, _ = server
    adata = simulate_adata()
    adata.obs["Cell type"] = ["nan"] * 10 + adata.obs.pop("cell_type").tolist()[10:]
    adata.write_h5ad(served_directory / "pbmc")
    actual = mnnlab.datasets.pbmc(f"{base_url}/pbmc")
    assert actual.obs["cell_type"].value_counts().sum() == 150


@pytest.mark.slow
def test_pbmc_explains_failed_download_and_caches_nothing(server, tmp_path):
    served_directory, base_url, _ = server
    with pytest.raises(mnnlab.MnnlabError, match="Could not download"):
        mnnlab.datasets.pbmc(f"{base_url}/page")
    (served_directory / "page").write_text("<html>")
    with pytest.raises(mnnlab.InputError, match="did not return"):
        mnnlab.datasets.pbmc(f"{base_url}/page")
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.slow
def test_pbmc_keeps_unreadable_file_in_cache(server, tmp_path, monkeypatch):
    _, base_url, _ = server
    monkeypatch.setenv("MNNLAB_CACHE", str(tmp_path))
    path = tmp_path / "pbmc_3p_5p.h5ad"
    path.write_text("saved by the user")
    with pytest.raises(mnnlab.InputError, match=r"pbmc_3p_5p\.h5ad"):
        mnnlab.datasets.pbmc(f"{base_url}/pbmc")
    assert path.exists()


@pytest.mark.parametrize(
    ("url", "expected_bytes"),
    [
        (public.PANCREAS_URL, HDF5_SIGNATURE),
        (public.PBMC_URL, HDF5_SIGNATURE),
        (LIBRARY_URL.format(name="GO_Biological_Process_2023"), b"(GO:"),
    ],
    ids=["figshare", "sanger", "enrichr"],
)
def test_real_hosts_serve_expected_file(url, expected_bytes):
    parsed_url = urlparse(url)
    try:
        socket.create_connection((parsed_url.hostname, PORTS[parsed_url.scheme]), timeout=3).close()
        stream = urlopen(url, timeout=30)
    except HTTPError:
        raise
    except OSError:
        pytest.skip(f"{parsed_url.hostname} cannot be reached")
    with stream:
        assert expected_bytes in stream.read(500)

import numpy as np
import pandas as pd
import pytest

import mnnlab
from tests.viewer.helpers import list_titles, make_adata, read_payload, unpack_strings

KEYS = {"group_key": "cell_type", "sample_key": "sample"}


@pytest.mark.slow
def test_write_viewer_includes_only_named_columns(tmp_path):
    adata = make_adata()
    adata.obs["mnnlab_cluster"] = adata.obs["cell_type"]
    viewer = mnnlab.write_viewer(adata, tmp_path / "viewer.html", columns="score", **KEYS)
    titles = list_titles(read_payload(viewer)["cells"]["columns"])
    assert titles == ["cell_type", "sample", "score", "cluster", "Genes detected", "Total counts"]
    page = viewer.path.read_text(encoding="utf-8")
    assert "Jane Doe" not in page
    assert "expression values of single cells" in page


@pytest.mark.slow
def test_write_viewer_adds_baseline_and_columns_of_run(tmp_path):
    adata = mnnlab.datasets.simulate_counts((60, 60), n_genes=200)
    adata.obs["earlier_batch"] = adata.obs["batch"]
    adata.obsm["X_other"] = adata.X[:, :5].toarray()
    mnnlab.integrate(adata, batch_key="earlier_batch", method="obsm:X_other")
    mnnlab.integrate(adata, batch_key="batch", method="obsm:X_other", key_added="X_latest")
    mnnlab.cluster(adata)
    viewer = mnnlab.write_viewer(adata, tmp_path / "v.html", key=["X_latest", "X_uncorrected"])
    cells = read_payload(viewer)["cells"]
    assert list_titles(cells["umaps"]) == ["uncorrected", "latest"]
    assert list_titles(cells["columns"])[:3] == ["leiden", "batch", "Genes detected"]
    assert "X_uncorrected" not in adata.obsm


@pytest.mark.slow
def test_write_viewer_limits_size_and_keeps_rare_type(tmp_path):
    adata = make_adata(n_cells=6000, n_genes=2000, n_samples=900, density=0.2)
    rng = np.random.default_rng(0)
    contrasts = pd.MultiIndex.from_product(
        [list(map(str, range(40))), adata.var_names], names=["group", "gene"]
    )
    p_values = rng.random(len(contrasts))
    tests = contrasts.to_frame(index=False).assign(
        versus="rest",
        log2_fold_change=rng.normal(size=len(contrasts)),
        p=p_values,
        p_adjusted=p_values,
        significant=p_values < 0.01,
    )
    viewer = mnnlab.write_viewer(adata, tmp_path / "v.html", tests=tests, max_megabytes=6, **KEYS)
    payload = read_payload(viewer)
    assert 5.8e6 < viewer.path.stat().st_size <= 6e6
    assert unpack_strings(payload["genes"]["gene"]) == adata.var_names.tolist()
    assert payload["tests"]["omittedCount"] > 0
    by_sample = payload["summaries"][-1]
    assert by_sample["pooledCount"] > 0
    assert sum(row["cells"] for row in by_sample["rows"]) == adata.n_obs
    assert viewer.n_expression_cells < adata.n_obs / 3
    names = unpack_strings(payload["cells"]["names"])[: viewer.n_expression_cells]
    assert set(adata.obs_names[adata.obs["cell_type"] == "rare"]) <= set(names)


@pytest.mark.slow
def test_write_viewer_gives_same_file_for_backed_data(tmp_path):
    adata = make_adata()
    mnnlab.write(adata, tmp_path / "cells.h5ad")
    backed = mnnlab.read(tmp_path / "cells.h5ad", backed=True)
    expected = read_payload(mnnlab.write_viewer(adata, tmp_path / "memory.html", **KEYS))
    assert read_payload(mnnlab.write_viewer(backed, tmp_path / "backed.html", **KEYS)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "cells.h5ad"}, "not an HTML file"),
        ({"max_megabytes": 1}, "from 6 to 500"),
        ({"max_megabytes": "25"}, "from 6 to 500"),
        ({"group_key": "celltype"}, "group_key must name a column.*'cell_type'"),
        ({"sample_key": "donor"}, "sample_key must name a column"),
        ({"columns": ["age"]}, "columns must name a column"),
        ({"key": "X_tsne"}, "no run or embedding 'X_tsne'"),
        ({"key": []}, "empty list"),
        ({"layer": "counts"}, "counts"),
        ({"tests": "genes.csv"}, "`tests` has a str"),
        ({"tests": pd.DataFrame({"gene": ["GENE1"]})}, "without the columns 'group'"),
    ],
)
def test_write_viewer_rejects_invalid_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mnnlab.InputError, match=message):
        mnnlab.write_viewer(make_adata(), **{"path": "viewer.html"} | arguments)
    assert not list(tmp_path.iterdir())

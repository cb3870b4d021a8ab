import base64
import json
import re
import zlib

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

TYPE_CENTERS = {"B": (0, 0), "T": (10, 0), "rare": (10, 10)}


def make_adata(n_cells=600, n_genes=60, n_samples=4, density=0.3):
    """Random counts, with three types that are far apart in `X_umap`. Five cells are rare."""
    rng = np.random.default_rng(0)
    counts = sp.random_array((n_cells, n_genes), density=density, format="csr", rng=rng)
    counts.data = rng.geometric(0.3, counts.nnz).astype(np.float32)
    cell_types = rng.choice(["B", "T"], n_cells).astype(object)
    cell_types[-5:] = "rare"
    sample_numbers = np.arange(n_cells) % n_samples
    columns = {
        "cell_type": cell_types,
        "sample": [f"s{number}" for number in sample_numbers],
        "condition": np.where(sample_numbers % 2, "treated", "control"),
        "score": rng.random(n_cells),
        "patient": "Jane Doe",
    }
    obs = pd.DataFrame(columns, [f"cell{index}" for index in range(n_cells)])
    var = pd.DataFrame(index=[f"GENE{index}" for index in range(n_genes)])
    umap = np.array([TYPE_CENTERS[name] for name in cell_types]) + rng.uniform(-1, 1, (n_cells, 2))
    return AnnData(sp.csr_matrix(counts), obs, var, obsm={"X_umap": umap})


def normalize_counts(adata):
    counts = adata.to_df()
    return np.log1p(1e4 * counts.div(counts.sum(axis=1), axis=0))


def read_payload(viewer):
    page = viewer.path.read_text(encoding="utf-8")
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def unpack_strings(packed):
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def list_titles(items):
    return [item["title"] for item in items]

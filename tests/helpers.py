"""Data and measures that several test files use."""

import ast
import warnings
from functools import cache
from pathlib import Path
from unittest.mock import patch

import nbformat
import numpy as np
import pytest
from IPython.display import Markdown
from sklearn.neighbors import NearestNeighbors

import mnnlab
from mnnlab.study.template import TEMPLATE_DIRECTORY

FIXTURES = Path(__file__).with_name("fixtures")
DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
CORRECTION_METHODS = [name for name in mnnlab.METHODS if name != "uncorrected"]
# Enough to show that a method works, in a fraction of a second.
QUICK_OPTIONS = {
    "deepmnn": {"epochs": 3},
    "ismnn": {"rounds": 2},
    "mmd_resnet": {"epochs": 3},
    "scgen": {"epochs": 12, "width": 96, "n_latent": 16, "minibatch": 32},
}


def get_dataset_path(name):
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"the real data file {name} is absent")
    return DATA_DIRECTORY / name


@cache
def _simulate_cached(sizes, options):
    return mnnlab.datasets.simulate_counts(sizes, **{"n_genes": 120, "n_types": 3} | dict(options))


def simulate_adata(*sizes, **options):
    return _simulate_cached(sizes or (90, 70), tuple(options.items())).copy()


def run_integration(adata, method="mnnet", **options):
    """Integrate quickly. Cautions are left for the test to read from the result."""
    if not mnnlab.METHODS[method].installed:
        pytest.skip(f"{method} is not installed")
    options = (
        {"batch_key": "batch", "label_key": "cell_type"} | QUICK_OPTIONS.get(method, {}) | options
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mnnlab.MnnlabWarning)
        return mnnlab.integrate(adata, method=method, **options)


def get_dense_values(result):
    return result.graph.toarray() if result.embedding is None else result.embedding


def find_neighbors(data, k=10):
    """Find the `k` nearest neighbours in a result or an array of points."""
    if isinstance(data, mnnlab.Result):
        if data.embedding is None:
            return np.argsort(-data.graph.toarray(), axis=1)[:, : min(k, 5)]
        data = data.embedding
    return NearestNeighbors(n_neighbors=k).fit(data).kneighbors(return_distance=False)


def compute_neighbor_purity(data, column):
    """Compute, for each cell, the fraction of neighbours with its value of `column`."""
    values = np.asarray(column.astype(str))
    return (values[find_neighbors(data)] == values[:, None]).mean(axis=1)


def compute_mixing(data, batches):
    """Compute the fraction of other-batch neighbours, relative to perfect mixing."""
    proportions = batches.value_counts(normalize=True)
    return (1 - compute_neighbor_purity(data, batches).mean()) / (1 - (proportions**2).sum())


def compute_neighbor_overlap(first, second):
    return (first[:, :, None] == second[:, None, :]).any(axis=2).mean()


def simulate_with_markers():
    """Return counts in which Gene1 to Gene3 are each specific to one type, and those markers."""
    adata = simulate_adata(200, 160)
    counts = adata.X.toarray()
    counts[:, :3] = 20 * np.eye(3)[adata.obs["cell_type"].cat.codes]
    adata.X = counts
    return adata, {f"type {n}": [f"Gene{n}"] for n in (1, 2, 3)}


def simulate_unshared_types():
    """Simulate two batches with two shared types, and one type specific to each."""
    return simulate_adata(
        350, 300, n_genes=300, n_types=4, composition=((2, 0, 1, 1), (0, 2, 1, 1))
    )


def run_template(name, **parameters):
    """Run a template in this process, and return its variables and the HTML of its outputs."""
    outputs = []
    variables = {}
    with (
        patch("IPython.display.display", lambda *objects: outputs.extend(objects)),
        warnings.catch_warnings(),
    ):
        for cell in nbformat.read(TEMPLATE_DIRECTORY / f"{name}.ipynb", as_version=4).cells:
            if cell.cell_type == "code":
                tree = ast.parse(cell.source)
                last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
                exec(compile(tree, name, "exec"), variables)
                if last:
                    outputs.append(eval(ast.unparse(last), variables))
                variables |= parameters if "parameters" in cell.metadata.get("tags", []) else {}
    return variables, "".join(
        output.data if isinstance(output, Markdown) else output._repr_html_()
        for output in outputs
        if output is not None
    )

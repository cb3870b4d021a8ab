"""`mads` keeps populations with markers of their own, and removes damaged cells."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mnnlab
from mnnlab.preprocess import qc_clusters
from tests.helpers import get_dataset_path

pytestmark = pytest.mark.slow

N_GENES = 400
GENE_NAMES = ["MT-CO1", "MALAT1", "NEAT1", "FOS", *(f"Gene{index}" for index in range(4, N_GENES))]


def make_profile(type_index, mito_fraction=0.04):
    """Return expected gene fractions, with ten marker genes for each `type_index`."""
    weights = np.random.default_rng(0).lognormal(0, 1, N_GENES)
    weights[10:80] = 0.02
    weights[10 * type_index : 10 * type_index + 10] = 12
    weights[0] = weights[1:].sum() * mito_fraction / (1 - mito_fraction)
    return weights / weights.sum()


def simulate_groups(groups, sample="a"):
    """Simulate `groups`, which maps a name to a cell count, a depth and a profile."""
    rng = np.random.default_rng(1)
    blocks = [
        rng.poisson(np.outer(rng.lognormal(np.log(depth), 0.2, n_cells), profile))
        for n_cells, depth, profile in groups.values()
    ]
    names = np.repeat(list(groups), [len(block) for block in blocks])
    cell_names = [f"{sample}{index}" for index in range(len(names))]
    obs = pd.DataFrame({"group": names, "sample": sample}, cell_names)
    counts = sp.csr_matrix(np.vstack(blocks), dtype=np.float32)
    return ad.AnnData(counts, obs, pd.DataFrame(index=GENE_NAMES))


@pytest.fixture(scope="module")
def adata():
    stressed = make_profile(1, mito_fraction=0.3)
    stressed[1:4] = 0.05
    return simulate_groups(
        {
            "first": (400, 2000, make_profile(1)),
            "second": (400, 2000, make_profile(2)),
            "shallow type": (25, 200, make_profile(3)),
            "mitochondrial type": (30, 2000, make_profile(4, mito_fraction=0.3)),
            "large type": (25, 12000, make_profile(5)),
            "damaged": (40, 600, stressed),
            "fragments": (30, 200, make_profile(2)),
            "empty": (40, 150, (make_profile(1) + make_profile(2)) / 2),
            "clumps": (20, 12000, (make_profile(1) + make_profile(2)) / 2),
        }
    )


@pytest.fixture(scope="module")
def cells(adata):
    return mnnlab.quality(adata, mads=5)


def assert_only_cell_types_pass(adata, cells):
    kept_fractions = cells["passed"].groupby(adata.obs["group"]).mean()
    is_artifact = kept_fractions.index.isin(["damaged", "fragments", "empty", "clumps"])
    assert (kept_fractions[is_artifact] <= 0.1).all(), kept_fractions
    assert (kept_fractions[~is_artifact] >= 0.9).all(), kept_fractions


def test_mads_keeps_cell_types_and_removes_artifacts(adata, cells):
    assert_only_cell_types_pass(adata, cells)


def test_mads_extends_clusters_beyond_the_fitted_cells(adata, monkeypatch):
    monkeypatch.setattr(qc_clusters, "_MAX_FIT_CELLS", 150)
    assert_only_cell_types_pass(adata, mnnlab.quality(adata, mads=5))


def test_mads_keeps_type_that_is_atypical_in_one_sample_only():
    lymphocytes = make_profile(1)
    blood = simulate_groups({"lymphocyte": (300, 400, lymphocytes)}, "blood")
    groups = {"lymphocyte": (30, 400, lymphocytes), "tumor": (250, 5000, make_profile(2))}
    adata = ad.concat([blood, simulate_groups(groups, "biopsy")])
    cells = mnnlab.quality(adata, batch_key="sample", mads=5)
    assert cells["passed"].iloc[300:330].mean() >= 0.9


def test_quality_of_table_equals_quality_of_data(adata, cells):
    expected = mnnlab.quality(adata, mads=3, min_genes=50)
    pd.testing.assert_frame_equal(mnnlab.quality(cells, mads=3, min_genes=50), expected)


def test_quality_warns_if_table_lacks_populations(adata):
    metrics = mnnlab.quality(adata)
    assert "cluster" not in metrics
    with pytest.warns(mnnlab.MnnlabWarning, match="all cell types alike"):
        cells = mnnlab.quality(metrics, mads=5)
    assert not cells["passed"][adata.obs["group"] == "shallow type"].any()


def test_fixed_limit_removes_distinct_population_and_report_names_it(adata, cells):
    is_shallow_type = adata.obs["group"] == "shallow type"
    cluster_name = cells["cluster"][is_shallow_type].mode()[0]
    assert "Gene3" in cluster_name
    strict = mnnlab.quality(cells, mads=5, min_counts=500)
    assert not strict["passed"][is_shallow_type].any()
    assert cluster_name in str(mnnlab.show.quality(strict))
    assert cluster_name in str(mnnlab.show.cautions(strict, strict["cluster"][strict["passed"]]))
    default_cautions = str(mnnlab.show.cautions(cells, cells["cluster"][cells["passed"]]))
    assert cluster_name not in default_cautions
    assert cells["cluster"][adata.obs["group"] == "damaged"].mode()[0] in default_cautions


def test_mads_keeps_platelets():
    adata = mnnlab.read(get_dataset_path("pbmc3k.h5ad"))
    assert (mnnlab.filter_cells(adata, mads=5).obs["cell_type"] == "Platelet").sum() >= 12

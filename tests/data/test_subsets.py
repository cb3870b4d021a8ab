"""Empty subsets, and subsets of a backed AnnData, give a result or an InputError."""

from functools import partial

import anndata as ad
import pandas as pd
import pytest

import mnnlab
from tests.helpers import run_integration, simulate_adata

pytestmark = pytest.mark.slow

MARKERS = {"type 1": "Gene1"}
WRITING_CALLS = {
    "integrate": partial(mnnlab.integrate, batch_key="batch"),
    "cluster": mnnlab.cluster,
    "neighbours": mnnlab.neighbours,
    "umap": mnnlab.umap,
    "annotate": partial(mnnlab.annotate, markers=MARKERS, cluster_key="cell_type"),
    "map_query": lambda subset: mnnlab.map_query(subset, subset),
}
READING_CALLS = {
    "quality": mnnlab.quality,
    "filter_cells": partial(mnnlab.filter_cells, min_genes=1),
    "plot": mnnlab.plot,
    "find_populations": mnnlab.find_populations,
    "measure_cells": mnnlab.measure_cells,
    "explore": mnnlab.explore,
}


@pytest.fixture(scope="module")
def integrated():
    return run_integration(simulate_adata(), "uncorrected").adata


@pytest.fixture
def backed(integrated, tmp_path):
    integrated.write_h5ad(tmp_path / "cells.h5ad")
    adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    yield adata
    adata.file.close()


@pytest.mark.parametrize("name", WRITING_CALLS | READING_CALLS)
def test_empty_subset_is_rejected(integrated, name):
    with pytest.raises(mnnlab.InputError, match="no cells"):
        (WRITING_CALLS | READING_CALLS)[name](integrated[:0])


@pytest.mark.parametrize("name", WRITING_CALLS)
def test_backed_subset_is_rejected_where_results_are_stored(backed, name):
    with pytest.raises(mnnlab.InputError, match="to_memory"):
        WRITING_CALLS[name](backed[::2])


def test_backed_subset_is_filtered_and_written(integrated, backed, tmp_path):
    expected = integrated[::2, 5:].to_df()
    mnnlab.write(backed[::2, 5:], tmp_path / "subset.h5ad")
    pd.testing.assert_frame_equal(mnnlab.read(tmp_path / "subset.h5ad").to_df(), expected)
    filtered = mnnlab.filter_cells(backed[::2, 5:], min_genes=1)
    pd.testing.assert_frame_equal(filtered.to_df(), expected)
    assert backed.file.is_open

import numpy as np
import pytest

import mnnlab
from mnnlab.metrics.pairs import mismatched_share
from tests.helpers import run_integration, simulate_adata


def test_count_pairs_excludes_unlabeled_cells():
    adata = simulate_adata()
    result = run_integration(adata, "seurat")
    adata.obs["partial"] = adata.obs["cell_type"].where(np.arange(160) % 3 > 0)
    pair_codes = adata.obs["partial"].cat.codes.to_numpy()[result.pairs]
    pair_codes = pair_codes[(pair_codes >= 0).all(axis=1)]
    counts = mnnlab.count_pairs(adata, group_key="partial")
    assert np.triu(counts).sum() == len(pair_codes)
    expected = np.mean(pair_codes[:, 0] != pair_codes[:, 1])
    assert mismatched_share(counts) == pytest.approx(expected)

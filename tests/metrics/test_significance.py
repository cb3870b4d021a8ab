import numpy as np
import pytest
from scipy.stats import mannwhitneyu
from statsmodels.stats.multitest import multipletests

import mnnlab
from tests.helpers import run_integration, simulate_adata


@pytest.mark.slow
def test_compare_scores_matches_scipy_and_statsmodels():
    adata = simulate_adata()
    run_integration(adata)
    run_integration(adata, "seurat")
    scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type")
    actual = mnnlab.compare_scores(scores).query("metric == 'asw_f1'")
    first_values, _, third_values = scores.filter(like="asw_f1_draw").to_numpy()
    assert actual["p"][1] == mannwhitneyu(first_values, third_values).pvalue
    expected_adjusted = multipletests(actual["p"], method="fdr_bh")[1]
    np.testing.assert_allclose(actual["p_adjusted"], expected_adjusted)

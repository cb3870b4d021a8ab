import numpy as np
import pytest
from scipy.stats import false_discovery_control

from mnnlab.core.false_discovery import adjust_p_values


@pytest.mark.parametrize("shape", [(0,), (1,), (200,), (3, 50)])
def test_adjust_p_values_matches_scipy(shape):
    p_values = (np.random.default_rng(0).random(shape) ** 3).round(2)  # with ties and zeros
    np.testing.assert_allclose(
        adjust_p_values(p_values), false_discovery_control(p_values, axis=-1)
    )

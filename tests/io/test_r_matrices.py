"""R matrices whose values are not simply stored. `tests/fixtures/make_rds.R` wrote the files."""

import pandas as pd
import pytest

import mnnlab
from tests.helpers import FIXTURES


@pytest.mark.parametrize("name", ["delayed_matrix", "delayed_sce"])
def test_delayed_array_is_read_with_its_pending_operations(name):
    expected = mnnlab.read(FIXTURES / "matrix.rds").to_df()
    pd.testing.assert_frame_equal(mnnlab.read(FIXTURES / f"{name}.rds").to_df(), expected)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [("arithmetic", "DelayedUnaryIsoOpStack"), ("hdf5", "HDF5ArraySeed"), ("bpcells", "MatrixDir")],
)
def test_counts_outside_the_file_get_the_r_command(name, class_name):
    with pytest.raises(mnnlab.InputError, match=rf"{class_name}.*as\(counts, 'dgCMatrix'\)"):
        mnnlab.read(FIXTURES / f"unreadable_{name}.rds")

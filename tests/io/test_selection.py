import pytest

import mnnlab
from tests.viewer.helpers import make_adata


@pytest.mark.slow
def test_read_accepts_selection_without_cells_of_one_file(tmp_path):
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    for path, n_cells in zip(paths, (40, 50), strict=True):
        mnnlab.write(make_adata(n_cells), path)
    (tmp_path / "selection.csv").write_text("cell,selection\ncell3-b,x\ncell7-b,x\n")
    with pytest.warns(mnnlab.MnnlabWarning, match="no row for 88"):
        obs = mnnlab.read(paths, metadata=tmp_path / "selection.csv").obs
    assert obs.index[obs["selection"] == "x"].tolist() == ["cell3-b", "cell7-b"]

import errno
from pathlib import Path

import pandas as pd
import pytest

import mnnlab
from mnnlab.io import atomic, tables
from tests.helpers import simulate_adata

SPECIAL_STRINGS = ["=1+1", "+x", "-y", "@z", "'=quoted", "007", "NA", 'a,"b"', "Т-клетка"]


def test_write_escapes_formulas_and_read_csv_restores_them(tmp_path):
    table = pd.DataFrame({"=name": SPECIAL_STRINGS, "number": -1.5})
    mnnlab.write(table, tmp_path / "a.csv")
    lines = (tmp_path / "a.csv").read_text(encoding="utf-8").splitlines()
    assert not any(line.lstrip('"').startswith(("=", "+", "-", "@")) for line in lines)
    assert tables.read_csv(tmp_path / "a.csv", ["'=name"]).to_dict("list") == table.to_dict("list")


def test_write_atomically_leaves_only_the_old_file_after_a_failure(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="No space"), atomic.write_atomically(path) as temporary_path:
        temporary_path.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_write_converts_unstorable_annotations_without_modifying_them(tmp_path):
    adata = simulate_adata(4)
    adata.obs["CD4/CD8"] = pd.Series(["a", 1, None, "a"], adata.obs_names, object)
    adata.uns.update(fine=3, mixed={"a/b": (1, 2), "file": Path("x"), "unsaveable": object()})
    with pytest.warns(mnnlab.MnnlabWarning, match="cannot hold 'unsaveable'"):
        mnnlab.write(adata, tmp_path / "a.h5ad")
    saved = mnnlab.read(tmp_path / "a.h5ad")
    assert saved.obs["CD4∕CD8"].dropna().tolist() == ["a", "1", "a"]
    assert list(saved.uns["mixed"].pop("a∕b")) == [1, 2]
    assert saved.uns == {"fine": 3, "mixed": {"file": "x"}}
    assert adata.obs["CD4/CD8"].dtype == object

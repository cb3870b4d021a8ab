"""Third-party methods, registered by a call or by a package's entry point."""

import os
import subprocess
import sys

import numpy as np
import pytest

import mnnlab
from tests.helpers import simulate_adata

PACKAGE = """
import mnnlab
import pandas as pd


class CentreOptions(mnnlab.Options):
    strength: float = 1.0
    "How much of each batch's mean to take away."


@mnnlab.register_method("centre", options=CentreOptions, summary="Centres.", citation="Ann (2026).")
def run(task, options):
    means = pd.DataFrame(task.points).groupby(task.design.batches.codes).transform("mean")
    return task.points - options.strength * means.to_numpy()
"""


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(mnnlab.METHODS, "loaded_methods", dict(mnnlab.METHODS.loaded_methods))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_an_entry_point_reaches_the_command_line_a_study_and_the_explorer(tmp_path):
    (info := tmp_path / "site" / "centre-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: centre\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[mnnlab.methods]\ncentre = centre\nbroken = absent\n")
    (tmp_path / "site" / "centre.py").write_text(PACKAGE)
    simulate_adata().write_h5ad("data.h5ad")
    (tmp_path / "study.yml").write_text(
        "data: data.h5ad\nbatch_key: batch\ntrials: false\nmethods: [{centre: {strength: 0.5}}]"
    )

    def run_python(*arguments):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])
        }
        process = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        return process.stdout + process.stderr

    assert "centre" in run_python("-m", "mnnlab", "report", "--help")
    broken = "report data.h5ad --batch-key b --methods broken"
    assert "cannot be loaded" in run_python("-m", "mnnlab", *broken.split())
    assert "Open" in run_python("-m", "mnnlab", "run", "study.yml")
    page = next(tmp_path.glob("reports/data/centre*/report.html")).read_text()
    assert "Ann (2026)" in page and "strength = 0.5" in page
    clicks = (
        "e.method.method.value = 'centre'; e.method.run.click(); e.wait(); print(list(e.results))"
    )
    assert "['uncorrected', 'centre']" in run_python(
        "-c", f"import mnnlab; e = mnnlab.explore('data.h5ad'); {clicks}"
    )


@pytest.mark.slow
def test_a_method_from_a_notebook_cell_reaches_its_reports(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    exec(PACKAGE, {"__name__": "__main__"})
    mnnlab.report(simulate_adata(), name="a", batch_key="batch", methods="centre", trials=False)
    saved = mnnlab.read("reports/a/centre/integrated.h5ad")
    assert np.abs(saved.obsm["X_centre"][:90].mean(axis=0)).max() < 1e-3
    del mnnlab.METHODS.loaded_methods["centre"]
    assert "Not tested" in mnnlab.check(saved).loc["Invented changes", "text"]


def test_a_method_is_handed_counts_without_labels():
    @mnnlab.register_method("raw")
    def return_counts(task, options):
        counts = task.counts()
        assert list(counts.obs) == ["batch"]
        return counts.X.toarray()

    adata = simulate_adata()
    result = mnnlab.integrate(adata, batch_key="batch", label_key="cell_type", method="raw")
    np.testing.assert_array_equal(result.embedding, adata.X.toarray())


def test_invalid_name_and_output_shape_are_rejected():
    with pytest.raises(mnnlab.InputError, match="cannot name a method"):
        mnnlab.register_method("mnnet")(lambda task, options: task.points)
    mnnlab.register_method("turned")(lambda task, options: task.points.T)
    with pytest.raises(mnnlab.MnnlabError, match="a row for each of the 160 cells"):
        mnnlab.integrate(simulate_adata(), batch_key="batch", method="turned")

"""Output directories of earlier formats.

The fixtures are reports of 0.2.0 and 0.5.0 on `simulate_adata(60, 50)`, without page contents.
"""

import json
import re
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

import mnnlab
from mnnlab.study.index import write_index
from tests.helpers import DATA_DIRECTORY, FIXTURES, run_template

FIXTURE_STUDIES = [FIXTURES / "version_1", FIXTURES / "version_2"]
RELEASED_STUDIES = [DATA_DIRECTORY.parent / f"stored_v{version}" for version in (1, 2, 3)]
RUN_DIRECTORY = "reports/cells/mnnet"


@pytest.fixture(params=FIXTURE_STUDIES + RELEASED_STUDIES[:2], ids=lambda path: path.name)
def study_directory(request, tmp_path):
    """A writable copy of a stored study."""
    if not request.param.exists():
        pytest.skip("the stored study is absent")
    directory = shutil.copytree(request.param, tmp_path / "study")
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755)
    return directory


def read_summary(study_directory):
    return json.loads((study_directory / RUN_DIRECTORY / "summary.json").read_text())


@pytest.mark.slow
def test_read_restores_a_legacy_anndata(study_directory):
    adata = mnnlab.read(study_directory / RUN_DIRECTORY / "integrated.h5ad")
    result = mnnlab.Result(adata)
    expected_embedding = adata.obsm["X_mnnet"].copy()
    summary = read_summary(study_directory)
    is_format_1 = summary["format_version"] == 1
    assert result.method == "mnnet"
    assert result.parameters["denoise"] == (2.2 if is_format_1 else 2)
    scores = mnnlab.score(adata, batch_key="batch", label_key="cell_type")["scib_bio"]
    # The stored batch score used the directed graph connectivity, so only biology is comparable.
    assert scores["X_mnnet"] == pytest.approx(summary["scores"]["after"]["scib_bio"], abs=0.01)
    assert "Batch effect" in mnnlab.check(adata).index
    assert mnnlab.plot(adata).axes
    with pytest.warns(mnnlab.MnnlabWarning, match="kept only") if is_format_1 else nullcontext():
        assert mnnlab.expression(adata).n_obs == adata.n_obs
    mnnlab.integrate(adata, batch_key="batch", method="uncorrected")
    mnnlab.write(adata, study_directory / "both.h5ad")
    actual = mnnlab.Result(mnnlab.read(study_directory / "both.h5ad"), "X_mnnet")
    np.testing.assert_array_equal(actual.embedding, expected_embedding)


@pytest.mark.slow
def test_comparison_template_reads_a_legacy_run(study_directory):
    variables, page = run_template("comparison", runs=[study_directory / RUN_DIRECTORY])
    expected = read_summary(study_directory)["scores"]["after"]["scib_total"]
    assert variables["ranking"]["scib_total"]["X_mnnet"] == expected
    assert "Use mnnet" in page
    assert "Mann–Whitney" in page


@pytest.mark.slow
def test_run_preserves_and_lists_legacy_reports(study_directory):
    def read_outputs():
        paths = (study_directory / "reports").rglob("[!.]*.*")
        return {
            path.read_bytes() for path in paths if path.is_file() and path.name != "status.json"
        }

    earlier_outputs = read_outputs()
    index = mnnlab.run(study_directory / "study.yml").read_text()
    assert earlier_outputs <= read_outputs()
    linked_pages = set(re.findall(r'[^"]*report.html', index))
    assert len(linked_pages) == len(list(study_directory.rglob("report.html"))) >= 1
    newest = max(study_directory.rglob("integrated.h5ad"), key=lambda path: path.stat().st_mtime)
    assert mnnlab.Result(mnnlab.read(newest)).pairs.size


@pytest.mark.parametrize(
    "study_directory", RELEASED_STUDIES, ids=lambda path: path.name, indirect=True
)
def test_write_index_keeps_the_row_of_a_legacy_report(study_directory):
    released_index = (study_directory / "reports/index.html").read_text()
    index_path = write_index(study_directory / "reports", [])
    index = index_path.read_text()
    assert 'href="cells/mnnet/report.html"' in index
    assert 'href="cells/mnnet/integrated.h5ad"' in index
    assert "Overall score" in index
    assert ">cells: mnnet</a>" in str(mnnlab.show.reports(index_path))
    assert index.count("<figure>") == released_index.count("<figure>")


@pytest.mark.parametrize("study_directory", FIXTURE_STUDIES[1:], indirect=True)
@pytest.mark.parametrize("is_ranked", [True, False])
def test_write_index_reads_the_summary_from_a_legacy_page(study_directory, is_ranked):
    directory = study_directory / RUN_DIRECTORY
    (directory / "report.html").write_text(
        "<title>A &amp; B</title><!--summary--><p>old text</p><figure>first</figure>"
        "<figure>second</figure><!--/summary--><p>other section</p>"
    )
    if not is_ranked:
        (directory / "summary.json").unlink()
    index_path = write_index(study_directory / "reports", [])
    index = index_path.read_text()
    assert "<figure>first</figure>" in index
    assert ("old text" in index) == ("<figure>second" in index) == (not is_ranked)
    assert "other section" not in index
    assert ">A &amp; B</a>" in str(mnnlab.show.reports(index_path))

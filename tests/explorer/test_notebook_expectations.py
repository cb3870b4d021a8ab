"""No assertion on a notebook is lost when one of its cells changes."""

from types import SimpleNamespace

import nbformat
import pytest

from tests.notebook_expectations import (
    EXPECTED,
    NOTEBOOK_DIRECTORY,
    attach_expectations,
    match_expectations,
)


def make_items(directory, sources):
    """Write a notebook with the explorer notebook's name, and return an nbval item per cell."""
    path = directory / "2_explorer.ipynb"
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return [SimpleNamespace(path=path, cell=cell) for cell in cells]


def test_expectations_cover_every_notebook():
    assert set(EXPECTED) == {path.stem for path in NOTEBOOK_DIRECTORY.glob("*.ipynb")}


@pytest.mark.parametrize("name", EXPECTED)
def test_match_expectations_finds_one_cell_for_each_snippet(name):
    conditions = match_expectations(NOTEBOOK_DIRECTORY / f"{name}.ipynb", EXPECTED[name])
    assert sum(map(len, conditions.values())) == len(EXPECTED[name])


def test_attach_expectations_changes_only_the_matching_cell(tmp_path):
    items = make_items(tmp_path, ["import mnnlab", "run.click()"])
    attach_expectations(items)
    assert items[0].cell.source == "import mnnlab"
    assert '\nassert "mnnet" in explorer.results' in items[1].cell.source


@pytest.mark.parametrize("n_matches", [0, 2])
def test_attach_expectations_rejects_missing_and_ambiguous_snippets(tmp_path, n_matches):
    items = make_items(tmp_path, ["import mnnlab", *["run.click()"] * n_matches])
    with pytest.raises(pytest.UsageError, match=f"occurs in {n_matches} code cells"):
        attach_expectations(items)

"""The warning count of a page, and its script."""

import re

import numpy as np
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from mnnlab import show
from mnnlab.data.groups import Groups
from mnnlab.pl.panels import Coloring, draw_umap_panels
from mnnlab.study.page import render_sections, summarize_page, write_page

pytestmark = pytest.mark.slow


def make_display_cell(content):
    return new_code_cell(outputs=[new_output("display_data", {"text/html": content._repr_html_()})])


def write_cells(path, cells):
    sections = render_sections(new_notebook(cells=cells))
    write_page(path, "Title", "", sections)
    return sections


def make_warning_cells():
    repeated_warning = show.findings({"Design": "Add replicates."})
    stderr = "cell.py:3: MnnlabWarning: Rename the genes.\n  read(path)\nother message\n"
    return [
        new_markdown_cell("## Summary"),
        make_display_cell(show.findings({"Verdict": "Read the warnings."}) + repeated_warning),
        make_display_cell(show.text('<li class="warning"><span><b>Text.</b></span></li>')),
        make_display_cell(show.findings({"Note": "No action is needed."}, "note")),
        new_markdown_cell("## Details", metadata={"tags": ["folded"]}),
        make_display_cell(repeated_warning + show.findings({"<i>Sample 1.2": "Remove it."})),
        new_code_cell(outputs=[new_output("stream", name="stderr", text=stderr)]),
    ]


def test_write_page_counts_each_warning_of_every_cell_once(tmp_path):
    sections = write_cells(tmp_path / "page.html", make_warning_cells())
    markup = (tmp_path / "page.html").read_text()
    expected_topics = ["Design", "<i>Sample 1.2", "mnnlab"]
    assert summarize_page(sections, is_ranked=False)["warnings"] == expected_topics
    assert "3 warnings on this page" in markup
    assert len(re.findall('<li class="warning"', markup)) == 3
    assert "Rename the genes." in markup
    assert "other message" in markup
    assert "<i>" not in markup


def test_page_script_opens_warnings_sorts_by_keyboard_and_stacks_panels(page, rng, tmp_path):
    table = pd.DataFrame({"gene": list("abcd"), "value": [10.0, np.nan, 9.0, 2000.0]})
    layouts = dict.fromkeys(["before", "after"], rng.normal(size=(20, 2)))
    figure = draw_umap_panels(layouts, [Coloring(Groups(np.arange(20) % 2, ("<i>x", "y")))])
    cells = [make_display_cell(figure), make_display_cell(show.table(table))]
    write_cells(tmp_path / "page.html", cells + make_warning_cells())
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "page.html").as_uri())

    assert not page.get_by_text("Remove it.").is_visible()
    page.get_by_role("link", name="Sample 1.2").click()
    assert page.get_by_text("Remove it.").is_visible()

    page.get_by_role("button", name="Gene").focus()
    page.keyboard.press("Tab")
    for expected_order in ("cadb", "dacb"):
        page.keyboard.press("Enter")
        assert "".join(page.locator("tbody td:first-child").all_inner_texts()) == expected_order

    first, second = (panel.bounding_box() for panel in page.locator(".panel").all())
    assert first["width"] == second["width"] > 350
    assert second["y"] >= first["y"] + first["height"]
    assert "<i>x" in page.inner_text(".legend")

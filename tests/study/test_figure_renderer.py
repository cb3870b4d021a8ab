"""Figures that a kernel pickles and its client renders."""

from unittest.mock import Mock

import matplotlib as mpl
import pytest
from IPython.core.formatters import DisplayFormatter
from nbformat.v4 import new_code_cell, new_notebook, new_output

from mnnlab.pl.style import create_figure
from mnnlab.study.figure_renderer import FigureRenderer


def create_plot():
    figure = create_figure("A caption.", 1, 2)
    figure.add_subplot().set_title(figure.truncate_label("a long label " * 5, 8))
    return figure


@pytest.mark.parametrize("is_submitted", [True, False])
def test_figure_renderer_matches_rendering_in_the_kernel(is_submitted, tmp_path, monkeypatch):
    formatter = DisplayFormatter()
    monkeypatch.setattr("IPython.get_ipython", lambda: Mock(display_formatter=formatter))
    with FigureRenderer(tmp_path) as renderer:
        exec(renderer.start())
        with mpl.rc_context({"font.sans-serif": ["DejaVu Serif"]}):  # read when drawing
            expected = create_plot()._repr_html_()
            data, _ = formatter.format(create_plot())
        assert "<figure>" not in data["text/html"]
        table = {"text/html": "<table></table>"}
        cell = new_code_cell(outputs=[new_output("display_data", item) for item in (data, table)])
        notebook = new_notebook(cells=[cell])
        if is_submitted:
            renderer.submit_cell(cell)
        renderer.replace_placeholders(notebook)
    actual = [output.data["text/html"] for output in notebook.cells[0].outputs]
    assert actual == [expected, table["text/html"]]
    assert not list(tmp_path.iterdir())

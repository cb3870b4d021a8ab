"""Render a kernel's figures in the client process, while the kernel executes the next cells.

Layout and drawing are pure Python, so a thread in the kernel could not overlap with its work.
"""

import pickle
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

if TYPE_CHECKING:
    from nbformat import NotebookNode

_PLACEHOLDER_PREFIX = "mnnlab-figure-"


class FigureRenderer:
    """Renders the figures that a kernel pickles to `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._pool = ThreadPoolExecutor(1)  # matplotlib's settings are global
        self._futures: dict[str, Future[str]] = {}

    def __enter__(self) -> FigureRenderer:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start(self) -> str:
        """Start to import matplotlib, and return the code that the kernel must execute first."""
        self._pool.submit(import_module, "mnnlab.pl.style")
        return f"import {__name__}\n{__name__}.defer_rendering({str(self._directory)!r})\n"

    def submit_cell(self, cell: NotebookNode, **_: Any) -> None:
        """Start to render the figures in the outputs of `cell`."""
        for data in _iter_placeholders(cell):
            name = data["text/html"]
            if name not in self._futures:
                self._futures[name] = self._pool.submit(_render_figure, self._directory / name)

    def replace_placeholders(self, notebook: NotebookNode) -> None:
        """Wait for every figure of `notebook`, and put its markup in its output."""
        for cell in notebook.cells:
            self.submit_cell(cell)  # a cell that timed out has not been submitted
            for data in _iter_placeholders(cell):
                data["text/html"] = self._futures[data["text/html"]].result()


def defer_rendering(directory: str) -> None:
    """Make this kernel pickle each displayed `Plot` to `directory`, and display the file's name."""
    import matplotlib as mpl
    from IPython import get_ipython

    from mnnlab.pl.style import Plot

    def pickle_figure(figure: Plot) -> str:
        path = Path(directory, f"{_PLACEHOLDER_PREFIX}{uuid4().hex}")
        rc_params = {name: mpl.rcParams[name] for name in mpl.rcParams if name != "backend"}
        with path.open("wb") as stream:
            pickle.dump((figure, rc_params), stream)
        return path.name

    shell: Any = get_ipython()
    shell.display_formatter.formatters["text/html"].for_type(Plot, pickle_figure)


def _render_figure(path: Path) -> str:
    import matplotlib as mpl

    with path.open("rb") as stream:
        figure, rc_params = pickle.load(stream)
    path.unlink()
    with mpl.rc_context(rc_params):
        return figure._repr_html_()


def _iter_placeholders(cell: NotebookNode) -> Iterator[dict[str, str]]:
    """Yield the MIME bundle of each output of `cell` that names a pickled figure."""
    for output in cell.get("outputs", []):
        if output.get("data", {}).get("text/html", "").startswith(_PLACEHOLDER_PREFIX):
            yield output["data"]

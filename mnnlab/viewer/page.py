"""The viewer's HTML file, and the object that displays it in a notebook."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from jinja2 import Template
from markupsafe import Markup

from mnnlab.version import __version__
from mnnlab.viewer.packing import Packed, serialize_json

_ASSET_DIRECTORY = Path(__file__).with_name("assets")
_SCRIPTS = ("unpack.js", "elements.js", "scatter.js", "cells.js", "genes.js", "main.js")
_FRAME_HEIGHT = 900  # pixels


@dataclass(frozen=True)
class Viewer:
    """The result of `write_viewer`, which documents the fields."""

    path: Path
    n_cells: int
    n_drawn_cells: int
    n_expression_cells: int

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        # The page is embedded because not every notebook front end serves the files beside it.
        source = self.path.read_text(encoding="utf-8").replace("&", "&amp;").replace("'", "&#39;")
        style = f"width:100%;height:{_FRAME_HEIGHT}px;border:0"
        attributes = f"title='Viewer' sandbox='allow-scripts allow-downloads' style='{style}'"
        return f"<iframe {attributes} srcdoc='{source}'></iframe>"


def render_page(title: str, payload: Packed) -> bytes:
    """Render the page, with `payload` as JSON and with every script and style inlined."""
    scripts = _load_scripts()
    page = Template(_read_asset("viewer.html.j2"), autoescape=True).render(
        title=title,
        version=__version__,
        has_genes=bool(payload.get("genes")),
        style=Markup(_read_asset("viewer.css")),
        payload=Markup(serialize_json(payload)),
        scripts=scripts,
    )
    return page.encode()


@cache
def _load_scripts() -> dict[str, Markup]:
    """Load the scripts by their hashes, which the content security policy lists."""
    # Reading the file, unlike plotly's own accessor, does not import its figure classes.
    plotly_script = files("plotly").joinpath("package_data", "plotly.min.js").read_text("utf-8")
    viewer_script = "\n".join(['"use strict";', *map(_read_asset, _SCRIPTS)])
    return {
        base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(): Markup(script)
        for script in (plotly_script, viewer_script)
    }


def _read_asset(name: str) -> str:
    return (_ASSET_DIRECTORY / name).read_text(encoding="utf-8")

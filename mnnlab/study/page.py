"""Render self-contained HTML pages."""

import base64
import hashlib
import re
import threading
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Template
from markupsafe import Markup

from mnnlab.io.atomic import write_text
from mnnlab.study.page_warnings import (
    PageWarning,
    add_warning_anchors,
    convert_stderr_warnings,
    list_warning_topics,
    remove_duplicate_warnings,
)

if TYPE_CHECKING:
    from nbconvert import HTMLExporter
    from nbformat import NotebookNode

_ASSET_DIRECTORY = Path(__file__).with_name("pages")
_EXPORTER_LOCK = threading.Lock()  # an export stores state in the shared exporter
_CELL_SEPARATOR = "<!--mnnlab cell-->"  # body.html.j2 writes it before each cell
_HEADING_PATTERN = re.compile(r'<h2[^>]*>(.*?)(?:<a class="anchor-link".*?</a>)?</h2>', re.DOTALL)
_OVERVIEW_PATTERN = re.compile(r'<div class="overview">.*?</dl></div>', re.DOTALL)


@dataclass
class Section:
    """A collapsible section of a page. One without a title is not collapsible."""

    title: Markup
    body: Markup
    is_folded: bool = False
    first_figure: str = ""
    """The markup of the first `mnnlab.pl` figure in the body."""


def write_page(
    path: Path,
    title: str,
    subtitle: str,
    sections: list[Section],
    links: dict[str, str] | None = None,
    *,
    is_report: bool = True,
) -> None:
    """Write a page of `sections`, headed by the number of warnings in them.

    `links` maps labels in its sidebar to relative URLs. Only a report states that it has no
    warnings, because the index does not show all warnings of the reports.
    """
    warnings: list[PageWarning] = []
    sections = [
        replace(section, body=Markup(add_warning_anchors(str(section.body), warnings)))
        for section in sections
    ]
    script = _read_asset("page.js")
    # The content security policy allows only this script, and none in a cell's output.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = Template(_read_asset("page.html.j2"), autoescape=True).render(
        title=title,
        subtitle=subtitle,
        sections=sections,
        warnings=warnings,
        is_report=is_report,
        links=links or {},
        style=Markup(_read_asset("page.css")),
        script=Markup(script),
        script_hash=script_hash,
    )
    write_text(path, page)


def render_sections(notebook: NotebookNode) -> list[Section]:
    """Render the Markdown and outputs of `notebook`, with a section per second-level heading.

    Cells tagged `top` come first. A section is collapsed if its first cell is tagged `folded`.
    A warning that several cells display is kept only in the first.
    """
    cells = sorted(notebook.cells, key=lambda cell: not _has_tag(cell, "top"))
    cells = list(map(convert_stderr_warnings, cells))
    seen_warnings: set[str] = set()
    sections = [Section(Markup(), Markup())]
    for cell, markup in zip(cells, _render_cells(notebook, cells), strict=True):
        # A heading can come from Markdown or from an output, so it is taken from the rendering.
        if heading := _HEADING_PATTERN.search(markup):
            sections.append(Section(Markup(heading[1]), Markup(), _has_tag(cell, "folded")))
        section = sections[-1]
        body = _HEADING_PATTERN.sub("", markup, count=1)
        section.body += Markup(remove_duplicate_warnings(body, seen_warnings))
        section.first_figure = section.first_figure or _find_first_figure(cell)
    return sections


def summarize_page(sections: list[Section], is_ranked: bool) -> dict[str, Any]:
    """Return the fields of a status record that the index displays.

    `summary` is the markup of the Summary section. If `is_ranked`, it has only that section's
    overview and first figure, and the index renders the rest from the stored tables. `warnings`
    has the topic of each warning on the page.
    """
    summary = ""
    for section in sections:
        if section.title == "Summary":
            summary = str(section.body)
            if is_ranked:
                summary = "".join(_OVERVIEW_PATTERN.findall(summary)) + section.first_figure
            break
    topics = [topic for section in sections for topic in list_warning_topics(section.body)]
    return {"summary": summary, "warnings": topics}


@cache
def load_exporter() -> HTMLExporter:
    """Import nbconvert and compile the template of cells, once in a process."""
    from nbconvert import HTMLExporter
    from nbformat.v4 import new_notebook

    exporter = HTMLExporter(
        raw_template=_read_asset("body.html.j2"),
        template_name="basic",
        embed_images=True,
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    exporter.from_notebook_node(new_notebook())  # templates are compiled on first use
    return exporter


def _render_cells(notebook: NotebookNode, cells: list[NotebookNode]) -> list[str]:
    """Render each of `cells` without its code, using the metadata of `notebook`."""
    with _EXPORTER_LOCK:
        markup, _ = load_exporter().from_notebook_node(type(notebook)(notebook, cells=cells))
    return markup.split(_CELL_SEPARATOR, len(cells))[1:]


def _find_first_figure(cell: NotebookNode) -> str:
    for output in cell.get("outputs", []):
        markup = output.get("data", {}).get("text/html", "")
        if markup.startswith("<figure>"):
            return markup
    return ""


def _has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def _read_asset(name: str) -> str:
    return (_ASSET_DIRECTORY / name).read_text(encoding="utf-8")

"""Render links to finished reports, and the reasons for failed ones."""

import html
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from mnnlab.show.check_views import findings
from mnnlab.show.markup import Html, concatenate_html, render_link, render_tag

_REPORT_PAGES = ("report.html", "comparison.html")
_STATUS_FILE = "status.json"  # written by `mnnlab.study`, which this layer cannot import
_TITLE_PATTERN = re.compile("<title>(.*?)</title>")


def reports(index: str | os.PathLike[str]) -> Html:
    """Render a link to each page of an output directory.

    JupyterLab opens these links, although it blocks the links from one page to another.

    Parameters
    ----------
    index
        Path of `index.html`, as `report` and `run` return it.

    Returns
    -------
    A list of links, relative to the working directory.

    Raises
    ------
    FileNotFoundError
        If `index` does not exist.

    Examples
    --------
    >>> mnnlab.show.reports(mnnlab.report("cells.h5ad", batch_key="batch"))
    """
    index = Path(index)
    index.stat()  # raises for a wrong path, instead of rendering a dead link
    directory = index.parent
    pages = [*sorted(directory.glob("*/*.html")), *sorted(directory.glob("*/*/*.html"))]
    titles = {page: _read_title(page) or page.relative_to(directory).as_posix() for page in pages}
    titles[index] = "Reports"
    links = (render_link(title, _get_url(page)) for page, title in titles.items())
    return render_tag("ul", concatenate_html(render_tag("li", link) for link in links))


def failures(reasons: Mapping[str, str]) -> Html:
    """Render a warning for each report that failed.

    Parameters
    ----------
    reasons
        The reason for each failure, by the report's name, as in `read_runs(...).failures`.

    Returns
    -------
    A list of warnings, or empty HTML if there are none.
    """
    remedy = "Correct the cause and run again; finished reports are not repeated."
    return findings(
        {f"The report of {name} failed": f"{reason} {remedy}" for name, reason in reasons.items()}
    )


def _read_title(page: Path) -> str | None:
    """Read the title of `page` from its status record, or else from its `<title>` element.

    Records of formats 1 to 4 have no title, and other pages have no record.
    """
    status_path = page.with_name(_STATUS_FILE)
    is_recorded = page.name in _REPORT_PAGES and status_path.exists()
    if is_recorded and (title := json.loads(status_path.read_bytes()).get("title")):
        return title
    with page.open(encoding="utf-8", errors="replace") as stream:
        match = _TITLE_PATTERN.search(stream.read(4000))
    return html.unescape(match[1]) if match else None


def _get_url(page: Path) -> str:
    is_same_drive = page.absolute().drive == Path.cwd().drive  # Windows has no other relative paths
    return Path(os.path.relpath(page) if is_same_drive else page).as_posix()

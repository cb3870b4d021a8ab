"""Find the warnings in rendered markup, so that a page counts those of every cell.

`show.findings` is the only source of `<li class="warning">`. User text is escaped, so it cannot
match.
"""

import html
import re
from typing import TYPE_CHECKING, NamedTuple

from mnnlab.show import findings

if TYPE_CHECKING:
    from nbformat import NotebookNode

_WARNING_PATTERN = re.compile(r'<li class="warning">(.*?<span><b>(.*?)\.</b>.*?</li>)', re.DOTALL)
# The format of `warnings.formatwarning`: an optional location, the message, and a source line.
_STDERR_PATTERN = re.compile(r"^(?:.*?:\d+: )?MnnlabWarning: (.*)\n?(?:  .*\n?)?", re.MULTILINE)


class PageWarning(NamedTuple):
    """A warning on a page."""

    topic: str
    anchor: str


def list_warning_topics(markup: str) -> list[str]:
    """Return the topic of each warning in `markup`, as plain text."""
    return [html.unescape(match[2]) for match in _WARNING_PATTERN.finditer(markup)]


def add_warning_anchors(markup: str, warnings: list[PageWarning]) -> str:
    """Give each warning in `markup` an `id`, and append it to `warnings`."""

    def add_anchor(match: re.Match[str]) -> str:
        anchor = f"warning-{len(warnings) + 1}"
        warnings.append(PageWarning(html.unescape(match[2]), anchor))
        return f'<li class="warning" id="{anchor}">{match[1]}'

    return _WARNING_PATTERN.sub(add_anchor, markup)


def remove_duplicate_warnings(markup: str, seen: set[str]) -> str:
    """Remove the warnings of `markup` that are in `seen`, and add the others to it."""

    def keep_first(match: re.Match[str]) -> str:
        is_duplicate = match[0] in seen
        seen.add(match[0])
        return "" if is_duplicate else match[0]

    return _WARNING_PATTERN.sub(keep_first, markup)


def convert_stderr_warnings(cell: NotebookNode) -> NotebookNode:
    """Return a copy of `cell` that displays each `MnnlabWarning` on stderr as a finding."""
    from nbformat.v4 import new_output

    if "outputs" not in cell:
        return cell
    outputs = []
    for output in cell.outputs:
        if output.get("name") != "stderr":
            outputs.append(output)
            continue
        for message in _STDERR_PATTERN.findall(output.text):
            markup = str(findings({"mnnlab": message}))
            outputs.append(new_output("display_data", {"text/html": markup}))
        if remainder := _STDERR_PATTERN.sub("", output.text).strip():
            outputs.append(new_output("stream", name="stderr", text=remainder))
    return type(cell)(cell, outputs=outputs)

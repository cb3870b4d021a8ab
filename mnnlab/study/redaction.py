"""Remove local directory names from notebooks, which users share.

The built-in cells print only file names. This handles tracebacks and the output of custom cells.
"""

import html
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbformat import NotebookNode

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")
# The directories of a path, up to its last separator. Names may contain inner spaces.
_DIRECTORIES = r"(?:[^\s/\\'\":](?:[^\n/\\'\":]*[^\s/\\'\":])?[/\\]+)+"
_PATH_START = r"(?<![^\s'\"(=`])"
_WINDOWS_DIRECTORY = re.compile(rf"{_PATH_START}(?:[A-Za-z]:[/\\]+|\\{{2,4}}){_DIRECTORIES}")
_POSIX_DIRECTORY = re.compile(rf"{_PATH_START}~?/{_DIRECTORIES}")


def redact_paths(text: str) -> str:
    """Reduce the absolute paths in `text` to file names, and remove ANSI color codes."""
    text = _ANSI_ESCAPE.sub("", text)
    text = _WINDOWS_DIRECTORY.sub("", text)
    return _POSIX_DIRECTORY.sub(_redact_local_directory, text)


def redact_notebook(
    notebook: NotebookNode, redacted_parameters: dict[str, Any], directories: list[Path]
) -> None:
    """Replace the injected parameters of `notebook`, and remove `directories` from its outputs."""
    from papermill.translators import translate_parameters

    directory_pattern = _compile_directory_pattern(directories)
    notebook.metadata["papermill"] = {"parameters": redacted_parameters}
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", []):
            cell.source = translate_parameters("python3", "python", redacted_parameters)
        if cell.cell_type == "code":
            # Widgets need a kernel, which a static page does not have.
            cell.outputs = [output for output in cell.outputs if not _is_widget(output)]
            for output in cell.outputs:
                _redact_output(output, directory_pattern)


def _redact_local_directory(match: re.Match[str]) -> str:
    """Keep text such as "mg /kg/day", whose first component is not a directory on this machine."""
    top_directory = "/".join(match[0].split("/")[:2])
    return "" if top_directory.startswith("~") or os.path.lexists(top_directory) else match[0]


def _compile_directory_pattern(directories: list[Path]) -> re.Pattern[str]:
    """Match any of `directories` except a root, literal or HTML-escaped, the longest first."""
    names = {str(directory) for directory in directories if directory != directory.parent}
    alternatives = "|".join(
        re.escape(spelling)
        for name in sorted(names, key=len, reverse=True)
        for spelling in (name, html.escape(name))
    )
    return re.compile(rf"(?<![\w+/])(?:{alternatives})(?![\w+-])[/\\]?")


def _is_widget(output: NotebookNode) -> bool:
    return any("widget" in mime_type for mime_type in output.get("data", ()))


def _redact_output(output: NotebookNode, directory_pattern: re.Pattern[str]) -> None:
    for key in ("text", "evalue"):
        if key in output:
            output[key] = redact_paths(directory_pattern.sub("", output[key]))
    if "traceback" in output:
        output.traceback = [redact_paths(line) for line in output.traceback]
    for mime_type, content in output.get("data", {}).items():
        if mime_type.startswith("text/"):
            text = directory_pattern.sub("", content)
            output.data[mime_type] = redact_paths(text) if mime_type == "text/plain" else text

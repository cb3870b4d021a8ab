"""Helpers that create, update and read ipywidgets controls."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets

FULL_LABEL_STYLE = {"description_width": "initial"}  # ipywidgets truncates long labels by default


def create_row(*controls: widgets.Widget) -> widgets.HBox:
    """Lay out `controls` in a row that wraps."""
    return widgets.HBox(controls, layout={"flex_flow": "row wrap", "align_items": "center"})


def create_dropdown(description: str) -> widgets.Dropdown:
    return widgets.Dropdown(
        description=description, style=FULL_LABEL_STYLE, layout={"width": "230px"}
    )


def create_path_field(description: str, placeholder: str) -> widgets.Combobox:
    return widgets.Combobox(
        description=description,
        placeholder=placeholder,
        style=FULL_LABEL_STYLE,
        layout={"width": "340px"},
    )


def list_files(suffixes: Collection[str]) -> list[str]:
    """Return the names in the working directory that end in one of `suffixes`."""
    return sorted(path.name for path in Path().iterdir() if path.suffix.lower() in suffixes)


def build_dropdown_options(
    values: Iterable[Any], empty_label: str, empty_value: Any = None
) -> list[tuple[str, Any]]:
    """Return a `(label, value)` option for each of `values`, after one that selects nothing."""
    return [(empty_label, empty_value), *((str(value), value) for value in values)]


def set_dropdown_options(
    dropdown: widgets.Dropdown, options: Sequence[Any], default_index: int = 0
) -> None:
    """Replace the options of `dropdown`, and keep its selection if that is still among them."""
    values = [option[1] if isinstance(option, tuple) else option for option in options]
    previous_value = dropdown.value
    had_selection = dropdown.index is not None
    dropdown.options = options
    if had_selection and previous_value in values:
        dropdown.index = values.index(previous_value)
    elif values:
        dropdown.index = default_index % len(values)


def parse_path(text: str) -> Path:
    # "Copy as path" on Windows adds quotes.
    return Path(text.strip().strip('"')).expanduser()


def parse_paths(text: str) -> list[str]:
    """Split `text` at semicolons, and expand `*` in file names.

    A pattern without matches is returned unchanged, so that the reader's error names it.
    """
    entries = [text] if Path(text).is_file() else text.split(";")
    paths: list[Path] = []
    for entry in filter(str.strip, entries):
        path = parse_path(entry)
        matches = sorted(path.parent.glob(path.name)) if "*" in path.name else []
        paths += matches or [path]
    return [str(path) for path in paths]

"""Removal of directories from the values that saved files and reports show."""

import os
from pathlib import PurePath
from typing import Any


def strip_directories(value: Any, *, is_path: bool = False) -> Any:
    """Reduce the paths in `value` to file names, recursively, for sharing.

    A string counts as a path if it is absolute and exists. With `is_path`, so does any string that
    is `value` or one of its items. The values of a dict, such as marker genes, are not items.
    """
    if isinstance(value, dict):
        return {name: strip_directories(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [strip_directories(item, is_path=is_path) for item in value]
    if isinstance(value, str) and not is_path:
        is_path = PurePath(value).is_absolute() and os.path.lexists(value)
    if isinstance(value, os.PathLike) or (is_path and isinstance(value, str)):
        return PurePath(value).name
    return value

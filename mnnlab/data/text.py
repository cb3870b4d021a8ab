"""Conversion and ordering of column values and keys as text."""

from collections.abc import Iterable, Sequence

from natsort import natsorted, ns


def format_value(value: object) -> str:
    """Convert an `obs` value to a group name."""
    # pandas converts a column of integers to floats as soon as one value is missing.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def to_key_list(keys: str | Sequence[str] | None) -> list[str]:
    """Convert one key, several keys or `None` to a list."""
    if keys is None:
        return []
    return [keys] if isinstance(keys, str) else list(keys)


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort `names` case-insensitively, with "day 2" before "day 10"."""
    return natsorted(names, alg=ns.IGNORECASE)

"""Numbered references, and the wording of lists."""

from collections.abc import Iterable


class References(list[str]):
    """The references of a paragraph, in order of first citation."""

    def cite(self, reference: str) -> str:
        """Add `reference` if it is new, and return its number in brackets."""
        if reference not in self:
            self.append(reference)
        return f"[{self.index(reference) + 1}]"


def join_phrases(phrases: Iterable[str], conjunction: str = "and") -> str:
    """Join `phrases` as "a, b and c"."""
    *leading, last = phrases
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format `count` with its noun, as "1 cell" or "1,200 cells"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_settings(settings: dict[str, object]) -> str:
    """Format the non-empty `settings` as comma-separated assignments."""
    return ", ".join(
        f"{name} = {value!r}" for name, value in settings.items() if value not in (None, {}, [])
    )

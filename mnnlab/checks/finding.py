"""The result of one check."""

from dataclasses import dataclass, field
from typing import Any, Literal

type Level = Literal["good", "note", "warning"]

LEVELS: tuple[Level, ...] = ("good", "note", "warning")  # in order of severity
UNSHARED_TYPES_TOPIC = "Over-correction trial"
NEGATIVE_CONTROL_TOPIC = "Invented changes"
CONTROL_EXPERIMENT_TOPICS = (UNSHARED_TYPES_TOPIC, NEGATIVE_CONTROL_TOPIC)


@dataclass(frozen=True)
class Finding:
    """A row of the table that `check` returns. The fields are its columns."""

    topic: str
    level: Level
    text: str
    """Sentences for a report. The first must be a self-contained summary."""
    figures: dict[str, Any] = field(default_factory=dict)
    """The statistics behind `text`, by name."""
    brief: str = ""
    """The main statistics in a few words, for a table of several runs."""


def join_examples(descriptions: list[str], max_count: int = 8) -> str:
    """Join the first `max_count` descriptions with semicolons, and count the rest."""
    examples = descriptions[:max_count]
    if len(descriptions) > max_count:
        examples.append(f"and {len(descriptions) - max_count} more")
    return "; ".join(examples)


def classify_level(value: float, *, note_above: float, warning_above: float) -> Level:
    """Return the level of a statistic `value` for which higher is worse."""
    if value > warning_above:
        return "warning"
    return "note" if value > note_above else "good"


def choose_level(*, is_warning: bool, is_note: bool) -> Level:
    """Return the most severe level that applies."""
    if is_warning:
        return "warning"
    return "note" if is_note else "good"

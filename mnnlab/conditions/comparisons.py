"""The pairs of conditions that a design compares."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from mnnlab.conditions.columns import is_continuous, order_reference_level_first
from mnnlab.data.spelling import normalize_spelling
from mnnlab.data.text import format_value
from mnnlab.errors import InputError, build_unknown_name_error


class Comparison(NamedTuple):
    """Two levels of the condition. For a continuous condition, both are the column's name."""

    treated: str
    control: str
    interaction_levels: tuple[str, str] | None = None
    """The two levels of a second factor, between which the response is compared."""

    @property
    def title(self) -> str:
        if self.treated == self.control:
            effect = f"per unit of {self.treated}"
        else:
            effect = f"{self.treated} against {self.control}"
        if not self.interaction_levels:
            return effect
        level, reference_level = self.interaction_levels
        return f"{effect}, in {level} against {reference_level}"


def list_levels(values: pd.Series, column: pd.Series, parameter: str) -> list[str]:
    """List the levels in the samples' `values` of the `obs` `column`, the reference level first."""
    levels = order_reference_level_first(values.unique().tolist(), column)
    if len(levels) < 2:
        raise InputError(
            f"Every cell has {levels[0]!r} in {parameter}. Name another column.",
            parameter=parameter,
        )
    return levels


def list_comparisons(
    conditions: pd.Series, column: pd.Series, control: str | None, contrast: Sequence[str] | None
) -> list[Comparison]:
    """List `contrast` alone, or else every level of `conditions` against the reference level."""
    if is_continuous(conditions):
        return [Comparison(str(conditions.name), str(conditions.name))]
    levels = list_levels(conditions, column, "condition_key")
    if contrast is None:
        reference = levels[0] if control is None else _resolve_level(control, levels)
        return [Comparison(level, reference) for level in levels if level != reference]

    pair = [] if isinstance(contrast, str) else [_resolve_level(name, levels) for name in contrast]
    if len(pair) != 2 or pair[0] == pair[1]:
        raise InputError(
            f"contrast={contrast!r} is not valid. Give two conditions: (treated, control).",
            parameter="contrast",
        )
    if control is not None and _resolve_level(control, levels) != pair[1]:
        raise InputError(
            f"contrast={contrast!r} is not valid with control={control!r}. Give two conditions, "
            "(treated, control), and omit control.",
            parameter="contrast",
        )
    return [Comparison(pair[0], pair[1])]


def _resolve_level(requested_level: object, levels: list[str]) -> str:
    """Match `requested_level` to one of `levels`, in any spelling that is unambiguous."""
    name = format_value(requested_level)
    if name in levels:
        return name
    matches = [level for level in levels if normalize_spelling(level) == normalize_spelling(name)]
    if len(matches) != 1:
        raise build_unknown_name_error("condition", name, levels)
    return matches[0]

"""Interpretation of design columns: continuous covariates, donors and reference levels."""

import re
from collections.abc import Sequence

import pandas as pd

from mnnlab.data.text import format_value, sort_naturally
from mnnlab.errors import InputError, format_names

_INDIVIDUAL_PATTERN = (
    "donor|patient|subject|individual|participant|person|animal|mouse|rat|fish|embryo|volunteer|pid"
)
_IDENTIFIER_PATTERN = (
    f"{_INDIVIDUAL_PATTERN}|id|no|nr|number|code|sample|library|replicate|rep|pair|litter|cage|family|batch"
    "|run|lane|plate|pool|chip|well|site|centre|center|cohort|group|arm|condition|treatment|genotype"
    "|cluster|line|clone|experiment|type|class|category"
)
_IDENTIFIER_SUFFIXES = ("id", "no", "nr", "number", "code")
_CONTINUOUS_PATTERN = (
    r"age|bmi|weight|height|dose|dosage|conc\w*|time|duration|hours?|days|weeks?|months?|years?|pmi"
    r"|rin|score|level|load|depth|percent|pct|viability"
)
# Names of reference levels, from the most to the least specific.
_CONTROL_PATTERNS = (
    "controls?|ctrl|ctl|ctr|cntrl|con",
    "untreated|untr|unstim(ulated)?|uninfected|unexposed|vehicle|veh|dmso|pbs|saline|mock|sham|placebo"
    "|scr(ambled?)?|ntc?|nontargeting|healthy|hc|normal|baseline|reference|wt|wildtype|naive",
    "pre|pretreatment|before|resting|none|no|non|neg(ative)?|false|normoxia|chow|(d|day|t|h|week)?0[a-z]*",
)


def is_continuous(column: pd.Series) -> bool:
    """Return whether a parsed design column is continuous. Categorical ones hold strings."""
    return pd.api.types.is_float_dtype(column)


def is_individual_key(key: str) -> bool:
    """Return whether the column name `key` denotes individuals, as "donor_id" does."""
    tokens = [token for token in _tokenize_name(key) if token not in _IDENTIFIER_SUFFIXES]
    return bool(tokens and re.fullmatch(f"({_INDIVIDUAL_PATTERN})s?(id)?", tokens[-1]))


def parse_continuous_covariate(column: pd.Series, *, is_covariate: bool) -> pd.Series | None:
    """Convert `column`, with one value per sample, to floats. Return `None` if it is categorical.

    The last informative token of the column's name decides, as in "donor_age". Without one, a
    covariate is categorical if it has only integers that each occur in several samples. Numbers
    that are stored as text can be continuous only in a covariate.
    """
    is_text = not pd.api.types.is_numeric_dtype(column)
    numbers = pd.to_numeric(column.astype(object), errors="coerce").astype(float)
    if numbers.nunique() < 3 or (is_text and not is_covariate):
        return None
    is_integer = (numbers % 1 == 0).all()
    for token in reversed(_tokenize_name(str(column.name))):
        if re.fullmatch(_CONTINUOUS_PATTERN, token):
            if numbers.hasnans:
                raise InputError(
                    f"{column.name!r} is a measurement, but has "
                    f"{format_names(column[numbers.isna()].unique())}. "
                    "Give every sample a number, or leave the column out.",
                    parameter="covariates" if is_covariate else "condition_key",
                )
            return numbers
        if is_integer and re.fullmatch(f"({_IDENTIFIER_PATTERN})(id)?", token):
            return None
    if numbers.hasnans:
        return None
    if not is_integer or not is_covariate:
        return numbers
    return None if is_text or numbers.value_counts().min() > 1 else numbers


def order_reference_level_first(levels: Sequence[str], column: pd.Series) -> list[str]:
    """Order the `levels` of `column` with the reference level first.

    An ordered categorical keeps its order. Otherwise the level named most like a control is first.
    """
    if not isinstance(column.dtype, pd.CategoricalDtype):
        ordered = sort_naturally(levels)
    else:
        categories = [format_value(category).strip() for category in column.cat.categories]
        ordered = sorted(levels, key=lambda level: categories.index(level.strip()))
        if column.cat.ordered:
            return ordered
        if categories == sorted(categories):  # pandas' default order, not the user's choice
            ordered = sort_naturally(levels)
    reference = max(ordered, key=lambda level: _score_as_control(level, levels))
    return [reference, *(level for level in ordered if level != reference)]


def _score_as_control(level: str, levels: Sequence[str]) -> float:
    """Score how strongly the name of `level` indicates a control. 0 means no indication."""
    tokens = _tokenize_name(level)
    other_names = {"".join(_tokenize_name(name)) for name in levels if name != level}
    negation = re.fullmatch("(?:un|non|no)(.+)", "".join(tokens))
    if negation and negation[1] in other_names:
        return len(_CONTROL_PATTERNS)  # as with "uninjured" and "injured"
    score = 0
    for weight, pattern in enumerate(reversed(_CONTROL_PATTERNS), 1):
        score += weight * sum(bool(re.fullmatch(pattern, token)) for token in tokens)
    # Among equal scores, prefer the shorter name.
    return score + 1 / (1 + len(tokens)) if score else 0


def _tokenize_name(name: str) -> list[str]:
    """Split `name` into lowercase tokens at punctuation and camel case. "wild type" is one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][A-Za-z])", " ", name).casefold()
    spaced = re.sub(r"(wild)[\W_]*(type)", r"\1\2", spaced)
    return re.findall(r"[^\W_]+(?:\.\d+)?", spaced)

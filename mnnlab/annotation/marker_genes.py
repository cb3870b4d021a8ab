"""Gene names in the fields of a marker table."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from mnnlab.data.features import find_genes

MISSING_VALUES = frozenset({"", "NA", "N/A", "#N/A", "NaN", "nan", "None", "NULL", "null", "-"})

_SEPARATORS = re.compile(r"[\s,;|\[\]\"]+|/{2,}")
_SIGNED_GENE = re.compile(r"([-−–+](?=[A-Za-z]))?(.*?\w\)?)([-−–+]?)")
_SYMBOL = re.compile(r"(?=.*[A-Za-z])(?=.*\d|[A-Z.-]{3,}$)[\w.:()@-]+", re.ASCII)
_SHORT_WORD = re.compile(r"[A-Za-z][\w.-]{2,6}", re.ASCII)
_SCORED_FIELDS = 200


def split_genes(field: str) -> list[str]:
    """Split a list of genes, including CellMarker's `A, [B, C], NA` and Python's `['A', 'B']`."""
    tokens = (token.strip("'") for token in _SEPARATORS.split(field))
    return [token for token in tokens if token not in MISSING_VALUES]


def split_sign(token: str) -> tuple[str, int]:
    """Split `CD3E-` or `-CD3E` into `("CD3E", -1)`. `CD3E+` and `CD3E` are positive."""
    match = _SIGNED_GENE.fullmatch(token)
    if match is None:
        return token, 1
    return match[2], 1 if {match[1], match[3]} <= {None, "", "+"} else -1


def is_prose(field: str) -> bool:
    """Return whether `field` is a phrase, in which most words are in lower case."""
    words = field.split()
    n_lowercase_words = sum(word.isalpha() and word.islower() for word in words)
    return len(words) > 1 and 2 * n_lowercase_words >= len(words)


def score_as_genes(fields: Iterable[str], var: pd.DataFrame | None) -> float:
    """Score from 0 to 1 how much `fields` look like genes.

    A gene of `var` scores 1. Without `var`, so does a name shaped like `CD3E` or `GNLY`, and a
    short word such as `Ptprc` scores 0.5. With `var`, shapes count half.
    """
    distinct_fields = [field for field in dict.fromkeys(fields) if field not in MISSING_VALUES]
    sample = distinct_fields[:: len(distinct_fields) // _SCORED_FIELDS + 1]
    tokens = [split_sign(token)[0] for field in sample for token in split_genes(field)]
    if not tokens:
        return 0.0
    scores = np.array([_score_shape(token) for token in tokens])
    if var is not None:
        scores = np.where(find_genes(var, tokens) >= 0, 1, scores / 2)
    return float(scores.mean())


def _score_shape(token: str) -> float:
    if _SYMBOL.fullmatch(token):
        return 1.0
    return 0.5 if _SHORT_WORD.fullmatch(token) else 0.0

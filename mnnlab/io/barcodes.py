"""The nucleotide sequence in a cell's name, apart from what tools add before and after it."""

import pandas as pd

_SEQUENCE = "[ACGT]{12,}"


def has_sequences(names: pd.Index) -> bool:
    return len(names) > 0 and bool(names[:100].astype(str).str.contains(_SEQUENCE).all())


def extract_sequences(names: pd.Index) -> pd.Index:
    """`AAAC…` of `ctrl_AAAC…-1`. A name without a sequence is returned whole."""
    return names.astype(str).str.replace(
        rf"^.*?({_SEQUENCE}(?:[-_+]{_SEQUENCE})*).*$", r"\1", regex=True
    )


def extract_affixes(names: pd.Index) -> pd.Index:
    """`ctrl_-1` of `ctrl_AAAC…-1`."""
    return names.astype(str).str.replace(_SEQUENCE, "", regex=True)

"""One type for each column of text: numbers if that loses nothing, and otherwise categories."""

import re
from collections.abc import Collection

import pandas as pd

from mnnlab.errors import warn

_INTEGER = r"0|-?[1-9]\d{0,14}"
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?[iI]nf"
# Leading zeros, more digits than a float holds, or a well or clone such as 2E5.
_IDENTIFIER = r"0\d.*|\d{16,}|\d+E\d+"
_COMMA_GROUPED = r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"
_POINT_GROUPED = r"-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"
_SPACE_GROUPED = r"-?[1-9]\d{0,2}( \d{3})+([.,]\d+)?"
# The last word of a heading under which 3.10 is a name: "donor" and "PatientID", not "donor_age".
_IDENTIFIER_HEADING = re.compile(
    r"(?i)(.*[\W_])?((sample|batch|library|donor|patient|subject|individual|participant|mouse"
    r"|animal|clone|line|plate|run|pool|lot|experiment|cluster|version)[\W_]?(id|no|number|name)?"
    r"|id|code)"
)
_MAX_CODES = 20  # a column with more distinct numbers is a measurement


def infer_column_types(table: pd.DataFrame, identifiers: Collection[str] = ()) -> pd.DataFrame:
    """Convert a table of text. `identifiers`, and columns headed like one, never become floats."""
    columns = {name: _convert_column(text, name in identifiers) for name, text in table.items()}
    return pd.DataFrame(columns, table.index)


def _convert_column(column: pd.Series, is_identifier: bool) -> pd.Series:
    text = column.where(column != "")
    values = pd.Series(text.dropna().unique(), dtype=str)
    if values.str.fullmatch(_INTEGER).all():
        return pd.to_numeric(text)
    if values.isin(["True", "False"]).all() and not text.hasnans and not is_identifier:
        return text == "True"
    is_identifier |= _IDENTIFIER_HEADING.fullmatch(str(column.name)) is not None
    if is_identifier or (numbers := _parse_numbers(values, str(column.name))) is None:
        return text.astype("category")
    return text.map(numbers).astype(float)


def _parse_numbers(values: pd.Series, name: str) -> pd.Series | None:
    """Return the number for each of the distinct `values`, or None if they are not all numbers."""
    has_na = (values == "NA").any()
    values = values[values != "NA"]
    spellings, ambiguous_value = _normalize_separators(values)
    if not spellings.str.fullmatch(_NUMBER).all() or spellings.str.fullmatch(_IDENTIFIER).any():
        return None
    if ambiguous_value:
        warn(
            f"The column {name!r} was read as text, because {ambiguous_value!r} could mean "
            f"{ambiguous_value.replace(',', '')} or {ambiguous_value.replace(',', '.')}. To read "
            "numbers, write them without thousands separators, and with points for decimals."
        )
        return None
    numbers = pd.Series([float(spelling) for spelling in spellings], values.to_numpy())
    is_code_list = len(numbers) <= _MAX_CODES and (has_na or _has_significant_zeros(spellings))
    return None if is_code_list or numbers.duplicated().any() else numbers


def _normalize_separators(values: pd.Series) -> tuple[pd.Series, str | None]:
    """Spell numbers as Python does. Also returns a value whose comma nothing explains, if any."""
    values = values.mask(values.str.fullmatch(_SPACE_GROUPED), values.str.replace(" ", ""))
    with_comma = values[values.str.contains(",", regex=False)]
    if len(with_comma) == 0:
        return values, None
    if with_comma.str.fullmatch(_COMMA_GROUPED).all():
        is_explained = values.str.contains(r"\.|,.*,").any()
        return values.str.replace(",", ""), None if is_explained else with_comma.iloc[0]
    values = values.mask(values.str.fullmatch(_POINT_GROUPED), values.str.replace(".", ""))
    return values.str.replace(",", "."), None


def _has_significant_zeros(spellings: pd.Series) -> bool:
    """Return `True` for 3.10 beside 3.2 or in a series with 3.11, but not beside 3.25 or 0.5."""
    if spellings.str.match(r"-|0\.").any():
        return False
    decimal_counts = spellings.str.replace(r"^[^.]*\.?", "", regex=True).str.len()
    if not spellings.str.fullmatch(r"[1-9]\d*\.\d+0").any():
        return False
    if decimal_counts.nunique() > 1:
        return True
    # Serial numbers mostly have a neighbor that differs by one in the last digit.
    serials = pd.to_numeric(spellings.str.replace(".", ""))
    return bool(((serials + 1).isin(serials) | (serials - 1).isin(serials)).mean() > 0.5)

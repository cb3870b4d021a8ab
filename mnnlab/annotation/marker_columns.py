"""The role of each column in a marker table that has a header and a row for each marker or type."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from mnnlab.annotation.marker_genes import MISSING_VALUES, score_as_genes, split_genes
from mnnlab.errors import InputError, build_unknown_name_error, format_names, warn

type MarkerRecord = tuple[str, str, int]

# Patterns are searched in headings reduced to lower-case words, as "gene symbolmore2".
GENE_HEADING = r"\bgen(e|es)?\d*\b|gene ?(sym|name|id)|marker|symbol|feature|^names$|^strongest$"
GENE_HEADING += r"|^(pos|neg)(itive|ative)?$|^target$"
# Most specific first: CellMarker's `cell_type` is only "Normal cell" or "Cancer cell".
_TYPE_HEADINGS = (
    r"^cell ?names?$",
    r"^cell ?(types?)?$",
    r"cell ?(type|name)",
    r"typ(e|es)?\b|annotation|label|population|identity|lineage",
    r"^(clusters?|groups?)$",
    r"cluster|group|leiden|louvain",
    r"name",
)
SIGN_HEADING = r"^(marker )?(sign|direction|weight)$"
_NEGATIVE_HEADING = r"\b(neg|down|absent|exclu|minus|lack)|\b(not|non|anti|low|dn)\b|symbolmore2"
NOTE_HEADING = r"\b(notes?|comments?|remarks?|references?|refs?|pmid|doi)$|source|descri"
_ANNOTATION_HEADING = rf"{NOTE_HEADING}|gene ?type|marker ?type|biotype|alias|synonym"
TISSUE_HEADING = r"tissue|^organs?$"
EFFECT_HEADING = r"log ?\d* ?(fc|fold)|\bl2?fc\b|^avg diff$"
_RATIO_HEADING = r"fold ?change|^fc$"
_STATISTIC_HEADING = r"^(scores?|z|t|stat|coef(ficient)?|estimate|cohen( ?s)? ?d)$"
_AUC_HEADING = r"^(my |mean )?(auc|auroc)$"
_ADJUSTED_P_HEADING = r"^(p ?(val(ue)?s?)? ?adj(usted)?|(adj(usted)? ?p|q) ?(val(ue)?)?|fdr)$"
_MAX_ADJUSTED_P = 0.05
_MIN_GENE_SCORE = 0.2
_SIGNS = {
    **dict.fromkeys(
        ["+", "pos", "positive", "up", "upregulated", "high", "medium", "true", "yes", "x"], 1
    ),
    "present": 1,
    "absent": -1,
    **dict.fromkeys(["-", "−", "neg", "negative", "down", "downregulated", "low"], -1),
    **dict.fromkeys(["false", "no"], 0),
}
_NEGATIVE_WORDS = {"neg", "negative", "down", "downregulated", "absent"}
_COLUMN_REMEDY = "or pass mnnlab.read_markers(..., {}=...) as the markers."


def matches_heading(pattern: str, heading: str) -> bool:
    heading = re.sub(r"[-−]\)?$", " minus", heading)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", heading).lower().strip()
    return re.search(pattern, words) is not None


def is_type_heading(heading: str) -> bool:
    is_gene_heading = matches_heading(GENE_HEADING, heading)
    return matches_heading("|".join(_TYPE_HEADINGS), heading) and not is_gene_heading


def parse_signs(column: pd.Series) -> pd.Series:
    """Convert numbers and words such as `up` or `-` to 1, 0 or -1. Anything else is NaN."""
    signs = column.str.lower().map(_SIGNS).astype(float)
    return signs.fillna(np.sign(_parse_numbers(column[signs.isna()])))


def require_signs(column: pd.Series, default: int) -> pd.Series:
    """Parse signs, with `default` for a missing value. Raise `InputError` for any other value."""
    signs = parse_signs(column)
    is_invalid = signs.isna() & ~column.isin(MISSING_VALUES)
    if is_invalid.any():
        raise InputError(
            f"The marker table's column {column.name!r} has the value "
            f"{column[is_invalid].iloc[0]!r}. Write 1 for a positive marker and -1 for a "
            "negative one."
        )
    return signs.fillna(default).astype(int)


def is_text(column: pd.Series) -> bool:
    """Return whether `column` has a value other than numbers and signs."""
    values = pd.Series(column[column != ""].head(1000).unique(), dtype=object)
    return bool(parse_signs(values[~values.isin(MISSING_VALUES)]).isna().any())


def read_long_table(
    table: pd.DataFrame,
    var: pd.DataFrame | None,
    type_column: str | None,
    gene_column: str | None,
    tissues: list[str],
) -> list[MarkerRecord]:
    """Extract the markers. The arguments are those of `read_markers`."""
    for name in (type_column, gene_column):
        if name is not None and name not in table:
            raise build_unknown_name_error("column", name, table)
    if {"treated", "control", "comparison"} <= set(table):
        raise InputError(
            "The marker table compares conditions, so its genes do not identify cell types. "
            "Use a table of mnnlab.find_markers."
        )
    candidates = table.drop(columns=type_column or [])
    gene_columns = _find_gene_columns(candidates, var, gene_column)
    if type_column is None:
        # R repeats the genes as row names, with suffixes that make them unique.
        genes = table[next(iter(gene_columns))]
        row_names = [name for name in table if (table[name] == genes).mean() > 0.5]
        type_column = _find_type_column(table.drop(columns=[*gene_columns, *row_names]))
    # A type may be written only beside the first of its markers.
    types = table[type_column].where(table[type_column] != "").ffill()
    is_selected = types.notna() & select_tissues(table, types, tissues)
    annotations = table.drop(columns=[type_column, *gene_columns])
    signs = _find_row_signs(annotations) * _is_significant(annotations)
    if unmarked := sorted(set(types[is_selected]) - set(types[is_selected & (signs != 0)])):
        warn(f"The marker table has no significant gene for {format_names(unmarked)}.")
    rows = is_selected & (signs != 0)
    return [
        (cell_type, gene, int(min(row_sign, column_sign)))
        for name, column_sign in gene_columns.items()
        for cell_type, field, row_sign in zip(
            types[rows], table[name][rows], signs[rows], strict=True
        )
        for gene in split_genes(field)
    ]


def _find_columns(table: pd.DataFrame, pattern: str) -> list[str]:
    return [name for name in table if matches_heading(pattern, name)]


def _find_gene_columns(
    table: pd.DataFrame, var: pd.DataFrame | None, gene_column: str | None
) -> dict[str, int]:
    """Return the sign of each column of genes."""
    named_columns = [
        name
        for name in _find_columns(table, f"{GENE_HEADING}|{_NEGATIVE_HEADING}")
        if not matches_heading(_ANNOTATION_HEADING, name) and is_text(table[name])
    ]
    gene_like = [
        name for name in named_columns if score_as_genes(table[name], var) > _MIN_GENE_SCORE
    ]
    negative = [name for name in gene_like if matches_heading(_NEGATIVE_HEADING, name)]
    positive = [name for name in gene_like if name not in negative]
    if gene_column is not None:
        positive = [gene_column]
    elif not positive:
        positive = [name for name in named_columns if not matches_heading(_NEGATIVE_HEADING, name)]
    positive = positive or _find_unheaded_gene_columns(table.drop(columns=negative), var)
    if not positive:
        raise InputError(
            f"None of the marker table's columns ({format_names(table)}) holds positive marker "
            f"genes. Name one 'gene', {_COLUMN_REMEDY.format('gene_column')}"
        )
    # Beside symbols, other columns spell the same genes as ids, proteins or descriptions.
    symbol_columns = _find_columns(table[positive], "symbol")
    name_columns = [
        name for name in positive if not matches_heading(r"\bids?$|ensembl|gene ?name", name)
    ]
    positive = symbol_columns or name_columns or positive
    return dict.fromkeys(positive, 1) | {name: -1 for name in negative if name not in positive}


def _find_unheaded_gene_columns(table: pd.DataFrame, var: pd.DataFrame | None) -> list[str]:
    type_columns = list(filter(is_type_heading, table))
    scores = {name: score_as_genes(table[name], var) for name in table.drop(columns=type_columns)}
    threshold = max(_MIN_GENE_SCORE, 0.75 * max(scores.values(), default=0))
    return [name for name, score in scores.items() if score > threshold]


def _find_type_column(table: pd.DataFrame) -> str:
    def iterate_candidates() -> Iterator[list[str]]:
        excluded = f"{GENE_HEADING}|{TISSUE_HEADING}|{_ANNOTATION_HEADING}|^column|^row ?names?$"
        filled = table.loc[:, (table != "").any()]
        filled = filled.drop(columns=_find_columns(filled, f"(?!.*cell ?type)^.*({excluded})"))
        for pattern in _TYPE_HEADINGS:
            yield _find_columns(filled, pattern)
        # Without a recognized heading, a constant column cannot identify the types.
        varying = table.loc[:, table.nunique() > 1]
        yield [name for name in filled if name in varying and is_text(filled[name])]
        yield _find_columns(table, "^column sheet$")
        yield [name for name in table if is_text(table[name])]

    candidates = next(filter(None, iterate_candidates()), [])
    remedy = _COLUMN_REMEDY.format("type_column")
    if not candidates:
        raise InputError(f"The marker table names no types. Add a column 'cell_type', {remedy}")
    # Columns agree if they divide the rows alike, as a name and its ontology id do.
    text_columns = [name for name in candidates if is_text(table[name])] or candidates
    if len({tuple(pd.factorize(table[name])[0]) for name in text_columns}) > 1:
        raise InputError(
            f"The marker table's columns {format_names(text_columns)} could each name the types. "
            f"Rename the right one 'cell_type', {remedy}"
        )
    return text_columns[0]


def select_tissues(table: pd.DataFrame, types: pd.Series, tissues: list[str]) -> pd.Series:
    is_selected = pd.Series(not tissues, table.index)
    if not tissues:
        return is_selected
    values = table[_find_columns(table, TISSUE_HEADING)]
    if values.columns.empty:
        raise InputError(f"tissue={tissues[0]!r} needs a marker table with a column 'tissue'.")
    values = values.where(values != "").groupby(types).ffill().fillna("")
    folded = values.map(str.casefold)
    for tissue in tissues:
        is_match = (folded == tissue.strip().casefold()).any(axis=1)
        if not is_match.any():
            raise build_unknown_name_error(
                "tissue", tissue, sorted(set(values.stack()) - MISSING_VALUES)
            )
        is_selected |= is_match
    return is_selected


def _parse_numbers(column: pd.Series) -> pd.Series:
    text = column.str.replace(",", ".").str.replace("−", "-")
    return pd.to_numeric(text, errors="coerce").astype(float)


def _find_row_signs(table: pd.DataFrame) -> pd.Series:
    """Take each row's sign from the most explicit columns. It is 0 where those disagree."""

    def iterate_candidates() -> Iterator[list[pd.Series]]:
        yield [require_signs(table[name], 1) for name in table if _is_sign_column(table[name])]
        for pattern, sign in (("^(is )?(positive|expressed)", 1), ("^(is )?negative", -1)):
            flags = [
                parse_signs(table[name]) > 0
                for name in _find_columns(table, pattern)
                if _is_boolean(table[name])
            ]
            yield [sign * (2 * flag - 1) for flag in flags]
        yield [parse_signs(table[name]) for name in _find_columns(table, EFFECT_HEADING)]
        ratios = [_parse_numbers(table[name]) for name in _find_columns(table, _RATIO_HEADING)]
        yield [np.sign(ratio - 1 if ratio.min() >= 0 else ratio) for ratio in ratios]
        statistics = _find_columns(table, _STATISTIC_HEADING)
        yield [parse_signs(table[name]).fillna(1) for name in statistics]
        areas = _find_columns(table, _AUC_HEADING)
        yield [np.sign(_parse_numbers(table[name]) - 0.5) for name in areas]
        if {"pct.1", "pct.2"} <= set(table):
            yield [np.sign(_parse_numbers(table["pct.1"]) - _parse_numbers(table["pct.2"]))]

    signs = None
    # scanpy's fold changes are NaN for scaled data, and its scores then decide.
    for columns in filter(None, iterate_candidates()):
        values = pd.concat(columns, axis=1)
        highest = values.max(axis=1)
        agreed = highest.mask(highest > values.min(axis=1), 0)
        signs = agreed if signs is None else signs.fillna(agreed)
        if not signs.hasnans:
            break
    return pd.Series(1, table.index) if signs is None else signs.fillna(0)


def _is_boolean(column: pd.Series) -> bool:
    return bool(parse_signs(column).notna().any()) and not is_text(column)


def _is_sign_column(column: pd.Series) -> bool:
    if matches_heading(SIGN_HEADING, str(column.name)):
        return True
    values = column[column != ""].unique()
    words = {value.lower() for value in values} if len(values) <= len(_SIGNS) else set()
    is_level = matches_heading("expression|level", str(column.name)) and "low" in words
    return is_level or words == {"+", "-"} or not words.isdisjoint(_NEGATIVE_WORDS)


def _is_significant(table: pd.DataFrame) -> pd.Series:
    """Mask the significant rows, since scanpy's and mnnlab's tables list every tested gene."""
    if "significant" in table:
        return parse_signs(table["significant"]) > 0
    p_values = table[_find_columns(table, _ADJUSTED_P_HEADING)].apply(_parse_numbers)
    return ~(p_values >= _MAX_ADJUSTED_P).any(axis=1)

"""Resolve the layout of a marker table: long, a binary matrix, or a list of genes for each type."""

import re
from itertools import zip_longest

import pandas as pd

from mnnlab.annotation.marker_columns import (
    EFFECT_HEADING,
    GENE_HEADING,
    NOTE_HEADING,
    SIGN_HEADING,
    TISSUE_HEADING,
    MarkerRecord,
    is_text,
    is_type_heading,
    matches_heading,
    parse_signs,
    read_long_table,
    require_signs,
    select_tissues,
)
from mnnlab.annotation.marker_genes import MISSING_VALUES, is_prose, score_as_genes, split_genes
from mnnlab.annotation.marker_rows import Rows
from mnnlab.errors import InputError, build_unknown_name_error, format_names

_TYPE_HEADING = r"^((cell )?(typ(e|es)?|names?)|celltypes?|clusters?|groups?|labels?|annotations?)$"
_ROLE_HEADING = f"{_TYPE_HEADING}|{SIGN_HEADING}|{EFFECT_HEADING}"
# scanpy's tutorial shortens the fields to their initials.
_SCANPY_FIELDS = {"n": "names", "s": "scores", "l": "logfoldchanges"}
_GROUP_FIELD = re.compile(r"(.+?)_([nslp]|names|scores|logfoldchanges|pvals|pvals_adj)")
_MAX_TITLE_ROWS = 10
_MAX_PROSE_SCORE = 0.7
_MIN_SCORE_MARGIN = 0.1
_LONG_TABLE_REMEDY = "Give it a row for each marker, under the header cell_type,gene."


def extract_markers(
    sheets: dict[str, Rows],
    var: pd.DataFrame | None,
    type_column: str | None,
    gene_column: str | None,
    tissues: list[str],
) -> list[MarkerRecord]:
    """Extract the markers. The genes of `var`, if given, help to tell genes from types."""
    column_names = {name for name in (type_column, gene_column) if name}
    sheets = {name: _drop_titles(rows, column_names) for name, rows in sheets.items() if rows}
    if not sheets:
        return []
    rows = max(sheets.values(), key=lambda rows: sum(len(row) - row.count("") for row in rows))
    table = _build_table(rows)
    tissue_columns = [name for name in table if matches_heading(TISSUE_HEADING, name)]
    matrix = table.drop(columns=tissue_columns)
    flag_columns = _find_flag_columns(matrix)
    # Of a matrix, only the one column of names can be named.
    n_text_columns = sum(is_text(matrix[name]) for name in matrix.drop(columns=flag_columns))
    if flag_columns and (not column_names or len(column_names) == n_text_columns == 1):
        matrix = matrix[select_tissues(table, pd.Series(0, table.index), tissues)]
        return _read_binary_matrix(matrix, flag_columns, var, type_column, gene_column)
    stacked_table = _stack_groups(table)
    if stacked_table is not None and not column_names:
        return read_long_table(stacked_table, var, "group", "names", tissues)
    is_list = not _has_role_headings(rows) or _has_only_gene_headings(table)
    if is_list and not (column_names or tissues):
        return _read_gene_lists(rows, var)
    # Workbooks of DEGs often have a sheet for each cluster.
    names = [name for name in sheets if sheets[name][0] == rows[0]]
    if len(names) > 1:
        table = pd.concat({name: _build_table(sheets[name]) for name in names}).fillna("")
        table = table.assign(**{"column sheet": table.index.get_level_values(0)})
    return read_long_table(table.reset_index(drop=True), var, type_column, gene_column, tissues)


def _drop_titles(rows: Rows, column_names: set[str]) -> Rows:
    """Drop the rows above the header, or else the leading rows that have only one field."""
    wide_indices = [index for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if any(row[1:])]
    for index in wide_indices:
        headings = set(filter(None, rows[index]))
        has_type_heading = any(matches_heading(_TYPE_HEADING, heading) for heading in headings)
        if column_names & headings or (len(headings) > 1 and has_type_heading):
            return rows[index:]
    return rows[min(wide_indices, default=0) :]


def _build_table(rows: Rows) -> pd.DataFrame:
    """Build a table of text, with the first row as its header."""
    header = ["" if name.startswith("Unnamed: ") else name for name in rows[0]]
    table = pd.DataFrame(dict(enumerate(zip_longest(*rows[1:], fillvalue=""))), dtype=object)
    is_header_short = all(len(row) == len(header) + 1 for row in rows[1:])
    if is_header_short and not all(is_text(column) for _, column in table.items()):
        header.insert(0, "")  # R's write.table has no heading for the row names
    names: list[str] = []
    for number, (heading, _) in enumerate(zip_longest(header, table.columns), 1):
        # Fields after a column of genes, without a heading of their own, continue it.
        is_continuation = not heading and names and matches_heading(GENE_HEADING, names[-1])
        name = heading or (names[-1] if is_continuation else f"column {number}")
        names.append(f"{name} {number}" if name in names else name)
    return table.reindex(columns=range(len(names)), fill_value="").set_axis(names, axis=1)


def _stack_groups(table: pd.DataFrame) -> pd.DataFrame | None:
    """Make a long table of scanpy's wide one, with columns such as `B_names` and `B_scores`."""
    pairs = {name: match.groups() for name in table if (match := _GROUP_FIELD.fullmatch(name))}
    if len(pairs) < max(table.shape[1] - 1, 2) or len(set(pairs.values())) < len(pairs):
        return None
    groups: dict[str, dict[str, pd.Series]] = {}
    for name, (group, field) in pairs.items():
        groups.setdefault(group, {})[_SCANPY_FIELDS.get(field, field)] = table[name]
    if not all("names" in columns for columns in groups.values()):
        return None
    group_tables = [pd.DataFrame(columns).assign(group=group) for group, columns in groups.items()]
    return pd.concat(group_tables, ignore_index=True).fillna("")


def _has_role_headings(rows: Rows) -> bool:
    """Return whether the first row names roles, unlike `type 1, Gene1` above `type 2, Gene2`."""
    for index, heading in enumerate(rows[0]):
        values = [row[index] for row in rows[1:20] if len(row) > index and row[index]]
        is_like_values = all(matches_heading(GENE_HEADING, value) for value in values)
        if matches_heading(_ROLE_HEADING, heading) or (
            matches_heading(GENE_HEADING, heading)
            and not (is_like_values and any(map(str.isdigit, heading)))
        ):
            return True
    return False


def _has_only_gene_headings(table: pd.DataFrame) -> bool:
    """Return whether each column is a type's list, under a heading such as `B cell markers`."""
    return table.shape[1] > 1 and all(matches_heading(". markers?$", name) for name in table)


def _find_flag_columns(table: pd.DataFrame) -> list[str]:
    """Return the 0/1 columns if the table is a binary matrix."""
    flag_columns = [name for name in table if _has_flags(table[name])]
    if any(matches_heading(_ROLE_HEADING, name) for name in flag_columns):
        return []
    other_columns = [
        name for name in table.drop(columns=flag_columns) if not name.startswith("column ")
    ]
    text_columns = [name for name in table.drop(columns=flag_columns) if is_text(table[name])]
    if not text_columns or set(other_columns) - set(text_columns):
        return []
    # A long table has a column of types beside its genes, and may have flags too.
    is_long = len(text_columns) > 1 and (
        len(flag_columns) < 2 or any(is_type_heading(name) for name in text_columns)
    )
    return [] if is_long else flag_columns


def _has_flags(column: pd.Series) -> bool:
    values = column[column != ""].head(1000)
    numbers = pd.to_numeric(values.str.replace(",", "."), errors="coerce").dropna()
    return bool(numbers.isin([-1, 0, 1]).all() and parse_signs(values).notna().mean() > 0.5)


def _read_binary_matrix(
    table: pd.DataFrame,
    flag_columns: list[str],
    var: pd.DataFrame | None,
    type_column: str | None,
    gene_column: str | None,
) -> list[MarkerRecord]:
    text_columns = [name for name in table.drop(columns=flag_columns) if is_text(table[name])]
    named_column = gene_column or type_column
    if named_column and named_column not in text_columns:
        raise build_unknown_name_error("column", named_column, text_columns)
    index_column = named_column or max(
        text_columns, key=lambda name: score_as_genes(table[name], var)
    )
    flags = table[table[index_column] != ""].set_index(index_column)[flag_columns]
    signs = flags.apply(require_signs, default=0)
    margin = score_as_genes(signs.index, var) - score_as_genes(signs.columns, var)
    if named_column:
        margin = 1 if gene_column else -1
    elif matches_heading(GENE_HEADING, index_column):
        margin = 1
    elif matches_heading(_TYPE_HEADING, index_column):
        margin = -1
    if abs(margin) < _MIN_SCORE_MARGIN:
        raise InputError(
            f"In the marker matrix, either {format_names(signs.index, 3)} or "
            f"{format_names(flag_columns, 3)} could be the genes. Head the first column 'gene' "
            "or 'cell_type'."
        )
    by_type = signs if margin > 0 else signs.T
    return [
        (str(cell_type), gene, int(sign))
        for cell_type, column in by_type.items()
        for gene, sign in column[column != 0].items()
    ]


def _read_gene_lists(rows: Rows, var: pd.DataFrame | None) -> list[MarkerRecord]:
    """Read a table whose types are its first row, or its first or last column."""
    columns = _remove_notes([list(column) for column in zip_longest(*rows, fillvalue="")], var)
    is_numbered = all(name.isdecimal() for name in columns[0])  # clusters, unlike R's row numbers
    named_columns = [column for column in columns[is_numbered:] if _has_names(column)]
    columns = columns[:is_numbered] + named_columns or columns
    candidates = {"first column": _list_by_row(columns[0], columns[1:], var)}
    if len(columns) == 2:
        candidates["last column"] = _list_by_row(columns[1], columns[:1], var)
    headings = [column[0] for column in columns]
    if all(headings) and len(set(headings)) == len(headings):
        candidates["first row"] = [(column[0], field) for column in columns for field in column[1:]]
    scores = {name: _score_pairs(pairs, var) for name, pairs in candidates.items()}
    best_score = max(scores.values())
    plausible = [name for name in scores if scores[name] > best_score - _MIN_SCORE_MARGIN]
    if best_score < _MIN_SCORE_MARGIN or len(plausible) > 1:
        raise InputError(
            "Cannot tell the types from the genes in the marker table, whose first row is "
            f"{format_names(rows[0], 4)}. {_LONG_TABLE_REMEDY}"
        )
    pairs = candidates[plausible[0]]
    return [(cell_type, gene, 1) for cell_type, field in pairs for gene in split_genes(field)]


def _remove_notes(columns: list[list[str]], var: pd.DataFrame | None) -> list[list[str]]:
    """Drop the columns of remarks after the first, known by their heading or by their prose."""

    def is_note(column: list[str]) -> bool:
        fields = list(filter(None, column[1:]))
        phrases = list(filter(is_prose, fields))
        is_unlike_genes = score_as_genes(phrases, var) < _MAX_PROSE_SCORE
        has_prose = len(columns) > 2 and 2 * len(phrases) > len(fields) and is_unlike_genes
        return has_prose or matches_heading(NOTE_HEADING, column[0])

    other_columns = [column for column in columns[1:] if not is_note(column)]
    return [columns[0], *other_columns] if other_columns else columns


def _has_names(column: list[str]) -> bool:
    """Return `False` for row numbers and scores, whatever their heading."""
    return is_text(pd.Series(column[1:] if any(column[1:]) else column))


def _list_by_row(
    types: list[str], columns: list[list[str]], var: pd.DataFrame | None
) -> list[tuple[str, str]]:
    """Pair each type with its row's fields, without an unrecognized header or descriptions."""
    start = int(bool(columns) and _is_header([types, *columns], var))
    scores = [score_as_genes(column[start:], var) for column in columns]
    if len(columns) > 1 and scores[0] < scores[1] / 2:  # as in a GMT file
        columns = columns[1:]
    filled_types = pd.Series(types, dtype=object).where(lambda names: names != "").ffill()
    return [
        (filled_types[index], column[index])
        for index in range(start, len(types))
        for column in columns
        if pd.notna(filled_types[index]) and column[index] not in MISSING_VALUES
    ]


def _is_header(columns: list[list[str]], var: pd.DataFrame | None) -> bool:
    first_row = [column[0] for column in columns]
    heading_score = score_as_genes(first_row[1:], var)
    gene_score = score_as_genes((field for column in columns[1:] for field in column[1:]), var)
    return heading_score < gene_score / 5


def _score_pairs(pairs: list[tuple[str, str]], var: pd.DataFrame | None) -> float:
    """Score how much more the supposed genes look like genes than the supposed types do."""
    gene_score = score_as_genes((field for _, field in pairs), var)
    return gene_score - score_as_genes((cell_type for cell_type, _ in pairs), var)

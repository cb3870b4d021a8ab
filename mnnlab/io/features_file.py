"""Detection of the id, symbol and feature type columns of a features file, by their contents."""

import pandas as pd

from mnnlab.data.features import GENE_FEATURE_TYPE, OTHER_FEATURES

_ID = r"([\w.-]+_)?([A-Za-z]{2,}[_:]?\d{6,}|AT[1-5CM]G\d{5})(\.\d+)?(_PAR_Y)?"


def describe_features(fields: pd.DataFrame) -> pd.DataFrame:
    """Build `var` from the text columns `fields`. If ambiguous, ids precede symbols, as in 10x."""
    if fields.shape[1] == 1 and fields[0].str.contains(r"^\S+[ ,]\S").all():
        fields = fields[0].str.split("[ ,]", n=2, expand=True, regex=True).fillna("")
    columns = [column.str.strip() for _, column in fields.items()]
    type_columns = [column for column in columns if _is_feature_type_column(column)]
    name_columns = [column for column in columns if _is_name_column(column)]
    text_columns = [column for column in name_columns if not column.str.fullmatch(r"\d*").all()]
    candidates = text_columns or name_columns or columns
    id_columns = [column for column in candidates if _is_id_column(column)]
    if id_columns:
        identifiers = id_columns[0]
        symbols = next((column for column in candidates if not _is_id_column(column)), identifiers)
    else:
        identifiers = (name_columns or columns)[0]
        symbols = candidates[:2][-1]
    var = pd.DataFrame({"gene_ids": identifiers.to_numpy()})
    if type_columns:
        var["feature_types"] = type_columns[0].to_numpy()
    return var.set_axis(symbols.where(symbols != "", identifiers).to_numpy())


def _is_name_column(column: pd.Series) -> bool:
    return not _is_feature_type_column(column) and column.nunique() > (column != "").sum() / 2


def _is_id_column(column: pd.Series) -> bool:
    return bool(column.str.fullmatch(_ID).mean() > 0.5)


def _is_feature_type_column(column: pd.Series) -> bool:
    is_gene_type = column.str.fullmatch(GENE_FEATURE_TYPE, case=False)
    is_other_type = column.str.fullmatch(OTHER_FEATURES.pattern, case=False)
    return bool(is_gene_type.sum() > 1 or (is_gene_type | is_other_type).mean() > 0.5)

"""Each cell type's marker genes, from a dict or a table."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd
import yaml

from mnnlab.annotation.marker_columns import MarkerRecord, parse_signs
from mnnlab.annotation.marker_genes import MISSING_VALUES, split_genes, split_sign
from mnnlab.annotation.marker_layout import extract_markers
from mnnlab.annotation.marker_rows import convert_to_rows, read_sheets
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError, format_names, warn
from mnnlab.io.paths import resolve_paths

type Markers = Mapping[str, str | Sequence[str]] | pd.DataFrame | str | os.PathLike[str]

_MAX_SHARED_GENES = 20  # more are a ranking of all genes
_MAPPING_FORMATS = (".json", ".yml", ".yaml")
_EXAMPLE = "{'B cell': ['MS4A1']}"


def read_markers(
    source: Markers,
    *,
    type_column: str | None = None,
    gene_column: str | None = None,
    tissue: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Read marker genes into one table, which every `markers` parameter accepts.

    Parameters
    ----------
    source
        A `.csv`, `.tsv` or `.xlsx` file, a DataFrame, or a dict of each type's genes, also in a
        JSON or YAML file. A table may be a DEG table of Seurat, scanpy or mnnlab; ScType's,
        CellMarker's or PanglaoDB's; a 0/1 matrix; or have a row or a column of genes for each
        type. `CD3E-` is a negative marker.
    type_column, gene_column
        The columns of cell types and of positive markers. If `None`, they are detected.
    tissue
        Keep only the rows of this tissue, or of these, by the table's tissue or organ columns.
        If `None`, a type has its markers from every tissue.

    Returns
    -------
    pandas.DataFrame
        One row per marker, with the columns `cell_type`, `gene`, and `sign`, which is 1 if the
        type expresses the gene and -1 if it does not. Of a DEG table, only significant genes are
        included.

    Raises
    ------
    InputError
        If there are no markers, the layout is ambiguous, or a column or tissue does not exist.

    Examples
    --------
    >>> mnnlab.read_markers({"NK": ["GNLY", "CD3E-"]})
      cell_type  gene  sign
    0        NK  GNLY     1
    1        NK  CD3E    -1
    """
    return resolve_markers(source, None, type_column, gene_column, to_key_list(tissue))


def resolve_markers(
    source: Markers,
    var: pd.DataFrame | None,
    type_column: str | None = None,
    gene_column: str | None = None,
    tissues: Sequence[str] = (),
) -> pd.DataFrame:
    """Read markers as `read_markers` does, using `var` to distinguish genes from types."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _MAPPING_FORMATS:
        source = _load_mapping(resolve_paths(source)[0])
    if isinstance(source, Mapping | pd.Series):
        if type_column or gene_column or tissues:
            raise InputError("type_column, gene_column and tissue need a table, not a dict.")
        return _build_marker_table(_read_mapping(source))
    if isinstance(source, pd.DataFrame):
        sheets = {"": convert_to_rows(source)}
    elif isinstance(source, str | os.PathLike):
        sheets = read_sheets(resolve_paths(source)[0])
    else:
        raise InputError(
            f"markers must be a table, its path, or a dict such as {_EXAMPLE}, "
            f"not {type(source).__name__}."
        )
    records = extract_markers(sheets, var, type_column, gene_column, list(tissues))
    table = _build_marker_table(records)
    _reject_full_rankings(table)
    return table


def _reject_full_rankings(table: pd.DataFrame) -> None:
    """Reject a ranking of all genes for every type, such as scanpy's `names` field alone."""
    positive = table[table["sign"] > 0]
    n_types = positive["cell_type"].nunique()
    n_genes = positive["gene"].nunique()
    if n_types > 1 and n_genes > _MAX_SHARED_GENES and len(positive) == n_types * n_genes:
        raise InputError(
            f"Every type lists the same {n_genes:,} genes, so none is a marker. Give the table "
            "with its fold changes, as scanpy.get.rank_genes_groups_df returns it."
        )


def convert_to_dict(source: Markers) -> dict[str, list[str]]:
    """Convert markers to the form that a study file stores, with `CD3E-` for a negative one."""
    markers: dict[str, list[str]] = {}
    for cell_type, gene, sign in read_markers(source).itertuples(index=False):
        markers.setdefault(cell_type, []).append(gene if sign > 0 else f"{gene}-")
    return markers


def _load_mapping(path: Path) -> Mapping[str, str | Sequence[str]]:
    """Load every value as text, so that a gene NO or a cluster 007 keeps its name."""
    remedy = f"Write each type's genes, as in {_EXAMPLE}."
    try:
        text = path.read_text(encoding="utf-8-sig").expandtabs()
        mapping = yaml.load(text, yaml.BaseLoader)  # JSON is YAML too
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path.name}: {error}. {remedy}") from error
    if not isinstance(mapping, dict):
        raise InputError(f"{path.name} does not map types to genes. {remedy}")
    return mapping


def _read_mapping(source: Mapping[str, str | Sequence[str]] | pd.Series) -> list[MarkerRecord]:
    records = []
    for cell_type, genes in source.items():
        signed_genes = _list_signed_genes(genes, cell_type)
        if not signed_genes:
            raise InputError(f"Give at least one marker gene for {cell_type!r}, as {_EXAMPLE}.")
        records += [(str(cell_type), gene, sign) for gene, sign in signed_genes]
    return records


def _list_signed_genes(genes: object, cell_type: object) -> list[tuple[str, int]]:
    """Parse a list, text, `{"positive": [...], "negative": [...]}` or `{"CD3E": -1}`."""
    if not isinstance(genes, Mapping):
        names = split_genes(genes) if isinstance(genes, str) else genes
        tokens = [str(name).strip() for name in names] if isinstance(names, Iterable) else []
        return [(token, 1) for token in tokens if token not in MISSING_VALUES]
    signed_genes = []
    for key, value in genes.items():
        key_sign, value_sign = parse_signs(pd.Series([str(key), str(value)]))
        if abs(key_sign) == 1:
            signed_genes += [(gene, int(key_sign)) for gene, _ in _list_signed_genes(value, key)]
        elif pd.isna(value_sign):
            raise InputError(
                f"The markers of {cell_type!r} have the key {key!r}. Give a list of genes, or "
                "lists under 'positive' and 'negative'."
            )
        elif value_sign:
            signed_genes.append((str(key), int(value_sign)))
    return signed_genes


def _build_marker_table(records: list[MarkerRecord]) -> pd.DataFrame:
    """Merge spellings of a type, apply signs written after genes, and drop repeats."""
    spellings: dict[str, str] = {}
    rows = []
    for raw_type, token, sign in records:
        cell_type = " ".join(raw_type.split())
        gene, suffix_sign = split_sign(token)
        cell_type = spellings.setdefault(cell_type.casefold(), cell_type)
        rows.append((cell_type, gene, min(sign, suffix_sign)))
    table = pd.DataFrame(rows, columns=["cell_type", "gene", "sign"]).drop_duplicates()
    is_contradictory = table.duplicated(["cell_type", "gene"], keep=False)
    if is_contradictory.any():
        pairs = (table["gene"] + " of " + table["cell_type"])[is_contradictory].unique()
        warn(
            f"Markers that are both positive and negative were left out: {format_names(pairs, 5)}."
        )
    table = table[~is_contradictory]
    if not (table["sign"] > 0).any():
        raise InputError(f"There are no positive markers. Give some for each type, as {_EXAMPLE}.")
    type_order = pd.factorize(table["cell_type"])[0].argsort(kind="stable")
    return table.iloc[type_order].reset_index(drop=True)

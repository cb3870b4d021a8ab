"""Interpretation of a count table's row and column names: genes, cells or annotations."""

import re
from collections.abc import Callable, Set
from typing import Literal

import numpy as np
import pandas as pd

from mnnlab.errors import InputError, format_names

type GenesIn = Literal["rows", "columns"]

GENE_ANNOTATION_PATTERN = (
    r"chr(om(osome)?)?|start|end|strand|(gene|effective|transcript)?[ _.]?(length|width)"
    r"|(entrez|gene)[ _.]?(gene)?[ _.]?id"
)
CELL_ANNOTATION_PATTERN = (
    r"(batch|(seurat_|assigned_)?clusters?|leiden|louvain|sample|donor|patient|condition|treatment"
    r"|group|label|cell[ _.]?type|replicate|plate|lane|day|time(point)?|age|sex)([ _.]?id)?"
    r"|orig.ident|n_?(genes?|counts?|umis?|features?|reads)([_.].*)?|(percent|pct|total)[_.].+|.+_snn_res.*"
    r"|(umap|tsne)_?\d|pc_\d+|.+[_.]score"
)
_GENE = re.compile(
    r"ENS[A-Z]*G\d{6}|gene|FBgn\d|WBGene\d|AT[1-5]G\d|MT-|RP[LS]\d|SLC\d|ZNF\d|ZFP\d|TMEM\d"
    r"|(ACTB|GAPDH|MALAT1|B2M)$",
    re.IGNORECASE,
)
_BARCODE = re.compile("[ACGT]{8}")
_CELL = re.compile("cell|barcode", re.IGNORECASE)
_DATE = (
    r"\d\d?[-. ]+(Mar|Mrz|Sep|Oct|Okt|Dec|Dez|Nov|Feb|Apr)$|(Mar|Sep)-\d\d$"
    r"|\d+[-/]\d\d?[-/]\d+( 00:00:00)?$"
)


def is_annotation_name(names: pd.Index, pattern: str) -> np.ndarray:
    """Mask the `names` that match `pattern`, unless they are numbered like all other names.

    Beside GC_1 and GC_2, PC_1 is a plasma cell and not a principal component.
    """
    is_match = np.asarray(names.str.fullmatch(pattern, case=False), bool)
    is_numbered = np.asarray(names.str.fullmatch(r"[A-Za-z]+_\d+"), bool)
    return is_match & ~is_numbered if is_numbered[~is_match].all() else is_match


def infer_gene_axis(
    file_name: str, index_header: str, rows: pd.Index, columns: pd.Index, metadata_cells: Set[str]
) -> GenesIn:
    """Infer which axis has the genes, from the most reliable evidence that is decisive.

    `index_header` is the top-left field, and `metadata_cells` has the names in a metadata table.
    """

    def compare_match_rates(is_match: Callable[[str], object]) -> float:
        """Subtract the fraction of matching row names from that of matching column names."""
        column_rate = np.mean([bool(is_match(name)) for name in columns])
        row_rate = np.mean([bool(is_match(name)) for name in rows])
        return float(column_rate - row_rate)

    # Positive scores indicate cells in the columns.
    is_gene_header = bool(re.match("gene|symbol|feature|ensembl", index_header, re.I))
    header_score = is_gene_header - bool(_CELL.match(index_header))
    name_score = compare_match_rates(_CELL.search) - compare_match_rates(_GENE.match)
    scores_and_thresholds = (
        (compare_match_rates(metadata_cells.__contains__), 0.5),
        (compare_match_rates(_BARCODE.search), 0.5),
        (name_score, 1),
        (header_score, 0),
        (name_score, 0.005),
    )
    for score, threshold in scores_and_thresholds:
        if abs(score) > threshold:
            return "rows" if score > 0 else "columns"
    raise InputError(
        f"Cannot tell whether genes are the rows ({rows[0]!r}, …) or the columns ({columns[0]!r}, "
        f"…) of {file_name}. Set genes_in to 'rows' or 'columns' (--genes-in on the command line)."
    )


def validate_axis_names(
    file_name: str, index_header: str, rows: pd.Index, columns: pd.Index
) -> None:
    """Raise `InputError` if the table lacks row or column names, or ends in totals."""
    is_heading = not index_header or re.search(
        "gene|symbol|feature|cell|barcode|id|name", index_header, re.I
    )
    if _is_numeric(columns) and (columns.has_duplicates or not is_heading):
        raise InputError(
            f"{file_name} has no header: its first row is numbers. Add a row of names above."
        )
    if _is_numeric(rows) and rows.has_duplicates:
        raise InputError(
            f"The first column of {file_name} holds numbers. Put the rows' names there."
        )
    for names, axis in ((rows, "row"), (columns, "column")):
        if re.fullmatch(r"(grand )?totals?|sum", names[-1], re.IGNORECASE):
            raise InputError(f"{file_name} ends in a {axis} called {names[-1]!r}. Remove it.")


def validate_gene_names(file_name: str, genes: pd.Index) -> None:
    """Raise `InputError` if a spreadsheet has converted any of `genes` to dates."""
    dates = genes[genes.str.match(_DATE)].unique()
    if len(dates):
        raise InputError(
            f"{file_name} has the genes {format_names(dates)}: Excel has turned names such as "
            "MARCH1 and SEPT2 into dates. Use a file that Excel never opened, or restore or remove "
            "those rows."
        )


def _is_numeric(names: pd.Index) -> bool:
    return bool(names.str.fullmatch(r"[-\d.,]+").all())

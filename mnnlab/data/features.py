"""Classification of features (genes, mitochondrial genes, others), and lookup by any name."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from mnnlab.errors import build_unknown_name_error

OTHER_FEATURES = re.compile(
    r"antibody.*|antigen.*|adt|hto|prot(ein)?s?( expression)?|multiplexing.*|crispr.*|.*guide.*|gdo"
    r"|peaks?|atac|custom|spike.?ins?|ercc",
    re.IGNORECASE,
)
_NOT_A_GENE = (
    r"_*(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)$"  # HTSeq's sums
    r"|N_(unmapped|multimapping|noFeature|ambiguous)$"  # STAR's
    r"|(chr)?\w{1,2}[:_-]\d{3,}[_-]\d{3,}$"  # peaks
    r"|(.*[_.|-])?Total[sS]eq|.*[_.|-](pAbO|stAbO|ADT|PROT)$|(ADT|CITE)[_.-]|adt_"  # antibodies
    r"|HTO[_.\d-]|[Hh]ashtag|CMO3\d\d$"  # sample tags
    r"|(.*[_.-])?(g?ERCC[_.-]?\d{5}|Ercc[_.-]\d{5}|SIRV\d+$)"  # spike-ins; ERCC1 is a gene
    # The controls of Xenium, MERSCOPE and CosMx, in a file that has lost their feature types.
    r"|(NegControl(Probe|Codeword)|(Unassigned|Deprecated)Codeword|Intergenic.Region)[_.-]"
    r"|(GenomicControl(Probe)?|antisense)_"
    r"|(BLANK|Blank|NegPrb|Negative|SystemControl|FalseCode)[_.-]?\d+$"
)
GENE_FEATURE_TYPE = "Gene[ _]?Expression|GEX"
_TYPE_COLUMNS = "feature_?(bio)?types?|modality|type"
_PREFIX_TOKEN = r"^([^-_:|.]+[-_:|.]+)"
_ID_COLUMNS = r"(ensembl_?)?((gene|feature)_?)?ids?|ensembl|accession"
_SYMBOL_COLUMNS = r"(gene|feature)_?(symbol|name)s?|symbols?"
_ENSEMBL = r"(ENS[A-Z]*G\d{6,})"
_NOT_A_SYMBOL = rf"{_ENSEMBL}|\d+$|(FBgn|WBGene)\d"
_MITO_NAMES = (
    r"(.+[-_:|.])?MT[-:._]\w|"  # also in a genome too small for its prefix to be detected
    r"(MT)?(ND[1-6]|ND4L|COX[1-3]|ATP[68]|CYTB)$|MT(CO[1-3]|CYB)$|"
    r"(nduo-[1-6]|ctc-[1-3]|ctb-1|atp-6)$|MTCE\.|ATMG\d|Q0\d{3}$"
)
_HUMAN_MITO = (
    "198695 198712 198727 198763 198786 198804 198840 198886 198888 198899 198938 212907 228253 "
    "210082 211459"
)
_MITO_IDS = {f"ENSG00000{number}" for number in _HUMAN_MITO.split()}
_MITO_IDS |= {f"ENSMUSG{number:011}" for number in (*range(64336, 64373), 65947)}


def _find_var_column(var: pd.DataFrame, pattern: str) -> pd.Series | None:
    names = (name for name in var if re.fullmatch(pattern, str(name), re.IGNORECASE))
    return next((var[name].astype(str).fillna("") for name in names), None)


def get_gene_names(var: pd.DataFrame) -> pd.Index:
    """Return the gene names. SeuratDisk stores those of `.raw` in the column `_index`."""
    return pd.Index(var["_index"].astype(str).to_numpy()) if "_index" in var else var.index


def is_gene(var: pd.DataFrame) -> np.ndarray:
    """Return a mask without antibodies, guides, peaks, spike-ins, controls and summary rows.

    If that would exclude every feature, all are included.
    """
    is_other = is_other_feature(var)
    return ~is_other | is_other.all()


def is_other_feature(var: pd.DataFrame) -> np.ndarray:
    """Return a mask of the features whose name or type shows that they are not genes."""
    is_other = np.array(get_gene_names(var).astype(str).str.match(_NOT_A_GENE), bool)
    for name in var.columns[var.columns.astype(str).str.fullmatch(_TYPE_COLUMNS, case=False)]:
        types = var[name].astype(str).fillna("")
        distinct_types = pd.Series(types.unique())
        is_gene_type = distinct_types.str.fullmatch(GENE_FEATURE_TYPE, case=False)
        # Where genes have a type of their own, every other type is something else.
        if is_gene_type.any():
            other_types = distinct_types[~is_gene_type & ~distinct_types.isin(["", "nan"])]
        else:
            other_types = list(filter(OTHER_FEATURES.fullmatch, distinct_types))
        is_other |= types.isin(other_types).to_numpy()
    return is_other


def strip_genome_prefixes(names: pd.Series) -> pd.Series:
    """Remove prefixes such as `GRCh38_` and `mm10-2020-A___`, if nearly all names have one."""
    stripped = names.astype(str).reset_index(drop=True)
    if not stripped.str.contains(r"[-_:|.]").mean() > 0.9:
        return stripped
    tokens = stripped.str.extract(_PREFIX_TOKEN, expand=False)
    has_prefix = tokens.groupby(tokens).transform("size") > max(1, len(tokens) / 100)
    if has_prefix.mean() <= 0.9:
        return stripped
    for token, genome_names in stripped[has_prefix].groupby(tokens):
        # The common prefix of the lexicographic extremes is that of all names.
        ends = f"{genome_names.min()}\n{genome_names.max()}"
        match = re.match(r"(.*[-_:|.]).*\n\1", ends)
        prefix = match[1] if match else token
        stripped[genome_names.index] = genome_names.str.removeprefix(prefix)
    return stripped


def get_ensembl_ids(var: pd.DataFrame) -> pd.Series | None:
    """Extract unversioned Ensembl ids from the gene names or an id column, if most have one."""
    columns = [column for name, column in var.items() if re.fullmatch(_ID_COLUMNS, str(name), re.I)]
    for names in (get_gene_names(var).to_series(), *columns):
        text = names.astype(str)
        if text.str.contains("ENS", regex=False).mean() > 0.5:  # extracting is slow
            ids = text.str.extract(_ENSEMBL, expand=False)
            if ids.notna().mean() > 0.5:
                return ids
    return None


def get_symbols(var: pd.DataFrame) -> pd.Series:
    """Return the gene names, or the symbol column if most names are ids."""
    column = _find_var_column(var, _SYMBOL_COLUMNS)
    names = get_gene_names(var).to_series()
    if column is None or names.astype(str).str.match(_NOT_A_SYMBOL).mean() < 0.5:
        return names
    return column.where(column != "", names.to_numpy())


def has_row_numbers(var: pd.DataFrame) -> bool:
    """Return whether the gene names are row numbers, as in a Census export, not Entrez ids."""
    if not get_gene_names(var).astype(str).str.isdecimal().all():
        return False
    is_named = (
        get_ensembl_ids(var) is not None or _find_var_column(var, _SYMBOL_COLUMNS) is not None
    )
    return is_named or max(map(int, get_gene_names(var)), default=0) <= len(var)


def find_genes(var: pd.DataFrame, requested: Sequence[str]) -> np.ndarray:
    """Return the row of each `requested` name, or -1.

    An exact match has priority. Symbols and ids follow, in any case and without genome prefixes.
    """
    names = pd.Index(requested, dtype=object)
    indices = find_first_indices(get_gene_names(var), names)
    if (indices >= 0).all():
        return indices
    for aliases in _iter_aliases(var):
        for normalize in (str, _normalize_gene_name):
            matches = find_first_indices(pd.Index(aliases).map(normalize), names.map(normalize))
            indices = np.where(indices < 0, matches, indices)
    return indices


def _iter_aliases(var: pd.DataFrame) -> Iterator[Collection[str]]:
    yield from get_gene_identifiers(var).values()
    symbols = get_symbols(var)
    unprefixed = strip_genome_prefixes(symbols)
    if not unprefixed.isin(symbols).all():
        yield unprefixed


def _normalize_gene_name(name: str) -> str:
    """Convert to upper case, and remove the version of an Ensembl id."""
    return re.sub(rf"^{_ENSEMBL}\.\d+$", r"\1", str(name).strip().upper())


def find_first_indices(names: Collection[str], requested: Collection[str]) -> np.ndarray:
    """Return the first index in `names` of each `requested` name, or -1. Blanks never match."""
    indices = pd.Series(range(len(names)), names).drop("", errors="ignore")
    return indices[~indices.index.duplicated()].reindex(requested, fill_value=-1).to_numpy()


def get_display_names(table: pd.DataFrame) -> pd.Series:
    """Return the `symbol` column of a gene table if it has one, and otherwise `gene`."""
    return table["symbol" if "symbol" in table else "gene"]


def get_gene_identifiers(var: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return each gene's id, name and symbol, in that order of reliability. Missing is blank."""
    names = get_symbols(var) if has_row_numbers(var) else get_gene_names(var).to_series()
    identifiers = {"id": get_ensembl_ids(var), "name": names, "symbol": get_symbols(var)}
    return {
        identifier_type: values.to_numpy(object, na_value="").astype(str).astype(object)
        for identifier_type, values in identifiers.items()
        if values is not None
    }


def is_mitochondrial(var: pd.DataFrame, mito_genes: Sequence[str] | None = None) -> np.ndarray:
    """Return a mask of `mito_genes`, or else of mitochondrial names, ids and chromosomes."""
    gene_names = get_gene_names(var).to_series()
    symbols = get_symbols(var)
    name_columns = [gene_names, symbols, strip_genome_prefixes(symbols)]
    ids = get_ensembl_ids(var)
    if mito_genes is not None:
        identifiers = name_columns if ids is None else [*name_columns, ids]
        is_listed = np.any([column.isin(mito_genes) for column in identifiers], axis=0)
        if not is_listed.any():
            raise build_unknown_name_error("gene", mito_genes[0], gene_names)
        return is_listed

    masks = [column.str.match(_MITO_NAMES, case=False) for column in name_columns]
    if ids is not None:
        masks.append(ids.isin(_MITO_IDS))
    chromosomes = _find_var_column(var, "chr(om(osome(_name)?)?)?|seqnames?")
    if chromosomes is not None:
        masks.append(chromosomes.str.fullmatch("(chr)?MT?(;.*)?", case=False))
    return np.any([mask.to_numpy(bool) for mask in masks], axis=0)

"""Over-representation analysis of gene sets, such as GO terms."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy  # loads scipy.stats lazily

from mnnlab.data.features import get_display_names, get_symbols
from mnnlab.data.text import to_key_list
from mnnlab.errors import InputError, format_names
from mnnlab.io.download import download_file
from mnnlab.io.gmt import read_gmt
from mnnlab.io.paths import is_library_name, resolve_paths

type GeneSets = Mapping[str, frozenset[str]]

LIBRARY_URL = "https://maayanlab.cloud/Enrichr/geneSetLibrary?mode=text&libraryName={name}"
_MIN_SET_SIZE = 5
MAX_SET_SIZE = 500
_MAX_P_ADJUSTED = 0.05
_REDUNDANT_JACCARD_INDEX = 0.4
_COLUMNS = ["term", "overlap", "size", "genes", "fold_enrichment", "p", "p_adjusted"]


def resolve_gene_set_file(source: str | os.PathLike[str]) -> Path:
    """Return the GMT file of `source`, downloading it first if it names an Enrichr library."""
    if is_library_name(source) and not Path(source).is_file():
        url = LIBRARY_URL.format(name=source)
        return download_file(url, f"{source}.gmt", lambda path: read_gmt(path, str(source)))
    return resolve_paths(source)[0]


def read_gene_sets(
    source: str | os.PathLike[str], *, genes: Iterable[str] | pd.DataFrame | None = None
) -> GeneSets:
    """Read gene sets for enrichment tests.

    Parameters
    ----------
    source
        A GMT file, gzipped or not, or an Enrichr library such as `GO_Biological_Process_2023`,
        which is downloaded once.
    genes
        The data's gene names, or its `var`, to check that the sets use the same names.

    Returns
    -------
    dict
        A mapping from each set's name to a frozenset of its uppercase gene names.

    Raises
    ------
    InputError
        If `source` has no gene sets, or no set has 5 of `genes`.
    MnnlabError
        If the library cannot be downloaded.
    """
    path = resolve_gene_set_file(source)
    gene_sets = read_gmt(path, path.name)
    if genes is None:
        return gene_sets
    symbols = get_symbols(genes) if isinstance(genes, pd.DataFrame) else genes
    data_genes = _to_uppercase_set(symbols)
    if max(len(members & data_genes) for members in gene_sets.values()) < _MIN_SET_SIZE:
        raise InputError(
            f"No set of {Path(source).name} has {_MIN_SET_SIZE} of the data's genes "
            f"({format_names(sorted(data_genes)[-2:])}, …). "
            "Use sets for this species and this kind of gene name."
        )
    return gene_sets


def enrich(
    genes: Iterable[str], *, background: Iterable[str], gene_sets: GeneSets | str | os.PathLike[str]
) -> pd.DataFrame:
    """Test gene sets for over-representation in a gene list, by one-sided hypergeometric tests.

    Gene names are matched case-insensitively. Sets with fewer than 5 or more than 500 background
    genes are not tested.

    Parameters
    ----------
    genes
        The gene list, such as the significant genes of one contrast.
    background
        All genes that were tested. Those that belong to no set are ignored.
    gene_sets
        A mapping from set names to genes, or a GMT file or Enrichr library as in `read_gene_sets`.

    Returns
    -------
    pandas.DataFrame
        One row per set that overlaps `genes`, by ascending `p`, with these columns.

        - `term`: the set's name.
        - `overlap`, `size`: the numbers of `genes` and of `background` genes in the set.
        - `genes`: the overlapping genes, separated by spaces.
        - `fold_enrichment`: the overlap divided by its expectation.
        - `p`, `p_adjusted`: the p-value, and its Benjamini–Hochberg adjustment.

    Raises
    ------
    InputError
        If no gene of `background` is in any set.

    Examples
    --------
    >>> terms = mnnlab.enrich(
    ...     ["CD79A", "CD79B", "MS4A1"], background=adata.var_names, gene_sets="go_terms.gmt"
    ... )
    """
    return _test_gene_sets(genes, background, load_gene_sets(gene_sets))


def enrich_calls(
    calls: pd.DataFrame,
    *,
    by: str,
    background: Iterable[str],
    gene_sets: GeneSets | str | os.PathLike[str],
) -> pd.DataFrame:
    """Run `enrich` on the upregulated genes of each contrast, split into lists by a column.

    Parameters
    ----------
    calls
        The genes to test, as rows of a table from `compare_calls` or `compare_degs`.
    by
        Column of `calls` that assigns genes to lists, such as "made_by" or "fate".
    background
        All genes that were tested.
    gene_sets
        A mapping from set names to genes, or a GMT file or Enrichr library as in `read_gene_sets`.

    Returns
    -------
    pandas.DataFrame
        The terms with `p_adjusted` below 0.05. The columns are `list` (the value of `by`), `group`,
        `versus`, and those of `enrich`.

    Raises
    ------
    InputError
        If no gene of `background` is in any set.
    """
    upregulated = calls[calls["log_fold_change"] > 0].rename(columns={by: "list"})
    background = list(background)
    keys = ["list", "group", "versus"]
    return _enrich_gene_lists(upregulated, keys, lambda _: background, gene_sets)


def enrich_changes(
    genes: pd.DataFrame, *, gene_sets: GeneSets | str | os.PathLike[str]
) -> pd.DataFrame:
    """Run `enrich` on the upregulated and the downregulated genes of each group and comparison.

    Parameters
    ----------
    genes
        A table from `compare_conditions`. Each group's tested genes are its background.
    gene_sets
        A mapping from set names to genes, or a GMT file or Enrichr library as in `read_gene_sets`.

    Returns
    -------
    pandas.DataFrame
        The terms with `p_adjusted` below 0.05. The columns are `group`, `treated`, `comparison`,
        `way` ("up" or "down"), and those of `enrich`.

    Raises
    ------
    InputError
        If no tested gene is in any set.
    """
    calls = genes[genes["significant"]]
    calls = calls.assign(way=np.where(calls["log2_fold_change"] > 0, "up", "down"))
    tested = genes.dropna(subset="log2_fold_change")
    backgrounds = get_display_names(tested).dropna().groupby(tested["group"]).agg(list)
    keys = ["group", "treated", "comparison", "way"]
    return _enrich_gene_lists(calls, keys, lambda labels: backgrounds[labels["group"]], gene_sets)


def distinct_terms(
    terms: pd.DataFrame, n: int = 10, *, by: str | Sequence[str] = ()
) -> pd.DataFrame:
    """Select the top enriched terms, skipping those that are redundant with a better one.

    Two terms are redundant if the Jaccard index of their overlapping genes is at least 0.4.

    Parameters
    ----------
    terms
        A table from `enrich`, `enrich_calls`, `enrich_changes` or `enrich_ranked`.
    n
        The maximum number of terms for each combination of `by`.
    by
        Columns of `terms` within which to select separately.

    Returns
    -------
    pandas.DataFrame
        The selected rows of `terms`. If it has a column `group` that is not in `by`, each term has
        the row of the group with the lowest `p`, and `found_in` names all groups that have it.
    """
    keys = to_key_list(by)
    terms = terms.sort_values("p", kind="stable", ignore_index=True)
    if "group" in terms and "group" not in keys:
        groups_by_term = terms.groupby([*keys, "term"])["group"]
        terms["found_in"] = groups_by_term.transform(lambda names: ", ".join(dict.fromkeys(names)))
    rows = []
    for _, candidates in terms.groupby(keys or np.zeros(len(terms)), sort=False):
        rows += _select_nonredundant_rows(candidates.drop_duplicates("term"), n)
    return terms.loc[rows].reset_index(drop=True)


def _select_nonredundant_rows(terms: pd.DataFrame, max_count: int) -> list[int]:
    """Select row labels of `terms` greedily, in order."""
    genes_by_row: dict[int, set[str]] = {}
    for row, gene_list in terms["genes"].items():
        if len(genes_by_row) >= max_count:
            break
        genes = set(gene_list.split())
        jaccard_indices = (
            len(genes & selected_genes) / len(genes | selected_genes)
            for selected_genes in genes_by_row.values()
        )
        if max(jaccard_indices, default=0) < _REDUNDANT_JACCARD_INDEX:
            genes_by_row[row] = genes
    return list(genes_by_row)


def _enrich_gene_lists(
    calls: pd.DataFrame,
    keys: list[str],
    get_background: Callable[[dict[str, str]], Iterable[str]],
    gene_sets: GeneSets | str | os.PathLike[str],
) -> pd.DataFrame:
    """Collect the significant terms for each combination of the columns `keys` in `calls`."""
    gene_sets = load_gene_sets(gene_sets)
    columns = [*keys, *_COLUMNS]
    tables = []
    for values, rows in calls.groupby(keys, sort=False):
        labels = dict(zip(keys, values, strict=True))
        terms = _test_gene_sets(get_display_names(rows), get_background(labels), gene_sets)
        terms = terms[terms["p_adjusted"] < _MAX_P_ADJUSTED]
        if len(terms):
            tables.append(terms.assign(**labels)[columns])
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)


def _test_gene_sets(
    genes: Iterable[str], background: Iterable[str], gene_sets: GeneSets
) -> pd.DataFrame:
    """Build the table of `enrich`. The members of `gene_sets` must be uppercase."""
    background = _to_uppercase_set(background)
    gene_sets = {term: members & background for term, members in gene_sets.items()}
    universe = set().union(*gene_sets.values())
    if not universe:
        raise InputError(
            f"None of the tested genes ({format_names(sorted(background)[:2])}, …) is in any gene "
            "set. Use sets for this species and this kind of gene name."
        )
    query = _to_uppercase_set([genes] if isinstance(genes, str) else genes) & universe
    rows = []
    for term, members in gene_sets.items():
        if _MIN_SET_SIZE <= len(members) <= MAX_SET_SIZE:
            overlap = members & query
            rows.append((term, len(overlap), len(members), " ".join(sorted(overlap))))
    table = pd.DataFrame(rows, columns=["term", "overlap", "size", "genes"])
    table = table.astype({"overlap": int, "size": int})
    table["fold_enrichment"] = table["overlap"] / table["size"] * len(universe) / max(len(query), 1)

    # The survival function is slow, and many terms have the same overlap and size.
    counts, inverse = np.unique(table[["overlap", "size"]].to_numpy(), axis=0, return_inverse=True)
    p_values = scipy.stats.hypergeom.sf(counts[:, 0] - 1, len(universe), counts[:, 1], len(query))
    table["p"] = p_values[inverse]
    table["p_adjusted"] = scipy.stats.false_discovery_control(table["p"].to_numpy(float))
    return table[table["overlap"] > 0].sort_values(["p", "term"], ignore_index=True)


def load_gene_sets(gene_sets: GeneSets | str | os.PathLike[str]) -> GeneSets:
    """Return `gene_sets` with uppercase gene names, reading them if they are not a mapping."""
    if not isinstance(gene_sets, Mapping):
        return read_gene_sets(gene_sets)
    return {term: _to_uppercase_set(members) for term, members in gene_sets.items()}


def _to_uppercase_set(genes: Iterable[str]) -> frozenset[str]:
    return frozenset(map(str.upper, genes))

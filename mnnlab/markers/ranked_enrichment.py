"""Gene set enrichment from the fold changes of all tested genes, with decoupler."""

import os
from itertools import batched

import numpy as np
import pandas as pd
import scipy  # loads scipy.stats lazily

from mnnlab.data.features import get_display_names
from mnnlab.data.history import (
    discard_step,
    record_arguments,
    record_details,
    record_step,
    record_version,
)
from mnnlab.data.redaction import strip_directories
from mnnlab.errors import InputError, format_names, translate_memory_errors, warn
from mnnlab.markers.enrichment import MAX_SET_SIZE, GeneSets, load_gene_sets

_INTER_GENE_CORRELATION = 0.01  # the default of limma's cameraPR
_PRIOR_COUNT = 10  # the mean count at which a fold change is shrunk by half
_MAX_GENE_P = 0.05  # of a gene that is listed in the column `genes`
_SET_CHUNK_SIZE = 200
_KEYS = ["group", "treated", "comparison"]
_INPUT_COLUMNS = [*_KEYS, "gene", "mean_count", "log2_fold_change", "p", "p_group", "ambient"]
_COLUMNS = [*_KEYS, "way", "term", "overlap", "size", "genes", "score", "p", "p_adjusted"]


@translate_memory_errors
@record_step("output")
def enrich_ranked(
    genes: pd.DataFrame,
    *,
    gene_sets: GeneSets | str | os.PathLike[str],
    min_size: int = 10,
    max_p_adjusted: float = 0.05,
) -> pd.DataFrame:
    """Test gene sets for a shift in the fold changes of their genes, in each group and comparison.

    Each log2 fold change is shrunk by `mean_count / (mean_count + 10)`. A set's score is the t
    statistic of decoupler's univariate linear model, which compares its genes with all other tested
    genes, divided by `sqrt(1 + 0.01 * (size - 1))` as in CAMERA. Correlated genes can shift
    together by chance, so a call also needs evidence from the samples: `p_group`, and Simes' test
    that at least two genes of the set change in that direction.

    Parameters
    ----------
    genes
        A table from `compare_conditions`, with all genes of each group and not only the
        significant ones. Genes that are `ambient` or were not tested are ignored.
    gene_sets
        A mapping from set names to genes, or a GMT file or Enrichr library as in `read_gene_sets`.
        Gene names are matched case-insensitively.
    min_size
        A set with fewer tested genes than this, or with more than 500, is not tested.
    max_p_adjusted
        The threshold that `p_adjusted` of a significant set must be below.

    Returns
    -------
    pandas.DataFrame
        One row per group, comparison and set, by ascending `p` within each, with these columns.

        - `group`, `treated`, `comparison`: as in `genes`.
        - `way`: "up" or "down", relative to the other genes.
        - `term`, `size`: the set's name, and the number of its genes that were tested.
        - `genes`, `overlap`: those that change in that direction with `p` below 0.05, largest
          change first and separated by spaces, and their number.
        - `score`: the statistic, which is positive for "up".
        - `p`: the larger of the score's p-value and the Simes p-value.
        - `p_adjusted`: its Benjamini–Hochberg adjustment, or `p_group` if that is larger.
        - `significant`: whether `p_adjusted` is below `max_p_adjusted`.

        Without replicates, rows are sorted by the absolute `score`, and have no p-values.

    Raises
    ------
    InputError
        If `genes` is not a table of `compare_conditions` or has only significant genes, or if no
        tested gene is in any set.

    Examples
    --------
    >>> genes = mnnlab.compare_conditions(adata, sample_key="sample", condition_key="condition")
    >>> terms = mnnlab.enrich_ranked(genes, gene_sets="go_terms.gmt")
    >>> mnnlab.distinct_terms(terms.query("significant"), by="group")
    """
    _validate_arguments(genes, min_size)
    source = gene_sets
    gene_sets = load_gene_sets(source)
    if isinstance(source, str | os.PathLike):
        record_arguments(gene_sets=strip_directories(source, is_path=True))
    else:  # the sets are too large to store
        record_arguments(gene_sets={"type": "gene sets", "n_sets": len(source)})
    tested = genes[genes["log2_fold_change"].notna() & ~genes["ambient"]]
    tested = tested.assign(name=get_display_names(tested).fillna("").astype(str))
    if set().union(*gene_sets.values()).isdisjoint(tested["name"].str.upper()):
        raise InputError(
            f"None of the tested genes ({format_names(tested['name'].iloc[:2])}, …) is in "
            "gene_sets. Use sets for this species and this kind of gene name.",
            parameter="gene_sets",
        )
    tables = [
        _test_gene_sets(rows, gene_sets, min_size).assign(**dict(zip(_KEYS, labels, strict=True)))
        for labels, rows in tested.groupby(_KEYS, sort=False, observed=True)
    ]
    tables = [table for table in tables if len(table)]
    if not tables:
        warn(
            f"No gene set has min_size={min_size} to {MAX_SET_SIZE} of a group's tested genes. Use "
            "other sets, or lower min_size."
        )
        discard_step()
        return pd.DataFrame(columns=[*_COLUMNS, "significant"]).astype({"significant": bool})
    record_version("decoupler")
    record_details(
        max_size=MAX_SET_SIZE,
        prior_count=_PRIOR_COUNT,
        inter_gene_correlation=_INTER_GENE_CORRELATION,
    )
    terms = pd.concat(tables, ignore_index=True)[_COLUMNS]
    return terms.assign(significant=terms["p_adjusted"] < max_p_adjusted)


def _validate_arguments(genes: pd.DataFrame, min_size: int) -> None:
    columns = genes.columns if isinstance(genes, pd.DataFrame) else ()
    if missing_columns := [column for column in _INPUT_COLUMNS if column not in columns]:
        raise InputError(
            f"genes lacks the columns {format_names(missing_columns)}. Pass the table of "
            "compare_conditions, or use enrich for a list of genes.",
            parameter="genes",
        )
    if "significant" in genes and genes["significant"].all():
        raise InputError(
            f"genes has {len(genes):,} rows, and none is a gene that does not change. Pass the "
            "unfiltered table of compare_conditions, since each set is compared with all genes.",
            parameter="genes",
        )
    if min_size < 2:
        raise InputError(f"min_size={min_size} is too small. Use 2 or more.", parameter="min_size")


def _test_gene_sets(genes: pd.DataFrame, gene_sets: GeneSets, min_size: int) -> pd.DataFrame:
    """Test `gene_sets` on the `genes` of one group and comparison."""
    # Of the genes that share a symbol, the most highly expressed one represents it.
    genes = genes.sort_values("mean_count", ascending=False, kind="stable")
    genes = genes[~genes["name"].str.upper().duplicated()]
    genes = genes.sort_values("log2_fold_change", key=abs, ascending=False, kind="stable")
    index_by_name = {name: index for index, name in enumerate(genes["name"].str.upper())}
    max_size = min(MAX_SET_SIZE, len(genes) - 2)
    indices_by_term = {}
    for term, members in gene_sets.items():
        member_indices = [index_by_name[name] for name in members if name in index_by_name]
        if min_size <= len(member_indices) <= max_size:
            indices_by_term[term] = np.sort(member_indices)
    if not indices_by_term:
        return pd.DataFrame()

    shrinkage = genes["mean_count"] / (genes["mean_count"] + _PRIOR_COUNT)
    fold_changes = (genes["log2_fold_change"] * shrinkage).to_numpy(float)
    scores = _compute_scores(fold_changes, list(indices_by_term.values()))
    names = genes["name"].to_numpy(object)
    gene_p_values = genes["p"].fillna(1).to_numpy(float)
    rows = []
    for (term, indices), score in zip(indices_by_term.items(), scores, strict=True):
        p_values = np.where(fold_changes[indices] * score > 0, gene_p_values[indices], 1)
        leading_names = names[indices[p_values < _MAX_GENE_P]]
        simes_p = _test_partial_conjunction(p_values)
        rows.append((term, len(leading_names), len(indices), " ".join(leading_names), simes_p))
    table = pd.DataFrame(rows, columns=["term", "overlap", "size", "genes", "p"])
    table["score"] = scores
    table["way"] = np.where(scores > 0, "up", "down")
    table["p"] = np.maximum(table["p"], 2 * scipy.stats.t.sf(np.abs(scores), len(genes) - 2))
    p_group = genes["p_group"].min()
    table["p_adjusted"] = np.maximum(scipy.stats.false_discovery_control(table["p"]), p_group)
    table["p"] = table["p"].where(table["p_adjusted"].notna())
    table = table.sort_values("score", key=abs, ascending=False, kind="stable")
    return table.sort_values("p", kind="stable")


def _test_partial_conjunction(p_values: np.ndarray) -> float:
    """Test whether at least two genes change, by Simes' method without the smallest p-value."""
    remaining = np.sort(p_values)[1:]
    return float((remaining * len(remaining) / np.arange(1, len(p_values))).min())


def _compute_scores(fold_changes: np.ndarray, set_indices: list[np.ndarray]) -> np.ndarray:
    """Compute the score of each set, whose genes are given as indices into `fold_changes`."""
    import decoupler

    statistics = fold_changes.astype(np.float32)[None]
    t_values = []
    for chunk in batched(set_indices, _SET_CHUNK_SIZE, strict=False):
        membership = np.zeros((len(fold_changes), len(chunk)), np.float32, order="F")
        for column, indices in enumerate(chunk):
            membership[indices, column] = 1
        # Calling `ulm` itself would build a dense genes × sets table, and compile numba code.
        t_values.extend(decoupler.mt.ulm.func(statistics, membership)[0][0])
    sizes = np.array([len(indices) for indices in set_indices])
    return np.nan_to_num(t_values) / np.sqrt(1 + _INTER_GENE_CORRELATION * (sizes - 1))

"""Render the results of comparing conditions, and of gene set enrichment."""

import pandas as pd

from mnnlab.data.features import get_display_names
from mnnlab.errors import format_names
from mnnlab.markers.enrichment import distinct_terms
from mnnlab.show.check_views import findings
from mnnlab.show.markup import Html, headline, table

_TERM_COLUMNS = [
    "term", "found_in", "overlap", "size", "fold_enrichment", "p_adjusted", "Leading genes",
]  # fmt: skip
_MAX_SUMMARY_GROUPS = 3
_MAX_LEADING_GENES = 5


def changes(genes: pd.DataFrame, composition: pd.DataFrame | None = None) -> Html:
    """Summarize how expression and composition differ between conditions.

    Parameters
    ----------
    genes
        Table of `compare_conditions`.
    composition
        Table of `compare_composition`. If `None`, composition is not mentioned.

    Returns
    -------
    A summary in sentences, with the leading genes in each direction for the groups that change
    most. Then a warning for untested groups, and tiles that count rows of `genes`.
    """
    comparisons = "; ".join(genes["comparison"].unique())
    tested = genes[genes["p"].notna()]
    if tested.empty:
        message = f"{comparisons}: there are fold changes, but nothing was tested."
        return findings({"Result": message}, "note")

    significant = genes[genes["significant"]]
    top_groups = significant["group"].value_counts().index[:_MAX_SUMMARY_GROUPS]
    if len(top_groups):
        message = f"{comparisons}: genes change most in {format_names(top_groups)}."
    else:
        message = f"{comparisons}: no gene changes significantly."
    n_changed_groups = significant["group"].nunique()
    n_distinct_genes = significant["gene"].nunique()
    tiles = {
        f"Significant changes, in {n_distinct_genes:,} distinct genes": f"{len(significant):,}",
        "Groups with such genes": f"{n_changed_groups} of {tested['group'].nunique()}",
    }
    if composition is not None:
        shifted_groups = composition.loc[composition["significant"], "group"].unique()
        if len(shifted_groups):
            message += f" The share of cells changes for {format_names(shifted_groups)}."
        else:
            message += " No tested group's share changes significantly."
        n_groups = composition.dropna(subset="p")["group"].nunique()
        tiles["Groups whose share changes"] = f"{len(shifted_groups)} of {n_groups}"
    tiles["Changes attributed to ambient RNA"] = f"{genes['ambient'].sum():,}"

    warnings = {}
    untested_groups = genes.loc[_is_untested_group(genes), "group"].unique()
    if len(untested_groups):
        warnings["Untested groups"] = (
            f"Too few cells or samples to test the genes of {format_names(untested_groups)}. "
            "Merge each with a related group, or lower min_cells."
        )
    notes = {"Result": message}
    for comparison, rows in significant.groupby("comparison", sort=False):
        notes[f"Leading genes, {comparison}"] = _describe_leading_genes(rows)
    return findings(notes, "note") + findings(warnings) + headline(tiles)


def gene_counts(genes: pd.DataFrame) -> Html:
    """Count the tested, upregulated and downregulated genes of each group and comparison.

    Parameters
    ----------
    genes
        Table of `compare_conditions`.

    Returns
    -------
    A table of counts, with the reason for each group that was not tested.
    """
    is_upregulated = genes["log2_fold_change"] > 0
    is_untested = _is_untested_group(genes)
    indicators = {
        "tested": genes["p"].notna(),
        "up": genes["significant"] & is_upregulated,
        "down": genes["significant"] & ~is_upregulated,
        "reason": genes["reason"].where(is_untested, ""),
    }
    group_keys = [genes["group"], genes["comparison"]]
    counts = pd.DataFrame(indicators).groupby(group_keys, sort=False).sum()
    if not is_untested.any():
        counts = counts.drop(columns="reason")
    return table(counts, most_rows=len(counts))


def terms(found: pd.DataFrame, by: str | list[str], n: int = 10) -> Html:
    """Render the most significant non-redundant terms of each gene list.

    Parameters
    ----------
    found
        Table of `enrich_calls`, `enrich_changes` or `enrich_ranked`.
    by
        Column or columns of `found` that identify a gene list.
    n
        Maximum number of terms per gene list.

    Returns
    -------
    A table of at most 100 terms, or a note if no term is enriched.
    """
    if "significant" in found and found.empty:
        message = "No gene set has enough tested genes, so none was tested. Use larger sets."
        return findings({"Enrichment": message})
    if "significant" in found:  # `enrich_ranked` has a row for every term, with ordered genes
        found = found[found["significant"]].drop(columns="overlap")
        found["Leading genes"] = [
            ", ".join(names.split()[:_MAX_LEADING_GENES]) for names in found["genes"]
        ]
    if found.empty:
        return findings({"Enrichment": "No term is enriched."}, "note")
    top_terms = distinct_terms(found, n, by=by).set_index(by).filter(_TERM_COLUMNS)
    return table(top_terms, most_rows=100, rest="enrichment.csv")


def _describe_leading_genes(significant: pd.DataFrame) -> str:
    """Name the genes with the largest changes in each direction, for the leading groups."""
    sentences = []
    for group in significant["group"].value_counts().index[:_MAX_SUMMARY_GROUPS]:
        rows = significant[significant["group"] == group]
        # Ranking by p would lead with small changes of abundant genes.
        lower_bounds = rows["log2_fold_change"].abs() - 2 * rows["standard_error"]
        rows = rows.iloc[(-lower_bounds).argsort(kind="stable")]
        is_upregulated = rows["log2_fold_change"] > 0
        clauses = []
        for direction, is_selected in {"up": is_upregulated, "down": ~is_upregulated}.items():
            names = get_display_names(rows[is_selected]).astype(str).tolist()
            if names:
                ellipsis = ", …" if len(names) > _MAX_LEADING_GENES else ""
                leading_names = ", ".join(names[:_MAX_LEADING_GENES])
                clauses.append(f"{len(names):,} {direction} ({leading_names}{ellipsis})")
        sentences.append(f"In {str(group)!r}, {' and '.join(clauses)}.")
    return " ".join(sentences)


def _is_untested_group(genes: pd.DataFrame) -> pd.Series:
    """Flag the rows without a gene, each of which gives the reason why a group was not tested."""
    return genes["gene"].fillna("") == ""

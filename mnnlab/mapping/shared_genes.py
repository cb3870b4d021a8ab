"""Match the genes of a query to those of a reference."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from mnnlab.data.expression import Expression
from mnnlab.data.features import find_first_indices, get_gene_identifiers
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.errors import InputError, format_names
from mnnlab.results.result import Result
from mnnlab.results.source import load_source

_MIN_SHARED_FRACTION = 0.5
_MIN_PANEL_SIZE = 50

type GeneIdentifiers = dict[str, np.ndarray]
"""One array per type of identifier, in order of preference. The key "name" is always present."""


class MatchedGenes(NamedTuple):
    """An expression matrix, with the column of each of a reference's variable genes."""

    expression: Expression
    identifiers: GeneIdentifiers  # of all the columns of `expression`
    variable_gene_names: np.ndarray  # as the reference spells them
    columns: np.ndarray  # per variable gene; -1 if `expression` lacks it

    @classmethod
    def from_expression(cls, expression: Expression, reference: Result) -> MatchedGenes:
        variable_genes = reference.fit.variable_genes
        assert variable_genes
        identifiers = get_gene_identifiers(expression.get_var())
        columns = find_measured_columns(variable_genes, expression, identifiers)
        return cls(expression, identifiers, np.asarray(variable_genes["name"]), columns)

    @property
    def is_present(self) -> np.ndarray:
        """A mask of the variable genes that `expression` has."""
        return self.columns >= 0


class SharedGenes(NamedTuple):
    """The genes that both a reference and a query measured, in the reference's order."""

    query: Expression
    query_columns: np.ndarray
    reference_columns: np.ndarray
    is_variable: np.ndarray  # whether the gene is one of the reference's variable genes


class GenePanel(NamedTuple):
    """The query and the reference, restricted to the same genes in the same order."""

    query: Expression
    reference: Expression


def find_matching_columns(requested: GeneIdentifiers, available: GeneIdentifiers) -> np.ndarray:
    """Return the index in `available` of each `requested` gene, or -1. No index is used twice."""
    columns = np.full(len(requested["name"]), -1)
    for identifier_type, identifiers in available.items():
        if identifier_type in requested:
            indices = find_first_indices(identifiers, requested[identifier_type])
            columns = np.where(columns < 0, indices, columns)
    columns[pd.Index(columns).duplicated()] = -1
    return columns


def find_measured_columns(
    requested: GeneIdentifiers, expression: Expression, identifiers: GeneIdentifiers
) -> np.ndarray:
    """Return the column of each `requested` gene, or -1 if `expression` did not measure it."""
    columns = find_matching_columns(requested, identifiers)
    if expression.is_measured is not None:
        columns[~expression.is_measured[columns]] = -1
    return columns


def find_shared_genes(query: MatchedGenes, reference: MatchedGenes) -> SharedGenes | None:
    """Return None if `query` and `reference` share no variable gene."""
    columns = find_measured_columns(reference.identifiers, query.expression, query.identifiers)
    if reference.expression.is_measured is not None:
        columns[~reference.expression.is_measured] = -1
    reference_columns = np.flatnonzero(columns >= 0)
    is_variable = np.isin(reference_columns, reference.columns)
    if not is_variable.any():
        return None
    return SharedGenes(query.expression, columns[reference_columns], reference_columns, is_variable)


def find_gene_panel(query: MatchedGenes, reference: Result) -> GenePanel | None:
    """Return the genes shared with a targeted panel, or None if `query` has enough variable genes.

    Raises `InputError` if `query` has too few variable genes and is not a usable panel either.
    """
    if query.is_present.mean() >= _MIN_SHARED_FRACTION:
        return None
    expression = find_reference_expression(reference)
    if expression is None:
        raise _build_missing_genes_error(
            query,
            "Mapping a gene panel requires the reference's counts. Pass a `reference` that has "
            "them, or a `query` with all of its genes.",
        )
    columns = find_matching_columns(query.identifiers, get_gene_identifiers(expression.get_var()))
    is_measured = query.expression.is_measured
    if is_measured is None:
        is_measured = np.ones(len(columns), bool)
    query_columns = np.flatnonzero(is_measured & (columns >= 0))
    smaller_gene_count = min(int(is_measured.sum()), len(expression.genes))
    if len(query_columns) < max(_MIN_PANEL_SIZE, _MIN_SHARED_FRACTION * smaller_gene_count):
        raise _build_missing_genes_error(
            query,
            f"Pass a `query` with at least {_MIN_PANEL_SIZE} genes, and the same type of gene "
            "identifier as the reference.",
        )
    return GenePanel(
        query=_restrict_to_panel(query.expression, query_columns),
        reference=_restrict_to_panel(expression, columns[query_columns]),
    )


def find_reference_expression(reference: Result) -> Expression | None:
    """Return None if `reference` was saved without counts or log-normalized values."""
    with suppress(InputError):
        expression = load_source(reference).preprocessor.expression
        if expression.value_type == "scaled":  # the run's matrix is gone, but counts may remain
            expression = find_expression(reference.adata)
        if expression.value_type != "scaled":
            return expression
    return None


def _build_missing_genes_error(query: MatchedGenes, remedy: str) -> InputError:
    return InputError(
        f"The query has only {query.is_present.sum():,} of the reference's "
        f"{len(query.columns):,} variable genes. Its genes are named like "
        f"{format_names(query.identifiers['name'][:2])}, and the reference's like "
        f"{format_names(query.variable_gene_names[:2])}. {remedy}"
    )


def _restrict_to_panel(expression: Expression, columns: np.ndarray) -> Expression:
    """Subset to `columns` and normalize by their totals, the only totals that a panel measures."""
    subset = expression.subset_genes(columns)
    if subset.value_type == "counts":
        return subset
    log_factor = subset.inverse_log[0] if subset.inverse_log else 1.0
    return replace(subset, value_type="counts", inverse_log=(log_factor, 1.0))

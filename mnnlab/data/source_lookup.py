"""Validation of a run's source record against the matrices that an AnnData has now.

The recorded location is tried first. The others follow, since users move counts to a layer or to
`.raw`, and normalize or filter in place.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.expression import Expression, ValueType, make_names_unique
from mnnlab.data.fingerprint import SAMPLED_CELLS, compute_ratios
from mnnlab.data.matrix_lookup import find_layer_name, iter_candidate_matrices, parse_layer_spec
from mnnlab.errors import InputError

_TOLERANCE = 0.02  # on the log scale; dropping rare genes changes cells' totals by less


class SourceMatrix(NamedTuple):
    expression: Expression
    columns: np.ndarray
    """The current column of each integrated gene, or -1 if it was removed."""


class _SampledValues(NamedTuple):
    """The recorded log-normalized values that still exist, at their current rows and columns."""

    rows: np.ndarray
    columns: np.ndarray
    expected: np.ndarray

    def read_values(self, expression: Expression) -> np.ndarray:
        return expression.read_sparse(None, self.rows)[np.arange(len(self.rows)), self.columns]


def find_source_matrix(
    adata: AnnData, layer: str | None, source: dict[str, Any], original_rows: np.ndarray
) -> SourceMatrix | None:
    """Find the matrix that matches the record `source`, or `None` if it is gone.

    `original_rows` holds each cell's row when the record was made. Of several matches, the first
    with all recorded genes is returned, or else the one with the most.
    """
    current_rows = pd.Series(np.arange(len(original_rows)), original_rows)
    current_rows = current_rows[~current_rows.index.duplicated()]
    sampled_rows = current_rows.reindex(source["rows"], fill_value=-1).to_numpy()

    partial_matches = []
    for candidate in _iter_candidates(adata, layer, source):
        columns = make_names_unique(candidate.genes).get_indexer(source["genes"])
        if len(columns) == len(candidate.genes) and (columns < 0).any():  # the genes were renamed
            columns = np.arange(len(columns))
        sampled_columns = columns[source["columns"]]
        present = np.flatnonzero((sampled_rows >= 0) & (sampled_columns >= 0))
        present = present[np.argsort(sampled_rows[present])]
        sample = _SampledValues(
            sampled_rows[present], sampled_columns[present], source["values"][present]
        )
        expression = _find_interpretation(candidate, source["kind"], sample)
        if expression is None or not _has_recorded_ratios(
            expression, source, original_rows, columns
        ):
            continue
        if (columns >= 0).all():
            return SourceMatrix(expression, columns)
        if len(present):
            partial_matches.append(SourceMatrix(expression, columns))
    return max(partial_matches, key=lambda match: (match.columns >= 0).sum(), default=None)


def _iter_candidates(
    adata: AnnData, layer: str | None, source: dict[str, Any]
) -> Iterator[Expression]:
    if layer is not None:
        layer_specs = [layer, parse_layer_spec(adata, layer)[0], None]
    else:  # formats 2 to 4 did not record the location
        layer_specs = [find_layer_name(adata, source.get("location")), None]
    for layer_spec in dict.fromkeys(layer_specs):
        with suppress(InputError):
            # An earlier version may have recorded spike-ins or controls as genes.
            yield from iter_candidate_matrices(adata, layer_spec, known_genes=source["genes"])


def _find_interpretation(
    candidate: Expression, value_type: ValueType, sample: _SampledValues
) -> Expression | None:
    """Find the value type and inverse log transform under which `candidate` gives `sample`."""
    if candidate.value_type == "scaled" and value_type != "scaled":
        return None
    interpretations = []
    if value_type == "counts" and candidate.value_type == "log":
        log_base = candidate.inverse_log[0] if candidate.inverse_log else 1.0
        interpretations.append(replace(candidate, value_type="counts", inverse_log=(log_base, 1.0)))
        if len(sample.rows) and (values := sample.read_values(candidate)).all():
            # Removing genes after normalization changes the totals, but not the common target sum.
            factor = float(np.median(np.expm1(sample.expected) / np.expm1(values)))
            interpretations.append(replace(candidate, inverse_log=(log_base, factor)))
    interpretations.append(replace(candidate, value_type=value_type))
    for expression in interpretations:
        if len(sample.rows) == 0:
            return expression
        if np.allclose(sample.read_values(expression), sample.expected, rtol=0, atol=_TOLERANCE):
            return expression
    return None


def _has_recorded_ratios(
    expression: Expression, source: dict[str, Any], original_rows: np.ndarray, columns: np.ndarray
) -> bool:
    if "ratios" not in source:  # format 2 stored none
        return True
    gene_pairs = columns[source["ratio_columns"][original_rows]]
    expected = source["ratios"][original_rows]
    rows = np.flatnonzero((gene_pairs >= 0).all(axis=1) & np.isfinite(expected))
    rows = rows[:: len(rows) // SAMPLED_CELLS + 1]
    if len(rows) == 0:
        return True
    log_expression = expression.read_sparse(None, rows)
    value_pairs = log_expression[np.arange(len(rows))[:, None], gene_pairs[rows]].toarray()
    actual = compute_ratios(value_pairs, is_log=expression.value_type != "scaled")
    return np.allclose(actual, expected[rows], rtol=_TOLERANCE)

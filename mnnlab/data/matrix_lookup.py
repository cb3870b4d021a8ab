"""Lookup and validation of the expression matrix or an embedding in an AnnData."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.core.sampling import sample_stratified
from mnnlab.data.anndata_utils import get_named_layers
from mnnlab.data.backed import count_stored_values
from mnnlab.data.expression import Expression, ValueType, make_names_unique
from mnnlab.data.features import get_gene_names, is_gene
from mnnlab.data.gene_lists import find_pooled_batches, load_gene_lists
from mnnlab.data.groups import Groups
from mnnlab.data.memory import is_in_memory, require_memory
from mnnlab.data.sparse import to_float_csr, unify_index_dtypes
from mnnlab.data.value_type import infer_value_type
from mnnlab.errors import InputError, build_unknown_name_error, format_names

_COUNT_LAYER = re.compile(r"((raw|umi)_?)?(counts?|umis?)(_?raw)?|raw", re.IGNORECASE)
_VALUE_TYPES: tuple[ValueType, ...] = ("counts", "log", "scaled")  # in order of preference
_SAMPLED_ROWS = 500
# With a smaller fraction of the genes of `.raw`, X was subset to the highly variable genes.
_MIN_GENE_FRACTION = 0.8


class _Candidate(NamedTuple):
    """A matrix, with a sample of its rows from which to judge it."""

    expression: Expression
    row_sample: sp.csr_array
    batch_codes: np.ndarray
    """The batch of each row of `row_sample`."""

    @property
    def is_integer(self) -> bool:
        """False for counts that were normalized without a log transform."""
        return bool((self.row_sample.data == np.rint(self.row_sample.data)).all())

    @property
    def is_row_nonempty(self) -> np.ndarray:
        return (self.row_sample > 0).sum(axis=1) > 0

    @property
    def empty_batches(self) -> np.ndarray:
        return np.setdiff1d(self.batch_codes, self.batch_codes[self.is_row_nonempty])


def require_anndata(adata: object) -> None:
    """Raise `InputError` unless `adata` is an AnnData with at least one cell."""
    if not isinstance(adata, AnnData):
        raise InputError(
            f"Expected an AnnData but got {type(adata).__name__}. "
            "Open files with mnnlab.read(path) first."
        )
    if adata.n_obs == 0:
        raise InputError(
            "The data has no cells. If it is a subset, check the condition that selected it."
        )


def require_writable(adata: AnnData) -> None:
    """Also reject a view of a backed AnnData, which anndata cannot copy when it is written to."""
    require_anndata(adata)
    if adata.is_view and adata.isbacked:
        raise InputError(
            "The data is a subset (view) of a backed AnnData, so results cannot be stored in it. "
            "Load it with subset.to_memory(), or save it with mnnlab.write and read that file."
        )


def has_genes(adata: AnnData) -> bool:
    has_matrix = adata.X is not None or bool(get_named_layers(adata))
    return (adata.n_vars > 0 and has_matrix) or adata.raw is not None


def find_expression(
    adata: AnnData, layer: str | None = None, batches: Groups | None = None
) -> Expression:
    """Find the matrix `layer`, or else the least processed of X, the count layers and `.raw`."""
    candidates: list[_Candidate] = []
    for candidate in _iter_candidates(adata, layer, batches):
        if not candidates or not _is_missing_cells(candidate, candidates[0]):
            candidates.append(candidate)
        if candidates[-1].expression.value_type == "counts" and candidates[-1].is_integer:
            break
    best = min(candidates, key=_rank_candidate)
    expression = best.expression
    if layer is not None and batches and best.is_row_nonempty.any() and len(best.empty_batches):
        raise InputError(
            f"{expression.location} is empty for the batch "
            f"{batches.names[best.empty_batches[0]]!r}. Name another layer, such as layer='X', or "
            "remove that batch.",
            parameter="layer",
        )
    is_counts = expression.value_type == "counts"
    if is_counts and expression.location != "raw.X" and _is_gene_subset(adata):
        return _substitute_raw(best, next(_iter_candidates(adata, "raw", batches)))
    return expression


def iter_candidate_matrices(
    adata: AnnData, layer: str | None, known_genes: Collection[str] = ()
) -> Iterator[Expression]:
    """Yield the matrix `layer`, or else each that may hold counts. `known_genes` count as genes."""
    for candidate in _iter_candidates(adata, layer, None, known_genes):
        yield candidate.expression


def parse_layer_spec(adata: AnnData, layer: str) -> tuple[str, ValueType | None]:
    """Split a `layer` argument such as "X:log" into the matrix's name and its value type."""
    name, _, suffix = layer.rpartition(":")
    if not name or layer in adata.layers:
        return layer, None
    for value_type in _VALUE_TYPES:
        if suffix == value_type:
            return name, value_type
    raise build_unknown_name_error("value type", suffix, _VALUE_TYPES)


def find_layer_name(adata: AnnData, location: str | None) -> str | None:
    """Return the `layer` argument that selects an `Expression.location`, if it still exists."""
    names = {_format_location(name): name for name in get_named_layers(adata)}
    return (names | {"X": "X", "raw.X": "raw"}).get(location or "")


def find_embedding(adata: AnnData, key: str) -> np.ndarray:
    """Return `obsm[key]` as a two-dimensional float32 array of finite values."""
    if key not in adata.obsm:
        raise build_unknown_name_error("embedding (obsm key)", key, adata.obsm)
    stored = adata.obsm[key]
    try:
        points = np.asarray(stored.toarray() if sp.issparse(stored) else stored, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"obsm[{key!r}] is not numeric. Name an embedding instead.") from error
    if points.ndim != 2 or points.shape[1] == 0:
        raise InputError(f"obsm[{key!r}] has shape {points.shape}, not cells × dimensions.")
    if not np.isfinite(points).all():
        row, column = np.argwhere(~np.isfinite(points))[0]
        raise InputError(
            f"obsm[{key!r}] has NaN or infinity at cell {adata.obs_names[row]!r} (row {row}), "
            f"column {column}. Remove those cells, or compute the embedding again."
        )
    return points


def to_row_major(matrix: Any, location: str) -> Any:
    """Convert `matrix` to a layout with cheap row slices, without modifying it."""
    matrix = unify_index_dtypes(matrix)
    if getattr(matrix, "format", "csr") == "csr":
        if sp.issparse(matrix) and _has_duplicate_entries(matrix):
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix
    if not is_in_memory(matrix):
        require_memory(
            16 * count_stored_values(matrix),
            f"Loading {location}, which is stored by gene (CSC),",
            "Save it as CSR, which can be read a few cells at a time.",
        )
        matrix = unify_index_dtypes(matrix.to_memory())
    return sp.csr_array(matrix)


def _format_location(layer_name: str) -> str:
    return f"layers[{layer_name!r}]"


def _rank_candidate(candidate: _Candidate) -> tuple[int, bool]:
    return _VALUE_TYPES.index(candidate.expression.value_type), not candidate.is_integer


def _list_matrices(adata: AnnData, layer: str | None) -> dict[str, tuple[Any, pd.DataFrame]]:
    """Return the matrix and `var` table of each location that `layer` allows."""
    layer_names = list(get_named_layers(adata))
    if layer in layer_names:
        return {_format_location(layer): (adata.layers[layer], adata.var)}
    matrices = {}
    if layer in (None, "X") and (matrix := adata.X) is not None:
        matrices["X"] = matrix, adata.var
    if layer is None:
        count_layers = filter(_COUNT_LAYER.fullmatch, layer_names)
        for name in sorted(count_layers, key=lambda name: name != "counts"):
            matrices[_format_location(name)] = adata.layers[name], adata.var
    if layer in (None, "raw") and adata.raw is not None:
        matrices["raw.X"] = adata.raw.X, adata.raw.var
    if matrices:
        return matrices
    if layer is not None:
        raise build_unknown_name_error("layer", layer, layer_names)
    raise InputError(
        f"The data has no X. Pass layer= ({format_names(layer_names) or 'none exists'}).",
        parameter="layer",
    )


def _iter_candidates(
    adata: AnnData, layer: str | None, batches: Groups | None, known_genes: Collection[str] = ()
) -> Iterator[_Candidate]:
    layer, stated_type = parse_layer_spec(adata, layer) if layer else (None, None)
    matrices = _list_matrices(adata, layer)
    batch_codes = np.zeros(adata.n_obs, dtype=int) if batches is None else batches.codes
    rows = sample_stratified(batch_codes, _SAMPLED_ROWS, 10, np.random.default_rng(0))
    log_base = adata.uns.get("log1p", {}).get("base")

    for location, (matrix, var) in matrices.items():
        if len(var) < 2:
            raise InputError(f"{location} has {len(var)} genes; at least 2 are needed.")
        is_used, is_eligible = _select_features(adata, location, var, known_genes)
        gene_columns = None if is_used.all() else np.flatnonzero(is_used)
        matrix = to_row_major(matrix, location)
        row_sample = to_float_csr(matrix[rows])
        if gene_columns is not None:
            row_sample = row_sample[:, gene_columns]
        value_type = stated_type or infer_value_type(
            row_sample, batch_codes[rows], batches, location
        )
        has_log_base = log_base and value_type == "log"
        expression = Expression(
            matrix,
            adata.obs_names,
            get_gene_names(var)[is_used],
            value_type,
            location,
            inverse_log=(float(np.log(log_base)), 1.0) if has_log_base else None,
            gene_columns=gene_columns,
            is_eligible=is_eligible,
            var=var[is_used],
        )
        expression = _apply_gene_lists(expression, adata, batches)
        yield _Candidate(expression, row_sample, batch_codes[rows])


def _select_features(
    adata: AnnData, location: str, var: pd.DataFrame, known_genes: Collection[str]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a mask of the features to read, and `Expression.is_eligible` for those."""
    names = get_gene_names(var)
    is_used = is_gene(var)
    is_used[~is_used] = names[~is_used].astype(object).isin(known_genes)
    if location != "raw.X":
        return is_used, None
    is_in_x = names.isin(adata.var_names) & is_used
    if is_in_x.sum() < 2:
        return is_used, None
    if _is_gene_subset(adata):
        return is_used, is_in_x[is_used]
    return is_in_x, None


def _apply_gene_lists(expression: Expression, adata: AnnData, batches: Groups | None) -> Expression:
    gene_lists = load_gene_lists(adata, expression.location, expression.gene_columns)
    if gene_lists is None:
        return expression
    is_measured = gene_lists.measured.all(axis=0)
    return replace(
        expression,
        is_measured=None if is_measured.all() else is_measured,
        may_be_padded=batches is None or bool(find_pooled_batches(adata, batches).any()),
    )


def _is_missing_cells(candidate: _Candidate, reference: _Candidate) -> bool:
    """Detect a layer that an outer join left empty for the cells of a file without it."""
    if reference.expression.value_type == "scaled":  # no scaled cell is empty, so compare batches
        return len(candidate.empty_batches) > 0
    return bool((reference.is_row_nonempty & ~candidate.is_row_nonempty).any())


def _is_gene_subset(adata: AnnData) -> bool:
    if adata.raw is None:
        return False
    return is_gene(adata.var).sum() < _MIN_GENE_FRACTION * is_gene(adata.raw.var).sum()


def _substitute_raw(counts: _Candidate, raw: _Candidate) -> Expression:
    """Read `.raw` instead of a gene subset with the same data: totals need all genes."""
    raw_genes = make_names_unique(raw.expression.genes)
    columns = raw_genes.get_indexer(make_names_unique(counts.expression.genes))
    n_differing = ((raw.row_sample[:, columns] > 0) != (counts.row_sample > 0)).nnz
    is_same_data = (columns >= 0).all() and n_differing <= 0.01 * counts.row_sample.nnz
    if raw.expression.value_type == "scaled" or not is_same_data:
        return counts.expression
    inverse_log = None
    if raw.expression.value_type == "log":
        inverse_log = raw.expression.inverse_log or (1.0, 1.0)
    return replace(
        raw.expression, value_type="counts", inverse_log=inverse_log, counts=counts.expression
    )


def _has_duplicate_entries(matrix: Any) -> bool:
    """Check a sample of rows. Unsorted indices are harmless; only duplicates justify a copy."""
    row_sample = matrix[:: max(1, matrix.shape[0] // _SAMPLED_ROWS)].copy()
    n_stored = row_sample.nnz
    row_sample.sum_duplicates()
    return row_sample.nnz < n_stored

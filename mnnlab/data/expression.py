"""A cells × genes matrix, in memory or backed, that is read in chunks of cells."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp

from mnnlab.core.csr import repeat_by_entry, view_rows
from mnnlab.core.digest import compute_digest
from mnnlab.core.parallel import map_parallel, map_with_progress
from mnnlab.data import backed
from mnnlab.data.features import find_genes, get_symbols
from mnnlab.data.memory import is_in_memory
from mnnlab.data.sparse import replace_values, select_columns, to_float_csr
from mnnlab.errors import InputError, build_unknown_name_error

type ValueType = Literal["counts", "log", "scaled", "corrected"]

CORRECTED_KEY = "mnnlab_corrected"  # in `uns`, the scale of corrected expression
COUNTS_PER_CELL = 10_000
_VALUES_PER_CHUNK = 600_000
_MIN_GROUPS_TO_SORT = 50
_DESCRIPTIONS = {
    "counts": "counts, which were scaled to 10,000 a cell and log-transformed",
    "log": "log-normalised values, which were not normalised again",
    "scaled": "scaled or corrected values, which were neither normalised nor log-transformed",
    "corrected": "corrected log expression",
}


@dataclass(frozen=True)
class Expression:
    """An expression matrix, with the information needed to log-normalize it on reading."""

    matrix: Any
    """CSR or dense; in memory, HDF5 or zarr."""
    cells: pd.Index
    genes: pd.Index
    value_type: ValueType
    location: str
    """The matrix's slot in the AnnData: `X`, `raw.X` or `layers['name']`."""
    inverse_log: tuple[float, float] | None = None
    """`(a, b)` if a stored log value `v` represents the linear value `b * expm1(a * v)`."""
    gene_columns: np.ndarray | None = None
    """The columns of `matrix` that `genes` names, if not all."""
    is_eligible: np.ndarray | None = None
    """A mask of the genes that may be selected as highly variable, if not all."""
    var: pd.DataFrame | None = None
    counts: Expression | None = None
    """The counts of a gene subset, if `matrix` is read in their place."""
    is_measured: np.ndarray | None = None
    """A mask of the genes that every cell's file measured, if a join recorded that not all are."""
    may_be_padded: bool = True
    """False if a join's record accounts for every batch's unmeasured genes."""

    @property
    def description(self) -> str:
        """A note for the user on which matrix is read, and how."""
        if self.counts:
            text = (
                f"{self.counts.location} lacks many genes, so cells were scaled to 10,000 in raw.X."
            )
        else:
            text = f"{self.location} holds {_DESCRIPTIONS[self.value_type]}."
        if self.gene_columns is not None:
            n_excluded = self.matrix.shape[1] - len(self.gene_columns)
            text += f" {n_excluded:,} columns that are not genes of X were left out."
        return text

    @property
    def n_stored(self) -> int:
        if is_in_memory(self.matrix):
            return self.matrix.size
        return backed.count_stored_values(self.matrix)

    @property
    def symbols(self) -> pd.Index:
        return pd.Index(get_symbols(self.get_var()).to_numpy())

    def map_chunks[Output](
        self,
        function: Callable[[sp.csr_array, np.ndarray], Output],
        description: str,
        rows: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Iterator[Output]:
        """Yield `function(chunk, chunk_rows)` for each chunk of the ascending `rows`, in order.

        Chunks are float32 and may share memory with `matrix`, so `function` must not modify them.
        If `groups` gives a code for each row, rows may be reordered so that a chunk has few groups.
        """

        def process_chunk(chunk_rows: np.ndarray) -> Output:
            return function(self._transform_chunk(self._read_chunk(chunk_rows)), chunk_rows)

        return map_with_progress(process_chunk, self._split_rows(rows, groups), description)

    def _split_rows(self, rows: np.ndarray | None, groups: np.ndarray | None) -> list[np.ndarray]:
        n_cells = len(self.cells)
        chunk_size = int(np.clip(_VALUES_PER_CHUNK * n_cells / max(self.n_stored, 1), 64, 8192))
        rows = np.arange(n_cells) if rows is None else rows
        if is_in_memory(self.matrix):
            if groups is not None and groups.max() >= _MIN_GROUPS_TO_SORT:
                rows = rows[np.argsort(groups, kind="stable")]
            chunks = [np.sort(chunk) for chunk in np.array_split(rows, len(rows) // chunk_size + 1)]
        else:
            chunks = np.split(rows, np.searchsorted(rows, range(chunk_size, n_cells, chunk_size)))
        return [chunk for chunk in chunks if len(chunk)]

    def _read_chunk(self, rows: np.ndarray) -> sp.csr_array:
        if not is_in_memory(self.matrix):
            return backed.read_rows(self.matrix, rows)
        start = int(rows[0])
        stop = int(rows[-1]) + 1
        if stop - start > len(rows):
            return to_float_csr(self.matrix[rows])
        if not sp.issparse(self.matrix):
            return to_float_csr(self.matrix[start:stop])
        chunk = view_rows(self.matrix, slice(start, stop))
        chunk.data = chunk.data.astype(np.float32, copy=False)
        return chunk

    def _transform_chunk(self, chunk: sp.csr_array) -> sp.csr_array:
        """Apply `gene_columns` and `inverse_log`, so that the chunk has `value_type`."""
        if self.gene_columns is not None:
            chunk = chunk[:, self.gene_columns]
        if self.inverse_log is not None:
            log_base, factor = self.inverse_log
            values = factor * np.expm1(log_base * chunk.data)
            chunk.data = values if self.value_type == "counts" else np.log1p(values)
        return chunk

    def log_normalize(self, chunk: sp.csr_array, genes: np.ndarray | None = None) -> sp.csr_array:
        """Return the log-normalized values of `chunk` in the columns `genes`, as a new matrix."""
        values = chunk.copy() if genes is None else select_columns(chunk, genes)
        if self.value_type == "counts":
            values.data *= repeat_by_entry(values, compute_scale_factors(chunk))
            np.log1p(values.data, out=values.data)
        return values

    def to_linear_scale(self, chunk: sp.csr_array) -> tuple[sp.csr_array, np.ndarray]:
        """Return `chunk` on a linear scale, and the factors that normalize its rows."""
        if self.value_type == "counts":
            return chunk, compute_scale_factors(chunk)
        if self.value_type != "scaled":
            chunk = replace_values(chunk, np.expm1(chunk.data))
        return chunk, np.ones(chunk.shape[0], np.float32)

    def read_sparse(
        self, genes: np.ndarray | None = None, rows: np.ndarray | None = None
    ) -> sp.csr_array:
        """Read the log-normalized values of the columns `genes` and the ascending `rows`."""
        chunks = self.map_chunks(
            lambda chunk, _: self.log_normalize(chunk, genes), "Normalising", rows
        )
        return sp.vstack(list(chunks), format="csr")

    def read_dense(self, genes: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Read the same values as `read_sparse` into a dense array."""
        values = np.empty((len(self.cells if rows is None else rows), len(genes)), np.float32)

        def fill_rows(chunk: sp.csr_array, chunk_rows: np.ndarray) -> None:
            start = chunk_rows[0] if rows is None else np.searchsorted(rows, chunk_rows[0])
            self.log_normalize(chunk, genes).toarray(out=values[start : start + len(chunk_rows)])

        deque(self.map_chunks(fill_rows, "Normalising", rows), maxlen=0)
        return values

    def read_unnormalized(
        self, genes: np.ndarray | None, rows: np.ndarray | None = None
    ) -> sp.csr_matrix:
        """Read values as stored, or log-normalized if the stored values are logs of counts."""
        if self.inverse_log is not None:
            return sp.csr_matrix(self.read_sparse(genes, rows))
        columns = slice(None) if genes is None else genes
        chunks = self.map_chunks(lambda chunk, _: chunk[:, columns], "Reading", rows)
        return sp.csr_matrix(sp.vstack(list(chunks)))

    def find_columns(self, names: Sequence[str]) -> np.ndarray:
        """Find genes by name, symbol or id. A duplicated gene name gives several columns."""
        requested = pd.Index(names).unique()
        columns, missing = self.genes.get_indexer_non_unique(requested)
        if len(missing):
            alias_columns = find_genes(self.get_var(), requested[missing].tolist())
            unknown_names = requested[missing][alias_columns < 0]
            if len(unknown_names):
                raise build_unknown_name_error("gene", unknown_names[0], self.symbols)
            columns[columns < 0] = alias_columns
        return columns

    def get_gene_table(self) -> pd.DataFrame:
        """Return a unique `gene` column, and a `symbol` column if the gene names are ids."""
        table = pd.DataFrame({"gene": make_names_unique(self.genes)})
        symbols = self.symbols
        return table if symbols.equals(self.genes) else table.assign(symbol=symbols)

    def get_var(self, columns: np.ndarray | slice = slice(None)) -> pd.DataFrame:
        """Return the rows of `var` for the genes `columns`."""
        var = pd.DataFrame(index=self.genes) if self.var is None else self.var
        return var.iloc[columns]

    def subset_genes(self, columns: np.ndarray) -> Expression:
        """Restrict the matrix to `columns`. Cells' totals then include only those genes."""
        return replace(
            self,
            genes=self.genes[columns],
            gene_columns=columns if self.gene_columns is None else self.gene_columns[columns],
            is_eligible=None,
            var=self.get_var(columns),
            is_measured=None if self.is_measured is None else self.is_measured[columns],
        )

    def compute_digest(self) -> str | None:
        """Hash the values, or the file metadata if backed. Return `None` if neither is possible."""
        interpretation = (
            self.value_type,
            self.inverse_log,
            self.gene_columns,
            self.is_eligible,
            self.is_measured,
            self.may_be_padded,
        )
        matrix = self.matrix
        if not is_in_memory(matrix):
            signature = backed.compute_file_signature(matrix)
            return signature and compute_digest(*interpretation, signature)
        arrays = (matrix.data, matrix.indices, matrix.indptr) if sp.issparse(matrix) else (matrix,)
        return compute_digest(*interpretation, matrix.shape, *map_parallel(compute_digest, arrays))

    def validate_chunk(self, chunk: sp.csr_array, rows: np.ndarray) -> None:
        """Raise `InputError` at the first NaN or infinity, or negative count or log value."""
        lower_bound = -np.inf if self.value_type in ("scaled", "corrected") else 0
        minimum = chunk.data.min(initial=0)
        maximum = chunk.data.max(initial=0)
        if np.isfinite(minimum) and np.isfinite(maximum) and minimum >= lower_bound:
            return
        position = int(np.argmax(~np.isfinite(chunk.data) | (chunk.data < lower_bound)))
        row = rows[np.searchsorted(chunk.indptr, position, side="right") - 1]
        column = chunk.indices[position]
        value = "NaN" if np.isnan(chunk.data[position]) else f"{chunk.data[position]:g}"
        raise InputError(
            f"{self.location} has the value {value} at cell {self.cells[row]!r} (row {row}), gene "
            f"{self.genes[column]!r} (column {column}). Counts must be finite and not negative: "
            "replace such values with 0, or remove those cells or genes."
        )


def make_names_unique(names: pd.Index) -> pd.Index:
    """Append -1, -2 and so on to duplicates, so that tables can be joined by name."""
    if names.is_unique:
        return names
    occurrence = names.to_series().groupby(level=0).cumcount().to_numpy()
    return names.where(occurrence == 0, names + "-" + occurrence.astype(str))


def compute_row_totals(chunk: sp.csr_array) -> np.ndarray:
    totals = np.zeros(chunk.shape[0], dtype=np.float32)
    nonempty = np.flatnonzero(np.diff(chunk.indptr))
    totals[nonempty] = np.add.reduceat(chunk.data, chunk.indptr[nonempty])
    return totals


def compute_scale_factors(chunk: sp.csr_array) -> np.ndarray:
    """Compute the factor that scales each row to `COUNTS_PER_CELL`."""
    totals = compute_row_totals(chunk)
    return COUNTS_PER_CELL / np.where(totals > 0, totals, np.float32(1))

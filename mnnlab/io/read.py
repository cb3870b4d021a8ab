"""Open any supported file, or several as the batches of one data set."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
from anndata import AnnData

from mnnlab.data.anndata_utils import NOTES_KEY, suppress_anndata_warnings
from mnnlab.data.history import discard_step, record_details, record_step
from mnnlab.data.memory import has_memory_headroom
from mnnlab.data.obs_columns import BatchKey
from mnnlab.errors import InputError, translate_memory_errors, warn
from mnnlab.io import formats
from mnnlab.io.attach_metadata import SampleMetadata, attach_metadata, match_metadata
from mnnlab.io.concat import concatenate_batches
from mnnlab.io.delimited import list_sheet_names
from mnnlab.io.input_table import build_input_table
from mnnlab.io.inputs import InputFiles, InputResolver
from mnnlab.io.metadata import read_metadata
from mnnlab.io.paths import Paths, expand_paths, is_store
from mnnlab.io.read_file import translate_read_errors
from mnnlab.io.sample_names import Sample
from mnnlab.io.store import to_storable_name
from mnnlab.io.table_names import GenesIn

INPUTS_KEY = "mnnlab_inputs"


@translate_memory_errors
@record_step("output")
def read(
    path: Paths,
    *,
    metadata: Paths | None = None,
    metadata_key: str | None = None,
    genes_in: GenesIn | None = None,
    batch_key: BatchKey = "batch",
    backed: bool | Literal["auto"] = False,
) -> AnnData:
    """Read `.h5ad`, zarr, a 10x `.h5`, a directory of counts, loom, a table, or an R `.rds`.

    Parameters
    ----------
    path
        A file, a directory or a glob pattern, or a list of them. Several samples become batches.
    metadata
        A table with a row for each cell or sample: one for all files, or one for each.
    metadata_key
        The column of `metadata` that names the samples or cells. If `None`, it is `batch_key`, or
        else the only column that fits.
    genes_in
        "rows" or "columns", for a table whose names do not show its orientation.
    batch_key
        The `obs` column that takes the samples' names when there are several, unless they have it.
    backed
        Leave the matrices of one `.h5ad` or zarr store on disk; "auto" does so if they would
        take over half the free memory.

    Returns
    -------
    anndata.AnnData
        The cells of all samples. Unless the input is one file without `metadata`,
        `uns["mnnlab_inputs"]` holds the table of `list_inputs`.

    Raises
    ------
    InputError
        If a sample cannot be read, two matrices hold the same cells and neither is preferable, or
        `metadata` does not match the samples or cells in exactly one way.

    Examples
    --------
    >>> adata = mnnlab.read("cells.h5ad", backed="auto")
    >>> adata = mnnlab.read("runs", metadata="samples.csv", batch_key="sample")
    """
    paths = expand_paths(path)
    is_one_store = len(paths) == 1 and is_store(paths[0])
    if backed == "auto":
        with translate_read_errors(paths[0]):
            backed = is_one_store and not has_memory_headroom(
                formats.estimate_matrix_bytes(paths[0])
            )
    if backed and not is_one_store:
        raise InputError("backed=True needs a single .h5ad file or zarr store.")
    batch_column = _get_batch_column(batch_key)
    with suppress_anndata_warnings():
        inputs, matches = resolve_inputs(paths, metadata, metadata_key, genes_in, batch_key, backed)
        inputs.validate()
        table = build_input_table(inputs, matches)
        attach_metadata(matches, batch_key)
        note = _handle_unlisted_cells(matches, None if backed else batch_column)
        adatas = {sample.name: sample.adata for sample in inputs.samples}
        has_provenance = bool(matches) or len(table) > 1 or not inputs.matrices[0].is_named
        label_tables = {id(item.table) for item in matches.values() if batch_column in item.table}
        del inputs, matches  # so that joining can free each sample
        if len(adatas) == 1:
            adata = next(iter(adatas.values()))
        else:
            adata = concatenate_batches(
                adatas, batch_column, has_shared_labels=len(label_tables) == 1
            )
    if has_provenance:
        adata.uns[INPUTS_KEY] = table.rename(index=str, columns=to_storable_name)
        record_details(n_samples=len(table[table["used"]]))
    else:
        discard_step()  # a file that is opened as it is keeps the history that it was saved with
    if note:
        adata.uns[NOTES_KEY] = f"{adata.uns.get(NOTES_KEY, '')} {note}".strip()
        warn(note)
    return adata


@translate_memory_errors
def list_inputs(
    path: Paths,
    *,
    metadata: Paths | None = None,
    metadata_key: str | None = None,
    genes_in: GenesIn | None = None,
    batch_key: BatchKey = "batch",
) -> pd.DataFrame:
    """List every matrix under `path`, and what `read` would do with it.

    A matrix that makes `read` fail is listed with the cause, and named in a warning.

    Parameters
    ----------
    path
        A file, a directory or a glob pattern, or a list of them.
    metadata
        A table with a row for each cell or sample: one for all files, or one for each.
    metadata_key
        The column of `metadata` that names the samples or cells, as in `read`.
    genes_in
        "rows" or "columns", for a table whose names do not show its orientation.
    batch_key
        The `obs` column that `read` would give the samples' names.

    Returns
    -------
    pandas.DataFrame
        One row per sample and per unused matrix, with the columns `path` (starting at the input's
        name), `sample`, `cells`, `used` and `reason`. The columns of a sample sheet follow, as
        text.

    Raises
    ------
    InputError
        If `path` holds no matrix, or `metadata` does not match in exactly one way.
    """
    table, errors = inspect_inputs(path, metadata, metadata_key, genes_in, batch_key)
    if errors:
        warn(errors)
    return table


def inspect_inputs(
    path: Paths,
    metadata: Paths | None = None,
    metadata_key: str | None = None,
    genes_in: GenesIn | None = None,
    batch_key: BatchKey = "batch",
) -> tuple[pd.DataFrame, str]:
    """Return the table of `list_inputs`, and the error message of `read` if it would fail."""
    paths = expand_paths(path)
    backed = len(paths) == 1 and is_store(paths[0])
    with suppress_anndata_warnings():
        inputs, matches = resolve_inputs(paths, metadata, metadata_key, genes_in, batch_key, backed)
    return build_input_table(inputs, matches), inputs.describe_exclusions("error")


class ResolvedInputs(NamedTuple):
    inputs: InputFiles
    metadata: dict[Sample, SampleMetadata]


def resolve_inputs(
    paths: list[Path],
    metadata: Paths | None,
    metadata_key: str | None,
    genes_in: GenesIn | None,
    batch_key: BatchKey,
    backed: bool,
    may_be_separate: bool = False,
) -> ResolvedInputs:
    """Load the samples, and find their rows in the metadata. `backed` applies to stores only."""
    tables = expand_paths(metadata) if metadata else []
    if genes_in not in (None, "rows", "columns"):
        raise InputError(f"genes_in={genes_in!r} is not valid. Use 'rows' or 'columns'.")
    if metadata_key and not tables:
        raise InputError(f"metadata_key={metadata_key!r} needs `metadata`, the table that has it.")
    if len(tables) not in (0, 1, len(paths)):
        raise InputError(
            f"There are {len(paths)} data files but {len(tables)} metadata tables. "
            "Give one table for all, or one for each in the same order."
        )
    sheets = {table: _read_sheets(table) for table in tables}
    inputs = InputResolver(sheets, genes_in, backed, may_be_separate).resolve(paths)
    matches: dict[Sample, SampleMetadata] = {}
    for index, table in enumerate(tables):
        samples = [s for s in inputs.samples if len(tables) == 1 or s.matrix.root == paths[index]]
        try:
            if samples:
                keys = metadata_key, _get_batch_column(batch_key)
                matches |= match_metadata(samples, sheets[table], table, *keys)
        except InputError:
            if not inputs.describe_exclusions("error"):  # which is the cause, and is reported
                raise
    return ResolvedInputs(inputs, matches)


def _get_batch_column(batch_key: BatchKey) -> str:
    return batch_key if isinstance(batch_key, str) else batch_key[0]


def _read_sheets(path: Path) -> list[pd.DataFrame]:
    """Read the sheets of a workbook that hold a table, or the one table of a text file."""
    with translate_read_errors(path):
        tables = []
        for name in list_sheet_names(path):
            with suppress(InputError):
                tables.append(read_metadata(path, name))
        return tables or [read_metadata(path)]


def _handle_unlisted_cells(matches: dict[Sample, SampleMetadata], batch_column: str | None) -> str:
    """Drop the cells that have no batch for lack of a row, and describe all cells without one."""
    n_unlisted = 0
    n_dropped = 0
    for sample, match in matches.items():
        is_unlisted = match.rows < 0
        n_unlisted += int(is_unlisted.sum())
        if is_unlisted.any() and batch_column in match.table:
            is_dropped = is_unlisted & sample.adata.obs[batch_column].isna().to_numpy()
            if is_dropped.all():
                raise InputError(
                    f"The metadata has no row for any cell of {sample.name!r}, so they have no "
                    f"{batch_column!r}. Add their rows, or leave that sample out."
                )
            n_dropped += is_dropped.sum()
            sample.adata = sample.adata[~is_dropped].copy() if is_dropped.any() else sample.adata
    if not n_unlisted:
        return ""
    outcome = "They were kept, with the annotations that they had."
    if n_dropped:
        outcome = f"{n_dropped:,} have no batch, and were left out."
    values = ", ".join(dict.fromkeys(filter(None, (m.unlisted_values for m in matches.values()))))
    cause = f", which have {values}" if values else ""
    return f"The metadata has no row for {n_unlisted:,} of the cells{cause}. {outcome}"

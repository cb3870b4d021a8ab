"""Read one file in the format that its name states."""

import os
import shutil
from collections.abc import Iterator, Set
from compression import gzip
from contextlib import contextmanager
from pathlib import Path

import anndata as ad
from anndata import AnnData

from mnnlab.data.features import get_gene_names, is_gene
from mnnlab.data.memory import require_memory
from mnnlab.data.sparse import unify_index_dtypes
from mnnlab.errors import InputError, MnnlabError, is_out_of_memory
from mnnlab.io import formats
from mnnlab.io.count_table import read_count_table
from mnnlab.io.matrix_file import TABLE_FORMATS, get_format
from mnnlab.io.mtx import read_mtx
from mnnlab.io.paths import is_store
from mnnlab.io.table_names import GenesIn
from mnnlab.io.temporary_files import create_temporary_directory

_READERS = {".h5": formats.read_10x_h5, ".loom": formats.read_loom, ".mtx": read_mtx}


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own errors for a damaged file
        if isinstance(error, MnnlabError) or is_out_of_memory(error):
            raise
        reason = str(error).strip().replace(f"{path.parent}{os.sep}", "") or type(error).__name__
        raise InputError(
            f"Cannot read {path.name}: {reason}. Check that it is complete, and that it is "
            "in the format that its name says."
        ) from error


def read_file(path: Path, genes_in: GenesIn | None, cell_names: Set[str], backed: bool) -> AnnData:
    """`cell_names` are the values of a metadata table, which show a count table's orientation."""
    if is_store(path):
        return _read_store(path, backed)
    file_format = get_format(path)
    if file_format in TABLE_FORMATS:
        adata = read_count_table(path, genes_in, cell_names)
    elif file_format not in (*_READERS, ".h5ad", ".rds"):
        raise InputError(
            f"{path.name} is not of a known type. Give .h5ad, zarr, a 10x directory or .h5, "
            ".loom, .csv, .tsv, .xlsx or .rds, gzipped or not."
        )
    elif path.suffix.lower() == ".gz" and file_format != ".mtx":
        with create_temporary_directory() as directory, gzip.open(path) as source:
            with (unpacked_path := Path(directory, path.stem)).open("wb") as target:
                shutil.copyfileobj(source, target)
            return read_file(unpacked_path, genes_in, cell_names, backed=False)
    elif file_format == ".rds":
        from mnnlab.io.rds import read_rds  # rdata is slow to import

        adata = read_rds(path)
    else:
        adata = _READERS[file_format](path)
    gene_mask = is_gene(adata.var)
    return adata if gene_mask.all() else adata[:, gene_mask].copy()


def _read_store(path: Path, backed: bool) -> AnnData:
    if backed:
        adata = formats.read_backed(path)
    else:
        remedy = "Leave it on disk with mnnlab.read(path, backed=True), and use 'mnnet'."
        require_memory(formats.estimate_matrix_bytes(path), f"Loading {path.name}", remedy)
        adata = ad.read_zarr(path) if path.is_dir() else formats.read_h5ad(path)
        adata.X = unify_index_dtypes(adata.X)
    if adata.raw is not None and "_index" in (var := adata.raw.var):
        var.index = get_gene_names(var)
        del var["_index"]
    return adata

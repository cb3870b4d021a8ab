"""Matrix Market files and their sidecar files of barcodes and features."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.errors import InputError
from mnnlab.io.delimited import open_text
from mnnlab.io.features_file import describe_features

# The word in a file's name that states its role. The rest of the name is the sample's prefix.
_MATRIX_ROLE = "count_matrix|(?<!count_)matrix|counts?|DGE|total|quants_mat"
_BARCODES_ROLE = "barcodes?|cell_metadata|quants_mat_rows"
_FEATURES_ROLE = "all_genes|features|(?<!all_)genes|quants_mat_cols"
_TEXT_FILE = re.compile(r"(?i)[^.].*\.(tsv|txt|csv)(\.gz)?")


class Sidecars(NamedTuple):
    barcodes: Path | None
    features: Path | None
    symbols: Path | None
    """A list of gene symbols from kallisto, or simpleaf's table of ids and symbols."""
    is_borrowed: bool
    """Whether the barcodes file is named for the directory or run, and not for this matrix."""

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.barcodes, self.features, self.symbols) if path]


class SidecarIndex:
    """The barcodes and features files of one directory, by sample prefix."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.barcodes = _index_by_prefix(paths, _BARCODES_ROLE)
        self.features = _index_by_prefix(paths, _FEATURES_ROLE)

    def find_sidecars(self, matrix: Path) -> Sidecars:
        stem = _remove_extension(matrix.name)
        prefixes = [get_sample_prefix(matrix.name), stem]
        # As for Velocyto's spliced.mtx and kallisto's cells_x_genes.mature.mtx.
        run_prefix = stem.rpartition(".")[0]
        is_borrowed = not any(prefix in self.barcodes for prefix in prefixes)
        if is_borrowed and (run_prefix or prefixes[0] == stem):
            prefixes.append(run_prefix)
        barcodes = next(filter(None, map(self.barcodes.get, prefixes)), None)
        features = next(filter(None, map(self.features.get, prefixes)), None)
        if features is None and len(self.features) == 1:  # all samples share it
            (features,) = self.features.values()
        symbols = _find_symbols_file(features) if features else None
        return Sidecars(barcodes, features, symbols, is_borrowed and barcodes is not None)


def _index_by_prefix(paths: Sequence[Path], role: str) -> dict[str, Path]:
    return {
        prefix: path
        for path in sorted(paths, reverse=True)
        if _TEXT_FILE.fullmatch(path.name)
        and ".genes.names." not in path.name
        and (prefix := get_sample_prefix(path.name, role)) != _remove_extension(path.name)
    }


def _find_symbols_file(features: Path) -> Path | None:
    candidates = [features.with_name(features.name.replace(".genes.", ".genes.names."))]
    if "quants_mat_cols" in features.name:
        candidates = [parent / "gene_id_to_name.tsv" for parent in features.absolute().parents[:2]]
    return next((path for path in candidates if path != features and path.is_file()), None)


def find_sidecars(matrix: Path) -> Sidecars:
    return SidecarIndex(list(matrix.parent.iterdir())).find_sidecars(matrix)


def get_sample_prefix(name: str, role: str = _MATRIX_ROLE) -> str:
    """Return the file name without its extension and the last word that matches `role`."""
    stem = _remove_extension(name)
    prefix, n_matches = re.subn(rf"(?i)^(.*)(?:^|[._-])(?:{role})(?![a-z])", r"\1", stem)
    return prefix.strip("._-") if n_matches else stem


def _remove_extension(name: str) -> str:
    return re.sub(r"(?i)\.(mtx|h5|tsv|txt|csv)(\.gz)?$", "", name)


def count_barcodes(path: Path, sidecars: Sidecars) -> int:
    """From the matrix's header. The features file shows which axis is the genes."""
    n_rows, n_columns = scipy.io.mminfo(path)[:2]
    if sidecars.features is None or (sidecars.barcodes and ".tsv" in sidecars.barcodes.name):
        return n_columns
    return n_columns if len(_read_fields(sidecars.features)) - n_rows in (0, 1) else n_rows


def read_mtx(path: Path) -> AnnData:
    sidecars = find_sidecars(path)
    if sidecars.barcodes is None or sidecars.features is None:
        missing_name = "features.tsv" if sidecars.barcodes else "barcodes.tsv"
        raise InputError(
            f"{path.name} has no {missing_name} beside it. Add that file, with the same prefix."
        )
    stored_matrix = sp.coo_array(scipy.io.mmread(path, spmatrix=False))
    barcodes = _read_fields(sidecars.barcodes)
    features = _read_fields(sidecars.features)
    orientations = [stored_matrix, stored_matrix.T]
    for matrix in orientations[::-1] if ".tsv" in sidecars.barcodes.name else orientations:
        n_cells, n_genes = matrix.shape
        if {len(barcodes) - n_cells, len(features) - n_genes} <= {0, 1}:  # 1 is a header
            break
    else:
        raise InputError(
            f"{path.name} has the shape {stored_matrix.shape}, but {len(barcodes):,} barcodes and "
            f"{len(features):,} features are listed beside it. Use the three files of one run."
        )
    counts = sp.csr_matrix(matrix, dtype=np.float32)
    counts, features = _sum_splicing_states(counts, features.iloc[len(features) - n_genes :])
    var = describe_features(features)
    if sidecars.symbols:
        var.index = _read_symbols(sidecars.symbols, var.index)
    return AnnData(counts, _build_obs(barcodes, n_cells), var)


def _sum_splicing_states(
    counts: sp.csr_matrix, features: pd.DataFrame
) -> tuple[sp.csr_matrix, pd.DataFrame]:
    """alevin-fry's USA mode lists all genes, then each with "-U", then each with "-A".

    Their sum includes introns, as Cell Ranger's default does, so it also suits nuclei.
    """
    names = features[0].tolist()
    n_genes = len(names) // 3
    if names != [name + suffix for suffix in ("", "-U", "-A") for name in names[:n_genes]]:
        return counts, features
    total = counts[:, :n_genes] + counts[:, n_genes : 2 * n_genes] + counts[:, 2 * n_genes :]
    return total, features.iloc[:n_genes]


def _read_symbols(path: Path, gene_ids: pd.Index) -> pd.Index:
    fields = _read_fields(path)
    symbols = fields[0]
    if fields.shape[1] > 1:
        symbols = fields.drop_duplicates(0).set_index(0)[1].reindex(gene_ids, fill_value="")
    return gene_ids.where(symbols.to_numpy() == "", symbols.to_numpy())


def _build_obs(barcodes: pd.DataFrame, n_cells: int) -> pd.DataFrame:
    """Build `obs`. Further columns are kept only if a header names them, as Parse's does."""
    has_header = len(barcodes) > n_cells
    obs = barcodes.iloc[1:].set_axis(barcodes.iloc[0], axis=1) if has_header else barcodes[[0]]
    obs = obs.set_index(obs.columns[0]).rename_axis(index=None, columns=None)
    for name, column in obs.items():
        if "count" in str(name) and column.str.isdigit().all():
            obs[name] = pd.to_numeric(column)
    return obs


def _read_fields(path: Path) -> pd.DataFrame:
    delimiter = "," if ".csv" in path.name else "\t"
    with open_text(path) as stream:
        return pd.read_csv(stream, sep=delimiter, header=None, dtype=str, keep_default_na=False)

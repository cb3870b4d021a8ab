"""Public benchmark data sets, downloaded on first use."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.errors import InputError
from mnnlab.io.download import download_file
from mnnlab.io.formats import open_store
from mnnlab.io.read import read

PBMC_URL = "ftp://ngs.sanger.ac.uk/production/teichmann/BBKNN/PBMC.merged.h5ad"
PANCREAS_URL = "https://ndownloader.figshare.com/files/24539828"


def pbmc(url: str = PBMC_URL) -> AnnData:
    """Load the deepMNN paper's PBMCs, 10x 3′ and 5′, annotated by Polański et al. (2020).

    The file has only 1,199 genes. As in the paper, cells without an annotation are dropped.

    Parameters
    ----------
    url
        Address of the `.h5ad` file. It is downloaded once, and then read from the cache.

    Returns
    -------
    anndata.AnnData
        The annotated cells, with `obs["batch"]` and `obs["cell_type"]`.

    Raises
    ------
    MnnlabError
        If the download fails.
    InputError
        If the download is not an `.h5ad` file, or lacks the batch or cell-type column.
    """
    adata = _load_dataset(
        url,
        "pbmc_3p_5p.h5ad",
        batch_columns=("batch", "method", "Method"),
        label_columns=("Cell type", "cell_type"),
    )
    labels = adata.obs["cell_type"]
    is_annotated = labels.notna() & ~labels.isin(["nan", ""])
    return adata[is_annotated.to_numpy()].copy()


def pancreas(url: str = PANCREAS_URL) -> AnnData:
    """Load the scIB human pancreas (Luecken et al. 2022): 16,382 cells, 9 batches, 14 types.

    Parameters
    ----------
    url
        Address of the `.h5ad` file. It is downloaded once, and then read from the cache.

    Returns
    -------
    anndata.AnnData
        Counts in `X`, which are estimates for some protocols, with `obs["batch"]` and
        `obs["cell_type"]`.

    Raises
    ------
    MnnlabError
        If the download fails.
    InputError
        If the download is not an `.h5ad` file, or lacks the batch or cell-type column.
    """
    adata = _load_dataset(
        url, "scib_pancreas.h5ad", batch_columns=("tech",), label_columns=("celltype",)
    )
    adata.X = sp.csr_matrix(adata.layers.pop("counts"), dtype=np.float32)
    return adata


def _load_dataset(
    url: str, file_name: str, batch_columns: tuple[str, ...], label_columns: tuple[str, ...]
) -> AnnData:
    """Download and read `url`, copying the first present columns to `batch` and `cell_type`."""

    def validate_h5ad(temporary_path: Path) -> None:
        try:
            open_store(temporary_path).close()
        except OSError as error:
            raise InputError(f"{url} did not return an .h5ad file. Try again later.") from error

    path = download_file(url, file_name, validate_h5ad)
    adata = read(path)
    for target_column, candidates in (("batch", batch_columns), ("cell_type", label_columns)):
        source_column = next((column for column in candidates if column in adata.obs), None)
        if source_column is None:
            raise InputError(
                f"The file has no {candidates[0]!r} column, so it has changed at its source. "
                f"Open it with mnnlab.read({str(path)!r}) and choose the columns yourself."
            )
        adata.obs[target_column] = adata.obs[source_column]
    return adata

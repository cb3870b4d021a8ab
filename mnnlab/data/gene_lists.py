"""The record of which genes each cell's file measured, which `read` writes when it joins files."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.core.digest import compute_digest
from mnnlab.data.groups import Groups

# In `varm`, a Boolean column for each distinct gene list, so that it follows any subset of genes.
MEASURED_KEY = "mnnlab_measured"
# In `obs`, the name of each cell's column there. It is omitted if all files have one list.
GENE_LIST_COLUMN = "mnnlab_gene_list"


class GeneLists(NamedTuple):
    measured: np.ndarray
    """A mask of lists × genes."""
    codes: np.ndarray
    """Each cell's list."""

    def find_unmeasured(self, batches: Groups) -> np.ndarray:
        """Return a mask of batches × genes, true where some cell's file lacked the gene."""
        is_member = np.zeros((len(batches), len(self.measured)), np.float32)
        is_member[batches.codes, self.codes] = 1
        return is_member @ ~self.measured > 0


def load_gene_lists(adata: AnnData, location: str, columns: np.ndarray | None) -> GeneLists | None:
    """Load the record for `columns` of the matrix at `location`, if it covers every cell."""
    table = (adata.raw if location == "raw.X" else adata).varm.get(MEASURED_KEY)
    if not isinstance(table, pd.DataFrame) or not (table.dtypes == "bool").all():
        return None
    measured = table.to_numpy()[slice(None) if columns is None else columns].T
    if GENE_LIST_COLUMN not in adata.obs:
        is_single = table.shape[1] == 1
        return GeneLists(measured, np.zeros(adata.n_obs, int)) if is_single else None
    indices = table.columns.get_indexer(adata.obs[GENE_LIST_COLUMN].to_numpy(object))
    if (indices < 0).any():
        return None
    present, codes = np.unique(indices, return_inverse=True)
    return GeneLists(measured[present], codes)


def store_gene_lists(adata: AnnData, gene_lists: GeneLists) -> None:
    # Named by content, so that lists of separate joins are not confused after `anndata.concat`.
    genes = compute_digest(adata.var_names.tolist())
    names = np.array(
        [f"list {compute_digest(genes, mask)[:8]}" for mask in gene_lists.measured], object
    )
    adata.varm[MEASURED_KEY] = pd.DataFrame(
        dict(zip(names, gene_lists.measured, strict=True)), adata.var_names
    )
    adata.obs = adata.obs.drop(columns=GENE_LIST_COLUMN, errors="ignore")
    if len(set(names)) > 1:
        adata.obs[GENE_LIST_COLUMN] = pd.Categorical(names[gene_lists.codes])


def find_pooled_batches(adata: AnnData, batches: Groups) -> np.ndarray:
    """Return a mask of the batches that shared a file with another, which may have padded them."""
    if "file" not in adata.obs:
        return np.ones(len(batches), bool)
    pairs = pd.DataFrame({"file": pd.factorize(adata.obs["file"])[0], "batch": batches.codes})
    pairs = pairs.drop_duplicates()
    return np.isin(np.arange(len(batches)), pairs["batch"][pairs["file"].duplicated(keep=False)])

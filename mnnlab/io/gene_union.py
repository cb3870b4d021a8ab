"""Put files on the union of their genes, and decide which of the added zeros are true zeros."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.anndata_utils import get_named_layers
from mnnlab.data.padding import Absences

_MAX_UNDETECTED_PER_MISSING = 0.1
_RARE_QUANTILE = 0.1


class GeneUnion(NamedTuple):
    genes: pd.Index
    columns: list[np.ndarray]
    """For each file, the index in `genes` of each of its own."""
    detections: np.ndarray
    """The number of cells that express each gene, as files × genes."""
    listed: np.ndarray
    """A mask of the same shape."""

    @classmethod
    def from_files(cls, adatas: Sequence[AnnData]) -> GeneUnion:
        genes = adatas[0].var_names.append([adata.var_names for adata in adatas[1:]]).unique()
        columns = [genes.get_indexer(adata.var_names) for adata in adatas]
        listed = np.zeros((len(adatas), len(genes)), bool)
        for index, indices in enumerate(columns):
            listed[index, indices] = True
        detections = np.zeros(listed.shape, np.float32)
        for index, adata in enumerate([] if listed.all() else adatas):
            if adata.X is not None:
                detections[index, columns[index]] = np.ravel((adata.X != 0).sum(axis=0))
        return cls(genes, columns, detections, listed)

    def find_measured(self) -> np.ndarray:
        """Return a mask of files × genes: those listed, and those removed for being rare.

        A filter such as `min_cells=3` removes from controls the very genes that a treatment
        induces. Those were measured, and found to be about zero.
        """
        measured = self.listed.copy()
        for members in [] if measured.all() else self._group_by_annotation():
            is_annotated = self.listed[members].any(axis=0)
            detections = self.detections[members]
            listed = self.listed[members]
            is_filtered = _find_filtered_files(detections, listed, is_annotated & ~listed)
            # In units of the filter's threshold, under which a faint gene is absent too.
            thresholds = detections.min(axis=1, where=detections > 0, initial=np.inf)
            absences = Absences.from_detections(detections / thresholds[:, None])
            is_filtered &= ~absences.is_extensive  # a panel, or only the variable genes
            # Abundant genes, such as mitochondrial ones, may have been removed by name.
            is_removed = absences.absent & absences.is_abrupt[:, None]
            measured[members] |= is_filtered[:, None] & is_annotated & ~is_removed
        return measured

    def expand(self, adata: AnnData, index: int) -> AnnData:
        """Give file `index` every gene, in order. Its `var` is dropped."""

        def expand_matrix(matrix: Any) -> Any:
            shape = adata.n_obs, len(self.genes)
            if not sp.issparse(matrix):
                expanded = np.zeros(shape, matrix.dtype)
                expanded[:, self.columns[index]] = matrix
                return expanded
            matrix = sp.csr_matrix(matrix)
            indices = self.columns[index].astype(matrix.indices.dtype)[matrix.indices]
            expanded = sp.csr_matrix((matrix.data, indices, matrix.indptr), shape)
            return expanded.sorted_indices()

        return AnnData(
            None if adata.X is None else expand_matrix(adata.X),
            adata.obs,
            pd.DataFrame(index=self.genes),
            obsm=dict(adata.obsm),
            layers={name: expand_matrix(layer) for name, layer in get_named_layers(adata).items()},
        )

    def merge_var(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Keep the columns that every file has, with one value for each gene."""
        stacked = pd.concat(tables, join="inner")
        first = stacked[~stacked.index.duplicated()]
        repeated = first.loc[stacked.index]
        return first[[name for name in stacked if stacked[name].equals(repeated[name])]]

    def _group_by_annotation(self) -> list[list[int]]:
        """Group the files by gene annotation: their shared genes are in the same order."""
        groups: list[list[int]] = []
        positions: list[pd.Index] = []
        for index, columns in enumerate(self.columns):
            for members, reference in zip(groups, positions, strict=True):
                order = reference.get_indexer(columns)
                if (np.diff(order[order >= 0]) > 0).all():
                    members.append(index)
                    break
            else:
                groups.append([index])
                positions.append(pd.Index(columns))
        return groups


def _find_filtered_files(
    detections: np.ndarray, listed: np.ndarray, missing: np.ndarray
) -> np.ndarray:
    """Find the files that list hardly any undetected gene, if one lacks mostly rare genes."""
    n_undetected = (listed & (detections == 0)).sum(axis=1)
    is_candidate = n_undetected < _MAX_UNDETECTED_PER_MISSING * missing.sum(axis=1)
    depths = detections[:, listed.all(axis=0)].sum(axis=1)
    # An induced gene is rare only in the controls, so take each gene's lowest rate.
    rates = (detections / depths.clip(min=1)[:, None]).min(axis=0, where=listed, initial=np.inf)
    lacks_rare_genes = any(
        np.median(rates[missing[row]]) < np.quantile(rates[listed[row]], _RARE_QUANTILE)
        for row in np.flatnonzero(is_candidate)
    )
    return is_candidate & lacks_rare_genes

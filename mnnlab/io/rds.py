"""Seurat objects, SingleCellExperiments and bare matrices from `.rds` files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from mnnlab.data.features import OTHER_FEATURES
from mnnlab.errors import InputError
from mnnlab.io.r_matrix import get_dimnames, is_matrix, read_matrix
from mnnlab.io.r_object import NULL, RNode

_DERIVED_ASSAYS = ("integrated", "SCT", "sketch")


def read_rds(path: Path) -> AnnData:
    """Read the counts, annotations and embeddings of the R object at `path`."""
    root = RNode.from_file(path)
    root = root.items.get("Gene Expression", root)  # Read10X returns a list by feature type
    if root.is_a("Seurat"):
        return _read_seurat(root)
    if root["assays"] and root["colData"]:
        return _read_single_cell_experiment(root)
    if is_matrix(root):
        counts, (gene_names, cell_names) = read_matrix(root)
        return _build_adata(counts, cell_names, gene_names)
    raise InputError(
        f"{path.name} holds no Seurat object, SingleCellExperiment or matrix. Save one of those, "
        f"or convert it in R: zellkonverter::writeH5AD(readRDS('{path.name}'), 'data.h5ad')"
    )


def _read_seurat(seurat: RNode) -> AnnData:
    assay = _select_seurat_assay(seurat)
    if assay["layers"]:
        adata = _join_seurat_layers(assay)
    else:
        matrix = read_matrix(assay["counts"])
        if not matrix.counts.nnz:
            matrix = read_matrix(assay["data"])
        gene_names, cell_names = matrix.names
        adata = _build_adata(matrix.counts, cell_names, gene_names, var=assay["meta.features"])
    adata.obs = _read_seurat_obs(seurat).loc[adata.obs_names]
    for name, reduction in seurat["reductions"].items.items():
        embedding = reduction["cell.embeddings"]
        rows = pd.Index(get_dimnames(embedding)[0]).get_indexer(adata.obs_names)
        if (rows >= 0).all():
            adata.obsm[f"X_{name.lower()}"] = _read_dense_array(embedding)[rows].astype(np.float32)
    return adata


def _select_seurat_assay(seurat: RNode) -> RNode:
    """Select the assay with raw counts. An integrated object's active assay is corrected."""
    assays = seurat["assays"].items
    raw_assay_names = [
        name
        for name in assays
        if name not in _DERIVED_ASSAYS and not OTHER_FEATURES.fullmatch(name)
    ]
    candidates = ("RNA", *raw_assay_names, *seurat["active.assay"].values)
    return next(assays[name] for name in candidates if name in assays)


def _read_seurat_obs(seurat: RNode) -> pd.DataFrame:
    """Read `meta.data`, and the active identities unless they are constant or repeat a column."""
    cell_names = list(map(str, seurat["meta.data"]["row.names"].values))
    obs = pd.DataFrame(_read_columns(seurat["meta.data"], len(cell_names)), cell_names)
    active_ident = seurat["active.ident"]
    identities = pd.Series(_read_vector(active_ident)).reindex(range(len(obs))).set_axis(obs.index)
    if set(active_ident["names"].values) == set(obs.index):
        identities = identities.set_axis(active_ident["names"].values).reindex(obs.index)
    if identities.nunique() > 1:
        labels = identities.astype(str)
        if not any(labels.equals(column.astype(str)) for _, column in obs.items()):
            obs["active_ident" if "ident" in obs else "ident"] = identities
    return obs


def _join_seurat_layers(assay: RNode) -> AnnData:
    """Join the layers into which Seurat 5 may split the counts, by sample or by feature type."""
    layers = assay["layers"].items
    cell_names, cell_masks = _read_layer_masks(assay["cells"])
    gene_names, gene_masks = _read_layer_masks(assay["features"])
    layer_names = _select_layers(list(layers), cell_masks)
    counts = sp.csr_matrix((len(cell_names), len(gene_names)), dtype=np.float32)
    for name in layer_names:
        layer = read_matrix(layers[name]).counts.tocoo()
        rows = np.flatnonzero(cell_masks[name])[layer.row]
        columns = np.flatnonzero(gene_masks[name])[layer.col]
        counts += sp.csr_matrix((layer.data, (rows, columns)), counts.shape)
    adata = _build_adata(counts, cell_names, gene_names, var=assay["meta.data"])
    is_in_layers = np.any([gene_masks[name] for name in layer_names], axis=0)
    return adata if is_in_layers.all() else adata[:, is_in_layers].copy()


def _read_layer_masks(log_map: RNode) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Read a Seurat `LogMap`: the names of its cells or genes, and each layer's mask of them."""
    row_names, layer_names = get_dimnames(log_map)
    return row_names, dict(zip(layer_names, _read_dense_array(log_map).T, strict=True))


def _select_layers(layer_names: list[str], cell_masks: dict[str, np.ndarray]) -> list[str]:
    """Select the "counts" layers, or else the "data" layers, that hold each cell exactly once."""
    for prefix in ("counts", "data"):
        names = [name for name in layer_names if name.partition(".")[0] == prefix]
        gene_layers = [
            name for name in names if not OTHER_FEATURES.fullmatch(name.partition(".")[2])
        ]
        names = gene_layers or names
        if prefix in names and cell_masks[prefix].all():
            return [prefix]
        if names and (np.sum([cell_masks[name] for name in names], axis=0) == 1).all():
            return names
    raise InputError(
        f"Among the layers {', '.join(layer_names)}, neither counts nor data hold each cell once. "
        "In R, call JoinLayers(), and save it again."
    )


def _read_single_cell_experiment(experiment: RNode) -> AnnData:
    # Older versions keep the assays in an environment.
    environment = experiment["assays"][".xData"].items
    assay_list = experiment["assays"]["data"] or environment.get(".->data") or environment["data"]
    assays = assay_list["listData"].items
    assay = next(assays[name] for name in ("counts", "logcounts", *assays) if name in assays)
    counts, (assay_gene_names, assay_cell_names) = read_matrix(assay)

    ranges = experiment["rowRanges"]
    col_data = experiment["colData"]
    gene_names = experiment["NAMES"] or ranges["partitioning"]["NAMES"] or ranges["ranges"]["NAMES"]
    cell_names = col_data["rownames"] or col_data["listData"].items.get("Barcode", NULL)
    adata = _build_adata(
        counts,
        cell_names.values if cell_names else assay_cell_names,
        gene_names.values if gene_names else assay_gene_names,
        obs=col_data,
        var=ranges["elementMetadata"] or experiment["elementMetadata"],
    )
    internal_columns = experiment["int_colData"]["listData"].items
    reduced_dims = internal_columns.get("reducedDims", experiment["reducedDims"])
    for name, embedding in reduced_dims["listData"].items.items():
        if embedding["dim"]:
            adata.obsm[f"X_{name.lower()}"] = _read_dense_array(embedding).astype(np.float32)
    return adata


def _build_adata(
    counts: sp.csr_matrix,
    cell_names: np.ndarray,
    gene_names: np.ndarray,
    obs: RNode = NULL,
    var: RNode = NULL,
) -> AnnData:
    return AnnData(
        counts,
        _read_table(obs, cell_names, counts.shape[0], "cell"),
        _read_table(var, gene_names, counts.shape[1], "gene"),
    )


def _read_table(table: RNode, names: np.ndarray, n_rows: int, prefix: str) -> pd.DataFrame:
    """Read `table` with the row `names`, or with `prefix` and a number if there are none."""
    index = list(map(str, names)) or [f"{prefix}{row + 1}" for row in range(n_rows)]
    return pd.DataFrame(_read_columns(table, n_rows), index)


def _read_columns(table: RNode, n_rows: int) -> dict[str, Any]:
    """Read the columns that have one value per row. A matrix column is split into several."""
    columns: dict[str, Any] = {}
    for name, column in (table["listData"] or table).items.items():
        if len(column["dim"].values) == 2 and len(column.values) > n_rows > 0:
            for number, values in enumerate(_read_dense_array(column).T, 1):
                columns[f"{name}.{number}"] = values
        elif column.is_a("Rle"):
            columns[name] = _read_vector(column["values"]).repeat(column["lengths"].values)
        elif len(column.values) == n_rows:
            columns[name] = _read_vector(column)
    return columns


def _read_vector(vector: RNode) -> Any:
    """Convert a factor to a categorical, and any other vector to an array with NaN for NA."""
    values = vector.values
    if vector.is_a("factor"):
        levels = np.array([*vector["levels"].values, None], object)
        codes = np.ma.filled(values, 0) - 1
        return pd.Categorical(levels[codes], pd.Index(levels).dropna().unique())
    if np.ma.is_masked(values):
        return np.ma.asarray(values, float).filled(np.nan)
    return np.asarray(values)


def _read_dense_array(matrix: RNode) -> np.ndarray:
    return np.asarray(matrix.values).reshape(matrix["dim"].values[::-1]).T  # R is column-major

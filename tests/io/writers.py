"""Writers of the input formats that mnnlab reads but does not write."""

import gzip

import h5py
import numpy as np
import scipy.io


def write_10x_directory(adata, directory):
    directory.mkdir(parents=True)
    with gzip.open(directory / "matrix.mtx.gz", "wb", compresslevel=1) as stream:
        scipy.io.mmwrite(stream, adata.X.T)
    (directory / "barcodes.tsv").write_text("\n".join(adata.obs_names))
    features = "".join(f"id{gene}\t{gene}\tGene Expression\n" for gene in adata.var_names)
    (directory / "features.tsv").write_text(features)


def write_10x_h5(adata, path):
    gene_names = adata.var_names.to_numpy("S")
    with h5py.File(path, "w") as file:
        for name in ("data", "indices", "indptr"):
            file[f"matrix/{name}"] = getattr(adata.X, name).astype(np.int32)
        file["matrix/shape"] = adata.shape[::-1]
        file["matrix/barcodes"] = adata.obs_names.to_numpy("S")
        file["matrix/features/name"] = gene_names
        file["matrix/features/id"] = gene_names
        file["matrix/features/feature_type"] = np.full(len(gene_names), b"Gene Expression")


def write_loom(adata, path):
    with h5py.File(path, "w") as file:
        file["matrix"] = adata.X.T.toarray()
        file["row_attrs/Gene"] = adata.var_names.to_numpy("S")
        file["col_attrs/CellID"] = adata.obs_names.to_numpy("S")

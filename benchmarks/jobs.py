"""The same analysis in mnnlab and in each peer library. side_by_side.py runs it as a subprocess.

    python benchmarks/jobs.py LIBRARY {path,extras} FILE.h5ad OUTPUT_DIRECTORY TIMEOUT

Each `run_*_path` is one pipeline, with the library's defaults, on all cores and in place where the
library allows it. Each `run_*_extras` has the jobs outside that pipeline. The slowest jobs come
last, so that a timeout loses few results.
"""

import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
from recorder import Recorder

READING = "Reading"
QC = "QC"
CORRECTION = "Correction from counts"
CORRECTION_FROM_PCS = "Correction from PCs"
CLUSTERING = "Neighbours and Leiden"
MARKERS = "Markers of the clusters"
UMAP = "UMAP"
PSEUDOBULK = "Pseudobulk tests"
DOUBLETS = "Doublets"
MAPPING = "Mapping"
PATH_JOBS = [READING, QC, CORRECTION, CLUSTERING, MARKERS, UMAP]
EXTRA_JOBS = [PSEUDOBULK, DOUBLETS, MAPPING]

REFERENCE_CELLS = 5000


def read_anndata(path: str) -> ad.AnnData:
    adata = ad.read_h5ad(path)
    adata.X.indptr = adata.X.indptr.astype(adata.X.indices.dtype)  # some files store it as int64
    return adata


def read_obs(path: str | Path) -> pd.DataFrame:
    with h5py.File(path) as file:
        return ad.io.read_elem(file["obs"])


def read_or_convert(
    path: str, recorder: Recorder, read: Callable[[str], Any], convert: Callable[[ad.AnnData], Any]
) -> Any:
    """Time `read`. If it rejects the file, time anndata's reader and `convert` instead."""
    try:
        with recorder.time_job(READING):
            return read(path)
    except (TypeError, ValueError) as error:
        print(f"Converting from anndata, since the reader raised {error!r:.120}", file=sys.stderr)
    with recorder.time_job(READING):
        return convert(read_anndata(path))


def add_conditions(obs: pd.DataFrame) -> None:
    """Add `sample` if it is missing, and eight random samples if `condition` is missing too."""
    if "condition" not in obs:
        sample = np.random.default_rng(0).integers(8, size=len(obs))
        obs["sample"] = pd.Categorical(sample.astype(str))
        obs["condition"] = pd.Categorical(np.where(sample < 4, "control", "treated"))
    elif "sample" not in obs:
        obs["sample"] = obs["batch"]


def sample_reference(adata: ad.AnnData) -> ad.AnnData:
    rows = np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:REFERENCE_CELLS])
    return adata[rows].to_memory(copy=True)


def run_mnnlab_path(path: str, recorder: Recorder) -> None:
    import mnnlab

    with recorder.time_job(READING):
        adata = mnnlab.read(path)
    with recorder.time_job(QC):
        mnnlab.quality(adata, batch_key="batch")
    with recorder.time_job(CORRECTION):
        result = mnnlab.integrate(adata, batch_key="batch")
    recorder.save_output(CORRECTION, result.embedding)
    with recorder.time_job(CLUSTERING):
        mnnlab.cluster(result)
    recorder.save_output(CLUSTERING, adata.obs["leiden"].cat.codes)
    with recorder.time_job(MARKERS):
        mnnlab.find_markers(adata, group_key="leiden")
    with recorder.time_job(UMAP):
        mnnlab.umap(result)
    recorder.save_output(UMAP, adata.obsm[f"X_umap_of_{result.method}"])

    # The peers' pipelines contain this job, whereas mnnlab's needs a separate call.
    mnnlab.integrate(adata, batch_key="batch", method="uncorrected")
    with recorder.time_job(CORRECTION_FROM_PCS):
        result = mnnlab.integrate(
            adata, batch_key="batch", use_rep="X_uncorrected", key_added="from_pcs"
        )
    recorder.save_output(CORRECTION_FROM_PCS, result.embedding)


def run_mnnlab_extras(adata: ad.AnnData, recorder: Recorder) -> None:
    import mnnlab

    with recorder.time_job(PSEUDOBULK):
        mnnlab.compare_conditions(
            adata, sample_key="sample", condition_key="condition", group_key="cell_type"
        )
    with recorder.time_job(DOUBLETS):
        mnnlab.quality(adata, batch_key="batch", doublets="mark")
    reference = sample_reference(adata)
    mnnlab.integrate(reference, batch_key="batch")
    with recorder.time_job(MAPPING):
        mnnlab.map_query(ad.AnnData(adata.X, var=adata.var), reference, label_key="cell_type")


def convert_to_brisc(adata: ad.AnnData) -> Any:
    import polars as pl
    from brisc import SingleCell

    columns = {key: list(map(str, adata.obs[key])) for key in ("batch", "cell_type")}
    obs = pl.DataFrame({"cell": list(adata.obs_names), **columns})
    obs = obs.cast(dict.fromkeys(columns, pl.Categorical))
    var = pl.DataFrame({"gene": list(adata.var_names)})
    return SingleCell(X=sp.csr_array(adata.X), obs=obs, var=var)


def run_brisc_path(path: str, recorder: Recorder) -> None:
    from brisc import SingleCell

    cells = read_or_convert(path, recorder, SingleCell, convert_to_brisc)
    with recorder.time_job(QC):
        cells = cells.qc_metrics(allow_float=True).skip_qc()
    with recorder.time_job(CORRECTION):
        cells = cells.hvg(batch_column="batch").normalize(inplace=True).pca()
        with recorder.time_job(CORRECTION_FROM_PCS):
            cells = cells.harmonize(batch_column="batch")
    recorder.save_output(CORRECTION, cells.obsm["harmony"])
    with recorder.time_job(CLUSTERING):
        cells = cells.neighbors(PC_key="harmony").shared_neighbors().cluster()
    recorder.save_output(CLUSTERING, cells.obs["cluster"].to_physical())
    with recorder.time_job(MARKERS):
        cells.find_markers("cluster")
    with recorder.time_job(UMAP):
        cells = cells.umap(PC_key="harmony", hogwild=True)
    recorder.save_output(UMAP, cells.obsm["umap"])


def run_brisc_extras(adata: ad.AnnData, recorder: Recorder) -> None:
    reference = convert_to_brisc(sample_reference(adata)).skip_qc()
    cells = convert_to_brisc(adata).skip_qc()
    with recorder.time_job(DOUBLETS):
        cells.find_doublets(batch_column="batch")
    with recorder.time_job(MAPPING):
        reference, query = reference.hvg(cells.drop_obs("cell_type"))
        reference, query = reference.normalize().pca(query.normalize(inplace=True))
        reference, query = reference.harmonize(query)
        query.label_transfer_from(reference, "cell_type", cell_type_column="predicted")


def run_crest_path(path: str, recorder: Recorder) -> None:
    from crest import BioFrame, pp, read_h5ad, tl

    cells = read_or_convert(path, recorder, read_h5ad, BioFrame.from_anndata)
    with recorder.time_job(QC):
        pp.calculate_qc_metrics(cells)
    with recorder.time_job(CORRECTION):
        pp.highly_variable_genes(pp.log1p(pp.normalize_total(cells)), n_top_genes=2000)
        tl.pca(pp.scale(cells))
        with recorder.time_job(CORRECTION_FROM_PCS):
            tl.harmony(cells, "batch")
    recorder.save_output(CORRECTION, cells.obsm["X_pca_harmony"])
    with recorder.time_job(CLUSTERING):
        pp.neighbors(cells, use_rep="X_pca_harmony")
        tl.leiden(cells)
    recorder.save_output(CLUSTERING, cells.obs["leiden"].to_list())
    with recorder.time_job(MARKERS):
        tl.rank_genes_groups(cells, "leiden", method="wilcoxon")
    with recorder.time_job(UMAP):
        tl.umap(cells)
    recorder.save_output(UMAP, cells.obsm["X_umap"])


def run_crest_extras(adata: ad.AnnData, recorder: Recorder) -> None:
    from crest import BioFrame, pp, tl

    cells = BioFrame.from_anndata(adata)
    control, treated = adata.obs["condition"].cat.categories
    with recorder.time_job(PSEUDOBULK):
        tl.pseudobulk_de(
            cells, "sample", contrast=["condition", treated, control], groupby="cell_type"
        )
    with recorder.time_job(DOUBLETS):
        pp.scrublet(cells, batch_key="batch")


def run_scanpy_path(path: str, recorder: Recorder) -> None:
    """Follow scanpy's clustering tutorial, which does not scale, so that PCA stays sparse."""
    import harmonypy
    import scanpy as sc

    sc.settings.n_jobs = -1
    with recorder.time_job(READING):
        adata = sc.read_h5ad(path)
    with recorder.time_job(QC):
        sc.pp.calculate_qc_metrics(adata, percent_top=None)
    with recorder.time_job(CORRECTION):
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        sc.pp.highly_variable_genes(adata, n_top_genes=2000, batch_key="batch")
        sc.pp.pca(adata, n_comps=50, svd_solver="covariance_eigh")
        with recorder.time_job(CORRECTION_FROM_PCS):
            harmony = harmonypy.run_harmony(adata.obsm["X_pca"], adata.obs, "batch", verbose=False)
        adata.obsm["X_harmony"] = harmony.Z_corr
    recorder.save_output(CORRECTION, adata.obsm["X_harmony"])
    with recorder.time_job(CLUSTERING):
        sc.pp.neighbors(adata, use="obsm.X_harmony")
        sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    recorder.save_output(CLUSTERING, adata.obs["leiden"].cat.codes)
    with recorder.time_job(MARKERS):
        sc.tl.rank_genes_groups(adata, "leiden", method="wilcoxon")
    with recorder.time_job(UMAP):
        sc.tl.umap(adata)
    recorder.save_output(UMAP, adata.obsm["X_umap"])


def run_scanpy_extras(adata: ad.AnnData, recorder: Recorder) -> None:
    import scanpy as sc

    sc.settings.n_jobs = -1
    with recorder.time_job(DOUBLETS):
        sc.pp.scrublet(adata, batch_key="batch")


def run_scranpy_path(path: str, recorder: Recorder) -> None:
    import scranpy

    threads = {"num_threads": os.process_cpu_count()}
    with recorder.time_job(READING):
        adata = read_anndata(path)
        counts = adata.X.T.astype(float)
    batches = list(adata.obs["batch"])
    with recorder.time_job(QC):
        totals = scranpy.compute_rna_qc_metrics(counts, {}, **threads)["sum"]
    with recorder.time_job(CORRECTION):
        log_counts = scranpy.normalize_counts(counts, scranpy.center_size_factors(totals))
        variances = scranpy.model_gene_variances(log_counts, block=batches, **threads)
        genes = scranpy.choose_highly_variable_genes(variances["statistics"]["residual"], top=2000)
        pcs = scranpy.run_pca(log_counts[genes, :], number=50, **threads)["components"]
        with recorder.time_job(CORRECTION_FROM_PCS):
            points = scranpy.correct_mnn(pcs, batches, **threads)["corrected"]
    recorder.save_output(CORRECTION, points.T)
    with recorder.time_job(CLUSTERING):
        graph = scranpy.build_snn_graph(points, **threads)
        clusters = scranpy.cluster_graph(graph, method="leiden")["membership"]
    recorder.save_output(CLUSTERING, clusters)
    with recorder.time_job(MARKERS):
        scranpy.score_markers(log_counts, clusters, **threads)
    with recorder.time_job(UMAP):
        coordinates = scranpy.run_umap(points, **threads)
    recorder.save_output(UMAP, coordinates)


class Library(NamedTuple):
    modules: list[str]
    """Modules to import before timing, including those that the library imports lazily."""
    run_path: Callable[[str, Recorder], None]
    run_extras: Callable[[ad.AnnData, Recorder], None] | None = None


LIBRARIES = {
    "mnnlab": Library(["mnnlab", "igraph"], run_mnnlab_path, run_mnnlab_extras),
    "brisc": Library(
        ["brisc", "multiprocessing.sharedctypes", "scipy.optimize", "scipy.sparse.csgraph"],
        run_brisc_path,
        run_brisc_extras,
    ),
    "crest": Library(["crest.doublets"], run_crest_path, run_crest_extras),
    "scanpy": Library(
        ["scanpy", "harmonypy", "igraph", "umap", "polars", "statsmodels.stats.multitest"],
        run_scanpy_path,
        run_scanpy_extras,
    ),
    "scranpy": Library(["scranpy"], run_scranpy_path),
}


def import_library(name: str, stage: str) -> None:
    for module in ["pyarrow.pandas_compat", *LIBRARIES[name].modules]:
        import_module(module)
    if name == "mnnlab":
        mnnlab = import_module("mnnlab")
        for public_name in mnnlab.__all__:
            getattr(mnnlab, public_name)
        list(mnnlab.METHODS.values())  # imports each method's module
        if stage == "extras":
            import_module("mnnlab.conditions.inference")
            import_module("pydeseq2.ds")


def main() -> None:
    name, stage, path, output_directory, timeout = sys.argv[1:]
    import_library(name, stage)
    warnings.simplefilter("ignore")
    if stage == "path":
        LIBRARIES[name].run_path(path, Recorder(Path(output_directory), float(timeout)))
    else:
        adata = read_anndata(path)
        add_conditions(adata.obs)
        LIBRARIES[name].run_extras(adata, Recorder(Path(output_directory), float(timeout)))


if __name__ == "__main__":
    main()

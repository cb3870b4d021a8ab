"""Measure how time and memory grow with ten times the cells, batches, groups or samples.

    python benchmarks/scaling.py FILE.h5ad [--only PATTERN]

The file needs `cell_type` and 100 batches in `batch`; `enlarge.py --batches 100` makes one. The
baseline is a tenth of its cells, merged into 10 batches, with about 10 groups and 8 samples.
"""

import argparse
import re
import tempfile
import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

import mnnlab
from mnnlab.data.memory import measure_resource_usage

KEYS = {"batch_key": "batch", "label_key": "cell_type"}
DESIGN = {"sample_key": "sample", "condition_key": "condition", "group_key": "cell_type"}
OUTPUT_DIRECTORY = tempfile.TemporaryDirectory()


def integrate_without_cache(adata: AnnData) -> None:
    adata.uns.clear()
    mnnlab.integrate(adata, batch_key="batch")


def annotate_with_arbitrary_markers(adata: AnnData) -> None:
    markers = dict(zip("ABC", adata.var_names[:3], strict=True))
    mnnlab.annotate(adata, markers=markers, cluster_key="cell_type")


CALLS = {
    "quality, with doublets": lambda adata: mnnlab.quality(
        adata, batch_key="batch", doublets="mark"
    ),
    "integrate, smnnet": lambda adata: mnnlab.integrate(adata, method="smnnet", **KEYS),
    "integrate": integrate_without_cache,
    "match_labels": lambda adata: mnnlab.match_labels(adata, key="X_mnnet", **KEYS),
    "expression": mnnlab.expression,
    "score": lambda adata: mnnlab.score(adata, embeddings="X_mnnet", **KEYS),
    "check, without labels": mnnlab.check,
    "umap": mnnlab.umap,
    "plot": lambda adata: mnnlab.plot(adata, colour="cell_type")._repr_html_(),
    "cluster": mnnlab.cluster,
    "neighbours": mnnlab.neighbours,
    "annotate": annotate_with_arbitrary_markers,
    "find_markers": lambda adata: mnnlab.find_markers(
        adata, group_key="cell_type", batch_key="batch"
    ),
    "compare_degs": lambda adata: mnnlab.compare_degs(adata, group_key="cell_type"),
    "compare_conditions": lambda adata: mnnlab.compare_conditions(adata, min_cells=3, **DESIGN),
    "compare_composition": lambda adata: mnnlab.compare_composition(adata, **DESIGN),
    "conserved_markers": lambda adata: mnnlab.conserved_markers(adata, **DESIGN),
    "map_query": lambda adata: mnnlab.map_query(adata[::2].copy(), adata, **KEYS),
    "write": lambda adata: mnnlab.write(adata, f"{OUTPUT_DIRECTORY.name}/cells.h5ad"),
}


def build_dataset(
    source: AnnData, cells: int = 1, batches: int = 1, groups: int = 1, samples: int = 1
) -> AnnData:
    """Subsample and relabel `source`. Each keyword is a multiple of the baseline's count."""
    rng = np.random.default_rng(0)
    adata = source[np.sort(rng.permutation(source.n_obs)[: cells * source.n_obs // 10])].copy()
    labels = adata.obs["cell_type"].astype(str)
    subgroup_codes = rng.integers(groups * max(10 // labels.nunique(), 1), size=adata.n_obs)
    sample_codes = rng.integers(8 * samples, size=adata.n_obs)
    columns = {
        "batch": adata.obs["batch"].cat.codes // (10 // batches),
        "cell_type": labels + subgroup_codes.astype(str),
        "sample": sample_codes,
        "condition": np.where(sample_codes % 2, "treated", "control"),
    }
    adata.obs = pd.DataFrame(columns).astype("category")
    return adata


def measure_calls(adata: AnnData, names: list[str]) -> pd.DataFrame:
    mnnlab.integrate(adata, batch_key="batch")
    rows = {}
    for name in names:
        with measure_resource_usage() as usage:
            CALLS[name](adata)
        rows[name] = {"seconds": usage.seconds, "MiB": usage.added_bytes / 2**20}
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    source = mnnlab.read(args.file)
    names = [name for name in CALLS if re.search(args.only, name)]
    measure_calls(build_dataset(source)[::10].copy(), names)  # warm-up, to exclude imports
    baseline = measure_calls(build_dataset(source), names)
    tables = {"base": baseline}
    for dimension in ("cells", "batches", "groups", "samples"):
        table = measure_calls(build_dataset(source, **{dimension: 10}), names)
        table["seconds"] /= baseline["seconds"]
        tables[dimension] = table.rename(columns={"seconds": "× time"})
    print(pd.concat(tables, axis=1).round(2).to_string())


if __name__ == "__main__":
    main()

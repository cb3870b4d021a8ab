"""Compare mnnet with Harmony and with no correction, on all cells of real studies.

    python benchmarks/whole_studies.py FILE.h5ad... [--methods mnnet,mnnet:denoise=0]

The score is the mean of label transfer, purity and mixing (see measures.py), with mixing capped at
1. Each is measured on up to 300 query cells of each type, whose neighbors are sought among all.
"""

import argparse
import warnings
from pathlib import Path

import pandas as pd
import peers
import variants
from measures import score_embedding

import mnnlab


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--methods", default="mnnet")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {}
    for path in args.files:
        adata = mnnlab.read(path)
        pcs = peers.compute_scanpy_pcs(adata)
        rows[path.stem, "uncorrected"] = score_embedding(pcs, adata.obs)
        rows[path.stem, "harmony"] = score_embedding(peers.run_harmony(pcs, adata), adata.obs)
        for method in args.methods.split(","):
            embedding = variants.integrate_variant(adata, method).embedding
            rows[path.stem, method] = score_embedding(embedding, adata.obs)
    table = pd.DataFrame(rows).T.rename_axis(["study", "method"])
    table["lead"] = table["score"] - table["score"].xs("harmony", level="method")
    print(table.round(4).to_csv())
    print(table["lead"].groupby("method", sort=False).mean().round(4).to_csv())


if __name__ == "__main__":
    main()

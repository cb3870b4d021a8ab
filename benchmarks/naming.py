"""Measure the accuracy of cell type annotation with textbook markers.

    python benchmarks/naming.py FILE.h5ad...   # blood, pancreas or hippocampus

Files need `batch` and `cell_type`. Only cells of types with markers count. Sloppy lists also name
types that the tissue lacks. The columns are fractions of cells, in mnnet's clusters:

- `right` and `wrong` are named by `annotate`; the others stay unnamed.
- `ceiling` is the best value of `right` that any naming of those clusters could reach.
- `left out` stay unnamed when their type's markers are withheld; `by type` is the mean of types.
- `batches` are labelled rightly by `harmonise_labels`.
"""

import re
import sys
import warnings
from pathlib import Path

import naming_markers as lists
import numpy as np
import pandas as pd
from anndata import AnnData

import mnnlab

type Panel = dict[str, lists.CellType]


def select_panels(name: str) -> tuple[dict[str, Panel], dict[str, str]]:
    """Select the panels of the data set `name`, and the types that its tissue lacks."""
    if "pancreas" in name:
        return {"broad": lists.PANCREAS}, lists.EXTRA_PANCREAS
    if "hippocampus" in name:
        return {"broad": lists.BRAIN}, lists.EXTRA_BRAIN
    if "zheng" in name:  # its labels have no T cell subtypes
        return {"broad": lists.BLOOD}, lists.EXTRA_BLOOD
    return {"broad": lists.BLOOD, "fine": lists.FINE_BLOOD}, lists.EXTRA_BLOOD


def find_true_types(adata: AnnData, panel: Panel, markers: dict[str, str]) -> pd.Series:
    """Map the published labels to the types of `panel` that have a marker in the data."""
    true_types = {
        label: name
        for label in adata.obs["cell_type"].unique()
        for name, cell_type in panel.items()
        if re.fullmatch(cell_type.label_pattern, label)
        and adata.var_names.isin(markers[name].split()).any()
    }
    return adata.obs["cell_type"].astype(object).map(true_types)


def name_cells(adata: AnnData, markers: dict[str, str]) -> pd.Series:
    return adata.obs["leiden"].astype(object).map(mnnlab.annotate(adata, markers=markers)["name"])


def evaluate_annotation(adata: AnnData, panel: Panel, markers: dict[str, str]) -> dict[str, float]:
    true_types = find_true_types(adata, panel, markers).dropna()
    cells = true_types.index
    names = name_cells(adata, markers)[cells]
    batch_labels = mnnlab.harmonise_labels(adata, batch_key="batch", markers=markers)[cells]
    cell_counts = pd.crosstab(adata.obs["leiden"][cells], true_types)
    unnamed_fractions = []
    for withheld_type in cell_counts:
        other_markers = {name: genes for name, genes in markers.items() if name != withheld_type}
        is_unnamed = name_cells(adata, other_markers)[cells].isna()
        unnamed_fractions.append(is_unnamed[true_types == withheld_type].mean())
    return {
        "right": (names == true_types).mean(),
        "wrong": (names.notna() & (names != true_types)).mean(),
        "ceiling": cell_counts.max(axis=1).sum() / len(cells),
        "left out": np.average(unnamed_fractions, weights=cell_counts.sum()),
        "by type": np.mean(unnamed_fractions),
        "batches": (batch_labels.astype(object) == true_types).mean(),
    }


def main() -> None:
    warnings.simplefilter("ignore")
    rows = {}
    for path in map(Path, sys.argv[1:]):
        adata = mnnlab.read(path)
        batch_key = "sample" if "16samples" in path.stem else "batch"
        mnnlab.cluster(mnnlab.integrate(adata, batch_key=batch_key), resolution=1)
        panels, extra_types = select_panels(path.stem)
        for panel_name, panel in panels.items():
            plain = {name: cell_type.plain for name, cell_type in panel.items()}
            sloppy = {name: cell_type.sloppy for name, cell_type in panel.items()} | extra_types
            for style, markers in {"plain": plain, "sloppy": sloppy}.items():
                rows[panel_name, style, path.stem] = evaluate_annotation(adata, panel, markers)
    table = pd.DataFrame(rows).T.sort_index()
    print(table.round(2).to_string())
    print(table.groupby(level=[0, 1]).mean().round(3).to_string())


if __name__ == "__main__":
    main()

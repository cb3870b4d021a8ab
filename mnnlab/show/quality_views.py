"""Render the table of `mnnlab.quality`."""

import pandas as pd

from mnnlab.data.text import sort_naturally
from mnnlab.errors import format_names
from mnnlab.preprocess.qc_filters import sample_quality, summarize_groups
from mnnlab.show.check_views import findings
from mnnlab.show.markup import Html, table, text

_MIN_DOUBLET_FRACTION = 0.5  # of a cluster's cells, for a warning
_MIN_LOST_FRACTION = 0.5  # the same
_MIN_LOST_CELLS = 5
_MAX_CLUSTER_ROWS = 20


def quality(cells: pd.DataFrame) -> Html:
    """Summarize quality control by sample and by cluster.

    Parameters
    ----------
    cells
        Table of `mnnlab.quality`.

    Returns
    -------
    The number of cells removed, followed by the table of `sample_quality`. If `mads` was set, a
    second table has the clusters that lost cells, with the largest fractional loss first.
    """
    samples = sample_quality(cells)
    n_removed = (~cells["passed"]).sum()
    message = f"{n_removed:,} cells were removed." if n_removed else "No cell was removed."
    if "doublet" in cells and "lost: doublet" not in samples:
        message += " Likely doublets are only marked."
    message = f"{message} {cells.attrs.get('unapplied', '')}".strip()

    samples = samples.loc[sort_naturally(samples.index)]
    if not samples["unusual"].any():
        samples = samples.drop(columns="unusual")
    return text(message) + _render_summary(samples, len(samples)) + _render_cluster_losses(cells)


def _render_summary(summary: pd.DataFrame, max_rows: int) -> Html:
    summary = summary.astype(dict.fromkeys(summary.filter(["genes", "counts"]), int))
    summary = summary.rename(columns=lambda name: name.replace("lost", "Lost"))
    return table(summary, most_rows=max_rows)


def _render_cluster_losses(cells: pd.DataFrame) -> Html:
    if "distinct" not in cells or cells["passed"].all():
        return Html()
    names = cells["cluster"].astype(str)
    clusters = summarize_groups(cells, names).drop(columns="doublets", errors="ignore")
    clusters["Distinct population"] = cells["distinct"].groupby(names.to_numpy()).mean() >= 0.5
    kept_fractions = (clusters["kept"] / clusters["cells"]).sort_values(kind="stable")
    clusters = clusters.loc[kept_fractions.index[kept_fractions < 1]]
    caption = (
        "Losses by cluster of the unfiltered cells, each named by its top genes. A distinct "
        "population has unusual QC metrics but markers of its own, so mads measures its cells "
        "from its own median."
    )
    return text(caption) + _render_summary(clusters, _MAX_CLUSTER_ROWS)


def cautions(cells: pd.DataFrame, clusters: pd.Series) -> Html:
    """Warn about outlier samples, removed clusters, and clusters that are mostly doublets.

    Parameters
    ----------
    cells
        Table of `mnnlab.quality`.
    clusters
        Cluster of each cell that passed quality control, in the order of `cells`.

    Returns
    -------
    A list of warnings, or empty HTML if there are none.
    """
    warnings = {}
    for sample, description in sample_quality(cells)["unusual"].items():
        if description:
            warnings[f"Sample {sample}"] = (
                f"It has {description}. Check its sequencing report, and repeat the analysis "
                "without it to see whether a conclusion depends on it."
            )
    if "doublet" in cells:
        is_doublet = cells["doublet"][cells["passed"]]
        fractions = is_doublet.groupby(clusters.to_numpy()).mean()
        for cluster, fraction in fractions[fractions >= _MIN_DOUBLET_FRACTION].items():
            warnings[f"{cluster} may be doublets"] = (
                f"{fraction:.0%} of its cells look like two cells in one droplet. Such clusters "
                "pass for new types, and for populations that only one batch has. Remove "
                "doublets with doublets=True (--doublets), or do not interpret this cluster."
            )
    return findings(warnings) + _render_removed_clusters(cells)


def _render_removed_clusters(cells: pd.DataFrame) -> Html:
    """Name the clusters of which the limits removed most cells."""
    if "distinct" not in cells:
        return Html()
    is_lost = ~cells["passed"] & (cells["reason"] != "doublet")
    clusters = (
        cells.assign(lost=is_lost).groupby("cluster")[["lost", "distinct"]].agg(["mean", "sum"])
    )
    is_removed = clusters["lost", "mean"] >= _MIN_LOST_FRACTION
    is_removed &= clusters["lost", "sum"] >= _MIN_LOST_CELLS
    is_distinct = clusters["distinct", "mean"] >= 0.5
    html = Html()
    if len(names := clusters.index[is_removed & is_distinct]):
        message = (
            f"The limits removed most cells of {format_names(names)}, despite marker genes that "
            "show a cell type. To keep them, loosen or omit the fixed limits, such as min_genes."
        )
        html += findings({"Cell types removed": message})
    if len(names := clusters.index[is_removed & ~is_distinct]):
        message = (
            f"Most cells of {format_names(names)} were removed. With no marker genes of their own, "
            "they look like damaged cells, empty droplets or doublets. If these genes suggest a "
            "cell type that you need, replace mads by fixed limits that keep it."
        )
        html += findings({"Clusters removed": message}, "note")
    return html

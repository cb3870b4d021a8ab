"""Render what limits the interpretation of groups: missing names, and splits by condition."""

import pandas as pd

from mnnlab.errors import format_names
from mnnlab.io.tables import parse_json_field
from mnnlab.show.check_views import findings
from mnnlab.show.markup import Html, table

_UNNAMED_COLUMNS = {
    "cells": "Cells",
    "best_guess": "Best guess",
    "reason": "Reason",
    "unexpressed": "Markers absent from the cluster",
    "absent": "Markers absent from the data",
}


def unnamed_clusters(cluster_names: pd.DataFrame | None) -> Html:
    """List the clusters without a name, each with the reason and the absent markers.

    Parameters
    ----------
    cluster_names
        Table of `annotate`, or `None`.

    Returns
    -------
    A note and a table, or empty HTML if every cluster has a name.
    """
    if cluster_names is None or cluster_names["name"].notna().all():
        return Html()
    unnamed = cluster_names[cluster_names["name"].isna()]
    message = (
        f"{len(unnamed)} of {len(cluster_names)} clusters, with "
        f"{unnamed['cells'].sum() / cluster_names['cells'].sum():.1%} of the cells, "
        "have no name. They keep their numbers, and are tested under them."
    )
    rows = unnamed[list(_UNNAMED_COLUMNS)].replace("", None).dropna(axis=1, how="all")
    rows = rows.rename(columns=_UNNAMED_COLUMNS)
    return findings({"Unnamed clusters": message}, "note") + table(rows, rest="cluster_names.csv")


def counterparts(composition: pd.DataFrame | None) -> Html:
    """Warn about groups that are one population, split by condition.

    Parameters
    ----------
    composition
        Table of `compare_composition`, or `None`.

    Returns
    -------
    A warning and the pairs, or empty HTML if no group has a counterpart.
    """
    if composition is None:
        return Html()
    split_rows = composition[composition["counterpart"].fillna("") != ""].drop_duplicates("group")
    if split_rows.empty:
        return Html()
    names = format_names(split_rows["group"], 50)
    message = (
        f"The shares of {names} cannot be interpreted, and were not "
        "tested. Each lies mostly in one condition and has a counterpart in the other, so they "
        "may be one cell type in two states. Give counterparts one name, with the setting "
        "cluster_names, to compare their share and their genes."
    )
    pairs = split_rows.set_index("group")["counterpart"].rename("Counterpart")
    return findings({"Split by condition": message}) + table(pairs, rest="composition.csv")


def sample_shares(composition: pd.DataFrame) -> pd.DataFrame:
    """Expand the `by_sample` column into a long table.

    Parameters
    ----------
    composition
        Table of `compare_composition`.

    Returns
    -------
    One row per group and sample, with the columns `group`, `sample`, `condition` and `share`.
    """
    rows = [
        (row.group, sample, condition, share)
        for row in composition.drop_duplicates("group").itertuples()
        for sample, (condition, share) in parse_json_field(row.by_sample).items()
    ]
    return pd.DataFrame(rows, columns=["group", "sample", "condition", "share"])

"""Query cells on the UMAP of their reference."""

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.runs import get_umap_key
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.pl.embedding import umaps
from mnnlab.pl.panels import DOUBTED_LABEL, Coloring, draw_umap_panels
from mnnlab.pl.style import Plot

_MIN_CONFIDENCE = 0.5
_PILE_BIN_COUNT = 25
_FULL_PILE_RADIUS = 0.3  # of a pile of all cells, relative to the extent of the UMAP
_ORIGINS = ("Reference", "New cells")
_OVERLAY_TITLE = "New cells, over the reference in grey"


@translate_memory_errors
def mapping(query: AnnData, reference: AnnData, *, colour: str | None = None) -> Plot:
    """Plot the query cells on the UMAP of the reference that they were mapped to.

    Parameters
    ----------
    query
        AnnData that `map_query` has mapped to `reference`.
    reference
        The reference, on which `umap` was called before the mapping.
    colour
        A label column of `reference` that was transferred, or any column of `query.obs`.
        Predictions with a confidence below 0.5 are shown as doubted, in black. If `None`, cells
        are colored by whether they belong to the reference or the query.

    Returns
    -------
    matplotlib.figure.Figure
        Reference and query side by side. For a column of `query.obs`, one panel with the query
        over the reference in gray.

    Raises
    ------
    InputError
        If `query` or `reference` lacks the UMAP of the run, or `colour` is not a column.

    Examples
    --------
    >>> mnnlab.umap(reference)
    >>> mnnlab.map_query(query, reference, label_key="cell_type")
    >>> mnnlab.pl.mapping(query, reference, colour="cell_type")
    """
    require_anndata(query)
    umap_key = get_umap_key(query.uns.get("mnnlab_mapping", {}).get("key", ""))
    if umap_key not in reference.obsm or umap_key not in query.obsm:
        raise InputError(
            "`query` and `reference` share no UMAP. Call mnnlab.umap on the reference, and then "
            "mnnlab.map_query, first."
        )
    is_query = np.repeat([False, True], [reference.n_obs, query.n_obs])
    coordinates = np.concatenate([reference.obsm[umap_key], query.obsm[umap_key]])
    if not colour:
        origins = Groups.from_codes(is_query.astype(int), _ORIGINS)
        figure = _draw_side_by_side(coordinates, is_query, Coloring(origins))
    elif f"{colour}_predicted" in query.obs:
        labels = Groups.from_series(_concatenate_labels(query, reference, colour))
        coloring = Coloring(labels, colour, numbered=True, writes_names=True)
        is_doubted = np.array(labels.to_categorical() == DOUBTED_LABEL)
        figure = _draw_side_by_side(_spread_points(coordinates, is_doubted), is_query, coloring)
        figure.caption += (
            f" Doubted cells (confidence below {_MIN_CONFIDENCE}) are black, and spread so that "
            "their area shows their number."
        )
    else:
        obs = pd.DataFrame(index=pd.RangeIndex(len(is_query)))
        if colour in query.obs:
            obs[colour] = query.obs[colour].set_axis(obs.index[reference.n_obs :])
        # `umaps` titles a panel with the key of its embedding, and reuses the UMAP stored for it.
        obsm = dict.fromkeys([_OVERLAY_TITLE, get_umap_key(_OVERLAY_TITLE)], coordinates)
        combined = AnnData(obs=obs.rename(index=str), obsm=obsm)
        figure = umaps(combined, key=_OVERLAY_TITLE, colour=colour, highlight=is_query)
    figure.caption += (
        " A new cell is drawn on its nearest in the reference, so cells that have no counterpart "
        "there gather on one spot."
    )
    return figure


def _spread_points(coordinates: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Scatter each selected point in a disc whose area is proportional to its pile's size."""
    extent = max(np.ptp(coordinates, axis=0).max(), 1e-9)
    bins = (coordinates[is_selected] * _PILE_BIN_COUNT / extent).round()
    _, pile_codes, pile_sizes = np.unique(bins, axis=0, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(0)
    fractions = (pile_sizes[pile_codes] - 1) / len(coordinates)
    radii = _FULL_PILE_RADIUS * extent * np.sqrt(fractions * rng.random(len(bins)))
    angles = rng.uniform(0, 2 * np.pi, len(bins))
    spread = coordinates.copy()
    spread[is_selected] += radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return spread


def _draw_side_by_side(coordinates: np.ndarray, is_query: np.ndarray, coloring: Coloring) -> Plot:
    layouts = dict.fromkeys(_ORIGINS, coordinates)
    highlights = dict(zip(_ORIGINS, (~is_query, is_query), strict=True))
    return draw_umap_panels(layouts, [coloring], highlights=highlights)


def _concatenate_labels(query: AnnData, reference: AnnData, label_key: str) -> pd.Categorical:
    """Return the reference's labels, followed by the query's predictions."""
    predictions = query.obs[f"{label_key}_predicted"]
    # With the label of its nearest type, a novel type would look like an island of that type.
    is_confident = query.obs[f"{label_key}_confidence"] >= _MIN_CONFIDENCE
    query_labels = predictions.astype(object).where(is_confident, DOUBTED_LABEL)
    reference_labels = reference.obs[label_key].map(str, na_action="ignore")
    categories = pd.Index([*predictions.cat.categories, DOUBTED_LABEL]).unique()
    return pd.Categorical([*reference_labels, *query_labels], categories)

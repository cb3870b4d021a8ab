"""Find the populations of a mapped query that its reference appears to lack."""

from contextlib import suppress

import numpy as np
import pandas as pd
from anndata import AnnData

from mnnlab.data.anndata_utils import make_shallow_copy
from mnnlab.data.matrix_lookup import require_anndata
from mnnlab.data.obs_columns import encode_obs_column
from mnnlab.errors import InputError, translate_memory_errors
from mnnlab.mapping.label_transfer import sample_labeled_cells
from mnnlab.markers.find import find_markers
from mnnlab.markers.strongest import strongest_markers

_DOUBTED_CONFIDENCE = 0.5
# A donor's own state of a known type is often doubted too, but seldom this strongly.
_NOVEL_CONFIDENCE = 0.1


@translate_memory_errors
def new_populations(
    query: AnnData, *, label_key: str, group_key: str, layer: str | None = None
) -> pd.DataFrame:
    """Summarize the predictions of `map_query` per group, and flag possibly novel populations.

    Parameters
    ----------
    query
        AnnData that `map_query` has mapped with `label_key`. It is not modified.
    label_key
        The `label_key` that was passed to `map_query`.
    group_key
        Column of `query.obs` that defines the groups, such as the query's clusters.
    layer
        Layer name, `"X"` or `"raw"` in which to find markers. If `None`, the matrix is detected.

    Returns
    -------
    pandas.DataFrame
        One row per group, sorted by increasing confidence, with these columns.

        `group`, `cells`
            The group and its number of cells.
        `predicted`, `predicted_share`
            Its most frequent predicted label, and the fraction of its cells with that label.
        `confidence`
            The median confidence of its cells.
        `new`
            Whether that confidence is below 0.1, as for a type that the reference lacks.
        `doubted_share`
            The fraction of its cells with a confidence below 0.5. A group that is mostly doubted
            but not `new` may be a state of a known type, or a close relative of one.
        `markers`
            Its strongest marker genes, in a stratified sample of about 20,000 cells. Empty if there
            is only one group, or no expression matrix.

    Raises
    ------
    InputError
        If `query` has no predictions for `label_key`.

    Examples
    --------
    >>> mnnlab.map_query(query, reference, label_key="cell_type")
    >>> table = mnnlab.new_populations(query, label_key="cell_type", group_key="leiden")
    >>> table[table["new"]]
    """
    require_anndata(query)
    confidence_key = f"{label_key}_confidence"
    if confidence_key not in query.obs:
        raise InputError(
            f"`query.obs` has no column {confidence_key!r}. First call "
            f"`mnnlab.map_query(query, reference, label_key={label_key!r})`."
        )
    groups = query.obs.groupby(group_key, observed=True)
    predictions = groups[f"{label_key}_predicted"]
    table = groups.size().rename("cells").to_frame().rename_axis("group")
    table["predicted"] = predictions.agg(lambda labels: labels.mode()[0])
    table["predicted_share"] = predictions.agg(_compute_mode_fraction).astype(float)
    table["confidence"] = groups[confidence_key].median().astype(float)
    table["new"] = table["confidence"] < _NOVEL_CONFIDENCE
    is_doubted = query.obs[confidence_key] < _DOUBTED_CONFIDENCE
    table["doubted_share"] = is_doubted.groupby(query.obs[group_key], observed=True).mean()
    table["markers"] = ""
    with suppress(InputError):  # there are no markers for a single group, or without genes
        marker_tests = _find_markers_in_sample(query, group_key, layer)
        markers = strongest_markers(marker_tests)["strongest"].droplevel("versus")
        table["markers"] = markers.reindex(table.index.astype(str), fill_value="").array
    return table.sort_values("confidence").reset_index()


def _find_markers_in_sample(query: AnnData, group_key: str, layer: str | None) -> pd.DataFrame:
    """Test a stratified sample of the cells, which suffices to rank the strongest markers."""
    groups = encode_obs_column(query.obs, group_key, "group_key")
    is_sampled = np.zeros(query.n_obs, bool)
    is_sampled[sample_labeled_cells(groups.codes)] = True
    sample = make_shallow_copy(query)
    sample.obs[group_key] = query.obs[group_key].astype("category").where(is_sampled)
    return find_markers(sample, group_key=group_key, layer=layer)


def _compute_mode_fraction(labels: pd.Series) -> float:
    return labels.value_counts(normalize=True).max()

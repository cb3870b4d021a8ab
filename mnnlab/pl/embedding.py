"""UMAPs of runs, side by side."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from mnnlab.annotation.cluster_colors import get_color_indices
from mnnlab.core.sampling import sample_stratified
from mnnlab.data.features import find_genes
from mnnlab.data.groups import Groups
from mnnlab.data.matrix_lookup import find_expression
from mnnlab.data.obs_columns import MAX_GROUPS, encode_batches, encode_obs_column
from mnnlab.data.runs import get_run_name
from mnnlab.data.spelling import merge_label_spellings
from mnnlab.data.text import format_value, sort_naturally
from mnnlab.errors import InputError, build_unknown_name_error, translate_memory_errors
from mnnlab.pl.panels import Coloring, draw_umap_panels
from mnnlab.pl.style import Plot, format_truncation_note
from mnnlab.results.result import Result, to_result
from mnnlab.results.source import get_batch_key, load_source
from mnnlab.tools.umap import load_or_compute_umaps

MAX_DRAWN_CELLS = 50_000
_MIN_DRAWN_PER_GROUP = 100
_MAX_DISCRETE_VALUES = 20  # a numeric column with more distinct values is continuous
_MAX_SPLIT_PANELS = 20
_MAX_BATCH_PANELS = 60
_MAX_COLORS = 40

# Groups, or a number for each cell, or such numbers by run key.
type _ColorValues = Groups | np.ndarray | Mapping[str, Any]


class _Panel(NamedTuple):
    run_index: int
    highlight: np.ndarray | None


@translate_memory_errors
def umaps(
    *data: AnnData | Result,
    key: str | Sequence[str] | None = None,
    colour: Any = None,
    color: Any = None,
    title: str | Sequence[str] | None = None,
    highlight: Any = None,
    split_by: str | None = None,
    ax: Axes | None = None,
) -> Plot:
    """Plot the UMAPs of one or more runs side by side. `mnnlab.plot` is the same function.

    Above 50,000 cells, a subsample that retains rare groups is drawn.

    Parameters
    ----------
    *data
        An integrated AnnData, or several `Result` objects for the same cells.
    key
        Keys of the runs, or of any `obsm` embeddings. If `None`, the latest run is drawn.
    colour
        A column of `obs`, a gene (its uncorrected expression), a value for each cell, or a mapping
        from each key to numbers for each cell. If `None`, cells are colored by batch.
        A list of columns and genes draws the panels once for each.
    color
        Alternative spelling of `colour`.
    title
        Title of the legend or color bar, or a list with one for each of `colour`.
    highlight
        Boolean mask of the cells to draw in color. The rest are gray.
    split_by
        A column of `obs`. Each value gets a panel in which only its cells are colored. Panels
        follow the categories of an ordered categorical, and otherwise natural order.
    ax
        Matplotlib axes to draw a single panel on. If `None`, a figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each run. If a run has no UMAP, or its embedding has changed since, one is
        computed and written to `obsm["X_umap_of_<run>"]`, unless the AnnData is a view.
        Cells without coordinates are omitted.

    Raises
    ------
    InputError
        If the runs differ in their number of cells, `key` or `colour` does not exist, `split_by`
        has more than 20 values, or `ax` is passed for more than one panel.

    Examples
    --------
    >>> mnnlab.plot(adata, key=["X_uncorrected", "X_mnnet"])
    >>> mnnlab.plot(adata, colour="cell_type", split_by="condition")
    >>> mnnlab.plot(adata, color=["cell_type", "CD3D", "MS4A1"])
    """
    keys = [None] if key is None else np.atleast_1d(key).tolist()
    results = [to_result(item, run_key) for item in data for run_key in dict.fromkeys(keys)]
    if len({result.adata.n_obs for result in results}) != 1:
        raise InputError(
            "`data` must be an integrated AnnData, or results for the same cells.", parameter="data"
        )
    adata = results[0].adata
    colors = _list_colors(color if colour is None else colour, adata)
    titles = _list_titles(title, colors)
    values_by_color = [_resolve_color_values(results[0], item) for item in colors]
    coordinates = load_or_compute_umaps(results)
    rows, sampling_note = _sample_drawn_cells(coordinates, values_by_color)

    mask = None if highlight is None else np.asarray(highlight, bool)[rows]
    panels = {name: _Panel(index, mask) for index, name in enumerate(_make_run_titles(results))}
    if split_by:
        panels = _split_panels(panels, adata.obs, split_by, rows)
    if ax is not None and len(panels) * len(colors) > 1:
        raise InputError(
            f"`ax` takes one panel, but there are {len(panels) * len(colors)}. Draw each in a "
            "separate call.",
            parameter="ax",
        )
    colorings = [
        Coloring(
            _select_panel_values(values, results, panels, rows),
            item_title,
            numbered=item is not None,
            color_indices=_find_color_indices(adata, item, values),
            writes_names=len(panels) == 1,
        )
        for item, item_title, values in zip(colors, titles, values_by_color, strict=True)
    ]
    figure = draw_umap_panels(
        {name: coordinates[panel.run_index][rows] for name, panel in panels.items()},
        colorings,
        highlights={name: panel.highlight for name, panel in panels.items()},
        ax=ax,
    )
    if ax is None:
        if colors[0] is None:
            figure.caption += " Batches should mix wherever they share a type."
        figure.caption += sampling_note
    return figure


plot = umaps


@translate_memory_errors
def batch_umaps(data: AnnData | Result, *, key: str | None = None) -> Plot:
    """Plot a run's UMAP once for each batch, with that batch in color and the rest in gray.

    Parameters
    ----------
    data
        An integrated AnnData, or a `Result`.
    key
        Key of the run. If `None`, the latest run is drawn.

    Returns
    -------
    matplotlib.figure.Figure
        A panel for each of the 60 largest batches, in natural order.

    Raises
    ------
    InputError
        If there is no such run.

    Examples
    --------
    >>> mnnlab.pl.batch_umaps(adata)
    """
    result = to_result(data, key)
    batches = encode_batches(result.adata.obs, get_batch_key(result))
    coordinates = load_or_compute_umaps([result])
    rows, sampling_note = _sample_drawn_cells(coordinates, [batches])
    highlights = {
        name: batches.codes[rows] == batches.names.index(name)
        for name in sort_naturally(batches.names[:_MAX_BATCH_PANELS])
    }
    single_group = Groups(np.zeros(len(rows), int), ("batch",))
    figure = draw_umap_panels(
        dict.fromkeys(highlights, coordinates[0][rows]),
        [Coloring(single_group, has_legend=False)],
        highlights=highlights,
    )
    figure.caption += (
        f" Each panel shows one batch after {get_run_name(result.key)}, over the others in grey. "
        "Look for a batch that lies apart, or covers only part of a population."
    )
    figure.caption += format_truncation_note(_MAX_BATCH_PANELS, len(batches), "batches")
    figure.caption += sampling_note
    return figure


def _list_colors(color: Any, adata: AnnData) -> list[Any]:
    """Return `color` if it lists columns and genes, and otherwise a list of that one value."""
    if not isinstance(color, list | tuple | pd.Index | np.ndarray):
        return [color]
    if not len(color):
        raise InputError("`color` is empty. Pass at least one column or gene.", parameter="color")
    if len(color) == adata.n_obs:  # one value for each cell, unless all are names
        names = {*adata.obs, *adata.var_names}
        is_name_list = all(item in names for item in color) and len(set(color)) == len(color)
    else:
        is_name_list = all(item is None or isinstance(item, str) for item in color)
        is_name_list &= len(color) <= _MAX_COLORS
    return list(color) if is_name_list else [color]


def _list_titles(title: str | Sequence[str] | None, colors: list[Any]) -> list[str]:
    if not title:
        return list(map(_get_default_title, colors))
    titles = [title] if isinstance(title, str) else list(title)
    if len(titles) != len(colors):
        raise InputError(
            f"title={title!r} has {len(titles)} values, but `color` has {len(colors)}. Pass one "
            "title for each.",
            parameter="title",
        )
    return titles


def _sample_drawn_cells(
    coordinates: list[np.ndarray], values_by_color: list[_ColorValues]
) -> tuple[np.ndarray, str]:
    """Return the rows to draw, which retain rare groups, and a caption sentence if some are not."""
    rows = np.flatnonzero(np.isfinite(np.hstack(coordinates)).all(axis=1))
    partitions = [values for values in values_by_color if isinstance(values, Groups)]
    strata = max(partitions, key=len).codes[rows] + 1 if partitions else np.zeros(len(rows), int)
    rng = np.random.default_rng(0)
    sample = rows[sample_stratified(strata, MAX_DRAWN_CELLS, _MIN_DRAWN_PER_GROUP, rng)]
    if len(sample) == len(rows):
        return sample, ""
    return (
        sample,
        f" A sample of {len(sample):,} of the {len(rows):,} cells, with rare groups kept.",
    )


def _find_color_indices(adata: AnnData, color: Any, values: _ColorValues) -> dict[str, int] | None:
    is_group_column = isinstance(color, str) and isinstance(values, Groups)
    return get_color_indices(adata, color) if is_group_column else None


def _get_default_title(color: Any) -> str:
    if color is None:
        return "Batch"
    return color if isinstance(color, str) else ""


def _make_run_titles(results: list[Result]) -> list[str]:
    """Return the name of each run, with its position appended if the name is taken."""
    titles: list[str] = []
    for position, result in enumerate(results, 1):
        name = get_run_name(result.key)
        titles.append(f"{name} ({position})" if name in titles else name)
    return titles


def _split_panels(
    panels: dict[str, _Panel], obs: pd.DataFrame, split_by: str, rows: np.ndarray
) -> dict[str, _Panel]:
    """Replace each panel by one for each value of `obs[split_by]`, which highlights its cells."""
    groups = encode_obs_column(obs, split_by, "split_by")
    if len(groups) > _MAX_SPLIT_PANELS:
        raise InputError(
            f"split_by={split_by!r} has {len(groups):,} values. Use a column with at most "
            f"{_MAX_SPLIT_PANELS}.",
            parameter="split_by",
        )
    names = sort_naturally(groups.names)
    dtype = obs[split_by].dtype
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        names.sort(key=[format_value(category) for category in dtype.categories].index)
    split_panels = {}
    for run_title, panel in panels.items():
        for name in names:
            mask = groups.codes[rows] == groups.names.index(name)
            if panel.highlight is not None:
                mask &= panel.highlight
            title = f"{run_title}: {name}" if len(panels) > 1 else name
            split_panels[title] = _Panel(panel.run_index, mask)
    return split_panels


def _select_panel_values(
    values: _ColorValues, results: list[Result], panels: dict[str, _Panel], rows: np.ndarray
) -> Groups | dict[str, np.ndarray]:
    """Select `rows` of `values`: groups for all panels, or numbers by panel title."""
    if isinstance(values, Groups):
        return values.subset_cells(rows)
    values_by_panel = {}
    for title, panel in panels.items():
        run_values = values[results[panel.run_index].key] if isinstance(values, Mapping) else values
        values_by_panel[title] = np.asarray(run_values, float)[rows]
    return values_by_panel


def _resolve_color_values(result: Result, color: Any) -> _ColorValues:
    """Resolve `color` to groups if it is categorical, and otherwise to numbers."""
    obs = result.adata.obs
    if color is None:
        return encode_batches(obs, get_batch_key(result))
    if isinstance(color, Mapping):
        return color
    if isinstance(color, str) and color not in obs:
        return _read_gene(result, color)
    column = obs[color] if isinstance(color, str) else pd.Series(color)
    if len(column) != len(obs):
        raise InputError(
            f"`colour` has {len(column):,} values. Pass one for each of the {len(obs):,} cells, "
            f"or at most {_MAX_COLORS} names of columns and genes.",
            parameter="colour",
        )
    if pd.api.types.is_numeric_dtype(column) and column.nunique() > _MAX_DISCRETE_VALUES:
        return column.to_numpy(float, na_value=np.nan)
    groups = Groups.from_series(column)
    if _has_run_record(result) and len(groups) <= MAX_GROUPS:
        groups = merge_label_spellings(groups, encode_batches(obs, get_batch_key(result)))[0]
    return groups


def _read_gene(result: Result, gene: str) -> np.ndarray:
    """Read the uncorrected expression of `gene` in every cell."""
    expression = None
    with suppress(InputError):  # without a matrix, the error below lists only columns
        if _has_run_record(result):
            expression = load_source(result).preprocessor.expression
        else:
            expression = find_expression(result.adata)
    if expression is None or find_genes(expression.get_var(), [gene])[0] < 0:
        valid_names = [*result.adata.obs, *(expression.symbols if expression else [])]
        raise build_unknown_name_error("column or gene", gene, valid_names)
    return expression.read_dense(expression.find_columns([gene])[:1])[:, 0]


def _has_run_record(result: Result) -> bool:
    """Return whether `integrate` made `result`. Any other embedding has no recorded input."""
    return result.run.inputs.batch_key is not None

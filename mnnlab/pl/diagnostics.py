"""QC metrics by sample, and the training history of a run."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.mlab import GaussianKDE
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from mnnlab.core.sampling import sample_groups
from mnnlab.data.text import sort_naturally
from mnnlab.errors import InputError
from mnnlab.pl.style import (
    FIGURE_WIDTH,
    PALETTE,
    Plot,
    apply_plot_style,
    assign_colors,
    create_figure,
    format_truncation_note,
    get_palette_color,
)
from mnnlab.preprocess.thresholds import QC_TITLES
from mnnlab.results.result import Result, to_result

_MAX_SAMPLES = 40
_CELLS_PER_VIOLIN = 1000
_MAX_MARKED_STEPS = 25  # a longer line is drawn without markers


@apply_plot_style()
def quality(table: pd.DataFrame) -> Plot:
    """Draw violin plots of the QC metrics by sample, with their thresholds.

    Parameters
    ----------
    table
        Output of `mnnlab.quality`. The first 40 samples are drawn, from at most 1,000 cells each.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for each QC metric.

    Raises
    ------
    InputError
        If `table` has no QC metrics, as for data that holds neither counts nor log values.
    """
    metrics = [metric for metric in QC_TITLES if metric in table]
    if not metrics:
        raise InputError(
            "`table` has no QC metrics. Call `mnnlab.quality` on counts or log-normalized values.",
            parameter="table",
        )
    batches = table["batch"] if "batch" in table else np.full(len(table), "All cells")
    codes, names = pd.factorize(batches)
    rows = sample_groups(codes, np.full(len(names), _CELLS_PER_VIOLIN), np.random.default_rng(0))
    subsample = table.iloc[rows].assign(batch=np.asarray(names, str)[codes[rows]])
    order = sort_naturally(map(str, names))
    colors = assign_colors(order)

    caption = "A violin is widest where most of its sample's cells lie."
    if table.columns.str.startswith(("min_", "max_")).any():
        caption += " Black bars are the limits."
    caption += format_truncation_note(_MAX_SAMPLES, len(order), "samples")
    order = order[:_MAX_SAMPLES]
    figure = create_figure(caption, 1.2 + min(0.5, 6 / len(order)) * len(order))
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        _draw_violins(axes, subsample, metric, order, colors)
    panels[0].set_yticks(range(len(order)), [figure.truncate_label(name, 28) for name in order])
    return figure


def _estimate_density(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid over the range of `values`, and their kernel density with a maximum of 1."""
    if np.ptp(values) == 0:
        return values[:1].repeat(2), np.ones(2)
    grid = np.linspace(values.min(), values.max(), 50)
    density = GaussianKDE(values).evaluate(grid)
    return grid, density / density.max()


def _draw_violins(
    axes: Axes, table: pd.DataFrame, metric: str, order: list[str], colors: dict[str, str]
) -> None:
    """Draw `metric` and its thresholds for the batches in `order`."""
    is_log_scale = bool(metric != "mito" and table[metric].max() > 10 * table[metric].min())
    values = table[metric].clip(lower=1) if is_log_scale else table[metric]
    positions = np.log10(values) if is_log_scale else values
    for row, name in enumerate(order):
        grid, density = _estimate_density(positions[table["batch"] == name].to_numpy(float))
        x = 10**grid if is_log_scale else grid
        axes.fill_between(x, row - 0.4 * density, row + 0.4 * density, color=colors[name], lw=0.5)
    axes.set_ylim(len(order) - 0.5, -0.5)
    if is_log_scale:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=6))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    # A distinct population can have looser thresholds, so a sample's own are the strictest.
    for column, aggregate in ((f"min_{metric}", "max"), (f"max_{metric}", "min")):
        if column in table:
            thresholds = table[column].groupby(table["batch"]).agg(aggregate).reindex(order)
            axes.scatter(thresholds, range(len(order)), s=200, c="black", marker="|")
    axes.set(xlabel=QC_TITLES[metric], ylabel="")


@apply_plot_style()
def history(adata: AnnData | Result, *, key: str | None = None) -> Plot:
    """Plot the statistics that a run recorded in each epoch or round, such as its loss.

    Parameters
    ----------
    adata
        AnnData with a run, or a `Result`.
    key
        The run's key. If `None`, the latest run is used.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for each statistic, with a line for each batch if it was recorded by batch. The
        selected round is circled.

    Raises
    ------
    InputError
        If there is no such run, or its method records no history.
    """
    result = to_result(adata, key)
    table = result.history
    if table.empty:
        raise InputError(
            f"The run {result.key!r} recorded no history. Pass the `key` of an iterative method.",
            parameter="key",
        )
    step, *statistics = (column for column in table if column not in ("batch", "kept"))
    caption = "How the fit went. It has converged if the lines level off."
    if "kept" in table:
        caption += " The circled round is the result."
    figure = create_figure(caption, 2.6, min(FIGURE_WIDTH, 4.2 * len(statistics)))
    panels = figure.subplots(1, len(statistics), squeeze=False)[0]
    by_batch = table.groupby(table.get("batch", np.zeros(len(table))))
    for axes, statistic in zip(panels, statistics, strict=True):
        for index, (_, line) in enumerate(by_batch):
            marker = "o" if len(line) <= _MAX_MARKED_STEPS else ""
            axes.plot(line[step], line[statistic], color=get_palette_color(index), marker=marker)
        if "kept" in table:
            selected = table[table["kept"]]
            axes.plot(
                selected[step],
                selected[statistic],
                "o",
                markersize=13,
                fillstyle="none",
                color=PALETTE[5],
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel=step.capitalize(), title=statistic[0].upper() + statistic[1:])
    return figure

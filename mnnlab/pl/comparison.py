"""Figures that compare integration methods."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mnnlab.data.runs import get_run_name
from mnnlab.markers.compare import CONCORDANCE_CLASSES
from mnnlab.metrics.catalog import METRICS
from mnnlab.metrics.significance import compare_scores
from mnnlab.metrics.table import get_metric_distributions
from mnnlab.pl.style import (
    FIGURE_WIDTH,
    PALETTE,
    Plot,
    apply_plot_style,
    create_figure,
    create_single_panel,
    format_truncation_note,
    get_root_figure,
)

_PLOTTED_METRICS = ("batch_entropy", "type_entropy", "asw_f1", "ari_f1")
_STARS_BY_MAX_P = {1e-4: "****", 1e-3: "***", 0.01: "**", 0.05: "*", 1.0: "ns"}
_CONCORDANCE_COLORS = (PALETTE[0], PALETTE[1], PALETTE[4], PALETTE[6])
_MAX_BARS = 40


@apply_plot_style()
def scores(table: pd.DataFrame) -> Plot:
    """Draw box plots of batch entropy, cell-type entropy, ASW F1 and ARI F1 for each method.

    Stars mark Mann-Whitney tests of each method against the first row of `table`.

    Parameters
    ----------
    table
        Output of `score` or `recommend`.

    Returns
    -------
    matplotlib.figure.Figure
        One panel for each of these metrics that `table` contains.
    """
    methods = list(table.index)
    tests = compare_scores(table)
    distributions = {metric: get_metric_distributions(table, metric) for metric in _PLOTTED_METRICS}
    metrics = [metric for metric in _PLOTTED_METRICS if distributions[metric]]
    caption = "The further a box lies to the better side, the better. Entropies are by cell."
    if len(tests):
        caption += (
            " F1 scores over 20 draws of 80% of the cells, with Mann–Whitney tests against "
            f"{get_run_name(methods[0])} (adjusted p: * 0.05, ** 0.01, *** 0.001, **** 0.0001). "
            "They show that a difference is stable, not that it is large."
        )
    figure = create_figure(caption, 1.1 + 0.33 * len(methods))
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        axes.boxplot(
            list(distributions[metric].values()),
            positions=[methods.index(method) for method in distributions[metric]],
            orientation="horizontal",
            whis=(0, 100),
            widths=0.6,
            patch_artist=True,
            boxprops={"facecolor": PALETTE[4]},
            medianprops={"color": "black"},
        )
        direction = "higher" if METRICS[metric].higher_is_better else "lower"
        axes.set_title(f"{METRICS[metric].title}\n({direction} is better)", size=10)
        is_against_first = (tests["metric"] == metric) & (tests["first"] == methods[0])
        _draw_significance_stars(axes, tests[is_against_first], methods)
    tick_labels = [figure.truncate_label(get_run_name(method)) for method in methods]
    panels[0].set_yticks(range(len(methods)), tick_labels)
    panels[0].set(ylim=(len(methods) - 0.5, -0.5), ylabel="")
    return figure


def _draw_significance_stars(axes: Axes, tests: pd.DataFrame, methods: list[str]) -> None:
    transform = axes.get_yaxis_transform()
    for test in tests.itertuples():
        stars = next(text for max_p, text in _STARS_BY_MAX_P.items() if test.p_adjusted <= max_p)
        axes.text(1.01, methods.index(test.second), stars, size=8, transform=transform, va="center")


@apply_plot_style()
def fates(counts: pd.DataFrame, *, ax: Axes | None = None) -> Plot:
    """Draw stacked bars of the DEGs that each correction kept, gained, lost or reversed.

    Parameters
    ----------
    counts
        Output of `count_fates`. The first 40 rows are drawn.
    ax
        Matplotlib axes to draw on. If `None`, a figure is created.

    Returns
    -------
    matplotlib.figure.Figure
        One bar for each row of `counts`.
    """
    caption = (
        "What became of the genes. A bar that is nearly all kept means that correction changed "
        "little."
    )
    caption += format_truncation_note(_MAX_BARS, len(counts))
    counts = counts.head(_MAX_BARS)
    figure, axes = create_single_panel(caption, 1.1 + 0.27 * len(counts), FIGURE_WIDTH, ax)
    positions = range(len(counts))
    offsets = np.zeros(len(counts))
    for class_name, color in zip(CONCORDANCE_CLASSES, _CONCORDANCE_COLORS, strict=True):
        axes.barh(positions, counts[class_name], left=offsets, color=color, label=class_name)
        offsets = offsets + counts[class_name].to_numpy()
    axes.set_yticks(positions, [figure.truncate_label(name, 44) for name in counts.index])
    axes.set(xlabel="Genes", ylim=(len(counts) - 0.5, -0.5))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(CONCORDANCE_CLASSES))
    return get_root_figure(axes)

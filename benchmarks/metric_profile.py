"""Split the time of `score` by metric, for speed.py."""

import cProfile
import pstats
from collections.abc import Callable

import pandas as pd

from mnnlab.core.graph import build_fuzzy_graph
from mnnlab.core.kmeans import fit_kmeans
from mnnlab.core.knn import find_knn_excluding_self
from mnnlab.core.manova import compute_batch_f_statistic
from mnnlab.core.pca import compute_pca_scores
from mnnlab.metrics.agreement import compute_ari, compute_nmi
from mnnlab.metrics.connectivity import compute_graph_connectivity, compute_kbet
from mnnlab.metrics.sample_metrics import compute_neighborhood_metrics
from mnnlab.metrics.silhouette import compute_bras, compute_silhouette_widths
from mnnlab.metrics.variance import compute_pcr_comparison

# Metrics share intermediate results, so each is timed by profiling the functions specific to it.
METRIC_FUNCTIONS = {
    "neighbours": [find_knn_excluding_self],
    "entropies and LISI": [compute_neighborhood_metrics],
    "silhouettes": [compute_silhouette_widths],
    "BRAS": [compute_bras],
    "k-means, NMI and ARI": [fit_kmeans, compute_ari, compute_nmi],
    "kBET": [build_fuzzy_graph, compute_kbet],
    "connectivity": [compute_graph_connectivity],
    "PC regression": [compute_pcr_comparison],
    "F": [compute_pca_scores, compute_batch_f_statistic],
}


def profile_metrics(compute_scores: Callable[[], pd.Series]) -> dict[str, float]:
    profile = cProfile.Profile()
    scores = profile.runcall(compute_scores)
    measurements = {"standard error of the total": scores.get("scib_total_error", 0)}
    call_statistics = pstats.Stats(profile).stats
    for metric, functions in METRIC_FUNCTIONS.items():
        function_names = {function.__name__ for function in functions}
        measurements[metric] = sum(
            cumulative_seconds
            for (_, _, name), (_, _, _, cumulative_seconds, _) in call_statistics.items()
            if name in function_names
        )
    return measurements

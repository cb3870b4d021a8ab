"""Compute all metrics of one embedding or graph from a shared neighbor search."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from torch import Tensor

from mnnlab.core.device import to_float_tensor, to_index_tensor, to_numpy
from mnnlab.core.groups import build_contingency_table
from mnnlab.core.knn import find_knn_excluding_self
from mnnlab.core.manova import F_STATISTIC_N_PCS, compute_batch_f_statistic
from mnnlab.core.pca import compute_pca_scores
from mnnlab.core.progress import track_progress
from mnnlab.core.sampling import sample_groups
from mnnlab.data.groups import Design
from mnnlab.io.cache import Arrays
from mnnlab.metrics.catalog import BATCH_METRICS, BIO_METRICS, METRICS
from mnnlab.metrics.connectivity import compute_graph_connectivity, compute_kbet
from mnnlab.metrics.entropy import compute_normalized_entropy
from mnnlab.metrics.sample_metrics import (
    KBET_NEIGHBORS,
    LISI_NEIGHBORS,
    N_SUBSAMPLES,
    CellSample,
    MetricValues,
    compute_group_metrics,
    compute_neighborhood_metrics,
)
from mnnlab.metrics.variance import compute_pcr_comparison

# Above MAX_EXACT_CELLS, metrics are estimated from N_SAMPLES samples of SAMPLE_CELLS cells.
MAX_EXACT_CELLS = 20_000
SAMPLE_CELLS = 5000
N_SAMPLES = 4
_MIN_SAMPLED_CELLS_PER_TYPE = 30
_N_QUANTILES = 21


def evaluate_embedding(
    corrected: np.ndarray,
    uncorrected: np.ndarray,
    design: Design,
    device: torch.device,
    seed: int = 0,
) -> Arrays:
    """Score the embedding `corrected` against `uncorrected`.

    If `design` has protected conditions, each is scored separately and the results are averaged.
    The result has `scores` and `errors` in the order of `METRICS`, and the box-plot values of each
    F1 score and entropy under its name.
    """
    if design.protected:
        return _evaluate_within_conditions(corrected, uncorrected, design, device, seed)
    points = to_float_tensor(corrected, device)
    batch_codes = to_index_tensor(design.batches.codes, device)
    if design.labels:
        type_codes = to_index_tensor(design.labels.codes, device)
    else:
        type_codes = torch.zeros_like(batch_codes)
    if (type_codes >= 0).all():
        samples = _score_samples(points, batch_codes, type_codes, seed)
    else:
        samples = _score_partially_labeled(points, batch_codes, type_codes, seed)
    exact_metrics = {
        "pcr_comparison": compute_pcr_comparison(
            to_float_tensor(uncorrected, device), points, batch_codes
        ),
        "manova_f": compute_batch_f_statistic(
            compute_pca_scores(points, F_STATISTIC_N_PCS), batch_codes, type_codes
        ),
    }
    return _summarize_samples([metrics | exact_metrics for metrics in samples])


def evaluate_graph(graph: sp.csr_matrix, design: Design, seed: int = 0) -> Arrays:
    """Compute the metrics that need only `graph`, in the format of `evaluate_embedding`."""
    graph = sp.csr_array(graph)
    batch_codes = design.batches.codes
    type_codes = design.labels.codes if design.labels else np.zeros_like(batch_codes)
    labeled_rows = np.flatnonzero(type_codes >= 0)
    query_rows = np.sort(np.random.default_rng(seed).permutation(labeled_rows)[:MAX_EXACT_CELLS])
    adjacency = graph[query_rows] > 0
    labeled_graph = graph[labeled_rows][:, labeled_rows]
    labeled_types = type_codes[labeled_rows]

    metrics: MetricValues = {
        "batch_entropy": _compute_graph_entropies(adjacency, batch_codes, labeled_rows)
    }
    # kBET cannot be estimated from a sample, because a sample of a graph's nodes is disconnected.
    if len(labeled_rows) <= MAX_EXACT_CELLS:
        metrics["kbet"] = compute_kbet(labeled_graph, batch_codes[labeled_rows], labeled_types)
    if type_codes.max() > 0:
        metrics["type_entropy"] = _compute_graph_entropies(adjacency, type_codes, labeled_rows)
        metrics["graph_connectivity"] = compute_graph_connectivity(labeled_graph, labeled_types)
    return _summarize_samples([metrics])


def _compute_graph_entropies(
    adjacency: sp.csr_array, codes: np.ndarray, counted_rows: np.ndarray
) -> np.ndarray:
    """Compute, for each row of `adjacency`, the entropy of `codes` over its `counted_rows`."""
    one_hot = sp.csr_array(
        (np.ones(len(counted_rows)), (counted_rows, codes[counted_rows])),
        shape=(len(codes), codes.max() + 1),
    )
    counts = torch.from_numpy((adjacency @ one_hot).toarray())
    proportions = counts / counts.sum(dim=1, keepdim=True).clamp(min=1)
    return to_numpy(compute_normalized_entropy(proportions))


def _evaluate_within_conditions(
    corrected: np.ndarray, uncorrected: np.ndarray, design: Design, device: torch.device, seed: int
) -> Arrays:
    """Average the evaluations of the protected conditions that have two or more batches."""
    evaluations = []
    for code in np.unique(design.condition_codes[design.condition_codes >= 0]):
        rows = np.flatnonzero(design.condition_codes == code)
        subset = replace(design.subset_cells(rows), protected=None)
        if len(subset.batches) > 1:
            evaluations.append(
                evaluate_embedding(corrected[rows], uncorrected[rows], subset, device, seed)
            )
    means = {}
    for name in evaluations[0]:
        arrays = [evaluation[name] for evaluation in evaluations if name in evaluation]
        means[name] = pd.DataFrame(arrays).mean().to_numpy()
    return means


def _score_partially_labeled(
    points: Tensor, batch_codes: Tensor, type_codes: Tensor, seed: int
) -> list[MetricValues]:
    """Compute batch entropy and iLISI on all cells, and the other metrics on labeled cells."""
    all_cell_samples = _score_samples(points, batch_codes, torch.zeros_like(batch_codes), seed)
    is_labeled = type_codes >= 0
    if is_labeled.sum() <= 2:
        return all_cell_samples
    samples = _score_samples(
        points[is_labeled], batch_codes[is_labeled], type_codes[is_labeled], seed
    )
    # The labeled cells may be few enough to score exactly, while all cells are sampled.
    samples += [_average_values(samples[0])] * (len(all_cell_samples) - len(samples))
    return [
        metrics | {name: all_cell_metrics[name] for name in ("batch_entropy", "ilisi")}
        for metrics, all_cell_metrics in zip(samples, all_cell_samples, strict=True)
    ]


def _score_samples(
    points: Tensor, batch_codes: Tensor, type_codes: Tensor, seed: int
) -> list[MetricValues]:
    """Score all cells once or, above `MAX_EXACT_CELLS`, each of `N_SAMPLES` random samples."""
    rng = np.random.default_rng(seed)
    n_cells = len(points)
    device = points.device
    batches_per_type = (build_contingency_table(type_codes, batch_codes) > 0).sum(dim=1)
    is_isolated_type = batches_per_type == batches_per_type.min()
    if n_cells <= MAX_EXACT_CELLS:
        neighbors = find_knn_excluding_self(points, LISI_NEIGHBORS)
        is_uniform = torch.ones(n_cells, dtype=torch.bool, device=device)
        sample = CellSample(points, neighbors, batch_codes, type_codes, is_uniform)
        return [
            compute_neighborhood_metrics(neighbors, batch_codes, type_codes)
            | compute_group_metrics(sample, is_isolated_type, N_SUBSAMPLES, rng)
        ]
    samples = []
    for _ in track_progress(range(N_SAMPLES), "Scoring samples"):
        uniform_rows = to_index_tensor(rng.choice(n_cells, SAMPLE_CELLS, replace=False), device)
        rows = _add_rare_type_cells(uniform_rows, type_codes, len(is_isolated_type), rng)
        query_rows = uniform_rows[: SAMPLE_CELLS // 4]
        global_neighbors = find_knn_excluding_self(points, LISI_NEIGHBORS, query_rows)
        sample = CellSample(
            points=points[rows],
            neighbors=find_knn_excluding_self(points[rows], KBET_NEIGHBORS),
            batch_codes=batch_codes[rows],
            type_codes=type_codes[rows],
            is_uniform=torch.isin(rows, uniform_rows),
        )
        samples.append(
            compute_neighborhood_metrics(global_neighbors, batch_codes, type_codes)
            | compute_group_metrics(sample, is_isolated_type, N_SUBSAMPLES // N_SAMPLES, rng)
        )
    return samples


def _add_rare_type_cells(
    rows: Tensor, type_codes: Tensor, n_types: int, rng: np.random.Generator
) -> Tensor:
    """Extend the uniform sample `rows` with cells of rare types, which means over types need."""
    deficits = _MIN_SAMPLED_CELLS_PER_TYPE - torch.bincount(type_codes[rows], minlength=n_types)
    extra_rows = sample_groups(to_numpy(type_codes), to_numpy(deficits.clamp(min=0)), rng)
    return torch.cat([rows, to_index_tensor(extra_rows, rows.device)]).unique()


def _summarize_samples(samples: list[MetricValues]) -> Arrays:
    """Reduce `samples` to means, standard errors and box-plot values."""
    table = pd.DataFrame(map(_average_values, samples)).reindex(columns=list(METRICS)).astype(float)
    table["scib_bio"] = table[BIO_METRICS].mean(axis=1)
    table["scib_batch"] = table[BATCH_METRICS].mean(axis=1).where(table["ilisi"].notna())
    table["scib_total"] = 0.6 * table["scib_bio"] + 0.4 * table["scib_batch"]
    summary = {"scores": table.mean().to_numpy(), "errors": table.sem().fillna(0).to_numpy()}
    array_metrics = [name for name, value in samples[0].items() if np.ndim(value)]
    for name in array_metrics:
        arrays = [metrics[name] for metrics in samples if np.ndim(metrics.get(name, 0))]
        values = np.concatenate(arrays)
        if not name.endswith("_f1"):
            values = np.quantile(values, np.linspace(0, 1, _N_QUANTILES))
        summary[name] = values
    return summary


def _average_values(metrics: MetricValues) -> MetricValues:
    return {name: float(np.mean(value)) for name, value in metrics.items()}

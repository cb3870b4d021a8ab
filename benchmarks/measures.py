"""Neighbor-based metrics, which compact clusters cannot inflate.

`obs` must have the columns `batch` and `cell_type`. `is_query` selects the cells to evaluate.
"""

import numpy as np
import pandas as pd
import torch

from mnnlab.core.knn import find_knn, find_knn_excluding_self
from mnnlab.core.sampling import sample_groups

N_NEIGHBORS = 15
QUERIES_PER_TYPE = 300


def find_neighbors(points: np.ndarray) -> np.ndarray:
    neighbors = find_knn_excluding_self(torch.tensor(points, dtype=torch.float32), N_NEIGHBORS)
    return neighbors.indices.numpy()


def compute_neighbor_agreement(neighbors: np.ndarray, column: pd.Series) -> np.ndarray:
    """Compute, for each cell, the fraction of its `neighbors` with the same value of `column`."""
    codes = column.factorize()[0]
    return np.mean(codes[neighbors] == codes[:, None], axis=1)


def compute_purity(
    neighbors: np.ndarray, obs: pd.DataFrame, is_query: np.ndarray | bool = True
) -> float:
    """Compute the fraction of same-type neighbors, averaged over types of at least 20 cells."""
    fractions = np.where(is_query, compute_neighbor_agreement(neighbors, obs["cell_type"]), np.nan)
    by_type = pd.Series(fractions, obs.index).groupby(obs["cell_type"])
    return by_type.agg(["mean", "size"]).query("size >= 20")["mean"].mean()


def compute_mixing(
    neighbors: np.ndarray, obs: pd.DataFrame, is_query: np.ndarray | bool = True
) -> float:
    """Compute the fraction of other-batch neighbors, relative to perfect mixing within types."""
    type_batch_sizes = obs.groupby(["cell_type", "batch"]).transform("size")
    type_sizes = obs.groupby("cell_type").transform("size")
    expected = 1 - (type_batch_sizes / type_sizes).to_numpy()
    observed = 1 - compute_neighbor_agreement(neighbors, obs["batch"])
    is_counted = is_query & (expected > 0)
    return observed[is_counted].sum() / expected[is_counted].sum()


def compute_transfer_accuracy(
    points: np.ndarray, obs: pd.DataFrame, is_query: np.ndarray | bool = True
) -> float:
    """Compute the accuracy of a kNN classifier trained on other batches, averaged over types."""
    label_codes = obs["cell_type"].factorize()[0]
    cells = torch.tensor(points, dtype=torch.float32)
    is_correct = np.full(len(obs), np.nan)
    for batch in obs["batch"].unique():
        in_batch = (obs["batch"] == batch).to_numpy()
        training_labels = label_codes[~in_batch]
        training_counts = np.bincount(training_labels, minlength=label_codes.max() + 1)
        is_tested = in_batch & is_query & (training_counts[label_codes] >= 10)
        if is_tested.any():
            neighbors = find_knn(cells[is_tested], cells[~in_batch], N_NEIGHBORS).indices
            predictions = torch.tensor(training_labels)[neighbors].mode().values.numpy()
            is_correct[is_tested] = predictions == label_codes[is_tested]
    by_type = pd.Series(is_correct).groupby(label_codes).agg(["mean", "count"])
    return by_type.query("count >= 10")["mean"].mean()


def find_query_neighbors(points: np.ndarray, obs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Sample query cells of each type, and return `neighbors` and `is_query`.

    Neighbors are searched among all cells. Only the queries' rows of `neighbors` are filled.
    """
    label_codes = obs["cell_type"].factorize()[0]
    quotas = np.full(label_codes.max() + 1, QUERIES_PER_TYPE)
    queries = sample_groups(label_codes, quotas, np.random.default_rng(0))
    cells = torch.tensor(points, dtype=torch.float32)
    neighbors = np.zeros((len(obs), N_NEIGHBORS), int)
    neighbors[queries] = find_knn_excluding_self(cells, N_NEIGHBORS, torch.tensor(queries)).indices
    return neighbors, np.isin(np.arange(len(obs)), queries)


def score_embedding(points: np.ndarray, obs: pd.DataFrame) -> dict[str, float]:
    """Compute label transfer, purity and mixing (capped at 1), and their mean as `score`."""
    neighbors, is_query = find_query_neighbors(points, obs)
    scores = {
        "transfer": compute_transfer_accuracy(points, obs, is_query),
        "purity": compute_purity(neighbors, obs, is_query),
        "mixing": min(1, compute_mixing(neighbors, obs, is_query)),
    }
    return {"score": np.mean(list(scores.values()))} | scores

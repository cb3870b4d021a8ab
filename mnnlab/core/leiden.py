"""Modularity clustering of a weighted, undirected graph."""

import random

import numpy as np
import scipy.sparse as sp

from mnnlab.core.csr import repeat_by_entry, select_entries
from mnnlab.core.graph import map_row_blocks
from mnnlab.core.sampling import resolve_seed

MAX_LEIDEN_NODES = 2500
_CENTER_FRACTION = 0.45
_NON_CENTER_WEIGHT = 0.4
_MAX_INTERNAL_FRACTION = 0.5
_MAX_COARSE_FRACTION = 0.8
_REFINEMENT_PASSES = 3
_SMALL_VOLUME_FRACTION = 0.03
_SPLIT_RESOLUTION_FACTOR = 0.3


def cluster_graph(graph: sp.csr_array, resolution: float, seed: int) -> np.ndarray:
    """Return a cluster code for each node, with 0 for the largest cluster. Self-loops are ignored.

    A graph above `MAX_LEIDEN_NODES` is coarsened first, Leiden optimizes the modularity of the
    whole graph over the coarse nodes, and local moves refine the result at each finer level.
    """
    graph = _remove_self_loops(sp.csr_array(graph, dtype=np.float32))
    degrees = graph.sum(axis=1).astype(float)
    clusters = _cluster_multilevel(graph, degrees, resolution / max(degrees.sum(), 1e-30), seed)
    return renumber_by_size(_split_small_clusters(graph, degrees, clusters, resolution, seed))


def renumber_by_size(clusters: np.ndarray) -> np.ndarray:
    """Return consecutive cluster codes, from 0 for the largest."""
    return np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters]


def _split_small_clusters(
    graph: sp.csr_array, degrees: np.ndarray, clusters: np.ndarray, resolution: float, seed: int
) -> np.ndarray:
    """Cluster each small cluster's own subgraph, at a low resolution.

    In a large graph, a few edges suffice for modularity to join two distinct small populations.
    """
    volumes = np.bincount(clusters, degrees)[clusters]
    nodes = np.flatnonzero((volumes > 0) & (volumes < _SMALL_VOLUME_FRACTION * degrees.sum()))
    if len(nodes) == 0:
        return clusters
    subgraph = graph[nodes][:, nodes]
    codes = clusters[nodes]
    subgraph = select_entries(subgraph, repeat_by_entry(subgraph, codes) == codes[subgraph.indices])
    # These node weights give every cluster the null model of its own volume, in one run.
    node_weights = degrees[nodes] / np.sqrt(volumes[nodes])
    subclusters = _cluster_multilevel(
        subgraph, node_weights, _SPLIT_RESOLUTION_FACTOR * resolution, seed
    )
    clusters = clusters.copy()
    clusters[nodes] = clusters.max() + 1 + subclusters
    return clusters


def _remove_self_loops(graph: sp.csr_array) -> sp.csr_array:
    if not graph.diagonal().any():
        return graph
    nodes = np.arange(graph.shape[0], dtype=graph.indices.dtype)
    return select_entries(graph, graph.indices != repeat_by_entry(graph, nodes))


def _cluster_multilevel(
    graph: sp.csr_array, degrees: np.ndarray, penalty: float, seed: int
) -> np.ndarray:
    """Cluster `graph`, whose self-loops hold the internal weight of nodes that are groups."""
    if len(degrees) <= MAX_LEIDEN_NODES:
        return _run_leiden(graph, degrees, penalty, seed)
    # A node whose weight is mostly internal may be a whole population, so it joins no group.
    is_cohesive = graph.diagonal() > _MAX_INTERNAL_FRACTION * graph.sum(axis=1)
    links = _remove_self_loops(graph)
    # Groups that straddle a boundary hide it from Leiden, so a local move tightens them first.
    groups = _move_nodes(links, _group_around_centers(links, seed), degrees, penalty, n_passes=1)
    groups[is_cohesive] = len(groups) + np.flatnonzero(is_cohesive)
    groups = np.unique(groups, return_inverse=True)[1]
    if groups.max() + 1 > _MAX_COARSE_FRACTION * len(groups):
        return _run_leiden(graph, degrees, penalty, seed)
    coarse_graph = _aggregate_graph(graph, groups)
    clusters = _cluster_multilevel(coarse_graph, np.bincount(groups, degrees), penalty, seed)
    return _move_nodes(links, clusters[groups], degrees, penalty, _REFINEMENT_PASSES)


def _aggregate_graph(graph: sp.csr_array, groups: np.ndarray) -> sp.csr_array:
    """Sum the weights of `graph` for each pair of `groups`."""
    membership = _encode_one_hot(groups)
    blocks = map_row_blocks(lambda block, _: block @ graph @ membership, membership.T.tocsr())
    return sp.vstack(blocks, format="csr")


def _run_leiden(graph: sp.csr_array, degrees: np.ndarray, penalty: float, seed: int) -> np.ndarray:
    import igraph

    edges = sp.triu(graph, k=1).tocoo()
    network = igraph.Graph(graph.shape[0], np.column_stack(edges.coords))
    igraph.set_random_number_generator(random.Random(resolve_seed(seed)))
    try:
        # With degrees as node weights, the CPM objective equals modularity.
        partition = network.community_leiden(
            "CPM", resolution=penalty, weights=edges.data.tolist(), node_weights=degrees.tolist()
        )
        return np.array(partition.membership)
    finally:
        igraph.set_random_number_generator(random)


def _encode_one_hot(codes: np.ndarray) -> sp.csr_array:
    # With int64 indices, scipy would copy the indices of the other factor in every product.
    row_starts = np.arange(len(codes) + 1, dtype=np.int32)
    return sp.csr_array((np.ones(len(codes), np.float32), codes.astype(np.int32), row_starts))


def _find_best_columns(matrix: sp.csr_array, gains: np.ndarray, default: np.ndarray) -> np.ndarray:
    """Find each row's column of highest gain, if positive. `gains` is aligned with the entries."""
    row_lengths = np.diff(matrix.indptr)
    nonempty_rows = np.flatnonzero(row_lengths)
    row_starts = matrix.indptr[nonempty_rows]
    row_maxima = np.maximum.reduceat(gains, row_starts)
    maximum_indices = np.flatnonzero(gains == np.repeat(row_maxima, row_lengths[nonempty_rows]))
    first_maxima = maximum_indices[np.searchsorted(maximum_indices, row_starts)]
    columns = default.copy()
    is_gain = row_maxima > 0
    columns[nonempty_rows[is_gain]] = matrix.indices[first_maxima[is_gain]]
    return columns


def _group_around_centers(graph: sp.csr_array, seed: int) -> np.ndarray:
    """Group each node with its closest center, of a random sample. Groups have a few nodes each.

    A node whose edges to centers are all weak takes its closest neighbor as its center instead,
    so that a rare population without a center is not absorbed.
    """
    nodes = np.arange(graph.shape[0])
    is_center = np.random.default_rng(seed).random(len(nodes)) < _CENTER_FRACTION
    weights = np.where(is_center, 1, _NON_CENTER_WEIGHT).astype(np.float32)

    def find_centers(block: sp.csr_array, rows: slice) -> np.ndarray:
        return _find_best_columns(block, block.data * weights.take(block.indices), nodes[rows])

    return np.where(is_center, nodes, np.concatenate(map_row_blocks(find_centers, graph)))


def _move_nodes(
    graph: sp.csr_array, clusters: np.ndarray, degrees: np.ndarray, penalty: float, n_passes: int
) -> np.ndarray:
    """In each pass, move all nodes at once to the adjacent cluster of highest modularity gain."""

    def find_best_clusters(block: sp.csr_array, rows: slice) -> np.ndarray:
        weights = block @ membership
        node_degrees = repeat_by_entry(weights, degrees[rows])
        is_current = weights.indices == repeat_by_entry(weights, clusters[rows])
        expected = node_degrees * (volumes.take(weights.indices) - is_current * node_degrees)
        return _find_best_columns(weights, weights.data - penalty * expected, clusters[rows])

    for _ in range(n_passes):
        membership = _encode_one_hot(clusters)
        volumes = np.bincount(clusters, degrees)
        clusters = np.concatenate(map_row_blocks(find_best_clusters, graph))
    return clusters

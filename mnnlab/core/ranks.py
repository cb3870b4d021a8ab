"""Rank sums by group for every gene of a sparse matrix, from one sort of packed integer keys.

Only non-zero values are sorted. A gene's zeros form one tie, whose rank follows from counts.
Values are ranked within a segment: one gene in one stratum.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from mnnlab.core.parallel import map_parallel

# From the most significant bit, a key holds the segment, the value and the group.
_GROUP_BITS = 10
_VALUE_BITS = 32
MAX_SEGMENTS = 2 ** (64 - _VALUE_BITS - _GROUP_BITS)
_SEGMENT_SHIFT = np.uint64(_VALUE_BITS + _GROUP_BITS)
_GROUP_MASK = np.uint64(2**_GROUP_BITS - 1)
_SIGN_BIT = np.uint32(2**31)
_KEY_CHUNK_SIZE = 150_000


class RankSums(NamedTuple):
    """Statistics of shape `(n_genes, n_strata, n_groups)`; `ties` is `(n_genes, n_strata)`."""

    centered: np.ndarray  # rank sum minus its expectation under the null hypothesis
    linear_sums: np.ndarray  # sum of exp(value) − 1
    n_detected: np.ndarray  # number of positive values
    ties: np.ndarray  # Σ t³ − t over the lengths t of runs of equal values


def pack_sort_keys(
    chunk: sp.csr_array, strata: np.ndarray, groups: np.ndarray, n_strata: int
) -> np.ndarray:
    """Pack each non-zero of a float32 `chunk`, with its row's stratum and group, in a uint64."""
    bits = chunk.data.view(np.uint32)
    # Flipping the sign bit, and all bits of negatives, makes floats sort as unsigned integers.
    sortable_bits = bits ^ _make_flip_masks(bits)
    row_fields = strata.astype(np.uint64) << _SEGMENT_SHIFT | groups.astype(np.uint64)
    keys = chunk.indices.astype(np.uint64)
    keys *= np.uint64(n_strata << _VALUE_BITS)
    keys += sortable_bits
    keys <<= np.uint64(_GROUP_BITS)
    keys += np.repeat(row_fields, np.diff(chunk.indptr))
    return keys if chunk.data.all() else keys[chunk.data != 0]


def compute_rank_sums(keys: np.ndarray, n_genes: int, sizes: np.ndarray) -> RankSums:
    """Compute rank statistics from the `keys` of `pack_sort_keys`, which are sorted in place.

    `sizes` holds the cell counts, of shape `(n_strata, n_groups)`.
    """
    n_strata, n_groups = sizes.shape
    n_segments = n_genes * n_strata
    _sort_keys_(keys)
    bounds = np.searchsorted(keys, np.arange(n_segments, dtype=np.uint64) << _SEGMENT_SHIFT)
    bounds = np.append(bounds, len(keys))
    centered, linear_sums, n_detected = np.zeros((3, n_segments, n_groups))
    ties = np.zeros(n_segments)

    def process_segments(segments: slice) -> None:
        segment_bounds = bounds[segments.start : segments.stop + 1]
        segment_keys = keys[segment_bounds[0] : segment_bounds[-1]]
        segment_sizes = sizes[np.arange(segments.start, segments.stop) % n_strata]
        centered[segments], linear_sums[segments], n_detected[segments], ties[segments] = (
            _sum_segments(segment_keys, segment_bounds - segment_bounds[0], segment_sizes)
        )

    list(map_parallel(process_segments, _split_segments(bounds)))
    shape = (n_genes, n_strata, n_groups)
    return RankSums(
        centered=centered.reshape(shape),
        linear_sums=linear_sums.reshape(shape),
        n_detected=n_detected.reshape(shape),
        ties=ties.reshape(n_genes, n_strata),
    )


def _split_segments(bounds: np.ndarray) -> list[slice]:
    """Split the segments, whose keys start at `bounds`, into slices of similar key counts."""
    starts = np.searchsorted(bounds, range(0, bounds[-1], _KEY_CHUNK_SIZE))
    edges = np.unique([0, *starts, len(bounds) - 1])
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _sum_segments(keys: np.ndarray, bounds: np.ndarray, sizes: np.ndarray) -> RankSums:
    """Compute the statistics of the segments that start at `bounds` of the sorted `keys`.

    `sizes` and the results have one row for each segment.
    """
    n_keys = np.diff(bounds)
    n_cells = sizes.sum(axis=1)
    n_zeros = n_cells - n_keys
    bins = np.repeat(np.arange(0, sizes.size, sizes.shape[1]), n_keys)
    bins += (keys & _GROUP_MASK).view(np.int64)

    def sum_by_segment_and_group(weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(bins, weights, sizes.size).reshape(sizes.shape)

    value_keys = keys >> np.uint64(_GROUP_BITS)
    sortable_bits = value_keys.astype(np.uint32)
    values = (sortable_bits ^ _make_flip_masks(~sortable_bits)).view(np.float32)
    n_nonzero = sum_by_segment_and_group()
    n_positive = n_nonzero if values.min(initial=0) == 0 else sum_by_segment_and_group(values > 0)

    # Ranks count from one half. The zeros of a segment lie between its negatives and positives.
    midpoints, ties = _find_ties(value_keys, bounds)
    zero_ranks = n_keys - n_positive.sum(axis=1) + n_zeros / 2
    rank_sums = (sizes - n_nonzero) * zero_ranks[:, None] + n_positive * n_zeros[:, None]
    rank_sums += sum_by_segment_and_group(midpoints) - n_nonzero * bounds[:-1, None]
    return RankSums(
        centered=rank_sums - sizes * n_cells[:, None] / 2,
        linear_sums=sum_by_segment_and_group(np.exp(values)) - n_nonzero,
        n_detected=n_positive,
        ties=ties + n_zeros.astype(float) ** 3 - n_cells,
    )


def _find_ties(value_keys: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the midpoint of each key's run of equal keys, and each segment's Σ (run length)³."""
    is_boundary = np.ones(len(value_keys) + 1, bool)
    np.not_equal(value_keys[1:], value_keys[:-1], out=is_boundary[1:-1])
    run_bounds = np.flatnonzero(is_boundary)
    lengths = np.diff(run_bounds)
    midpoints = np.repeat((run_bounds[:-1] + run_bounds[1:]) * 0.5, lengths)

    cube_sums = np.zeros(len(bounds) - 1)
    nonempty = np.flatnonzero(np.diff(bounds))
    first_runs = np.searchsorted(run_bounds, bounds[nonempty])
    cube_sums[nonempty] = np.add.reduceat(np.square(lengths, dtype=float) * lengths, first_runs)
    return midpoints, cube_sums


def _make_flip_masks(bits: np.ndarray) -> np.ndarray:
    """Return all ones where the sign bit of `bits` is set, and only the sign bit elsewhere."""
    return (bits.view(np.int32) >> 31).view(np.uint32) | _SIGN_BIT


def _sort_keys_(keys: np.ndarray) -> None:
    """Sort `keys` in place. NumPy sorts on one core, so partition them and sort both halves."""
    midpoint = len(keys) // 2
    if midpoint < _KEY_CHUNK_SIZE:
        keys.sort()
        return
    keys.partition(midpoint)
    list(map_parallel(np.ndarray.sort, (keys[:midpoint], keys[midpoint:])))

"""Approximate nearest neighbors between two sets, in both directions from one matrix product.

Each set is partitioned into many small groups, and only the nearest member of a group can be a
neighbor. The k results lie among the true nearest 1.1 k, which suffices for pairing cells.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mnnlab.core.knn import Neighbors
from mnnlab.core.top_k import make_index_bitmask, select_k_smallest

_GROUPS_PER_NEIGHBOR = 8
_MIN_GROUPS = 256
_MAX_GROUP_SIZE = 128
_DISTANCE_OFFSET = 1e-5  # keeps distances positive despite rounding errors
_PADDING_DISTANCE = 4.0  # exceeds every distance between points in the unit ball


def find_bidirectional_knn(first: Tensor, second: Tensor, k: int) -> tuple[Neighbors, Neighbors]:
    """Find the `k` neighbors of `first` in `second`, and those of `second` in `first`.

    The returned distances are about half the squared Euclidean distance. A pair has the same
    distance in both directions.
    """
    first, second, radius = _scale_to_unit_ball(first, second)
    first_groups = _partition_points(-first, k, norm_column=0)
    second_groups = _partition_points(second, k, norm_column=1)
    first_group_size, n_first_groups, _ = first_groups.shape
    second_group_size, n_second_groups, _ = second_groups.shape

    # A key is a distance whose lowest bits hold both cells' member indices within their groups.
    first_mask = make_index_bitmask(first_group_size)
    second_mask = make_index_bitmask(second_group_size)
    first_shift = second_mask.bit_length()
    index_mask = first_mask << first_shift | second_mask
    second_members = torch.arange(second_group_size, dtype=torch.int32, device=first.device)
    second_members = second_members.repeat_interleave(n_second_groups)

    buffer = first_groups.new_empty(n_first_groups, len(second_members))
    forward_keys = second_members.new_empty(first_group_size, n_first_groups, n_second_groups)
    backward_keys = second_members.new_full(buffer.shape, torch.iinfo(torch.int32).max)
    for member, tile in enumerate(first_groups):
        keys = torch.mm(tile, second_groups.flatten(0, 1).T, out=buffer).view(torch.int32)
        keys.bitwise_and_(~index_mask).bitwise_or_(second_members | member << first_shift)
        grouped_keys = keys.view(n_first_groups, second_group_size, n_second_groups)
        torch.amin(grouped_keys, dim=1, out=forward_keys[member])
        torch.minimum(backward_keys, keys, out=backward_keys)

    def decode_neighbors(keys: Tensor, n_reference: int, shift: int, member_mask: int) -> Neighbors:
        """Select and unpack the smallest `keys`, which have shape `(n_queries, n_groups)`."""
        _, groups = select_k_smallest(keys.view(torch.float32), min(k, n_reference))
        nearest_keys = keys.gather(1, groups)
        indices = groups.add_(nearest_keys >> shift & member_mask, alpha=keys.shape[1])
        distances = (nearest_keys & ~index_mask).view(torch.float32) * radius**2
        return Neighbors(distances, indices)

    forward_keys = forward_keys.flatten(0, 1)[: len(first)]
    backward_keys = backward_keys.T[: len(second)].contiguous()
    return (
        decode_neighbors(forward_keys, len(second), 0, second_mask),
        decode_neighbors(backward_keys, len(first), first_shift, first_mask),
    )


def _scale_to_unit_ball(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return both sets, centered on `first` and divided by their radius, and that radius."""
    center = first.mean(dim=0)
    first = first - center
    second = second - center
    radius = torch.cat([first, second]).norm(dim=1).max().clamp(min=1e-20)
    return first / radius, second / radius, radius


def _partition_points(points: Tensor, k: int, norm_column: int) -> Tensor:
    """Arrange `points` in shape `(group_size, n_groups, 2 + n_dimensions)`.

    Of the two added columns, `norm_column` holds half the squared norm and the other holds 1.
    They turn the dot product of a negated point and another point into their distance.
    """
    n_points = len(points)
    n_groups = max(_GROUPS_PER_NEIGHBOR * k, _MIN_GROUPS, -(-n_points // _MAX_GROUP_SIZE))
    group_size = -(-n_points // n_groups)
    augmented = pad(points, (2, 0, 0, -n_points % group_size))
    augmented[:, 1 - norm_column] = 1
    augmented[:n_points, norm_column] = (points.square().sum(dim=1) + _DISTANCE_OFFSET) / 2
    augmented[n_points:, norm_column] = _PADDING_DISTANCE
    return augmented.view(group_size, -1, augmented.shape[1])

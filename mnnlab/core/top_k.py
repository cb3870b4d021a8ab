"""Top-k selection and stable ordering, by sorting integer keys that include the index.

Non-negative floats sort in the order of their bit patterns. With the column index in the lowest
bits, a vectorized integer sort does the work of `topk` in a fifth of the time.
"""

import torch
from torch import Tensor

_MAX_FULL_SORT_COLUMNS = 256  # longer rows are faster to partition first


def select_k_smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` smallest of each row of `values`, in ascending order, and their columns.

    `values` must be non-negative float32. They are truncated to about four significant digits,
    and ties go to the lowest column.
    """
    index_mask = make_index_bitmask(values.shape[1])
    keys = values.view(torch.int32).bitwise_and(~index_mask).contiguous()
    keys.bitwise_or_(torch.arange(keys.shape[1], dtype=torch.int32, device=keys.device))
    if keys.device.type == "cpu" and keys.shape[1] > max(_MAX_FULL_SORT_COLUMNS, 4 * k):
        keys.numpy().partition(k - 1)
        keys = keys[:, :k].contiguous()
    keys = _sort_keys_(keys)[:, :k]
    smallest = keys.bitwise_and(~index_mask).view(torch.float32)
    return smallest, keys.bitwise_and(index_mask).long()


def find_row_minima(values: Tensor) -> Tensor:
    """Return the column of the first smallest entry in each row of `values`."""
    if values.device.type == "cpu":
        return torch.from_numpy(values.numpy().argmin(axis=1))  # a third of torch's time
    return values.argmin(dim=1)


def argsort_codes(codes: Tensor) -> Tensor:
    """Return the stable sorting order of the non-negative integers `codes`."""
    index_mask = make_index_bitmask(len(codes))
    keys = codes.long() * (index_mask + 1) + torch.arange(len(codes), device=codes.device)
    return _sort_keys_(keys).bitwise_and_(index_mask)


def _sort_keys_(keys: Tensor) -> Tensor:
    """Return `keys` sorted along their last axis. They may be overwritten."""
    if keys.device.type != "cpu":
        return keys.sort().values
    keys.numpy().sort()  # unlike NumPy's sort, torch's does not use SIMD instructions
    return keys


def make_index_bitmask(n_indices: int) -> int:
    """Return a mask of the low bits needed to store the indices in `range(n_indices)`."""
    return (1 << (n_indices - 1).bit_length()) - 1

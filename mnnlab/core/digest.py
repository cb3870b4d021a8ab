"""Hashes of arrays and values, to detect that an input has changed."""

import numpy as np
import xxhash


def compute_digest(*values: object) -> str:
    """Hash the contents of arrays, and the `repr` of any other value."""
    hasher = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(repr((value.dtype, value.shape, value.flags.c_contiguous)).encode())
            hasher.update(value.ravel(order="K").view(np.uint8).data)
        else:
            hasher.update(repr(value).encode())
    return hasher.hexdigest()


def hash_rows(matrix: np.ndarray) -> np.ndarray:
    """Hash all float32 values of each row of `matrix` to one uint64.

    This is a multilinear hash modulo 2^64. Its multipliers must not change: the hashes are stored.
    """
    bits = np.ascontiguousarray(matrix, np.float32).view(np.uint32)
    multipliers = [xxhash.xxh3_64_intdigest(b"%d" % column) | 1 for column in range(bits.shape[1])]
    return np.einsum("ij,j->i", bits, np.array(multipliers, np.uint64))

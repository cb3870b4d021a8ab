"""Random seeds, and random samples by integer group code."""

import numpy as np

from mnnlab.errors import InputError


def sample_groups(codes: np.ndarray, quotas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample at most `quotas[code]` rows of each code. Return ascending row indices."""
    sizes = np.bincount(codes, minlength=len(quotas))
    if (sizes <= quotas).all():
        return np.arange(len(codes))
    narrow_codes = codes.astype(np.min_scalar_type(len(sizes)))  # lets NumPy use a radix sort
    rows_by_group = np.split(np.argsort(narrow_codes, kind="stable"), np.cumsum(sizes)[:-1])
    samples = [
        rng.choice(rows, min(len(rows), int(quota)), replace=False)
        for rows, quota in zip(rows_by_group, quotas, strict=True)
    ]
    return np.sort(np.concatenate(samples))


def sample_stratified(
    codes: np.ndarray, size: int, min_per_group: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample about `size` rows in proportion to the groups, but at least `min_per_group` of each.

    A smaller group is included whole. Returns ascending row indices.
    """
    proportions = np.bincount(codes) / len(codes)
    return sample_groups(codes, np.maximum(np.ceil(proportions * size), min_per_group), rng)


def resolve_seed(rng: int | np.random.Generator | None) -> int:
    """Validate an integer `rng`, or draw a seed from a generator or, for `None`, from entropy."""
    if rng is None or isinstance(rng, np.random.Generator):
        return int(np.random.default_rng(rng).integers(2**31))
    if not isinstance(rng, int | np.integer) or not 0 <= rng < 2**31:
        raise InputError(f"rng={rng!r} is not a seed. Use an integer from 0 to 2**31 - 1.")
    return int(rng)

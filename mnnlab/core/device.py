"""Device selection, conversion between arrays and tensors, and row blocks of bounded size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike

from mnnlab.errors import InputError

_CPU_BLOCK_ELEMENTS = 2**21  # fits the CPU cache
_GPU_BLOCK_ELEMENTS = 2**27  # saturates a GPU

# glibc calls mmap and munmap for every allocation larger than any freed so far, up to 32 MiB.
# Freeing this array raises that threshold, so temporary tensors reuse heap memory. This saves up
# to a fifth of the run time.
np.empty(31 * 2**20, np.uint8)


def resolve_device(name: str | torch.device) -> torch.device:
    """Validate the device `name`. `"auto"` selects a usable CUDA GPU, or else the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and _has_kernels() else "cpu")
    device_type, _, index = str(name).partition(":")
    if device_type not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"device={name!r} is not supported. Use 'auto', 'cpu' or 'cuda'.")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device={name!r}, but torch detects no such GPU. Use device='auto'.")
    return torch.device(name)


def _has_kernels() -> bool:
    """Run one CUDA kernel: `is_available()` is also true for GPUs that the build lacks code for."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about the unsupported architecture
            return bool(torch.ones(1, device="cuda").add_(1).item())
    except RuntimeError:
        return False


def get_free_gpu_memory(device: torch.device) -> int:
    """Return the free bytes on `device`, including those cached by torch's allocator."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + cached_bytes


def to_float_tensor(array: ArrayLike, device: torch.device) -> torch.Tensor:
    """Convert `array` to a float32 tensor. It may share memory, so do not modify it in place."""
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"])).to(device)


def to_index_tensor(array: ArrayLike, device: torch.device) -> torch.Tensor:
    """Convert `array` to an int64 tensor. It may share memory, so do not modify it in place."""
    return torch.from_numpy(np.require(array, np.int64, ["C", "W"])).to(device)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Convert `tensor`, on any device, to an array that may share its memory."""
    return tensor.detach().cpu().numpy()


@contextmanager
def seed_torch(rng: np.random.Generator, device: torch.device) -> Iterator[None]:
    """Seed torch from `rng`, and restore the previous random state on exit."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(int(rng.integers(2**63)))
        yield


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Run matrix products in bfloat16 if `device` supports it. For network training only."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16)


def make_row_slices(
    n_rows: int, n_columns: int, device: torch.device, min_rows: int = 64
) -> list[slice]:
    """Split `n_rows` into slices, sized for a temporary matrix of `n_columns` on `device`."""
    max_elements = _CPU_BLOCK_ELEMENTS if device.type == "cpu" else _GPU_BLOCK_ELEMENTS
    step = max(min_rows, max_elements // max(n_columns, 1))
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]


def iter_row_copies(values: torch.Tensor, rows: torch.Tensor | None) -> Iterator[torch.Tensor]:
    """Yield writable copies of `values[rows]` in blocks. `None` selects all rows."""
    n_rows = len(values if rows is None else rows)
    for block in make_row_slices(n_rows, values.shape[1], values.device):
        yield values[block].clone() if rows is None else values.index_select(0, rows[block])

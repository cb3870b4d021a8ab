"""Validation of a run's size against its method's limits and memory, before any work starts."""

from contextlib import suppress

import torch

from mnnlab.core.device import get_free_gpu_memory, resolve_device
from mnnlab.data.memory import GIB, get_available_memory
from mnnlab.errors import LimitError, MnnlabError, format_names
from mnnlab.methods.registry import METHODS, Method, Options

# A method that declares more holds dense matrices of genes, so its memory scales with `n_genes`.
_MAX_SPARSE_BYTES_PER_CELL = 10_000
_GPU_WORKSPACE_BYTES = 2 * GIB


def estimate_peak_memory(
    method: Method, options: Options, n_cells: int, n_genes: int, n_batches: int = 2
) -> float:
    """Estimate the peak bytes of a run, beyond its input."""
    n_genes = min(n_genes, options.n_genes)
    is_dense = method.bytes_per_cell > _MAX_SPARSE_BYTES_PER_CELL
    relative_width = n_genes / 2000 if is_dense else options.n_pcs / 50
    n_dense_cells = min(n_cells, getattr(options, "max_cells", 4096))
    n_bytes = n_cells * method.bytes_per_cell * relative_width
    n_bytes += 12 * n_genes**2 + 12 * n_genes * n_dense_cells
    return n_bytes + method.more_bytes(options, n_cells, n_genes, n_batches)


def select_device(
    name: str, method: Method, options: Options, n_cells: int, n_genes: int
) -> torch.device:
    """Resolve the device `name`. If the GPU is too small, "auto" gives the CPU and others raise."""
    device = resolve_device(name)
    if device.type == "cpu":
        return device
    # A third-party package runs on the CPU, so only the preprocessing uses the GPU.
    gpu_method = METHODS["uncorrected"] if method.package else method
    n_bytes = estimate_peak_memory(gpu_method, options, n_cells, n_genes) + _GPU_WORKSPACE_BYTES
    free_bytes = get_free_gpu_memory(device)
    if n_bytes <= free_bytes:
        return device
    if name == "auto":
        return torch.device("cpu")
    raise LimitError(
        f"The method {method.name!r} needs about {n_bytes / GIB:.1f} GiB of GPU memory for "
        f"{n_cells:,} cells, but {free_bytes / GIB:.1f} GiB is free. Use device='auto' or 'cpu'.",
        parameter="device",
    )


def check_limits(
    method: Method, options: Options, n_cells: int, n_genes: int, n_batches: int
) -> None:
    """Raise `LimitError` if the run exceeds a limit, and name the methods that would not."""
    available_bytes = get_available_memory()

    def find_exceeded_limit(method: Method, options: Options) -> str | None:
        if n_cells > method.most_cells:
            return f"takes up to {method.most_cells:,} cells, and this data has {n_cells:,}"
        if n_batches > method.most_batches:
            return f"takes up to {method.most_batches:,} batches, and this data has {n_batches:,}"
        n_bytes = estimate_peak_memory(method, options, n_cells, n_genes, n_batches)
        if n_bytes > available_bytes:
            return (
                f"needs about {n_bytes / GIB:.1f} GiB of memory for {n_cells:,} cells, "
                f"but {available_bytes / GIB:.1f} GiB is available"
            )
        return None

    exceeded_limit = find_exceeded_limit(method, options)
    if exceeded_limit is None:
        return
    alternatives = []
    for name in METHODS:
        with suppress(MnnlabError):  # a third-party method may fail to import
            candidate = METHODS[name]
            is_usable = name != "uncorrected" and candidate.installed
            if is_usable and find_exceeded_limit(candidate, candidate.parse_options({})) is None:
                alternatives.append(name)
    if alternatives:
        remedy = f"Methods that can run it: {format_names(alternatives)}."
    else:
        remedy = (
            "No method would fit. Free some memory, or leave the counts on disk with "
            "mnnlab.read(path, backed=True) and use 'mnnet'."
        )
    raise LimitError(f"The method {method.name!r} {exceeded_limit}. {remedy}")

"""Read large HDF5 datasets on several threads.

h5py holds a global lock, so it reads and decompresses on one core. Here it only lists the byte
ranges of a dataset. Each thread reads some of them from the file, and libdeflate decompresses
them in about a third of zlib's time.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import deflate
import h5py
import numpy as np

_BYTES_PER_TASK = 2**21
_MAX_THREADS = 8
_GZIP_FILTERS = [h5py.h5z.FILTER_DEFLATE]
_SHUFFLED_GZIP_FILTERS = [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]


class _Chunk(NamedTuple):
    """A range of bytes in the file, and the index of its first value in the dataset."""

    start: int
    byte_offset: int
    n_bytes: int


def read_vector(dataset: h5py.Dataset) -> np.ndarray:
    """Return `dataset[()]`. h5py reads it if it is small, or has an uncommon layout or filter."""
    if dataset.nbytes <= _BYTES_PER_TASK or not _has_plain_layout(dataset):
        return dataset[()]
    item_size = dataset.dtype.itemsize
    chunk_length = dataset.chunks[0] if dataset.chunks else _BYTES_PER_TASK // item_size
    chunks = _list_chunks(dataset, chunk_length)
    if [chunk.start for chunk in chunks] != list(range(0, len(dataset), chunk_length)):
        return dataset[()]

    values = np.empty(len(dataset), dataset.dtype)
    value_bytes = values.view(np.uint8).reshape(-1, item_size)
    path = Path(dataset.file.filename)
    is_compressed = dataset.compression is not None
    is_shuffled = dataset.shuffle

    def read_chunks(task_chunks: tuple[_Chunk, ...]) -> None:
        with path.open("rb") as file:
            for chunk in task_chunks:
                target = value_bytes[chunk.start : chunk.start + chunk_length]
                file.seek(chunk.byte_offset)
                if is_compressed:
                    _decompress_into(target, file.read(chunk.n_bytes), chunk_length, is_shuffled)
                elif file.readinto(target.data) != target.size:
                    raise OSError("the file is truncated")

    chunks_per_task = max(1, _BYTES_PER_TASK // (chunk_length * item_size))
    # `map_parallel` would import torch, which takes longer than reading most files.
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
        list(pool.map(read_chunks, batched(chunks, chunks_per_task, strict=False)))
    return values


def _has_plain_layout(dataset: h5py.Dataset) -> bool:
    """Return whether `dataset` is a vector of NumPy numbers, stored as they are or with gzip."""
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    return (
        dataset.ndim == 1
        and dataset.dtype.kind in "iuf"
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        and filters in ([], _GZIP_FILTERS, _SHUFFLED_GZIP_FILTERS)
        and dataset.file.userblock_size == 0  # HDF5 versions disagree on whether offsets count it
    )


def _list_chunks(dataset: h5py.Dataset, chunk_length: int) -> list[_Chunk]:
    """List the chunks in order, without those that were never written or that skip a filter."""
    if dataset.chunks:
        stored_chunks: list[h5py.h5d.StoreInfo] = []
        dataset.id.chunk_iter(stored_chunks.append)
        return sorted(
            _Chunk(chunk.chunk_offset[0], chunk.byte_offset, chunk.size)
            for chunk in stored_chunks
            if not chunk.filter_mask
        )
    byte_offset = dataset.id.get_offset()
    if byte_offset is None:  # virtual, external or never written
        return []
    item_size = dataset.dtype.itemsize
    return [
        _Chunk(start, byte_offset + start * item_size, chunk_length * item_size)
        for start in range(0, len(dataset), chunk_length)
    ]


def _decompress_into(
    target: np.ndarray, compressed: bytes, chunk_length: int, is_shuffled: bool
) -> None:
    """Fill `target`, the bytes of shape `(n_values, item_size)` of one chunk's first values."""
    n_values, item_size = target.shape
    decompressed = deflate.zlib_decompress(compressed, chunk_length * item_size)
    chunk_bytes = np.frombuffer(decompressed, np.uint8)
    if not is_shuffled:
        target[:] = chunk_bytes.reshape(chunk_length, item_size)[:n_values]
        return
    # One long copy for each byte of a value is several times as fast as copying the transpose.
    for byte_index, plane in enumerate(chunk_bytes.reshape(item_size, chunk_length)):
        target[:, byte_index] = plane[:n_values]

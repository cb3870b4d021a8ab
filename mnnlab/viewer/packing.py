"""Compression of arrays into JSON values, which `assets/unpack.js` decodes."""

import base64
import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from mnnlab.core.parallel import map_parallel
from mnnlab.errors import InputError

type Packed = dict[str, Any]

_VALUES_PER_BLOCK = 2**16  # a browser decodes this many in a few milliseconds
_SIZE_MARGIN = 0.97


def serialize_json(value: Any) -> str:
    """Serialize `value` as ASCII text that cannot close the script element that contains it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def measure_size(value: Any) -> int:
    """Return the number of bytes that `value` adds to the page."""
    return len(serialize_json(value))


def pack_strings(strings: list[str]) -> str:
    return _compress_bytes(json.dumps(strings).encode(), zlib.Z_DEFAULT_STRATEGY)


def pack_integers(values: np.ndarray) -> Packed:
    """Pack integers as byte planes, so that their mostly constant high bytes take no space."""
    offset = int(values.min(initial=0))
    dtype = np.min_scalar_type(int(values.max(initial=0)) - offset).newbyteorder("<")
    unsigned = (values - offset if offset else values).astype(dtype).ravel()
    planes = unsigned.view(np.uint8).reshape(-1, dtype.itemsize).T
    # The planes have no repeated strings, so run-length coding is as small as LZ77 and faster.
    compressed_planes = [_compress_bytes(plane.tobytes(), zlib.Z_RLE) for plane in planes]
    return {"offset": offset, "planes": compressed_planes}


def pack_floats(values: np.ndarray, decimals: int) -> Packed:
    """Pack floats that are rounded to `decimals`. Values that are not finite become NaN."""
    is_finite = np.isfinite(values)
    rounded = np.rint(values.astype(float) * 10.0**decimals)
    missing_code = int(rounded.min(where=is_finite, initial=0)) - 1
    codes = np.where(is_finite, rounded, missing_code).astype(np.int64)
    return pack_integers(codes) | {"decimals": decimals, "missingCode": missing_code}


def pack_gene_blocks(n_genes: int, n_values: int, pack_block: Callable[[slice], Packed]) -> Packed:
    """Pack `n_values` in blocks of consecutive genes, so that one gene decodes quickly."""
    block_size = max(1, _VALUES_PER_BLOCK * n_genes // max(n_values, 1))
    blocks = [slice(start, start + block_size) for start in range(0, n_genes, block_size)]
    return {"genesPerBlock": block_size, "blocks": list(map_parallel(pack_block, blocks))}


def pack_within_size(pack_items: Callable[[int], Packed], n_items: int, max_bytes: float) -> Packed:
    """Call `pack_items` with `n_items`, and then with fewer until its result fits `max_bytes`."""
    while True:
        packed = pack_items(n_items)
        size = measure_size(packed)
        if size <= max_bytes:
            return packed
        if n_items <= 1:
            raise InputError(
                "`max_megabytes` is too small for this many genes, groups and tests. Raise it.",
                parameter="max_megabytes",
            )
        n_items = max(1, int(n_items * _SIZE_MARGIN * max_bytes / size))


def _compress_bytes(data: bytes, strategy: int) -> str:
    compressor = zlib.compressobj(level=3, strategy=strategy)
    return base64.b64encode(compressor.compress(data) + compressor.flush()).decode()

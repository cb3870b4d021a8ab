"""File ownership by content: mnnlab deletes a report's file only if its digest is unchanged."""

import hashlib
from collections.abc import Mapping
from itertools import count
from os.path import lexists
from pathlib import Path

import xxhash

from mnnlab.errors import warn

KEPT_DIRECTORY = "kept"


def compute_file_digest(path: Path) -> str:
    """Compute the hexadecimal XXH3 digest of the content of `path`."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def move_aside_if_modified(directory: Path, name: str, digests: Mapping[str, str]) -> None:
    """Move `directory / name` into `KEPT_DIRECTORY`, unless its digest is `digests[name]`.

    Versions up to 0.6.1 recorded no digests. Their files may have been edited, so all are kept.
    """
    path = directory / name
    if not lexists(path) or (path.is_file() and compute_file_digest(path) == digests.get(name)):
        return
    is_edited = name in digests
    stem, dot, extension = path.name.partition(".")
    stem += "-edited" if is_edited else "-earlier"
    stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    targets = (directory / KEPT_DIRECTORY / f"{stem}{dot}{extension}" for stem in stems)
    target = next(target for target in targets if not lexists(target))
    target.parent.mkdir(exist_ok=True)
    path.rename(target)
    if is_edited:
        warn(f"{name} was edited after mnnlab wrote it, so it was moved to {target}.")

"""Input paths, and the names that they give to batches and data sets."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from mnnlab.errors import InputError, build_unknown_name_error

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

FILE_SUFFIX_PATTERN = re.compile(
    r"(\.counts?)?\.(h5ad|zarr|h5|loom|rds|csv|tsv|txt|tab|xlsx|mtx)(\.gz)?$", re.IGNORECASE
)


def resolve_paths(requested_paths: Paths) -> list[Path]:
    """Convert one path or several to a list, and check that they exist and are distinct."""
    items: Sequence[Any] = (
        requested_paths if isinstance(requested_paths, list | tuple) else [requested_paths]
    )
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError(
            f"Expected a file's path, or a list of them, but got {requested_paths!r:.80}."
        )
    paths = [Path(item).expanduser() for item in items]
    for path in paths:
        if not path.exists():
            siblings = path.parent.iterdir() if path.parent.is_dir() else []
            raise build_unknown_name_error("file", str(path), map(str, siblings))
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("The same file is listed twice. List each once.")
    return paths


def expand_paths(patterns: Paths, base: Path = Path()) -> list[Path]:
    """Expand glob patterns, which Windows shells pass through, and apply `resolve_paths`.

    Relative paths start at `base`. A path that exists is never treated as a pattern.
    """
    items: Sequence[Any] = patterns if isinstance(patterns, list | tuple) else [patterns]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return resolve_paths(patterns)
    paths = []
    for pattern in (Path(item).expanduser() for item in items):
        if (base / pattern).exists() or not re.search(r"[*?[]", str(pattern)):
            paths.append(base / pattern)
        # Path.glob takes no absolute pattern, and unlike a shell it matches hidden files.
        elif matches := glob.glob(str(pattern), root_dir=base, recursive=True):  # noqa: PTH207
            paths += [base / match for match in sorted(matches)]
        else:
            raise InputError(f"No file matches the pattern {str(pattern)!r} in {base.absolute()}.")
    return resolve_paths(paths)


def is_store(path: Path) -> bool:
    """Return whether `path` is an `.h5ad` file or zarr store, which can be opened backed."""
    return is_zarr(path) or path.suffix.lower() == ".h5ad"


def is_zarr(path: Path) -> bool:
    return any((path / name).exists() for name in ("zarr.json", ".zgroup"))


def derive_unique_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by its stem. Equal stems are prefixed with the directory that differs."""
    absolute_paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    stems = [FILE_SUFFIX_PATTERN.sub("", path.name) or path.name for path in absolute_paths]
    names = list(stems)
    for repeated_stem in {stem for stem in stems if stems.count(stem) > 1}:
        indices = [index for index, stem in enumerate(stems) if stem == repeated_stem]
        common_path = os.path.commonpath([absolute_paths[index] for index in indices])
        branches = [absolute_paths[index].relative_to(common_path).parts for index in indices]
        has_unique_roots = len({branch[0] for branch in branches}) == len(branches)
        for index, branch in zip(indices, branches, strict=True):
            if has_unique_roots and len(branch) > 1:
                names[index] = f"{branch[0]}-{repeated_stem}"
            else:
                names[index] = "-".join(branch)
    return names


def is_library_name(source: object) -> bool:
    """Return whether `source` looks like the name of an Enrichr library rather than a file."""
    return re.fullmatch(r"[\w-]+", str(source), re.ASCII) is not None


def find_unused_path(path: Path) -> Path:
    """Return `path` if nothing exists there, or else its first unused numbered variant."""
    return next(variant for variant in iter_numbered_paths(path) if not os.path.lexists(variant))


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then its variants with "-2", "-3" and so on before the extension."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}-{number}")

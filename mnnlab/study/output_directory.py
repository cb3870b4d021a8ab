"""The layout and records of an output directory. Files that mnnlab did not write are preserved.

The layout is `<out>/<data set>/<report>/`. Both lower levels have an owner and a status record.
"""

import json
import re
from pathlib import Path
from typing import Any

from mnnlab.core.digest import compute_digest
from mnnlab.errors import InputError
from mnnlab.io.atomic import write_text
from mnnlab.io.temporary_files import remove_all_temporary_files, remove_path
from mnnlab.version import FORMAT_VERSION

INDEX_FILE = "index.html"
STATUS_FILE = "status.json"
LATEST_FILE = ".mnnlab-latest.json"  # the reports that the latest command requested
OWNER_FILE = ".mnnlab.json"  # the name and identity of the data set or report
SHARED_DIRECTORY = ".mnnlab-shared"  # converted input and cache of one data set's reports
DRAFT_DIRECTORY = ".mnnlab-draft"  # outputs of a running notebook
_GENERATOR_TAG = b'<meta name="generator" content="mnnlab">'


def _make_slug(name: str) -> str:
    """Convert `name` to a portable directory name, with a hash suffix if that changes it."""
    slug = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:60]
    return slug if slug == name else f"{slug or 'data'}-{compute_digest(name)[:6]}"


def create_output_directory(directory: Path) -> None:
    """Create `directory`, or raise `InputError` if it is a file or has a foreign index page."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Set `out` to a directory.")
    index_path = directory / INDEX_FILE
    if index_path.exists() and _GENERATOR_TAG not in index_path.read_bytes():
        raise InputError(
            f"{directory} has an {INDEX_FILE} that is not mnnlab's. Set `out` to another directory."
        )
    directory.mkdir(parents=True, exist_ok=True)


def reserve_directory(parent: Path, name: str, identity: str) -> Path:
    """Return the directory in `parent` that `identity` owns, creating it if necessary.

    It is named after `name`, with a suffix if the user or another identity has that name.
    """
    slug = _make_slug(name)
    for directory in (parent / slug, parent / f"{slug}-{identity[:8]}"):
        owner_path = directory / OWNER_FILE
        remove_all_temporary_files(directory)
        if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
            write_record(owner_path, {"name": name, "identity": identity})
        if directory.is_dir() and read_record(owner_path).get("identity") == identity:
            return directory
    raise InputError(
        f"{directory} contains files that are not this report's. Set `out` to another directory."
    )


def release_unused_directory(directory: Path) -> None:
    """Remove a reserved `directory` if it contains only its owner record."""
    if [path.name for path in directory.iterdir()] == [OWNER_FILE]:
        (directory / OWNER_FILE).unlink()
        directory.rmdir()


def find_owner_files(output_directory: Path) -> list[Path]:
    """Find the owner records of all data sets and reports in `output_directory`."""
    return [*output_directory.glob(f"*/{OWNER_FILE}"), *output_directory.glob(f"*/*/{OWNER_FILE}")]


def remove_staging_files(output_directory: Path) -> None:
    """Remove what killed runs staged for any report in `output_directory`, which must be locked."""
    remove_all_temporary_files(output_directory)
    for owner_path in find_owner_files(output_directory):
        remove_all_temporary_files(owner_path.parent)
        remove_path(owner_path.with_name(SHARED_DIRECTORY))
        remove_path(owner_path.with_name(DRAFT_DIRECTORY))


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write `record` atomically as JSON, with the format version."""
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1))


def read_record(path: Path) -> dict[str, Any]:
    """Read the JSON record at `path`, or return an empty dict if it does not exist."""
    record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer mnnlab. Upgrade, or set `out` to another directory."
        )
    return record


def get_failure_reason(status: dict[str, Any]) -> str | None:
    """Return why the last execution in the record `status` failed, or `None` if it did not."""
    return status.get("reason") or status.get("rerun_failed")

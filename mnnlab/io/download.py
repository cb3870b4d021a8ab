"""Files that are downloaded once, and kept in the user's cache directory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mnnlab.errors import MnnlabError


def download_file(url: str, name: str, validate: Callable[[Path], object]) -> Path:
    """Return the cached file `name`, downloading it if absent. `MNNLAB_CACHE` moves the cache.

    `validate` gets the temporary file and raises if it is unusable, as an error page is. Only a
    valid download enters the cache, so no caller ever has to delete a file.
    """
    import pooch
    from pooch.downloaders import choose_downloader

    def download_and_validate(url: str, temporary_path: str, registry: Any) -> None:
        choose_downloader(url)(url, temporary_path, registry)
        validate(Path(temporary_path))

    cache = pooch.create(pooch.os_cache("mnnlab"), base_url="", env="MNNLAB_CACHE").abspath
    try:
        return Path(pooch.retrieve(url, None, name, cache, downloader=download_and_validate))
    except (OSError, EOFError) as error:
        raise MnnlabError(
            f"Could not download {url} ({type(error).__name__}). Check the connection, or fetch "
            f"it yourself and save it as {Path(cache) / name}."
        ) from error

"""Exceptions and warnings. Every message names the cause and the remedy."""

import errno
import functools
import re
import warnings
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path

_MAX_LISTED_NAMES = 12
# torch, C++, HDF5, threading and the dynamic loader have no exception type for a failed allocation.
_FAILED_ALLOCATION = re.compile(
    "can('|no)t allocate|out of memory|bad_alloc|allocation failed|start new thread|map segment"
)


class MnnlabError(Exception):
    """Base class of every error whose message is written for the user.

    Parameters
    ----------
    *args
        The message.
    parameter
        Name of the argument whose value caused the error, if there is one. It is also an attribute.
    """

    def __init__(self, *args: object, parameter: str | None = None) -> None:
        super().__init__(*args)
        self.parameter = parameter


class InputError(MnnlabError, ValueError):
    """The data or a parameter is invalid."""


class LimitError(MnnlabError):
    """The input exceeds a stated limit, or the computation would not fit in memory."""


class MissingPackageError(MnnlabError, ImportError):
    """A method requires a package that is not installed."""


class ReportError(MnnlabError):
    """One or more report notebooks failed."""


class MnnlabWarning(UserWarning):
    """The call finished, but its result differs from what was requested."""


def warn(message: str) -> None:
    """Emit a `MnnlabWarning`, attributed to the first stack frame outside mnnlab."""
    warnings.warn(message, MnnlabWarning, 2, skip_file_prefixes=(str(Path(__file__).parent),))


def format_names(names: Iterable[object], max_count: int = _MAX_LISTED_NAMES) -> str:
    """Quote the first `max_count` of `names`, and count the rest."""
    quoted = [repr(str(name)) for name in names]
    suffix = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def build_unknown_name_error(
    description: str, name: object, valid_names: Iterable[object]
) -> InputError:
    """Build the error for a `name` that is not in `valid_names`, with its closest matches."""
    by_casefold = {str(valid).casefold(): str(valid) for valid in valid_names}
    close_matches = get_close_matches(str(name).casefold(), by_casefold)
    if close_matches:
        remedy = f"Did you mean {format_names(by_casefold[match] for match in close_matches)}?"
    elif by_casefold:
        remedy = f"Choose from {format_names(by_casefold.values(), max_count=20)}."
    else:
        remedy = "There are none to choose from."
    return InputError(f"There is no {description} {name!r}. {remedy}")


def translate_memory_errors[**Parameters, Output](
    function: Callable[Parameters, Output],
) -> Callable[Parameters, Output]:
    """Decorate a public call so that a failed allocation raises `LimitError`.

    Memory estimates miss some allocations, and each library reports a failure in its own way.
    """

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Output:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise LimitError(
                f"{function.__name__} ran out of memory. Allow it more, use fewer cells, or leave "
                "the counts on disk with mnnlab.read(path, backed=True)."
            ) from error

    return call_function


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    is_native = isinstance(error, RuntimeError | OSError | ImportError)
    return is_native and _FAILED_ALLOCATION.search(str(error)) is not None

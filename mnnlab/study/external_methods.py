"""Make integration methods from outside mnnlab available in report kernels."""

import inspect
import sys
from contextlib import suppress

from mnnlab.methods.registry import METHODS
from mnnlab.schema import PRECOMPUTED_PREFIX


def get_external_source(name: str) -> str:
    """Return the source code of the method `name`, or `""` if it is built in or has none.

    It is part of a report's input digest, so that editing the method makes the report stale.
    """
    if not _is_external(name):
        return ""
    function = METHODS[name].run
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(function)
        if function.__module__ != "__main__":
            source = inspect.getsource(sys.modules[function.__module__])
    return source


def make_registration_code(name: str) -> str:
    """Return code that registers the method `name` in a kernel, or `""` if none is needed."""
    if not _is_external(name) or name in METHODS.modules:  # a kernel finds entry points itself
        return ""
    import cloudpickle

    pickled_method = cloudpickle.dumps(METHODS[name])
    return (
        "import mnnlab, pickle, sys\n"
        f"sys.path += {sys.path!r}\n"
        f"mnnlab.METHODS.loaded_methods[{name!r}] = pickle.loads({pickled_method!r})\n"
    )


def _is_external(name: str) -> bool:
    if name.startswith(PRECOMPUTED_PREFIX):
        return False
    return not METHODS[name].run.__module__.startswith("mnnlab.")

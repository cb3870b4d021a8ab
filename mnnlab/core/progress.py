"""Progress reporting for long loops, to a tqdm bar or to a callback."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

type Listener = Callable[[str, int, int], None]

_DISPLAY_DELAY_SECONDS = 1.0
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Callable[[str, int, int], None]) -> Iterator[None]:
    """Send progress to a callback instead of showing progress bars, within a `with` block.

    Parameters
    ----------
    listener
        Called as `listener(description, done, total)` before each step of a long loop, with the
        loop's name, its number of completed steps and its total number of steps. It may be called
        from worker threads. An exception that it raises cancels the computation and propagates to
        the caller.

    Returns
    -------
    A context manager that restores the previous listener, if any, on exit.

    Examples
    --------
    >>> def print_progress(description, done, total):
    ...     print(f"{description}: {done}/{total}")
    >>> with mnnlab.listening(print_progress):
    ...     mnnlab.integrate(adata, batch_key="batch")
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track_progress[Item](
    items: Collection[Item], description: str, unit: Callable[[Item], str] | None = None
) -> Iterator[Item]:
    """Yield `items`, and report progress to the current listener or else on a bar.

    Pass `unit` for a few long-running items: the bar then appears at once, shows `unit(item)` and
    remains afterwards. Otherwise it appears only if the loop is slow.
    """
    listener = _listener.get()
    is_bar_enabled = not os.environ.get("TQDM_DISABLE")
    # tqdm's `delay` option would still create a notebook widget for each short loop.
    display_time = time.monotonic() + _DISPLAY_DELAY_SECONDS
    bar = None
    try:
        for n_done, item in enumerate(items):
            if listener is not None:
                listener(description, n_done, len(items))
            elif is_bar_enabled and bar is None and (unit or time.monotonic() > display_time):
                bar = _get_bar_class()(
                    desc=description,
                    total=len(items),
                    initial=n_done,
                    leave=bool(unit),
                    # None limits a bar to terminals and notebooks: inner loops would flood a log.
                    disable=False if unit else None,
                )
            if bar is not None and unit:
                bar.set_postfix_str(unit(item))
            yield item
            if bar is not None:
                bar.update()
    finally:
        if bar is not None:
            bar.close()


@cache
def _get_bar_class() -> Any:
    """Subclass tqdm with a thread lock. Its default lock leaks shared memory if a run is killed."""
    from tqdm.auto import tqdm

    class ProgressBar(tqdm):
        pass

    ProgressBar.set_lock(threading.RLock())
    return ProgressBar

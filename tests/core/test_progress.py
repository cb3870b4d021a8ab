import io
import sys

import pytest

from mnnlab.core import progress


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("delay_seconds", "expects_bar"), [(60, False), (-1, True)])
def test_track_progress_shows_bar_only_after_delay(delay_seconds, expects_bar, monkeypatch):
    terminal = FakeTerminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", delay_seconds)
    assert list(progress.track_progress("abc", "Letters")) == ["a", "b", "c"]
    assert ("Letters" in terminal.getvalue()) == expects_bar


def test_listening_reports_each_step():
    calls = []
    with progress.listening(lambda *arguments: calls.append(arguments)):
        list(progress.track_progress("ab", "Letters"))
    assert calls == [("Letters", 0, 2), ("Letters", 1, 2)]

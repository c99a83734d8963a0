import io
import sys
import time

import pytest

from nbops.runtime import progress


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    screen = io.StringIO()
    screen.isatty = lambda: True
    return screen


def test_a_long_wait_shows_how_far_it_is_and_then_wipes_the_line(screen, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen)
    with progress.compiling(5) as shown, progress.compiling():
        shown.done, deadline = 2, time.monotonic() + 30
        while "kernel 3 of 5" not in screen.getvalue():
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert "a kernel" not in screen.getvalue()
    assert screen.getvalue().endswith(" \r")


@pytest.mark.parametrize("is_terminal, quiet_seconds", [(False, 0), (True, 600)])
def test_a_log_and_a_short_wait_get_nothing(screen, monkeypatch, is_terminal, quiet_seconds):
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    with progress.compiling():
        time.sleep(0.02)
    assert not screen.getvalue()

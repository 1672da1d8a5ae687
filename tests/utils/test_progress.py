import logging
import sys
from itertools import count
from types import SimpleNamespace

import pytest

from heedmap.utils import progress


@pytest.fixture(autouse=True)
def advance_clock_five_seconds_per_item(monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(0, 5).__next__))


def test_show_progress_writes_plain_lines_to_a_log_file(capsys):
    assert list(progress.show_progress(range(10), "Encoding", total=10)) == list(range(10))
    assert capsys.readouterr().err == (
        "Encoding:  40% 4/10 [00:20<00:30,  5.00s/case]\n"
        "Encoding:  80% 8/10 [00:40<00:10,  5.00s/case]\n"
    )


@pytest.mark.parametrize("is_terminal", [False, True])
def test_show_progress_is_silent_above_info_level(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress.suppress_logging(progress.log, logging.WARNING):
        assert list(progress.show_progress(range(10), "Encoding", total=10)) == list(range(10))
    assert capsys.readouterr().err == ""

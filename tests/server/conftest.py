import tempfile

import pytest

from tests.report.conftest import page as page


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """An empty directory that `tempfile` uses for the duration of the test."""
    directory = tmp_path / "tmp"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory

"""In every format, a case that fails leaves no file and does not affect the other cases."""

import errno
import importlib
from pkgutil import resolve_name

import pandas as pd
import pytest

from heedmap import export
from heedmap.exports import EXPORT_FORMATS
from heedmap.results.store import StoredResults
from heedmap.utils.errors import CaseError
from heedmap.utils.files import RECORD_FILENAME
from tests.exports.format_samples import (
    SAMPLES,
    create_features_without_coordinates,
    write_results,
)

pytestmark = pytest.mark.parametrize("format_name", EXPORT_FORMATS)


def write_three_cases(directory, format_name, create_middle_case=None):
    create_case = SAMPLES[format_name].create_case
    factories = {"a": create_case, "b": create_middle_case or create_case, "c": create_case}
    return write_results(directory, factories)


def patch_writer_to_raise(monkeypatch, format_name, error):
    """Raise `error` after the writer has written the files of case "b"."""
    name = f"heedmap.exports.{EXPORT_FORMATS[format_name].writer}"
    write_case = resolve_name(name)

    def write_and_fail(case, output_directory):
        paths = write_case(case, output_directory)
        if case.case == "b":
            raise error
        return paths

    module_name, function_name = name.split(":")
    monkeypatch.setattr(importlib.import_module(module_name), function_name, write_and_fail)


def get_only_failure_reason(exported):
    """Check that the output has only the cases "a" and "c", and return the reason for "b"."""
    names = {path.name for path in exported.folder.iterdir()} - {RECORD_FILENAME, "failed.csv"}
    assert {name.removesuffix(".geojson") for name in names} == {"a", "c"}
    assert all(path.is_file() for path in exported.files)
    ((case_id, reason),) = exported.failed
    assert pd.read_csv(exported.folder / "failed.csv")["case"].tolist() == [case_id] == ["b"]
    return reason


def test_export_continues_after_an_unsupported_case(format_name, tmp_path):
    results = write_three_cases(tmp_path, format_name, create_features_without_coordinates)
    exported = export(results, to=format_name, out=tmp_path / "out")
    assert "expected" in get_only_failure_reason(exported)


def test_export_continues_after_a_corrupt_evidence_file(format_name, tmp_path):
    results = write_three_cases(tmp_path, format_name)
    (results / StoredResults(results).evidence_files["b"]).write_bytes(b"truncated")
    reason = get_only_failure_reason(export(results, to=format_name, out=tmp_path / "out"))
    assert "corrupt" in reason
    assert str(tmp_path) not in reason


@pytest.mark.parametrize(
    ("error", "expected_reason"),
    [
        (CaseError(None, "unusable"), "unusable"),
        (KeyError("Quixote^Alonso"), "KeyError in"),
        (MemoryError(), "not enough memory"),
        (PermissionError(errno.EACCES, "", "/Quixote/1.dcm"), "1.dcm: cannot access the file"),
    ],
)
def test_export_discards_the_files_of_a_failed_case(
    format_name, error, expected_reason, tmp_path, monkeypatch
):
    results = write_three_cases(tmp_path, format_name)
    patch_writer_to_raise(monkeypatch, format_name, error)
    reason = get_only_failure_reason(export(results, to=format_name, out=tmp_path / "out"))
    assert expected_reason in reason
    assert "Quixote" not in reason


def test_export_keeps_the_previous_output_if_the_disk_is_full(format_name, tmp_path, monkeypatch):
    results = write_three_cases(tmp_path, format_name)
    expected = export(results, to=format_name, out=tmp_path / "out").files
    patch_writer_to_raise(
        monkeypatch, format_name, OSError(errno.ENOSPC, "No space left on device")
    )
    with pytest.raises(OSError, match="No space"):
        export(results, to=format_name, out=tmp_path / "out", overwrite=True)
    assert all(path.is_file() for path in expected)

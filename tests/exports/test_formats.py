"""The contract of `export --to`, checked on every registered format."""

import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import get_type_hints

import pytest

from heedmap import export
from heedmap.exports import EXPORT_FORMATS, ExportFormat, describe_formats
from heedmap.exports.case import ExportedCase
from heedmap.utils.errors import HeedmapError
from heedmap.utils.files import RECORD_FILENAME
from tests.exports.format_samples import (
    MAX_SCORES,
    SAMPLES,
    create_case_without_evidence,
    create_features_without_coordinates,
    write_results,
)


@pytest.fixture(params=EXPORT_FORMATS)
def format_name(request):
    return request.param


@pytest.fixture
def create_case(format_name):
    return SAMPLES[format_name].create_case


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_writer_has_the_common_signature(format_name):
    actual = get_type_hints(resolve_name(f"heedmap.exports.{EXPORT_FORMATS[format_name].writer}"))
    assert actual == {"case": ExportedCase, "output_directory": Path, "return": list[Path]}


def test_export_writes_only_inside_the_output_directory(format_name, create_case, tmp_path):
    case_ids = ["..", "../../../escaped", str(tmp_path / "absolute"), "..\\..\\escaped", "C:a?*"]
    findings = ("../../../../escaped", str(tmp_path / "finding"))
    results = write_results(tmp_path, dict.fromkeys(case_ids, create_case), findings)
    output_directory = tmp_path / "1/2/3/4/5/6/out"
    files_before = read_files(tmp_path)
    exported = export(results, to=format_name, out=output_directory)
    assert exported.failed == []
    assert len(set(exported.files)) == len(exported.files) >= len(case_ids)
    output_files = read_files(output_directory)
    assert read_files(tmp_path) == files_before | output_files
    metadata_files = {output_directory / RECORD_FILENAME, output_directory / "failed.csv"}
    assert {path.resolve() for path in exported.files} == output_files.keys() - metadata_files


def test_export_separates_findings_that_differ_in_a_slash(format_name, create_case, tmp_path):
    results = write_results(tmp_path, {"case": create_case}, ("a/b", "a\\b"))
    files = export(results, to=format_name, out=tmp_path / "out").files
    assert len(set(files)) == len(files)
    assert SAMPLES[format_name].read_maxima(files) == pytest.approx(MAX_SCORES, abs=0.01)


def test_export_error_names_an_unsupported_case(format_name, tmp_path):
    results = write_results(tmp_path, {"unsupported-7": create_features_without_coordinates})
    with pytest.raises(HeedmapError, match="unsupported-7: "):
        export(results, to=format_name, out=tmp_path / "out")
    assert {path.name for path in read_files(tmp_path / "out")} <= {RECORD_FILENAME, "failed.csv"}


def test_export_skips_a_case_without_evidence(format_name, create_case, tmp_path):
    results = write_results(tmp_path, {"skipped": create_case_without_evidence, "a": create_case})
    exported = export(results, to=format_name, out=tmp_path / "out")
    assert exported.failed == []
    assert {path.relative_to(exported.folder).parts[0][0] for path in exported.files} == {"a"}


def test_export_rejects_results_without_evidence(format_name, tmp_path):
    results = write_results(tmp_path, {"case": create_case_without_evidence})
    with pytest.raises(HeedmapError, match="--evidence"):
        export(results, to=format_name, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_does_not_overwrite_another_format(format_name, create_case, tmp_path):
    results = write_results(tmp_path, {"case": create_case})
    output_directory = tmp_path / "out"
    export(results, to=format_name, out=output_directory)
    expected = read_files(output_directory)
    for other_format in EXPORT_FORMATS.keys() - {format_name}:
        with pytest.raises(HeedmapError, match=rf"another kind of output \({format_name} maps\)"):
            export(results, to=other_format, out=output_directory, overwrite=True)
    assert read_files(output_directory) == expected


def test_export_lists_valid_formats_for_an_unknown_format(tmp_path):
    with pytest.raises(HeedmapError, match=f'{", ".join(EXPORT_FORMATS)}, got "unknown"'):
        export(tmp_path, to="unknown", out=tmp_path / "out")


def test_describe_formats_includes_a_new_registration(monkeypatch):
    monkeypatch.setitem(EXPORT_FORMATS, "new", ExportFormat("new:write_new", "for tests"))
    actual = describe_formats()
    assert actual.startswith("qupath for slides, nifti for volumes, dicom, png")
    assert actual.endswith(" or new for tests.")


def test_registry_imports_no_other_module():
    script = (
        "import sys, heedmap.cli; before = set(sys.modules); "
        "from heedmap.exports import describe_formats; describe_formats(); "
        "print(*sys.modules.keys() - before)"
    )
    actual = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(actual) <= {"heedmap.exports"}

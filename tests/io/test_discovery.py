import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from heedmap.io.discovery import find_cases
from heedmap.utils import limits
from heedmap.utils.errors import HeedmapError
from tests.io.builders import (
    create_phantom,
    write_image,
    write_nifti_scan,
    write_radiograph,
    write_series,
)


def find_kinds_by_id(*paths, **options):
    cases, failures = find_cases(paths, **options)
    assert not failures
    return {case.id: case.kind for case in cases}


def write_images(directory, *filenames):
    return [write_image(directory / filename) for filename in filenames]


def test_find_cases_ignores_system_files_and_accepts_irregular_names(tmp_path):
    write_images(tmp_path, "Röntgen 1.JPG", "1.2.840.png", "a/b.bmp", "._x.png", ".cache/c.png")
    write_images(tmp_path, "__MACOSX/d.png", "results/e.png")
    for name in (".DS_Store", "Thumbs.db", "README", "labels.csv", "results/.heedmap-files.json"):
        (tmp_path / name).write_text("{}")
    assert list(find_kinds_by_id(tmp_path)) == ["1.2.840", "Röntgen 1", "a/b"]
    assert list(find_kinds_by_id(tmp_path / "results")) == ["e"]


def test_find_cases_resolves_id_collisions_with_extensions(tmp_path):
    write_images(tmp_path, "a.png", "a.jpg", "a.png.bmp", "b.png", "b/1.png", "b/2.png", "b/3.png")
    cases, _ = find_cases([tmp_path])
    assert [case.id for case in cases] == ["a.jpg", "a.png", "a.png (2)", "b", "b.png"]
    assert len({case.sources[0].path for case in cases}) == 5


def test_find_cases_derives_ids_from_the_common_parent(tmp_path):
    first_path, second_path, _ = write_images(
        tmp_path, "p1/view.png", "p2/view.png", "p2/other.png"
    )
    assert list(find_kinds_by_id(second_path, first_path, first_path)) == ["p1/view", "p2/view"]
    assert list(find_kinds_by_id(first_path)) == ["view"]
    actual = find_kinds_by_id(first_path.parent, second_path.parent, second_path)
    assert list(actual) == ["p1/view", "p2/other", "p2/view"]


def test_find_cases_returns_the_same_ids_for_relative_paths(tmp_path, monkeypatch):
    write_images(tmp_path, "scans/a.png")
    monkeypatch.chdir(tmp_path / "scans")
    assert find_kinds_by_id(Path()) == find_kinds_by_id(Path("../scans")) == {"a": "image"}


@pytest.mark.parametrize(
    "name_template", ["{}.jpg", "slice_{:03}.png", "IM-0001-{:04}.jpg", "z ({}).png"]
)
def test_find_cases_stacks_numbered_images_in_numeric_order(tmp_path, name_template):
    paths = write_images(tmp_path / "049", *map(name_template.format, range(1, 13)))
    (case,), _ = find_cases([tmp_path])
    assert (case.id, case.kind, case.sources[0].files) == ("049", "volume", tuple(paths))


@pytest.mark.parametrize(
    "filenames",
    [
        ("1.png", "2.png"),
        ("frontal.png", "lateral.png", "oblique.png"),
        ("view1_frontal.jpg", "view2_frontal.jpg", "view3_frontal.jpg"),
        ("00000001_000.png", "00000001_001.png", "00000001_002.png", "00000002_000.png"),
        ("00000001_000.png", "00000002_000.png", "00000003_000.png"),
        ("1043.png", "8871.png", "20911.png"),
        ("1.png", "1.jpg", "2.png", "2.jpg"),
    ],
)
def test_find_cases_does_not_stack_other_name_patterns(tmp_path, filenames):
    write_images(tmp_path / "images_001" / "images", *filenames)
    assert list(find_kinds_by_id(tmp_path).values()) == ["image"] * len(filenames)


def test_find_cases_does_not_stack_images_of_different_sizes(tmp_path):
    for index in range(5):
        write_image(tmp_path / "normal" / f"{index}.png", np.zeros((8 + index, 8), np.uint8))
    assert set(find_kinds_by_id(tmp_path).values()) == {"image"}


def test_find_cases_creates_a_separate_case_for_an_unnumbered_image(tmp_path):
    write_images(tmp_path / "p", "1.png", "2.png", "3.png", "scout.png")
    assert find_kinds_by_id(tmp_path) == {"p": "volume", "p/scout": "image"}


def test_find_cases_stacks_the_root_directory_only_if_allowed(tmp_path):
    write_images(tmp_path / "049", "1.png", "2.png", "3.png")
    assert find_kinds_by_id(tmp_path / "049") == {"1": "image", "2": "image", "3": "image"}
    assert find_kinds_by_id(tmp_path / "049", is_root_volume_allowed=True) == {"049": "volume"}


def test_find_cases_detects_every_format_and_its_modality(tmp_path):
    write_images(tmp_path, "photo.png", "slide/preview.jpg")
    write_nifti_scan(tmp_path / "scan.nii.gz", create_phantom())
    write_series(tmp_path / "ct", create_phantom())
    write_radiograph(tmp_path / "radiograph.dcm", np.zeros((4, 4), np.uint8), Modality="CR")
    np.save(tmp_path / "bag.npy", np.ones((2, 3)))
    (tmp_path / "slide.mrxs").touch()
    cases, _ = find_cases([tmp_path])
    assert {case.id: (case.kind, case.sources[0].modality) for case in cases} == {
        "bag": ("features", None),
        "ct": ("volume", "CT"),
        "photo": ("image", None),
        "radiograph": ("image", "X-ray"),
        "scan": ("volume", None),
        "slide": ("slide", None),
    }
    cases, _ = find_cases([tmp_path], modality="mri")
    actual = {case.id: case.sources[0].modality for case in cases}
    assert (actual["scan"], actual["photo"], actual["ct"]) == ("MR", "MR", "CT")


def test_find_cases_follows_symlinks_and_skips_cycles(tmp_path):
    write_images(tmp_path, "store/a.png", "cases/b.png")
    (tmp_path / "cases" / "linked").symlink_to(tmp_path / "store")
    (tmp_path / "cases" / "cycle").symlink_to(tmp_path / "cases")
    (tmp_path / "cases" / "self").symlink_to("self")
    assert list(find_kinds_by_id(tmp_path / "cases")) == ["b", "linked/a"]


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject non-UTF-8 names")
def test_find_cases_escapes_non_utf8_filenames_in_ids(tmp_path):
    write_images(tmp_path, os.fsdecode(b"caf\xe9.png"))
    assert list(find_kinds_by_id(tmp_path)) == ["caf\\xe9"]


def test_find_cases_reports_an_explicit_file_of_unknown_format(tmp_path):
    (tmp_path / "scan.mnc").write_text("CDF")
    cases, (failure,) = find_cases([tmp_path / "scan.mnc", *write_images(tmp_path, "a.png")])
    assert [case.id for case in cases] == ["a"]
    assert failure.case == "scan.mnc" and "format" in failure.reason


def test_find_cases_rejects_empty_missing_and_oversized_inputs(tmp_path, monkeypatch):
    with pytest.raises(HeedmapError, match="no case was found"):
        find_cases([tmp_path])
    with pytest.raises(HeedmapError, match="missing: no such file"):
        find_cases([tmp_path / "missing"])
    write_images(tmp_path, "a.png", "b.png", "c.png")
    monkeypatch.setattr(limits, "MAX_CASES", 2)
    with pytest.raises(HeedmapError, match="at most 2 cases"):
        find_cases([tmp_path])


def test_find_cases_imports_no_heavy_library_for_images(tmp_path):
    write_images(tmp_path, "a.png")
    script = (
        "import sys; from heedmap.io import discovery, scans, windows;"
        "windows.choose_windows(discovery.find_cases([sys.argv[1]])[0], None);"
        "print(*{'torch', 'pydicom', 'nibabel', 'openslide', 'h5py', 'pandas'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", script, tmp_path]).strip()


def test_find_cases_discovers_the_real_datasets(data_directory):
    xray_directory = data_directory / "chest-xray"
    assert list(find_kinds_by_id(xray_directory / "images").values()) == ["image"] * 1408
    assert list(find_kinds_by_id(xray_directory).values()) == ["image"] * 1408
    assert list(find_kinds_by_id(data_directory / "head-ct" / "scans").values()) == ["volume"] * 62
    assert find_kinds_by_id(data_directory / "dicom-ct") == {"dicom-ct": "volume"}

"""The contract of every registered reader. A new reader needs an entry in `SAMPLES`."""

import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import SimpleITK

from heedmap.data.arrays import Volume
from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.masks import read_volume_mask
from heedmap.io.readers.arrays import create_array_cases
from heedmap.io.readers.features.instances import read_features
from heedmap.io.readers.volume import VolumeReader
from heedmap.io.registry import READERS, get_reader
from heedmap.io.scans import get_modality, open_scan
from heedmap.io.windows import choose_windows
from heedmap.utils.errors import CaseError, HeedmapError
from tests.io.builders import (
    create_phantom,
    stack_frames,
    write_image,
    write_nifti_scan,
    write_series,
)
from tests.io.pyramids import create_synthetic_tissue, write_pyramid

NOISE = np.random.default_rng(0).integers(0, 256, (32, 40), np.uint8)


class Sample(NamedTuple):
    """`build(stem)` creates the case `stem.name`, and returns one of its files, or its array."""

    build: Callable
    format: str
    kind: str
    instance_count: int


def write_png_sample(stem):
    return write_image(stem.with_suffix(".png"), NOISE)


def write_stack(stem):
    paths = [write_image(stem / f"{index}.png", NOISE) for index in range(4)]
    return paths[-1]


def write_slide(stem):
    return write_pyramid(stem.with_suffix(".tif"), create_synthetic_tissue(896, 896))


def write_nifti(stem):
    return write_nifti_scan(stem.with_suffix(".nii.gz"), create_phantom())


def write_nrrd(stem):
    path = stem.with_suffix(".nrrd")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(create_phantom()), path)
    return path


def write_features(stem):
    np.save(path := stem.with_suffix(".npy"), NOISE.astype(np.float32))
    return path


SAMPLES = {
    "slide": Sample(write_slide, "slide", "slide", 16),
    "picture": Sample(write_png_sample, "picture", "image", 1),
    "stack": Sample(write_stack, "stack", "volume", 4),
    "nifti": Sample(write_nifti, "nifti", "volume", 6),
    "itk": Sample(write_nrrd, "nifti", "volume", 6),
    "features": Sample(write_features, "features", "features", 32),
    "dicom": Sample(lambda stem: write_series(stem, create_phantom())[-1], "dicom", "volume", 6),
    "array": Sample(lambda stem: Volume(create_phantom()), "array", "volume", 6),
}
VOLUME_READER_NAMES = [name for name, reader in READERS.items() if isinstance(reader, VolumeReader)]


@pytest.fixture(params=READERS)
def reader_name(request):
    return request.param


def discover_samples(reader_name, directory, case_ids=("intact",)):
    """Build a sample per case ID and return (cases, failures). The "corrupt" one is truncated."""
    samples = {case_id: SAMPLES[reader_name].build(directory / case_id) for case_id in case_ids}
    if isinstance(corrupt_sample := samples.get("corrupt"), Path):
        corrupt_sample.write_bytes(
            corrupt_sample.read_bytes()[: corrupt_sample.stat().st_size // 2]
        )
    elif corrupt_sample is not None:
        samples["corrupt"] = replace(corrupt_sample, values=corrupt_sample.values.ravel())
    is_on_disk = isinstance(samples["intact"], Path)
    return find_cases([directory]) if is_on_disk else create_array_cases(samples, None)


@pytest.fixture
def case(reader_name, tmp_path):
    (case,), failures = discover_samples(reader_name, tmp_path)
    assert failures == []
    return case


def read_instances(source):
    if source.kind == "features":
        return read_features(source).features
    return stack_frames(open_scan(source, Preprocessing()))


def test_registry_has_a_sample_for_every_reader():
    assert SAMPLES.keys() == READERS.keys()


def test_reader_discovers_one_named_case(reader_name, case):
    (source,) = case.sources
    expected = SAMPLES[reader_name]
    assert (case.id, source.name) == ("intact", "intact")
    assert (source.format, source.kind) == (expected.format, expected.kind)
    assert get_reader(source) is READERS[reader_name]


def test_reader_rejects_an_unknown_file(reader_name, tmp_path):
    (path := tmp_path / "scan.unknown").write_bytes(b"x" * 200)
    assert not READERS[reader_name].can_read(path)


def test_reader_reads_every_instance(reader_name, case):
    actual = read_instances(case.sources[0])
    assert len(actual) == SAMPLES[reader_name].instance_count
    assert actual.dtype == (np.float32 if case.kind == "features" else np.uint8)
    assert np.ptp(actual) > 0


def test_reader_returns_equal_instances_after_pickling(case):
    (source,) = case.sources
    expected = read_instances(source)
    np.testing.assert_array_equal(read_instances(pickle.loads(pickle.dumps(source))), expected)
    if case.kind != "features":
        scan = open_scan(source, Preprocessing())
        actual = stack_frames(replace(scan, read_frame=pickle.loads(pickle.dumps(scan.read_frame))))
        np.testing.assert_array_equal(actual, expected)


def test_reader_fails_only_the_corrupt_case(reader_name, tmp_path):
    cases, failures = discover_samples(reader_name, tmp_path, ("corrupt", "intact"))
    for case in cases:
        try:
            read_instances(case.sources[0])
        except CaseError as error:
            failures.append(error.to_failure(case.id))
    assert "intact" in [case.id for case in cases]
    assert [failure.case for failure in failures] == ["corrupt"]
    assert "internal error in heedmap" not in failures[0].reason
    assert str(tmp_path) not in failures[0].reason


def test_reader_accepts_a_ct_window_only_with_hounsfield_units(reader_name, case):
    if READERS[reader_name].supports_hounsfield_units:
        assert get_modality(case.sources[0]) == "CT"
        assert choose_windows([case], "40/80") == ((40, 80),)
    else:
        with pytest.raises(HeedmapError, match="--window needs CT"):
            choose_windows([case], "40/80")


@pytest.mark.parametrize("reader_name", VOLUME_READER_NAMES)
def test_volume_reader_reads_a_mask(case):
    (source,) = case.sources
    geometry = open_scan(source, Preprocessing()).geometry
    actual = np.stack(list(read_volume_mask(source.path, source, geometry)))
    np.testing.assert_array_equal(actual, create_phantom() > 0)


@pytest.mark.parametrize("reader_name", ["picture"])
def test_get_reader_rejects_an_unregistered_format(case):
    with pytest.raises(CaseError, match='expected a registered format, got "minc"'):
        get_reader(replace(case.sources[0], format="minc"))


def test_registry_imports_no_heavy_library():
    libraries = {"torch", "pydicom", "nibabel", "SimpleITK", "openslide", "tifffile", "h5py"}
    libraries.add("tqdm")
    script = f"import sys, heedmap.io.registry; print(*{libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []

"""Instance, acquisition and file numbers do not change a volume whose positions all differ."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest

from heedmap.io.readers.dicom.planes import read_planes
from heedmap.io.readers.dicom.series_selection import list_series_candidates
from tests.io.builders import create_phantom, read_frames, write_series

INTERVAL_GENERATORS = {
    "even": lambda generator, count: np.full(count, 2.5),
    "two spacings": lambda generator, count: np.where(np.arange(count) < count // 2, 2.5, 7.5),
    "missing slices": lambda generator, count: generator.choice([3, 3, 3, 3, 6], count),
    "irregular": lambda generator, count: generator.uniform(0.2, 8, count),
}


@pytest.fixture
def template_plane(tmp_path):
    return read_planes(write_series(tmp_path, create_phantom(1))[0])[0]


def renumber_planes(planes, generator):
    """Assign random instance and file numbers, and random, cyclic or blockwise acquisitions."""
    indices, period = np.arange(len(planes)), generator.integers(1, 6)
    patterns = (generator.permutation(indices) % period, indices % period, indices // (2 * period))
    acquisition_numbers = generator.permutation(indices)[patterns[generator.integers(3)]]
    numbers = (generator.permutation(indices), acquisition_numbers, generator.permutation(indices))
    renumbered_planes = [
        replace(
            plane,
            instance_number=instance_number,
            phase_key=f"{acquisition_number}|",
            path=plane.path.with_name(f"{file_number}.dcm"),
        )
        for plane, instance_number, acquisition_number, file_number in zip(
            planes, *numbers, strict=True
        )
    ]
    return sorted(renumbered_planes, key=lambda plane: plane.path)


def list_volume_positions(planes):
    return [[plane.position for plane in item.planes] for item in list_series_candidates(planes)]


@pytest.mark.parametrize("spacing", INTERVAL_GENERATORS)
def test_series_candidates_are_invariant_to_numbering(template_plane, spacing):
    generator = np.random.default_rng(0)
    for _ in range(100):
        intervals = INTERVAL_GENERATORS[spacing](generator, generator.integers(2, 40))
        expected = [(0, 0, location) for location in np.cumsum(intervals).tolist()]
        planes = [replace(template_plane, position=position) for position in expected]
        assert list_volume_positions(renumber_planes(planes, generator)) == [expected]


def test_offset_phases_are_invariant_to_instance_numbers(template_plane):
    generator = np.random.default_rng(0)
    expected = [[(0, 0, 5 * index + offset) for index in range(6)] for offset in (1.5, 0, 0.5)]
    for _ in range(20):
        instance_numbers = iter(generator.permutation(18))
        planes = [
            replace(
                template_plane,
                position=position,
                instance_number=next(instance_numbers),
                phase_key=f"{acquisition_number}|",
                path=template_plane.path.with_name(f"{position}.dcm"),
            )
            for acquisition_number, positions in enumerate(expected, 9)
            for position in positions
        ]
        assert list_volume_positions(planes) == expected


def test_real_ct_is_invariant_to_numbering(tmp_path, data_directory):
    paths = sorted((data_directory / "dicom-ct").iterdir())
    (volume,) = list_series_candidates([read_planes(path)[0] for path in paths])
    generator = np.random.default_rng(0)
    for _ in range(300):
        actual = list_volume_positions(renumber_planes(volume.planes, generator))
        assert actual == [[plane.position for plane in volume.planes]]
    for index, path in enumerate(paths):
        dataset = pydicom.dcmread(path)
        dataset.InstanceNumber = index * 11 % 28 + 1
        dataset.save_as(tmp_path / f"{index * 5 % 28}.dcm")
    actual_frames = read_frames(tmp_path)
    assert len(actual_frames) == 28
    assert (actual_frames == read_frames(data_directory / "dicom-ct")).all()

"""Fuzz tests: a truncated or mutated file is either read or reported as one failed case."""

import numpy as np
import pytest
from pydicom import uid

from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.scans import get_modality, open_scan
from heedmap.utils.errors import CaseError
from tests.io.builders import (
    PATIENT_IDENTIFIERS,
    create_phantom,
    stack_frames,
    write_image,
    write_nifti_scan,
    write_series,
)

pytestmark = pytest.mark.filterwarnings("ignore")
MUTATION_COUNT = 150
NOISE = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)


def generate_mutations(content, header_length):
    """Yield `content` truncated, or with up to 3 of its first `header_length` bytes replaced."""
    rng = np.random.default_rng(0)
    for _ in range(MUTATION_COUNT // 3):
        yield content[: rng.integers(min(len(content) - 30, 2 * header_length))]
        for byte_values in (range(256), (0, 1, 48, 57, 127, 255)):
            mutation = bytearray(content)
            for offset in rng.integers(min(header_length, len(content)), size=rng.integers(1, 4)):
                mutation[offset] = rng.choice(byte_values)
            yield mutation


def read_all_cases(directory):
    """Return the frame count of each readable case, the failure reasons and the notes."""
    cases, failures = find_cases([directory])
    reasons = [failure.reason for failure in failures]
    frame_counts, notes = [], []
    for case in cases:
        try:
            get_modality(case.sources[0])
            scan = open_scan(case.sources[0], Preprocessing())
            frames = stack_frames(scan)
        except CaseError as error:
            reasons.append(error.redacted_message)
        else:
            assert frames.dtype == np.uint8
            frame_counts.append(len(frames))
            notes += scan.geometry.notes
    forbidden_substrings = (str(directory), "\n", "internal error in heedmap")
    assert not any(text in reason for reason in reasons for text in forbidden_substrings)
    output = repr((reasons, notes, [case.id for case in cases]))
    assert not any(identifier in output for identifier in PATIENT_IDENTIFIERS)
    return frame_counts, reasons, notes


@pytest.mark.parametrize("syntax", [None, uid.RLELossless])
def test_dicom_reader_never_drops_a_corrupt_slice_silently(tmp_path, syntax):
    path = write_series(
        tmp_path,
        create_phantom(3, 16, 16),
        get_slice_attributes=lambda index: {"SOPInstanceUID": f"1.2.3.6.{index}"},
        syntax=syntax,
        SeriesDescription="Head",
        StudyInstanceUID="1.2.3.4",
        SeriesInstanceUID="1.2.3.5",
    )[-1]
    content = path.read_bytes()
    pixel_data_offset = content.index(b"\xe0\x7f\x10\0")
    failure_count = 0
    for mutation in generate_mutations(content, pixel_data_offset + 40):
        path.write_bytes(mutation)
        frame_counts, reasons, notes = read_all_cases(tmp_path)
        assert reasons or sum(frame_counts) == 3 or any("Excluded" in note for note in notes)
        failure_count += bool(reasons)
    assert MUTATION_COUNT // 3 <= failure_count < MUTATION_COUNT


@pytest.mark.parametrize("filename", ["a.nii", "a.nii.gz", "a.png", "a.jpg", "a.tif", "a.bmp"])
def test_corrupt_file_yields_exactly_one_case_or_failure(tmp_path, filename):
    is_nifti = ".nii" in filename
    path = tmp_path / filename
    if is_nifti:
        write_nifti_scan(path, create_phantom(3, 16, 16))
    else:
        write_image(path, NOISE)
    failure_count = 0
    for mutation in generate_mutations(path.read_bytes(), 352 if is_nifti else 130):
        path.write_bytes(mutation)
        frame_counts, reasons, _ = read_all_cases(tmp_path)
        assert len(frame_counts) + len(reasons) == 1
        failure_count += len(reasons)
    assert failure_count >= MUTATION_COUNT // 3

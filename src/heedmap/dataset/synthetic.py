"""Synthetic head CT scans with known lesions, for the demo and for localization tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid
from scipy.ndimage import gaussian_filter

from heedmap.data.prediction import Peak, Prediction
from heedmap.storage.csv_files import open_csv_writer
from heedmap.utils.files import write_atomically

DENSITIES_BY_FINDING = {"bleed": 78.0, "cyst": 3.0}
"""Each finding's density in Hounsfield units. Brain is about 35."""

_IMAGE_SIZE = 128
_PIXEL_SPACING_MM = 1.8
_SLICE_THICKNESS_MM = 8.0
_PREVALENCE = 0.4
_REQUIRED_EMPTY_TAGS = (
    *("PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID", "AccessionNumber"),
    *("ReferringPhysicianName", "PositionReferenceIndicator", "Manufacturer", "KVP"),
    "AcquisitionNumber",
)


@dataclass(frozen=True)
class Lesion:
    """A disk at the same position in consecutive slices, in the coordinates of decoded frames.

    Attributes:
        finding: A key of `DENSITIES_BY_FINDING`.
        center: (x, y) in pixels from the frame's top left corner.
        radius: The maximum radius in pixels.
        slice_indices: 0-based, from inferior to superior. The file of slice 0 is `1.dcm`.
    """

    finding: str
    center: tuple[float, float]
    radius: float
    slice_indices: tuple[int, ...]

    def contains_peak(self, peak: Peak) -> bool:
        """Return whether `peak` is in a lesion slice, on an 8-pixel patch that touches the disk."""
        distance = np.hypot(peak.x - self.center[0], peak.y - self.center[1])
        return bool(peak.slice in self.slice_indices and distance <= self.radius + 4)


@dataclass(frozen=True)
class SyntheticScan:
    """The ground truth of one scan. `id` is the name of its directory."""

    id: str
    slice_count: int
    lesions: tuple[Lesion, ...]

    @property
    def labels(self) -> dict[str, int]:
        return {
            finding: int(any(lesion.finding == finding for lesion in self.lesions))
            for finding in DENSITIES_BY_FINDING
        }


def write_cohort(directory: Path, *, scan_count: int, seed: int) -> list[SyntheticScan]:
    """Write one directory of DICOM slices per scan. Cohorts with different seeds share no id."""
    rng = np.random.default_rng(seed)
    positive_masks = {
        finding: rng.permutation(scan_count) < round(_PREVALENCE * scan_count)
        for finding in DENSITIES_BY_FINDING
    }
    scans = []
    for index in range(scan_count):
        findings = [finding for finding in DENSITIES_BY_FINDING if positive_masks[finding][index]]
        volume, lesions = _generate_head(rng, findings)
        scan = SyntheticScan(f"synthetic-{seed}-{index + 1:03}", len(volume), lesions)
        _write_series(Path(directory), scan.id, volume)
        scans.append(scan)
    return scans


def compute_lesion_hits(scan: SyntheticScan, prediction: Prediction) -> list[bool]:
    """Return, for each lesion of `scan`, whether the predicted peak of its finding is on it."""
    peaks = dict(zip(prediction.findings, prediction.peaks, strict=True))
    return [lesion.contains_peak(peaks[lesion.finding]) for lesion in scan.lesions]


def write_label_tables(scans: Sequence[SyntheticScan], directory: Path) -> None:
    """Write `labels.csv` with a row per scan, and `slices.csv` with a row per 1-based slice."""
    root = Path(directory)
    findings = tuple(DENSITIES_BY_FINDING)
    with (
        open_csv_writer(root / "labels.csv", ("scan", *findings)) as write_scan_row,
        open_csv_writer(root / "slices.csv", ("scan", "slice", *findings)) as write_slice_row,
    ):
        for scan in scans:
            write_scan_row((scan.id, *scan.labels.values()))
            for index in range(scan.slice_count):
                slice_findings = {
                    lesion.finding for lesion in scan.lesions if index in lesion.slice_indices
                }
                labels = [int(finding in slice_findings) for finding in findings]
                write_slice_row((scan.id, index + 1, *labels))


def _generate_head(
    rng: np.random.Generator, findings: list[str]
) -> tuple[NDArray, tuple[Lesion, ...]]:
    """Return a volume (slices, rows, columns) in Hounsfield units, and a lesion per finding."""
    slice_count = int(rng.integers(11, 14))
    z, y, x = np.ogrid[-0.55 : 0.7 : slice_count * 1j, 0.5:_IMAGE_SIZE, 0.5:_IMAGE_SIZE]
    center = _IMAGE_SIZE / 2 + rng.uniform(-3, 3, 2)
    angle = rng.uniform(-0.15, 0.15)
    dx, dy = x - center[0], y - center[1]
    head_x = (dx * np.cos(angle) + dy * np.sin(angle)) / rng.uniform(45, 50)
    head_y = (dy * np.cos(angle) - dx * np.sin(angle)) / rng.uniform(54, 59)
    radius = np.sqrt(head_x**2 + head_y**2 + z**2)  # Normalized: 1 is the surface of the head.

    gyri = gaussian_filter(rng.normal(size=radius.shape), (0.6, 2, 2))
    brain = rng.uniform(31, 35) + 6 * (radius + 0.1 * gyri / gyri.std() > 0.68)
    ventricle_scale = rng.uniform(0.8, 1.2)
    ventricle_x = np.abs(head_x) - 0.06 - 0.9 * head_y**2
    squared_distance = (ventricle_x / 0.04) ** 2 + (head_y / 0.3) ** 2 + (z / 0.25) ** 2
    brain = np.where(squared_distance < ventricle_scale**2, 16, brain)

    # Two lesions are in opposite hemispheres, so that they do not overlap.
    hemispheres = rng.permutation([-1, 1])
    lesions = tuple(
        _sample_lesion(rng, finding, center, int(hemisphere), slice_count)
        for finding, hemisphere in zip(findings, hemispheres, strict=False)
    )
    for lesion in lesions:
        distance = np.hypot(x - lesion.center[0], y - lesion.center[1])[0]
        for index in lesion.slice_indices:
            taper = 1 - 0.1 * int(abs(index - np.mean(lesion.slice_indices)))
            brain[index][distance < lesion.radius * taper] = DENSITIES_BY_FINDING[lesion.finding]

    # Blur before adding the skull: blurred bone would form a rim as dense as a bleed.
    brain = gaussian_filter(brain, (0, 0.8, 0.8))
    volume = np.select([radius < 0.9, radius < 0.97, radius < 1.01], [brain, 1100, 30], -1000)
    return volume + rng.normal(0, rng.uniform(1.5, 3), volume.shape), lesions


def _sample_lesion(
    rng: np.random.Generator, finding: str, head_center: NDArray, hemisphere: int, slice_count: int
) -> Lesion:
    """Sample a lesion on the side of `head_center` (x, y) where x has the sign of `hemisphere`."""
    lesion_slice_count = int(rng.integers(2, 5))
    first_slice = int(rng.integers(2, slice_count - 2 - lesion_slice_count))
    angle = rng.uniform(-0.9, 0.9)
    distance = rng.uniform(17, 21)
    x, y = head_center + distance * np.array([hemisphere * np.cos(angle), 1.3 * np.sin(angle)])
    radius = float(rng.uniform(7, 10))
    slice_indices = tuple(range(first_slice, first_slice + lesion_slice_count))
    return Lesion(finding, (float(x), float(y)), radius, slice_indices)


def _write_series(directory: Path, scan_id: str, volume: NDArray) -> None:
    def generate_uid(key: object) -> str:
        return uid.generate_uid(entropy_srcs=["heedmap", scan_id, f"/{key}"])

    header: dict[Any, Any] = {
        "SOPClassUID": uid.CTImageStorage,
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "Modality": "CT",
        "PatientName": "SYNTHETIC^PHANTOM",
        "PatientID": f"PHANTOM{generate_uid('patient')[-12:]}",
        "StudyDescription": "Synthetic scan made by heedmap: not a patient",
        "SeriesDescription": "Simulated head",
        "BodyPartExamined": "HEAD",
        "PatientPosition": "HFS",
        "StudyInstanceUID": generate_uid("study"),
        "SeriesInstanceUID": generate_uid("series"),
        "FrameOfReferenceUID": generate_uid("frame"),
        "SeriesNumber": 1,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [_PIXEL_SPACING_MM, _PIXEL_SPACING_MM],
        "SliceThickness": _SLICE_THICKNESS_MM,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
        "WindowCenter": 40,
        "WindowWidth": 80,
        **dict.fromkeys(_REQUIRED_EMPTY_TAGS),
    }
    origin_mm = round(-_PIXEL_SPACING_MM * (_IMAGE_SIZE - 1) / 2, 2)
    for index, hounsfield_units in enumerate(volume):
        dataset = Dataset()
        dataset.update(header)
        dataset.file_meta = FileMetaDataset()
        pixels = np.rint(hounsfield_units + 1024).clip(0).astype(np.uint16)
        dataset.set_pixel_data(pixels, "MONOCHROME2", 12, generate_instance_uid=False)
        dataset.SOPInstanceUID = generate_uid(index)
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = [origin_mm, origin_mm, index * _SLICE_THICKNESS_MM]
        with write_atomically(directory / scan_id / f"{index + 1}.dcm") as temporary_path:
            dataset.save_as(temporary_path, enforce_file_format=True)

"""CT intensities: windowing, body region detection and validation of the Hounsfield scale."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.io.intensity import rescale_to_uint8
from heedmap.io.volumes import VoxelVolume
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError

Window = tuple[float, float]
"""(center, width) in Hounsfield units (HU)."""

WINDOW_PRESETS: dict[str, Window] = {
    "brain": (40.0, 80.0),
    "subdural": (80.0, 200.0),
    "lung": (-600.0, 1500.0),
    "abdomen": (40.0, 400.0),
    "bone": (600.0, 2800.0),
}
MIN_HU = -1024.0
"""The value assigned to padding. Lower values are treated as padding, even if undeclared."""

MAX_AIR_HU = -900
_MIN_AIR_FRACTION = 0.001
_AIR_RANGE_HU = (-1100, MAX_AIR_HU)
_BELOW_AIR_RANGE_HU = (-1900, -1200)

_BODY_PARTS_BY_PRESET = {
    "brain": "HEAD BRAIN SKULL HEADNECK",
    "lung": "CHEST LUNG THORAX",
    "abdomen": "ABDOMEN PELVIS ABDOMENPELVIS CHESTABDOMEN CHESTABDPELVIS LIVER KIDNEY PANCREAS "
    "COLON BLADDER NECK HEART",
    "bone": "SPINE CSPINE TSPINE LSPINE EXTREMITY SHOULDER ELBOW WRIST HAND HIP KNEE ANKLE FOOT",
}
_SAMPLE_SLICE_COUNT = 5
_MIN_HU_SPAN = 30


def replace_non_finite(values: NDArray, modality: str | None) -> NDArray:
    """Replace NaN and infinity in place with the background value: `MIN_HU` for CT, else 0."""
    background = MIN_HU if modality == "CT" else 0.0
    return np.nan_to_num(values, copy=False, nan=background, posinf=background, neginf=background)


def infer_modality(slices: Iterable[NDArray], voxel_count: int) -> str:
    """Return "CT" if enough voxels have the HU of air, else "MR". Consumes `slices` lazily.

    Isolated interpolation undershoots do not indicate CT. Neither does an MR phase image: its
    values continue uniformly below the air range, where a CT contains only padding.

    Args:
        voxel_count: The total number of voxels in `slices`.
    """
    low_count = air_count = below_air_count = 0
    min_air_count = _MIN_AIR_FRACTION * voxel_count
    for values in slices:
        low_values = values[values <= MAX_AIR_HU]
        is_below_air = (low_values > _BELOW_AIR_RANGE_HU[0]) & (low_values < _BELOW_AIR_RANGE_HU[1])
        low_count += len(low_values)
        air_count += int(np.count_nonzero(low_values >= _AIR_RANGE_HU[0]))
        below_air_count += int(np.count_nonzero(is_below_air))
        if air_count > max(min_air_count, below_air_count):
            return "CT"
    is_ct = low_count > min_air_count and below_air_count <= max(air_count, low_count / 100)
    return "CT" if is_ct else "MR"


def is_in_hounsfield_units(volume: VoxelVolume) -> bool:
    """Return False for a normalized CT, which has a narrow value range or has air at 0."""
    sample = np.stack(list(volume.sample_slices(_SAMPLE_SLICE_COUNT)))
    min_value, max_value = sample.min(), sample.max()
    is_shifted = min_value >= 0 and max_value >= 200 and np.mean(sample == min_value) > 0.05
    has_hu_range = max_value - min_value > _MIN_HU_SPAN or min_value <= MAX_AIR_HU
    return bool(has_hu_range and not is_shifted)


def apply_windows(values: NDArray, windows: Sequence[Window]) -> ImageArray:
    """Return grayscale for one window, else RGB with one window per channel (the last repeats)."""
    values = np.maximum(values, MIN_HU)
    channels = [
        rescale_to_uint8(values, center - width / 2, center + width / 2)
        for center, width in windows
    ]
    return channels[0] if len(channels) == 1 else np.dstack([*channels, channels[-1]][:3])


def get_body_part_window(body_part: str) -> Window | None:
    """Return the preset for a DICOM Body Part Examined value, or None if there is none."""
    defined_term = "".join(filter(str.isalpha, body_part.upper()))
    for preset, defined_terms in _BODY_PARTS_BY_PRESET.items():
        if defined_term in defined_terms.split():
            return WINDOW_PRESETS[preset]
    return None


def infer_default_window(volume: VoxelVolume) -> Window:
    """Return the header's window, or else the preset for the body region detected in `volume`."""
    if volume.window:
        return volume.window
    slices = list(volume.sample_slices(_SAMPLE_SLICE_COUNT))
    if max(map(_compute_intracranial_fraction, slices)) > 0.5:
        return WINDOW_PRESETS["brain"]
    air_fraction = np.mean([*map(_compute_internal_air_fraction, slices)])
    return WINDOW_PRESETS["lung" if air_fraction > 0.12 else "abdomen"]


def check_air_calibration(volume: VoxelVolume, path: Path) -> list[str]:
    """Raise `CaseError` if air is far from −1000 HU. Return a note if `volume` contains no air.

    Air is sampled in a ring just inside the reconstruction circle, which contains no padding. With
    a small field of view the ring contains tissue, so a deviating value is treated as air only if
    the center of the scan is about 1000 HU higher, as tissue is, or if it exceeds any tissue's HU.
    """
    slices = np.stack(list(volume.sample_slices(3)))
    rows, columns = (np.linspace(-1, 1, size + 2)[1:-1] for size in slices.shape[1:])
    radius = np.hypot(rows[:, None], columns)
    ring_values = slices[:, (radius > 0.85) & (radius < 0.97)]
    center_values = slices[:, radius < 0.4]
    if not ring_values.size or not center_values.size:
        return []
    lower_hu, air_hu, upper_hu = np.percentile(ring_values, (10, 25, 40))
    tissue_hu = np.percentile(center_values, 75)
    is_possibly_lung = -1000 < air_hu < -500 and upper_hu - lower_hu > 30
    is_air = abs(tissue_hu - air_hu - 1040) < 200 and not is_possibly_lung
    if abs(air_hu + 1000) > 200 and (is_air or air_hu > 500):
        raise CaseError(
            path,
            f"expected about -1000 HU for the air around the patient, got {air_hu:.0f} HU. The "
            "rescale intercept is wrong: correct it, or export the scan again.",
        )
    if (slices < -800).any():
        return []
    return ["No air is in the field of view, so the Hounsfield scale could not be validated."]


def _compute_intracranial_fraction(values: NDArray) -> float:
    """Return the fraction of a slice's soft tissue that its largest bone contour encloses."""
    tissue_mask = (values > -200) & (values < 100)
    enclosed_mask = tissue_mask & _fill_largest_contour(values > 150)
    return float(enclosed_mask.sum() / max(tissue_mask.sum(), 1))


def _compute_internal_air_fraction(values: NDArray) -> float:
    body_mask = _fill_largest_contour(values > -400)
    return float((body_mask & (values <= -400)).sum() / max(body_mask.sum(), 1))


def _fill_largest_contour(mask: NDArray) -> NDArray:
    """Return the connected component of `mask` that encloses the largest area, holes filled."""
    pixels = np.ascontiguousarray(mask, np.uint8)
    contours = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    filled_mask = np.zeros_like(pixels)
    if contours:
        cv2.drawContours(filled_mask, [max(contours, key=cv2.contourArea)], 0, (1,), cv2.FILLED)
    return filled_mask.astype(bool)

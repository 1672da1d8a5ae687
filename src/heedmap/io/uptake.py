"""PET intensities: a scale in SUV or in multiples of the background, which clips no uptake."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heedmap.data.specs import PetScale
from heedmap.io.volumes import VoxelVolume
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError, HeedmapError

SUV_SCALE = PetScale("SUV", 4.0)
RELATIVE_SCALE = PetScale("background", 4.0)

_PLAUSIBLE_BACKGROUND_SUV = (0.005, 200)
"""Wide enough for any tracer. A weight or a dose that is wrong by a factor of 1,000 is outside."""

_TYPICAL_BACKGROUND_SUV = (0.2, 15)
"""A file without units is assumed to be in SUV if its background is in this range."""


class SuvUnavailableError(HeedmapError):
    """The values cannot be converted to SUV. The message is the cause, such as "Units CNTS"."""


def apply_uptake_scale(values: NDArray, midpoint: float) -> ImageArray:
    """Map `values` to 255 · x / (x + `midpoint`), which approaches white but has no upper limit."""
    uptake = np.maximum(values, 0)
    return np.rint(255 * (uptake / (uptake + midpoint))).astype(np.uint8)


def compute_midpoint_value(volume: VoxelVolume, scale: PetScale, path: Path) -> float:
    """Return the midpoint of `scale` in the units of `volume`.

    Raises:
        CaseError: If `scale` is in SUV, to which `volume` cannot be converted.
    """
    if scale.unit == "background":
        return scale.midpoint * (_compute_background(volume) or 1.0)
    try:
        return scale.midpoint / compute_suv_factor(volume)
    except SuvUnavailableError as error:
        raise CaseError(
            path,
            f"expected PET values that convert to SUV, like those of the other cases, got {error}. "
            "Export an attenuation-corrected series in SUV, or in Bq/ml with the patient's weight, "
            "the dose and the injection time.",
        ) from None


def compute_suv_factor(volume: VoxelVolume) -> float:
    """Return the factor from the values of `volume` to SUV, or raise `SuvUnavailableError`."""
    if volume.read_suv_factor:
        factor, (low, high) = volume.read_suv_factor(), _PLAUSIBLE_BACKGROUND_SUV
        description = "an implausible background SUV"
    else:
        factor, (low, high) = 1.0, _TYPICAL_BACKGROUND_SUV
        description = "a file without units and a background value"
    background = factor * _compute_background(volume)
    if not low <= background <= high:
        raise SuvUnavailableError(f"{description} of {background:.3g}")
    return factor


def describe_pet_scale(scale: PetScale) -> str:
    if scale.unit == "SUV":
        return f"PET in SUV, with mid-gray at {scale.midpoint:g}"
    return f"PET relative to each scan's background, with mid-gray at {scale.midpoint:g} times it"


def _compute_background(volume: VoxelVolume) -> float:
    """Return the median uptake of the body, which lesions barely affect, or 0 if it is empty."""
    sample = np.maximum(volume.sample_voxels(), 0)
    threshold = np.minimum(sample, np.percentile(sample, 99)).mean() / 2
    body_values = sample[sample > threshold]
    return float(np.median(body_values)) if body_values.size else 0.0

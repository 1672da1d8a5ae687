"""The factor from a PET series' values to body-weight standardized uptake values (SUV)."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path

from pydicom import Dataset

from heedmap.io.readers.dicom.tags import (
    get_private_element,
    get_tag_text,
    parse_optional_number,
    parse_private_number,
    read_dataset,
)
from heedmap.io.uptake import SuvUnavailableError

_HOUR_SECONDS = 3600
_DAY_SECONDS = 24 * _HOUR_SECONDS
_MAX_SAME_DAY_HALF_LIFE_SECONDS = 6 * _HOUR_SECONDS
_MAX_DOSE_MBQ = 1e4
"""A smaller Radionuclide Total Dose is in megabecquerels, a larger one in becquerels."""

_PHILIPS_CREATOR = "Philips PET Private Group"


def is_uncorrected_pet(dataset: Dataset) -> bool:
    corrections = get_tag_text(dataset, "CorrectedImage")
    return bool(corrections) and "ATTN" not in corrections


def read_suv_factor(end_paths: Sequence[Path]) -> float:
    """Return the factor from rescaled values to SUV in g/ml.

    Args:
        end_paths: The files of the first and the last slice, one of which was acquired first.

    Raises:
        SuvUnavailableError: If the units or the attributes do not allow the conversion.
    """
    datasets = [*map(read_dataset, end_paths)]
    dataset = datasets[0]
    units = get_tag_text(dataset, "Units")
    if is_uncorrected_pet(dataset):
        raise SuvUnavailableError("an image without attenuation correction")
    if units == "GML":
        if get_tag_text(dataset, "SUVType") not in ("", "BW"):
            raise SuvUnavailableError("an SUVType other than BW")
        return 1.0
    if units == "BQML":
        return _compute_activity_factor(datasets)
    if units == "CNTS":
        if suv_factor := parse_private_number(dataset, _PHILIPS_CREATOR, 0x7053, 0x00, "DS"):
            return suv_factor
        if bqml_factor := parse_private_number(dataset, _PHILIPS_CREATOR, 0x7053, 0x09, "DS"):
            return bqml_factor * _compute_activity_factor(datasets)
    raise SuvUnavailableError(f"Units {units}" if re.fullmatch(r"\w{1,16}", units) else "no Units")


def _compute_activity_factor(datasets: Sequence[Dataset]) -> float:
    """Return the body weight in grams, divided by the dose in Bq at the decay reference time."""
    dataset = datasets[0]
    injection = (dataset.get("RadiopharmaceuticalInformationSequence") or [Dataset()])[0]
    weight_grams = 1000 * _read_positive_number(dataset, "PatientWeight")
    dose = _read_positive_number(injection, "RadionuclideTotalDose")
    dose_bq = dose * 1e6 if dose < _MAX_DOSE_MBQ else dose
    decay_correction = get_tag_text(dataset, "DecayCorrection")
    if decay_correction == "ADMIN":
        return weight_grams / dose_bq
    if decay_correction == "NONE":
        raise SuvUnavailableError("an image without decay correction")
    half_life_seconds = _read_positive_number(injection, "RadionuclideHalfLife")
    # Anonymizers shift dates inconsistently, so only long-lived nuclides use them.
    should_use_dates = half_life_seconds > _MAX_SAME_DAY_HALF_LIFE_SECONDS
    half_life_count = _compute_uptake_seconds(datasets, injection, should_use_dates)
    half_life_count /= half_life_seconds
    if not -2 < half_life_count < 10:
        raise SuvUnavailableError("an injection time that is inconsistent with the scan time")
    return float(weight_grams / dose_bq * 2**half_life_count)


def _compute_uptake_seconds(
    datasets: Sequence[Dataset], injection: Dataset, should_use_dates: bool
) -> float:
    """Return the time from the injection to the start of the scan."""

    def parse_seconds(date_text: str, time_text: str) -> float | None:
        return _parse_timestamp(date_text if should_use_dates else None, time_text)

    start_text = get_tag_text(injection, "RadiopharmaceuticalStartDateTime")
    injection_seconds = parse_seconds(
        start_text[:8], start_text[8:] or get_tag_text(injection, "RadiopharmaceuticalStartTime")
    )
    if injection_seconds is None:
        keyword = "StartDateTime" if should_use_dates else "StartTime"
        raise SuvUnavailableError(f"no valid Radiopharmaceutical{keyword}")
    # Post-processing may overwrite Series Time with a later time, so the earliest time is used.
    scan_times = [
        (get_tag_text(dataset, f"{prefix}Date"), get_tag_text(dataset, f"{prefix}Time"))
        for dataset in datasets
        for prefix in ("Series", "Acquisition")
    ]
    if ge_element := get_private_element(datasets[0], "GEMS_PETD_01", 0x0009, 0x0D):
        ge_text = ge_element.value
        ge_text = ge_text.decode("latin-1") if isinstance(ge_text, bytes) else str(ge_text)
        scan_times.append((ge_text[:8], ge_text[8:]))
    intervals = [
        scan_seconds - injection_seconds
        for scan_time in scan_times
        if (scan_seconds := parse_seconds(*scan_time)) is not None
    ]
    if not intervals:
        raise SuvUnavailableError("no valid SeriesTime or AcquisitionTime")
    if should_use_dates:
        return min(intervals)
    # The scan may start after midnight, or a dynamic scan shortly before the injection.
    return min((interval + _HOUR_SECONDS) % _DAY_SECONDS for interval in intervals) - _HOUR_SECONDS


def _parse_timestamp(date_text: str | None, time_text: str) -> float | None:
    """Convert DA and TM values to seconds, since midnight if `date_text` is None."""
    if match := re.match(r"([01]\d|2[0-3]):?([0-5]\d)(?::?([0-5]\d))?", time_text):
        hours, minutes, seconds = map(int, match.groups("0"))
        with suppress(ValueError):
            day_count = 0 if date_text is None else date.fromisoformat(date_text).toordinal()
            return day_count * _DAY_SECONDS + hours * _HOUR_SECONDS + 60 * minutes + seconds
    return None


def _read_positive_number(dataset: Dataset, keyword: str) -> float:
    value = parse_optional_number(dataset, keyword)
    if value is None or value <= 0:
        raise SuvUnavailableError(f"no valid {keyword}")
    return value

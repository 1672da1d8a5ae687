"""Decoding of DICOM Pixel Data, and the Modality LUT, VOI LUT and Presentation LUT transforms."""

from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, iter_pixels, pixel_array
from pydicom.pixels.processing import apply_windowing
from pydicom.pixels.utils import get_expected_length

from heedmap.io.decoder_errors import CorruptFileError
from heedmap.io.hounsfield import MIN_HU, Window
from heedmap.io.intensity import (
    MIN_RANGE_FRACTION,
    IntensityScaling,
    infer_bit_depth,
    rescale_to_uint8,
)
from heedmap.io.readers.dicom.planes import Plane
from heedmap.io.readers.dicom.tags import get_tag_text, is_color, parse_tag_numbers, read_dataset
from heedmap.utils.array_types import ImageArray
from heedmap.utils.concurrency.worker_process import read_in_subprocess
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import create_temporary_memmap

_SAMPLE_PIXEL_COUNT = 2**16
_MIN_UNCLIPPED_FRACTION = 0.1


def decode_frames(path: Path, frame_count: int) -> tuple[Dataset, NDArray]:
    """Return the data set and its stored values, (frames, rows, columns[, 3]), with color as RGB.

    All frames are decoded in one pass, because locating a frame requires parsing the previous ones.
    """
    dataset = read_dataset(path, should_read_pixels=frame_count == 1)
    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    if frame_count > 1 and transfer_syntax == uid.DeflatedExplicitVRLittleEndian:
        # A deflated data set does not support access to individual frames.
        dataset = read_dataset(path, should_read_pixels=True)
    try:
        for index, frame in zip_longest(range(frame_count), _iter_frames(dataset, path)):
            if index is None or frame is None:
                raise CorruptFileError("the pixel data does not match NumberOfFrames")
            if index == 0:
                allocate = create_temporary_memmap if frame_count > 1 else np.empty
                frames = allocate((frame_count, *frame.shape), frame.dtype)
            frames[index] = frame
    except (RuntimeError, CorruptFileError):
        is_known = transfer_syntax in uid.AllTransferSyntaxes
        syntax_name = transfer_syntax.name if is_known else "unknown transfer syntax"
        raise CaseError(
            path,
            f"the pixel data ({syntax_name}) is corrupt, or no installed decoder supports it. "
            "Export the file again, uncompressed.",
        ) from None
    return dataset, frames


def convert_to_modality_units(
    stored_values: NDArray, dataset: Dataset, plane: Plane
) -> NDArray[np.float32]:
    """Apply the Modality LUT. Return Hounsfield units for CT, else MONOCHROME2 polarity."""
    values = _apply_modality_transform(stored_values, dataset, plane).astype(np.float32)
    if plane.modality != "CT":
        return np.nan_to_num(-values if _is_inverted(dataset) else values, posinf=0, neginf=0)
    bounds = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # Writers confuse the US and SS VRs of these attributes, so cast them to the pixels' dtype.
    padding = np.array([bound for bound in bounds if isinstance(bound, int)], int)
    padding = padding.astype(stored_values.dtype)
    if padding.size:
        values[(stored_values >= padding.min()) & (stored_values <= padding.max())] = MIN_HU
    return values


def convert_to_rgb(stored_values: NDArray, dataset: Dataset) -> ImageArray:
    """Convert an RGB or PALETTE COLOR frame to uint8 (rows, columns, 3)."""
    if stored_values.ndim == 3:
        return (stored_values >> max(0, dataset.BitsStored - 8)).astype(np.uint8)
    rgb = apply_color_lut(stored_values, dataset)[..., :3]
    palette = apply_color_lut(np.arange(2**dataset.BitsStored, dtype=stored_values.dtype), dataset)
    bit_depth = 16 if palette.max() > 255 else 8
    return IntensityScaling(0, 2**bit_depth, is_bit_depth_range=True)(rgb)


def apply_display_transforms(
    stored_values: NDArray, dataset: Dataset, header: Dataset, plane: Plane, bit_depth_step: int
) -> ImageArray:
    """Render a radiograph to uint8: Modality LUT, then VOI LUT or window, then polarity.

    A VOI LUT or window that would remove most of the contrast is skipped.

    Args:
        header: The frame's attributes, which differ from `dataset` in an enhanced multi-frame file.
    """
    if is_color(dataset):
        return convert_to_rgb(stored_values, dataset)
    # Up to 16 bits there are far fewer gray levels than pixels, so transform a lookup table.
    min_level = int(stored_values.min()) if stored_values.itemsize <= 2 else None
    levels = (
        stored_values if min_level is None else np.arange(min_level, int(stored_values.max()) + 1)
    )
    modality_values = _apply_modality_transform(levels, dataset, plane)
    stride = int((stored_values.size / _SAMPLE_PIXEL_COUNT) ** 0.5) or 1
    sample = _apply_modality_transform(stored_values[::stride, ::stride], dataset, plane)
    rendered_sample = _apply_voi_transform(sample, header, bit_depth_step)
    if rendered_sample is None or not _has_sufficient_contrast(rendered_sample, sample):
        rendered = IntensityScaling.from_frames([sample], bit_depth_step)(modality_values)
    else:
        rendered = np.asarray(_apply_voi_transform(modality_values, header, bit_depth_step))
    image = rendered if min_level is None else rendered[stored_values.astype(np.int32) - min_level]
    return 255 - image if _is_inverted(dataset) else image


def _has_sufficient_contrast(image: ImageArray, values: NDArray) -> bool:
    """Return whether `image` spans enough gray levels, and leaves enough foreground unclipped."""
    foreground = image[(values > values.min()) & (values < values.max())]
    is_unclipped = (foreground > 0) & (foreground < 255)
    has_wide_range = np.ptp(image) >= 255 * MIN_RANGE_FRACTION
    return bool(
        has_wide_range and (not foreground.size or np.mean(is_unclipped) >= _MIN_UNCLIPPED_FRACTION)
    )


def read_header_window(header: Dataset, min_width: float = 1) -> Window | None:
    """Return the first (Window Center, Window Width) pair if its width exceeds `min_width`."""
    centers = parse_tag_numbers(header, "WindowCenter")
    widths = parse_tag_numbers(header, "WindowWidth")
    return (centers[0], widths[0]) if centers and widths and widths[0] > min_width else None


def _iter_frames(dataset: Dataset, path: Path) -> Iterable[NDArray]:
    """Use GDCM only for transfer syntaxes that no other plugin decodes, and in a subprocess."""
    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    if not transfer_syntax.is_compressed or transfer_syntax == uid.RLELossless:
        plugin = "pydicom" if transfer_syntax.is_compressed else ""
    elif transfer_syntax in uid.JPEG2000TransferSyntaxes:
        plugin = "pylibjpeg"
    elif transfer_syntax == uid.JPEGBaseline8Bit:
        plugin = "pillow"
    else:
        return read_in_subprocess(iter_pixels, path)
    if "PixelData" not in dataset:
        return iter_pixels(path, decoding_plugin=plugin)
    if not transfer_syntax.is_compressed:
        _strip_trailing_padding(dataset, path)
    stored_values = pixel_array(dataset, decoding_plugin=plugin)
    is_single_frame = stored_values.ndim == 2 + (dataset.SamplesPerPixel > 1)
    return [stored_values] if is_single_frame else stored_values


def _strip_trailing_padding(dataset: Dataset, path: Path) -> None:
    """Reject nonzero excess bytes, which pydicom would discard or return as additional frames."""
    pixel_data = dataset.PixelData
    expected_length = get_expected_length(dataset)
    if len(pixel_data) <= 1.05 * expected_length + 1:
        return
    if not pixel_data[expected_length:].strip(b"\0"):
        dataset.PixelData = pixel_data[: expected_length + expected_length % 2]
        return
    frame_count, remainder = divmod(len(pixel_data), expected_length)
    remedy = (
        f"If it has {frame_count} frames, set NumberOfFrames: "
        f'dcmodify -i "(0028,0008)={frame_count}" FILE'
        if remainder <= 1 and "NumberOfFrames" not in dataset
        else "These attributes are corrupt: export the file again."
    )
    raise CaseError(
        path,
        f"expected {expected_length:,} bytes of pixel data from Rows, Columns and NumberOfFrames, "
        f"got {len(pixel_data):,}. {remedy}",
    )


def _apply_modality_transform(stored_values: NDArray, dataset: Dataset, plane: Plane) -> NDArray:
    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored_values.astype(np.int64), dataset)
    slope, intercept = plane.rescale_parameters
    return stored_values.astype(np.float64) * (slope or 1) + intercept


def _apply_voi_transform(
    values: NDArray, header: Dataset, bit_depth_step: int
) -> ImageArray | None:
    """Apply the first VOI LUT, or else the first window. Return None if `header` has neither."""
    if lut_items := [item for item in header.get("VOILUTSequence") or () if item.get("LUTData")]:
        return _apply_voi_lut(values, lut_items[0], bit_depth_step)
    if window := read_header_window(header, min_width=0):
        # pydicom derives its output range from the bit depth and rescale, so specify 8-bit data.
        parameters = Dataset()
        parameters.WindowCenter, parameters.WindowWidth = window
        voi_function = get_tag_text(header, "VOILUTFunction") or "LINEAR"
        # LINEAR subtracts 1 from the width, which is appropriate only for integer values.
        should_use_exact = (
            voi_function == "LINEAR" and (window[1] <= 1 or (values % 1).any()) and window[1] < 256
        )
        parameters.VOILUTFunction = "LINEAR_EXACT" if should_use_exact else voi_function
        parameters.PhotometricInterpretation = "MONOCHROME2"
        parameters.PixelRepresentation = 0
        parameters.BitsStored = 8
        with np.errstate(over="ignore"):
            return rescale_to_uint8(apply_windowing(values, parameters), 0, 255)
    return None


def _apply_voi_lut(values: NDArray, lut_item: Dataset, bit_depth_step: int) -> ImageArray:
    """Replace pydicom's implementation, which overflows for an 8-bit LUT of over 256 entries."""
    entry_count, first_mapped_value, _ = lut_item.LUTDescriptor
    lut_data = lut_item.LUTData
    if isinstance(lut_data, bytes):
        byte_order = ">" if lut_item.original_encoding[1] is False else "<"
        dtype = "u1" if len(lut_data) == entry_count else f"{byte_order}u2"
        lut_data = np.frombuffer(lut_data, dtype)
    lut = np.asarray(lut_data, np.uint16)
    indices = np.clip(np.rint(values) - first_mapped_value, 0, len(lut) - 1).astype(np.intp)
    bit_depth = infer_bit_depth(lut.max(), bit_depth_step)
    return IntensityScaling(0, 2**bit_depth, is_bit_depth_range=True)(lut)[indices]


def _is_inverted(dataset: Dataset) -> bool:
    """MONOCHROME1 and an INVERSE Presentation LUT Shape usually co-occur, as a single inversion."""
    is_monochrome1 = get_tag_text(dataset, "PhotometricInterpretation") == "MONOCHROME1"
    return is_monochrome1 or get_tag_text(dataset, "PresentationLUTShape") == "INVERSE"

"""Decoding of PNG, JPEG, TIFF and BMP files, as single images or as the slices of a volume."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from heedmap.data.bag import Scan
from heedmap.data.geometry import Geometry, build_slice_geometry
from heedmap.io.decoder_errors import CorruptFileError, check_image_size, translate_decoder_errors
from heedmap.io.intensity import IntensityScaling, compute_inlier_range, infer_bit_depth
from heedmap.io.library_settings import extend_pillow_pixel_limit
from heedmap.io.volumes import build_default_grid, build_volume_scan
from heedmap.utils import limits
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import create_temporary_memmap

TIFF_SUFFIXES = (".tif", ".tiff", ".ome.tif", ".ome.tiff")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", *TIFF_SUFFIXES)

# The actual formats accepted under those suffixes. Pillow's other decoders are never invoked.
_ALLOWED_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF")
_SUBFILE_TYPE_TAG = 254
_PHOTOMETRIC_TAG = 262
_IMAGE_DESCRIPTION_TAG = 270
_STRIP_BYTE_COUNTS_TAG = 279
_THUMBNAIL_OR_MASK_FLAGS = 0b101
_WHITE_IS_ZERO = 0


def read_page_sizes(path: Path) -> dict[int, tuple[int, int]]:
    """Return (width, height) by page index, excluding TIFF thumbnails, without decoding pixels."""
    with _open_image(path) as image:
        return _get_page_sizes(image)


def convert_to_uint8(values: NDArray, bit_depth_step: int) -> ImageArray:
    return _create_uint8_converter(values, [values], bit_depth_step)(values)


def create_image_scan(image: ImageArray) -> Scan:
    """Wrap `image` in a single-frame scan."""
    height, width = image.shape[:2]
    geometry = Geometry("image", size=[width, height])
    return Scan(geometry, np.array([[width / 2, height / 2]]), lambda _: image)


def create_stack_scan(
    read_slice: Callable[[int], NDArray],
    slice_paths: Sequence[Path],
    slice_names: list[str] | None,
    bit_depth_step: int,
) -> Scan:
    """Return a volume scan whose slices share one intensity scaling.

    Args:
        read_slice: Returns the slice at an index, at its stored bit depth.
        slice_paths: The file that contains each slice.
    """
    first_slice = read_slice(0)
    height, width = first_slice.shape[:2]
    slices = map(read_slice, range(len(slice_paths)))
    to_uint8 = _create_uint8_converter(first_slice, slices, bit_depth_step)

    def read_frame(index: int) -> ImageArray:
        values = read_slice(index)
        if values.shape[:2] != (height, width) or values.itemsize != first_slice.itemsize:
            raise CaseError(
                slice_paths[index],
                f"expected the size and bit depth of {slice_paths[0].name} ({width} × {height}, "
                f"{8 * first_slice.itemsize}-bit) in every slice of the volume, got "
                f"{values.shape[1]} × {values.shape[0]}, {8 * values.itemsize}-bit. "
                "Move the mismatched file out of the directory.",
            )
        return to_uint8(values)

    grid = build_default_grid(width, height, len(slice_paths))
    return build_volume_scan(build_slice_geometry(grid, slice_names), read_frame)


def _create_uint8_converter(
    first_frame: NDArray, frames: Iterable[NDArray], bit_depth_step: int
) -> Callable[[NDArray], ImageArray]:
    """Return one scaling for all `frames`, which are not consumed if `first_frame` is uint8."""
    if first_frame.dtype == np.uint8:
        return lambda values: values
    return IntensityScaling.from_frames(frames, bit_depth_step).__call__


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile]:
    # Given a path, Pillow memory-maps an uncompressed TIFF and then ignores its EXIF orientation.
    with translate_decoder_errors(path), extend_pillow_pixel_limit, path.open("rb") as file:
        try:
            image = Image.open(file, formats=_ALLOWED_FORMATS)
        except UnidentifiedImageError:
            raise CaseError(
                path, "not a readable PNG, JPEG, TIFF or BMP image. Copy or export it again."
            ) from None
        except Image.DecompressionBombError:
            raise CaseError(
                path,
                f"the image exceeds the limit of {limits.MAX_PIXELS // 10**6} megapixels. "
                "Downsample it, or save it as a tiled slide.",
            ) from None
        with image:
            check_image_size(path, width=image.width, height=image.height)
            yield image


def _get_page_sizes(image: ImageFile) -> dict[int, tuple[int, int]]:
    # A camera JPEG (MPO) stores previews and depth maps after the primary image.
    page_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if not isinstance(image, TiffImageFile):
        return dict.fromkeys(range(min(page_count, limits.MAX_SLICES + 1)), image.size)
    if page_count == 1 and _has_unindexed_pages(image):
        raise CorruptFileError("only the first page is indexed, as in an ImageJ stack over 4 GB")
    sizes_by_page = {}
    for page_index in range(page_count):
        image.seek(page_index)
        if page_count == 1 or not image.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & _THUMBNAIL_OR_MASK_FLAGS:
            sizes_by_page[page_index] = image.size
    if image.tag_v2.next:  # Pillow only warns about a broken IFD chain.
        raise CorruptFileError(f"the TIFF page chain is broken after page {page_count}")
    return sizes_by_page


def _has_unindexed_pages(image: TiffImageFile) -> bool:
    """Check the file size too: a slice split from an ImageJ stack may inherit its description."""
    description = str(image.tag_v2.get(_IMAGE_DESCRIPTION_TAG))
    count_match = re.search(r"^images=(\d+)", description, re.MULTILINE)
    page_count = int(count_match[1]) if count_match else 1
    page_bytes = sum(image.tag_v2.get(_STRIP_BYTE_COUNTS_TAG, ()))
    assert image.fp
    return page_count > 1 and os.fstat(image.fp.fileno()).st_size > page_count * page_bytes > 0


def read_image(path: Path) -> NDArray:
    """Decode a single-image file to (rows, columns[, 3]), at its stored bit depth."""
    with _open_image(path) as image:
        sizes_by_page = _get_page_sizes(image)
        if len(sizes_by_page) != 1:
            raise CaseError(
                path,
                f"expected one image, got {len(sizes_by_page)} frames. Save a volume as one "
                "multi-page .tif, or as a directory of numbered images.",
            )
        image.seek(min(sizes_by_page))
        return _decode_current_page(image, path)


def read_pages(path: Path) -> NDArray:
    """Decode a TIFF to (pages, rows, columns[, 3]) in one pass, because seeking is linear."""
    with _open_image(path) as image:
        sizes_by_page = _get_page_sizes(image)
        check_image_size(path, width=1, height=1, slice_count=len(sizes_by_page))
        for slice_index, page_index in enumerate(sizes_by_page):
            image.seek(page_index)
            check_image_size(path, width=image.width, height=image.height)
            values = _decode_current_page(image, path)
            if slice_index == 0:
                pages = create_temporary_memmap((len(sizes_by_page), *values.shape), values.dtype)
            if (values.shape, values.dtype) != (pages.shape[1:], pages.dtype):
                raise CaseError(
                    path,
                    f"expected {pages.dtype} of shape {pages.shape[1:]} on every page of the "
                    f"volume, got {values.dtype} of shape {values.shape}. "
                    "Save each page as a separate file.",
                )
            pages[slice_index] = values
    return pages


def _decode_current_page(image: ImageFile, path: Path) -> NDArray:
    """Decode to grayscale or RGB at the stored bit depth, applying orientation and transparency."""
    is_high_bit_depth = image.mode[0] in "IF"
    if not is_high_bit_depth and image.format in ("PNG", "TIFF") and ";16" in str(image.tile[:1]):
        return _decode_16_bit_color(path, image.tell())
    ImageOps.exif_transpose(image, in_place=True)
    if is_high_bit_depth:
        values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
        if image.format == "TIFF" and image.getexif().get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
            max_value = compute_inlier_range(values)[1]  # Pillow inverts only 8-bit images.
            white_level = max_value if image.mode == "F" else 2 ** infer_bit_depth(max_value) - 1
            return white_level - values.clip(max=white_level)
        return values
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "black")
        return np.asarray(Image.alpha_composite(background, image.convert("RGBA")).convert(mode))
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _decode_16_bit_color(path: Path, page_index: int) -> NDArray:
    """Use OpenCV: Pillow keeps only the high byte, which makes 12-bit data nearly black."""
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
    encoded = np.fromfile(path, np.uint8)
    pages = cv2.imdecodemulti(encoded, flags, range=(page_index, page_index + 1))[1]
    if not pages:
        raise CorruptFileError("cannot decode the pixel data")
    return np.ascontiguousarray(pages[0][..., ::-1])

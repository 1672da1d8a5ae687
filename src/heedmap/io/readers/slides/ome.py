"""OME-TIFF slides, which store their levels in SubIFDs and their pixel size in OME-XML."""

from pathlib import Path
from xml.etree import ElementTree

import tifffile

from heedmap.io.decoder_errors import translate_decoder_errors
from heedmap.io.readers.slides.pyramid import SlideFile, sanitize_mpp
from heedmap.io.readers.slides.tiff_tiles import TiffTileDecoder
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError

_MICRONS_PER_UNIT = {"µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}


class OmeFile(SlideFile):
    """The file's largest image series, in 8-bit RGB: interleaved, planar or as three channels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        tiff = tifffile.TiffFile(path)
        series_index, series = max(enumerate(tiff.series), key=lambda item: item[1].size)
        levels = [[page.aspage() for page in level.pages if page] for level in series.levels]
        self._tile_decoder = TiffTileDecoder(tiff, levels)
        base_page = levels[0][0]
        if (
            series.dtype != "uint8"
            or len(levels[0]) * base_page.samplesperpixel not in (3, 4)
            or not set(series.axes) <= set("CSYX")
        ):
            raise CaseError(
                path,
                f"expected an OME-TIFF with one 8-bit RGB plane, got {series.dtype} of shape "
                f"{series.shape} ({series.axes}). Fluorescence slides are not supported. In "
                "QuPath, export it as rendered RGB.",
            )
        self.size = base_page.imagewidth, base_page.imagelength
        self.bounds = (0, 0, *self.size)
        self.downsamples = [base_page.imagewidth / pages[0].imagewidth for pages in levels]
        metadata = ElementTree.fromstring(tiff.ome_metadata or "")
        pixels_element = metadata.findall("{*}Image/{*}Pixels")[series_index]
        mpp_x, mpp_y = (
            float(pixels_element.get(f"PhysicalSize{axis}", 0))
            * _MICRONS_PER_UNIT.get(pixels_element.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
        self.mpp = sanitize_mpp(mpp_x, mpp_y)

    def _read_region(
        self, location: tuple[int, int], level: int, size: tuple[int, int]
    ) -> ImageArray | None:
        downsample = self.downsamples[level]
        level_location = (location[0] / downsample, location[1] / downsample)
        return self._tile_decoder.read_region(level, level_location, size)


def is_ome_slide(path: Path) -> bool:
    """Return whether `path` is a tiled OME-TIFF that is pyramidal or in color."""
    try:
        with translate_decoder_errors(path), tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return bool(
                tiff.is_ome and page.is_tiled and (page.subifds or page.samplesperpixel > 2)
            )
    except CaseError:  # The file's reader reports the error.
        return False

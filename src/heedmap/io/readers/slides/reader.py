"""The reader for whole-slide images."""

from dataclasses import replace
from pathlib import Path

from heedmap.data.bag import Scan
from heedmap.data.case import Source
from heedmap.data.specs import Preprocessing
from heedmap.io.readers.base import DiscoveryContext, ImageReader, match_suffix
from heedmap.io.readers.images import TIFF_SUFFIXES
from heedmap.io.readers.slides.pyramid import EXPORT_REMEDY
from heedmap.io.readers.slides.tiling import SUFFIXES, create_slide_source, is_slide, open_slide
from heedmap.utils.errors import CaseError

_UNSUPPORTED_SUFFIXES = (".qptiff", ".vsi", ".isyntax", ".kfb", ".sdpc")


class SlideReader(ImageReader):
    format = "slide"
    description = "slides"
    suffixes = (*SUFFIXES, *TIFF_SUFFIXES, *_UNSUPPORTED_SUFFIXES)

    def can_read(self, path: Path) -> bool:
        if suffix := match_suffix(path.name, _UNSUPPORTED_SUFFIXES):
            raise CaseError(path, f"OpenSlide does not support {suffix} slides. {EXPORT_REMEDY}")
        return is_slide(path)

    def read(self, source: Source, preprocessing: Preprocessing) -> Scan:
        return open_slide(source, preprocessing)

    def create_source(self, path: Path, name: str, context: DiscoveryContext) -> Source:
        return replace(create_slide_source(path, context.mpp), name=name)

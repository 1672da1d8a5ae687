"""The registered readers. Registration is static, so every worker process has the same ones."""

from pkgutil import resolve_name

from heedmap.data.case import Source
from heedmap.io.readers.base import ImageReader
from heedmap.utils.errors import CaseError

# Name: "module:class" in heedmap.io.readers. The first reader that accepts a file reads it.
_REGISTRATIONS = {
    "slide": "slides.reader:SlideReader",
    "picture": "image_files:ImageFileReader",
    "stack": "image_files:StackReader",
    "nifti": "nifti:NiftiReader",
    "itk": "itk:ItkReader",
    "features": "features.reader:FeatureReader",
    "dicom": "dicom.reader:DicomReader",
    "array": "arrays:ArrayReader",
}
READERS: dict[str, ImageReader] = {
    name: resolve_name(f"heedmap.io.readers.{target}")() for name, target in _REGISTRATIONS.items()
}
_READERS_BY_FORMAT = {
    format_name: [reader for reader in READERS.values() if reader.format == format_name]
    for format_name in {reader.format for reader in READERS.values()}
}


def get_reader(source: Source) -> ImageReader:
    """Return the reader of `source.format`. `can_read` selects among readers that share one."""
    if not (readers := _READERS_BY_FORMAT.get(source.format)):
        reason = f'expected a registered format, got "{source.format}". Upgrade heedmap.'
        raise CaseError(source.path, reason)
    for reader in readers[:-1]:
        if reader.can_read(source.path):
            return reader
    return readers[-1]

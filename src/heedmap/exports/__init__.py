"""The registry of `export --to` formats. The CLI imports it, so writers are imported lazily."""

from typing import NamedTuple


class ExportFormat(NamedTuple):
    """The registration of an export format.

    Attributes:
        writer: A `CaseWriter` as `module:function`, relative to this package.
        usage: Text that follows the format's name in `--help`, such as "for slides".
    """

    writer: str
    usage: str = ""


EXPORT_FORMATS = {
    "qupath": ExportFormat("qupath:write_qupath", "for slides"),
    "nifti": ExportFormat("nifti_maps:write_nifti", "for volumes"),
    "dicom": ExportFormat("dicom.writer:write_dicom"),
    "png": ExportFormat("png_maps:write_png"),
}


def describe_formats() -> str:
    """Return the help text of `--to`."""
    *others, last = (f"{name} {entry.usage}".strip() for name, entry in EXPORT_FORMATS.items())
    return f"{', '.join(others)} or {last}."

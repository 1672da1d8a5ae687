"""The reader for NRRD and MetaImage volumes, which are processed like NIfTI."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.data.case import Source
from heedmap.io.decoder_errors import CorruptFileError
from heedmap.io.readers.base import DiscoveryContext
from heedmap.io.readers.volume import VolumeReader
from heedmap.io.volumes import LPS_TO_RAS, check_volume_header

_DETACHED_HEADER_SUFFIXES = (".nhdr", ".mhd")
_DATA_FILE_PATTERN = re.compile(r"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)


class ItkReader(VolumeReader):
    format = "nifti"
    description = "NRRD, MHA"
    suffixes = (".nrrd", ".mha", *_DETACHED_HEADER_SUFFIXES)

    def create_source(self, path: Path, name: str, context: DiscoveryContext) -> Source:
        files: tuple[Path, ...] = (path,)
        with suppress(OSError):  # `read` reports the error.
            if path.suffix.lower() in _DETACHED_HEADER_SUFFIXES:
                header = path.read_text(encoding="utf-8", errors="replace")
                data_files = (path.parent / entry for entry in _DATA_FILE_PATTERN.findall(header))
                files = (path, *filter(Path.is_file, data_files))
        return Source(self.format, self.kind, path, files, context.modality, name)

    def read_volume(self, path: Path) -> tuple[NDArray, NDArray]:
        values, affine = read_components(path, can_have_components=False)
        return values[0], affine


def read_metadata(path: Path) -> dict[str, str]:
    """Return the header's key-value pairs, without reading the voxels."""
    with _open_file_reader(path) as reader:
        return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def read_components(path: Path, *, can_have_components: bool) -> tuple[NDArray, NDArray]:
    """Return the voxels (components, i, j, k), and the affine from (i, j, k) to RAS millimeters.

    Args:
        can_have_components: Whether to accept a fourth axis, or several values per voxel.
    """
    import SimpleITK

    with _open_file_reader(path) as reader:
        ndim = reader.GetDimension()
        spatial_ndim = min(3, ndim)
        axis_vectors = np.reshape(reader.GetDirection(), (ndim, ndim)) * reader.GetSpacing()
        affine = np.eye(4)
        affine[:spatial_ndim, :spatial_ndim] = axis_vectors[:spatial_ndim, :spatial_ndim]
        affine[:spatial_ndim, 3] = reader.GetOrigin()[:spatial_ndim]
        component_count = reader.GetNumberOfComponents()
        shape = (*reader.GetSize(), 1, 1, component_count)
        pixel_type = SimpleITK.GetPixelIDValueAsString(reader.GetPixelID())
        check_volume_header(
            path,
            shape[:3] if can_have_components else shape,
            affine,
            has_real_scalar_voxels="complex" not in pixel_type,
        )
        values = SimpleITK.GetArrayFromImage(reader.Execute()).T
    if component_count == 1:
        values = np.moveaxis(values.reshape(*shape[:3], -1), -1, 0)
    return values.reshape(-1, *shape[:3]), LPS_TO_RAS @ affine


@contextmanager
def _open_file_reader(path: Path) -> Iterator[Any]:
    """Yield a `SimpleITK.ImageFileReader` that has read the header."""
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if path.suffix.lower().startswith(".n") else "MetaImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        yield reader
    except RuntimeError as error:
        raise CorruptFileError("cannot read the header or the voxel data") from error

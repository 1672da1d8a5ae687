"""The reader for NIfTI volumes."""

import gzip
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.data.case import Source
from heedmap.data.geometry import build_slice_geometry
from heedmap.data.specs import Preprocessing
from heedmap.io.decoder_errors import CorruptFileError, check_image_size
from heedmap.io.hounsfield import MAX_AIR_HU, infer_modality, replace_non_finite
from heedmap.io.readers.volume import VolumeReader
from heedmap.io.volumes import VoxelVolume, build_anatomical_grid, check_volume_header

_SPATIAL_HEADER_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


class NiftiReader(VolumeReader):
    format = "nifti"
    description = "NIfTI"
    suffixes = (".nii", ".nii.gz")

    def read(self, source: Source, preprocessing: Preprocessing) -> VoxelVolume:
        image, shape = _load_nifti(source.path)
        header = {
            field: np.nan_to_num(image.header[field]).tolist() for field in _SPATIAL_HEADER_FIELDS
        }
        grid = replace(build_anatomical_grid(shape, image.affine), header=header)
        slice_count, height, width = grid.display_shape
        check_image_size(source.path, width=width, height=height, slice_count=slice_count)
        raw_slices = grid.to_display_orientation(_map_raw_voxels(source.path, image.dataobj, shape))
        modality = source.modality or self.read_modality(source)

        def read_slice(index: int) -> NDArray[np.float32]:
            values = _apply_scaling(np.ascontiguousarray(raw_slices[index]), image.dataobj)
            return replace_non_finite(values, modality)

        notes = []
        if not (image.header["sform_code"] or image.header["qform_code"]):
            notes.append("The header specifies no orientation, so left and right may be swapped.")
        return VoxelVolume(build_slice_geometry(grid, None, notes), read_slice, modality)

    def read_volume(self, path: Path) -> tuple[NDArray, NDArray]:
        image, shape = _load_nifti(path)
        return np.asarray(image.dataobj).reshape(shape), image.affine

    def read_modality(self, source: Source) -> str:
        from nibabel.openers import ImageOpener

        image, shape = _load_nifti(source.path)
        proxy = image.dataobj
        if proxy.dtype.kind == "u" and proxy.slope > 0 and proxy.inter > MAX_AIR_HU:
            return "MR"

        def iter_slices() -> Iterator[NDArray]:
            with ImageOpener(str(source.path)) as file:
                file.seek(proxy.offset)
                for _ in range(shape[2]):
                    buffer = file.read(shape[0] * shape[1] * proxy.dtype.itemsize)
                    if len(buffer) % proxy.dtype.itemsize:
                        raise CorruptFileError("unexpected end of file within a voxel")
                    yield _apply_scaling(np.frombuffer(buffer, proxy.dtype), proxy)

        return infer_modality(iter_slices(), math.prod(shape))


def _load_nifti(path: Path) -> tuple[Any, tuple[int, ...]]:
    """Return the validated nibabel image, without reading its voxels, and its (i, j, k) shape."""
    import nibabel as nib

    image: Any = nib.load(path)
    shape = tuple(int(size) for size in (*image.shape, 1, 1))
    check_volume_header(
        path, shape, image.affine, has_real_scalar_voxels=image.get_data_dtype().kind in "iuf"
    )
    return image, shape[:3]


def _map_raw_voxels(path: Path, proxy: Any, shape: tuple[int, ...]) -> NDArray:
    """Memory-map the unscaled voxels. Decompressing to the end also verifies the gzip checksum."""
    is_compressed = path.suffix.lower() == ".gz"
    with tempfile.TemporaryFile() if is_compressed else path.open("rb") as file:
        if is_compressed:
            with gzip.open(path) as gzip_file:
                shutil.copyfileobj(gzip_file, file, 2**20)
        voxel_count = (file.seek(0, os.SEEK_END) - proxy.offset) // proxy.dtype.itemsize
        expected_count = math.prod(shape)
        if not 0 <= voxel_count - expected_count < shape[0] * shape[1]:
            raise CorruptFileError(
                f"expected {expected_count:,} voxels from the header, got {voxel_count:,}"
            )
        return np.asarray(np.memmap(file, proxy.dtype, "r", proxy.offset, shape, order="F"))


def _apply_scaling(raw_values: NDArray, proxy: Any) -> NDArray[np.float32]:
    return (raw_values.astype(np.float64) * proxy.slope + proxy.inter).astype(np.float32)

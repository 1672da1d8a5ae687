"""The base class for formats that store one volume and its affine, but no modality."""

from abc import abstractmethod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heedmap.data.case import Source
from heedmap.data.geometry import build_slice_geometry
from heedmap.data.specs import Preprocessing
from heedmap.io.decoder_errors import check_image_size
from heedmap.io.hounsfield import infer_modality, replace_non_finite
from heedmap.io.readers.base import ImageReader
from heedmap.io.volumes import VoxelVolume, build_anatomical_grid


class VolumeReader(ImageReader):
    """Reads volumetric scans and segmentation masks.

    A subclass sets `format` and `suffixes`, and implements `read_volume`. This class provides
    reorientation, modality inference and replacement of non-finite values.
    """

    kind = "volume"
    supports_hounsfield_units = infers_modality = has_world_coordinates = True

    @abstractmethod
    def read_volume(self, path: Path) -> tuple[NDArray, NDArray]:
        """Decode a file. Call `volumes.check_volume_header` before reading the voxels.

        Args:
            path: A scan or mask file that `can_read` accepted.

        Returns:
            The voxels in storage order, (i, j, k), with any slope and intercept applied
            (Hounsfield units for CT), and the (4, 4) affine from voxel indices to RAS millimeters.

        Raises:
            CaseError: If the file is not one scalar 3-D volume. The caller translates decoder
                exceptions and `CorruptFileError`.
        """

    def read(self, source: Source, preprocessing: Preprocessing) -> VoxelVolume:
        values, affine = self.read_volume(source.path)
        grid = build_anatomical_grid(values.shape, affine)
        slice_count, height, width = grid.display_shape
        check_image_size(source.path, width=width, height=height, slice_count=slice_count)
        slices = grid.to_display_orientation(values)
        modality = source.modality or infer_modality(values.T, values.size)
        return VoxelVolume(
            build_slice_geometry(grid, None),
            lambda index: replace_non_finite(slices[index].astype(np.float32), modality),
            modality,
        )

    def read_modality(self, source: Source) -> str:
        values = self.read_volume(source.path)[0]
        return infer_modality(values.T, values.size)

"""Export of heatmap volumes as NIfTI files that align with the scan in 3D Slicer and ITK-SNAP."""

from pathlib import Path

import nibabel as nib
from numpy.typing import NDArray

from heedmap.data.geometry import VoxelGrid
from heedmap.exports.case import ExportedCase, build_file_stem
from heedmap.exports.resampling import resample_to_uniform_grid
from heedmap.layouts import SliceLayout
from heedmap.utils.errors import CaseError
from heedmap.utils.files import build_safe_path, write_atomically


def write_nifti(case: ExportedCase, output_directory: Path) -> list[Path]:
    """Write the scores as `CASE/FINDING.nii.gz`, or `CASE/FINDING.ROLE.nii.gz` for each source."""
    geometries = case.where.geometry
    grids = {index: geometry.grid for index, geometry in enumerate(geometries) if geometry.grid}
    if not grids:
        raise CaseError(
            None,
            "expected a volume with a voxel grid for --to nifti, got a source of kind "
            f'"{geometries[0].kind}". Use --to png, or --to qupath for slides.',
        )
    paths = []
    for finding_index in range(len(case.findings)):
        for source_index, grid in grids.items():
            stem = build_file_stem(case, finding_index, source_index)
            path = output_directory / build_safe_path(stem, ".nii.gz")
            voxels = SliceLayout().render_heatmap_volume(case.where, finding_index, source_index)
            with write_atomically(path) as temporary_path:
                nib.save(_build_nifti_image(voxels, grid), temporary_path)
            paths.append(path)
    return paths


def _build_nifti_image(voxels: NDArray, grid: VoxelGrid) -> nib.Nifti1Image:
    voxels, affine = resample_to_uniform_grid(voxels, grid)
    image = nib.Nifti1Image(voxels, None)
    image.header.set_xyzt_units("mm")
    if grid.header:
        for field, value in grid.header.items():
            image.header[field] = value
    else:
        image.header.set_qform(affine, "scanner")
        image.header.set_sform(affine, "scanner")
    return image

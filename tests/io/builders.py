"""Helpers that write small DICOM, NIfTI and image files, and read their frames."""

from pathlib import Path

import data_store
import nibabel as nib
import numpy as np
import pydicom
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid

from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.scans import open_scan

AXIAL = (1, 0, 0, 0, 1, 0)
CORONAL = (1, 0, 0, 0, 0, -1)
SAGITTAL = (0, 1, 0, 0, 0, -1)
PATIENT_ATTRIBUTES = {
    "PatientName": "Quixote^Alonso",
    "PatientID": "MRN7654321",
    "PatientBirthDate": "19470929",
    "AccessionNumber": "ACC998877",
}
MR_ATTRIBUTES = {"Modality": "MR", "SOPClassUID": uid.MRImageStorage}
PATIENT_IDENTIFIERS = ("Quixote", "Alonso", "MRN7654321", "19470929", "ACC998877")


def find_sample_dicom(filename):
    """Return the path of a sample file from pydicom-data or pydicom."""
    directories = (Path(package.__file__).parent / "data" for package in (data_store, pydicom))
    return next(path for directory in directories for path in directory.rglob(filename))


def create_phantom(slice_count=6, row_count=32, column_count=40, *, seed=0):
    """Return an asymmetric head phantom (brain, skull, air): int16 HU, (slices, rows, columns)."""
    y, x = np.ogrid[-1 : 1 : row_count * 1j, -1 : 1 : column_count * 1j]
    radius = np.hypot(x, y)
    brain = np.random.default_rng(seed).integers(10, 70, (slice_count, row_count, column_count))
    return np.select([radius < 0.65, radius < 0.8], [brain, 900], -1000).astype(np.int16)


def create_sequence(**attributes):
    """Return a DICOM sequence with one item. None omits an attribute."""
    item = Dataset()
    item.update({keyword: value for keyword, value in attributes.items() if value is not None})
    return [item]


def write_dicom(path, pixels, *, syntax=None, private_elements=(), **attributes):
    """Write (rows, columns) or (frames, rows, columns) `pixels`. None omits an attribute.

    `private_elements` is a list of (creator, group, offset, VR, value).
    """
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    attributes = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        **PATIENT_ATTRIBUTES,
        **attributes,
    }
    dataset.update({keyword: value for keyword, value in attributes.items() if value is not None})
    for creator, group, offset, vr, value in private_elements:
        dataset.private_block(group, creator, create=True).add_new(offset, vr, value)
    if syntax in (uid.DeflatedExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
        dataset.file_meta.TransferSyntaxUID = syntax
    elif syntax:
        dataset.compress(syntax, generate_instance_uid=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def write_radiograph(path, pixels, **attributes):
    defaults = {"Modality": "DX", "SOPClassUID": uid.DigitalXRayImageStorageForPresentation}
    return write_dicom(path, pixels, **defaults | attributes)


def write_series(
    directory,
    volume,
    *,
    name_template="{}.dcm",
    orientation=AXIAL,
    spacing=(1, 1, 5),
    origin=(0, 0, 0),
    positions=None,
    get_slice_attributes=lambda index: {},
    **attributes,
):
    """Write a (slices, rows, columns) `volume` as a CT series, and return its paths.

    Args:
        name_template: The filename, formatted with the one-based Instance Number.
        spacing: Millimeters between (columns, rows, slices).
        positions: Each slice's LPS position. Defaults to uniform steps from `origin`.
        get_slice_attributes: Returns the attribute overrides for a slice index.
    """
    if positions is None:
        step = np.cross(orientation[:3], orientation[3:]) * spacing[2]
        positions = np.add(origin, np.arange(len(volume))[:, None] * step)
    series_attributes = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 2,
        "ImageOrientationPatient": [round(float(value), 7) for value in orientation],
        "PixelSpacing": [spacing[1], spacing[0]],
        "SliceThickness": spacing[2],
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
    }
    paths = []
    for index, (pixels, position) in enumerate(zip(volume, positions, strict=True)):
        defaults = series_attributes | {
            "InstanceNumber": index + 1,
            "ImagePositionPatient": [round(float(value), 5) for value in position],
        }
        path = Path(directory) / name_template.format(index + 1)
        paths.append(
            write_dicom(path, pixels, **defaults | attributes | get_slice_attributes(index))
        )
    return paths


def write_nifti_scan(path, volume, *, axes="LPS", spacing=(1, 1, 5), origin=(0, 0, 0)):
    """Write the NIfTI equivalent of an axial `write_series`, stored with the axis codes `axes`."""
    affine = np.diag([-1.0, -1, 1, 1]) @ nib.affines.from_matvec(np.diag(spacing), origin)
    to_orientation = nib.orientations.axcodes2ornt
    transform = nib.orientations.ornt_transform(to_orientation("LPS"), to_orientation(axes))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(volume.T, affine).as_reoriented(transform), path)
    return Path(path)


def write_image(path, pixels=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.zeros((8, 8), np.uint8) if pixels is None else pixels).save(path, **options)
    return Path(path)


def open_single_scan(path, windows=(), **options):
    """Open the only case under `path`. `options` are passed to `find_cases`."""
    (case,), failures = find_cases([path], **options)
    assert not failures
    return open_scan(case.sources[0], Preprocessing(windows))


def stack_frames(scan):
    return np.stack([scan.read_frame(index) for index in range(len(scan.coords))])


def read_frames(path, windows=(), **options):
    return stack_frames(open_single_scan(path, windows, **options))

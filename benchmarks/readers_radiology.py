"""Frames per second of each image and volume reader, versus decoding alone with its library.

heedmap's time also includes case discovery, header validation, slice sorting and conversion to 8
bits. Both run in one thread. `--quick` reduces the size of every input.
"""

import os
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import SimpleITK
from common import print_row, time_interleaved
from PIL import Image

from heedmap.data.specs import Preprocessing
from heedmap.io.discovery import find_cases
from heedmap.io.scans import open_scan

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.io import builders

IS_QUICK_RUN = "--quick" in sys.argv
ROUND_COUNT = 1 if IS_QUICK_RUN else 3
# Each shape is (frame count, side length in pixels).
IMAGE_SHAPES = [(2, 64)] if IS_QUICK_RUN else [(50, 448), (5, 3000)]
VOLUME_SHAPES = [(3, 64)] if IS_QUICK_RUN else [(30, 256), (300, 512)]
FILE_COUNTS = [200, 2000] if IS_QUICK_RUN else [10_000, 100_000, 1_000_000]


def read_with_pillow(path):
    with Image.open(path) as image:
        return np.asarray(image)


def read_with_pydicom(path):
    return pydicom.dcmread(path).pixel_array


def read_with_nibabel(path):
    return np.asarray(nibabel.load(path, mmap=False).dataobj)


def read_with_itk(path):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))


def create_frame_writer(write_frame, filename_template, dtype, scale):
    """Return a function that writes one file per slice of a volume."""

    def write_frames(directory, volume):
        for index, pixels in enumerate((volume.clip(0, 255) * scale).astype(dtype)):
            write_frame(directory / filename_template.format(index), pixels)

    return write_frames


def create_series_writer(transfer_syntax):
    return lambda directory, volume: builders.write_series(
        directory, volume, syntax=transfer_syntax
    )


def create_nifti_writer(filename):
    return lambda directory, volume: builders.write_nifti_scan(directory / filename, volume)


def create_itk_writer(filename, *, is_compressed):
    def write_volume(directory, volume):
        SimpleITK.WriteImage(
            SimpleITK.GetImageFromArray(volume), directory / filename, is_compressed
        )

    return write_volume


# Each value is (input shapes, writer, the library's decoder).
FORMATS = {
    "JPEG": (
        IMAGE_SHAPES,
        create_frame_writer(builders.write_image, "{}.jpg", np.uint8, 1),
        read_with_pillow,
    ),
    "16-bit PNG": (
        IMAGE_SHAPES,
        create_frame_writer(builders.write_image, "{}.png", np.uint16, 16),
        read_with_pillow,
    ),
    "DICOM X-ray": (
        IMAGE_SHAPES,
        create_frame_writer(builders.write_radiograph, "{}", np.uint16, 16),
        read_with_pydicom,
    ),
    "JPEG slices": (
        VOLUME_SHAPES,
        create_frame_writer(builders.write_image, "p/{}.jpg", np.uint8, 1),
        read_with_pillow,
    ),
    "DICOM CT": (VOLUME_SHAPES, create_series_writer(None), read_with_pydicom),
    "DICOM CT, JPEG 2000": (
        VOLUME_SHAPES,
        create_series_writer(pydicom.uid.JPEG2000Lossless),
        read_with_pydicom,
    ),
    "DICOM CT, deflated": (
        VOLUME_SHAPES,
        create_series_writer(pydicom.uid.DeflatedExplicitVRLittleEndian),
        read_with_pydicom,
    ),
    "NRRD, gzip": (VOLUME_SHAPES, create_itk_writer("a.nrrd", is_compressed=True), read_with_itk),
    "MHA": (VOLUME_SHAPES, create_itk_writer("a.mha", is_compressed=False), read_with_itk),
    "NIfTI": (VOLUME_SHAPES, create_nifti_writer("a.nii"), read_with_nibabel),
    "NIfTI, gzip": (VOLUME_SHAPES, create_nifti_writer("a.nii.gz"), read_with_nibabel),
}


def read_all_frames(directory):
    for case in find_cases([directory])[0]:
        scan = open_scan(case.sources[0], Preprocessing())
        for index in range(len(scan.coords)):
            scan.read_frame(index)


def benchmark_reader(format_name, frame_count, image_size, write_volume, decode_file):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_volume(directory, builders.create_phantom(frame_count, image_size, image_size))
        paths = [path for path in directory.rglob("*") if path.is_file()]
        durations = time_interleaved(
            lambda: read_all_frames(directory),
            lambda: [decode_file(path).shape for path in paths],
            round_count=ROUND_COUNT,
        )
    throughputs = (round(frame_count / seconds) for seconds in durations)
    print_row(format_name, f"{frame_count} × {image_size}²", *throughputs)


def benchmark_discovery(file_count):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for index in range(file_count):
            (directory / f"{index:08}_000.png").touch()
        durations = time_interleaved(
            lambda: find_cases([directory]), lambda: list(os.walk(directory)), round_count=1
        )
    print_row(f"{file_count:,}", *durations)


if __name__ == "__main__":
    print_row("reader", "frames", "heedmap, frames/s", "decoding only, frames/s")
    print_row(*["---"] * 4)
    for format_name, (shapes, write_volume, decode_file) in FORMATS.items():
        for frame_count, image_size in shapes:
            benchmark_reader(format_name, frame_count, image_size, write_volume, decode_file)
    print()
    print_row("images in a directory", "case discovery, s", "os.walk, s")
    print_row(*["---"] * 3)
    for file_count in FILE_COUNTS:
        benchmark_discovery(file_count)

"""Writers of small DICOM sources with multiple frames or color."""

import numpy as np
import pydicom
from pydicom import uid

from heedmap.exports.dicom.source_frames import build_dataset
from tests.io.builders import AXIAL, create_phantom, write_dicom


def create_frames(frame_count=4):
    """Return uint16 (frames, 32, 40)."""
    return (create_phantom(frame_count) + 1000).astype(np.uint16)


def write_color_dicom(path, pixels, **attributes):
    """Write uint8 `pixels` of shape ([frames,] rows, columns, 3)."""
    dataset = pydicom.dcmread(write_dicom(path, pixels[..., 0], **attributes))
    dataset.set_pixel_data(pixels, "RGB", 8)
    dataset.save_as(path)
    return path


def write_enhanced_dicom(path, heights, *, shared_groups=(), **attributes):
    """Write an Enhanced MR instance with an axial frame of 0.5 × 0.8 mm pixels at each height."""
    shared_groups = {
        "PlaneOrientationSequence": [build_dataset(ImageOrientationPatient=list(AXIAL))],
        "PixelMeasuresSequence": [build_dataset(PixelSpacing=[0.5, 0.8], SliceThickness=2)],
        **dict(shared_groups),
    }
    positions = [build_dataset(ImagePositionPatient=[10, 20, height]) for height in heights]
    defaults = {
        "SOPClassUID": uid.EnhancedMRImageStorage,
        "Modality": "MR",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": "1.2.3.4",
        "FrameOfReferenceUID": "1.2.3.5",
        "SharedFunctionalGroupsSequence": [build_dataset(**shared_groups)],
        "PerFrameFunctionalGroupsSequence": [
            build_dataset(PlanePositionSequence=[position]) for position in positions
        ],
    }
    return write_dicom(path, create_frames(len(heights)), **defaults | attributes)

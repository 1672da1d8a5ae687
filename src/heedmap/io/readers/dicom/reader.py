"""The reader for DICOM. Importing it does not import pydicom."""

from itertools import chain
from pathlib import Path

from heedmap.data.bag import Scan
from heedmap.data.case import Case, Source
from heedmap.data.specs import Preprocessing
from heedmap.io.readers.base import DiscoveryContext, FileGroups, ImageReader
from heedmap.io.readers.dicom import SUFFIXES
from heedmap.io.readers.stacks import compute_name_pattern
from heedmap.io.volumes import VoxelVolume
from heedmap.utils.errors import Failure

# A file without a preamble starts with a tag of group 0002 or 0008 and an element below 0100.
_GROUP_PREFIXES = (b"\x02\0", b"\x08\0", b"\0\x08")


class DicomReader(ImageReader):
    format = "dicom"
    description = "DICOM"
    suffixes = SUFFIXES
    supports_hounsfield_units = has_world_coordinates = redacts_errors = True

    def can_read(self, path: Path) -> bool:
        if (has_suffix := super().can_read(path)) or not path.is_file():
            return has_suffix
        with path.open("rb") as file:
            header = file.read(132)
        is_dataset = header.startswith(_GROUP_PREFIXES) and len(header) == 132 and 0 in header[2:4]
        return header[128:] == b"DICM" or is_dataset

    def read(self, source: Source, preprocessing: Preprocessing) -> Scan | VoxelVolume:
        from heedmap.io.readers.dicom.images import open_dicom

        return open_dicom(source, preprocessing.bit_depth_step)

    def find_cases(self, files: FileGroups, context: DiscoveryContext) -> list[Case | Failure]:
        from heedmap.io.readers.dicom.studies import find_dicom_cases

        return find_dicom_cases(list(chain.from_iterable(files)), context)

    def find_corrupt_files(
        self, detected_files: list[Path], unknown_files: list[Path]
    ) -> list[Path]:
        """Match by name pattern: among IM1, IM2 and IM4, an undetected IM3 is a corrupt slice."""
        patterns = {compute_name_pattern(path.name) for path in detected_files}
        return [path for path in unknown_files if compute_name_pattern(path.name) in patterns]

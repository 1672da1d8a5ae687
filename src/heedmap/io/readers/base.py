"""The interface that every reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from heedmap.data.bag import Scan
from heedmap.data.case import Case, Source, SourceKind
from heedmap.data.specs import SERIES_RULES, Preprocessing
from heedmap.io.volumes import VoxelVolume
from heedmap.utils.errors import Failure

if TYPE_CHECKING:
    from heedmap.io.file_tree import FileTree

type FileGroups = list[list[Path]]
"""One non-empty, sorted list of files per directory."""


@dataclass(frozen=True)
class DiscoveryContext:
    """The inputs and options of one `discovery.find_cases` call.

    Attributes:
        tree: The listed files. `tree.make_id` converts a path to a case ID.
        files_by_reader: The detected files by registered reader name.
        is_root_volume_allowed: Whether numbered images in `tree.root` form one volume.
        series: The `--series` selector.
        sequence: The MR sequence to read if `series` is None.
        modality: The canonical modality of files that do not specify one.
        mpp: Microns per level-0 pixel of slides that do not specify a resolution.
        slides_directory: The directory of the slides from which feature files were extracted.
        b_value: The b-value at which to read diffusion series.
        series_rules: The version of the series selection rules, as in `ReadingSpec`.
    """

    tree: "FileTree"
    files_by_reader: dict[str, FileGroups]
    is_root_volume_allowed: bool
    series: str | None
    sequence: str | None
    modality: str | None
    mpp: float | None
    slides_directory: str | Path | None
    b_value: int | None = None
    series_rules: int = SERIES_RULES


class ImageReader(ABC):
    """Detects and decodes one format. Instances are stateless, and import their decoder lazily.

    A subclass sets `format` and `suffixes`, and implements `read`.

    Attributes:
        format: The `Source.format` that it reads. It is stored in results and enters cache keys.
        description: The format's name in error messages.
        suffixes: Lowercase single or double extensions, such as ".nii.gz".
        kind: The `Source.kind` that the default `create_source` assigns.
        supports_hounsfield_units: Whether `read` returns a CT volume as a `VoxelVolume`.
        infers_modality: Whether `read_modality` decodes voxels, because the header has no modality.
        has_world_coordinates: Whether masks are aligned to its volumes by affine, not by index.
        redacts_errors: Whether to omit decoder messages, which may quote patient data.
    """

    format: str
    description = ""
    suffixes: tuple[str, ...] = ()
    kind: SourceKind = "image"
    supports_hounsfield_units = False
    infers_modality = False
    has_world_coordinates = False
    redacts_errors = False

    def can_read(self, path: Path) -> bool:
        """Detect the format. The default implementation checks only the extension.

        Args:
            path: A file. Discovery passes files with one of `suffixes` or no registered suffix.

        Returns:
            Whether `path` is in this format.

        Raises:
            CaseError: If `path` is an unsupported variant of this format.
        """
        return path.name.lower().endswith(self.suffixes)

    @abstractmethod
    def read(self, source: Source, preprocessing: Preprocessing) -> Scan | VoxelVolume:
        """Open a source. Frames may be decoded lazily.

        Args:
            source: A source whose `format` is this reader's.
            preprocessing: The bit depth and tiling settings. The caller applies windows and CLAHE.

        Returns:
            A `Scan` of uint8 frames, (rows, columns) or RGB (rows, columns, 3), or a `VoxelVolume`
            of float32 (rows, columns) slices, which the caller windows or rescales.

        Raises:
            CaseError: If the source is invalid. The caller translates decoder exceptions.
        """

    def read_modality(self, source: Source) -> str | None:
        """Infer the modality from the file's content. Called only if `infers_modality` is set.

        Args:
            source: A source whose `modality` is None.

        Returns:
            A canonical modality name such as "CT" or "MR", or None if it is unknown.
        """
        return None

    def create_source(self, path: Path, name: str, context: DiscoveryContext) -> Source:
        """Describe one file without decoding its pixels.

        Args:
            path: A file that `can_read` accepted.
            name: The value of `Source.name`.
            context: The discovery options.

        Returns:
            A source whose `files` lists every file that `read` depends on.
        """
        return Source(self.format, self.kind, path, (path,), context.modality, name)

    def create_case(self, path: Path, context: DiscoveryContext) -> Case:
        """Create the case of one file.

        Args:
            path: A file that `can_read` accepted.
            context: The discovery options.

        Returns:
            A single-source case whose ID is the relative path without its extension.
        """
        case_id = context.tree.make_id(path, strip_suffix=match_suffix(path.name, self.suffixes))
        return Case(case_id, (self.create_source(path, case_id, context),))

    def find_cases(self, files: FileGroups, context: DiscoveryContext) -> Iterable[Case | Failure]:
        """Group files into cases without decoding pixels. The default is one case per file.

        Args:
            files: The files that were assigned to this reader, one list per directory.
            context: The discovery options.

        Returns:
            The cases, and a `Failure` for each invalid one. The caller makes case IDs unique.
        """
        return (self.create_case(path, context) for path in chain.from_iterable(files))

    def find_corrupt_files(
        self, detected_files: list[Path], unknown_files: list[Path]
    ) -> list[Path]:
        """Identify files of this format that are too corrupt for `can_read` to detect.

        Args:
            detected_files: The files of one directory that `can_read` accepted.
            unknown_files: The files of that directory that no reader accepted.

        Returns:
            The subset of `unknown_files` to pass to `find_cases` as well. Empty by default.
        """
        return []


def match_suffix(filename: str, suffixes: Container[str]) -> str:
    """Return the longest of `suffixes` that ends the lowercased `filename`, or an empty string."""
    lowercase_name = filename.lower()
    last_dot_index = lowercase_name.rfind(".")
    double_suffix = lowercase_name[lowercase_name.rfind(".", 0, last_dot_index) :]
    if double_suffix in suffixes:
        return double_suffix
    single_suffix = lowercase_name[last_dot_index:]
    return single_suffix if single_suffix in suffixes else ""

"""Discovery of mask files in every format, and of the source that each belongs to."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from numpy.typing import NDArray

from heedmap.annotations.coco import CocoImage, is_json_file, read_coco_file
from heedmap.annotations.sources import MASK_SUFFIX, CaseSource, SourceIndex
from heedmap.annotations.tables import match_findings, normalize_slice_name
from heedmap.data.case import Source
from heedmap.data.geometry import Geometry
from heedmap.dataset.infer.lookup import normalize_id_path
from heedmap.io.masks import read_image_mask, read_volume_mask
from heedmap.io.readers.images import SUFFIXES as IMAGE_SUFFIXES
from heedmap.io.registry import READERS
from heedmap.io.slicer_segmentation import read_slicer_segments
from heedmap.io.volume_files import VOLUME_SUFFIXES
from heedmap.utils.errors import CaseError, HeedmapError
from heedmap.utils.text import quote_names

if TYPE_CHECKING:
    from heedmap.io.dicom_segmentation import SegmentationHeader

_GENERIC_STEM = re.compile(
    r"(?:segmentation|seg|mask|label)s?(?:[_-]?\d+)?(?:\.seg)?", re.IGNORECASE
)

MaskFrames = Iterable[tuple[int, NDArray]]
"""Each frame's index within its source, and its (rows, columns) mask."""


class MaskFile(NamedTuple):
    """The mask of one source, whose pixels have not been read.

    Attributes:
        name: The path relative to `--masks` without its extension, or a COCO image's file name.
        source: The source that it annotates, or None if it matches no case.
        directory_finding: The finding that its first directory is named after, if any.
        segment_names: The names of its segments or categories. Empty for a plain mask.
        read_frames: Returns the union of the named segments, or of all for None.
    """

    path: Path
    name: str
    source: CaseSource | None
    directory_finding: str | None
    segment_names: Collection[str]
    read_frames: Callable[[Collection[str] | None, Source, Geometry], MaskFrames]


class MaskFinder:
    """Lists the masks in a file or a directory."""

    def __init__(self, root: Path, source_index: SourceIndex, findings: Sequence[str]) -> None:
        self._root = root
        self._source_index = source_index
        self._findings = findings

    def find_masks(self) -> list[MaskFile]:
        """Return all masks. JSON files are taken for sidecars, unless there are no other masks."""
        paths = sorted(self._root.rglob("[!.]*")) if self._root.is_dir() else [self._root]
        files = list(filter(Path.is_file, paths))
        masks = [mask for file in files for mask in self._iter_file_masks(file)]
        json_files = (Path(file) for file in files if is_json_file(file))
        return masks or [mask for file in json_files for mask in self._iter_coco_masks(file)]

    def _iter_file_masks(self, file: Path) -> Iterator[MaskFile]:
        if file.name.lower().endswith(VOLUME_SUFFIXES):
            name, finding = self._parse_path(file)
            source = self._find_source(file, name, finding, is_slice=False)
            names = [segment.name for segment in read_slicer_segments(file)] if source else []
            yield MaskFile(file, name, source, finding, names, partial(_read_volume_frames, file))
        elif file.name.lower().endswith(IMAGE_SUFFIXES):
            name, finding = self._parse_path(file)
            source = self._find_source(file, name, finding, is_slice=self._source_index.has_slices)
            yield MaskFile(file, name, source, finding, (), partial(_read_image_frames, file))
        elif READERS["dicom"].can_read(file):
            yield from self._iter_dicom_masks(file)

    def _iter_dicom_masks(self, file: Path) -> Iterator[MaskFile]:
        from heedmap.io.dicom_segmentation import read_segmentation_header

        if not (header := read_segmentation_header(file)):
            return
        name, finding = self._parse_path(file)
        names_by_segment = {}
        for segment_number, names in header.names_by_segment.items():
            matching_names = filter(match_findings(names, self._findings).get, names)
            names_by_segment[segment_number] = next(matching_names, next(iter(names), ""))
        read_frames = partial(_read_dicom_frames, header, names_by_segment)
        sources: Sequence[CaseSource | None] = self._find_referenced_sources(header)
        for source in sources or [self._find_source(file, name, finding, is_slice=False)]:
            yield MaskFile(file, name, source, finding, names_by_segment.values(), read_frames)

    def _iter_coco_masks(self, file: Path) -> Iterator[MaskFile]:
        images = read_coco_file(file)
        if not any(image.has_segmentation for image in images):
            raise HeedmapError(
                f"{file}: expected annotations with a segmentation (--masks), got none. "
                "Pass a file of bounding boxes as --boxes."
            )
        _, finding = self._parse_path(file)
        for image in images:
            name = normalize_id_path(image.file_name)
            source = self._find_source(file, name, None, is_slice=self._source_index.has_slices)
            names = {category for category, _ in image.annotations}
            yield MaskFile(file, name, source, finding, names, partial(_read_coco_frames, image))

    def _parse_path(self, file: Path) -> tuple[str, str | None]:
        """Return a file's name, and the finding that its first directory is named after."""
        root = self._root.parent if file == self._root else self._root
        name = normalize_id_path(file.relative_to(root).as_posix())
        prefix, _, remainder = name.partition("/")
        return name, match_findings([prefix], self._findings).get(prefix) if remainder else None

    def _find_source(
        self, file: Path, name: str, directory_finding: str | None, *, is_slice: bool
    ) -> CaseSource | None:
        """Match `name`, then `name` without its finding directory.

        Args:
            is_slice: Whether the last component of `name` is a slice, not part of the case id.
        """
        names = [name, name.partition("/")[2]] if directory_finding else [name]
        directories = [candidate.rpartition("/")[0] for candidate in names]
        if is_slice:
            names = directories
        elif _GENERIC_STEM.fullmatch(name.rpartition("/")[2]):
            names += directories
        return self._source_index.find_source(file, names)

    def _find_referenced_sources(self, header: "SegmentationHeader") -> list[CaseSource]:
        """Return the source images of a SEG, or else the one volume in its frame of reference."""
        sources = self._find_by_uids(header.instance_uids)
        if not self._source_index.has_slices:
            return sources
        sources = sources or self._find_by_uids(header.series_uids)
        if not sources and header.frame_of_reference_uid:
            sources = self._sources_by_frame_of_reference.get(header.frame_of_reference_uid, [])
        return sources[:1] if len({source.case.id for source in sources}) == 1 else []

    def _find_by_uids(self, uids: Iterable[str]) -> list[CaseSource]:
        sources = (source for uid in uids for source in self._sources_by_alias.get(uid, ()))
        return list({(source.case.id, source.source_index): source for source in sources}.values())

    @cached_property
    def _sources_by_alias(self) -> dict[str, list[CaseSource]]:
        sources_by_alias = defaultdict(list)
        for entry in self._source_index.sources:
            for alias in entry.source.aliases:
                sources_by_alias[alias].append(entry)
        return sources_by_alias

    @cached_property
    def _sources_by_frame_of_reference(self) -> dict[str, list[CaseSource]]:
        from heedmap.io.dicom_segmentation import read_frame_of_reference_uid

        sources_by_uid = defaultdict(list)
        for entry in self._source_index.sources:
            sources_by_uid[read_frame_of_reference_uid(entry.source)].append(entry)
        return sources_by_uid


def _read_volume_frames(
    file: Path, segment_names: Collection[str] | None, source: Source, geometry: Geometry
) -> MaskFrames:
    if not geometry.slice_names:
        raise CaseError(
            file, "expected a 2D mask for a 2D image, got a volume file. Save it as PNG."
        )
    return enumerate(read_volume_mask(file, source, geometry, segment_names))


def _read_image_frames(
    file: Path, segment_names: Collection[str] | None, source: Source, geometry: Geometry
) -> MaskFrames:
    return [(_find_slice_index(file, file.name, geometry), read_image_mask(file, geometry))]


def _read_coco_frames(
    image: CocoImage, segment_names: Collection[str] | None, source: Source, geometry: Geometry
) -> MaskFrames:
    names = segment_names or {category for category, _ in image.annotations}
    slice_index = _find_slice_index(image.path, image.file_name, geometry)
    return [(slice_index, image.rasterize_mask(names, geometry))]


def _read_dicom_frames(
    header: "SegmentationHeader",
    names_by_segment: dict[int, str],
    segment_names: Collection[str] | None,
    source: Source,
    geometry: Geometry,
) -> MaskFrames:
    from heedmap.io.dicom_segmentation import read_segmentation_frames

    segment_numbers = [
        segment_number
        for segment_number, name in names_by_segment.items()
        if segment_names is None or name in segment_names
    ]
    return enumerate(read_segmentation_frames(header, segment_numbers, source, geometry))


def _find_slice_index(file: Path, filename: str, geometry: Geometry) -> int:
    """Return the index of the slice that `filename` is named after, or 0 for a 2-D image."""
    if not geometry.slice_names:
        return 0
    indices_by_name = {
        normalize_slice_name(name): index for index, name in enumerate(geometry.slice_names)
    }
    stem = normalize_id_path(filename).rpartition("/")[2]
    for name in (filename, MASK_SUFFIX.sub("", stem)):
        if (slice_index := indices_by_name.get(normalize_slice_name(name))) is not None:
            return slice_index
    raise CaseError(
        file,
        f"expected the name of a slice of its scan ({quote_names(geometry.slice_names)}), "
        f"got {quote_names([stem])}.",
    )

"""Readers for PNG, JPEG, TIFF and BMP: single images, multi-page files and stacks of slices."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, filterfalse
from pathlib import Path

from heedmap.data.bag import Scan
from heedmap.data.case import Case, Source
from heedmap.data.specs import Preprocessing
from heedmap.io.decoder_errors import check_image_size
from heedmap.io.readers import images
from heedmap.io.readers.base import DiscoveryContext, FileGroups, ImageReader
from heedmap.io.readers.stacks import find_numbered_slices
from heedmap.utils.errors import CaseError


class ImageFileReader(ImageReader):
    format = "picture"
    description = "PNG, JPEG, TIFF, BMP"
    suffixes = images.SUFFIXES

    def read(self, source: Source, preprocessing: Preprocessing) -> Scan:
        bit_depth_step = preprocessing.bit_depth_step
        if source.kind == "image":
            image = images.convert_to_uint8(images.read_image(source.path), bit_depth_step)
            return images.create_image_scan(image)
        pages = images.read_pages(source.path)
        slice_paths = [source.path] * len(pages)
        return images.create_stack_scan(pages.__getitem__, slice_paths, None, bit_depth_step)

    def create_source(self, path: Path, name: str, context: DiscoveryContext) -> Source:
        kind = self.kind
        if path.name.lower().endswith(images.TIFF_SUFFIXES):
            with suppress(CaseError):  # `read` reports the error.
                kind = "volume" if len(images.read_page_sizes(path)) > 1 else "image"
        return Source(self.format, kind, path, (path,), context.modality, name)

    def find_cases(self, files: FileGroups, context: DiscoveryContext) -> Iterator[Case]:
        # Feature extractors write thumbnails, contours and masks with their feature files' stems.
        feature_files = chain.from_iterable(context.files_by_reader.get("features", ()))
        feature_stems = {path.stem for path in feature_files if path.suffix.lower() != ".npy"}
        if feature_stems and any(path.stem in feature_stems for path in chain.from_iterable(files)):
            from heedmap.utils.progress import log  # Deferred: workers do not need tqdm.

            log.info("Excluded the images that accompany the feature files: they are thumbnails.")
            return
        for paths in files:
            directory = paths[0].parent
            can_be_stack = context.is_root_volume_allowed or directory != context.tree.root
            if can_be_stack and (slices := tuple(find_numbered_slices(paths))):
                source = Source(StackReader.format, "volume", directory, slices, context.modality)
                yield Case.from_source(context.tree.make_id(directory), source)
                paths = list(filterfalse(set(slices).__contains__, paths))
            yield from (self.create_case(path, context) for path in paths)


class StackReader(ImageReader):
    """Reads the directories of numbered slices that `ImageFileReader.find_cases` detects."""

    format = "stack"

    def read(self, source: Source, preprocessing: Preprocessing) -> Scan:
        slice_paths = source.files
        check_image_size(source.path, width=1, height=1, slice_count=len(slice_paths))
        return images.create_stack_scan(
            lambda index: images.read_image(slice_paths[index]),
            slice_paths,
            [path.stem for path in slice_paths],
            preprocessing.bit_depth_step,
        )

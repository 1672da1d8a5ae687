"""Discovery of bags, coordinate files and slides in third-party directory layouts."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NoReturn

from heedmap.data.case import Case, Source
from heedmap.data.specs import Preprocessing
from heedmap.io.readers.base import DiscoveryContext, FileGroups, ImageReader
from heedmap.io.readers.slides.tiling import is_slide, validate_mpp
from heedmap.utils.errors import CaseError, HeedmapError

SUFFIXES = (".h5", ".hdf5", ".pt", ".npy")
_BAG_DIRECTORY_PATTERN = re.compile(r"(slide_)?feat(ure)?s([_-].*)?|(h5|pt)_files", re.IGNORECASE)
_SIDECAR_DIRECTORY_PATTERN = re.compile(r"coords|patches|adj|(\w+_)?labels", re.IGNORECASE)
_COORDINATE_SUFFIXES_BY_DIRECTORY = {
    "h5_files": (".h5",),  # CLAM, for its pt_files
    "coords": (".npy", ".h5"),  # torchmil
    "patches": ("_patches.h5", ".h5"),  # TRIDENT, CLAM
}


class FeatureReader(ImageReader):
    """Discovers feature files. They have no frames: `instances.read_features` loads their bags."""

    format = "features"
    description = "features (.h5, .pt, .npy)"
    suffixes = SUFFIXES

    def read(self, source: Source, preprocessing: Preprocessing) -> NoReturn:
        raise CaseError(source.path, "expected an image, got features. Pass the original scan.")

    def find_cases(self, files: FileGroups, context: DiscoveryContext) -> list[Case]:
        paths = chain.from_iterable(files)
        return find_feature_cases(paths, context.tree.root, context.slides_directory, context.mpp)


def find_feature_cases(
    files: Iterable[Path],
    root: Path,
    slides_directory: str | Path | None = None,
    mpp: float | None = None,
) -> list[Case]:
    """Return one case per bag among `files`, with IDs relative to `root`.

    `Source.files` lists the bag file, then its coordinate file and its slide, if they exist.

    Args:
        slides_directory: Contains the slides that the features were extracted from. They are
            matched by file stem.
        mpp: Microns per level-0 pixel, for coordinates in microns whose slide specifies none.
    """
    mpp = validate_mpp(mpp)
    files = sorted(files)
    feature_files = _exclude_sidecar_files(files)
    bag_files = _exclude_duplicate_tensors(feature_files)
    # CLAM writes its patch files in a separate step, so their directory may be anywhere.
    sidecars = set(files) - set(feature_files)
    patch_directories = {path.parent for path in sidecars if path.parent.name == "patches"}
    fallback_directories = []
    if len(patch_directories) == 1:
        patch_suffixes = _COORDINATE_SUFFIXES_BY_DIRECTORY["patches"]
        fallback_directories.append((patch_directories.pop(), patch_suffixes))
    names = [path.relative_to(root).with_suffix("").as_posix() for path in bag_files]
    name_counts = Counter(names)
    slides_by_name = {}
    if slides_directory is not None and bag_files:
        slides_by_name = match_slides(names, Path(slides_directory))
    find_directories = cache(_find_coordinate_directories)
    cases = []
    for name, bag_file in zip(names, bag_files, strict=True):
        directories = find_directories(bag_file.absolute().parent) + fallback_directories
        coordinate_file = _find_coordinate_file(bag_file, directories)
        slide_path = slides_by_name.get(name)
        paths = tuple(path for path in (bag_file, coordinate_file, slide_path) if path is not None)
        source = Source("features", "features", bag_file, paths, mpp=mpp, slide_path=slide_path)
        case_id = name if name_counts[name] == 1 else name + bag_file.suffix
        cases.append(Case.from_source(case_id, source))
    return cases


def _find_bag_directories(directory: Path) -> list[Path]:
    """Return those of `directory` and its ancestors with a bag directory name, innermost first."""
    ancestors = (directory, *directory.parents)
    return [path for path in ancestors if _BAG_DIRECTORY_PATTERN.fullmatch(path.name)]


def _exclude_sidecar_files(files: list[Path]) -> list[Path]:
    """Exclude the coordinate and label directories that are siblings of a bag directory."""
    directories = {path.parent for path in files}
    dataset_roots = {
        bag_directory.parent
        for directory in directories
        for bag_directory in _find_bag_directories(directory.absolute())
    }

    def is_sidecar_directory(directory: Path) -> bool:
        for path in (directory, *directory.parents):
            if _BAG_DIRECTORY_PATTERN.fullmatch(path.name):
                return False
            if _SIDECAR_DIRECTORY_PATTERN.fullmatch(path.name) and path.parent in dataset_roots:
                return True
            if path == directory and path.name == "patches" and dataset_roots:
                return True
        return False

    sidecar_directories = {path for path in directories if is_sidecar_directory(path.absolute())}
    return [path for path in files if path.parent not in sidecar_directories]


def _exclude_duplicate_tensors(files: list[Path]) -> list[Path]:
    """Exclude each .pt file whose bag also exists as HDF5, which includes the coordinates."""
    file_set = set(files)

    def has_hdf5_copy(path: Path) -> bool:
        clam_path = Path(*("h5_files" if name == "pt_files" else name for name in path.parts))
        return path.with_suffix(".h5") in file_set or clam_path.with_suffix(".h5") in file_set

    return [path for path in files if path.suffix != ".pt" or not has_hdf5_copy(path)]


def _find_coordinate_directories(directory: Path) -> list[tuple[Path, tuple[str, ...]]]:
    """Return the (directory, file suffixes) to search for the coordinates of `directory`'s bags."""
    bag_directories = _find_bag_directories(directory)
    candidates = [
        (bag_directory.parent / name / directory.relative_to(bag_directories[0]), suffixes)
        for bag_directory in bag_directories
        for name, suffixes in _COORDINATE_SUFFIXES_BY_DIRECTORY.items()
        if name != "h5_files" or bag_directory.name == "pt_files"
    ]
    return [(path, suffixes) for path, suffixes in candidates if path.is_dir()]


def _find_coordinate_file(
    bag_file: Path, directories: list[tuple[Path, tuple[str, ...]]]
) -> Path | None:
    candidates = (
        directory / (bag_file.stem + suffix)
        for directory, suffixes in directories
        for suffix in suffixes
    )
    return next(filter(Path.is_file, candidates), None)


def match_slides(names: Sequence[str], slides_directory: Path) -> dict[str, Path]:
    """Map each of `names` to the slide whose stem is its last component, if there is one."""
    paths_by_stem = defaultdict(list)
    for parent, _, filenames in os.walk(slides_directory):
        for filename in sorted(filenames):
            paths_by_stem[Path(filename).stem].append(Path(parent, filename))
    slides_by_name = {}
    for name in names:
        slide_paths = [path for path in paths_by_stem[Path(name).name] if is_slide(path)]
        if slide_paths:
            slides_by_name[name] = _select_closest_slide(name, slide_paths)
    if not slides_by_name:
        raise HeedmapError(
            f"{slides_directory}: expected slides named like the feature files, such as "
            f'"{names[0]}", got none. Set --slides to the directory of the slides that the '
            "features were extracted from."
        )
    return slides_by_name


def _select_closest_slide(name: str, slide_paths: list[Path]) -> Path:
    """Return the slide whose path shares the most directory names with `name`."""
    directory_names = set(Path(name).parent.parts)
    overlaps = [len(directory_names & set(path.parent.parts)) for path in slide_paths]
    best_matches = [
        path
        for path, overlap in zip(slide_paths, overlaps, strict=True)
        if overlap == max(overlaps)
    ]
    if len(best_matches) > 1:
        raise HeedmapError(
            f'--slides: expected one slide for "{name}", got both {best_matches[0]} and '
            f"{best_matches[1]}. Pass a directory that contains only one of them."
        )
    return best_matches[0]

"""The provider of a run's bags. The base store reads other tools' feature files directly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from heedmap.data.bag import Bag, Preview
from heedmap.data.case import Case, Source
from heedmap.data.specs import ReadingSpec
from heedmap.features.fusion import fuse_bags
from heedmap.io.readers.features.instances import open_source_slide, read_features
from heedmap.utils.errors import CaseError, Failure
from heedmap.utils.files import compute_sampled_digest, get_file_signature, get_file_size
from heedmap.utils.imaging import compress_image


class CaseLostError(Exception):
    """A case that was read earlier in the run is no longer readable."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@contextmanager
def require_readable_case(case: Case) -> Iterator[None]:
    """Convert `CaseError` to `CaseLostError`, for a `case` that the run already depends on."""
    try:
        yield
    except CaseError as error:
        raise CaseLostError(error.to_failure(case.id)) from error


def compute_source_key(source: Source) -> str:
    """Return a digest of the content of `source` and of the settings with which it is read."""
    try:
        content = source.array.digest if source.array else [*map(get_file_signature, source.files)]
    except OSError as error:
        raise CaseError(source.path, f"the file cannot be read ({error.strerror}).") from None
    key = [source.format, source.modality, source.mpp, content, *source.frame_indices]
    return xxhash.xxh3_128_hexdigest(ascii(key).encode())


@dataclass
class BagStore:
    """Provides each case's bag. Call `prepare_bags` once, then `read_bag` any number of times.

    Attributes:
        should_use_patches: whether to read the patch features that `embed` writes for volumes,
            instead of their slice features.
        reading_spec: the roles of a case's sources, and whether to fuse them.
    """

    should_use_patches: bool = field(default=False, kw_only=True)
    reading_spec: ReadingSpec = field(default_factory=ReadingSpec, kw_only=True)
    _keys_by_source: dict[Source, str] = field(default_factory=dict, init=False, repr=False)
    _validated_sources: set[Source] = field(default_factory=set, init=False, repr=False)

    @property
    def feature_bits(self) -> int | None:
        """The bit width to which features are quantized, or None if they are unchanged."""
        return None

    def prepare_bags(self, cases: Sequence[Case], *, should_verify: bool = False) -> list[Failure]:
        """Make the bags of `cases` readable, and return the failures that are known so far.

        Args:
            should_verify: whether to rebuild corrupt cache entries now instead of on first read.
        """
        return []

    def read_bag(self, case: Case) -> Bag:
        """Return the bag of `case`, or raise `CaseError`."""
        bags = self.read_source_bags(case)
        if self.reading_spec.is_fused:
            return fuse_bags(case.sources, bags, self.reading_spec)
        return Bag.from_bags(bags)

    def read_source_bags(self, case: Case) -> list[Bag]:
        """Return one bag per source, with its role and a note that lists any missing roles."""
        bags = [self._read_source_bag(source) for source in case.sources]
        if not self.reading_spec.roles:
            return bags
        source_roles = [source.role for source in case.sources]
        missing_roles = [role for role in self.reading_spec.roles if role not in source_roles]
        notes = [f"Missing input: {', '.join(missing_roles)}."] if missing_roles else []
        return [
            replace(bag, geometries=(replace(bag.geometries[0], role=role).add_notes(*notes),))
            for bag, role in zip(bags, source_roles, strict=True)
        ]

    def read_required_bag(self, case: Case) -> Bag:
        """Return the bag of a previously read `case`, or raise `CaseLostError`."""
        with require_readable_case(case):
            return self.read_bag(case)

    def read_rows(self, case: Case, rows: NDArray[np.intp]) -> NDArray:
        """Return the features of a previously read `case` at the ascending indices `rows`."""
        return self.read_required_bag(case).features[rows]

    def read_previews(self, case: Case, bag: Bag) -> list[Preview]:
        """Return the report's preview for each geometry of `bag`."""
        if len(case.sources) != len(bag.geometries):
            return [Preview()] * len(bag.geometries)
        previews = []
        for source, geometry in zip(case.sources, bag.geometries, strict=True):
            try:
                slide = open_source_slide(source, geometry)
                frames = (compress_image(slide.read_overview()[0]),) if slide else ()
                previews.append(Preview(frames))
            except CaseError:  # The slide is only the heatmap's background, so it is optional.
                previews.append(Preview())
        return previews

    def attach_digests(self, case: Case) -> Case:
        """Return `case` with the digests by which exports detect that one of its scans changed."""
        return replace(case, sources=tuple(map(self._attach_digest, case.sources)))

    def _attach_digest(self, source: Source) -> Source:
        if source.array or source.kind == "features":
            return source
        try:
            digest = compute_sampled_digest(source.files)
            self._check_unchanged(source)
        except (OSError, CaseError):
            digest = "changed during the run"
        return replace(source, digest=digest)

    def estimate_instance_count(self, case: Case, feature_dim: int) -> int:
        """Return an approximate upper bound on the bag's instance count, without reading it."""
        return sum(map(self._estimate_feature_bytes, case.sources)) // (2 * feature_dim) + 1

    def compute_case_digest(self, case: Case) -> str:
        """Return a digest of every input that the bag of `case` depends on."""
        return "".join(map(self._get_source_key, case.sources))

    def _estimate_feature_bytes(self, source: Source) -> int:
        """Return the size of the features of `source` at 16 or more bits per value."""
        if source.array:
            return np.asarray(source.array.values).nbytes
        return get_file_size(source.path)

    def _get_source_key(self, source: Source) -> str:
        """Return the key that `source` had on its first use in this run."""
        if key := self._keys_by_source.get(source):
            return key
        return self._keys_by_source.setdefault(source, compute_source_key(source))

    def _check_unchanged(self, source: Source) -> None:
        if compute_source_key(source) != self._get_source_key(source):
            raise CaseError(
                source.path, "the file changed during the run. Rerun the command to include it."
            )

    def _read_source_bag(self, source: Source) -> Bag:
        self._get_source_key(source)  # Records the key before the read.
        try:
            bag = read_features(
                source,
                is_validated=source in self._validated_sources,
                should_read_patches=self.should_use_patches,
            )
        finally:
            self._check_unchanged(source)
        self._validated_sources.add(source)
        return bag

"""A pass over all bags before training, which excludes invalid ones and collects statistics."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from heedmap.data.bag import Bag
from heedmap.data.case import Case
from heedmap.data.geometry import Geometry
from heedmap.dataset.manifest import Manifest
from heedmap.features.bag_store import BagStore
from heedmap.model.bag_summaries import summarize_bag
from heedmap.model.fingerprints import compute_fingerprints
from heedmap.utils.concurrency.torch_threads import prefetch_for_device
from heedmap.utils.errors import CaseError, Failure
from heedmap.utils.progress import show_progress
from heedmap.utils.text import format_count

# A bag is an outlier if its feature RMS exceeds the median by this factor, and by this many robust
# standard deviations on a log scale.
_MAX_SCALE_RATIO = 10
_MAX_SCALE_DEVIATIONS = 6


class BagStatistics(NamedTuple):
    """The properties of a bag that are needed before training starts.

    Attributes:
        geometry: One per source.
        feature_rms: The root mean square of the features.
        fingerprints: One row per source.
    """

    instance_count: int
    geometry: tuple[Geometry, ...]
    precision: str | None
    feature_dim: int
    feature_rms: float
    fingerprints: NDArray[np.float32]

    @classmethod
    def from_bag(cls, bag: Bag) -> "BagStatistics":
        chunks = torch.from_numpy(bag.features).flatten().split(2**22)
        mean_square = sum(chunk.float().norm().item() ** 2 for chunk in chunks) / bag.features.size
        geometry = bag.geometries + tuple(volume.geometry for volume in bag.fused_volumes)
        instance_count, feature_dim = bag.features.shape
        fingerprints = compute_fingerprints(summarize_bag(bag))
        return cls(
            instance_count, geometry, bag.precision, feature_dim, mean_square**0.5, fingerprints
        )


def validate_bags(
    store: BagStore, manifest: Manifest, device: torch.device
) -> tuple[Manifest, dict[str, BagStatistics]]:
    """Exclude unreadable and inconsistent cases, and return the statistics of the others by id."""

    def inspect_case(case: Case) -> BagStatistics | Failure:
        try:
            return BagStatistics.from_bag(store.read_bag(case))
        except CaseError as error:
            return error.to_failure(case.id)

    cases = manifest.cases
    pending_outcomes = prefetch_for_device(inspect_case, cases, device)
    outcomes = list(show_progress(pending_outcomes, "Checking", total=len(cases)))
    statistics_by_id = {
        case.id: outcome
        for case, outcome in zip(cases, outcomes, strict=True)
        if isinstance(outcome, BagStatistics)
    }
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    manifest = manifest.exclude_failures(failures)
    manifest = manifest.exclude_failures(_find_inconsistent_bags(statistics_by_id))
    statistics_by_id = {case_id: statistics_by_id[case_id] for case_id in manifest.ids}
    unsmoothed_count = sum(
        not all(geometry.step for geometry in statistics.geometry)
        for statistics in statistics_by_id.values()
    )
    if unsmoothed_count:
        note = f"Smoothing is off for {format_count(unsmoothed_count, 'case')} without coordinates."
        manifest = manifest.add_notes(note)
    return manifest, statistics_by_id


def _find_inconsistent_bags(statistics_by_id: dict[str, BagStatistics]) -> Iterator[Failure]:
    feature_dim = Counter(bag.feature_dim for bag in statistics_by_id.values()).most_common(1)[0][0]
    log_scales = np.log(
        [bag.feature_rms for bag in statistics_by_id.values() if bag.feature_rms] or [1]
    )
    median_log_scale = np.median(log_scales)
    median_rms = np.exp(median_log_scale)
    robust_std = 1.48 * np.median(np.abs(log_scales - median_log_scale))
    max_rms = median_rms * max(_MAX_SCALE_RATIO, np.exp(_MAX_SCALE_DEVIATIONS * robust_std))
    for case_id, bag in statistics_by_id.items():
        if bag.feature_dim != feature_dim:
            yield Failure(
                case_id,
                f"expected feature dimension {feature_dim}, as in the other cases, "
                f"got {bag.feature_dim}.",
            )
        elif bag.feature_rms > max_rms:
            yield Failure(
                case_id,
                f"its feature magnitude is {bag.feature_rms / median_rms:,.0f} times the cohort's "
                "median. Extract its features again with the same settings as the other cases.",
            )

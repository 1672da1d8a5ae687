"""Selection of a cohort's PET scale."""

from collections import Counter
from collections.abc import Sequence

from heedmap.data.case import Case
from heedmap.data.specs import PetScale
from heedmap.io.scans import check_suv_available
from heedmap.io.uptake import RELATIVE_SCALE, SUV_SCALE, SuvUnavailableError
from heedmap.io.volumes import select_evenly_spaced_indices
from heedmap.utils.errors import CaseError
from heedmap.utils.progress import log

_SAMPLE_SCAN_COUNT = 15


def choose_pet_scale(cases: Sequence[Case]) -> PetScale | None:
    """Return the SUV scale if most sampled scans allow it, else the relative one, or None."""
    sources = [
        source
        for case in cases
        for source in case.sources
        if source.modality == "PT" and source.kind == "volume"
    ]
    if not sources:
        return None
    suv_count = 0
    cause_counts = Counter[str]()
    for index in select_evenly_spaced_indices(len(sources), _SAMPLE_SCAN_COUNT):
        try:
            check_suv_available(sources[index])
            suv_count += 1
        except SuvUnavailableError as error:
            cause_counts[str(error)] += 1
        except CaseError:  # Feature extraction reports this failure.
            continue
    if suv_count > cause_counts.total():
        if any(source.format != "dicom" for source in sources):
            log.info("PET files without units are assumed to be in SUV, from their value range.")
        return SUV_SCALE
    if cause_counts:
        log.info(
            f"SUV is unavailable for {cause_counts.total()} of {cause_counts.total() + suv_count} "
            f"sampled PET scans. The most common cause is {cause_counts.most_common(1)[0][0]}."
        )
    return RELATIVE_SCALE

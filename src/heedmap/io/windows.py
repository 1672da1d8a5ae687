"""Parsing of `--window`, and selection of a cohort's default CT window."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from heedmap.data.case import Case, Source
from heedmap.io.hounsfield import WINDOW_PRESETS, Window
from heedmap.io.registry import READERS, get_reader
from heedmap.io.scans import infer_source_window
from heedmap.utils.errors import CaseError, HeedmapError

_MAX_WINDOW_COUNT = 3
_SAMPLE_SCAN_COUNT = 5


def choose_windows(cases: Sequence[Case], window: str | None) -> tuple[Window, ...]:
    """Return the windows in `window` (`--window`), else the cohort's default, or () if not CT."""
    sources = [source for case in cases for source in case.sources]
    ct_candidates = [source for source in sources if _can_be_ct(source)]
    if window is not None:
        windows = parse_windows(window)
        if not ct_candidates:
            readers = (reader for reader in READERS.values() if reader.supports_hounsfield_units)
            formats = ", ".join(reader.description for reader in readers if reader.description)
            raise HeedmapError(f"--window needs CT scans ({formats}), got none. Omit the option.")
        return windows
    if 2 * len(ct_candidates) <= len(sources):
        return ()
    votes = list(islice(_iter_default_windows(ct_candidates), _SAMPLE_SCAN_COUNT))
    vote_counts = Counter(vote for vote in votes if vote)
    return (vote_counts.most_common(1)[0][0],) if 2 * vote_counts.total() > len(votes) else ()


def parse_windows(text: str) -> tuple[Window, ...]:
    """Parse up to three comma-separated presets or center/width pairs, such as "brain,80/200"."""
    tokens = [token.strip() for token in text.lower().replace("−", "-").split(",")]
    windows = [WINDOW_PRESETS.get(token) or _parse_center_width(token) for token in tokens]
    if len(windows) > _MAX_WINDOW_COUNT or None in windows:
        raise HeedmapError(
            f"--window: expected up to three comma-separated presets ({', '.join(WINDOW_PRESETS)}) "
            f'or center/width pairs in HU with a positive width, got "{text}". '
            'Example: "brain,80/200".'
        )
    return tuple(filter(None, windows))


def describe_windows(windows: Sequence[Window]) -> str:
    """Return, for example, "brain (40/80 HU), 50/350 HU"."""
    preset_names = {window: name for name, window in WINDOW_PRESETS.items()}
    labels = {(center, width): f"{center:g}/{width:g} HU" for center, width in windows}
    return ", ".join(
        f"{preset_names[window]} ({label})" if window in preset_names else label
        for window, label in labels.items()
    )


def _parse_center_width(text: str) -> Window | None:
    with suppress(ValueError):
        center, width = map(float, re.split("[/:]", text))
        if math.isfinite(center + width) and width > 0:
            return center, width
    return None


def _can_be_ct(source: Source) -> bool:
    if source.kind != "volume" or not (reader := get_reader(source)).supports_hounsfield_units:
        return False
    return source.modality == "CT" or (source.modality is None and reader.infers_modality)


def _iter_default_windows(sources: Sequence[Source]) -> Iterator[Window | None]:
    """Yield each readable source's window, in strided order so that the first span the cohort."""
    stride = max(1, len(sources) // _SAMPLE_SCAN_COUNT)
    for start in range(stride):
        for source in sources[start::stride]:
            try:
                yield infer_source_window(source)
            except CaseError:  # Feature extraction reports this failure.
                continue

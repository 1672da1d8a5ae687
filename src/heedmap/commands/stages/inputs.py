"""The first stages of several commands: finding cases, and choosing how to encode them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from heedmap.data.case import Case, Source, SourceKind
from heedmap.data.case_set import CaseSet
from heedmap.data.specs import SERIES_RULES, EncoderSpec, Preprocessing
from heedmap.encoders.selection import THOROUGH_MODE_ENCODER, choose_encoder
from heedmap.features.bag_store import BagStore, compute_source_key
from heedmap.features.cached_bag_store import CachedBagStore
from heedmap.io.discovery import find_cases
from heedmap.io.modalities import normalize_modality
from heedmap.io.pet_scales import choose_pet_scale
from heedmap.io.readers.arrays import create_array_cases, is_array
from heedmap.io.readers.features.instances import has_patch_features
from heedmap.io.registry import get_reader
from heedmap.io.scans import get_modality
from heedmap.io.uptake import describe_pet_scale
from heedmap.io.windows import choose_windows, describe_windows
from heedmap.layouts import LAYOUTS
from heedmap.options import EncoderOptions, PreprocessingOptions, SourceOptions
from heedmap.storage.cache import load_or_compute_json
from heedmap.storage.output_directories import OutputDirectory
from heedmap.utils.errors import CaseError, Failure, HeedmapError
from heedmap.utils.progress import log

type PathsLike = str | Path | Sequence[str | Path]
type CasesLike = PathsLike | Mapping[Any, Any] | Any
"""A directory, one or more files, arrays by case id, or one array."""


def find_input_cases(
    cases: CasesLike,
    options: SourceOptions,
    output: OutputDirectory | None,
    *,
    is_root_volume_allowed: bool = False,
    sequence: str | None = None,
    b_value: int | None = None,
    series_rules: int = SERIES_RULES,
) -> CaseSet:
    """Return at least one case, after checking that `output` would delete none of its files.

    The keyword-only arguments are passed to `find_cases`.
    """
    if is_array(cases):
        cases = {"case": cases}
    if isinstance(cases, Mapping):
        case_set = CaseSet(*create_array_cases(cases, normalize_modality(options.modality)))
        return case_set.exclude_failures([])  # Raises if every case has failed.
    paths: list[Any] = [cases]
    if isinstance(cases, Iterable) and not isinstance(cases, str):
        paths = list(cases)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise HeedmapError(
                "cases: expected a directory, a list of files, or a dict of arrays by id, got an "
                f"item of type {type(path).__name__}."
            )
    if output:
        output.check_inputs_preserved(paths)
    discovered_cases, failures = find_cases(
        [Path(path) for path in paths],
        is_root_volume_allowed=is_root_volume_allowed,
        sequence=sequence,
        b_value=b_value,
        series_rules=series_rules,
        **vars(options),
    )
    case_set = CaseSet(discovered_cases, failures)
    if output:
        output.check_inputs_preserved(file for source in case_set.sources for file in source.files)
    return case_set.exclude_failures([])


def find_most_common_case_type(cases: Sequence[Case]) -> tuple[SourceKind, str | None]:
    """Return the most common kind of case, and the most common modality of that kind."""
    kind = Counter(case.kind for case in cases).most_common(1)[0][0]
    modality_counts = Counter(
        _resolve_modality(case.sources[0]) for case in cases if case.kind == kind
    )
    return kind, modality_counts.most_common(1)[0][0]


def find_mismatched_cases(
    cases: Sequence[Case],
    kind: SourceKind,
    modality: str | None,
    *,
    reference_name: str = "most other cases",
) -> Iterator[Failure]:
    """Yield a failure for each case that has a source of another `kind` or `modality`.

    `reference_name` tells the user what these values were derived from.
    """
    for case in cases:
        for source in case.sources:
            if source.kind != kind:
                reason = (
                    f"expected {_format_kind(kind)} to match {reference_name}, got "
                    f"{_format_kind(source.kind)}."
                )
            elif modality and (actual := _resolve_modality(source)) not in (None, modality):
                reason = f"expected modality {modality} to match {reference_name}, got {actual}."
                if not source.modality:
                    reason += " It was inferred from the intensities; --modality overrides this."
            else:
                continue
            yield Failure(case.id, reason)
            break


def choose_preprocessing(cases: Sequence[Case], options: PreprocessingOptions) -> Preprocessing:
    return Preprocessing(
        choose_windows(cases, options.window),
        options.clahe,
        options.tile_microns,
        pet_scale=choose_pet_scale(cases),
    )


def choose_store(
    cases: Sequence[Case],
    encoder_options: EncoderOptions,
    preprocessing_options: PreprocessingOptions,
    device: str | None,
    ray_address: str | None = None,
    *,
    is_thorough: bool = False,
    is_frozen: bool = True,
) -> tuple[BagStore, EncoderSpec | None, Preprocessing]:
    """Resolve and log the encoder and the preprocessing for `cases`, which are of one kind.

    Args:
        is_thorough: Use the larger default encoder and, if `is_frozen`, shifted views of images.
        is_frozen: Whether the encoder will not be fine-tuned.

    Returns:
        The store of the cases' bags, the encoder (None for feature files), and the preprocessing.
    """
    preprocessing = choose_preprocessing(cases, preprocessing_options)
    kind = cases[0].kind
    if kind == "features":
        if (
            encoder_options.encoder is not None
            or encoder_options.layer
            or preprocessing_options.clahe
            or preprocessing_options.size
        ):
            raise HeedmapError(
                "these cases are precomputed features, so no encoder is run. "
                "Remove --encoder, --layer, --size and --clahe."
            )
        log.info("Using precomputed features.")
        has_patches = has_patch_features(source for case in cases for source in case.sources)
        return BagStore(should_use_patches=has_patches), None, preprocessing
    if is_thorough and encoder_options.encoder is None:
        encoder_options = replace(encoder_options, encoder=THOROUGH_MODE_ENCODER)
    shift_count = 2 if is_thorough and is_frozen and kind == "image" else 1
    encoder_spec = choose_encoder(
        encoder_options, kind, preprocessing_options.size, shift_count=shift_count
    )
    preprocessing = replace(preprocessing, tile_pixels=encoder_spec.size)
    steps = [encoder_spec.format_description(), *describe_preprocessing(preprocessing, kind)]
    log.info(f"Encoder and preprocessing: {'; '.join(steps)}.")
    store = CachedBagStore(encoder_spec, preprocessing, device, ray_address=ray_address)
    return store, encoder_spec, preprocessing


def describe_preprocessing(preprocessing: Preprocessing, kind: SourceKind) -> list[str]:
    """Return a phrase for each preprocessing step that applies to cases of `kind`."""
    steps = []
    if preprocessing.windows:
        steps.append(f"CT window {describe_windows(preprocessing.windows)}")
    if preprocessing.pet_scale:
        steps.append(describe_pet_scale(preprocessing.pet_scale))
    if kind == "slide":
        steps.append(f"tiles of {preprocessing.tile_microns:g} microns")
    if preprocessing.clahe:
        steps.append("CLAHE")
    return steps


def _format_kind(kind: SourceKind) -> str:
    """Return the display name of `kind` with its indefinite article."""
    noun = LAYOUTS[kind].display_name
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def _resolve_modality(source: Source) -> str | None:
    """Return the declared modality or, if the reader infers it, the cached inference."""
    if not get_reader(source).infers_modality:
        return source.modality
    try:
        return load_or_compute_json(
            ["modality", compute_source_key(source)], lambda: get_modality(source)
        )
    except CaseError:  # Feature extraction reports this case later, with the reason.
        return None

"""The first stage of `inspect` and `train`: from files and a table to a manifest."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from heedmap.commands.stages.inputs import (
    CasesLike,
    find_input_cases,
    find_mismatched_cases,
    find_most_common_case_type,
)
from heedmap.data.case import Case
from heedmap.data.case_set import CaseSet
from heedmap.dataset.grouping import infer_grouping_rule
from heedmap.dataset.infer.manifest_builder import build_unlabeled_manifest
from heedmap.dataset.loading import load_manifest
from heedmap.dataset.manifest import Manifest
from heedmap.dataset.roles import assign_roles, infer_common_roles
from heedmap.dataset.tcga import assign_tcga_institutions
from heedmap.features.bag_store import BagStore
from heedmap.features.fusion import is_same_space
from heedmap.io.registry import get_reader
from heedmap.options import DatasetOptions, SourceOptions, TableLike
from heedmap.storage.output_directories import OutputDirectory
from heedmap.utils.errors import CaseError
from heedmap.utils.progress import log

_MAX_FUSION_SAMPLE_SIZE = 15
_MIN_MISSING_CASE_COUNT = 10
"""A role is optional if at least this many training cases lack it."""


class Dataset(NamedTuple):
    """The cases of the most common kind and modality, and that modality if it is known."""

    manifest: Manifest
    modality: str | None


def load_dataset(
    cases: CasesLike,
    labels: TableLike | None,
    dataset_options: DatasetOptions,
    source_options: SourceOptions,
    output: OutputDirectory | None,
) -> Dataset:
    """Match cases to `labels`, and record how they were read in the manifest's `reading_spec`."""

    def find_series_cases(series: str | None) -> CaseSet:
        options = replace(source_options, series=series or source_options.series)
        return find_input_cases(cases, options, output)

    if labels is None:
        manifest = assign_tcga_institutions(build_unlabeled_manifest(find_series_cases(None)))
    else:
        manifest = load_manifest(labels, find_series_cases, dataset_options)
    kind, modality = find_most_common_case_type(manifest.cases)
    manifest = manifest.exclude_failures(find_mismatched_cases(manifest.cases, kind, modality))
    first_source = manifest.sources[0]
    can_infer_modality = get_reader(first_source).infers_modality or first_source.format == "array"
    if not modality:
        log.info(f"Input type: {kind}.")
    elif can_infer_modality and not source_options.modality:
        log.info(
            f"Input type: {kind} ({modality}, inferred from the intensities; --modality overrides "
            "this)."
        )
    else:
        log.info(f"Input type: {kind} ({modality}).")
    series = manifest.reading_spec.series or source_options.series
    roles = infer_common_roles(manifest.cases)
    if roles and any(map(_has_duplicate_source_names, manifest.cases)):
        series = ",".join(roles)  # The sources are several series of one DICOM study.
    reading_spec = replace(
        manifest.reading_spec, series=series, modality=source_options.modality, roles=roles
    )
    sequence_counts = Counter(source.sequence for source in manifest.sources if source.sequence)
    if not series and sequence_counts:
        reading_spec = replace(reading_spec, sequence=sequence_counts.most_common(1)[0][0])
    b_values = {source.b_value for source in manifest.sources if source.b_value is not None}
    if len(b_values) == 1:
        reading_spec = replace(reading_spec, b_value=b_values.pop())
    cases_with_roles = [assign_roles(case, roles) for case in manifest.cases]
    reading_spec = infer_grouping_rule(reading_spec, cases_with_roles)
    return Dataset(replace(manifest, cases=cases_with_roles, reading_spec=reading_spec), modality)


def _has_duplicate_source_names(case: Case) -> bool:
    return len({source.name for source in case.sources}) < len(case.sources)


def configure_volume_fusion(manifest: Manifest, store: BagStore) -> Manifest:
    """Enable feature fusion if the volumes share a coordinate space in most sampled cases."""
    roles = manifest.reading_spec.roles
    multi_source_cases = [case for case in manifest.cases if len(case.sources) > 1] if roles else []
    is_aligned = []
    for case in multi_source_cases[:: len(multi_source_cases) // _MAX_FUSION_SAMPLE_SIZE + 1]:
        with suppress(CaseError):  # `validate_bags` reports this case later.
            is_aligned.append(is_same_space(case.sources[:2], store.read_source_bags(case)[:2]))
    if not is_aligned:
        return manifest
    if 2 * sum(is_aligned) <= len(is_aligned):
        log.info("The volumes of a case do not share a coordinate space, so they are not fused.")
        return manifest
    log.info(f"The features of {' and '.join(roles)} are fused at each position.")
    case_counts_by_role: Counter[str | None] = Counter()
    for case in manifest.cases:
        case_counts_by_role.update({source.role for source in case.sources})
    optional_roles = [
        role
        for role in roles
        if len(manifest.cases) - case_counts_by_role[role] >= _MIN_MISSING_CASE_COUNT
    ]
    reading_spec = replace(manifest.reading_spec, is_fused=True, optional_roles=optional_roles)
    return replace(manifest, reading_spec=reading_spec)

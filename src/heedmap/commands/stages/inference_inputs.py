"""Loading of new cases according to the input specification of a trained model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from heedmap.commands.stages.inputs import CasesLike, find_input_cases, find_mismatched_cases
from heedmap.data.bag import Bag
from heedmap.data.case import Case
from heedmap.data.case_set import CaseSet
from heedmap.data.specs import InputSpec
from heedmap.dataset.grouping import regroup_cases
from heedmap.dataset.loading import load_covariates, load_grouped_cases
from heedmap.dataset.roles import assign_roles
from heedmap.features.bag_store import BagStore
from heedmap.io.modalities import SERIES_WILDCARD
from heedmap.io.readers.features.instances import read_extractor_name
from heedmap.options import SourceOptions, TableLike, TableOptions
from heedmap.storage.output_directories import OutputDirectory
from heedmap.utils.errors import CaseError
from heedmap.utils.progress import log
from heedmap.utils.text import format_count


def load_inference_cases(
    cases: CasesLike,
    input_spec: InputSpec,
    source_options: SourceOptions,
    table: TableLike | None,
    table_options: TableOptions,
    output: OutputDirectory,
) -> CaseSet:
    """Find the cases that match `input_spec`. Unset options default to those of training.

    `table` groups files into cases, and provides the covariates.
    """
    reading_spec = input_spec.reading_spec

    def find_series_cases(series: str | None) -> CaseSet:
        options = replace(
            source_options,
            series=series or source_options.series or reading_spec.series,
            modality=source_options.modality or reading_spec.modality,
        )
        case_set = find_input_cases(
            cases,
            options,
            output,
            is_root_volume_allowed=input_spec.kind == "volume",
            sequence=reading_spec.sequence or SERIES_WILDCARD,
            b_value=reading_spec.b_value,
            series_rules=reading_spec.series_rules,
        )
        if not reading_spec.is_unstacked:
            return case_set
        image_cases = [image_case for case in case_set.cases for image_case in case.split_stack()]
        return replace(case_set, cases=image_cases or case_set.cases)

    if table is None:
        case_set = find_series_cases(None)
    else:
        case_set = load_grouped_cases(
            table, find_series_cases, table_options, input_spec.labeling_spec
        )
    mismatches = find_mismatched_cases(
        case_set.cases, input_spec.kind, input_spec.modality, reference_name="the model"
    )
    case_set = case_set.exclude_failures(mismatches)
    if table is None and not isinstance(cases, Mapping):
        case_set = replace(case_set, cases=regroup_cases(case_set.cases, reading_spec))
    cases_with_roles = [assign_roles(case, reading_spec.roles) for case in case_set.cases]
    case_set = replace(case_set, cases=cases_with_roles)
    if input_spec.covariates:
        case_set = load_covariates(table, case_set, table_options, input_spec)
    source_count, case_count = len(case_set.sources), len(case_set.cases)
    if source_count > case_count:
        log.info(f"Grouped {source_count:,} sources into {format_count(case_count, 'case')}.")
    return case_set


def fill_stores[C: CaseSet](case_set: C, stores: Sequence[BagStore]) -> C:
    """Extract features into each of a model's `stores`, and exclude the cases that fail."""
    for store in stores:
        case_set = case_set.exclude_failures(store.prepare_bags(case_set.cases))
    return case_set


def check_bag_compatibility(input_spec: InputSpec, case: Case, bag: Bag) -> None:
    """Raise `CaseError` if the feature dimension or the extractor differs from the model's."""
    feature_dim = bag.features.shape[1]
    if feature_dim != input_spec.feature_dim:
        raise CaseError(
            None,
            f"expected feature dimension {input_spec.feature_dim} to match the model, got "
            f"{feature_dim}.",
        )
    if input_spec.extractor:
        extractor = read_extractor_name(case.sources[0])
        if extractor not in (None, input_spec.extractor):
            raise CaseError(
                None,
                f"expected features from {input_spec.extractor} to match the model, got features "
                f"from {extractor}.",
            )

"""`heedmap embed`: extracts features into the cache, and optionally into HDF5 files."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from heedmap.commands.stages.failures import log_failures
from heedmap.commands.stages.inputs import (
    CasesLike,
    choose_store,
    find_input_cases,
    find_mismatched_cases,
    find_most_common_case_type,
)
from heedmap.data.case import Case
from heedmap.features.bag_store import BagStore
from heedmap.options import EncoderOptions, PreprocessingOptions, SourceOptions, flatten_options
from heedmap.storage.cache import LAST_EMBED_DIRECTORY, open_cache
from heedmap.storage.csv_files import write_failures
from heedmap.storage.output_directories import open_output_directory
from heedmap.utils.errors import CaseError, Failure
from heedmap.utils.files import build_safe_path
from heedmap.utils.progress import log, show_progress
from heedmap.utils.text import format_count


@dataclass(frozen=True)
class EmbeddingResult:
    """Return value of `embed`.

    Attributes:
        folder: Output directory or, without `out`, the cache directory.
        cases: Ids of the cases whose features were extracted.
        failed: A `(case, reason)` pair for each other case.
    """

    folder: Path
    cases: list[str]
    failed: list[Failure]


@flatten_options
def embed(
    cases: CasesLike,
    *,
    out: str | Path | None = None,
    thorough: bool = False,
    encoder_options: EncoderOptions,
    preprocessing_options: PreprocessingOptions,
    source_options: SourceOptions,
    device: str | None = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> EmbeddingResult:
    """Extract features into the cache, where `train` and `predict` with equal options reuse them.

    Args:
        cases: A directory, one or more files, or a dict from case ids to arrays.
        out: Directory for one `.h5` file per case. Default: only fill the cache.
        thorough: Extract the features that `train` uses with this option. Default: False.
        encoder_options: See `EncoderOptions`.
        preprocessing_options: See `PreprocessingOptions`.
        source_options: See `SourceOptions`.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        ray: Address of a Ray cluster to extract features on, or "local". Default: no cluster.
        overwrite: Replace earlier feature files in `out`. Default: False.

    Returns:
        The directory of the features (`folder`), the ids of the encoded cases (`cases`), and a
        `(case, reason)` pair for each case that failed (`failed`).

    Raises:
        HeedmapError: If an input or option is invalid, the features would not fit on disk, or
            every case fails.

    Example:
        heedmap.embed("slides", out="features", tile_microns=224)
    """
    output_context = (
        open_output_directory(out, "features", overwrite=overwrite) if out else nullcontext()
    )
    with output_context as output:
        case_set = find_input_cases(cases, source_options, output)
        kind, modality = find_most_common_case_type(case_set.cases)
        case_set = case_set.exclude_failures(find_mismatched_cases(case_set.cases, kind, modality))
        log.info(f"{format_count(len(case_set.cases), case_set.cases[0].kind + ' case')}.")
        store, encoder_spec, _ = choose_store(
            case_set.cases,
            encoder_options,
            preprocessing_options,
            device,
            ray,
            is_thorough=thorough,
        )
        case_set = case_set.exclude_failures(store.prepare_bags(case_set.cases, should_verify=True))
        if output:
            signature = encoder_spec.signature if encoder_spec else ""
            case_set = case_set.exclude_failures(
                _write_feature_files(store, case_set.cases, output.staging_directory, signature)
            )
            write_failures(output.staging_directory, case_set.failures)
    directory = Path(out) if out else open_cache(case_set.sources, is_shared=ray is not None)
    log.info(f"Features of {format_count(len(case_set.cases), 'case')} are in {directory}.")
    failures_directory = directory if out else directory / LAST_EMBED_DIRECTORY
    if not out:
        (failures_directory / "failed.csv").unlink(missing_ok=True)
        write_failures(failures_directory, case_set.failures)
    log_failures(case_set.failures, failures_directory)
    return EmbeddingResult(directory, case_set.ids, case_set.failures)


def _write_feature_files(
    store: BagStore, cases: Sequence[Case], output_directory: Path, encoder_signature: str
) -> Iterator[Failure]:
    """Write one HDF5 file per case, and yield a failure for each case that cannot be read."""
    from heedmap.exports.feature_files import write_features

    for case in show_progress(cases, "Writing", total=len(cases)):
        try:
            write_features(
                store.read_bag(case),
                output_directory / build_safe_path(case.id, ".h5"),
                encoder_signature=encoder_signature,
            )
        except CaseError as error:
            yield error.to_failure(case.id)

"""`heedmap inspect`: shows how a dataset is parsed, without extracting features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from heedmap.commands.stages.annotation_samples import sample_annotations
from heedmap.commands.stages.dataset_loading import load_dataset
from heedmap.commands.stages.failures import log_failures
from heedmap.commands.stages.inputs import CasesLike, choose_preprocessing, describe_preprocessing
from heedmap.data.case import Case
from heedmap.data.specs import Preprocessing
from heedmap.dataset.manifest import Manifest
from heedmap.dataset.manifest_file import write_manifest
from heedmap.dataset.summary import describe_manifest
from heedmap.io.scans import open_scan
from heedmap.io.volumes import select_evenly_spaced_indices
from heedmap.layouts import LAYOUTS
from heedmap.options import (
    AnnotationOptions,
    DatasetOptions,
    PreprocessingOptions,
    SourceOptions,
    TableLike,
    flatten_options,
)
from heedmap.report.contact_sheet import Thumbnail, write_contact_sheet
from heedmap.storage.csv_files import unescape_cell, write_failures
from heedmap.storage.output_directories import open_output_directory
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import CaseError, Failure
from heedmap.utils.imaging import resize_image
from heedmap.utils.progress import log

_MANIFEST_FILENAME = "manifest.csv"
_CONTACT_SHEET_FILENAME = "sheet.png"
_THUMBNAIL_COUNT = 18
_FRAMES_PER_SOURCE = 3


@dataclass(frozen=True)
class InspectionResult:
    """Return value of `inspect`.

    Attributes:
        folder: Directory that contains `manifest.csv` and `sheet.png`.
        failed: A `(case, reason)` pair for each case that was found to be unusable.
    """

    folder: Path
    failed: list[Failure]

    @property
    def manifest(self) -> pd.DataFrame:
        """The manifest with string cells, which can be edited and passed to `train` as `labels`."""
        table = pd.read_csv(self.folder / _MANIFEST_FILENAME, dtype=str, keep_default_na=False)
        return table.rename(columns=unescape_cell).map(unescape_cell)


@flatten_options
def inspect(
    cases: CasesLike,
    *,
    labels: TableLike | None = None,
    out: str | Path | None = None,
    dataset_options: DatasetOptions,
    annotation_options: AnnotationOptions,
    source_options: SourceOptions,
    preprocessing_options: PreprocessingOptions,
    overwrite: bool = False,
) -> InspectionResult:
    """Parse a dataset as `train` would, and write an editable manifest and a contact sheet.

    Annotations are checked, and the sheet starts with up to six annotated cases.

    Args:
        cases: A directory, one or more files, or a dict from case ids to arrays.
        labels: Label table: a CSV, TSV or XLSX file, or a DataFrame. Default: no labels.
        out: Directory for `manifest.csv`, which has a row per source, and `sheet.png`. Default: a
            temporary directory that is deleted when Python exits.
        dataset_options: See `DatasetOptions`.
        annotation_options: See `AnnotationOptions`.
        source_options: See `SourceOptions`.
        preprocessing_options: See `PreprocessingOptions`.
        overwrite: Replace an earlier manifest in `out`. Default: False.

    Returns:
        The output directory (`folder`), the manifest as a DataFrame of strings (`manifest`), and a
        `(case, reason)` pair for each case that failed (`failed`).

    Raises:
        HeedmapError: If an input or option is invalid, or every case fails.

    Example:
        manifest = heedmap.inspect("scans", labels="labels.csv").manifest
        manifest.loc[manifest["case"] == "049", "patient"] = "48"
        model = heedmap.train("scans", labels=manifest)
    """
    input_paths = [
        labels,
        dataset_options.patients,
        dataset_options.splits,
        *annotation_options.values_by_option.values(),
    ]
    with open_output_directory(
        out, "manifest", overwrite=overwrite, input_paths=input_paths
    ) as output:
        manifest, _ = load_dataset(cases, labels, dataset_options, source_options, output)
        log.info("\n".join(describe_manifest(manifest)))
        write_manifest(output.staging_directory / _MANIFEST_FILENAME, manifest)
        preprocessing = _resolve_preprocessing(manifest, preprocessing_options)
        thumbnails, failures = _sample_cases(manifest, preprocessing)
        if annotation_options.values_by_option:
            annotated_thumbnails, annotated_failures = sample_annotations(
                manifest, annotation_options, preprocessing, dataset_options.encoding
            )
            thumbnails = annotated_thumbnails + thumbnails
            failures = list(
                {failure.case: failure for failure in failures + annotated_failures}.values()
            )
        if thumbnails:
            write_contact_sheet(output.staging_directory / _CONTACT_SHEET_FILENAME, thumbnails)
        failures = manifest.failures + failures
        write_failures(output.staging_directory, failures)
    log_failures(failures, output.final_directory)
    log.info(f"Manifest: {output.final_directory / _MANIFEST_FILENAME}")
    if (output.final_directory / _CONTACT_SHEET_FILENAME).exists():
        log.info(f"Contact sheet: {output.final_directory / _CONTACT_SHEET_FILENAME}")
    return InspectionResult(output.final_directory, failures)


def _resolve_preprocessing(manifest: Manifest, options: PreprocessingOptions) -> Preprocessing:
    kind = manifest.cases[0].kind
    if kind == "features":
        return Preprocessing()
    size = options.size or Preprocessing.tile_pixels
    preprocessing = replace(choose_preprocessing(manifest.cases, options), tile_pixels=size)
    if steps := describe_preprocessing(preprocessing, kind):
        log.info(f"Preprocessing: {'; '.join(steps)}.")
    return preprocessing


def _sample_cases(
    manifest: Manifest, preprocessing: Preprocessing
) -> tuple[list[Thumbnail], list[Failure]]:
    """Return thumbnails of evenly spaced cases, and the failures of unreadable ones."""
    kind = manifest.cases[0].kind
    if kind == "features":
        return [], []
    size = preprocessing.tile_pixels
    thumbnails = []
    failures = []
    case_count = _THUMBNAIL_COUNT // (_FRAMES_PER_SOURCE if LAYOUTS[kind].top_instance_label else 1)
    for row in select_evenly_spaced_indices(len(manifest.cases), case_count):
        case = manifest.cases[row]
        label_text = manifest.task.format_targets(manifest.targets[row])
        try:
            for frame_name, image in _iter_sample_frames(case, preprocessing):
                caption = ", ".join(filter(None, [frame_name, label_text]))
                thumbnails.append(Thumbnail(case.id, caption, resize_image(image, size, size)))
        except CaseError as error:
            failures.append(error.to_failure(case.id))
    return thumbnails[: 2 * _THUMBNAIL_COUNT], failures


def _iter_sample_frames(
    case: Case, preprocessing: Preprocessing
) -> Iterator[tuple[str, ImageArray]]:
    """Yield evenly spaced frames of the first two sources, with names such as "T1, slice 4"."""
    for source in case.sources[:2]:
        scan = open_scan(source, preprocessing)
        instance_noun = LAYOUTS[source.kind].top_instance_label
        for index in select_evenly_spaced_indices(len(scan.coords), _FRAMES_PER_SOURCE):
            if (image := scan.read_frame(index)) is not None:
                instance_name = f"{instance_noun} {index}" if instance_noun else None
                yield ", ".join(filter(None, [source.role, instance_name])), image

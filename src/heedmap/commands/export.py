"""`heedmap export`: writes heatmaps for a PACS, QuPath, 3D Slicer or ITK-SNAP, or as PNG."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from traceback import walk_tb

from heedmap.commands.stages.failures import log_failures
from heedmap.data.case import Case
from heedmap.evaluation.audit import describe_chance_level_findings
from heedmap.exports import EXPORT_FORMATS
from heedmap.exports.case import CaseWriter, ExportedCase
from heedmap.results.sources import check_source_unchanged
from heedmap.results.store import ResultsLike, StoredResults
from heedmap.storage.csv_files import write_failures
from heedmap.storage.output_directories import open_output_directory
from heedmap.utils.errors import AllCasesFailedError, CaseError, Failure, HeedmapError
from heedmap.utils.progress import log, show_progress
from heedmap.utils.text import format_count

_OUTPUT_DEVICE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
"""Errors that are independent of the case. They abort the export, which keeps an earlier one."""


@dataclass(frozen=True)
class ExportResult:
    """Return value of `export`.

    Attributes:
        folder: Output directory.
        files: Paths of the written files.
        failed: A `(case, reason)` pair for each case that was not exported.
    """

    folder: Path
    files: list[Path]
    failed: list[Failure]


def export(
    results: ResultsLike, *, to: str, out: str | Path, overwrite: bool = False
) -> ExportResult:
    """Write the stored heatmaps in the format of another viewer.

    Args:
        results: A `Results`, an output directory of `predict`, or a `Model` or its directory, which
            selects its validation results.
        to: Output format: "qupath" for slides, "nifti" for volumes, "dicom" for DICOM sources, or
            "png".
        out: Output directory.
        overwrite: Replace an earlier export of this format in `out`. Default: False.

    Returns:
        The output directory (`folder`), the written paths (`files`), and a `(case, reason)` pair
        for each case that failed (`failed`).

    Raises:
        HeedmapError: If `to` is unknown, the results have no heatmaps, or every case fails.

    Example:
        paths = heedmap.export("results", to="nifti", out="heatmaps").files
    """
    writer = _load_writer(to)
    results = StoredResults(results)
    case_ids = _select_cases_with_heatmaps(results)
    cases_by_id = {case.id: case for case in results.load_cases()}
    with open_output_directory(out, f"{to} maps", overwrite=overwrite) as output:
        sources = (source for case in cases_by_id.values() for source in case.sources)
        output.check_inputs_preserved(file for source in sources for file in source.files)
        cases = [cases_by_id[case_id] for case_id in case_ids]
        files, failures = _write_cases(writer, results, cases, output.staging_directory)
    log.info(f"Wrote {format_count(len(files), 'file')} in {out}.")
    if findings := results.info.task.chance_level_findings:
        log.warning(
            describe_chance_level_findings(findings, has_covariates=results.table.has_covariates)
        )
    log_failures(failures, Path(out))
    return ExportResult(Path(out), [Path(out, file) for file in files], failures)


def _load_writer(format_name: str) -> CaseWriter:
    if format_name not in EXPORT_FORMATS:
        raise HeedmapError(
            f'--to: expected one of {", ".join(EXPORT_FORMATS)}, got "{format_name}".'
        )
    return resolve_name(f"heedmap.exports.{EXPORT_FORMATS[format_name].writer}")


def _select_cases_with_heatmaps(results: StoredResults) -> list[str]:
    if case_ids := [case_id for case_id, file in results.evidence_files.items() if file]:
        return case_ids
    raise HeedmapError(
        f"{results.folder}: expected stored heatmaps, got none. Predict again with --evidence all."
    )


def _write_cases(
    writer: CaseWriter, results: StoredResults, cases: list[Case], output_directory: Path
) -> tuple[list[Path], list[Failure]]:
    """Return the written files, relative to `output_directory`, and the rows of `failed.csv`."""
    files, failures = [], []
    for case in show_progress(cases, "Exporting", total=len(cases)):
        try:
            files += _write_case(writer, results, case, output_directory)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _OUTPUT_DEVICE_ERRNOS:
                raise
            failures.append(_convert_to_case_error(error, results.folder).to_failure(case.id))
    if not files:
        raise AllCasesFailedError(failures)
    write_failures(output_directory, failures)
    return files, failures


def _write_case(
    writer: CaseWriter, results: StoredResults, case: Case, output_directory: Path
) -> list[Path]:
    """Write all of the case's files or none, and return them relative to `output_directory`."""
    for source in case.sources:
        check_source_unchanged(source)
    prediction = results.load_prediction(case.id)
    exported_case = ExportedCase(**vars(prediction), results=results, sources=case.sources)
    with TemporaryDirectory(prefix=".", dir=output_directory) as directory_name:
        case_directory = output_directory / Path(directory_name).name
        files = [file.relative_to(case_directory) for file in writer(exported_case, case_directory)]
        if any((output_directory / file).exists() for file in files):
            raise CaseError(
                None, "expected unique file names, got those of another case. Rename the case."
            )
        for directory in {file.parent for file in files}:
            (output_directory / directory).mkdir(parents=True, exist_ok=True)
        for file in files:
            (case_directory / file).replace(output_directory / file)
    return files


def _convert_to_case_error(error: Exception, results_directory: Path) -> CaseError:
    """Omit a library's message, which may quote a DICOM attribute that identifies the patient."""
    if isinstance(error, CaseError):
        return error
    if isinstance(error, HeedmapError):
        return CaseError(None, str(error).replace(f"{results_directory}{os.sep}", ""))
    if isinstance(error, MemoryError):
        return CaseError(None, "not enough memory to export the case. Free memory and rerun.")
    if isinstance(error, OSError) and error.errno:
        path = Path(error.filename) if isinstance(error.filename, str) else None
        return CaseError(path, f"cannot access the file ({os.strerror(error.errno)}).")
    *_, (frame, line_number) = walk_tb(error.__traceback__)
    return CaseError(
        None,
        f"internal error in heedmap while exporting the case ({type(error).__name__} in "
        f"{frame.f_globals.get('__name__')}, line {line_number}). Please report this as a bug.",
    )

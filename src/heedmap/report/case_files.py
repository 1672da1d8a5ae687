"""Writes each case's evidence file and report script. Worker processes import this module."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from heedmap.data.bag import Preview
from heedmap.data.prediction import Prediction
from heedmap.report.case_scripts import write_case_script
from heedmap.results.evidence import get_evidence_path, write_evidence
from heedmap.results.previews import is_script_outdated, read_previews
from heedmap.utils.concurrency.worker_process import RequestSender

if TYPE_CHECKING:  # The module imports pandas, which would delay the start of each worker.
    from heedmap.results.store import StoredResults


def write_case_files(
    _send_request: RequestSender,
    results_directory: Path,
    cases: Sequence[tuple[Prediction, Sequence[Preview]]],
) -> None:
    """Write the files of each case that has evidence. The worker pool passes `_send_request`."""
    for prediction, previews in cases:
        if prediction.where:
            evidence_path = results_directory / get_evidence_path(prediction.case)
            write_evidence(evidence_path, prediction.where, prediction.findings)
            write_case_script(results_directory, prediction, previews)


def update_outdated_scripts(results: "StoredResults", output_directory: Path) -> None:
    """Regenerate case scripts of an earlier format from their evidence, in `output_directory`."""
    for case_id in results.evidence_files:
        if is_script_outdated(results.folder, case_id):
            prediction = results.load_prediction(case_id)
            write_case_script(output_directory, prediction, read_previews(results.folder, case_id))

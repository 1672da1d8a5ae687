"""Detection of patient leakage in validation results, using the patient ids of a label table."""

from dataclasses import replace

from heedmap.data.case import Case
from heedmap.data.case_set import CaseSet
from heedmap.dataset.loading import load_ground_truth
from heedmap.options import TableLike, TableOptions
from heedmap.results.store import StoredResults
from heedmap.results.training_set import read_training_set
from heedmap.tasks import Task
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import format_count, quote_names


def check_patient_leakage(
    results: StoredResults, labels: TableLike, options: TableOptions, task: Task
) -> None:
    """Raise `HeedmapError` if a patient in `labels` is in both a fold's training and test sets."""
    if not results.info.validation:
        return
    training_set = read_training_set(results)
    has_explicit_patients = options.group or options.patients is not None
    if training_set.has_declared_patients and not has_explicit_patients:
        return
    cases = [*map(_remove_dicom_ids, results.load_cases() + training_set.untested_cases)]
    manifest = load_ground_truth(labels, CaseSet(cases), options, task, results.info.labelling)
    patients_by_case = dict(zip(manifest.ids, manifest.patient_indices.tolist(), strict=True))
    held_out_folds_by_patient: dict[int, set[int]] = {}
    for case_id, folds in training_set.held_out_folds.items():
        if case_id in patients_by_case:
            patient = patients_by_case[case_id]
            held_out_folds_by_patient.setdefault(patient, set(folds)).intersection_update(folds)
    leaked_ids = [
        case_id
        for case_id, fold in zip(results.table.case_ids, results.table.folds.tolist(), strict=True)
        if case_id in patients_by_case
        and fold not in held_out_folds_by_patient.get(patients_by_case[case_id], {fold})
    ]
    if leaked_ids:
        patient_count = len({patients_by_case[case_id] for case_id in leaked_ids})
        raise HeedmapError(
            f"{results.folder}: expected no patient in both the training and the test set of a "
            f"fold, got {format_count(patient_count, 'patient')} (identified by "
            f"{manifest.patient_id_origin}), with test cases such as {quote_names(leaked_ids)}.\n"
            "These predictions are not out of fold. Train again with this table and --group."
        )


def _remove_dicom_ids(case: Case) -> Case:
    """Drop the DICOM ids: training already grouped by them, and stores numeric placeholders."""
    sources = tuple(replace(source, patient=None, study_uid=None) for source in case.sources)
    return replace(case, sources=sources)

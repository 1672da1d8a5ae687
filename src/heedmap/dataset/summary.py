"""The dataset summary that commands print before feature extraction."""

from collections import Counter

from heedmap.dataset.infer.covariates import describe_covariates
from heedmap.dataset.manifest import Manifest
from heedmap.utils.text import format_count, quote_names

# Results store this text, and the patient leakage check compares with it: do not reword it.
NO_PATIENTS_WARNING = (
    "No patients were found to group by, so one patient's cases may fall in different folds. "
    "Name the patient column with --group."
)


def describe_manifest(manifest: Manifest) -> list[str]:
    """Return plain-text lines on the cases, patients, targets, splits and exclusions."""
    id_column = manifest.id_column
    id_suffix = f", identified by column {quote_names([id_column])}" if id_column else ""
    lines = [f"{format_count(len(manifest.cases), 'case')}{id_suffix}."]
    if manifest.patient_id_origin:
        patient_count = len(set(manifest.patient_indices))
        lines.append(
            f"{format_count(patient_count, 'patient')}, from {manifest.patient_id_origin}."
        )
    else:
        lines.append(NO_PATIENTS_WARNING)
    if manifest.task.findings:
        rows = manifest.task.summarize_targets(manifest.targets)
        name_width = max(len(row[0]) for row in rows)
        for name, *cells in rows:
            lines.append(f"  {name:<{name_width}}" + "".join(f" {cell:>9}" for cell in cells))
    lines += [
        f"Split {quote_names([split.name])}: {len(split.train):,} train, {len(split.val):,} val, "
        f"{len(split.test):,} test."
        for split in manifest.splits
    ]
    if roles := manifest.reading_spec.roles:
        counts = Counter(source.role for source in manifest.sources)
        lines.append(f"Roles: {', '.join(f'{role} in {counts[role]:,}' for role in roles)}.")
    lines += describe_covariates(manifest.covariates, manifest.cases)
    lines += manifest.interpretation_notes + manifest.notes
    if row_ids := manifest.rows_without_case:
        lines.append(
            f"Excluded: {format_count(len(row_ids), 'row')} with no file: "
            f"{quote_names(row_ids, 5)}."
        )
    if case_ids := manifest.cases_without_row:
        lines.append(
            f"Excluded: {format_count(len(case_ids), 'case')} with no row: "
            f"{quote_names(case_ids, 5)}."
        )
    return lines

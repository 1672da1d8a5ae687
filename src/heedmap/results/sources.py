"""The sources of each case: `cases.csv` for users, and `sources.json` for `evaluate`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from heedmap.data.case import Case, Source
from heedmap.storage.csv_files import open_csv_writer
from heedmap.storage.migrations import migrate_sources
from heedmap.storage.schemas.results import SourceSchema, SourcesFile
from heedmap.utils.errors import CaseError
from heedmap.utils.files import compute_sampled_digest

SOURCES_FILENAME = "sources.json"
SOURCE_SEPARATOR = " | "


def write_sources(
    directory: Path,
    cases: Sequence[Case],
    evidence_files: Mapping[str, str],
    predicted_classes: Mapping[str, str],
    *,
    base_directory: Path | None,
) -> None:
    """Write `sources.json` and `cases.csv`.

    Args:
        directory: The results directory.
        cases: The cases, in the order of the rows.
        evidence_files: Each case's relative evidence path or "", by case id.
        predicted_classes: Each case's class, by case id. If empty, that column is omitted.
        base_directory: Source paths are stored relative to it, or as absolute paths if it is None.
    """
    sources_by_case = serialize_cases(cases, base_directory)
    SourcesFile.model_validate(sources_by_case).write(directory / SOURCES_FILENAME, is_compact=True)
    header = ["case", "source", "evidence"]
    if predicted_classes:
        header.append("predicted")
    with open_csv_writer(directory / "cases.csv", header) as write_row:
        for case_id, sources in sources_by_case.items():
            paths = SOURCE_SEPARATOR.join(source.path for source in sources)
            row = [case_id, paths, evidence_files[case_id], predicted_classes.get(case_id)]
            write_row(row[: len(header)])


def read_sources(directory: Path) -> list[Case]:
    stored = SourcesFile.read(directory / SOURCES_FILENAME, migrate_sources)
    return deserialize_cases(stored.cases, directory)


def serialize_cases(
    cases: Sequence[Case], base_directory: Path | None
) -> dict[str, list[SourceSchema]]:
    """Return the sources by case id, with DICOM patients and sites replaced by sequential numbers.

    Paths are relative to `base_directory`, or absolute if it is None.
    """
    patient_pseudonyms: dict[str, str] = {}
    site_pseudonyms: dict[str, str] = {}
    field_names = [*SourceSchema.model_fields]

    def assign_pseudonym(pseudonyms: dict[str, str], tag_value: str | None) -> str | None:
        return tag_value and pseudonyms.setdefault(tag_value, str(len(pseudonyms) + 1))

    def serialize_source(source: Source) -> SourceSchema:
        path = source.path if source.format == "array" else source.path.absolute()
        should_relativize = base_directory and path.is_absolute()
        overrides = {
            "path": os.path.relpath(path, base_directory) if should_relativize else str(path),
            "files": [os.path.relpath(file, source.path) for file in source.files],
            "patient": assign_pseudonym(patient_pseudonyms, source.patient),
            "site": assign_pseudonym(site_pseudonyms, source.site),
        }
        values = {name: getattr(source, name) for name in field_names}
        return SourceSchema.from_domain(values | overrides)

    return {case.id: [*map(serialize_source, case.sources)] for case in cases}


def deserialize_cases(
    sources_by_case: Mapping[str, list[SourceSchema]], base_directory: Path
) -> list[Case]:
    """Return the stored cases, with relative paths joined to `base_directory`."""

    def deserialize_source(source: SourceSchema) -> Source:
        is_in_memory = source.format == "array"
        path = Path(source.path) if is_in_memory else _join_path(base_directory, source.path)
        files = tuple(_join_path(path, file) for file in source.files)
        return Source(**source.to_domain() | {"path": path, "files": files})

    return [
        Case(case_id, tuple(map(deserialize_source, sources)))
        for case_id, sources in sources_by_case.items()
    ]


def check_source_unchanged(source: Source) -> None:
    """Raise `CaseError` if the files of `source` exist and do not match `source.digest`."""
    can_verify = source.digest and all(map(Path.exists, source.files))
    if can_verify and compute_sampled_digest(source.files) != source.digest:
        raise CaseError(source.path, "the file has changed since prediction. Run predict again.")


def _join_path(directory: Path, path: str) -> Path:
    return Path(os.path.normpath(directory / path))

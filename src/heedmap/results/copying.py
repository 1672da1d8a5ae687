"""Copying a results directory."""

import shutil
from pathlib import Path

from heedmap.results.sources import write_sources
from heedmap.results.store import StoredResults
from heedmap.utils.files import RECORD_FILENAME


def copy_results(results: StoredResults, staging_directory: Path, final_directory: Path) -> None:
    """Copy `results` to `staging_directory`, with source paths valid from `final_directory`."""
    # The destination may be inside the directory that is copied.
    excluded_paths = (final_directory.resolve(), staging_directory.resolve().parent)

    def list_ignored_names(directory: str, names: list[str]) -> list[str]:
        parent = Path(directory).resolve()
        return [
            name for name in names if name == RECORD_FILENAME or parent / name in excluded_paths
        ]

    shutil.copytree(
        results.folder, staging_directory, ignore=list_ignored_names, dirs_exist_ok=True
    )
    write_sources(
        staging_directory,
        results.load_cases(),
        results.evidence_files,
        results.predicted_classes,
        base_directory=final_directory.resolve() if results.info.validation else None,
    )

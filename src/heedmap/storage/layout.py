"""Locating and reading `model.json` and `results.json` from a user-supplied directory."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heedmap import __version__
from heedmap.storage.migrations import FORMAT_VERSION, migrate_model, migrate_results
from heedmap.storage.output_directories import recover_pending_commit
from heedmap.storage.schemas.model import ModelFile, VersionedFile
from heedmap.storage.schemas.results import ResultsFile
from heedmap.utils.errors import HeedmapError

MODEL_FILENAME = "model.json"
RESULTS_FILENAME = "results.json"
METRICS_FILENAME = "metrics.json"
VERSION_FIELDS = {"format_version": FORMAT_VERSION, "heedmap_version": __version__}


def find_model_directory(directory: str | Path) -> Path | None:
    """Return the directory that contains `model.json`: `directory`, its `model/`, or None."""
    if not isinstance(directory, str | os.PathLike):
        raise HeedmapError(
            f"model: expected a directory or a Model, got {type(directory).__name__}."
        )
    for path in (Path(directory), Path(directory).resolve().parent):
        recover_pending_commit(path)
    candidates = (Path(directory), Path(directory, "model"))
    return next((path for path in candidates if (path / MODEL_FILENAME).is_file()), None)


def get_validation_directory(model_directory: Path) -> Path:
    """Return the path of a model's validation directory, which may not exist.

    A sibling `validation/` may belong to another model, so it is used only if the model ids match.
    """
    child = model_directory / "validation"
    sibling = model_directory.resolve().parent / "validation"
    if child.exists() or not (sibling / RESULTS_FILENAME).exists():
        return child
    if read_results_file(sibling).model.get("id") != read_model_file(model_directory).id:
        return child
    if model_directory.name == model_directory.resolve().name:
        return model_directory.parent / "validation"  # Keep a relative path relative.
    return sibling


def read_model_file(directory: Path) -> ModelFile:
    return _read_versioned_file(ModelFile, directory / MODEL_FILENAME, migrate_model, "train")


def read_results_file(directory: Path) -> ResultsFile:
    return _read_versioned_file(
        ResultsFile, directory / RESULTS_FILENAME, migrate_results, "predict"
    )


def _read_versioned_file[S: VersionedFile](
    schema: type[S], path: Path, migrate: Callable[[Any], Any], command: str
) -> S:
    def check_and_migrate(content: dict[str, Any]) -> Any:
        if content["format_version"] > FORMAT_VERSION:
            raise HeedmapError(
                f"{path}: expected format version {FORMAT_VERSION} or older, "
                f"got {content['format_version']}. Upgrade heedmap."
            )
        return migrate(content)

    if not path.is_file():
        raise HeedmapError(
            f"{path.parent}: found no {path.name}. Pass an output directory of `heedmap {command}`."
        )
    return schema.read(path, check_and_migrate)

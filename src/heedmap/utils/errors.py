"""Exceptions for invalid user input."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from heedmap.utils.text import escape_surrogates, format_count


class Failure(NamedTuple):
    """A row of `failed.csv`.

    Attributes:
        case: The id of the case that failed.
        reason: The error message. It names the file, but not the file's directory.
    """

    case: str
    reason: str


class HeedmapError(ValueError):
    """An error in the input or the options, which the user can fix.

    The message names the file or option, the cause and the remedy. The command line prints it and
    exits with status 2.

    Args:
        *args: The message, as for `ValueError`.
    """


class CaseError(HeedmapError):
    """One case is unusable. It is listed in `failed.csv`, and the run continues.

    Attributes:
        path: The file that caused the error, or None if no single file did.
        reason: The cause and the remedy, without the path.
    """

    def __init__(self, path: Path | None, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}" if self.path else self.reason

    @property
    def redacted_message(self) -> str:
        """The message without the file's directory, which must not appear in reports."""
        return escape_surrogates(f"{self.path.name}: {self.reason}" if self.path else self.reason)

    def to_failure(self, case_id: str) -> Failure:
        return Failure(case_id, self.redacted_message)


class AllCasesFailedError(HeedmapError):
    """Every case failed.

    Attributes:
        failures: All the failures. The message quotes the first.
    """

    def __init__(self, failures: Sequence[Failure]) -> None:
        case_id, reason = failures[0]
        message = f"no case could be used. {case_id}: {reason}"
        if len(failures) > 1:
            message += f"\n{format_count(len(failures) - 1, 'other case')} also failed."
        super().__init__(message)
        self.failures = failures


@contextmanager
def translate_corruption_errors(path: Path) -> Iterator[None]:
    """Convert an exception from parsing `path`, a file that heedmap wrote, to `HeedmapError`."""
    try:
        yield
    except (HeedmapError, MemoryError):
        raise
    except Exception as error:  # Each parser raises different exception types.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        raise HeedmapError(
            f"{path}: the file is missing, truncated or corrupt ({cause}).\n"
            "Copy it again, or rerun the command that wrote it."
        ) from error


def import_extra(module_name: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or raise `HeedmapError` with its install command.

    Args:
        module_name: The module to import, which is also the name of its package on PyPI.
        extra: The heedmap extra that installs it.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != module_name:
            raise
        raise HeedmapError(
            f"the optional dependency {module_name} is required but not installed. "
            f"Run: pip install {module_name}\n"
            f'Or, in a clone of heedmap: pip install ".[{extra}]"'
        ) from error

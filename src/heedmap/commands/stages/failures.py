"""Logging of the cases that a command could not use."""

from collections.abc import Sequence
from pathlib import Path

from heedmap.utils.errors import Failure
from heedmap.utils.progress import log
from heedmap.utils.text import format_count, to_single_line


def log_failures(failures: Sequence[Failure], directory: Path) -> None:
    """Log the failure count, the path of `failed.csv` in `directory`, and the first reasons."""
    if failures:
        path = directory / "failed.csv"
        log.warning(f"{format_count(len(failures), 'case')} failed; see {path}.")
        for case_id, reason in failures[:3]:
            log.warning(f"  {to_single_line(case_id)}: {to_single_line(reason)}")

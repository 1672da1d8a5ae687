"""The `heedmap` logger, and progress reporting for long-running operations."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

from tqdm import tqdm

from heedmap.utils.text import escape_surrogates

_LOG_INTERVAL_SECONDS = 20


class _StdoutHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        line = record.getMessage().encode(encoding, "backslashreplace").decode(encoding)
        with tqdm.external_write_mode() if sys.stderr.isatty() else nullcontext():
            print(line, flush=True)


def _escape_log_record(record: logging.LogRecord) -> bool:
    record.msg = escape_surrogates(record.getMessage())
    record.args = ()
    return True


# The Python API prints the same lines as the CLI. `log.setLevel(logging.WARNING)` suppresses them.
log = logging.getLogger("heedmap")
log.addFilter(_escape_log_record)
log.addHandler(_StdoutHandler())
log.setLevel(log.level or logging.INFO)
log.propagate = False


@contextmanager
def suppress_logging(logger: logging.Logger, min_level: int) -> Iterator[None]:
    """Discard the records of `logger` below `min_level` for the duration of the block."""
    previous_level = logger.level
    logger.setLevel(max(previous_level, min_level))
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def show_progress[T](
    items: Iterable[T], description: str, *, total: int, unit: str = "case"
) -> Iterator[T]:
    """Yield `items`, and report the count, the rate and the remaining time on stderr.

    A terminal gets a progress bar, and any other stream a periodic plain-text line. Nothing is
    written if the level of the `heedmap` logger is above INFO.
    """
    if not log.isEnabledFor(logging.INFO):
        yield from items
    elif sys.stderr.isatty():
        yield from tqdm(items, description, total, unit=unit, delay=2, mininterval=0.5)
    else:
        start_time = last_line_time = time.monotonic()
        for item_count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - last_line_time >= _LOG_INTERVAL_SECONDS:
                last_line_time = now
                line = tqdm.format_meter(
                    item_count, total, now - start_time, ncols=0, prefix=description, unit=unit
                )
                print(line, file=sys.stderr, flush=True)

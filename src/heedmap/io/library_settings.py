"""Overrides of third-party global settings, active only while heedmap reads a file."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from heedmap.utils import limits


class _ReferenceCountedContext:
    """Keeps a context active from the first thread's entry until the last thread's exit."""

    def __init__(self, generator_function: Callable[[], Iterator[None]]) -> None:
        self._create_context = contextmanager(generator_function)
        self._lock = threading.Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._exit_stack.close()


@_ReferenceCountedContext
def suppress_pydicom_warnings() -> Iterator[None]:
    """Ignore pydicom and highdicom warnings, which quote invalid values such as patient names."""
    warnings.filterwarnings("ignore", module="pydicom|highdicom")
    added_filter = warnings.filters[0]
    yield
    with suppress(ValueError):
        warnings.filters.remove(added_filter)  # type: ignore[attr-defined]


@_ReferenceCountedContext
def extend_pillow_pixel_limit() -> Iterator[None]:
    """Raise Pillow's decompression bomb limit, which rejects images within `MAX_PIXELS`."""
    from PIL import Image

    original_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = original_limit and max(original_limit, limits.MAX_PIXELS)
    yield
    Image.MAX_IMAGE_PIXELS = original_limit

"""Translation of decoder exceptions into per-case errors that state the root cause."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from traceback import walk_tb

from heedmap.io.library_settings import suppress_pydicom_warnings
from heedmap.utils import limits
from heedmap.utils.concurrency.worker_process import WorkerError
from heedmap.utils.errors import CaseError, HeedmapError

_MAX_CAUSE_LENGTH = 160
_DECODER_MODULES = (
    *("pydicom", "PIL", "nibabel", "gzip", "h5py", "openslide", "tifffile", "safetensors"),
    *("torch", "numpy.lib._npyio", "numpy.lib._format", "numpy.lib.format", "numpy._core.memmap"),
)


class CorruptFileError(ValueError):
    """File content failed one of heedmap's validation checks."""


@contextmanager
def translate_decoder_errors(path: Path, *, should_redact: bool = False) -> Iterator[None]:
    """Re-raise any exception other than a `HeedmapError` as a `CaseError` for `path`.

    Args:
        should_redact: Whether to omit the decoder's message and suppress pydicom's warnings. A
            desynchronized DICOM parser quotes adjacent bytes, which may be a patient's name.
    """
    try:
        with suppress_pydicom_warnings if should_redact else nullcontext():
            yield
    except HeedmapError:
        raise
    except Exception as error:
        message = "" if should_redact else str(error).replace(f"{path.parent}{os.sep}", "")
        cause = " ".join(message.split())[:_MAX_CAUSE_LENGTH] or type(error).__name__
        raise CaseError(path, _describe_error(error, cause)) from None if should_redact else error


def _describe_error(error: Exception, cause: str) -> str:
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "not enough memory to read the file. Free memory and rerun the command."
    if isinstance(error, OSError) and error.errno:
        return f"cannot read the file ({os.strerror(error.errno)})."
    call_sites = [
        (frame.f_globals.get("__name__", ""), line_number)
        for frame, line_number in walk_tb(error.__traceback__)
    ]
    module, line_number = next(
        call_site for call_site in reversed(call_sites) if not _is_utility_module(call_site[0])
    )
    if isinstance(error, CorruptFileError | WorkerError) or module.startswith(_DECODER_MODULES):
        return f"the file is truncated or corrupt ({cause}). Copy or export it again."
    return (
        f"internal error in heedmap while reading the file ({type(error).__name__} in {module}, "
        f"line {line_number}). If other programs can open the file, please report this as a bug."
    )


def _is_utility_module(module: str) -> bool:
    """Return whether an exception raised in `module` should be attributed to its caller."""
    package = module.partition(".")[0]
    is_general_purpose = package in sys.stdlib_module_names or package == "numpy"
    return is_general_purpose and not module.startswith(_DECODER_MODULES)


def check_image_size(path: Path | None, *, width: int, height: int, slice_count: int = 1) -> None:
    """Raise `CaseError` for an empty or oversized source. Call it before decoding pixels."""
    if min(width, height, slice_count) < 1:
        raise CaseError(path, "the file contains no pixels. Copy or export it again.")
    if width * height > limits.MAX_PIXELS:
        raise CaseError(
            path,
            f"expected at most {limits.MAX_PIXELS // 10**6} megapixels, got {width} × {height} "
            "pixels. Downsample the image, or save it as a tiled slide.",
        )
    if slice_count > limits.MAX_SLICES:
        raise CaseError(
            path,
            f"expected at most {limits.MAX_SLICES:,} slices, got {slice_count:,}. "
            "Split the volume, or use thicker slices.",
        )

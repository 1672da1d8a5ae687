"""Selection of the compute device, its precision and its batch size limits."""

import warnings
from functools import cache
from typing import NamedTuple

import torch

from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log

_GPU_CACHE_FRACTION = 0.5


class DeviceBudget(NamedTuple):
    """Limits on how much data the heads process at once.

    Attributes:
        max_rows: Instances per batch, including padding.
        max_scores: Instances × ensemble members × findings.
        max_samples: Sampled attention weights.
        max_cache_bytes: Bytes of bags and graphs that stay on the device between steps.
        reader_thread_count: Threads that prefetch bags. It is 0 on a CPU, where it is faster to
            use all cores for computation.
    """

    max_rows: int
    max_scores: int
    max_samples: int
    max_cache_bytes: int
    reader_thread_count: int


def compute_device_budget(device: torch.device) -> DeviceBudget:
    """Size batches to fit a CPU's cache, or to launch few, large kernels on a GPU."""
    if device.type != "cuda":
        return DeviceBudget(
            max_rows=6400,
            max_scores=2_600_000,
            max_samples=2**18,
            max_cache_bytes=2**27,
            reader_thread_count=0,
        )
    free_bytes = torch.cuda.mem_get_info(device)[0]
    max_scores = min(2**26, free_bytes // 2**9)
    return DeviceBudget(
        max_rows=min(2**17, free_bytes // 2**17),
        max_scores=max_scores,
        max_samples=max_scores,
        max_cache_bytes=int(_GPU_CACHE_FRACTION * free_bytes),
        reader_thread_count=4,
    )


def choose_devices(name: str | None) -> list[torch.device]:
    """Return the devices for encoding.

    Args:
        name: The value of `--device`. None selects all CUDA GPUs, else Apple MPS, else the CPU.
    """
    if str(name) == "cpu":
        return [torch.device("cpu")]
    gpus, gpu_error = _detect_usable_gpus()
    candidates = {
        "cuda": gpus,
        "mps": [torch.device("mps")] if torch.backends.mps.is_available() else [],
        "cpu": [torch.device("cpu")],
        **{str(gpu): [gpu] for gpu in gpus},
    }
    devices_by_name = {key: devices for key, devices in candidates.items() if devices}
    if name is None:
        return next(iter(devices_by_name.values()))
    if str(name) not in devices_by_name:
        raise HeedmapError(
            f"--device: expected an available device ({', '.join(devices_by_name)}), "
            f"got {name}.{gpu_error}"
        )
    return devices_by_name[str(name)]


def choose_device(name: str | None) -> torch.device:
    return choose_devices(name)[0]


@cache
def _detect_usable_gpus() -> tuple[list[torch.device], str]:
    """Return the usable GPUs, and an error line if torch detects a GPU but cannot use it.

    A test kernel is necessary, because torch also counts GPUs whose driver is too old.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
            if gpus:
                torch.ones(1, device=gpus[0]).add(1).item()
    except (RuntimeError, AssertionError) as error:
        message = f"torch cannot use the GPU: {str(error).strip().splitlines()[0][:160]}"
        log.warning(
            f"{message}\nFalling back to the CPU. "
            "Update the driver, or install a torch build that supports it."
        )
        return [], f"\n{message}"
    return gpus, ""


def select_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, else float32: emulation is slower."""
    if device.type == "cuda":
        supports_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        supports_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if supports_bfloat16 else torch.float32

"""Shared benchmark utilities: the data directory, timing and table output."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

DATA_DIRECTORY = Path(os.environ.get("HEEDMAP_DATA", Path(__file__).parents[2] / "shared" / "data"))


def time_interleaved(*functions, round_count=7):
    """Return each function's median time in seconds, after one warm-up round.

    The calls are interleaved, so that drift in the machine's speed affects all functions equally.
    """
    durations_per_function = [[] for _ in functions]
    for _ in range(round_count + 1):
        for durations, function in zip(durations_per_function, functions, strict=True):
            start = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start)
    return [statistics.median(durations[1:]) for durations in durations_per_function]


def print_row(*cells):
    """Print one row of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def measure_python_process(*arguments, cache_directory=None, **environment):
    """Run `python ARGUMENTS`, and return its wall time in seconds and its peak RSS in GiB."""
    if cache_directory:
        environment["HEEDMAP_CACHE"] = str(cache_directory)
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    stderr = process.stderr.read()
    _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        raise RuntimeError(stderr.decode()[-2000:])
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def measure_heedmap_process(*arguments, **options):
    return measure_python_process("-m", "heedmap", *arguments, **options)

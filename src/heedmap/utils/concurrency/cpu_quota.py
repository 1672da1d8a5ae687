"""The CPU bandwidth limit of a Linux container."""

import math
from contextlib import suppress
from pathlib import Path


def read_cpu_quota(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """Return the cgroup v2 or v1 quota in CPUs, rounded up, or None if there is no limit."""
    for filenames in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # The files are missing or malformed.
            content = " ".join((cgroup_root / filename).read_text() for filename in filenames)
            quota, period = content.split()
            is_limited = quota != "max" and min(int(quota), int(period)) > 0
            return math.ceil(int(quota) / int(period)) if is_limited else None
    return None

import os

import pytest

from heedmap.utils.concurrency import threads
from heedmap.utils.concurrency.cpu_quota import read_cpu_quota

V1_QUOTA, V1_PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
V1_THREE_CPUS = {V1_QUOTA: "300000", V1_PERIOD: "100000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "1000 100000"}, 1),
        ({"cpu.max": "1000 0"}, None),
        ({"cpu.max": "not numbers"}, None),
        (V1_THREE_CPUS, 3),
        ({V1_QUOTA: "-1", V1_PERIOD: "100000"}, None),
        ({V1_QUOTA: "300000"}, None),
        (V1_THREE_CPUS | {"cpu.max": ""}, 3),
        (V1_THREE_CPUS | {"cpu.max": "max 100000"}, None),
    ],
)
def test_read_cpu_quota_parses_cgroup_v1_and_v2(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    assert read_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "expected"), [(None, 3), (2, 2), (8, 3)])
def test_count_cpus_returns_minimum_of_affinity_and_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 4, 5}, raising=False)
    monkeypatch.setattr(threads, "read_cpu_quota", lambda: quota)
    assert threads.count_cpus.__wrapped__() == expected


@pytest.mark.parametrize(("cpu_count", "expected"), [(6, 6), (None, 1)])
def test_count_cpus_uses_cpu_count_without_affinity_support(monkeypatch, cpu_count, expected):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: cpu_count)
    monkeypatch.setattr(threads, "read_cpu_quota", lambda: None)
    assert threads.count_cpus.__wrapped__() == expected

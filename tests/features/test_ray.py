import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import heedmap
from heedmap.features.ray_cluster import _allocate_workers
from tests.cohorts import (
    FAST_ENCODER_FLAGS,
    FAST_ENCODER_OPTIONS,
    build_cli_command,
    read_cache_entries,
    run_cli,
    wait_for_cache_entry,
    write_radiograph_cohort,
)

pytestmark = pytest.mark.slow


def test_ray_predictions_equal_local_predictions(
    radiographs, radiograph_model, cache_directory, tmp_path, monkeypatch
):
    options = ["--out", tmp_path / "ray", "--ray", "local"]
    process = run_cli("predict", radiograph_model.folder, "images", *options, cwd=radiographs)
    assert process.returncode == 0, process.stderr
    monkeypatch.setenv("HEEDMAP_CACHE", str(tmp_path / "other"))
    expected = heedmap.predict(radiograph_model, radiographs / "images", out=tmp_path / "local")
    assert heedmap.Results(tmp_path / "ray").predictions.equals(expected.predictions)


def test_ray_recovers_from_killed_actor_without_lost_or_duplicate_cases(cache_directory, tmp_path):
    image_directory = write_radiograph_cohort(tmp_path / "cohort", 400) / "images"
    (image_directory / "broken.png").write_bytes(b"not an image")
    output_directory = tmp_path / "out"
    options = ["--out", output_directory, "--ray", "local", *FAST_ENCODER_FLAGS]
    with subprocess.Popen(build_cli_command("embed", image_directory, *options)) as process:
        wait_for_cache_entry(cache_directory)
        # Ray includes the running method's name in an actor's process title.
        busy_actors = [
            child
            for child in psutil.Process(process.pid).children(recursive=True)
            if "EncoderActor.encode_jobs" in " ".join(child.cmdline())
        ]
        busy_actors[0].kill()
        assert len(read_cache_entries(cache_directory)) < 400
        assert process.wait(300) == 1
    feature_file_count = len(list(output_directory.glob("*.h5")))
    assert feature_file_count == len(read_cache_entries(cache_directory)) == 400
    assert (output_directory / "failed.csv").read_text().count("\nbroken,") == 1


def test_ray_reports_missing_token_and_cluster_without_cpus(radiographs, cache_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    ray_variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        "HOME": str(tmp_path),
    }
    head_command = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--head",
        "--block",
        f"--port={port}",
        "--num-cpus=0",
        "--node-ip-address=127.0.0.1",
        "--include-dashboard=false",
    ]
    head_environment = os.environ | ray_variables | {"RAY_AUTH_TOKEN": "ab12"}
    arguments = ["embed", radiographs / "images", "--ray", f"127.0.0.1:{port}", *FAST_ENCODER_FLAGS]
    hub_home = os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")
    client_variables = ray_variables | {"HF_HOME": hub_home}
    with subprocess.Popen(head_command, env=head_environment) as head_process:
        try:
            unauthenticated = run_cli(*arguments, **client_variables)
            authenticated = run_cli(*arguments, **client_variables, RAY_AUTH_TOKEN="ab12")
        finally:
            head_process.terminate()
    assert (unauthenticated.returncode, authenticated.returncode) == (2, 2)
    assert "no token" in unauthenticated.stderr
    assert "the cluster has no CPUs" in authenticated.stderr


@pytest.mark.parametrize(
    ("device", "expected"), [(None, (5, True, 4)), ("cuda", (5, True, 4)), ("cpu", (40, False, 1))]
)
def test_allocate_workers_uses_free_gpus_unless_device_is_cpu(device, expected):
    node_resources = [{"memory": 1}, {"CPU": 32, "GPU": 2}, {"CPU": 16, "GPU": 4}]
    nodes = [{"Alive": True, "Resources": resources} for resources in node_resources]
    nodes.append({"Alive": False, "Resources": {"CPU": 1, "GPU": 1}})
    free_resources = {"CPU": 40.5, "GPU": 5.0}
    cluster = SimpleNamespace(nodes=lambda: nodes, available_resources=lambda: free_resources)
    assert _allocate_workers(cluster, device, "head:6379") == expected
    free_resources.clear()
    assert _allocate_workers(cluster, device, "head:6379") == (1, *expected[1:])


def test_ray_completes_while_another_job_holds_a_cpu(radiographs, cache_directory):
    script = f"""
import ray, heedmap
ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
other_job = ray.remote(num_cpus=1)(type("OtherJob", (), {{"get": lambda self: 1}})).remote()
ray.get(other_job.get.remote())
while ray.available_resources().get("CPU") != 1:
    pass
result = heedmap.embed({str(radiographs / "images")!r}, ray="local", **{FAST_ENCODER_OPTIONS!r})
assert not result.failed
"""
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=600)
    assert len(read_cache_entries(cache_directory)) >= 48

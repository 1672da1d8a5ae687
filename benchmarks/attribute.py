"""Time and memory of `heedmap.attribute`, versus a forward pass and versus eager attention."""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from common import print_row, time_interleaved
from rollout import compute_full_matrix_rollout

from heedmap.attribution.methods import ATTRIBUTION_METHODS, attribute
from heedmap.encoders.families import load_backbone
from heedmap.encoders.hub import locate_model
from heedmap.encoders.model_calls import call_model


def create_workload(model_name, image_size, method):
    """Load a model, and return a function that runs `method` on it once.

    Args:
        method: An attribution method, "forward", or "eager" for full-matrix rollout.
    """
    model = load_backbone(locate_model(model_name), {}, trust_remote_code=False).module
    pixels = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    if method == "forward":
        return torch.no_grad()(partial(call_model, model, pixels))
    if method == "eager":
        model.set_attn_implementation("eager")
        run_model = partial(model, pixels, output_attentions=True)
        return torch.no_grad()(lambda: compute_full_matrix_rollout(run_model().attentions))
    return partial(attribute, model, pixels, method, None if method == "rollout" else 0)


def read_memory_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def measure_memory(model_name, image_size, method):
    run_workload = create_workload(model_name, image_size, method)
    initial_mib = read_memory_mib("VmRSS")
    run_workload()
    return read_memory_mib("VmHWM"), read_memory_mib("VmHWM") - initial_mib


def measure_memory_in_subprocess(*workload):
    """Return the peak RSS of a new Linux process, and the workload's increase of it, in MiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_memory, *workload).result()


def print_comparison(model_name, image_size, metric, peer_value, heedmap_value):
    print_row(model_name, image_size, metric, peer_value, heedmap_value, heedmap_value / peer_value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="google/vit-base-patch16-224")
    parser.add_argument("--small", default="facebook/dinov2-small")
    parser.add_argument("--sizes", type=int, nargs=3, default=(224, 518, 1024))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    small_size, medium_size, large_size = arguments.sizes
    print_row("model", "px", "metric", "peer", "heedmap", "heedmap / peer")
    print_row(*["---"] * 6)

    run_forward = create_workload(arguments.base, small_size, "forward")
    for method in ATTRIBUTION_METHODS:
        run_attribution = create_workload(arguments.base, small_size, method)
        seconds = time_interleaved(run_forward, run_attribution, round_count=4 * arguments.rounds)
        print_comparison(arguments.base, small_size, f"seconds, {method} vs forward pass", *seconds)

    workloads = [(arguments.small, medium_size, method) for method in ("eager", "rollout")]
    seconds = time_interleaved(
        *(create_workload(*workload) for workload in workloads), round_count=arguments.rounds
    )
    peaks, increases = zip(
        *(measure_memory_in_subprocess(*workload) for workload in workloads), strict=True
    )
    for metric, values in (("seconds", seconds), ("peak MiB", peaks), ("added MiB", increases)):
        print_comparison(
            arguments.small, medium_size, f"{metric}, rollout vs eager full matrices", *values
        )

    for method in ATTRIBUTION_METHODS:
        peak_mib, _ = measure_memory_in_subprocess(arguments.base, large_size, method)
        print_row(arguments.base, large_size, f"peak MiB, {method}", "", peak_mib, "")


if __name__ == "__main__":
    main()

"""Throughput of the hot paths versus their peers, on a GPU if available, otherwise on the CPU.

    python benchmarks/gpu.py [tiles] [xrays] [commands] [step] [--tiny] [--vit] [--release SRC]

Inputs are synthetic and encoder weights are random, so nothing is downloaded. Throughput is the
difference in item count between a long and a short run, divided by their difference in time, which
excludes startup.
"""

import argparse
import logging
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import peers
import torch
from common import measure_heedmap_process, print_row
from scaling import write_bags
from torch import nn
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

import heedmap
from heedmap.data.specs import Preprocessing
from heedmap.io.readers.slides.tiling import create_slide_source, open_slide
from heedmap.utils.concurrency.threads import count_cpus

REPOSITORY = Path(__file__).parents[1]
sys.path.append(str(REPOSITORY))
from tests.io.pyramids import create_synthetic_tissue, write_repeated_tile_slide  # noqa: E402

FIRST_RELEASE_COMMIT = "9e54f9d"
HAS_GPU = torch.cuda.is_available()
# Each value is (hidden size, layer count, head count).
VIT_SHAPES = {"ViT-S": (384, 12, 6), "ViT-L": (1024, 24, 16)}
RADIOGRAPH_COUNT = 1408
FINDING_COUNT = 14


class Measurement(NamedTuple):
    """`value` is a throughput, a duration or a size. `main_thread_seconds` is CPU time per item."""

    value: float
    gpu_utilization: str = ""
    main_thread_seconds: float | None = None


def select_size(gpu_size, cpu_size, tiny_size):
    if arguments.tiny:
        return tiny_size
    return gpu_size if HAS_GPU else cpu_size


@contextmanager
def sample_gpu_utilization():
    """Yield a one-element list, which holds the mean GPU utilization as text after the block."""
    utilization = ["no GPU"]
    if not HAS_GPU:
        yield utilization
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
    command = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}", *query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield utilization
        finally:
            process.terminate()
        utilization[0] = f"{statistics.mean(map(int, process.stdout.read().split())):.0f}%"


def measure_throughput(run_workload, short_input, long_input):
    """Measure items per second. `run_workload(input)` returns the number of items it processed."""

    def time_workload(workload_input):
        shutil.rmtree(work_directory / "cache", ignore_errors=True)
        (work_directory / "cache").mkdir()
        start = np.array([time.perf_counter(), time.thread_time()])
        item_count = run_workload(workload_input)
        return np.array([item_count, *([time.perf_counter(), time.thread_time()] - start)])

    time_workload(short_input)  # Warm-up.
    with sample_gpu_utilization() as utilization:
        long_run = time_workload(long_input)
    item_count, wall_seconds, thread_seconds = long_run - time_workload(short_input)
    return Measurement(item_count / wall_seconds, utilization[0], thread_seconds / item_count)


def print_comparison(workload, peer, current, unit="/s"):
    """Print the `Measurement` of the peer and that of the current heedmap."""
    cells = [f"{value:,.{2 if value < 100 else 0}f}{unit}" for value in (peer.value, current.value)]
    ratio = current.value / peer.value if unit == "/s" else peer.value / current.value
    print_row(workload, *cells, f"{ratio:.2f}×", peer.gpu_utilization, current.gpu_utilization)


def print_main_thread_time(item_name, measurement):
    microseconds = measurement.main_thread_seconds * 1e6
    print_row(f"main thread time per {item_name}", "", f"{microseconds:.0f} µs", "", "", "")


def save_random_vit(name):
    """Return the directory of a randomly initialized ViT with DINOv2's architecture."""
    directory = work_directory / name
    if not directory.exists():
        hidden_size, layer_count, head_count = VIT_SHAPES[name]
        config = Dinov2Config(
            hidden_size=hidden_size,
            num_hidden_layers=layer_count,
            num_attention_heads=head_count,
            image_size=518,
        )
        Dinov2Model(config).save_pretrained(directory)
        BitImageProcessor(image_mean=peers.MEAN, image_std=peers.STD).save_pretrained(directory)
    return directory


def create_encoders(name, *, has_patch_output):
    """Return heedmap's options, the peer's model and the peer's options for one encoder.

    A name that is not in `VIT_SHAPES` gives an encoder of negligible cost, which isolates I/O.
    """
    if name in VIT_SHAPES:
        directory = save_random_vit(name)
        model = peers.HiddenStateEncoder(directory, slice(1, None) if has_patch_output else 0)
        return {"encoder": directory}, model, {}
    pool = nn.AvgPool2d(1, stride=14 if has_patch_output else peers.IMAGE_SIZE)
    model = nn.Sequential(pool, nn.Conv2d(3, 384, 1))
    encoder_arguments = {"size": peers.IMAGE_SIZE, "mean": peers.MEAN, "std": peers.STD}
    heedmap_options = {"encoder": model, "encoder_arguments": encoder_arguments}
    return heedmap_options, model, {"should_use_half_precision": False}


def benchmark_tiles():
    tile = create_synthetic_tissue(256, 256)
    slide_path = write_repeated_tile_slide(
        work_directory / "slide.tif", tile, select_size(64, 40, 4), level_count=2
    )
    centers = open_slide(create_slide_source(slide_path), Preprocessing()).coords
    corners = (centers - 112).astype(int).tolist()
    slide_paths = [
        shutil.copy(slide_path, work_directory / f"slide-{index}.tif")
        for index in range(select_size(12, 7, 3))
    ]
    for encoder_name in VIT_SHAPES if HAS_GPU or arguments.vit else ["trivial encoder"]:
        benchmark_tile_encoder(encoder_name, slide_paths, corners)


def benchmark_tile_encoder(encoder_name, slide_paths, corners):
    heedmap_options, model, peer_options = create_encoders(encoder_name, has_patch_output=False)

    def run_heedmap(slide_count):
        heedmap.embed(slide_paths[:slide_count], **heedmap_options)
        return slide_count * len(corners)

    def run_peer(slide_count):
        dataset = peers.TileDataset(
            [(path, corner) for path in slide_paths[:slide_count] for corner in corners]
        )
        features = torch.cat([*peers.encode_batches(dataset, model, **peer_options)])
        np.save(work_directory / "cache" / "all", features)
        return len(dataset)

    current = measure_throughput(run_heedmap, 1, len(slide_paths))
    peer = measure_throughput(run_peer, 1, len(slide_paths))
    print_comparison(f"slide tiles, {encoder_name}", peer, current)
    print_main_thread_time("tile", current)
    if encoder_name == "ViT-L":
        encoder_only = measure_throughput(
            partial(run_encoder_only, model), 2, select_size(40, 4, 3)
        )
        print_comparison("versus the encoder without I/O", encoder_only, current)


@torch.inference_mode()
def run_encoder_only(model, batch_count):
    device, dtype = ("cuda", torch.float16) if HAS_GPU else ("cpu", torch.bfloat16)
    batch_size = select_size(128, 8, 2)
    pixels = torch.randn(batch_size, 3, peers.IMAGE_SIZE, peers.IMAGE_SIZE).to(device, dtype)
    model.to(device, dtype)
    outputs = [model(pixels) for _ in range(batch_count)]
    outputs[-1].cpu()  # Waits for the GPU to finish.
    return batch_count * batch_size


def write_radiographs(directory, image_count, image_size=448, suffix=".jpg", distinct_count=64):
    """Write smooth grayscale images with noise, whose file sizes resemble real radiographs'."""
    generator = np.random.default_rng(0)
    parameters = (
        [cv2.IMWRITE_JPEG_QUALITY, 88] if suffix == ".jpg" else [cv2.IMWRITE_PNG_COMPRESSION, 6]
    )
    encoded_images = []
    for _ in range(min(image_count, distinct_count)):
        coarse_image = generator.uniform(20, 230, (9, 9))
        image = cv2.resize(coarse_image, (image_size, image_size), None, 0, 0, cv2.INTER_CUBIC)
        image = (image + generator.normal(0, 1.5, image.shape)).clip(0, 255).astype(np.uint8)
        encoded_images.append(cv2.imencode(suffix, image, parameters)[1])
    directory.mkdir()
    paths = [directory / f"case-{index:05}-a{suffix}" for index in range(image_count)]
    for index, path in enumerate(paths):
        path.write_bytes(encoded_images[index % len(encoded_images)])
    return paths


def benchmark_xrays():
    encoder_name = "ViT-S" if HAS_GPU or arguments.vit else "trivial encoder"
    heedmap_options, model, peer_options = create_encoders(encoder_name, has_patch_output=True)

    def run_heedmap(paths):
        return len(heedmap.embed(paths[0].parent, **heedmap_options).cases)

    def run_peer(paths):
        peers.save_image_features(paths, model, work_directory / "cache", **peer_options)
        return len(paths)

    for image_size, suffix, image_count in (
        (448, ".jpg", select_size(24_000, 8000, 48)),
        (1024, ".png", select_size(8000, 2000, 48)),
    ):
        short_paths, long_paths = (
            write_radiographs(
                work_directory / f"images-{image_size}-{count}", count, image_size, suffix
            )
            for count in (image_count // 8, image_count)
        )
        current = measure_throughput(run_heedmap, short_paths, long_paths)
        peer = measure_throughput(run_peer, short_paths, long_paths)
        print_comparison(f"{image_size:,}-px {suffix} X-rays, {encoder_name}", peer, current)
        print_main_thread_time("image", current)


def create_release_runners():
    """Return CLI runners by their output directory: the first release, then the working tree."""
    source_directory = arguments.release
    if not source_directory:
        archive = work_directory / "release.tar"
        command = ["git", "-C", REPOSITORY, "archive", "-o", archive, FIRST_RELEASE_COMMIT, "src"]
        subprocess.run(command, check=True)
        shutil.unpack_archive(archive, work_directory)
        source_directory = work_directory / "src"
    environments = {
        work_directory / "old": {"PYTHONPATH": str(source_directory)},
        work_directory / "new": {},
    }
    return {
        directory: partial(
            measure_heedmap_process, cache_directory=directory / "cache", **environment
        )
        for directory, environment in environments.items()
    }


def time_command(run_command, *command):
    with sample_gpu_utilization() as utilization:
        seconds, _ = run_command(*command)
    return Measurement(seconds, utilization[0])


def benchmark_commands():
    image_count = select_size(RADIOGRAPH_COUNT, RADIOGRAPH_COUNT, 60)
    image_directory, labels_path = work_directory / "images", work_directory / "labels.csv"
    paths = write_radiographs(image_directory, image_count, distinct_count=image_count)
    prevalence = select_size(0.1, 0.1, 0.5)
    labels = np.random.default_rng(0).random((image_count, FINDING_COUNT)) < prevalence
    table = pd.DataFrame(labels.astype(int)).add_prefix("finding_")
    table = table.assign(
        image=[path.name for path in paths], patient=np.arange(image_count) * 3 // 5
    )
    table.to_csv(labels_path, index=False)
    train_times, predict_times, cache_sizes = [], [], []
    for directory, run_command in create_release_runners().items():
        train = ("train", image_directory, "--labels", labels_path, "--out", directory / "model")
        train_times.append(time_command(run_command, *train, "--encoder", save_random_vit("ViT-S")))
        predict = ("predict", directory / "model", image_directory, "--out", directory / "results")
        predict_times.append(time_command(run_command, *predict))
        cache_bytes = sum(path.stat().st_size for path in (directory / "cache").rglob("*"))
        cache_sizes.append(Measurement(cache_bytes / image_count / 1e6))
    print_comparison(f"`train`, {image_count:,} X-rays", *train_times, unit=" s")
    print_comparison("`predict` on them, cached", *predict_times, unit=" s")
    print_comparison("cache size per image", *cache_sizes, unit=" MB")


def benchmark_step():
    bag_count = select_size(40, 24, 16)
    write_bags(work_directory, bag_count, select_size(10_000, 10_000, 500), 1024)
    train = ("train", work_directory / "bags", "--labels", work_directory / "labels.csv")
    short_epoch_count = 1
    # Each release gets enough epochs for the training time to dominate its startup time.
    long_epoch_counts = select_size((9, 300), (7, 7), (3, 3))
    runners = create_release_runners().items()
    throughputs = []
    for (directory, run_command), long_epoch_count in zip(runners, long_epoch_counts, strict=True):
        short_run, long_run = (
            time_command(
                run_command, *train, "--epochs", count, "--out", directory / f"bags-{count}"
            )
            for count in (short_epoch_count, long_epoch_count)
        )
        step_count = (long_epoch_count - short_epoch_count) * bag_count / 8
        steps_per_second = step_count / (long_run.value - short_run.value)
        throughputs.append(Measurement(steps_per_second, long_run.gpu_utilization))
    print_comparison("steps of 8 bags of 10,000 × 1,024", *throughputs)


BENCHMARKS = {
    "tiles": benchmark_tiles,
    "xrays": benchmark_xrays,
    "commands": benchmark_commands,
    "step": benchmark_step,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*")
    parser.add_argument("--tiny", action="store_true", help="run a smoke test with small inputs")
    parser.add_argument("--vit", action="store_true", help="use the ViT encoders on a CPU too")
    parser.add_argument("--release", type=Path, help="the first release's src (default: from git)")
    arguments = parser.parse_args()
    logging.getLogger("heedmap").setLevel(logging.ERROR)
    print(torch.cuda.get_device_name() if HAS_GPU else "No GPU", "with", count_cpus(), "CPUs")
    print_row(
        "workload", "peer", "heedmap", "ratio", "GPU utilization, peer", "GPU utilization, heedmap"
    )
    print_row(*["---"] * 6)
    for name in arguments.benchmarks or BENCHMARKS:
        with TemporaryDirectory() as temporary_directory:
            work_directory = Path(temporary_directory)
            os.environ["HEEDMAP_CACHE"] = str(work_directory / "cache")
            BENCHMARKS[name]()

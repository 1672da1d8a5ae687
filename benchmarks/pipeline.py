"""End-to-end time of commands from an empty cache, versus the scripts in peers.py.

python benchmarks/pipeline.py [embed] [train] [commands]
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import DATA_DIRECTORY, measure_heedmap_process, measure_python_process, print_row

PEERS_SCRIPT = Path(__file__).with_name("peers.py")
XRAY_DIRECTORY = DATA_DIRECTORY / "chest-xray"
CT_DIRECTORY = DATA_DIRECTORY / "head-ct"


def copy_radiographs(directory, image_count):
    directory.mkdir()
    paths = sorted((XRAY_DIRECTORY / "images").iterdir())
    for index in range(image_count):
        shutil.copyfile(paths[index % len(paths)], directory / f"case-{index}-a.jpg")
    return directory


def time_heedmap(work_directory, *command):
    return measure_heedmap_process(*command, cache_directory=work_directory / "cache")[0]


def print_comparison(workload, peer_seconds, heedmap_seconds):
    speedup = peer_seconds / heedmap_seconds
    print_row(workload, f"{peer_seconds:.1f}", f"{heedmap_seconds:.1f}", f"{speedup:.1f}×")


def benchmark_embed(work_directory):
    for image_count in (140, 1400):
        images = copy_radiographs(work_directory / str(image_count), image_count)
        heedmap_seconds = time_heedmap(work_directory, "embed", images)
        peer_seconds, _ = measure_python_process(PEERS_SCRIPT, "embed", images, work_directory)
        print_comparison(f"{image_count:,} X-rays, defaults", peer_seconds, heedmap_seconds)
    heedmap_seconds = time_heedmap(work_directory, "embed", images, "--size", 224, "--layer", 12)
    print_comparison("1,400 X-rays, both at 12 layers and 224 px", peer_seconds, heedmap_seconds)


def benchmark_train(work_directory):
    model_directory = work_directory / "model"
    command = ("train", CT_DIRECTORY / "scans", "--labels", CT_DIRECTORY / "labels.csv")
    heedmap_seconds = time_heedmap(work_directory, *command, "--out", model_directory)
    predictions_path = model_directory / "validation" / "predictions.csv"
    peer_seconds, _ = measure_python_process(PEERS_SCRIPT, "train-ct", predictions_path)
    print_comparison("train on head CT, 4 findings, 5 folds", peer_seconds, heedmap_seconds)


def benchmark_commands(work_directory):
    cache_directory = work_directory / "cache"
    xray_model, ct_model = work_directory / "xray", work_directory / "ct"

    def benchmark_command(workload, *command, output_name=None):
        if output_name:
            command += ("--out", work_directory / output_name)
        seconds, peak_gib = measure_heedmap_process(*command, cache_directory=cache_directory)
        print_row(workload, f"{seconds:.2f} s", f"{peak_gib:.2f} GiB")

    benchmark_command("--help", "--help")
    benchmark_command("demo", "demo", output_name="demo")
    ct_scans = CT_DIRECTORY / "scans"
    for name, cases in (("xray", XRAY_DIRECTORY / "images"), ("ct", ct_scans)):
        labels = cases.with_name("labels.csv")
        benchmark_command(f"train, {name}", "train", cases, "--labels", labels, output_name=name)
    if model_copy_path := os.environ.get("KEEP_XRAY_MODEL"):  # For `xray.py MODEL`.
        shutil.copytree(xray_model, model_copy_path)
    shutil.rmtree(cache_directory)
    benchmark_command("predict, 62 CT scans", "predict", ct_model, ct_scans, output_name="a")
    images = copy_radiographs(work_directory / "images", 2000)
    benchmark_command("predict, 2,000 X-rays", "predict", xray_model, images, output_name="b")
    measure_heedmap_process("embed", images, cache_directory=cache_directory)
    benchmark_command("embed, 2,000 X-rays, cached", "embed", images)
    image = images / "case-0-a.jpg"
    benchmark_command("predict, 1 X-ray, cached", "predict", xray_model, image, output_name="c")
    for image_count in (1, 10):
        images = copy_radiographs(work_directory / f"images-{image_count}", image_count)
        command = ("explain", images, "--model", xray_model)
        benchmark_command(f"explain, {image_count}", *command, output_name=f"e{image_count}")


BENCHMARKS = {"embed": benchmark_embed, "train": benchmark_train, "commands": benchmark_commands}

if __name__ == "__main__":
    for name, benchmark in BENCHMARKS.items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            with TemporaryDirectory() as directory:
                benchmark(Path(directory))

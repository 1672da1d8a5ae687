"""Time and memory as a function of the number of cases and of the bag size."""

from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import h5py
import numpy as np
import pandas as pd
from common import measure_heedmap_process, print_row

# The full encoder would dominate the timings, so truncate it to expose heedmap's overhead.
FAST_ENCODER_FLAGS = ("--layer", 1, "--size", 56)


def benchmark_command(workload, directory, *command):
    seconds, peak_gib = measure_heedmap_process(*command, cache_directory=directory / "cache")
    print_row(workload, f"{seconds:.1f} s", f"{peak_gib:.2f} GiB")


def benchmark_train_and_predict(dataset_name, directory, cases, *flags):
    model_directory = directory / "model"
    train = ("train", cases, "--labels", directory / "labels.csv", "--out", model_directory, *flags)
    benchmark_command(f"train, {dataset_name}", directory, *train)
    predict = ("predict", model_directory, cases, "--out", directory / "results")
    benchmark_command(f"predict, {dataset_name}", directory, *predict)


def benchmark_many_cases(directory, case_count):
    generator = np.random.default_rng(0)
    image_directory = directory / "images"
    image_directory.mkdir()
    case_ids = [f"case-{index}-a" for index in range(case_count)]
    labels = pd.DataFrame({"image": case_ids, "spot": np.arange(case_count) % 2})
    for case_id, has_spot in labels.to_numpy():
        image = cv2.resize(generator.integers(0, 120, (8, 8), np.uint8), (64, 64))
        if has_spot:
            cv2.circle(image, generator.integers(8, 56, 2).tolist(), 5, 255, -1)
        cv2.imwrite(image_directory / f"{case_id}.png", image)
    labels.to_csv(directory / "labels.csv", index=False)
    dataset_name = f"{case_count:,} cases"
    benchmark_command(
        f"embed, {dataset_name}", directory, "embed", image_directory, *FAST_ENCODER_FLAGS
    )
    benchmark_train_and_predict(
        dataset_name, directory, image_directory, "--epochs", 4, *FAST_ENCODER_FLAGS
    )


def write_bags(directory, bag_count, instance_count, feature_dim):
    """Write random features to `directory / "bags"`, and their `labels.csv`."""
    generator = np.random.default_rng(0)
    (directory / "bags").mkdir()
    case_ids = [f"bag{index}" for index in range(bag_count)]
    for case_id in case_ids:
        with h5py.File(directory / "bags" / f"{case_id}.h5", "w") as file:
            file["features"] = generator.standard_normal((instance_count, feature_dim), np.float32)
            file["coords"] = 256 * np.stack(np.divmod(np.arange(instance_count), 400), axis=1)
    labels = pd.DataFrame({"slide_id": case_ids, "label": ["normal", "tumour"] * (bag_count // 2)})
    labels.to_csv(directory / "labels.csv", index=False)


def benchmark_large_bags(directory):
    write_bags(directory, 10, 100_000, 1024)
    benchmark_train_and_predict(
        "10 bags of 100,000 × 1,024", directory, directory / "bags", "--epochs", 1
    )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        benchmark_large_bags(Path(temporary_directory))
    for case_count in (2_000, 20_000):
        with TemporaryDirectory() as temporary_directory:
            benchmark_many_cases(Path(temporary_directory), case_count)

"""Small synthetic cohorts with known ground truth, and helpers that run the CLI."""

import os
import subprocess
import sys
import time

import cv2
import h5py
import numpy as np
import pandas as pd

import heedmap

FAST_ENCODER_OPTIONS = {"layer": 3, "size": 112}
"""The real default encoder, truncated after layer 3 and at a low resolution."""

FAST_TRAINING_OPTIONS = {"epochs": 2, "folds": 2}

FAST_ENCODER_FLAGS = [f"--{name}={value}" for name, value in FAST_ENCODER_OPTIONS.items()]

IMAGE_WIDTH, IMAGE_HEIGHT = 160, 120


def build_cli_command(*arguments):
    return [sys.executable, "-m", "heedmap", *map(str, arguments)]


def run_cli(*arguments, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        build_cli_command(*arguments), capture_output=True, text=True, cwd=cwd, env=environment
    )


def create_radiograph(generator, spot=None):
    """Return a uint8 image that is brighter toward the bottom, with a disk at `spot`, as (x, y)."""
    noise = generator.normal(0, 9, (12, 16))
    texture = cv2.resize(noise, (IMAGE_WIDTH, IMAGE_HEIGHT), interpolation=cv2.INTER_CUBIC)
    image = (np.linspace(30, 140, IMAGE_HEIGHT)[:, None] + texture).clip(0, 255).astype(np.uint8)
    return image if spot is None else cv2.circle(image, spot, 8, 250, -1)


def write_radiograph_cohort(root, count=48, seed=0):
    """Write `count` images to `images/`, two per patient, with `labels.csv` and `boxes.csv`."""
    generator = np.random.default_rng(seed)
    label_rows, box_rows = [], []
    (root / "images").mkdir(parents=True)
    for index in range(count):
        filename = f"xray-{seed}-{index:03}.png"
        patient_index = index // 2
        has_spot = patient_index % 2
        x, y = generator.integers(15, [IMAGE_WIDTH - 15, IMAGE_HEIGHT - 15]).tolist()
        image = create_radiograph(generator, (x, y) if has_spot else None)
        cv2.imwrite(root / "images" / filename, image)
        label_rows.append((filename, f"secret-{patient_index}", has_spot))
        if has_spot:
            box_rows.append((filename, "spot", x - 22, y - 18, x + 22, y + 18))
    save_table(pd.DataFrame(label_rows, columns=["image", "patient", "spot"]), root / "labels.csv")
    box_columns = ["image", "finding", "xmin", "ymin", "xmax", "ymax"]
    save_table(pd.DataFrame(box_rows, columns=box_columns), root / "boxes.csv")
    return root


def write_bags(root, count=60, classes=2, seed=0, *, feature_dim=12, effect_size=5.0):
    """Write `count` CLAM-style feature files to `bags/`, and return their label table.

    For each label k > 0, feature k of instances 3 to 5 is increased by `effect_size`.
    """
    generator = np.random.default_rng(seed)
    (root / "bags").mkdir(parents=True)
    table = pd.DataFrame({"slide_id": [f"bag{index:03}" for index in range(count)]})
    table["label"] = np.arange(count) % classes
    for case_id, label in table.to_numpy():
        instance_count = generator.integers(8, 30)
        features = generator.normal(size=(instance_count, feature_dim)).astype(np.float32)
        features[3:6, label] += effect_size * (label > 0)
        with h5py.File(root / "bags" / f"{case_id}.h5", "w") as file:
            file["features"] = features
            file["coords"] = np.stack(np.divmod(np.arange(len(features)), 6), axis=1) * 256
    return table


def create_patient_bags(patient_count, *, scans_per_patient=1, effect_size=1.0, seed=0):
    """Return in-memory bags and their table. Positive patients have a higher mean of feature 0."""
    generator = np.random.default_rng(seed)
    bags, rows = {}, []
    for patient_index in range(patient_count):
        patient_mean = 0.5 * generator.standard_normal(16)
        patient_mean[0] += effect_size * (patient_index % 2)
        for scan_index in range(scans_per_patient):
            case_id = f"s{seed}-{patient_index:03}-{scan_index}"
            bags[case_id] = heedmap.Features(patient_mean + generator.standard_normal((4, 16)))
            rows.append((case_id, f"p{seed}-{patient_index}", patient_index % 2))
    return bags, pd.DataFrame(rows, columns=["id", "patient", "mass"])


def save_table(table, path):
    table.to_csv(path, index=False)
    return path


def read_directory_contents(directory):
    """Return the bytes of every file, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def read_cache_entries(cache_directory):
    return {path.name: path.read_bytes() for path in cache_directory.glob("*/[!.]*.bag")}


def wait_for_cache_entry(cache_directory):
    # The timeout is long because Ray workers have a low priority, and start slowly under load.
    deadline = time.monotonic() + 600
    while not any(cache_directory.glob("*/[!.]*.bag")):
        assert time.monotonic() < deadline
        time.sleep(0.005)

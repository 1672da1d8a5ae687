"""The default X-ray model: baselines, calibration, abstention and out-of-distribution detection.

    python benchmarks/xray.py [MODEL]

MODEL is the output of `heedmap train` on the chest X-ray dataset. By default one is trained.
"""

import logging
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from accuracy import XRAY_DIRECTORY
from common import DATA_DIRECTORY, print_row
from peers import ENCODER
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoImageProcessor, AutoModel

import heedmap
from heedmap.attribution.methods import attribute_with_logits
from heedmap.tasks.ranking import compute_auroc
from heedmap.utils.progress import log

IMAGE_SIZE = 448
GRID_SIZE = 20
PATCH_CENTERS = (
    (np.indices((GRID_SIZE, GRID_SIZE)).reshape(2, -1).T[:, ::-1] + 0.5) * IMAGE_SIZE / GRID_SIZE
)


def read_box_annotations(results):
    """Return a row per annotated case and finding, with a mask of patch centers in its boxes."""
    table = pd.read_csv(XRAY_DIRECTORY / "boxes.csv")
    folds = results.predictions.groupby("case")["fold"].first()
    rows = []
    for (filename, finding), boxes in table.groupby(["image", "finding"]):
        corners = boxes[["xmin", "ymin", "xmax", "ymax"]].to_numpy()[:, None]
        is_in_range = (corners[..., :2] <= PATCH_CENTERS) & (corners[..., 2:] >= PATCH_CENTERS)
        case_id = filename[:-4]
        rows.append((case_id, finding, folds[case_id], is_in_range.all(2).any(0)))
    return pd.DataFrame(rows, columns=["case", "finding", "fold", "patch_mask"])


def run_linear_probe_with_rollout(results, findings):
    """Return the mean AUROC of a linear probe on the class token, and each case's rollout peak."""
    model = AutoModel.from_pretrained(ENCODER)
    preprocess_image = AutoImageProcessor.from_pretrained(
        ENCODER, do_center_crop=False, size={"height": 14 * GRID_SIZE, "width": 14 * GRID_SIZE}
    )
    class_tokens, peaks_by_case = [], {}
    for case_id in results:
        image = Image.open(XRAY_DIRECTORY / "images" / f"{case_id}.jpg").convert("RGB")
        pixels = preprocess_image(image, return_tensors="pt").pixel_values
        heatmaps, class_token = attribute_with_logits(model, pixels)
        class_tokens.append(class_token)
        peaks_by_case[case_id] = heatmaps.argmax()
    features = torch.cat(class_tokens).numpy()
    aurocs = []
    for finding in findings:
        rows = results.predictions[results.predictions["finding"] == finding]
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
        split = PredefinedSplit(rows["fold"])
        scores = cross_val_predict(
            probe, features, rows["label"], cv=split, method="decision_function"
        )
        aurocs.append(compute_auroc(scores, *rows[["label", "fold"]].to_numpy().T))
    return np.mean(aurocs), peaks_by_case


def compare_with_baselines(results, annotations):
    findings = sorted(set(annotations["finding"]))
    probe_auroc, rollout_peaks = run_linear_probe_with_rollout(results, findings)
    heedmap_auroc = np.mean(
        [results.metrics["findings"][name]["auroc"]["value"] for name in findings]
    )

    def is_heedmap_hit(row):
        column = results.info.findings.index(row.finding)
        return row.patch_mask[results.load_evidence(row.case).score[:, column].argmax()]

    def is_rollout_hit(row):
        return row.patch_mask[rollout_peaks[row.case]]

    print_row("", "mean AUROC", "pointing", *findings)
    for name, mean_auroc, score_hit in (
        ("heedmap", f"{heedmap_auroc:.3f}", is_heedmap_hit),
        ("linear probe with rollout", f"{probe_auroc:.3f}", is_rollout_hit),
        ("random point", "", lambda row: row.patch_mask.mean()),
    ):
        hits = pd.Series(map(score_hit, annotations.itertuples()))
        hit_rates = hits.groupby(annotations["finding"]).mean()
        print_row(name, mean_auroc, *(f"{rate:.2f}" for rate in (hit_rates.mean(), *hit_rates)))


def print_uncertainty_metrics(results):
    for name in ("calibration_error", "brier", "prevalence_brier"):
        print_row(name, results.metrics["mean"][name]["value"])
    for name, value in results.metrics["doubt"].items():
        print_row(name, value)


def benchmark_ood_detection(model_directory, results, work_directory):
    row_title = "flagged as out-of-distribution"
    print_row(row_title, "held-out radiographs", f"{len(results.info.unusual)} of {len(results)}")
    radiographs = [Image.open(path) for path in sorted((XRAY_DIRECTORY / "images").iterdir())[::28]]
    slice_paths = sorted((DATA_DIRECTORY / "head-ct" / "scans").glob("*/12.jpg"))[::3]
    images_by_condition = {
        "gamma 0.8, slightly blurred": [
            image.point(lambda value: 255 * (value / 255) ** 0.8).filter(
                ImageFilter.GaussianBlur(1)
            )
            for image in radiographs
        ],
        "upside down": [image.rotate(180) for image in radiographs],
        "inverted": [image.point(lambda value: 255 - value) for image in radiographs],
        "head CT slices": [Image.open(path) for path in slice_paths],
        "photographs": [Image.fromarray(pixels) for pixels in load_sample_images().images],
    }
    for condition, images in images_by_condition.items():
        image_directory = work_directory / condition
        image_directory.mkdir()
        for index, image in enumerate(images):
            image.save(image_directory / f"{index}.png")
        ood_results = heedmap.predict(
            model_directory, image_directory, out=work_directory / "out", overwrite=True
        )
        print_row(row_title, condition, f"{len(ood_results.info.unusual)} of {len(images)}")


def main(work_directory):
    model_directory = Path(sys.argv[1]) if sys.argv[1:] else work_directory / "model"
    if not model_directory.exists():
        heedmap.train(
            XRAY_DIRECTORY / "images", labels=XRAY_DIRECTORY / "labels.csv", out=model_directory
        )
    results = heedmap.Results(model_directory)
    annotations = read_box_annotations(results)
    print_uncertainty_metrics(results)
    benchmark_ood_detection(model_directory, results, work_directory)
    compare_with_baselines(results, annotations)


if __name__ == "__main__":
    log.setLevel(logging.ERROR)
    with TemporaryDirectory() as directory:
        main(Path(directory))

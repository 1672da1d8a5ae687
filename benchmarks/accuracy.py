"""Out-of-fold classification and localization metrics on four real datasets, with ablations.

    python benchmarks/accuracy.py xray|ultrasound|mr|ct [VARIANT ...] [--seeds N]

The variant `annotations-N` trains with N annotated cases per finding (for CT, N scans), and scores
localization on the other cases. Metrics are means over the findings in `DATASETS` and the seeds.
"""

import argparse
import logging
import shutil
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import DATA_DIRECTORY, print_row
from sklearn.metrics import roc_auc_score

import heedmap
from heedmap.commands import train as train_module
from heedmap.evaluation.localization import compute_localization_metrics
from heedmap.results.ground_truth import read_ground_truth
from heedmap.training.config import build_training_config
from heedmap.utils.progress import log

XRAY_DIRECTORY = DATA_DIRECTORY / "chest-xray"
CT_DIRECTORY = DATA_DIRECTORY / "head-ct"
XRAY_FINDINGS = "Atelectasis Cardiomegaly Effusion Infiltration Mass Nodule Pneumonia Pneumothorax"
# Each value is (case directory, annotation option, space-separated findings).
DATASETS = {
    "xray": (XRAY_DIRECTORY / "images", "boxes", XRAY_FINDINGS),
    "ultrasound": (DATA_DIRECTORY / "ultrasound" / "images", "masks", "benign malignant normal"),
    "mr": (DATA_DIRECTORY / "brain-mr" / "scans", "masks", "tumour"),
    "ct": (CT_DIRECTORY / "scans", "slices", "hemorrhage"),
}
METRIC_NAMES = ("auroc", "pointing", "dice", "slice_auroc")

# Each value is (options of `train`, overrides of `TrainingConfig` fields that have no option).
VARIANTS = {
    "default": ({}, {}),
    "thorough": ({"thorough": True}, {}),
    "unmerged": ({}, {"max_patches_per_step": None}),
    "224-px": ({"size": 224}, {}),
    "layer-12": ({"layer": 12}, {}),
    "clahe": ({"clahe": True}, {}),
    **{name: ({"pooling": name}, {}) for name in ("free", "transformer", "mean", "abmil", "max")},
    "resnet-50": ({"encoder": "resnet50.a1_in1k"}, {}),
    "zero": ({"covariance": "zero"}, {}),
    "no-smoothing": ({"smoothing": 0}, {}),
    "one-split": ({"folds": 1, "size": 112}, {}),
    "finetune": ({"finetune": True, "size": 112, "epochs": 3}, {}),
}


def split_annotations(dataset_directory, annotation_option, case_count, seed, work_directory):
    """Return the training annotations, and the test annotations of all other cases."""
    labels = pd.read_csv(dataset_directory / "labels.csv")
    if annotation_option == "masks":
        positives = labels[labels.iloc[:, -1].astype(str).isin(["1", "benign", "malignant"])]
        sample = positives.groupby(labels.columns[-1]).sample(case_count, random_state=seed)
        training_ids = set(sample["id"])
        for path in (dataset_directory / "masks").iterdir():
            split_directory = work_directory / ("train" if path.stem in training_ids else "test")
            split_directory.mkdir(exist_ok=True)
            copy_path = shutil.copytree if path.is_dir() else shutil.copy
            copy_path(path, split_directory / path.name)
        return work_directory / "train", work_directory / "test"
    table = pd.read_csv(dataset_directory / f"{annotation_option}.csv")
    if annotation_option == "slices":
        sample = labels.query("hemorrhage == 1").sample(case_count, random_state=seed)[["patient"]]
    else:
        pairs = table[["image", "finding"]].drop_duplicates()
        sample = pairs.groupby("finding").sample(case_count, random_state=seed)
    return table.merge(sample), table[~table.iloc[:, 0].isin(sample.iloc[:, 0])]


def evaluate_peak_confidence(results):
    """Return the confidence's mean per-finding AUROC for hits, its mean, and the hit rate."""
    table = results.table
    annotations = read_ground_truth(results).annotations
    metrics = compute_localization_metrics(results, table.case_ids, table.patients, annotations)
    if "pointing" not in metrics:
        return {}
    hits = metrics["pointing"][0]
    confidence = table.peaks[..., -1]
    is_annotated = ~np.isnan(hits)
    aurocs = [
        roc_auc_score(hits[rows, column], confidence[rows, column])
        for column, rows in enumerate(is_annotated.T)
        if 3 <= hits[rows, column].sum() <= rows.sum() - 3
    ]
    return {
        "confidence AUROC": np.mean(aurocs),
        "mean confidence": confidence[is_annotated].mean(),
        "hit rate": hits[is_annotated].mean(),
    }


def evaluate_variant(dataset_name, variant, seed, work_directory):
    case_directory, annotation_option, findings = DATASETS[dataset_name]
    dataset_directory = case_directory.parent
    labels_path = dataset_directory / "labels.csv"
    if variant in VARIANTS:
        options, config_overrides = VARIANTS[variant]
        filename = "masks" if annotation_option == "masks" else f"{annotation_option}.csv"
        test_annotations = dataset_directory / filename
    else:
        case_count = int(variant.removeprefix("annotations-"))
        training_annotations, test_annotations = split_annotations(
            dataset_directory, annotation_option, case_count, seed, work_directory
        )
        options, config_overrides = {annotation_option: training_annotations}, {}

    def build_overridden_config(training_options):
        return replace(build_training_config(training_options), **config_overrides)

    with patch.object(train_module, "build_training_config", build_overridden_config):
        model = heedmap.train(
            case_directory, labels=labels_path, out=work_directory / "run", seed=seed, **options
        )
    metrics = heedmap.evaluate(
        model.folder, labels=labels_path, **{annotation_option: test_annotations}
    )["findings"]
    summary = {}
    for name in METRIC_NAMES:
        intervals = {
            finding: metrics[finding][name]
            for finding in findings.split()
            if name in metrics[finding]
        }
        if not intervals:
            continue
        table = pd.DataFrame(intervals).T.astype(float)
        summary[name] = table["value"].mean()
        if "blind" in table:
            summary[f"prior baseline {name}"] = table["blind"].mean()
        if name == "pointing" and len(table) > 1:
            summary |= table["value"].to_dict()
    return summary | evaluate_peak_confidence(heedmap.Results(model.folder))


def main():
    log.setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=DATASETS)
    parser.add_argument("variants", nargs="*", default=["default"])
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for variant in arguments.variants:
        start = time.perf_counter()
        summaries = []
        for seed in range(arguments.seeds):
            with TemporaryDirectory() as directory:
                summaries.append(
                    evaluate_variant(arguments.dataset, variant, seed, Path(directory))
                )
        cells = [f"{name} {value:.3f}" for name, value in pd.DataFrame(summaries).mean().items()]
        seconds = (time.perf_counter() - start) / arguments.seeds
        print_row(arguments.dataset, variant, *cells, f"{seconds:.0f} s")


if __name__ == "__main__":
    main()

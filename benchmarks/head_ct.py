"""Hemorrhage detection on real head CT, and peak localization on synthetic scans.

The baselines, on the same folds, are torchmil and a model of the slice position alone.
"""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from accuracy import CT_DIRECTORY
from common import print_row
from peers import encode_ct_bags, list_ct_files, train_ct_smooth_abmil
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import heedmap
from heedmap.dataset.synthetic import compute_lesion_hits, write_cohort
from heedmap.tasks.ranking import compute_auroc
from heedmap.utils.progress import log


def read_slice_labels():
    labels = pd.read_csv(CT_DIRECTORY / "slices.csv").set_index(["patient", "slice"])["hemorrhage"]
    return {
        scan_id: np.array([labels[scan_id, int(path.stem)] for path in paths])
        for scan_id, paths in list_ct_files().items()
    }


def compute_mean_slice_auroc(labels_per_scan, scores_per_scan):
    scans = zip(labels_per_scan, scores_per_scan, strict=True)
    return np.mean([roc_auc_score(labels, scores) for labels, scores in scans if labels.any()])


def predict_from_slice_position(labels_per_scan, folds):
    """Return out-of-fold slice scores from a quadratic logistic model of the relative position."""
    features_per_scan = [
        np.vander((np.arange(len(labels)) + 0.5) / len(labels), 3) for labels in labels_per_scan
    ]
    scores = []
    for features, fold in zip(features_per_scan, folds, strict=True):
        training_indices = np.flatnonzero(folds != fold)
        model = LogisticRegression(C=1e3).fit(
            np.concatenate([features_per_scan[index] for index in training_indices]),
            np.concatenate([labels_per_scan[index] for index in training_indices]),
        )
        scores.append(model.decision_function(features))
    return scores


def benchmark_real_scans(work_directory):
    bags = encode_ct_bags()
    slice_labels_by_scan = read_slice_labels()
    aurocs = []
    for seed in range(3):
        model_directory = work_directory / str(seed)
        heedmap.train(
            CT_DIRECTORY / "scans",
            labels=CT_DIRECTORY / "labels.csv",
            out=model_directory,
            seed=seed,
        )
        results = heedmap.Results(model_directory)
        rows = results.predictions.query("finding == 'hemorrhage'").astype({"case": int})
        slice_labels = [slice_labels_by_scan[scan_id] for scan_id in rows["case"]]
        column = results.info.findings.index("hemorrhage")
        slice_scores = [results.load_evidence(case_id).score[:, column] for case_id in results]
        peer_logits, peer_attention = train_ct_smooth_abmil(bags, rows)
        position_scores = predict_from_slice_position(slice_labels, rows["fold"].to_numpy())
        aurocs.append(
            [
                compute_auroc(*rows[["probability", "label", "fold"]].to_numpy().T),
                compute_mean_slice_auroc(slice_labels, slice_scores),
                compute_auroc(peer_logits, *rows[["label", "fold"]].to_numpy().T),
                compute_mean_slice_auroc(slice_labels, peer_attention),
                compute_mean_slice_auroc(slice_labels, position_scores),
            ]
        )
    means = np.mean(aurocs, axis=0).tolist()
    print_row("", "scan AUROC", "slice AUROC")
    print_row("heedmap", *means[:2])
    print_row("torchmil ProbSmoothABMIL", *means[2:4])
    print_row("slice position only", "", means[4])


def benchmark_synthetic_scans(work_directory):
    heedmap.demo(out=work_directory / "demo")
    scans = write_cohort(work_directory / "scans", scan_count=40, seed=2)
    results = heedmap.predict(
        work_directory / "demo" / "model", work_directory / "scans", out=work_directory / "results"
    )
    hits = [hit for scan in scans for hit in compute_lesion_hits(scan, results[scan.id])]
    print_row("peaks inside the lesion", f"{sum(hits)} of {len(hits)}")


if __name__ == "__main__":
    log.setLevel(logging.ERROR)
    for benchmark in (benchmark_real_scans, benchmark_synthetic_scans):
        with TemporaryDirectory() as directory:
            benchmark(Path(directory))

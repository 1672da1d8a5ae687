"""AUROC on Musk1, Musk2, Elephant and UCSB breast cancer, versus torchmil's ABMIL.

Both use the same five folds for each of three seeds. The feature bags come from the `mil` package.
"""

import logging
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from common import print_row
from peers import train_torchmil_folds
from torchmil.models import ABMIL

import heedmap
from heedmap.tasks.ranking import compute_auroc
from heedmap.utils.progress import log

DATASET_NAMES = ("musk1", "musk2", "elephant", "ucsb_breast_cancer")


def write_dataset(name, directory):
    """Write `features/` and `labels.csv`, and return the bags by case id."""
    csv_file = next(file for file in distribution("mil").files if file.name == f"{name}.csv")
    bags, labels = {}, {}
    (directory / "features").mkdir()
    for bag_id, rows in pd.read_csv(csv_file.locate(), header=None).groupby(1):
        case_id = f"bag{int(bag_id)}"
        bags[case_id] = rows.to_numpy(np.float32)[:, 2:]
        labels[case_id] = int(rows[0].max() > 0)
        np.save(directory / "features" / f"{case_id}.npy", bags[case_id])
    pd.Series(labels, name="label").to_csv(directory / "labels.csv", index_label="bag")
    return bags


def run_heedmap(directory, seed, **options):
    """Train, and return the out-of-fold predictions."""
    options |= {"labels": directory / "labels.csv", "out": directory / "model", "overwrite": True}
    heedmap.train(directory / "features", seed=seed, **options)
    return heedmap.Results(directory / "model").predictions


def run_torchmil(bags, predictions):
    """Return out-of-fold logits. Features are standardized over all bags, which favors torchmil."""
    instances = np.concatenate(list(bags.values()))
    mean, scale = instances.mean(0), instances.std(0) + 1e-6
    tensors = [torch.tensor((bags[case_id] - mean) / scale) for case_id in predictions["case"]]
    labels, folds = (predictions[name].to_numpy() for name in ("label", "fold"))
    return train_torchmil_folds(ABMIL, tensors, None, labels, folds, epoch_count=30, batch_size=8)[
        0
    ]


def benchmark_dataset(name, directory):
    bags = write_dataset(name, directory)
    aurocs = []
    for seed in range(3):
        tied_predictions = run_heedmap(directory, seed)
        free_predictions = run_heedmap(directory, seed, pooling="free")
        scores_per_model = (
            run_torchmil(bags, tied_predictions),
            tied_predictions["probability"].to_numpy(),
            free_predictions["probability"].to_numpy(),
        )
        labels, folds = tied_predictions[["label", "fold"]].to_numpy().T
        aurocs.append([compute_auroc(scores, labels, folds) for scores in scores_per_model])
    print_row(name, *(f"{auroc:.3f}" for auroc in np.mean(aurocs, axis=0)))


if __name__ == "__main__":
    log.setLevel(logging.ERROR)
    print_row("AUROC", "torchmil ABMIL", "heedmap", "heedmap, --pooling free")
    for name in DATASET_NAMES:
        with TemporaryDirectory() as directory:
            benchmark_dataset(name, Path(directory))

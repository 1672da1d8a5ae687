"""Bias and confidence interval coverage of `train`'s AUROC, on cohorts whose true AUROC is known.

    python benchmarks/intervals.py [CASES ...]

On noise the true AUROC is 0.5. With a signal it is the mean over the folds' models, each evaluated
on an independent test cohort.
"""

import logging
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from common import print_row

import heedmap
from heedmap.tasks.ranking import compute_auroc
from heedmap.utils.progress import log

PREVALENCES = (0.5, 0.4, 0.3, 0.25) * 2
TRIAL_COUNTS_BY_CASE_COUNT = {20: 50, 60: 30, 200: 25, 2000: 12}


def create_cohort(generator, case_count, effect_size):
    """Return bags of 4 instances and their labels. Finding k shifts feature k by `effect_size`."""
    labels = np.column_stack(
        [generator.permutation(case_count) < prevalence * case_count for prevalence in PREVALENCES]
    )
    features = generator.normal(size=(case_count, 4, 32)).astype(np.float32)
    features[..., : len(PREVALENCES)] += effect_size * labels[:, None]
    case_ids = [f"c{index:04}" for index in range(case_count)]
    table = pd.DataFrame(labels.astype(int), case_ids).add_prefix("f").rename_axis("id")
    return dict(zip(case_ids, map(heedmap.Features, features), strict=True)), table


def compute_test_aurocs(model, generator, case_count, effect_size):
    bags, labels = create_cohort(generator, max(300, 2 * case_count), effect_size)
    probability = model.predict(bags, evidence="none").table.probability
    return [compute_auroc(*pair) for pair in zip(probability.T, labels.to_numpy().T, strict=True)]


def run_trial(seed, case_count, effect_size):
    """Train on a new cohort, and yield one row of statistics per finding."""
    generator = np.random.default_rng([seed, case_count])
    bags, labels = create_cohort(generator, case_count, effect_size)
    model = heedmap.train(bags, labels=labels, seed=seed)
    true_aurocs = np.full(len(PREVALENCES), 0.5)
    if effect_size:
        fold_aurocs = [
            compute_test_aurocs(replace(model, folds=[fold]), generator, case_count, effect_size)
            for fold in model.folds
        ]
        true_aurocs = np.mean(fold_aurocs, 0)
    metrics_per_finding = heedmap.Results(model.validation).metrics["findings"].values()
    for metrics, true_auroc in zip(metrics_per_finding, true_aurocs, strict=True):
        auroc = metrics["auroc"]
        yield {
            "AUROC": auroc["value"],
            "true AUROC": true_auroc,
            "coverage": auroc["low"] <= true_auroc <= auroc["high"],
            "better than chance": metrics["beats_chance"],
            "interval width": auroc["high"] - auroc["low"],
        }


def main():
    log.setLevel(logging.ERROR)
    for case_count in map(int, sys.argv[1:] or TRIAL_COUNTS_BY_CASE_COUNT):
        for effect_size in (0, 0.7):
            seeds = range(
                TRIAL_COUNTS_BY_CASE_COUNT.get(case_count, 12) // (3 if effect_size else 1)
            )
            table = pd.DataFrame(
                [row for seed in seeds for row in run_trial(seed, case_count, effect_size)]
            )
            cells = (f"{name} {value:.3f}" for name, value in table.mean().items())
            condition = "signal" if effect_size else "noise"
            print_row(case_count, condition, f"{len(table)} findings", *cells)


if __name__ == "__main__":
    main()

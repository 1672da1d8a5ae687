"""Multiclass, survival and regression on real datasets, versus a linear model of mean features.

    python benchmarks/tasks.py [NAME ...]

The baseline uses heedmap's folds, and tunes its regularization on each fold's training patients.
"""

import logging
import sys
import time

import numpy as np
import pandas as pd
from common import DATA_DIRECTORY, print_row
from lifelines.utils import concordance_index
from scipy.optimize import minimize
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import heedmap
from heedmap.tasks.hazards import compute_concordance_index
from heedmap.utils.progress import log

SURVIVAL_OPTIONS = {"time": "months", "event": "died"}
EXPERIMENTS = {
    "kidney-subtype": ("tcga-kidney/features", {"findings": "subtype"}),
    "lung-subtype": ("tcga-lung/features", {"findings": "subtype"}),
    "ultrasound": ("ultrasound/images", {"findings": "diagnosis"}),
    "kidney-survival": ("tcga-kidney/features", SURVIVAL_OPTIONS),
    "kidney-survival-age": ("tcga-kidney/features", SURVIVAL_OPTIONS | {"covariates": "age"}),
    "lung-survival": ("tcga-lung/features", SURVIVAL_OPTIONS),
    "lung-survival-age": ("tcga-lung/features", SURVIVAL_OPTIONS | {"covariates": "age"}),
    "bone-age": ("bone-age/images", {"regress": "bone_age_months", "covariates": "sex"}),
}


class RidgeCox(BaseEstimator):
    """An L2-regularized Cox model with Breslow's ties. Targets are (cases, 2): time and event."""

    def __init__(self, alpha=1.0):
        self.alpha = alpha

    def fit(self, features, targets):
        times, has_event = targets[:, 0], targets[:, 1] == 1
        risk_sets = (times >= times[has_event, None]).astype(float)

        def compute_loss_and_gradient(weights):
            hazards = np.exp(features @ weights)
            hazard_sums = risk_sets @ hazards
            event_feature_sum = features[has_event].sum(0)
            loss = np.log(hazard_sums).sum() - event_feature_sum @ weights
            gradient = (hazards * (risk_sets.T @ (1 / hazard_sums))) @ features - event_feature_sum
            return loss + self.alpha * weights @ weights / 2, gradient + self.alpha * weights

        initial_weights = np.zeros(features.shape[1])
        self.weights_ = minimize(
            compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B"
        ).x
        return self

    def predict(self, features):
        return features @ self.weights_

    def score(self, features, targets):
        return concordance_index(targets[:, 0], -self.predict(features), targets[:, 1])


def select_baseline(options):
    """Return the target columns, the estimator and its parameter grid."""
    if "time" in options:
        return ["months", "died"], RidgeCox(), {"alpha": [30, 300, 3000]}
    if "regress" in options:
        return [options["regress"]], Ridge(), {"alpha": [10, 100, 1000]}
    return [options["findings"]], LogisticRegression(max_iter=2000), {"C": [0.01, 0.1, 1]}


def evaluate_baseline(model, results, labels, options):
    """Return the C-index, MAE or accuracy of a linear model of mean features and covariates."""
    rows = results.predictions.groupby("case").first()
    table = labels.set_index("id").loc[rows.index]
    mean_features_by_case = {
        case.id: model.create_stores()[0].read_bag(case).features.mean(0, float)
        for case in results.load_cases()
    }
    features = np.array([mean_features_by_case[case_id] for case_id in rows.index])
    if covariate_name := options.get("covariates"):
        covariates = pd.get_dummies(table[[covariate_name]], dtype=float)
        # Three copies offset a penalty that is tuned for hundreds of image features.
        features = np.hstack([features, *[covariates.fillna(covariates.mean())] * 3])
    target_columns, estimator, parameter_grid = select_baseline(options)
    is_labeled = table[target_columns].notna().all(axis=1).to_numpy()
    features, rows = features[is_labeled], rows[is_labeled]
    targets = table[target_columns][is_labeled].to_numpy().squeeze()
    estimates = pd.Series(None, rows.index, object)
    for fold in rows["fold"].unique():
        is_test = (rows["fold"] == fold).to_numpy()
        splits = list(GroupKFold(3).split(features[~is_test], groups=rows["group"][~is_test]))
        pipeline = make_pipeline(
            StandardScaler(), GridSearchCV(estimator, parameter_grid, cv=splits)
        )
        pipeline.fit(features[~is_test], targets[~is_test])
        estimates[is_test] = pipeline.predict(features[is_test])
    if "time" in options:
        patients = (
            rows.assign(risk=estimates.astype(float))
            .groupby(["fold", "group", "time", "event"])["risk"]
            .mean()
            .reset_index()
        )
        risk, times, events, folds = patients[["risk", "time", "event", "fold"]].to_numpy().T
        return compute_concordance_index(risk, times, events, folds=folds)[0]
    if "regress" in options:
        return float(np.abs(estimates - targets).mean())
    return float((estimates == targets).mean())


def extract_metric_values(metrics):
    intervals = metrics | metrics["mean"]
    names = ("accuracy", "balanced_accuracy", "c_index", "mae", "r2", "coverage")
    return {name: intervals[name]["value"] for name in names if intervals.get(name)}


def run_experiment(name):
    relative_path, options = EXPERIMENTS[name]
    case_directory = DATA_DIRECTORY / relative_path
    labels_path = case_directory.with_name("labels.csv")
    start = time.perf_counter()
    model = heedmap.train(case_directory, labels=labels_path, **options)
    seconds = time.perf_counter() - start
    results = heedmap.Results(model.validation)
    values = extract_metric_values(results.metrics)
    labels = pd.read_csv(labels_path, dtype={"id": str})
    values["linear"] = evaluate_baseline(model, results, labels, options)
    if baselines := results.metrics.get("baselines"):
        covariate_values = extract_metric_values(baselines["covariates"])
        values["covariates alone"] = next(iter(covariate_values.values()))
    print_row(name, *(f"{key} {value:.3f}" for key, value in values.items()), f"{seconds:.0f} s")


if __name__ == "__main__":
    log.setLevel(logging.ERROR)
    for name in sys.argv[1:] or EXPERIMENTS:
        run_experiment(name)

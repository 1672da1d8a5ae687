"""Computation of the registered metrics and their confidence intervals."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.evaluation.bootstrap import (
    BootstrapDistribution,
    Interval,
    compute_paired_difference,
    iter_bootstrap_weights,
)
from heedmap.evaluation.metrics import METRICS, select_metrics
from heedmap.evaluation.metrics.spec import MetricKey, MetricSpec
from heedmap.tasks import Task
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import divide_or_nan

MetricDistributions = dict[tuple[str, ...], BootstrapDistribution]
"""Bootstrap distributions by the key path of each metric in `metrics.json`."""


def compute_metrics(
    task: Task, predictions: LabeledPredictions, distributions: MetricDistributions | None = None
) -> dict[str, Any]:
    """Return the counts, metrics and intervals of one cohort, in the structure of `metrics.json`.

    Args:
        distributions: The result of `bootstrap_metrics(task, predictions)`, if already computed.
    """
    distributions = distributions or bootstrap_metrics(task, predictions)
    metrics: dict[str, Any] = {
        "cases": len(predictions.patients),
        "patients": len(np.unique(predictions.patients)),
        **task.compute_descriptive_statistics(predictions),
        "mean": {},
    }
    for (*key_path, name), distribution in distributions.items():
        interval = _summarize_distribution(METRICS[name], distribution)
        reduce(getitem, key_path, metrics)[name] = interval | _count_subset(
            distribution, predictions
        )
    skill_metric = task.skill_metric
    covariate_predictions = predictions.to_covariate_baseline()
    baseline = bootstrap_metrics(task, covariate_predictions) if covariate_predictions else {}
    for key in baseline:
        if key[-1] == skill_metric and key in distributions:
            gain = compute_paired_difference(distributions[key], baseline[key])
            difference = gain.pop("difference")
            reduce(getitem, key[:-1], metrics)["scan_gain"] = {"value": difference} | gain
    null_values = {skill_metric: METRICS[skill_metric].null_value}
    if baseline:
        null_values["scan_gain"] = 0
    for finding_metrics in metrics["findings"].values():
        finding_metrics["beats_chance"] = all(
            (low := finding_metrics.get(name, {}).get("low")) is not None and low > null_value
            for name, null_value in null_values.items()
        )
    _add_prior_baselines(metrics, predictions)
    return metrics


def _add_prior_baselines(metrics: dict[str, Any], predictions: LabeledPredictions) -> None:
    """Add the mean prior baseline to each localization metric in `metrics`, in place."""
    for name, (heatmap_values, baseline_values) in predictions.localization_by_metric.items():
        is_defined = ~np.isnan(heatmap_values)
        means = divide_or_nan(np.where(is_defined, baseline_values, 0).sum(0), is_defined.sum(0))
        for finding_metrics, mean in zip(metrics["findings"].values(), means.tolist(), strict=True):
            if name in finding_metrics:
                finding_metrics[name]["blind"] = mean
        if name in metrics["mean"]:
            metrics["mean"][name]["blind"] = float(np.nanmean(means))


def bootstrap_metrics(task: Task, predictions: LabeledPredictions) -> MetricDistributions:
    """Return the bootstrap distribution of every metric that applies to `task`.

    The same patients always get the same resamples, so the results of two calls can be paired.
    """
    specs = select_metrics(task)
    batches_by_key: dict[MetricKey, list[NDArray]] = defaultdict(list)
    for weights in iter_bootstrap_weights(predictions.patients, predictions.sites):
        batch = _call_distinct((spec.compute for spec in specs), task, predictions, weights)
        for key, values in batch.items():
            batches_by_key[key].append(values)
    sample_sizes = _call_distinct((spec.count_patients for spec in specs), task, predictions)
    subset_masks = _call_distinct((spec.select_subsets for spec in specs), task, predictions)
    is_labeled = ~np.isnan(predictions.labels[:, : len(task.findings)])
    labeled_masks: dict[str | None, NDArray] = {None: is_labeled.any(1)}
    labeled_masks |= zip(task.findings, is_labeled.T, strict=True)
    distributions: MetricDistributions = {}
    distributions_by_metric = defaultdict(list)
    for key, batches in batches_by_key.items():
        finding, name = key
        mask = subset_masks.get(key, labeled_masks[finding])
        sample_size = sample_sizes[key] if key in sample_sizes else predictions.count_patients(mask)
        # Localization is scored against annotations, which have little influence on training.
        is_cross_validated = (
            predictions.is_cross_validated and METRICS[name].required_input != "annotations"
        )
        subset_mask = mask if key in subset_masks or not mask.all() else None
        distribution = BootstrapDistribution(
            np.concatenate(batches), sample_size, is_cross_validated, subset_mask
        )
        distributions[(name,) if finding is None else ("findings", finding, name)] = distribution
        if finding is not None and not np.isnan(distribution.values[0]):
            distributions_by_metric[name].append(distribution)
    patient_count = predictions.count_patients(labeled_masks[None])
    for name, finding_distributions in distributions_by_metric.items():
        distributions["mean", name] = _average_findings(finding_distributions, patient_count)
    return distributions


def _call_distinct(
    functions: Iterable[Callable[..., dict[MetricKey, Any]]], *arguments: Any
) -> dict[MetricKey, Any]:
    """Call each distinct function once with `arguments`, and merge the results."""
    results = (function(*arguments) for function in dict.fromkeys(functions))
    return {key: value for result in results for key, value in result.items()}


def _summarize_distribution(spec: MetricSpec, distribution: BootstrapDistribution) -> Interval:
    if np.isnan(value := float(distribution.values[0])):
        return dict.fromkeys(("value", "low", "high"))
    low, high = spec.compute_interval(distribution, spec.value_range)
    return {"value": value, "low": float(low), "high": float(high)}


def _count_subset(
    distribution: BootstrapDistribution, predictions: LabeledPredictions
) -> dict[str, int]:
    """Return the case and patient counts of a metric that is defined on a subset of the cases."""
    mask = distribution.subset_mask
    if mask is None:
        return {}
    case_mask = mask.reshape(len(predictions.patients), -1).any(1)
    return {"cases": int(mask.sum()), "patients": predictions.count_patients(case_mask)}


def _average_findings(
    distributions: list[BootstrapDistribution], patient_count: int
) -> BootstrapDistribution:
    """Macro-average one metric. A resample that lacks a rare finding uses the cohort's value."""
    values = [
        np.nan_to_num(distribution.values, nan=distribution.values[0])
        for distribution in distributions
    ]
    sample_sizes = [max(1, distribution.effective_sample_size) for distribution in distributions]
    combined_size = len(sample_sizes) ** 2 / sum(1 / size for size in sample_sizes)
    masks = [
        distribution.subset_mask
        for distribution in distributions
        if distribution.subset_mask is not None
    ]
    return distributions[0]._replace(
        values=np.mean(values, axis=0),
        effective_sample_size=min(patient_count, combined_size),
        subset_mask=np.stack(masks).any(0) if len(masks) == len(distributions) else None,
    )

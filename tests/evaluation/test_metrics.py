from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr
from sklearn.metrics import average_precision_score, roc_auc_score

from heedmap.evaluation.bootstrap import compute_paired_difference
from heedmap.evaluation.measurement import bootstrap_metrics, compute_metrics
from heedmap.tasks import MultiLabelTask, RegressionTask
from heedmap.tasks.hazards import compute_concordance_index
from heedmap.tasks.labeled_predictions import LabeledPredictions
from heedmap.tasks.ranking import compute_ranking_metrics

BINARY_TASK = MultiLabelTask(("a",))


@given(st.integers(0, 1000))
def test_ranking_metrics_match_scikit_learn_with_ties_and_weights(seed):
    generator = np.random.default_rng(seed)
    scores = generator.integers(8, size=30) / 8
    labels = np.arange(30) % 3 == 0
    weights = generator.integers(1, 4, size=(2, 30)).astype(float)
    areas = compute_ranking_metrics(scores, labels, None, weights)
    for actual, reference in zip(areas, (roc_auc_score, average_precision_score), strict=True):
        expected = [reference(labels, scores, sample_weight=row) for row in weights]
        assert actual == pytest.approx(expected)


@given(st.integers(0, 1000))
def test_ranking_metrics_are_invariant_to_monotonic_transforms_within_folds(seed):
    generator = np.random.default_rng(seed)
    scores, folds = generator.integers(4, size=(2, 40))
    labels = np.arange(40) % 2
    weights = generator.integers(3, size=(2, 40))
    transformed = scores * generator.integers(1, 5, size=4)[folds] + generator.normal(size=4)[folds]
    for compute_metric in (
        lambda values: compute_ranking_metrics(values, labels, folds, weights),
        lambda values: compute_concordance_index(values, np.arange(40) % 7, labels, weights, folds),
    ):
        np.testing.assert_allclose(compute_metric(transformed), compute_metric(scores))


def create_binary_predictions(probability, labels, patients):
    probability = np.array(probability)[:, None]
    labels = np.array(labels, float)[:, None]
    return LabeledPredictions(
        estimate=probability,
        low=probability,
        high=probability,
        threshold=np.full_like(labels, 0.5),
        call=np.select(
            [probability > 0.6, probability < 0.4], ["positive", "negative"], "uncertain"
        ),
        labels=labels,
        patients=np.array(patients),
    )


def compute_binary_metrics(probability, labels, patients):
    return compute_metrics(BINARY_TASK, create_binary_predictions(probability, labels, patients))


def check_interval_coverage(metrics, true_values):
    """Return whether each metric's interval contains its value in `true_values`."""
    return [
        metrics[name]["low"] <= value <= metrics[name]["high"]
        for name, value in true_values.items()
    ]


def test_compute_metrics_matches_manually_derived_values():
    metrics = compute_binary_metrics([0.95, 0.45, 0.15, 0.15, 0.7], [1, 1, 0, 0, np.nan], range(5))
    actual = {name: metric["value"] for name, metric in metrics["mean"].items()}
    assert actual["sensitivity"] == 0.5
    assert actual["specificity"] == actual["auroc"] == 1
    assert (actual["ppv"], actual["npv"], actual["called_npv"]) == (1, pytest.approx(2 / 3), 1)
    assert actual["calibration_error"] == pytest.approx((0.05 + 0.55 + 0.3) / 4)
    assert actual["brier"] == pytest.approx((0.05**2 + 0.55**2 + 2 * 0.15**2) / 4)
    assert metrics["doubt"] == {"called": 0.75, "error_rate_called": 0, "error_rate_uncertain": 1}


def test_interval_does_not_narrow_with_repeated_cases_of_the_same_patients():
    probability = np.random.default_rng(0).random(40)
    labels = np.arange(40) % 2
    expected = compute_binary_metrics(probability, labels, range(40))["mean"]["auroc"]
    repeated_arrays = (np.repeat(values, 5) for values in (probability, labels, np.arange(40)))
    actual = compute_binary_metrics(*repeated_arrays)["mean"]["auroc"]
    assert actual == pytest.approx(expected)
    assert expected["high"] - expected["low"] > 0.25


def test_auroc_is_undefined_for_a_single_class():
    actual = compute_binary_metrics([0.2, 0.4], [0, 0], [0, 1])["findings"]["a"]
    assert actual["auroc"]["value"] is None


def test_intervals_are_wide_with_one_positive_case():
    probability = [0.9, *np.linspace(0, 0.3, 40)]
    actual = compute_binary_metrics(probability, [1] + [0] * 40, range(41))["findings"]["a"]
    assert actual["auroc"]["value"] == actual["sensitivity"]["value"] == actual["ppv"]["value"] == 1
    assert max(actual[name]["low"] for name in ("auroc", "sensitivity", "ppv")) < 0.5
    assert actual["npv"]["low"] == pytest.approx(0.912, abs=0.001)  # Wilson interval for 40 of 40.
    assert actual["beats_chance"] is False


def test_auroc_ignores_offsets_between_folds():
    labels = np.array([1, 1, 1, 0, 1, 0, 0, 0])
    prevalence = np.repeat([0.25, 0.75], 4)
    predictions = create_binary_predictions(prevalence, labels, range(8))
    actual = compute_metrics(BINARY_TASK, replace(predictions, folds=np.repeat([0, 1], 4)))
    assert roc_auc_score(labels, prevalence) == 0.25
    assert actual["mean"]["auroc"]["value"] == 0.5


@pytest.mark.parametrize(("case_count", "effect_size"), [(20, 0), (20, 2.5), (200, 1)])
def test_classification_intervals_reach_nominal_coverage(case_count, effect_size):
    """The probabilities are calibrated, so the true calibration error is 0."""
    generator = np.random.default_rng(0)
    true_values = {
        "auroc": ndtr(effect_size / 2**0.5),
        "calibration_error": 0,
        "sensitivity": ndtr(effect_size / 2 - np.log(3) / effect_size) if effect_size else 0,
    }
    is_covered = []
    for _ in range(150):
        labels = np.append([0, 1], generator.random(case_count - 2) < 0.25)
        logits = (
            effect_size * generator.normal(effect_size * labels) - effect_size**2 / 2 - np.log(3)
        )
        probability = expit(logits + generator.normal(0, 1e-3, case_count))
        metrics = compute_binary_metrics(probability, labels, range(case_count))["mean"]
        is_covered.append(check_interval_coverage(metrics, true_values))
    assert np.mean(is_covered, axis=0).min() >= 0.92


def test_regression_intervals_reach_nominal_coverage():
    generator = np.random.default_rng(0)
    true_values = {"mae": (2 / np.pi) ** 0.5 / 2, "r2": 0.75}
    is_covered = []
    for _ in range(200):
        targets, errors = generator.normal(size=(2, 30, 1))
        estimate = targets + errors / 2
        predictions = LabeledPredictions(
            *[estimate] * 4, np.full((30, 1), ""), targets, np.arange(30)
        )
        metrics = compute_metrics(RegressionTask(("a",)), predictions)["mean"]
        is_covered.append(check_interval_coverage(metrics, true_values))
    assert np.mean(is_covered, axis=0).min() >= 0.92


def test_paired_difference_controls_type_1_error_and_has_power():
    generator = np.random.default_rng(0)
    labels = np.arange(60) % 2

    def simulate_p_value(*effect_sizes):
        shared_noise = generator.normal(size=60)
        distributions = []
        for effect_size in effect_sizes:
            probability = expit(shared_noise + generator.normal(effect_size * labels, 0.5))
            predictions = create_binary_predictions(probability, labels, range(60))
            distributions.append(bootstrap_metrics(BINARY_TASK, predictions)["mean", "auroc"])
        return compute_paired_difference(*distributions)["p"]

    assert np.mean([simulate_p_value(1, 1) < 0.05 for _ in range(100)]) <= 0.08
    assert np.mean([simulate_p_value(0.5, 2) < 0.05 for _ in range(20)]) >= 0.9

"""AUROC and average precision, vectorized over many weightings of the same cases.

Cases are ranked only within their fold. Each fold has a separate model, so pooling their scores
would also measure the offsets between those models: it breaks ties, and biases the AUROC of a small
cohort without signal well below 0.5.
"""

import numpy as np
from numpy.typing import NDArray


def split_by_fold(folds: NDArray | None) -> list[NDArray[np.intp] | slice]:
    """Return the row indices of each fold. None stands for one fold of all rows."""
    fold_indices = () if folds is None else np.unique(folds)
    if len(fold_indices) < 2:
        return [slice(None)]
    return [np.flatnonzero(folds == fold) for fold in fold_indices]


def compute_auroc(scores: NDArray, labels: NDArray, folds: NDArray | None = None) -> float:
    """Return the AUROC, or NaN if no fold has both classes."""
    weights = np.ones((1, len(scores)))
    return float(compute_ranking_metrics(scores, labels, folds, weights)[0][0])


def compute_ranking_metrics(
    scores: NDArray, labels: NDArray, folds: NDArray | None, weights: NDArray
) -> tuple[NDArray, NDArray]:
    """Return the AUROC and the average precision, each of shape (resamples,).

    They are means over the folds that have both classes, weighted by the folds' numbers of
    positive-negative pairs and of positives, respectively.

    Args:
        scores, labels, folds: (cases,). Labels are 0 or 1.
        weights: (resamples, cases).
    """
    concordant_count, pair_count, precision_sum, positive_count = np.zeros((4, len(weights)))
    for rows in split_by_fold(folds):
        positives, negatives = count_by_score(scores[rows], labels[rows], weights[:, rows])
        true_positives = positives.cumsum(1)
        fold_pair_count = positives.sum(1) * negatives.sum(1)
        precision = true_positives / (true_positives + negatives.cumsum(1)).clip(1e-12)
        concordant_count += (negatives * (true_positives - positives / 2)).sum(1)
        pair_count += fold_pair_count
        precision_sum += (positives * precision).sum(1) * (fold_pair_count > 0)
        positive_count += positives.sum(1) * (fold_pair_count > 0)
    return divide_or_nan(concordant_count, pair_count), divide_or_nan(precision_sum, positive_count)


def compute_effective_sample_size(positive_count: int, negative_count: int) -> float:
    """Return the number of Bernoulli(0.5) trials whose mean has the variance of a null AUROC."""
    return 3 * positive_count * negative_count / (positive_count + negative_count + 1)


def divide_or_nan(numerator: NDArray, denominator: NDArray) -> NDArray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def count_by_score(
    scores: NDArray, labels: NDArray, weights: NDArray | None = None
) -> tuple[NDArray, NDArray]:
    """Return the weight of positives and of negatives at each distinct score, highest first."""
    order = np.argsort(-scores)
    weights = np.ones((1, len(scores))) if weights is None else weights[:, order]
    tie_starts = np.flatnonzero(np.diff(scores[order], prepend=np.nan))
    positive_weights = weights * labels[order]
    if len(tie_starts) < len(scores):
        positive_weights = np.add.reduceat(positive_weights, tie_starts, axis=1)
        weights = np.add.reduceat(weights, tie_starts, axis=1)
    return positive_weights, weights - positive_weights

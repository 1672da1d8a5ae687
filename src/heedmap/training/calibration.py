"""Calibration of validation scores by maximum a posteriori (MAP) estimation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heedmap.tasks import MultiLabelTask, Task

# Prior standard deviations, which matter only with few cases: of the log gain that all findings
# share, each finding's deviation from it, its offset, and the change in a covariate's weight.
_PRIOR_STDS = (0.7, 0.3, 2.0, 0.3)
# For peaks: of the shared log gain, the shared offset, and each finding's deviation from it.
_PEAK_PRIOR_STDS = (0.3, 1.5, 0.8)


def fit_calibration(
    task: Task,
    pooled_scores: Tensor,
    loss_targets: Tensor,
    bias: Tensor,
    design_matrix: Tensor,
    initial_weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the MAP estimates of the gain, the offset and the covariate weights.

    The logit is bias + gain × pooled_scores + offset + design_matrix @ weights. The gain is
    positive, so heatmaps keep their sign.

    Args:
        pooled_scores: (cases, findings), from members that did not train on those cases.
        loss_targets: (cases, target_dim), from `Task.compute_loss_targets`.
        bias: (findings,).
        design_matrix: (cases, columns), standardized. It has no columns without covariates.
        initial_weights: (columns, findings), the covariate weights that were fixed in training.
    """
    center = pooled_scores.double().mean(0)
    centered_scores = pooled_scores - center
    double_targets = loss_targets.double()

    def compute_loss(
        shared_log_gain: Tensor, finding_log_gain: Tensor, offset: Tensor, weight_change: Tensor
    ) -> Tensor:
        terms = design_matrix @ (initial_weights + weight_change.view_as(initial_weights))
        logits = (
            bias + (shared_log_gain + finding_log_gain).exp() * centered_scores + offset + terms
        )
        return task.compute_calibration_loss(logits, double_targets)

    sizes = 1, len(bias), len(bias), initial_weights.numel()
    shared_log_gain, finding_log_gain, offset, weight_change = _fit_map_estimate(
        compute_loss, sizes, _PRIOR_STDS
    )
    gain = (shared_log_gain + finding_log_gain).exp()
    return (
        gain.float(),
        (offset - gain * center).float(),
        initial_weights + weight_change.view_as(initial_weights),
    )


def fit_covariates(task: Task, loss_targets: Tensor, bias: Tensor, design_matrix: Tensor) -> Tensor:
    """Return the intercept and weights of a covariate-only model, (1 + columns, findings)."""

    def compute_loss(offset: Tensor, weights: Tensor) -> Tensor:
        terms = design_matrix @ weights.view(-1, len(bias))
        return task.compute_calibration_loss(bias + offset + terms, loss_targets.double())

    offset, weights = _fit_map_estimate(
        compute_loss, (len(bias), design_matrix.shape[1] * len(bias)), (2, 1)
    )
    return torch.vstack([bias + offset, weights.view(-1, len(bias))])


def calibrate_peak_confidence(confidence_logits: Tensor, hits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain and offset that calibrate peak confidence, each (findings,).

    Args:
        confidence_logits: (cases, findings), uncalibrated.
        hits: (cases, findings), the probability that the peak lies on the finding, NaN if unknown.
    """

    def compute_loss(log_gain: Tensor, shared_offset: Tensor, finding_offset: Tensor) -> Tensor:
        logits = log_gain.exp() * confidence_logits + shared_offset + finding_offset
        return MultiLabelTask(()).compute_calibration_loss(logits, hits)

    log_gain, shared_offset, finding_offset = _fit_map_estimate(
        compute_loss, (1, 1, hits.shape[1]), _PEAK_PRIOR_STDS
    )
    return log_gain.exp().expand_as(finding_offset), shared_offset + finding_offset


def fit_slice_prior_weight(scans: Sequence[Tensor]) -> float:
    """Return the weight of the slice prior, relative to the scores, that best fits the annotations.

    Args:
        scans: Each (3, slices, findings): the scores, the log prior, and the annotated slices.
    """

    def compute_loss(log_score_weight: Tensor, log_prior_weight: Tensor) -> Tensor:
        log_likelihoods = []
        for score, log_prior, is_annotated in scans:
            logits = log_score_weight.exp() * score + log_prior_weight.exp() * log_prior
            log_likelihoods.append(
                (logits.log_softmax(0) * is_annotated / is_annotated.sum(0)).sum()
            )
        return -torch.stack(log_likelihoods).sum()

    log_score_weight, log_prior_weight = _fit_map_estimate(compute_loss, (1, 1), (1, 1))
    return float((log_prior_weight - log_score_weight).exp())


@torch.enable_grad()
def _fit_map_estimate(
    compute_loss: Callable[..., Tensor], sizes: Sequence[int], prior_stds: Sequence[float]
) -> list[Tensor]:
    """Return the vectors that minimize `compute_loss` under zero-mean Gaussian priors."""
    parameters = [torch.zeros(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, line_search_fn="strong_wolfe")

    def evaluate_objective() -> Tensor:
        total = compute_loss(*parameters)
        for values, std in zip(parameters, prior_stds, strict=True):
            total = total + (values / std).square().sum() / 2
        optimizer.zero_grad()
        total.backward()
        return total

    optimizer.step(evaluate_objective)
    return [values.detach() for values in parameters]

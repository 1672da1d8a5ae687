"""A linear probe on mean features, as a baseline for any task."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from heedmap.features.bag_store import BagStore
from heedmap.model.bag_summaries import compute_weighted_sums
from heedmap.model.fold import Fold
from heedmap.nn.bag_layout import BagLayout
from heedmap.nn.ensemble import Ensemble, InstanceOutputs
from heedmap.training.fitting import FoldFitter
from heedmap.training.objectives import FoldObjective
from heedmap.training.splits import FoldPlan

_RIDGE_PENALTIES = (3.0, 30.0, 300.0, 3000.0)


class LinearProbe(Ensemble):
    """Mean pooling of linear scores, which equals the score of the mean feature."""

    def __init__(self, center: Tensor, scale: Tensor, weights: Tensor, offset: Tensor) -> None:
        super().__init__(len(center), member_count=len(weights))
        self.centre[:] = center
        self.scale[:] = scale
        self.weights = weights
        self.offset = offset

    def forward(
        self,
        features: Tensor,
        layout: BagLayout,
        dtype: torch.dtype | None = None,
        members: slice = slice(None),
        member_mask: Tensor | None = None,
    ) -> InstanceOutputs:
        standardized = (features.float() - self.centre[0]) / self.scale[0]
        weights, offset = self.weights.to(standardized.device), self.offset.to(standardized.device)
        score = torch.einsum("biw,mwf->bimf", standardized, weights) + offset
        return InstanceOutputs(score, torch.zeros_like(score), None)

    def select_instance_scores(
        self, instances: InstanceOutputs, score: Tensor, evidence: Tensor
    ) -> Tensor:
        return score


def fit_probes(fitter: FoldFitter, store: BagStore, plans: Sequence[FoldPlan]) -> list[Fold]:
    """Fit a probe per plan, with the ridge penalty that scores best on its validation split."""
    manifest = fitter.manifest
    statistics = fitter.sample_feature_statistics(store, plans)
    folds = []
    means = torch.empty(len(manifest.cases), fitter.feature_dim)
    for row, case in zip(means, manifest.cases, strict=True):
        features = store.read_required_bag(case).features
        uniform_weights = np.full(len(features), 1 / len(features), np.float32)
        row[:] = torch.from_numpy(compute_weighted_sums(uniform_weights, features))
    for plan in plans:
        objective = FoldObjective.from_plan(manifest, plan)
        development_means = means[torch.from_numpy(plan.development_mask)]
        center = development_means.mean(0)
        std = development_means.std(0)
        scale = std.where(std > 1e-5 * development_means.abs().mean(0), 1e12)
        standardized = (means - center) / scale
        weights, offsets = _fit_ridge_models(fitter, standardized, plan, objective)
        validation_mask = torch.from_numpy(
            plan.member_validation_mask[plan.validation_mask]
        ).float()
        outputs = torch.einsum(
            "cw,pmwf->pcmf", standardized[torch.from_numpy(plan.validation_mask)], weights
        )
        member_weights = validation_mask / validation_mask.sum(1, True)
        pooled_scores = ((outputs + offsets[:, None]) * member_weights[..., None]).sum(2)
        terms = objective.covariate_terms[plan.validation_mask]
        targets = manifest.targets[plan.validation_mask]
        scores = [
            manifest.task.compute_validation_score(penalty_scores.numpy() + terms, targets)
            for penalty_scores in pooled_scores
        ]
        best_index = int(np.argmax(np.add(scores, 1e-6 * np.arange(len(scores)))))
        fold = Fold(
            LinearProbe(center, scale, weights[best_index], offsets[best_index]),
            len(objective.bias),
        )
        fitter.calibrate_fold(fold, pooled_scores[best_index], plan, statistics)
        folds.append(fold)
    return folds


@torch.enable_grad()
def _fit_ridge_models(
    fitter: FoldFitter, standardized: Tensor, plan: FoldPlan, objective: FoldObjective
) -> tuple[Tensor, Tensor]:
    """Jointly fit the weights, (penalties, members, feature_dim, findings), and the offsets.

    In the principal axes, preconditioned by the loss's curvature, L-BFGS converges in a few dozen
    steps.
    """
    task = fitter.manifest.task
    rows = plan.development_mask
    features = standardized[torch.from_numpy(rows)]
    case_count = int(rows.sum())
    _, singular_values, principal_axes = torch.linalg.svd(features, full_matrices=False)
    penalties = torch.tensor(_RIDGE_PENALTIES)[:, None, None, None]
    preconditioner = (singular_values[:, None] ** 2 / 8 + penalties).rsqrt()
    rotated = features @ principal_axes.T
    loss_targets = torch.from_numpy(objective.loss_targets[rows])[:, None]
    terms = torch.from_numpy(objective.covariate_terms[rows])[:, None]
    case_weights = (
        plan.train_mask[rows]
        * task.compute_case_weights(fitter.manifest.patient_indices)[rows, None]
    )
    loss_weights = (
        torch.from_numpy(case_weights)[..., None]
        * ~loss_targets[..., : len(objective.bias)].isnan()
    )
    shape = (
        len(_RIDGE_PENALTIES),
        plan.train_mask.shape[1],
        len(singular_values) + 1,
        len(objective.bias),
    )
    parameters = torch.zeros(shape, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [parameters], max_iter=50, history_size=10, line_search_fn="strong_wolfe"
    )

    def unpack_parameters() -> tuple[Tensor, Tensor]:
        return parameters[:, :, 1:] * preconditioner, parameters[:, :, 0] * (8 / case_count) ** 0.5

    def evaluate_objective() -> Tensor:
        weights, offsets = unpack_parameters()
        outputs = torch.einsum("cw,pmwf->pcmf", rotated, weights) + offsets[:, None] + terms
        expanded_targets = loss_targets.expand(*outputs.shape[:3], -1)
        losses = task.compute_loss(outputs, expanded_targets, objective.bias, 0)
        total = (losses * loss_weights).sum() + (penalties * weights.square()).sum() / 2
        optimizer.zero_grad()
        total.backward()
        return total

    optimizer.step(evaluate_objective)
    weights, offsets = (tensor.detach() for tensor in unpack_parameters())
    return principal_axes.T @ weights, offsets

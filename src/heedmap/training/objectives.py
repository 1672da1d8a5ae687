"""The training objective of one fold, fitted only to that fold's development cases."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heedmap.dataset.manifest import Manifest
from heedmap.model.covariate_model import CovariateModel, build_design_matrix
from heedmap.training.calibration import fit_covariates
from heedmap.training.splits import FoldPlan


class FoldObjective(NamedTuple):
    """Targets and fixed terms in the units of the loss, which differ from the user's in regression.

    Attributes:
        loss_targets: (cases, target_dim), from `Task.compute_loss_targets`.
        bias: (findings,).
        covariate_model: Has the covariate-only weights. The heads learn the residual.
        design_matrix: (cases, columns), standardized.
    """

    loss_targets: NDArray
    bias: Tensor
    covariate_model: CovariateModel
    design_matrix: NDArray

    @classmethod
    def from_plan(cls, manifest: Manifest, plan: FoldPlan) -> "FoldObjective":
        task = manifest.task
        development_mask = plan.development_mask
        loss_targets = task.compute_loss_targets(manifest.targets, development_mask)
        development_targets = torch.from_numpy(loss_targets[development_mask])
        bias = task.compute_bias(development_targets)
        design_matrix = build_design_matrix(manifest.covariates, manifest.cases)
        covariate_model = CovariateModel.from_design_matrix(
            design_matrix[development_mask], manifest.patient_indices[development_mask], len(bias)
        )
        standardized = covariate_model.standardize_design(design_matrix)
        if manifest.covariates:
            coefficients = fit_covariates(
                task, development_targets, bias, torch.from_numpy(standardized[development_mask])
            )
            covariate_model = replace(
                covariate_model,
                weights=coefficients[1:].numpy(),
                covariate_only_weights=coefficients.numpy(),
            )
        return cls(loss_targets, bias, covariate_model, standardized)

    @property
    def covariate_terms(self) -> NDArray[np.float32]:
        """The covariates' contribution to the outputs, (cases, findings)."""
        return (self.design_matrix @ self.covariate_model.weights).astype(np.float32)

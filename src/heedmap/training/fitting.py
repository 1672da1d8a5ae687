"""Training and calibration of the planned folds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from heedmap import __version__
from heedmap.data.bag import Bag
from heedmap.data.history import HistoryRow
from heedmap.dataset.manifest import Manifest
from heedmap.features.bag_store import BagStore
from heedmap.model.bag_summaries import SUMMARY_ROW_COUNT, compute_weighted_sums, summarize_bag
from heedmap.model.fold import Fold, build_ensemble
from heedmap.nn.ensemble import Ensemble
from heedmap.storage.cache import open_cache
from heedmap.training.annotation_loss import FoldAnnotationSplit, InstanceAnnotations
from heedmap.training.batch_loader import BatchLoader
from heedmap.training.calibration import fit_calibration
from heedmap.training.checkpoints import CheckpointManager
from heedmap.training.config import TrainingConfig
from heedmap.training.early_stopping import Snapshot
from heedmap.training.engine import TrainingEngine
from heedmap.training.heatmap_calibration import CalibrationCase, calibrate_heatmaps
from heedmap.training.objectives import FoldObjective
from heedmap.training.splits import FoldPlan, get_development_indices
from heedmap.training.trainer import Trainer
from heedmap.utils.concurrency.torch_threads import prefetch_for_device

_MAX_SAMPLED_CASES = 1024


class TrainingResult(NamedTuple):
    """The trained folds, their history, and each fold's encoder if they were fine-tuned."""

    folds: list[Fold]
    history_rows: list[HistoryRow]
    finetuned_encoder_paths: list[Path]


class FeatureStatistics(NamedTuple):
    """Statistics of sampled development cases, for standardization and outlier detection.

    Attributes:
        summaries: (cases, 3, feature_dim), of one source per case.
        variances: (cases, feature_dim), within that source.
    """

    case_indices: NDArray[np.intp]
    summaries: Tensor
    variances: Tensor

    def select_fold_cases(self, plan: FoldPlan) -> "FeatureStatistics":
        is_in_fold = torch.from_numpy(plan.development_mask[self.case_indices])
        return FeatureStatistics(
            self.case_indices[is_in_fold.numpy()],
            self.summaries[is_in_fold],
            self.variances[is_in_fold],
        )


@dataclass(frozen=True)
class FoldFitter:
    """The stages of fitting a dataset's folds. Fine-tuning calls them in a different order."""

    manifest: Manifest
    config: TrainingConfig
    feature_dim: int
    engine: TrainingEngine
    checkpoint_manager: CheckpointManager
    annotations_by_case: dict[int, InstanceAnnotations] = field(default_factory=dict)

    def fit_folds(self, loader: BatchLoader, plans: Sequence[FoldPlan]) -> TrainingResult:
        """Train every fold on a frozen encoder's features."""
        statistics = self.sample_feature_statistics(loader.store, plans)
        snapshots, history_rows = self.train_head(
            self.create_head(statistics, plans), loader, plans
        )
        folds = [
            self.finalize_fold(snapshot, plan, statistics, loader.store)
            for snapshot, plan in zip(snapshots, plans, strict=True)
        ]
        return TrainingResult(folds, history_rows, [])

    def sample_feature_statistics(
        self, store: BagStore, plans: Sequence[FoldPlan]
    ) -> FeatureStatistics:
        def compute_case_statistics(case_index: int) -> NDArray:
            return _compute_source_statistics(
                store.read_required_bag(self.manifest.cases[case_index]), seed=case_index
            )

        development_indices = get_development_indices(plans)
        case_indices = np.random.default_rng(0).permutation(development_indices)[
            :_MAX_SAMPLED_CASES
        ]
        # Preallocated, since small arrays between the large bags fragment the heap by gigabytes.
        rows = np.empty((len(case_indices), SUMMARY_ROW_COUNT + 1, self.feature_dim), "float32")
        for row, values in zip(
            rows,
            prefetch_for_device(compute_case_statistics, case_indices, self.engine.device),
            strict=True,
        ):
            row[:] = values
        return FeatureStatistics(
            case_indices, torch.from_numpy(rows[:, :-1]), torch.from_numpy(rows[:, -1])
        )

    def create_head(self, statistics: FeatureStatistics, plans: Sequence[FoldPlan]) -> Ensemble:
        """Create an untrained head whose members standardize by their fold's statistics."""
        torch.manual_seed(self.config.seed)
        head = self._build_ensemble(len(plans))
        member_count = self.config.member_count
        buffers = zip(
            plans, head.centre.split(member_count), head.scale.split(member_count), strict=True
        )
        for plan, center, scale in buffers:
            fold_statistics = statistics.select_fold_cases(plan)
            means = fold_statistics.summaries[:, 0]
            std = (fold_statistics.variances.mean(0) + means.var(0, correction=0)).sqrt()
            center[:] = means.mean(0)
            # A huge scale disables a feature that is constant in training, even if it varies later.
            scale[:] = std.where(std > 1e-5 * means.abs().mean(0), 1e12)
            if self.config.fused_volume_count:
                scale_halves = scale.view(member_count, self.config.fused_volume_count, 2, -1)
                scale_halves[np.isin(np.arange(member_count) % 4, (1, 2)), :, 1] = 1e12
        return head

    def train_head(
        self, head: Ensemble, loader: BatchLoader, plans: Sequence[FoldPlan]
    ) -> tuple[list[Snapshot], list[HistoryRow]]:
        """Run the training loop, with a checkpoint keyed by everything that affects the result."""
        manifest = self.manifest
        digest = xxhash.xxh3_128()
        digest.update(manifest.targets.tobytes())
        for plan in plans:
            digest.update(plan.train_mask.tobytes())
            digest.update(plan.member_validation_mask.tobytes())
        for case_index, annotations in self.annotations_by_case.items():
            digest.update(str(case_index).encode() + annotations.coverage.tobytes())
        for case in manifest.cases:
            digest.update(
                (loader.store.compute_case_digest(case) + ascii(case.covariates)).encode()
            )
        digest.update(manifest.patient_indices.tobytes())
        settings = [
            manifest.task.name,
            self.config.to_dict(),
            head.compute_training_fingerprint(),
            type(loader).__name__,
        ]
        key = [__version__, digest.hexdigest(), settings]
        checkpoint = self.checkpoint_manager.register_checkpoint(key, open_cache(manifest.sources))
        trainer = Trainer(
            head, loader, plans, manifest, self.config, self.engine, self.annotations_by_case
        )
        return trainer.run_training(checkpoint)

    def finalize_fold(
        self, snapshot: Snapshot, plan: FoldPlan, statistics: FeatureStatistics, store: BagStore
    ) -> Fold:
        """Build a fold from a snapshot, and calibrate its outputs, thresholds and heatmaps."""
        torch.manual_seed(self.config.seed)
        task = self.manifest.task
        fold = Fold(self._build_ensemble(1), len(task.findings), self.config.any_finding_weights)
        fold.head.load_state_dict(snapshot.head_state)
        output_scale = self.calibrate_fold(fold, snapshot.pooled_scores, plan, statistics)
        split = FoldAnnotationSplit.from_plan(self.annotations_by_case, plan)
        calibration_cases = [
            CalibrationCase.from_bag(
                fold,
                task,
                store.read_required_bag(self.manifest.cases[case_index]),
                self.annotations_by_case[case_index],
                self.manifest.patient_indices[case_index],
                member_slice,
            )
            for case_index, member_slice in zip(
                split.case_indices, split.held_out_members, strict=True
            )
        ]
        heatmap_config = self.config.build_heatmap_config(len(task.findings))
        heatmap_config = replace(
            heatmap_config, output_scale=heatmap_config.output_scale * output_scale
        )
        fold.heatmap_config = (
            calibrate_heatmaps(heatmap_config, calibration_cases)
            if calibration_cases
            else heatmap_config
        )
        return fold

    def calibrate_fold(
        self, fold: Fold, pooled_scores: Tensor, plan: FoldPlan, statistics: FeatureStatistics
    ) -> float:
        """Fit a fold's calibration, thresholds and out-of-distribution detector in place.

        Args:
            pooled_scores: (validation cases, findings), the logits without the bias.

        Returns:
            The size of one unit of the loss in the user's units.
        """
        fold_statistics = statistics.select_fold_cases(plan)
        fold.ood_detector.fit_distribution(
            fold_statistics.summaries.flatten(1),
            self.manifest.patient_indices[fold_statistics.case_indices],
        )
        fold.requires_grad_(False).eval()
        task = self.manifest.task
        fold_objective = FoldObjective.from_plan(self.manifest, plan)
        development_targets = torch.from_numpy(self.manifest.targets[plan.development_mask]).float()
        validation_targets = torch.from_numpy(self.manifest.targets[plan.validation_mask]).float()
        loss_targets = torch.from_numpy(fold_objective.loss_targets[plan.validation_mask])
        design_matrix = torch.from_numpy(fold_objective.design_matrix[plan.validation_mask])
        initial_weights = torch.from_numpy(fold_objective.covariate_model.weights)
        gain, offset, weights = fit_calibration(
            task, pooled_scores, loss_targets, fold_objective.bias, design_matrix, initial_weights
        )
        output_offset, output_scale = task.compute_target_scaling(development_targets.numpy())
        fold.bias = output_offset + output_scale * fold_objective.bias
        fold.gain = output_scale * gain
        fold.offset = output_scale * offset
        covariate_terms = output_scale * (design_matrix @ weights).float()
        outputs = fold.bias + fold.gain * pooled_scores + fold.offset + covariate_terms
        fold.threshold = task.compute_thresholds(outputs, validation_targets, development_targets)
        fold.interval_half_width = task.compute_interval_half_width(
            outputs.numpy(), validation_targets.numpy()
        )
        if self.manifest.covariates:
            covariate_only_weights = (
                output_scale * fold_objective.covariate_model.covariate_only_weights
            )
            covariate_only_weights[0] += output_offset
            fold.covariate_model = replace(
                fold_objective.covariate_model,
                weights=output_scale * weights.numpy(),
                covariate_only_weights=covariate_only_weights,
            )
        return output_scale

    def _build_ensemble(self, fold_count: int) -> Ensemble:
        config = self.config.to_dict() | {"member_count": self.config.member_count * fold_count}
        finding_count = len(self.manifest.task.findings)
        return build_ensemble(self.feature_dim, finding_count, config, self.config.custom_pooling)


def _compute_source_statistics(bag: Bag, seed: int) -> NDArray:
    """Return the summary of one random source, with its variances appended as a last row."""
    source_index = np.random.default_rng(seed).integers(len(bag.geometries))
    summary = summarize_bag(bag)[source_index]
    source_mask = (bag.source_index == source_index).astype(np.float32)
    variances = compute_weighted_sums(
        source_mask / source_mask.sum(), bag.features, deviation_center=summary[0]
    )
    return np.vstack([summary, variances])

"""The training loop, in which all members of all folds share one pass over the bags."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from heedmap.data.history import HistoryRow
from heedmap.dataset.manifest import Manifest
from heedmap.nn.ensemble import Ensemble, InstanceOutputs
from heedmap.training.annotation_loss import (
    AnnotationSampler,
    InstanceAnnotations,
    compute_annotation_loss,
)
from heedmap.training.batch_loader import Batch, BatchLoader
from heedmap.training.checkpoints import Checkpoint
from heedmap.training.config import TrainingConfig
from heedmap.training.early_stopping import Snapshot, select_best_snapshots
from heedmap.training.engine import TrainingEngine
from heedmap.training.objectives import FoldObjective
from heedmap.training.splits import FoldPlan
from heedmap.utils.devices import select_fast_dtype
from heedmap.utils.errors import HeedmapError
from heedmap.utils.progress import log, show_progress

_VALIDATION_FRACTIONS = (0.125, 0.25, 0.5, 0.75, 1.0)
"""The fractions of the run after which the validation split is scored."""

_MIN_REDUCED_PRECISION_ELEMENTS = 2**18


class _Network(nn.Module):
    """All trainable modules, wrapped as the single module that Accelerate prepares."""

    def __init__(self, head: Ensemble, loader: BatchLoader) -> None:
        super().__init__()
        self.head = head
        self.loader = loader
        self._dtype = select_fast_dtype(loader.device)

    def forward(self, batch: Batch, members: slice, member_mask: Tensor | None) -> InstanceOutputs:
        features = self.loader(batch)
        should_reduce_precision = (
            self._dtype != torch.float32 and features.numel() >= _MIN_REDUCED_PRECISION_ELEMENTS
        )
        # The head manages its own precision.
        with torch.autocast(self.loader.device.type, enabled=False):
            return self.head(
                features,
                batch.layout,
                self._dtype if should_reduce_precision else None,
                members,
                member_mask,
            )


class Trainer:
    """Trains a head that holds the members of all `plans`, in order.

    A member's loss covers only its training cases, and Adam updates each weight independently, so
    the result is the same as training that member alone. No step synchronizes with the device.
    """

    def __init__(
        self,
        head: Ensemble,
        loader: BatchLoader,
        plans: Sequence[FoldPlan],
        manifest: Manifest,
        config: TrainingConfig,
        engine: TrainingEngine,
        annotations_by_case: dict[int, InstanceAnnotations],
    ) -> None:
        device = engine.device
        task = manifest.task
        self.plans = plans
        self.manifest = manifest
        self.config = config
        self.engine = engine
        self.objectives = [FoldObjective.from_plan(manifest, plan) for plan in plans]
        # Both are (cases, folds, ...).
        targets = torch.from_numpy(
            np.stack([objective.loss_targets for objective in self.objectives], axis=1)
        )
        terms = torch.from_numpy(
            np.stack([objective.covariate_terms for objective in self.objectives], axis=1)
        )
        if config.any_finding_weights:
            any_finding_targets = np.asarray(task.compute_any_finding_targets(manifest.targets))
            column = torch.from_numpy(any_finding_targets)[:, None, None].expand(-1, len(plans), 1)
            targets = torch.cat([targets, column], dim=2)
            terms = nn.functional.pad(terms, (0, 1))
        self.annotation_sampler = AnnotationSampler(
            annotations_by_case, plans, loader, output_count=terms.shape[2]
        )
        self.head = head
        self.loader = loader
        self.network = _Network(head, loader).to(device)
        train_mask = np.hstack([plan.train_mask for plan in plans])
        self.targets = targets.to(device)
        self.train_mask = torch.from_numpy(train_mask).to(device)
        self.covariate_terms = terms.to(device)
        case_weights = task.compute_case_weights(manifest.patient_indices)
        self.case_weights = torch.from_numpy(case_weights).to(device)
        fold_indices = torch.arange(len(plans), device=device)
        self.member_fold_indices = fold_indices.repeat_interleave(config.member_count)
        biases = [
            task.compute_bias(targets[torch.from_numpy(plan.development_mask), fold_index])
            for fold_index, plan in enumerate(plans)
        ]
        self.bias = torch.stack(biases).repeat_interleave(config.member_count, 0).to(device)
        self.train_indices = np.flatnonzero(train_mask.any(1))
        self.epoch_count, self.batch_size = config.compute_schedule(len(self.train_indices))
        self.steps_per_epoch = -(-len(self.train_indices) // self.batch_size)
        self.step_count = self.epoch_count * self.steps_per_epoch
        self.learning_rates = [
            config.compute_head_learning_rate(head.centre.shape[1], self.batch_size),
            config.encoder_learning_rate,
        ]
        head_weights = [weight for weight in head.parameters() if weight.requires_grad]
        encoder_weights = [weight for weight in loader.parameters() if weight.requires_grad]
        self.weights = head_weights + encoder_weights
        self.is_finetuning = bool(encoder_weights)
        parameter_groups = [
            {"params": head_weights, "weight_decay": config.weight_decay},
            {"params": encoder_weights, "weight_decay": 0.0},
        ]
        self.prepared_network, self.optimizer = engine.prepare_training(
            self.network, torch.optim.AdamW(parameter_groups, fused=True)
        )
        self.averaged_weights = [weight.detach().clone() for weight in self.weights]
        self.step = 0
        self.best_snapshots: list[Snapshot] = []
        self.history_rows: list[HistoryRow] = []
        # Each member's loss sum and loss count since the last validation.
        self.loss_totals = self.bias.new_zeros(2, len(self.bias))

    def run_training(self, checkpoint: Checkpoint) -> tuple[list[Snapshot], list[HistoryRow]]:
        """Train to the last step, resuming from `checkpoint` if it has a state.

        Returns:
            Each fold's best snapshot, and the history.
        """
        validation_steps = {
            max(1, round(fraction * self.step_count)) for fraction in _VALIDATION_FRACTIONS
        }
        if state := checkpoint.load_state():
            self._restore_state(state)
            log.info(f"Resuming from step {self.step:,} of {self.step_count:,}.")
        elif self.is_finetuning:  # The frozen encoder is kept if fine-tuning scores worse.
            self.best_snapshots = self._validate_folds()
            self.history_rows = []
        batches = self.loader.iter_batches(
            (case_indices, seed)
            for seed, batch_indices, _ in self._iter_steps()
            for case_indices in batch_indices
        )
        for seed, batch_indices, weight in show_progress(
            self._iter_steps(), "Training", total=self.step_count - self.step, unit="step"
        ):
            self.network.train()
            self._accumulate_annotation_gradients(seed)
            torch.manual_seed(seed)
            for remaining_count in reversed(range(len(batch_indices))):
                context = (
                    self.engine.accumulate_gradients(self.prepared_network)
                    if remaining_count
                    else nullcontext()
                )
                with context:
                    self._accumulate_label_gradients(next(batches), weight)
            self._update_weights(warm_up_steps=max(1, self.step_count // 20))
            if self.step in validation_steps:
                self.best_snapshots = select_best_snapshots(
                    self.best_snapshots, self._validate_folds()
                )
            if self.engine.is_main_process:
                checkpoint.save_if_due(self._get_state, should_force=self.step == self.step_count)
        return self.best_snapshots, sorted(self.history_rows)

    def _iter_steps(self) -> Iterator[tuple[int, list[np.ndarray], float]]:
        """Yield each remaining step's seed, this process's batches, and the weight of their loss.

        Each step has a separate seed, so that a resumed run equals an uninterrupted one.
        """
        generator = np.random.default_rng(self.config.seed)
        orders = (generator.permutation(self.train_indices) for _ in range(self.epoch_count))
        steps = (step for order in orders for step in np.array_split(order, self.steps_per_epoch))
        for step_index, case_indices in islice(enumerate(steps), self.step, None):
            shard = self.engine.select_shard(case_indices)
            # A process with an empty shard must still synchronize, so it runs a zero-weight case.
            batch_indices = self.loader.split_into_batches(
                shard if len(shard) else case_indices[:1], is_training=True
            )
            seed = self.config.seed * self.step_count + step_index
            yield seed, batch_indices, bool(len(shard)) / self.batch_size

    def _accumulate_label_gradients(self, batch: Batch, weight: float) -> None:
        """Add one batch's gradient."""
        layout = batch.layout
        task = self.manifest.task
        case_indices = batch.device_case_indices
        noise = torch.randn(*layout.mask.shape, 1, 1, device=self.engine.device)
        targets = self.targets[case_indices][:, self.member_fold_indices]
        terms = self.covariate_terms[case_indices][:, self.member_fold_indices]
        train_mask = self.train_mask[case_indices]
        is_known = ~targets[..., : terms.shape[2]].isnan()
        all_loss_weights = (train_mask[..., None] & is_known) * self.case_weights[
            case_indices, None, None
        ]
        for members in self._iter_member_slices(batch):
            instances = self.prepared_network(batch, members, train_mask)
            loss_weights = all_loss_weights[:, members]
            pooled_scores = instances.pool_scores(layout, noise) + terms[:, members]
            losses = task.compute_loss(
                pooled_scores,
                targets[:, members],
                self.bias[members],
                self.config.class_balance_exponent,
            )
            self.loss_totals[:, members] += torch.stack(
                [losses.detach() * loss_weights, loss_weights]
            ).sum((1, 3))
            if self.config.smoothing_weight:
                losses = losses + self.config.smoothing_weight * instances.kl(layout)
            if losses.requires_grad:
                self.engine.backward((losses * loss_weights).sum() * weight)

    def _accumulate_annotation_gradients(self, seed: int) -> None:
        """Backpropagate each fold's annotation loss. The folds are sharded across processes."""
        member_count = self.config.member_count
        for fold_index in self.engine.select_shard(np.arange(len(self.plans))).tolist():
            for batch, targets, weights in self.annotation_sampler.sample_batches(fold_index, seed):
                torch.manual_seed(seed)
                member_mask = self.train_mask.new_zeros(len(batch.case_indices), len(self.bias))
                members = slice(fold_index * member_count, (fold_index + 1) * member_count)
                member_mask[:, members] = weights > 0
                with self.engine.accumulate_gradients(self.prepared_network):
                    mean = self.prepared_network(batch, members, member_mask).mean
                    losses = compute_annotation_loss(mean, batch.layout.padding_mask, targets)
                    if losses.requires_grad:
                        total = (losses * weights[..., None]).sum()
                        self.engine.backward(self.config.annotation_loss_weight * total)

    def _iter_member_slices(self, batch: Batch) -> Iterator[slice]:
        """Yield slices that cover the members of the folds that train on `batch`.

        For a large bag the members run in groups, to bound memory, unless they share an encoder.
        """
        member_count, finding_count = self.bias.shape
        max_member_count = max(
            1, self.loader.budget.max_scores // (batch.layout.mask.numel() * finding_count)
        )
        group_size = member_count if self.is_finetuning else max_member_count
        is_fold_active = [plan.train_mask[batch.case_indices].any() for plan in self.plans]
        boundaries = np.flatnonzero(np.diff([0, *is_fold_active, 0])) * self.config.member_count
        for first, end in boundaries.reshape(-1, 2).tolist():
            yield from (
                slice(start, min(start + group_size, end))
                for start in range(first, end, group_size)
            )

    @torch.no_grad()
    def _update_weights(self, warm_up_steps: int) -> None:
        self.step += 1
        for group, learning_rate in zip(
            self.optimizer.param_groups, self.learning_rates, strict=True
        ):
            group["lr"] = learning_rate * min(1, self.step / warm_up_steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        # A moving average over about the last fifth of the steps replaces learning rate decay,
        # so early snapshots are as converged as late ones.
        torch._foreach_lerp_(self.averaged_weights, [*self.weights], 5 / (self.step + 4))

    @torch.no_grad()
    def _validate_folds(self) -> list[Snapshot]:
        member_count = self.config.member_count
        with _swap_weights(self.weights, self.averaged_weights):
            pooled_scores = self.engine.reduce_sum(self._compute_validation_logits()).cpu()
            starts = range(0, len(self.bias), member_count)
            head_states = [
                self.head.copy_member_state(slice(start, start + member_count)) for start in starts
            ]
            loader_state = {
                name: tensor.to("cpu", copy=True)
                for name, tensor in self.loader.state_dict().items()
            }
        loss_sums, loss_counts = (
            self.engine.reduce_sum(self.loss_totals).view(2, -1, member_count).sum(2).cpu()
        )
        self.loss_totals.zero_()
        if not (pooled_scores.isfinite().all() and loss_sums.isfinite().all()):
            raise HeedmapError(
                "training diverged: the loss or the outputs are not finite. Lower --learning-rate."
            )
        snapshots = []
        for fold_index, plan in enumerate(self.plans):
            fold_scores = pooled_scores[fold_index, torch.from_numpy(plan.validation_mask)]
            targets = self.manifest.targets[plan.validation_mask]
            terms = self.objectives[fold_index].covariate_terms[plan.validation_mask]
            score = self.manifest.task.compute_validation_score(
                fold_scores.numpy() + terms, targets
            )
            loss = float(loss_sums[fold_index] / loss_counts[fold_index].clamp(min=1))
            self.history_rows.append(HistoryRow(fold_index, self.step, loss, score))
            snapshots.append(Snapshot(score, head_states[fold_index], loader_state, fold_scores))
        return snapshots

    def _compute_validation_logits(self) -> Tensor:
        """Return (folds, cases, findings) logits without the bias, from the held-out members."""
        self.network.eval()
        # A large bag is a batch by itself, and is read once for all members that validate on it.
        members_by_batch: dict[tuple[int, ...], list[tuple[int, slice]]] = {}
        for fold_index, plan in enumerate(self.plans):
            first_member = fold_index * self.config.member_count
            mask = plan.member_validation_mask
            has_shared_split = (mask == mask[:, :1]).all()
            group_size = self.config.member_count if has_shared_split else 1
            for member in range(0, self.config.member_count, group_size):
                case_indices = self.engine.select_shard(np.flatnonzero(mask[:, member]))
                members = slice(first_member + member, first_member + member + group_size)
                for batch_indices in self.loader.split_into_batches(
                    case_indices, is_training=False
                ):
                    members_by_batch.setdefault(tuple(batch_indices.tolist()), []).append(
                        (fold_index, members)
                    )
        finding_count = len(self.manifest.task.findings)
        pooled_scores = self.bias.new_zeros(len(self.plans), len(self.targets), finding_count)
        batches = self.loader.iter_batches(
            (np.array(case_indices), None) for case_indices in members_by_batch
        )
        for member_groups in members_by_batch.values():
            batch = next(batches)
            for fold_index, members in member_groups:
                instances = self.network(batch, members, None).truncate_findings(finding_count)
                member_scores = instances.pool_scores(batch.layout)
                pooled_scores[fold_index, batch.device_case_indices] = member_scores.mean(1)
            del batch  # Frees a large bag before the next one is read.
        return pooled_scores

    def _get_state(self) -> dict[str, Any]:
        state = {
            "step": self.step,
            "best": [*map(tuple, self.best_snapshots)],
            "progress": [*map(tuple, self.history_rows)],
        }
        if self.step == self.step_count:
            return state
        tensors = [tensor.detach() for tensor in self._list_state_tensors()]
        return state | {"tensors": tensors, "optimiser": self.optimizer.state_dict()}

    @torch.no_grad()
    def _restore_state(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.best_snapshots = [Snapshot(*fields) for fields in state["best"]]
        self.history_rows = [HistoryRow(*row) for row in state["progress"]]
        if "optimiser" in state:
            self.optimizer.load_state_dict(state["optimiser"])
            for tensor, stored in zip(self._list_state_tensors(), state["tensors"], strict=True):
                tensor.copy_(stored)

    def _list_state_tensors(self) -> list[Tensor]:
        return [*self.weights, *self.averaged_weights, *self.head.buffers(), self.loss_totals]


@contextmanager
def _swap_weights(weights: Sequence[Tensor], replacements: Sequence[Tensor]) -> Iterator[None]:
    def swap_data() -> None:
        for weight, replacement in zip(weights, replacements, strict=True):
            weight.data, replacement.data = replacement.data, weight.data

    swap_data()
    try:
        yield
    finally:
        swap_data()

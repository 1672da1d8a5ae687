"""Training hyperparameters, derived only from the user's options and the shape of the data."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import Geometry
from heedmap.dataset.manifest import DEFAULT_FOLD_COUNT
from heedmap.layouts import LAYOUTS
from heedmap.layouts.layout import SubsamplingMethod
from heedmap.model.heatmaps import HeatmapConfig
from heedmap.nn.custom_ensemble import PoolingFactory
from heedmap.nn.head import COVARIANCE_MODES
from heedmap.nn.poolings import POOLINGS
from heedmap.nn.stacked import ATTENTION_HEAD_COUNT
from heedmap.options import TrainingOptions
from heedmap.storage.schemas.model import TrainingConfigSchema
from heedmap.tasks import Task
from heedmap.utils.errors import HeedmapError

_SLICE_BLUR_STEPS = (8,)
_VOXEL_BLUR_STEPS = (1, 2)
_ANY_FINDING_WEIGHT = 0.5
_FINETUNING_EPOCH_COUNT = 8
_FINETUNING_BATCH_SIZE = 16
_MIN_DROPOUT_FEATURE_DIM = 128
"""From this feature dimension on, features are redundant enough for dropout."""

_BASE_LEARNING_RATE = 1e-2
"""For AdamW, with a batch size of 32 and a feature dimension of up to 384."""


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of one training run.

    Attributes:
        pooling: The name of a built-in pooling, or that of `custom_pooling`.
        member_count: The number of ensemble members in each fold.
        blur_steps: `blur` of `EvidenceHead`. Unblurred members suit small findings, and blurred
            members suit large ones.
        inverse_temperature, dropout: `sharpness` and `dropout` of `EvidenceHead`.
        fused_volume_count: The number of volumes whose features an instance concatenates, or 0 if
            it is not a patch of a volume. Half of the members ignore the half of each volume's
            features that all patches of a slice share.
        unblurred_fraction: As in `HeatmapConfig`, before heatmap calibration.
        any_finding_weights: As in `Fold`. If not empty, the head has an "any finding" output.
        smoothing_weight: The weight of the KL term, which is normalized per edge.
        annotation_loss_weight: The weight of the annotation loss.
        max_epochs: The maximum number of epochs. The validation split selects the checkpoint.
        learning_rate: The head's learning rate. If None, it is derived from the data and multiplied
            by `learning_rate_scale`.
        max_patches_per_step: Above this number, neighboring patches are merged. None disables
            merging.
        class_balance_exponent: Positives are weighted by (negatives / positives) to this power.
    """

    pooling: str = "tied"
    covariance: str = "diag"
    member_count: int = 6
    hidden_dim: int = 32
    blur_steps: tuple[int, ...] = (0, 2)
    inverse_temperature: float = 1.0
    dropout: float = 0.0
    fused_volume_count: int = 0
    unblurred_fraction: float = 1.0
    any_finding_weights: tuple[float, ...] = ()
    smoothing_weight: float = 0.015
    annotation_loss_weight: float = 0.3
    max_epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    learning_rate_scale: float = 1.0
    encoder_learning_rate: float = 5e-5
    weight_decay: float = 0.3
    max_patches_per_step: int | None = 6400
    class_balance_exponent: float = 0.0
    fold_count: int = DEFAULT_FOLD_COUNT
    seed: int = 0
    custom_pooling: PoolingFactory | None = field(default=None, compare=False)

    def adapt_to_dataset(
        self,
        geometry: Geometry,
        task: Task,
        targets: NDArray,
        *,
        feature_dim: int,
        fused_volume_count: int,
    ) -> "TrainingConfig":
        """Return a copy that is adapted to the task and to the layout of the instances.

        Args:
            fused_volume_count: The number of volumes that are fused into each instance, if any.
        """
        layout = LAYOUTS[geometry.kind]
        is_tied = self.pooling == "tied" and not self.custom_pooling
        changes: dict[str, Any] = {
            "learning_rate_scale": task.learning_rate_scale,
            "inverse_temperature": task.inverse_temperature if is_tied else 1,
        }
        if any(self.blur_steps):
            blur_steps_by_axis_count = {1: _SLICE_BLUR_STEPS, 3: _VOXEL_BLUR_STEPS}
            changes |= {
                "unblurred_fraction": layout.unblurred_fraction,
                "blur_steps": blur_steps_by_axis_count.get(len(geometry.step), self.blur_steps),
            }
        if geometry.kind == "voxels":  # Volume datasets have few cases and large bags.
            changes |= {
                "dropout": 0.5,
                "fused_volume_count": 0 if self.custom_pooling else fused_volume_count,
            }
            changes["inverse_temperature"] = (
                min(changes["inverse_temperature"], 0.5) if is_tied else 1
            )
        elif not layout.is_gridded and feature_dim >= _MIN_DROPOUT_FEATURE_DIM:
            changes["dropout"] = 0.4
        if is_tied and layout.is_gridded and task.compute_any_finding_targets(targets) is not None:
            weights = np.where(task.get_presence_mask(targets).any(0), _ANY_FINDING_WEIGHT, 0)
            changes["any_finding_weights"] = tuple(weights.tolist())
        return replace(self, **changes)

    def build_heatmap_config(self, finding_count: int) -> HeatmapConfig:
        """Anchor heatmaps only if the scores determine the attention, and so are log-odds."""
        is_log_odds = (
            not self.custom_pooling and POOLINGS[self.pooling].attention_mean_function is not None
        )
        return HeatmapConfig.create_default(
            finding_count, is_anchored=is_log_odds, unblurred_fraction=self.unblurred_fraction
        )

    def compute_head_learning_rate(self, feature_dim: int, batch_size: int) -> float:
        """Lower the rate for many features, whose updates add up, and for small, noisy batches."""
        return self.learning_rate or self.learning_rate_scale * _BASE_LEARNING_RATE * math.sqrt(
            min(1, 384 / feature_dim) * batch_size / 32
        )

    def compute_schedule(self, case_count: int) -> tuple[int, int]:
        """Return the number of epochs and the batch size."""
        batch_size = self.batch_size or min(32, max(8, case_count // 32))
        return self.max_epochs or min(
            30, max(4, math.ceil(440 * batch_size / case_count))
        ), batch_size

    def to_warm_start_config(self) -> "TrainingConfig":
        """Return the settings of fine-tuning's first stage, in which the encoder is frozen."""
        return replace(self, max_epochs=None)

    def to_finetuning_config(self, feature_dim: int) -> "TrainingConfig":
        """Return the settings of fine-tuning's second stage, which also trains the encoder."""
        return replace(
            self,
            max_epochs=self.max_epochs or _FINETUNING_EPOCH_COUNT,
            batch_size=_FINETUNING_BATCH_SIZE,
            learning_rate=self.compute_head_learning_rate(feature_dim, _FINETUNING_BATCH_SIZE) / 5,
        )

    def should_subsample(self, method: SubsamplingMethod | None, instance_counts: NDArray) -> bool:
        """Return whether training steps should subsample bags of these sizes by `method`."""
        instances_per_step = self.compute_schedule(len(instance_counts))[1] * instance_counts.mean()
        return method == "pick" or (
            method == "merge" and instances_per_step > (self.max_patches_per_step or math.inf)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that a model stores."""
        return dict(TrainingConfigSchema.from_domain(self))


def build_training_config(options: TrainingOptions) -> TrainingConfig:
    """Validate the user's options and convert them to a `TrainingConfig`."""
    _validate_numeric_options(options)
    custom_pooling = options.pooling if callable(options.pooling) else None
    name = getattr(custom_pooling, "__name__", "custom") if custom_pooling else options.pooling
    if hasattr(custom_pooling, "state_dict") and not isinstance(custom_pooling, type):
        raise HeedmapError(
            "pooling: expected the class, got a module instance. "
            "Each ensemble member needs a separate instance."
        )
    if not custom_pooling and name not in POOLINGS:
        raise HeedmapError(f'--pooling: expected one of {", ".join(POOLINGS)}, got "{name}".')
    if options.covariance not in COVARIANCE_MODES:
        raise HeedmapError(f'--covariance: expected diag or zero, got "{options.covariance}".')
    pooling = None if custom_pooling else POOLINGS[name]
    if options.width and not pooling:
        raise HeedmapError(
            f"--width: expected no value, got {options.width}. "
            f"The custom pooling {name} sets its own hidden dimension."
        )
    is_transformer = bool(pooling and pooling.transformer_layer_count)
    if options.width and is_transformer and options.width % ATTENTION_HEAD_COUNT:
        raise HeedmapError(
            f"--width: expected a multiple of {ATTENTION_HEAD_COUNT} for the pooling {name}, "
            f"got {options.width}."
        )
    is_probabilistic = bool(pooling and pooling.is_probabilistic)
    if options.smoothing and pooling and pooling.attention_mean_function and not is_probabilistic:
        raise HeedmapError(
            f"--smoothing: expected 0 or no value, got {options.smoothing}. "
            f"The pooling {name} learns no attention to smooth."
        )
    defaults = TrainingConfig()
    smoothing_weight = (
        defaults.smoothing_weight * is_probabilistic
        if options.smoothing is None
        else options.smoothing
    )
    return TrainingConfig(
        pooling=name,
        covariance=options.covariance,
        member_count=defaults.member_count * (2 if options.thorough else 1),
        hidden_dim=int(options.width or defaults.hidden_dim),
        blur_steps=defaults.blur_steps if smoothing_weight and is_probabilistic else (0,),
        smoothing_weight=float(smoothing_weight),
        max_epochs=options.epochs and int(options.epochs),
        learning_rate=options.learning_rate and float(options.learning_rate),
        max_patches_per_step=None if options.thorough else defaults.max_patches_per_step,
        class_balance_exponent=0.5 * options.finetune,
        fold_count=int(options.folds or (1 if options.finetune else DEFAULT_FOLD_COUNT)),
        seed=int(options.seed),
        custom_pooling=custom_pooling,
    )


def _validate_numeric_options(options: TrainingOptions) -> None:
    for name, minimum, maximum in (
        ("seed", 0, 2**32 - 1),
        ("folds", 1, 10_000),
        ("epochs", 1, 100_000),
        ("width", 1, 4096),
        ("learning_rate", 1e-9, 1),
        ("smoothing", 0, 1000),
    ):
        if (value := getattr(options, name)) is not None and not minimum <= value <= maximum:
            option = name.replace("_", "-")
            raise HeedmapError(
                f"--{option}: expected a number from {minimum} to {maximum}, got {value}."
            )

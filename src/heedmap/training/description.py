"""The methods paragraph of a training run. It has only counts and settings, so it can be shared."""

import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from heedmap import __version__
from heedmap.dataset.manifest import Manifest
from heedmap.dataset.subgroups import encode_sites
from heedmap.layouts import LAYOUTS
from heedmap.layouts.layout import SubsamplingMethod
from heedmap.model.trained_model import TrainedModel
from heedmap.nn.poolings import POOLINGS
from heedmap.training.config import TrainingConfig
from heedmap.training.splits import FoldPlan
from heedmap.utils.text import format_count, join_names

_ENCODER_CITATIONS = {"dinov2": "Oquab et al. 2024", "resnet": "He et al. 2016"}
_SUBSAMPLING_DESCRIPTIONS = {
    "merge": "During training, pairs of neighboring patches were averaged.",
    "pick": "During training, instances were subsampled on a regular grid that shifted each step.",
}


class TrainingMetadata(NamedTuple):
    """The details of a training run that the model does not record.

    Attributes:
        preprocessing: A description of each preprocessing step.
        annotated_count: The number of cases with annotations.
        unsmoothed_count: The number of cases whose instances have no coordinates.
        subsampling: How training steps subsampled the bags.
    """

    config: TrainingConfig
    plans: Sequence[FoldPlan]
    preprocessing: Sequence[str]
    annotated_count: int
    unsmoothed_count: int
    subsampling: SubsamplingMethod | None


def describe_training(model: TrainedModel, manifest: Manifest, metadata: TrainingMetadata) -> str:
    task = model.task
    task_description = task.description
    goal = task_description.goal_template.format(
        join_names(task.findings, "or" if task.is_exclusive else "and")
    )
    sentences = [
        f"We trained heedmap {__version__} (Python {platform.python_version()}, PyTorch "
        f"{version('torch')}) to {goal}, using case-level labels.",
        describe_cohort(manifest),
        *_describe_features(model, metadata),
        *_describe_head(manifest, metadata),
        *_describe_splits(manifest, metadata),
        *_describe_optimization(model, metadata),
        task_description.calibration,
        "Stopping, calibration and thresholds never used a fold's test patients.",
    ]
    return " ".join(sentences)


def describe_cohort(manifest: Manifest) -> str:
    """Describe the numbers of included and excluded cases."""
    case_noun = LAYOUTS[manifest.cases[0].kind].display_name
    text = f"The dataset comprised {format_count(len(manifest.cases), case_noun)}"
    if manifest.patient_id_origin:
        text += f" from {format_count(len(set(manifest.patient_indices)), 'patient')}"
    if (site_count := len(set(encode_sites(manifest)) - {-1})) > 1:
        text += f", collected at {site_count:,} sites"
    exclusions: dict[tuple[str, str], Sequence] = {
        ("case", "that could not be used"): manifest.failures,
        ("case", "without a label"): manifest.cases_without_row,
        ("case", "from classes with too few patients"): manifest.rare_case_ids,
        ("label", "without a scan"): manifest.rows_without_case,
    }
    excluded = [
        f"{format_count(len(ids), noun)} {reason}"
        for (noun, reason), ids in exclusions.items()
        if ids
    ]
    if excluded:
        text += f", after excluding {join_names(excluded)}"
    if not manifest.patient_id_origin:
        text += ". Patient identifiers were unavailable, so each case was treated as one patient"
    return f"{text}."


def _describe_features(model: TrainedModel, metadata: TrainingMetadata) -> Iterator[str]:
    if metadata.preprocessing:
        yield f"Preprocessing: {'; '.join(metadata.preprocessing)}."
    if encoder := model.intake.encoder:
        citations = (
            f" ({citation})"
            for name, citation in _ENCODER_CITATIONS.items()
            if name in encoder.name.lower()
        )
        encoder_state = "fine-tuned in each fold" if model.finetuned_encoder_paths else "frozen"
        yield (
            f"Features were extracted with {model.get_identity()['encoder']}{''.join(citations)}, "
            f"revision {encoder.revision[:12]}, {encoder.signature.partition(', ')[2]}. "
            f"The encoder was {encoder_state}."
        )
    else:
        origin = f" with {model.intake.extractor}" if model.intake.extractor else ""
        yield f"Features of dimension {model.intake.feature_dim:,} were precomputed{origin}."
    if model.intake.reading_spec.is_fused:
        roles = join_names(model.intake.reading_spec.roles)
        yield f"The features of {roles} were concatenated at each position."
    yield "Features were standardized using the statistics of each fold's training cases."


def _describe_head(manifest: Manifest, metadata: TrainingMetadata) -> Iterator[str]:
    config = metadata.config
    is_smoothed = bool(config.smoothing_weight) and metadata.unsmoothed_count < len(manifest.cases)
    is_sampled = (
        not config.custom_pooling
        and POOLINGS[config.pooling].is_probabilistic
        and config.covariance == "diag"
    )
    if config.custom_pooling:
        yield (
            f"In each fold we trained an ensemble of {config.member_count} heads, which pooled "
            f"instances with a custom module, {config.pooling}."
        )
    else:
        attention = "probabilistic" if is_sampled else "deterministic"
        attention += " smooth attention" if is_smoothed else " attention"
        if is_sampled or is_smoothed:
            attention += " (Castro-Macías et al. 2025)"
        pooling = POOLINGS[config.pooling].description.format(attention=attention)
        scaling = (
            f" multiplied by {config.inverse_temperature:g}"
            if config.inverse_temperature != 1
            else ""
        )
        yield (
            f"In each fold we trained an ensemble of {config.member_count} heads with hidden "
            f"dimension {config.hidden_dim}, which pooled instances by {pooling}{scaling}."
        )
    if not is_smoothed:
        cause = ", since the instances had no coordinates" if config.smoothing_weight else ""
        yield f"Spatial smoothing was disabled{cause}."
        if config.smoothing_weight and is_sampled:
            yield (
                f"The Kullback–Leibler (KL) term had weight {config.smoothing_weight:g} and "
                "regularized only the attention variance."
            )
    else:
        yield (
            "The Kullback–Leibler (KL) smoothness term over neighboring instances had weight "
            f"{config.smoothing_weight:g}."
        )
        if any(config.blur_steps):
            step_counts = join_names([*map(str, sorted(config.blur_steps))], "or")
            yield (
                "Each head averaged its instance scores with those of the neighboring instances "
                f"{step_counts} times."
            )
        if metadata.unsmoothed_count:
            unsmoothed = format_count(metadata.unsmoothed_count, "case")
            yield f"Smoothing was disabled for {unsmoothed} without coordinates."
    if config.any_finding_weights:
        yield "An auxiliary output was trained to predict whether any finding was present."
    if manifest.covariates:
        names = join_names([covariate.name for covariate in manifest.covariates])
        yield f"Covariates ({names}) were included as additive terms, fitted within each fold."


def _describe_splits(manifest: Manifest, metadata: TrainingMetadata) -> Iterator[str]:
    if manifest.splits:
        yield f"We used {format_count(len(manifest.splits), 'predefined split')}."
    elif len(metadata.plans) == 1:
        yield "A stratified 20% sample of the patients was held out for testing."
    else:
        yield f"We used stratified {len(metadata.plans)}-fold cross-validation, grouped by patient."
    if manifest.overlapping_case_ids:
        overlap = format_count(len(manifest.overlapping_case_ids), "case")
        yield (
            "In the predefined splits, patients overlapped between the training and test sets, so "
            f"{overlap} of test patients were removed from training."
        )
    patients = manifest.patient_indices
    plans = metadata.plans
    if any(
        np.isin(patients[plan.member_validation_mask[:, 0]], patients[plan.train_mask[:, 0]]).any()
        for plan in plans
    ):
        yield "Some patients had cases in both the training and the validation set."
    fraction = np.mean(
        [plan.member_validation_mask[plan.development_mask].mean() for plan in plans]
    )
    yield f"Each head held out {fraction:.0%} of its fold's training cases for validation."


def _describe_optimization(model: TrainedModel, metadata: TrainingMetadata) -> Iterator[str]:
    config = metadata.config
    task_description = model.task.description
    loss = f"The loss was {task_description.loss}"
    if config.class_balance_exponent and model.task.estimate_kind == "probability":
        loss += (
            ", with positive cases weighted by the ratio of negatives to positives raised to the "
            f"power {config.class_balance_exponent:g}"
        )
    yield f"{loss}."
    if metadata.annotated_count:
        yield (
            f"Annotations of {format_count(metadata.annotated_count, 'case')} supervised the "
            "attention in the folds that trained on them, through an additional loss of weight "
            f"{config.annotation_loss_weight:g}."
        )
    is_trained = np.array([plan.train_mask.any(1) for plan in metadata.plans])
    # With a frozen encoder, the folds share each epoch. Fine-tuned folds are trained sequentially.
    is_finetuned = bool(model.finetuned_encoder_paths)
    case_count = int(is_trained[0].sum() if is_finetuned else is_trained.any(0).sum())
    frozen_config = config.to_warm_start_config() if is_finetuned else config
    epoch_count, batch_size = frozen_config.compute_schedule(case_count)
    step_count = epoch_count * -(-case_count // batch_size)
    learning_rate = config.compute_head_learning_rate(model.intake.feature_dim, batch_size)
    dropout = "" if config.custom_pooling else f"feature dropout {config.dropout:g}, "
    yield (
        f"The heads were trained with AdamW (learning rate {learning_rate:.2g} "
        f"after a warm-up over 5% of the steps, weight decay {config.weight_decay:g}, "
        f"{dropout}batch size {batch_size}, seed {model.seed}) for up to "
        f"{format_count(epoch_count, 'epoch')} ({format_count(step_count, 'step')})."
    )
    if len(metadata.plans) > 1 and not is_finetuned:
        yield (
            "All folds were trained on shared batches, with each head's loss restricted to its "
            "own training cases."
        )
    if metadata.subsampling:
        yield _SUBSAMPLING_DESCRIPTIONS[metadata.subsampling]
    if is_finetuned:
        finetuning_config = config.to_finetuning_config(model.intake.feature_dim)
        yield (
            "The encoder and heads were then fine-tuned jointly for up to "
            f"{finetuning_config.max_epochs} epochs (learning rates "
            f"{finetuning_config.encoder_learning_rate:.2g} and "
            f"{finetuning_config.learning_rate:.2g}, respectively, batch size "
            f"{finetuning_config.batch_size}, no weight decay on the encoder), with data "
            "augmentation."
        )
    yield (
        "A moving average of the weights was evaluated at up to five checkpoints, and in each "
        "fold we selected the checkpoint with the highest validation "
        f"{task_description.stopping_metric}."
    )

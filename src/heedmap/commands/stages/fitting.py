"""The stage of `train` from a cohort to a trained model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np

from heedmap.commands.stages.cohort import Cohort
from heedmap.commands.stages.feature_extraction import ExtractedFeatures
from heedmap.commands.stages.inputs import describe_preprocessing
from heedmap.features.bag_store import BagStore
from heedmap.io.readers.features.instances import read_extractor_name
from heedmap.layouts import LAYOUTS
from heedmap.model.trained_model import TrainedModel
from heedmap.training.batch_loader import BatchLoader
from heedmap.training.checkpoints import CheckpointManager
from heedmap.training.config import TrainingConfig
from heedmap.training.description import TrainingMetadata, describe_training
from heedmap.training.engine import TrainingEngine
from heedmap.training.finetune import AccelerateEngine, finetune_folds
from heedmap.training.fitting import FoldFitter
from heedmap.training.splits import FoldPlan, build_fold_plans


class FitResult(NamedTuple):
    """A trained model, and the state needed to validate it and to train its baselines.

    Attributes:
        stores: One store for all folds, or one per fine-tuned fold.
        adapt_config: Adapts another training configuration to this cohort.
    """

    model: TrainedModel
    fold_plans: list[FoldPlan]
    stores: list[BagStore]
    fold_fitter: FoldFitter
    loader: BatchLoader
    adapt_config: Callable[[TrainingConfig], TrainingConfig]


def fit_model(
    features: ExtractedFeatures,
    cohort: Cohort,
    requested_config: TrainingConfig,
    engine: TrainingEngine,
    checkpoints: CheckpointManager,
    run_directory: Path,
) -> FitResult:
    """Train the folds of a model that will be stored in `run_directory`."""
    manifest, bag_statistics = cohort.manifest, cohort.bag_statistics
    store = features.store
    reading_spec = features.input_spec.reading_spec
    feature_dim = bag_statistics[0].feature_dim
    geometries = [geometry for bag in bag_statistics for geometry in bag.geometry]
    adapt_config = partial(
        TrainingConfig.adapt_to_dataset,
        geometry=max(geometries, key=lambda geometry: len(geometry.step)),
        task=manifest.task,
        targets=manifest.targets,
        feature_dim=feature_dim,
        fused_volume_count=len(reading_spec.roles) if reading_spec.is_fused else 1,
    )
    config = adapt_config(requested_config)
    is_finetuning = isinstance(engine, AccelerateEngine)
    plans = build_fold_plans(
        manifest,
        fold_count=config.fold_count,
        member_count=config.member_count,
        seed=config.seed,
        has_shared_encoder=is_finetuning,
    )
    bag_lengths = np.array([bag.instance_count for bag in bag_statistics])
    method, *other_methods = {
        LAYOUTS[geometry.kind].get_subsampling_method(geometry) for geometry in geometries
    }
    should_subsample = not other_methods and config.should_subsample(method, bag_lengths)
    subsampling = method if should_subsample else None
    fitter = FoldFitter(
        manifest, config, feature_dim, engine, checkpoints, cohort.annotations_by_row
    )
    loader = BatchLoader(store, manifest.cases, bag_lengths, engine.device, subsampling=subsampling)
    fit_folds = finetune_folds if is_finetuning else FoldFitter.fit_folds
    folds, history, encoder_paths = fit_folds(fitter, loader, plans)

    input_spec = replace(
        features.input_spec,
        feature_dim=fitter.feature_dim,
        precision=mode(bag.precision for bag in bag_statistics),
        extractor=None if features.input_spec.encoder else read_extractor_name(manifest.sources[0]),
        has_patch_features=store.should_use_patches,
        covariates=manifest.covariates,
    )
    model = TrainedModel(
        manifest.task,
        input_spec,
        config.to_dict(),
        config.seed,
        folds,
        encoder_paths,
        history,
        run_directory,
    )
    unsmoothed_count = sum(
        not all(geometry.step for geometry in bag.geometry) for bag in bag_statistics
    )
    metadata = TrainingMetadata(
        config,
        plans,
        describe_preprocessing(input_spec.preprocessing, input_spec.kind),
        annotated_count=len(cohort.annotations_by_row),
        unsmoothed_count=unsmoothed_count,
        subsampling=subsampling,
    )
    methods_text = describe_training(model, manifest, metadata)
    model.card.update({"methods": methods_text, "calibrated": False})
    stores = [replace(store, finetuned_weights_path=path) for path in encoder_paths]  # type: ignore[call-arg]
    return FitResult(model, plans, stores or [store], fitter, loader, adapt_config)

"""Reading and writing the model directory, which has no patient data, and its run directory."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors.torch import load as load_tensors
from torch import nn

from heedmap.encoders.selection import attach_user_encoder, is_probe_close
from heedmap.model.covariate_model import CovariateModel
from heedmap.model.fold import Fold, build_ensemble
from heedmap.model.heatmaps import HeatmapConfig
from heedmap.model.trained_model import TrainedModel
from heedmap.nn.custom_ensemble import PoolingFactory
from heedmap.results.copying import copy_results
from heedmap.results.store import StoredResults
from heedmap.storage.keys import to_attribute_names
from heedmap.storage.layout import (
    MODEL_FILENAME,
    VERSION_FIELDS,
    find_model_directory,
    read_model_file,
)
from heedmap.storage.output_directories import OutputDirectory, open_output_directory
from heedmap.storage.schemas.base import Schema
from heedmap.storage.schemas.inputs import InputSchema
from heedmap.storage.schemas.model import ModelFile
from heedmap.tasks import deserialize_task, serialize_task
from heedmap.utils.errors import HeedmapError, translate_corruption_errors
from heedmap.utils.files import write_file

_HEADS_FILENAME = "heads.safetensors"


def write_model(model: TrainedModel, output_directory: OutputDirectory) -> None:
    directory = output_directory.staging_directory / "model"
    input_spec = model.intake
    if input_spec.encoder and input_spec.encoder.is_local:
        relative_path = os.path.relpath(
            Path(input_spec.encoder.name).resolve(),
            output_directory.final_directory.resolve() / "model",
        )
        encoder_spec = replace(input_spec.encoder, name=f"./{Path(relative_path).as_posix()}")
        input_spec = replace(input_spec, encoder=encoder_spec)
    weights = model.serialize_weights()
    write_file(directory / _HEADS_FILENAME, weights)
    destinations = list_encoder_paths(directory, len(model.finetuned_encoder_paths))
    for path, destination in zip(model.get_encoder_files(), destinations, strict=True):
        shutil.copyfile(path, destination)
    content = (
        dict(InputSchema.from_domain(input_spec)) | VERSION_FIELDS | serialize_task(model.task)
    )
    content |= {
        "thresholds": model.thresholds,
        "config": model.config,
        "pooling_probe": model.folds[0].head.compute_probe_outputs(),
        "fold_settings": model.folds,
        "fold_count": len(model.folds),
        "is_finetuned": bool(model.finetuned_encoder_paths),
        "seed": model.seed,
        "id": xxhash.xxh3_64_hexdigest(weights),
        "card": model.card,
        "history": model.history_rows,
    }
    ModelFile.from_domain(content).write(directory / MODEL_FILENAME)


def save_run(model: TrainedModel, out: str | Path, *, overwrite: bool) -> None:
    kind = "calibrated run" if model.card.get("calibrated") else "run"
    with open_output_directory(
        out, kind, overwrite=overwrite, input_paths=[model.folder]
    ) as output_directory:
        write_model(model, output_directory)
        if model.validation.exists():
            copy_results(
                StoredResults(model.validation),
                output_directory.staging_directory / "validation",
                output_directory.final_directory / "validation",
            )


def load_model(
    model: str | Path,
    *,
    encoder: Any = None,
    pooling: PoolingFactory | None = None,
    trust_remote_code: bool = False,
) -> TrainedModel:
    """Load a run directory, or its `model` subdirectory. `heedmap.load` documents the arguments."""
    directory = find_model_directory(model) or Path(model)
    stored = read_model_file(directory)
    with translate_corruption_errors(directory / MODEL_FILENAME):
        task = deserialize_task(stored)
        input_spec = InputSchema.from_domain(stored).to_domain()
        encoder_files = list_encoder_paths(directory, stored.fold_count * stored.is_finetuned)
        finetuned_paths = [path.resolve(strict=True) for path in encoder_files]
    if spec := input_spec.encoder:
        if spec.name.startswith("./"):
            spec = replace(spec, name=os.path.normpath(directory.resolve() / spec.name))
        spec = attach_user_encoder(spec, encoder, trust_remote_code=trust_remote_code)
        input_spec = replace(input_spec, encoder=spec)
    with torch.random.fork_rng(devices=[]):  # Preserves the caller's random state.
        folds = _load_folds(directory, stored, pooling)
    history = [row.to_domain() for row in stored.history]
    return TrainedModel(
        task,
        input_spec,
        dict(stored.config),
        stored.seed,
        folds,
        finetuned_paths,
        history,
        Path(model),
        stored.card,
    )


def _load_folds(directory: Path, stored: ModelFile, pooling: PoolingFactory | None) -> list[Fold]:
    path = directory / _HEADS_FILENAME
    with translate_corruption_errors(path):
        weights = path.read_bytes()
        if xxhash.xxh3_64_hexdigest(weights) != stored.id:
            raise ValueError(f"its checksum does not match the id in {MODEL_FILENAME}")
    config = dict(stored.config)
    finding_count = len(stored.findings)
    probe_outputs = stored.pooling_probe
    if bool(probe_outputs) != bool(pooling):
        remedy = (
            "In Python, pass it again: heedmap.load(MODEL, pooling=CLASS)"
            if probe_outputs
            else "Omit the pooling argument"
        )
        raise HeedmapError(f"{directory}: the model's pooling is {config['pooling']}. {remedy}.")
    folds = []
    for settings in stored.fold_settings:
        head = build_ensemble(stored.feature_dim, finding_count, config, pooling)
        fold = Fold(head, finding_count, config["any_finding_weights"]).requires_grad_(False).eval()
        fold.heatmap_config = HeatmapConfig(**_to_arrays(settings.heatmap_config))
        fold.interval_half_width = settings.interval_half_width
        if settings.covariate_model:
            fold.covariate_model = CovariateModel(**_to_arrays(settings.covariate_model))
        folds.append(fold)
    try:
        nn.ModuleList(folds).load_state_dict(to_attribute_names(load_tensors(weights)))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise HeedmapError(
            f"{directory}: the stored weights do not match the pooling. {cause}"
        ) from error
    if probe_outputs and not is_probe_close(folds[0].head.compute_probe_outputs(), probe_outputs):
        raise HeedmapError(
            f"pooling: its outputs do not match those of the {config['pooling']} used in training."
        )
    return folds


def _to_arrays(schema: Schema) -> dict[str, Any]:
    return {name: np.array(value) if isinstance(value, list) else value for name, value in schema}


def list_encoder_paths(directory: Path, encoder_count: int) -> list[Path]:
    """Return the paths of the fine-tuned encoders in a model directory."""
    return [directory.resolve() / f"encoder-{index}.safetensors" for index in range(encoder_count)]

"""A trained model in memory."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash
from safetensors.torch import save as save_tensors
from torch import nn

from heedmap.data.history import HistoryRow
from heedmap.data.specs import InputSpec
from heedmap.features.bag_store import BagStore
from heedmap.features.cached_bag_store import CachedBagStore
from heedmap.model.fold import Fold
from heedmap.model.inference import average_fold_attribute
from heedmap.storage.csv_files import read_failures
from heedmap.storage.keys import to_stored_names
from heedmap.storage.layout import (
    MODEL_FILENAME,
    RESULTS_FILENAME,
    find_model_directory,
    get_validation_directory,
    read_model_file,
    read_results_file,
)
from heedmap.storage.schemas.model import Card, HistoryRowSchema
from heedmap.storage.schemas.results import ModelIdentity
from heedmap.tasks import Task
from heedmap.utils.errors import Failure, HeedmapError


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """An ensemble of the folds of one training run.

    Attributes:
        task: The prediction task.
        intake: The input specification: the kind of input, its preprocessing and the encoder.
        config: The training settings.
        seed: The random seed of the run.
        folds: The calibrated heads of each fold.
        finetuned_encoder_paths: Each fold's encoder weights. Empty if the encoder was frozen.
        history_rows: The rows of `history`.
        folder: The directory in which the model is stored. If it was trained without `out`, this is
            a temporary directory that is deleted when Python exits.
        card: The model card, which may be empty: the validation metrics under `figures`, the
            methods paragraph under `methods`, and `notes`.
    """

    task: Task
    intake: InputSpec
    config: dict[str, Any]
    seed: int
    folds: list[Fold]
    finetuned_encoder_paths: list[Path]
    history_rows: list[HistoryRow]
    folder: Path
    card: Card = field(default_factory=Card)

    @property
    def findings(self) -> tuple[str, ...]:
        """The names of the model's outputs, in order."""
        return self.task.findings

    @property
    def exclusive(self) -> bool:
        """Whether the findings are mutually exclusive classes."""
        return self.task.is_exclusive

    @property
    def thresholds(self) -> dict[str, float]:
        """The decision threshold of each finding, averaged over the folds."""
        values = average_fold_attribute(self.folds, "threshold").tolist()
        return dict(zip(self.findings, values, strict=True))

    @property
    def history(self) -> pd.DataFrame:
        """The `loss` and validation `inner_score` of each `fold` at each validated `step`."""
        return pd.DataFrame(self.history_rows, columns=[*HistoryRowSchema.model_fields])

    @property
    def validation(self) -> Path:
        """The results directory of the out-of-fold predictions. A shared model does not have it."""
        directory = find_model_directory(self.folder) or self.folder
        path = get_validation_directory(directory)
        has_results = (path / RESULTS_FILENAME).exists()
        if has_results and read_results_file(path).model.get("id") != self._id:
            return directory / f"validation-{self._id}"  # Another run has replaced this one.
        return path

    @property
    def failed(self) -> list[Failure]:
        """The cases that were excluded from training, each with the reason."""
        return read_failures(self.validation)

    def create_stores(self, device: str | None = None, ray: str | None = None) -> list[BagStore]:
        """Create the stores that supply the model's features.

        Args:
            device: The encoder's device, or None to select one automatically.
            ray: The address of a Ray cluster to encode on, or None to encode locally.

        Returns:
            One store for all folds, or one per fold if the encoders are fine-tuned.

        Raises:
            HeedmapError: If the file of a fine-tuned encoder has been removed or replaced.
        """
        if self.intake.encoder is None:
            return [BagStore(should_use_patches=self.intake.has_patch_features)]
        frozen_store = CachedBagStore(
            self.intake.encoder,
            self.intake.preprocessing,
            device,
            ray_address=ray,
            reading_spec=self.intake.reading_spec,
        )
        finetuned_stores: list[BagStore] = [
            replace(frozen_store, finetuned_weights_path=path) for path in self.get_encoder_files()
        ]
        return finetuned_stores or [frozen_store]

    def get_encoder_files(self) -> list[Path]:
        """Return `finetuned_encoder_paths`, after checking that they still belong to this model.

        Raises:
            HeedmapError: If a file has been removed, or replaced by another run.
        """
        for path in self.finetuned_encoder_paths:
            model_file = path.with_name(MODEL_FILENAME)
            if not path.exists() or (
                model_file.exists() and read_model_file(path.parent).id != self._id
            ):
                raise HeedmapError(
                    f"{path}: this model's fine-tuned encoder has been removed or replaced. "
                    "Reload the model from its directory, or train it again."
                )
        return self.finetuned_encoder_paths

    def get_identity(self) -> ModelIdentity:
        """Return the model's name, id, encoder and pooling, as a results directory records them."""
        encoder = self.intake.encoder
        encoder_name = None
        if encoder:
            encoder_name = Path(encoder.name).name if encoder.is_local else encoder.name
        return {
            "name": self.folder.resolve().name,
            "id": self._id,
            "encoder": encoder_name,
            "pooling": self.config["pooling"],
        }

    def serialize_weights(self) -> bytes:
        """Return the weights of all folds in the safetensors format."""
        state = to_stored_names(nn.ModuleList(self.folds).state_dict())
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
        return bytes(save_tensors(tensors))

    @cached_property
    def _id(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.serialize_weights())

    def __repr__(self) -> str:
        return f"<Model {self.folder}: {self.intake.kind}, predicts {', '.join(self.findings)}>"

"""The public `Model` class and `load`."""

from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from heedmap.commands.predict import predict
from heedmap.model.pixel_model import PixelModel
from heedmap.model.serialization import load_model, save_run
from heedmap.model.trained_model import TrainedModel
from heedmap.nn.custom_ensemble import PoolingFactory
from heedmap.report.results_api import Results


class Model(TrainedModel):
    """The ensemble of all folds of one training run, as returned by `train`, `calibrate` or `load`.

    Attributes:
        task: The prediction task: its type, findings and operating points.
        intake: The kind and modality of the inputs, and how they are read, preprocessed and
            encoded.
        config: Training hyperparameters by name.
        seed: Random seed of training.
        folds: The trained folds.
        finetuned_encoder_paths: Each fold's encoder weights, or empty if the encoder was frozen.
        history_rows: Rows of `history`.
        folder: Directory of the run. Without `out`, it is deleted when Python exits.
        card: Validation metrics (`figures`), a `methods` paragraph and `notes`. It may be empty.

    Example:
        model = heedmap.train("scans", labels="labels.csv")
        results = model.predict("new-scans")
        model.save("run")
    """

    @classmethod
    def from_trained(cls, model: TrainedModel) -> Self:
        """Return a `Model` that shares the fields of `model`."""
        return cls(**{field.name: getattr(model, field.name) for field in fields(model)})

    def predict(self, cases: Any, **options: Any) -> Results:
        """Predict new cases. Equivalent to `heedmap.predict(model, cases, **options)`.

        Args:
            cases: A directory, one or more files, or a dict from case ids to arrays.
            **options: Keywords of `heedmap.predict`, such as `out` or `evidence`.

        Returns:
            A mapping from case ids to predictions.

        Raises:
            HeedmapError: If an input or option is invalid, or every case fails.
        """
        return predict(self, cases, **options)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `model/` and `validation/`, as `train` does with `out`.

        Args:
            folder: Output directory.
            overwrite: Replace an earlier run in `folder`. Default: False.

        Raises:
            HeedmapError: If `folder` is this model's directory, or holds an earlier output and
                `overwrite` is False.
        """
        save_run(self, folder, overwrite=overwrite)

    def module(self, fold: int = 0) -> PixelModel:
        """Return the encoder and the head as one torch module, which `attribute` accepts.

        Args:
            fold: Index of the fold to use if the model is fine-tuned, since each fold then has a
                separate encoder. Otherwise all folds are used. Default: 0.

        Returns:
            A module from normalized (images, 3, height, width) pixels to (images, findings) logits.

        Raises:
            HeedmapError: If the model was trained on feature files or on fused sequences.
        """
        return PixelModel(self, fold)


def load(
    model: str | Path | Model,
    *,
    encoder: Any = None,
    pooling: PoolingFactory | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a saved model.

    Args:
        model: Output directory of `train` or `calibrate`, or its `model` subdirectory. A `Model`
            is returned unchanged.
        encoder: The torch module that the model was trained with, or the new directory of its
            local encoder. The weights must be unchanged. Default: the stored encoder.
        pooling: The custom pooling class that the model was trained with, if any.
        trust_remote_code: Allow the encoder to run the code in its repository. Default: False.

    Returns:
        The model.

    Raises:
        HeedmapError: If the model's files are missing, corrupt or of a newer format, or if
            `encoder` or `pooling` is required but is missing or differs from that of training.

    Example:
        results = heedmap.load("run").predict("new-scans")
    """
    if isinstance(model, Model):
        return model
    return Model.from_trained(
        load_model(model, encoder=encoder, pooling=pooling, trust_remote_code=trust_remote_code)
    )

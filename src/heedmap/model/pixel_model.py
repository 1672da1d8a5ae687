"""A model as one torch module, from pixels to logits."""

import numpy as np
import torch
from torch import Tensor, nn

from heedmap.encoders.encoder import Encoder
from heedmap.layouts import LAYOUTS
from heedmap.model.fold import Fold
from heedmap.model.trained_model import TrainedModel
from heedmap.nn.bag_layout import BagLayout
from heedmap.nn.graphs import neighbour_pairs
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import HeedmapError


class PixelModel(nn.Module):
    """The encoder and the calibrated heads of a model, as one differentiable module.

    For a model of images, the logits are those of `predict`. For a model of volumes or slides, they
    are those of a case that consists of the one slice or tile. Shifted views and covariates are not
    used.

    Args:
        model: The trained model.
        fold: The fold to use if the model is fine-tuned, since each fold then has a separate
            encoder. Otherwise all folds are used.

    Attributes:
        size: The side length, in pixels, to which training resized every image.
        mean, std: The RGB normalization, for pixel values in [0, 1].
        findings: The names of the outputs.
        exclusive: Whether the findings are mutually exclusive classes.
        activation: "sigmoid" or "softmax", or None if the outputs are not probabilities.
        preprocessing: The preprocessing that the model expects its images to have had.

    Raises:
        HeedmapError: If the model was trained on precomputed features or fuses several sequences.
    """

    def __init__(self, model: TrainedModel, fold: int = 0) -> None:
        super().__init__()
        spec = model.intake.encoder
        if spec is None:
            raise HeedmapError(
                f"{model.folder}: expected a model with an encoder, got one that was trained on "
                "precomputed features and reads no pixels."
            )
        if model.intake.reading_spec.is_fused:
            raise HeedmapError(
                f"{model.folder}: expected a model of single images, got one that fuses "
                "several sequences."
            )
        is_finetuned = bool(model.finetuned_encoder_paths)
        weights_path = model.get_encoder_files()[fold] if is_finetuned else None
        self.encoder = Encoder.from_spec(spec, weights_path)
        self.fold = Fold.merge_folds([model.folds[fold]] if is_finetuned else model.folds)
        self.size = spec.size
        self.mean = self.encoder.backbone.mean
        self.std = self.encoder.backbone.std
        self.findings = model.findings
        self.exclusive = model.exclusive
        is_value = model.task.estimate_kind == "value"
        probability_activation = "softmax" if model.exclusive else "sigmoid"
        self.activation = None if is_value else probability_activation
        self.preprocessing = model.intake.preprocessing
        self.eval()

    def pixels(self, *images: ImageArray) -> Tensor:
        """Resize and normalize images.

        Args:
            *images: 8-bit images, to which `preprocessing` has already been applied.

        Returns:
            (images, 3, size, size) pixels on the module's device.
        """
        prepared = np.stack([self.encoder.prepare_image(image) for image in images])
        return self.encoder.normalize_images(torch.from_numpy(prepared).to(self.fold.bias.device))

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the calibrated logits.

        Args:
            pixels: Normalized images, (images, 3, height, width).

        Returns:
            (images, findings).
        """
        feature_maps = self.encoder.compute_feature_maps(pixels)
        instance_features = self.encoder.to_instance_features(feature_maps)
        features = LAYOUTS[self.encoder.spec.kind].build_head_features(instance_features)
        image_count, instance_count = features.shape[:2]
        grid = np.indices(feature_maps[-1].patch_features.shape[1:3]).reshape(2, -1)
        pairs = neighbour_pairs(grid.T[:instance_count])
        layout = BagLayout.of([instance_count] * image_count, [pairs] * image_count).to(
            pixels.device
        )
        return self.fold(features, layout).logits.mean(0)

"""A ViT classifier with its preprocessing and class names, for explaining images."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from heedmap.attribution.checkpoints import build_module, is_function_reference, load_weights
from heedmap.attribution.explanation import Explanation
from heedmap.attribution.methods import attribute_with_logits
from heedmap.data.specs import Preprocessing
from heedmap.encoders.backbone import broadcast_to_channels, match_input_channels
from heedmap.encoders.families.vit import VisionTransformer
from heedmap.encoders.hub import locate_model
from heedmap.encoders.model_calls import call_model, extract_logits, to_model_input, use_eval_mode
from heedmap.encoders.pretrained_models import load_pretrained_model
from heedmap.encoders.resize_crop import CropBox, ResizeCrop
from heedmap.utils.array_types import ImageArray
from heedmap.utils.errors import HeedmapError
from heedmap.utils.imaging import to_rgb

DEFAULT_METHOD = "libragrad"
"""The most faithful method in benchmarks/faithfulness.py."""

ClassSelection = str | int | Sequence[str | int] | None
"""One or more classes, by name or index. A string may be a comma-separated list."""


@dataclass(frozen=True)
class Classifier:
    """A module from normalized pixels to logits, with its preprocessing and labels.

    Attributes:
        mean: the normalization mean per RGB channel, for pixel values in [0, 1].
        std: the normalization standard deviation, in the same form.
        activation: "softmax", "sigmoid", or None if it is unknown.
        preprocessing: the settings with which scans must be read, including CLAHE.
    """

    module: nn.Module = field(repr=False)
    resize_crop: ResizeCrop
    mean: Sequence[float]
    std: Sequence[float]
    labels: tuple[str, ...] = field(default=(), repr=False)
    activation: str | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    # Attribution registers hooks on the module, so a server's threads must not run it concurrently.
    _lock: Lock = field(default_factory=Lock, repr=False, compare=False)

    def preprocess_image(self, image: ImageArray) -> tuple[Tensor, CropBox]:
        """Return the (1, channels, height, width) input, and the region of `image` it covers."""
        cropped, crop_box = self.resize_crop.transform_image(image)
        values = torch.from_numpy(to_rgb(cropped)) / 255
        values = (values - torch.tensor(self.mean)) / torch.tensor(self.std)
        pixels = values.permute(2, 0, 1)[None].contiguous()
        return match_input_channels(self.module, pixels), crop_box

    def explain_image(
        self, image: ImageArray, *, method: str = DEFAULT_METHOD, target: ClassSelection = None
    ) -> Explanation:
        """Explain `target`, by default the top class, in an image read with `preprocessing`."""
        pixels, crop_box = self.preprocess_image(image)
        target_indices = self.resolve_class_indices(target)
        with self._lock:
            heatmaps, logits = attribute_with_logits(self.module, pixels, method, target_indices)
        logits = logits[0].cpu()
        probabilities = logits.softmax(0) if self.activation == "softmax" else logits.sigmoid()
        return Explanation(
            image,
            crop_box,
            method,
            self.labels,
            target_indices=tuple(target_indices or [int(logits.argmax())]),
            heatmaps=heatmaps[0],
            logits=logits.numpy(),
            probabilities=probabilities.numpy() if self.activation else None,
        )

    def resolve_class_indices(self, target: ClassSelection) -> list[int] | None:
        """Return the distinct class indices that `target` selects, or None if it selects none."""
        selectors = [target] if isinstance(target, str | int) else target or []
        indices: list[int] = []
        for selector in selectors:
            if isinstance(selector, str) and not self._find_label_indices(selector):
                indices.extend(map(self._resolve_class_index, selector.split(",")))
            else:
                indices.append(self._resolve_class_index(selector))
        return list(dict.fromkeys(indices)) or None

    def _find_label_indices(self, name: str) -> list[int]:
        """Match `name` to full labels, or else to their synonyms, as in "tabby, tabby cat"."""
        query = name.strip().casefold()
        labels = [label.casefold() for label in self.labels]
        if exact_matches := [index for index, label in enumerate(labels) if label == query]:
            return exact_matches
        return [
            index for index, label in enumerate(labels) if query in map(str.strip, label.split(","))
        ]

    def _resolve_class_index(self, selector: str | int) -> int:
        matches = self._find_label_indices(selector) if isinstance(selector, str) else []
        if len(matches) > 1:
            raise HeedmapError(
                f'--target: expected "{selector}" to match one class, got the classes {matches}. '
                "Specify one index."
            )
        if matches:
            return matches[0]
        if str(selector).strip().isdecimal() and int(selector) < len(self.labels):
            return int(selector)
        examples = ", ".join(f'"{label}"' for label in self.labels[:4])
        raise HeedmapError(
            f"--target: expected a class index from 0 to {len(self.labels) - 1} or a class name "
            f'such as {examples}, got "{selector}".'
        )


def load_classifier(
    model: str | nn.Module,
    *,
    activation: str | None = None,
    weights: str | Path | None = None,
    size: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    clahe: bool = False,
    classes: Sequence[str] | None = None,
    device: torch.device | None = None,
    trust_remote_code: bool = False,
) -> Classifier:
    """Load a classifier. The keyword arguments override the values in the model's files.

    Args:
        model: a Hugging Face name, a timm name, a directory of either, a module, which is copied,
            or `module:function`. The last two have no files, so they require `size`, `mean` and
            `std`. A function also requires `weights`.
        activation: "softmax" or "sigmoid". A single logit always uses the sigmoid.
        weights: the path of a state dict.
        size: the side length, in pixels, to which the full image is resized.
        mean: the normalization mean for pixel values in [0, 1], as a scalar or per RGB channel.
        std: the normalization standard deviation, in the same form.
        classes: one name per logit.
    """
    if activation not in (None, "softmax", "sigmoid"):
        raise HeedmapError(f'--activation: expected "softmax" or "sigmoid", got "{activation}".')
    if size is not None and size < 1:
        raise HeedmapError(f"--size: expected a positive number of pixels, got {size}.")
    options = {"size": size, "mean": mean, "std": std}
    overrides = {key: value for key, value in options.items() if value is not None}
    name = model if isinstance(model, str) else type(model).__name__
    if isinstance(model, nn.Module):
        _require_options(name, options)
        classifier = _wrap_module(deepcopy(model), overrides)
    elif is_function_reference(name):
        _require_options(name, {"weights": weights} | options)
        classifier = _wrap_module(build_module(name), overrides)
    else:
        classifier = _load_from_files(name, overrides, trust_remote_code)
    if weights is not None:
        load_weights(classifier.module, Path(weights))
    classifier.module.to(device).eval()
    class_count = len(classifier.labels) or _count_classes(name, classifier)
    labels = tuple(classes or classifier.labels or map(str, range(class_count)))
    if len(labels) != class_count:
        raise HeedmapError(
            f"--classes: expected {class_count} names, one per class of {name}, got {len(labels)}."
        )
    activation = "sigmoid" if class_count == 1 else activation or classifier.activation
    preprocessing = Preprocessing(clahe=clahe)
    return replace(classifier, labels=labels, activation=activation, preprocessing=preprocessing)


def _load_from_files(name: str, overrides: dict[str, Any], trust_remote_code: bool) -> Classifier:
    model = load_pretrained_model(
        locate_model(name), overrides, is_classifier=True, trust_remote_code=trust_remote_code
    )
    backbone = VisionTransformer.from_pretrained(model)
    if not backbone:
        raise HeedmapError(
            f"{name}: expected a plain Vision Transformer, got {type(model.module).__name__}. "
            "Convolutional networks and windowed attention (Swin) cannot be explained. "
            "Choose a ViT."
        )
    if overrides.get("size", 0) % backbone.patch_size:
        raise HeedmapError(
            f"--size: expected a multiple of {backbone.patch_size} pixels for {name}, "
            f"got {overrides['size']}."
        )
    return Classifier(
        model.module, model.resize_crop, backbone.mean, backbone.std, model.labels, model.activation
    )


def _require_options(name: str, options: dict[str, Any]) -> None:
    missing_options = [f"--{key}" for key, value in options.items() if value is None]
    if missing_options:
        raise HeedmapError(
            f"{name}: add {', '.join(missing_options)}, with the values used in training. "
            "Incorrect values produce an incorrect heatmap, so there are no defaults. "
            "Also add --clahe if the model was trained with it."
        )


def _wrap_module(module: nn.Module, overrides: dict[str, Any]) -> Classifier:
    mean = broadcast_to_channels(overrides["mean"], "mean")
    std = broadcast_to_channels(overrides["std"], "std")
    resize_crop = ResizeCrop.from_square_size(overrides["size"])
    return Classifier(module, resize_crop, mean, std)


def _count_classes(name: str, classifier: Classifier) -> int:
    module = classifier.module
    pixels = match_input_channels(module, torch.zeros(1, 3, *classifier.resize_crop.crop_size))
    try:
        with use_eval_mode(module):
            return extract_logits(call_model(module, to_model_input(module, pixels))).shape[1]
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise HeedmapError(
            f"{name}: the forward pass failed on an input of shape {tuple(pixels.shape)}: {error}\n"
            "Check --size."
        ) from error

"""Calls a model from any library without permanently changing its state."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from heedmap.utils.errors import HeedmapError

_LOGIT_KEYS = ("logits", "logits_per_image")
_OUTPUT_KEYS = (*_LOGIT_KEYS, "image_embeds", "pooler_output", "last_hidden_state")


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Run in eval mode without gradients, then restore each submodule's training flag."""
    training_modules = [module for module in model.modules() if module.training]
    try:
        for module in training_modules:
            module.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True


def to_model_input(model: nn.Module, pixels: Tensor) -> Tensor:
    """Move `pixels` to the model's device, and cast them if all its weights have one dtype."""
    if not isinstance(pixels, Tensor) or pixels.ndim != 4 or not len(pixels):
        actual = tuple(pixels.shape) if isinstance(pixels, Tensor) else type(pixels).__name__
        raise HeedmapError(
            f"pixels: expected a non-empty (images, channels, height, width) tensor, got {actual}."
        )
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    pixels = pixels.detach().to(weights[0].device if weights else pixels.device)
    dtypes = {weight.dtype for weight in weights}
    can_cast = len(dtypes) == 1 and pixels.is_floating_point()
    return pixels.to(dtypes.pop()) if can_cast else pixels


def call_model(model: nn.Module, pixels: Tensor) -> Any:
    """Call `model`, with `interpolate_pos_encoding` if it needs that for other input sizes."""
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        return model(pixels, interpolate_pos_encoding=True)
    return model(pixels)


def extract_logits(output: Any, *, has_class_token: bool = True) -> Tensor:
    """Return the (images, classes) logits in a model's `output`, or else its pooled features.

    Args:
        has_class_token: whether to pool a token sequence by its first token instead of its mean.
    """
    if isinstance(output, Mapping):
        output = next((output[key] for key in _OUTPUT_KEYS if output.get(key) is not None), None)
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor) or not 1 <= output.ndim <= 3:
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise HeedmapError(
            f"model: expected (images, classes) logits, got {actual}. The model must return them "
            'as a tensor, as the first element of a tuple, or under the key "logits".'
        )
    if output.ndim == 3:
        return output[:, 0] if has_class_token else output.mean(1)
    return output.reshape(len(output), -1)


def has_class_logits(output: Any) -> bool:
    """Return whether the keys or the shape of a model's `output` are consistent with logits."""
    if isinstance(output, Mapping):
        return any(output.get(key) is not None for key in _LOGIT_KEYS)
    return get_first_tensor(output).ndim < 3


def get_first_tensor(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output

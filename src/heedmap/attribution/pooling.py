"""Infers the weights with which a model's head pools its tokens.

The head is differentiated with respect to each block's output, with straight-through gradients for
all token-wise operations and with the pooling weights held constant. A token's gradient is then
only its pooling weight: 1 for a class token, 1/N for each patch of a mean, or its weight in
attention pooling.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from heedmap.attribution.function_modes import (
    SOFTMAX_FUNCTIONS,
    FunctionInterceptor,
    KeywordArguments,
    PositionalArguments,
    get_softmax_axis,
)
from heedmap.attribution.traces import ForwardTrace
from heedmap.encoders.model_calls import get_first_tensor
from heedmap.utils.errors import HeedmapError

_ACTIVATION_NAMES = ("gelu", "relu", "silu", "tanh", "sigmoid")
_TOKENWISE_FUNCTIONS = frozenset(
    getattr(namespace, name)
    for name in ("linear", "layer_norm", "rms_norm", "normalize", "detach", *_ACTIVATION_NAMES)
    for namespace in (functional, torch, Tensor)
    if hasattr(namespace, name)
)


def compute_pooling_weights(trace: ForwardTrace, targets: Tensor | None) -> Tensor:
    """Return (blocks, images, targets, tokens) weights that sum to 1 over blocks and tokens.

    Args:
        targets: (images, targets) class indices, or None for one set of weights for all classes.
    """
    with torch.enable_grad():
        outputs = [
            get_first_tensor(output).detach().requires_grad_() for output in trace.block_outputs
        ]
        logits = trace.replay_head(outputs, _StraightThroughInterceptor(trace))
        scores = logits.mean(1, keepdim=True) if targets is None else logits.gather(1, targets)
        # The factor cancels the mean over classes, whose gradient would underflow in float16.
        columns = (scores * logits.shape[1]).unbind(1)
    weights = torch.stack([_compute_gradient_norms(column, outputs) for column in columns], dim=2)
    return weights / weights.sum((0, 3), keepdim=True).clamp_min(torch.finfo(weights.dtype).tiny)


def compute_gradients(scores: Tensor, inputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Return the gradient of (images,) `scores` for each input, or None for an unused input."""
    if not scores.requires_grad:
        raise HeedmapError(
            "model: its output is not differentiable with respect to its tokens. "
            "Remove detach(), inference_mode() and NumPy conversions from its forward()."
        )
    ones = torch.ones_like(scores)
    return torch.autograd.grad(scores, inputs, ones, retain_graph=True, allow_unused=True)


def _compute_gradient_norms(scores: Tensor, block_outputs: list[Tensor]) -> Tensor:
    """Return the L1 norm of each token's gradient, as (blocks, images, tokens)."""
    first_output = block_outputs[0]
    norms = torch.zeros(len(block_outputs), *first_output.shape[:2], device=first_output.device)
    for block_index, gradient in enumerate(compute_gradients(scores, block_outputs)):
        if gradient is not None:
            norms[block_index] = gradient.float().abs().sum(2)
    return norms


class _StraightThroughInterceptor(FunctionInterceptor):
    def __init__(self, trace: ForwardTrace) -> None:
        super().__init__(requires_grad=True)
        self._token_counts = trace.token_count, trace.patch_count

    def call_function(
        self, function: Callable[..., Any], args: PositionalArguments, kwargs: KeywordArguments
    ) -> Any:
        if not (args and isinstance(args[0], Tensor)):
            return function(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return function(args[0].detach(), args[1].detach(), *args[2:], **kwargs)
        is_softmax = function in SOFTMAX_FUNCTIONS
        if not args[0].requires_grad or not (function in _TOKENWISE_FUNCTIONS or is_softmax):
            return function(*args, **kwargs)
        result = function(args[0].detach().clone(), *args[1:], **kwargs)
        if is_softmax and result.shape[get_softmax_axis(args, kwargs)] in self._token_counts:
            return result  # Attention pooling weights are constants.
        return _StraightThrough.apply(args[0], result, function is functional.linear)


class _StraightThrough(torch.autograd.Function):
    """Returns `result`, and passes its gradient to `inputs` as is, or averaged over features."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, result: Tensor, is_linear_layer: bool) -> Tensor:
        ctx.input_shape = inputs.shape
        ctx.is_linear_layer = is_linear_layer
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = gradients
        if ctx.is_linear_layer:
            gradient = gradient.abs().mean(-1, keepdim=True).expand(ctx.input_shape)
        return gradient, None, None

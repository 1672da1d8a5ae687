"""FullGrad+ on LibraGrad's balanced gradients (Mehri et al. 2025).

Where a transformer multiplies two input-dependent factors, standard gradients count the product
twice, and through a normalization they do not count it at all. With attention weights, activation
gates and normalization denominators held constant, input × gradient sums to the logit again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedmap.attribution.function_modes import (
    SOFTMAX_FUNCTIONS,
    KeywordArguments,
    PositionalArguments,
)
from heedmap.attribution.pooling import compute_gradients
from heedmap.attribution.traces import ForwardTrace
from heedmap.attribution.tracing import TraceRecorder

_GATED_ACTIVATIONS = frozenset({functional.gelu, functional.silu})
_GATE_FUNCTIONS = SOFTMAX_FUNCTIONS | {
    getattr(namespace, name)
    for name in ("sigmoid", "tanh", "rsqrt")
    for namespace in (torch, Tensor)
}
_PRODUCT_FUNCTIONS = frozenset({torch.mul, Tensor.mul, Tensor.__mul__})
_BIAS_POSITION_BY_FUNCTION = {functional.linear: 2, functional.layer_norm: 3}
_NEGATIVE_SLOPE = 0.01
"""The factor for negative relevance, which keeps its ranking but is invisible in a heatmap."""


class LibraGradRecorder(TraceRecorder):
    """Runs a model with unchanged outputs and balanced gradients.

    Each block's input and each bias is scaled by 1 + `_perturbation`, which is 0 for every token.
    The gradient of that tensor is then the sum of all their input × gradient terms: FullGrad+.
    """

    _perturbation: Tensor

    def __init__(self, model: nn.Module, pixels: Tensor) -> None:
        super().__init__(model, pixels, None)

    def compute_relevance(self, trace: ForwardTrace, targets: Tensor) -> Tensor:
        """Return the (images, targets, tokens) relevance for (images, targets) class indices."""
        with torch.enable_grad():
            target_logits = trace.extract_logits(trace.model_output).gather(1, targets).unbind(1)
        relevances = []
        for logits in target_logits:
            (gradient,) = compute_gradients(logits, [self._perturbation])
            relevances.append(
                torch.zeros_like(self._perturbation) if gradient is None else gradient
            )
        return functional.leaky_relu(torch.cat(relevances, dim=2).mT, _NEGATIVE_SLOPE)

    def transform_block_input(self, tokens: Tensor) -> Tensor:
        if not self.trace.blocks:
            zeros = torch.zeros(*tokens.shape[:2], 1, device=tokens.device)
            self._perturbation = zeros.requires_grad_()
        if tokens.shape[:-1] != self._perturbation.shape[:2]:
            return tokens  # A hierarchical model, which is rejected when this block returns.
        return self._add_perturbation(tokens, tokens)

    def call_function(
        self, function: Callable[..., Any], args: PositionalArguments, kwargs: KeywordArguments
    ) -> Any:
        if function is functional.scaled_dot_product_attention and len(args) > 1:
            args = (args[0].detach(), args[1].detach(), *args[2:])
        inputs = args[0] if args else kwargs.get("input")
        if not (isinstance(inputs, Tensor) and inputs.requires_grad):
            return super().call_function(function, args, kwargs)
        if function in _GATED_ACTIVATIONS:
            result = function(inputs.detach().clone(), *args[1:], **kwargs)
            gate = (result / inputs.detach()).nan_to_num(0.5)
            return _replace_gradient(result, inputs * gate)
        result = super().call_function(function, args, kwargs)
        if function in (functional.layer_norm, functional.rms_norm):
            result = _replace_gradient(result, _apply_linearized_norm(function, *args, **kwargs))
        if not self.is_inside_block:
            return result
        if function in _GATE_FUNCTIONS:
            return result.detach()
        if function in _PRODUCT_FUNCTIONS and getattr(args[-1], "requires_grad", False):
            return _replace_gradient(result, result / 2)
        bias_position = _BIAS_POSITION_BY_FUNCTION.get(function)
        if bias_position and result.ndim == 3:
            bias = args[bias_position] if len(args) > bias_position else kwargs.get("bias")
            batch_first = self._transpose_tokens(result)
            if bias is not None and batch_first.shape[:2] == self._perturbation.shape[:2]:
                return self._transpose_tokens(self._add_perturbation(batch_first, bias))
        return result

    def _transpose_tokens(self, tokens: Tensor) -> Tensor:
        """Convert to or from batch-first order, which multi-head attention already uses."""
        if self.is_in_multi_head_attention:
            return tokens
        return self.trace.transpose_if_sequence_first(tokens)

    def _add_perturbation(self, result: Tensor, term: Tensor) -> Tensor:
        return result + (self._perturbation * term.detach()).to(result.dtype)


def _replace_gradient(result: Tensor, surrogate: Tensor) -> Tensor:
    """Return a tensor with the values of `result` and the gradient of `surrogate`."""
    return result.detach() + (surrogate - surrogate.detach()).to(result.dtype)


def _apply_linearized_norm(
    function: Callable[..., Any], values: Tensor, shape: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Apply a layer norm or RMS norm with a constant denominator, and without its bias."""
    is_layer_norm = function is functional.layer_norm
    parameter_names = ("weight", "bias", "eps") if is_layer_norm else ("weight", "eps")
    arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
    axes = tuple(range(-len(shape), 0))
    values = values.float()
    if is_layer_norm:
        values = values - values.mean(axes, keepdim=True)
    mean_square = values.detach().square().mean(axes, keepdim=True)
    scale = (mean_square + (arguments.get("eps") or 1e-5)).rsqrt()
    weight = arguments.get("weight")
    return values * (scale if weight is None else scale * weight)

"""Intercepts the torch functions that a model calls, without modifying the model."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

SOFTMAX_FUNCTIONS = frozenset({functional.softmax, torch.softmax, Tensor.softmax})
_MULTI_HEAD_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
_UNSUPPORTED_MULTI_HEAD_ARGUMENTS = (
    "bias_k",
    "key_padding_mask",
    "attn_mask",
    "static_k",
    "static_v",
    "q_proj_weight",
)

PositionalArguments = tuple[Any, ...]
KeywordArguments = dict[str, Any]


class FunctionInterceptor(TorchFunctionMode):
    """Routes every torch function through `call_function`, also within `nn.MultiheadAttention`.

    With `requires_grad`, activations are differentiable even where the model disables gradients,
    and the weights are constants, which halves the memory of the autograd graph.
    """

    def __init__(self, *, requires_grad: bool) -> None:
        super().__init__()
        self.requires_grad = requires_grad
        self.is_in_multi_head_attention = False

    def call_function(
        self, function: Callable[..., Any], args: PositionalArguments, kwargs: KeywordArguments
    ) -> Any:
        return function(*args, **kwargs)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: PositionalArguments = (),
        kwargs: KeywordArguments | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            self.is_in_multi_head_attention = True
            arguments = _MULTI_HEAD_SIGNATURE.bind(*args, **kwargs).arguments
            result = self._run_multi_head_attention(func, arguments)
            self.is_in_multi_head_attention = False
            return result
        if not self.requires_grad:
            return self.call_function(func, args, kwargs)
        with torch.enable_grad():
            detached_kwargs = {name: _detach_constant(value) for name, value in kwargs.items()}
            return self.call_function(func, tuple(map(_detach_constant, args)), detached_kwargs)

    def _run_multi_head_attention(
        self, function: Callable[..., Any], arguments: KeywordArguments
    ) -> Any:
        """Decompose `function`, since a mode is disabled within the function that it handles."""
        has_unsupported_arguments = arguments["add_zero_attn"] or any(
            arguments.get(name) is not None for name in _UNSUPPORTED_MULTI_HEAD_ARGUMENTS
        )
        if has_unsupported_arguments or arguments["query"].ndim != 3:
            return function(**arguments)
        weights = function(**arguments)[1] if arguments.get("need_weights", True) else None
        with self:
            bias = arguments["in_proj_bias"]
            projections = zip(
                (arguments[name].transpose(0, 1) for name in ("query", "key", "value")),
                arguments["in_proj_weight"].chunk(3),
                (None,) * 3 if bias is None else bias.chunk(3),
                strict=True,
            )
            # From (images, tokens, feature_dim) to (images, heads, tokens, head_dim), and back.
            head_shape = (arguments["num_heads"], -1)
            query, key, value = (
                functional.linear(*projection).unflatten(2, head_shape).transpose(1, 2)
                for projection in projections
            )
            output = functional.scaled_dot_product_attention(query, key, value)
            output = functional.linear(
                output.transpose(1, 2).flatten(2),
                arguments["out_proj_weight"],
                arguments["out_proj_bias"],
            )
            return output.transpose(0, 1), weights


def get_softmax_axis(args: PositionalArguments, kwargs: KeywordArguments) -> int:
    """Return the non-negative `dim` of a softmax call."""
    axis = args[1] if len(args) > 1 else kwargs.get("dim")
    return int(-1 if axis is None else axis) % args[0].ndim


def _detach_constant(value: Any) -> Any:
    """Detach a parameter or an inference tensor, and return any other `value` unchanged."""
    if isinstance(value, Tensor) and value.is_inference():
        return value.detach().clone()  # Autograd cannot save inference tensors for backward.
    return value.detach() if isinstance(value, nn.Parameter) else value

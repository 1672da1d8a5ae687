"""Runs one forward pass, and records each block's attention and output."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedmap.attribution.attention import Attention, EagerAttention, FusedAttention
from heedmap.attribution.function_modes import (
    SOFTMAX_FUNCTIONS,
    FunctionInterceptor,
    KeywordArguments,
    PositionalArguments,
    get_softmax_axis,
)
from heedmap.attribution.rollout import (
    PatchGrid,
    disable_grad_and_autocast,
    discard_low_attention,
    fuse_heads,
)
from heedmap.attribution.token_order import (
    DroppedPatchesError,
    find_patch_token_indices,
    has_moved_tokens,
)
from heedmap.attribution.traces import ForwardTrace, replace_tokens
from heedmap.encoders.blocks import find_block_stacks
from heedmap.encoders.model_calls import call_model, get_first_tensor
from heedmap.utils import limits
from heedmap.utils.errors import HeedmapError

_MAX_PREFIX_TOKENS = 20


class AttentionUnavailableError(HeedmapError):
    """The model has no attention, or computes it in a kernel that cannot be intercepted."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(
            f"{type(model).__name__} has no usable attention: expected a list of transformer "
            "blocks that call torch's softmax or scaled_dot_product_attention. Load a ViT with "
            'attn_implementation="sdpa". Convolutional networks have no attention.'
        )


class RolloutOptions(NamedTuple):
    """The settings with which rollout reduces a block's attention to one matrix."""

    head_fusion: str
    discard_ratio: float


def infer_patch_grid(token_count: int, pixels: Tensor) -> PatchGrid:
    """Return the largest grid with the aspect ratio of `pixels`. Other tokens are prefix tokens."""
    height, width = pixels.shape[-2:]
    divisor = math.gcd(height, width)
    unit_rows, unit_columns = height // divisor, width // divisor
    scale = math.isqrt(token_count // (unit_rows * unit_columns))
    if not scale or token_count - unit_rows * unit_columns * scale**2 > _MAX_PREFIX_TOKENS:
        raise HeedmapError(
            f"cannot infer a patch grid from {token_count} tokens and an input of {height} × "
            f"{width} pixels. Call compute_attention_rollout with grid and prefix_tokens."
        )
    return unit_rows * scale, unit_columns * scale


def _is_sequence_first(block: nn.Module, tokens: Tensor, image_count: int) -> bool:
    """Infer the axis order from the shape or, if it is ambiguous, from `batch_first`."""
    if tokens.ndim != 3 or tokens.shape[1] != image_count:
        return False
    layers = (module for module in block.modules() if isinstance(module, nn.MultiheadAttention))
    return len(tokens) != image_count or any(not layer.batch_first for layer in layers)


class TraceRecorder(FunctionInterceptor):
    """Records the first stack of blocks that runs after the patch embedding.

    If `rollout_options` is None, attention is recorded in a differentiable form.
    """

    def __init__(
        self, model: nn.Module, pixels: Tensor, rollout_options: RolloutOptions | None
    ) -> None:
        super().__init__(requires_grad=True)  # Until the first block, to find the token order.
        self.trace = ForwardTrace(model, pixels)
        self._rollout_options = rollout_options
        self._has_convolution = any(isinstance(module, nn.Conv2d) for module in model.modules())
        # The output size of the last convolution outside a block, until a stack consumes it.
        self._embedding_grid: PatchGrid | None = None
        self._traced_stack_index: int | None = None
        # The patch embedding or the pixels, and the first block's input as a function of them.
        self._patches: Tensor | None = None
        self._first_tokens: Tensor | None = None
        self.is_inside_block = False

    def record_trace(self) -> ForwardTrace:
        """Run the model once."""
        model, pixels = self.trace.model, self.trace.pixels
        stacks = find_block_stacks(model)
        if not stacks:
            raise AttentionUnavailableError(model)
        with ExitStack() as hooks:
            for stack_index, stack in enumerate(stacks):
                pre_hook = partial(self._handle_block_input, stack_index)
                for block in stack.values():
                    hooks.enter_context(block.register_forward_pre_hook(pre_hook, with_kwargs=True))
                    hooks.enter_context(
                        block.register_forward_hook(self._handle_block_output, prepend=True)
                    )
            with self:
                if not self._has_convolution and pixels.is_floating_point():
                    pixels = self._track_patches(pixels)
                self.trace.model_output = call_model(model, pixels)
        if not self.trace.blocks:
            raise AttentionUnavailableError(model)
        if self._patches is not None and self._first_tokens is not None:
            self.trace.patch_token_indices = find_patch_token_indices(
                model, self._patches, self._first_tokens, self.trace.grid
            )
        self._patches = self._first_tokens = None
        return self.trace

    def transform_block_input(self, tokens: Tensor) -> Tensor:
        """Return the replacement for a block's (images, tokens, feature_dim) input."""
        return tokens

    def _handle_block_input(
        self,
        stack_index: int,
        block: nn.Module,
        args: PositionalArguments,
        kwargs: KeywordArguments,
    ) -> tuple[PositionalArguments, KeywordArguments]:
        tokens = args[0] if args else next(iter(kwargs.values()))
        trace = self.trace
        if self._traced_stack_index is None and (self._embedding_grid or not self._has_convolution):
            self._traced_stack_index = stack_index
            trace.is_sequence_first = _is_sequence_first(block, tokens, len(trace.pixels))
            self._record_token_layout(trace.transpose_if_sequence_first(tokens))
            tokens = tokens.detach().clone()
            self.requires_grad = self._rollout_options is None
        elif self._embedding_grid or block in trace.blocks:
            raise HeedmapError(
                "model: expected one pass through one plain ViT, got several ViTs, one that runs "
                "several times, or a hierarchical one with windowed attention. "
                "Explain one plain ViT at a time."
            )
        self.is_inside_block = stack_index == self._traced_stack_index
        if self.is_inside_block:
            batch_first = trace.transpose_if_sequence_first(tokens)
            self._check_token_order(batch_first)
            tokens = trace.transpose_if_sequence_first(self.transform_block_input(batch_first))
        if args:
            return (tokens, *args[1:]), kwargs
        return args, kwargs | {next(iter(kwargs)): tokens}

    def _handle_block_output(self, block: nn.Module, _: PositionalArguments, output: Any) -> None:
        if not self.is_inside_block:
            return
        self.is_inside_block = False
        trace = self.trace
        tokens = trace.transpose_if_sequence_first(get_first_tensor(output))
        trace.blocks.append(block)
        trace.block_outputs.append(replace_tokens(output, tokens))
        if len(trace.attentions) < len(trace.blocks):
            raise AttentionUnavailableError(trace.model)
        if len(trace.attentions) > len(trace.blocks) or tokens.shape[:-1] != self._batch_shape:
            raise self._create_local_attention_error()

    def call_function(
        self, function: Callable[..., Any], args: PositionalArguments, kwargs: KeywordArguments
    ) -> Any:
        if self.is_inside_block and function is functional.scaled_dot_product_attention:
            return self._record_fused_attention(args, kwargs)
        result = function(*args, **kwargs)
        if not self.is_inside_block and function is torch.conv2d:
            self._embedding_grid = result.shape[-2], result.shape[-1]
            if self._traced_stack_index is None:
                return self._track_patches(result)
        is_softmax = self.is_inside_block and function in SOFTMAX_FUNCTIONS
        if is_softmax and get_softmax_axis(args, kwargs) == result.ndim - 1 >= 2:
            self._record_eager_attention(result)
        return result

    @property
    def _batch_shape(self) -> tuple[int, int]:
        return len(self.trace.pixels), self.trace.token_count

    def _track_patches(self, patches: Tensor) -> Tensor:
        """Make `patches` a leaf of the autograd graph, and return a copy that may be modified."""
        with torch.enable_grad():
            self._patches = patches.detach().requires_grad_()
            return self._patches.clone()

    def _check_token_order(self, tokens: Tensor) -> None:
        outputs = self.trace.block_outputs
        if outputs and has_moved_tokens(get_first_tensor(outputs[-1]), tokens):
            raise HeedmapError(
                f"{type(self.trace.model).__name__}: expected the same token order in every block, "
                f"got another order in block {len(outputs) + 1}. Disable its shuffling."
            )

    def _record_token_layout(self, embeddings: Tensor) -> None:
        if embeddings.ndim != 3:
            raise self._create_local_attention_error()
        token_count = self.trace.token_count = embeddings.shape[1]
        if token_count > limits.MAX_TOKENS:
            raise HeedmapError(
                f"pixels: expected at most {limits.MAX_TOKENS:,} tokens, "
                f"got {token_count:,} tokens. Use a smaller input size."
            )
        self.trace.grid = self._embedding_grid or infer_patch_grid(token_count, self.trace.pixels)
        self._embedding_grid = None
        self._first_tokens = embeddings
        if token_count < self.trace.patch_count:
            raise DroppedPatchesError(self.trace.model)
        if token_count - self.trace.patch_count > _MAX_PREFIX_TOKENS:
            raise self._create_local_attention_error()

    def _record_fused_attention(
        self, args: PositionalArguments, kwargs: KeywordArguments
    ) -> Tensor:
        """Record a call of `scaled_dot_product_attention`, and return its output."""
        if kwargs.get("is_causal") or kwargs.get("enable_gqa"):
            raise self._create_local_attention_error()
        attention = FusedAttention(*args, **kwargs)
        self._check_attention_shape(attention)
        options = self._rollout_options
        if options is None:
            attention.gradient_input = functional.scaled_dot_product_attention(*args, **kwargs)
            self.trace.attentions.append(attention)
            return attention.gradient_input.requires_grad_()
        with disable_grad_and_autocast(self.trace.pixels.device):
            output, fused = attention.compute_output_and_fused_weights(options.head_fusion)
        self.trace.attentions.append(discard_low_attention(fused, options.discard_ratio))
        return output

    def _record_eager_attention(self, weights: Tensor) -> None:
        attention = EagerAttention(weights, len(self.trace.pixels))
        self._check_attention_shape(attention)
        options = self._rollout_options
        if options is None:
            weights.requires_grad_()
            self.trace.attentions.append(attention)
            return
        with disable_grad_and_autocast(weights.device):
            fused = fuse_heads(weights.reshape(attention.shape), options.head_fusion)
        self.trace.attentions.append(discard_low_attention(fused, options.discard_ratio))

    def _check_attention_shape(self, attention: Attention) -> None:
        image_count, token_count = self._batch_shape
        if (attention.shape[0], *attention.shape[2:]) != (image_count, token_count, token_count):
            raise self._create_local_attention_error()

    def _create_local_attention_error(self) -> HeedmapError:
        return HeedmapError(
            f"{type(self.trace.model).__name__}: expected global attention, in which every patch "
            "attends to every other. Windowed attention (Swin) and hierarchical models cannot be "
            "explained: use a plain ViT."
        )

"""The record of one forward pass, and the replay of the model's head on it."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from heedmap.attribution.function_modes import FunctionInterceptor
from heedmap.attribution.rollout import PatchGrid
from heedmap.encoders.model_calls import call_model, extract_logits, get_first_tensor
from heedmap.utils.errors import HeedmapError

_REPLAY_TOLERANCE = 0.01
"""A fraction of the largest logit, which allows for rounding in bfloat16."""


@dataclass
class ForwardTrace:
    """The record of one forward pass. Its lists have one element per block, in execution order.

    Attributes:
        attentions: each block's `Attention` or, for rollout, its fused (images, tokens, tokens).
        block_outputs: each block's return value, with the tokens in batch-first order.
        model_output: the model's return value.
        is_sequence_first: whether the model's blocks use (tokens, images, feature_dim) order.
        patch_token_indices: the (images, patches) index of each patch's token, or None if the
            patches are the last tokens, in row-major order.
    """

    model: nn.Module
    pixels: Tensor
    grid: PatchGrid = (0, 0)
    token_count: int = 0
    blocks: list[nn.Module] = field(default_factory=list)
    attentions: list[Any] = field(default_factory=list)
    block_outputs: list[Any] = field(default_factory=list)
    model_output: Any = None
    is_sequence_first: bool = False
    patch_token_indices: Tensor | None = None

    @property
    def patch_count(self) -> int:
        return self.grid[0] * self.grid[1]

    def select_patch_scores(self, scores: Tensor) -> Tensor:
        """Convert (images, targets, tokens) to (images, targets, patches) in row-major order."""
        if self.patch_token_indices is None:
            return scores[..., -self.patch_count :]
        return scores.take_along_dim(self.patch_token_indices[:, None], dim=2)

    def transpose_if_sequence_first(self, tokens: Tensor) -> Tensor:
        """Convert `tokens` from batch-first order to the model's order, or the reverse."""
        return tokens.transpose(0, 1) if self.is_sequence_first else tokens

    def extract_logits(self, output: Any) -> Tensor:
        """Return the (images, classes) logits in an `output` of the model."""
        logits = extract_logits(output, has_class_token=self.token_count > self.patch_count)
        if len(logits) != len(self.pixels):
            raise HeedmapError(
                f"model: expected {len(self.pixels)} rows of logits, one per image, "
                f"got {len(logits)}."
            )
        return logits

    def replay_head(self, block_tokens: list[Tensor], interceptor: FunctionInterceptor) -> Tensor:
        """Return the logits with `block_tokens` as the blocks' outputs, without running a block.

        The model's `forward` and hooks run, so this supports a head that reads any of the blocks.
        """
        with ExitStack() as cleanup:
            for block, output, tokens in zip(
                self.blocks, self.block_outputs, block_tokens, strict=True
            ):
                stub_output = replace_tokens(output, self.transpose_if_sequence_first(tokens))
                _patch_forward(block, stub_output, cleanup)
            with interceptor:
                return self.extract_logits(call_model(self.model, self.pixels))

    def check_replay(self) -> None:
        """Reject a head that depends on a token order that changes with each forward pass."""
        if self.patch_token_indices is None:
            return
        block_tokens = [get_first_tensor(output) for output in self.block_outputs]
        actual = self.replay_head(block_tokens, FunctionInterceptor(requires_grad=False))
        expected = self.extract_logits(self.model_output)
        if (actual - expected).abs().max() > _REPLAY_TOLERANCE * expected.abs().max():
            raise HeedmapError(
                f"{type(self.model).__name__}: expected the same token order in every forward "
                "pass, got a random order on which the output depends. "
                'Disable its shuffling, or use method="libragrad".'
            )


def replace_tokens(output: Any, tokens: Tensor) -> Any:
    """Return a block's `output`, a tensor or a tuple, with `tokens` as its first tensor."""
    return tokens if isinstance(output, Tensor) else (tokens, *output[1:])


def _patch_forward(block: nn.Module, output: Any, cleanup: ExitStack) -> None:
    """Make `block.forward` return `output` until `cleanup` exits."""
    attributes = vars(block)
    if "forward" in attributes:  # Accelerate sets `forward` on the instance.
        cleanup.callback(attributes.__setitem__, "forward", attributes["forward"])
    else:
        cleanup.callback(attributes.pop, "forward")
    attributes["forward"] = lambda *_, **__: output

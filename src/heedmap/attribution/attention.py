"""One block's attention, read in chunks so that (heads, tokens, tokens) is never materialized."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from heedmap.attribution.rollout import fuse_heads

AttentionChunk = tuple[slice, slice]
"""A slice of the image axis and a slice of the query axis."""

# Elements per chunk. A CPU is fastest when a chunk fits its cache, a GPU with few kernel launches.
_CPU_CHUNK_SIZE = 2**19
_GPU_CHUNK_SIZE = 2**26
_HEAD_REDUCERS: dict[str, Any] = {"mean": torch.add, "max": torch.maximum, "min": torch.minimum}


class Attention(Protocol):
    """Attention weights.

    Attributes:
        gradient_input: the tensor in the model's graph whose gradient `compute_gradient` needs.
        shape: (images, heads, queries, keys).
    """

    gradient_input: Tensor
    shape: tuple[int, ...]

    def compute_weights(self, chunk: AttentionChunk) -> Tensor:
        """Return a chunk of the weights, in float32."""

    def compute_gradient(self, input_gradient: Tensor, chunk: AttentionChunk) -> Tensor:
        """Return a chunk of a score's gradient with respect to the weights, in float32.

        Args:
            input_gradient: the score's gradient with respect to `gradient_input`.
        """


class EagerAttention:
    """The output of a softmax, in which the image and head axes may be merged."""

    def __init__(self, weights: Tensor, image_count: int) -> None:
        self.gradient_input = weights
        self.shape = tuple(weights.shape)
        if weights.ndim == 3 and len(weights) % image_count == 0:
            self.shape = (image_count, len(weights) // image_count, *weights.shape[1:])

    def compute_weights(self, chunk: AttentionChunk) -> Tensor:
        return _get_chunk(self.gradient_input.reshape(self.shape), chunk)

    def compute_gradient(self, input_gradient: Tensor, chunk: AttentionChunk) -> Tensor:
        return _get_chunk(input_gradient.reshape(self.shape), chunk)


class FusedAttention:
    """A call of `scaled_dot_product_attention`, whose weights A are recomputed from Q and K.

    Its output is O = AV, so the gradient with respect to A is that with respect to O, times Vᵀ.
    """

    gradient_input: Tensor

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *_: Any,
        scale: float | None = None,
        **__: Any,
    ) -> None:
        self.shape = (*query.shape[:-1], key.shape[-2])
        self._query, self._key, self._value = query, key, value
        self._mask = attn_mask
        self._scale = query.shape[-1] ** -0.5 if scale is None else scale

    def compute_weights(self, chunk: AttentionChunk, head_slice: slice = slice(None)) -> Tensor:
        image_slice, _ = chunk
        query = _get_chunk(self._query[:, head_slice], chunk) * self._scale
        logits = query @ self._key[image_slice, head_slice].float().mT
        if self._mask is not None:
            mask = _get_chunk(self._mask.expand(self.shape)[:, head_slice], chunk)
            logits += mask.log() if self._mask.dtype == torch.bool else mask
        return torch.softmax(logits, 3, out=logits)

    def compute_gradient(self, input_gradient: Tensor, chunk: AttentionChunk) -> Tensor:
        image_slice, _ = chunk
        return _get_chunk(input_gradient, chunk) @ self._value[image_slice].float().mT

    def compute_output_and_fused_weights(self, head_fusion: str) -> tuple[Tensor, Tensor]:
        """Return O, and A fused over heads to (images, queries, keys), computing A only once."""
        image_count, head_count, query_count, key_count = self.shape
        device = self._value.device
        head_dim = self._value.shape[3]
        output = self._value.new_empty(image_count, query_count, head_count, head_dim)
        output = output.transpose(1, 2)
        fused = torch.empty(image_count, query_count, key_count, device=device)
        if head_count * query_count * key_count <= _get_chunk_size(device):
            for chunk in iter_chunks(self.shape, device):
                weights = self._compute_chunk(output, chunk, slice(None))
                fused[chunk] = fuse_heads(weights, head_fusion)
            return output, fused
        # With one head at a time, a chunk holds more queries, so the products are faster.
        for chunk in iter_chunks((image_count, 1, query_count, key_count), device):
            accumulator = fused[chunk].copy_(self._compute_chunk(output, chunk, slice(1))[:, 0])
            for head in range(1, head_count):
                weights = self._compute_chunk(output, chunk, slice(head, head + 1))[:, 0]
                _HEAD_REDUCERS[head_fusion](accumulator, weights, out=accumulator)
        return output, fused.div_(head_count) if head_fusion == "mean" else fused

    def _compute_chunk(self, output: Tensor, chunk: AttentionChunk, head_slice: slice) -> Tensor:
        """Write a chunk of O to `output`, and return that chunk of A."""
        image_slice, query_slice = chunk
        weights = self.compute_weights(chunk, head_slice)
        values = self._value[image_slice, head_slice].float()
        output[image_slice, head_slice, query_slice] = weights @ values
        return weights


def iter_chunks(shape: tuple[int, ...], device: torch.device) -> Iterator[AttentionChunk]:
    """Partition an (images, heads, queries, keys) `shape` into chunks of bounded size."""
    image_count, head_count, query_count, key_count = shape
    query_step = max(64, _get_chunk_size(device) // (head_count * key_count))
    image_step = max(1, query_step // query_count)
    for image_start in range(0, image_count, image_step):
        image_slice = slice(image_start, image_start + image_step)
        for query_start in range(0, query_count, query_step):
            yield image_slice, slice(query_start, query_start + query_step)


def _get_chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK_SIZE if device.type == "cpu" else _GPU_CHUNK_SIZE


def _get_chunk(tensor: Tensor, chunk: AttentionChunk) -> Tensor:
    image_slice, query_slice = chunk
    return tensor[image_slice, :, query_slice].float()

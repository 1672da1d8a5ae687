"""Data-parallel encoding: one batch at a time on each CUDA stream or CPU core."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from heedmap.encoders.encoder import Encoder
from heedmap.features.shared_buffer import SharedBuffer
from heedmap.utils.concurrency.threads import count_cpus
from heedmap.utils.concurrency.torch_threads import open_torch_thread_pool
from heedmap.utils.devices import select_fast_dtype

_PIXELS_PER_BATCH = {"cpu": 1_200 * 14**2, "mps": 16_500 * 14**2, "cuda": 33_000 * 14**2}
_SMALL_NETWORK_PARAMETER_COUNT = 2**22
"""Below this, per-call overhead costs more than CPU cache misses, so batches are larger."""

_MIN_FRAMES_PER_REQUEST = 32
_MAX_UNFUSED_ATTENTION_TOKENS = 1_400


@dataclass
class _Replica:
    encoder: Encoder
    device: torch.device
    stream: Any

    def use_stream(self) -> AbstractContextManager:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def compute_features(self, pixels: Tensor, precision: torch.dtype) -> Tensor:
        context: AbstractContextManager = nullcontext()
        if self.stream:
            context = torch.autocast("cuda", precision, precision != torch.float32)
            has_float16_weights = next(self.encoder.parameters(), pixels).dtype == torch.float16
            if has_float16_weights and precision != torch.float16:  # Float16 has overflowed.
                self.encoder = copy.deepcopy(self.encoder).float()
        elif precision == torch.bfloat16:
            context = _UnfusedAttentionMode()
        with context:
            return self.encoder(self.encoder.normalize_images(pixels.to(self.device)))


class EncoderReplicas:
    """Replicas of an encoder, with one thread per replica.

    On a CPU, one batch per core is a third faster than all cores on one batch, and the features do
    not depend on the core count. Each GPU has two replicas on separate streams, so that transfers
    overlap with computation.

    Attributes:
        batch_size: the number of frames per forward pass. It decreases if a GPU runs out of memory.
        frames_per_request: the number of frames that a reader submits at once.
        reader_count: the number of readers needed to saturate the replicas.
        precision: the autocast dtype on a GPU, and the dtype of the weights elsewhere.
    """

    def __init__(self, encoder: Encoder, devices: Sequence[torch.device]) -> None:
        self.spec = encoder.spec
        device_type = devices[0].type
        is_cpu = device_type == "cpu"
        parameter_count = sum(map(torch.numel, encoder.parameters()))
        batch_multiplier = 4 if is_cpu and parameter_count < _SMALL_NETWORK_PARAMETER_COUNT else 1
        pixels_per_batch = _PIXELS_PER_BATCH[device_type] * batch_multiplier
        self.batch_size = max(1, pixels_per_batch // self.spec.size**2)
        batches_per_request = -(-_MIN_FRAMES_PER_REQUEST // self.batch_size)
        self.frames_per_request = min(256, batches_per_request * self.batch_size)
        self.precision = encoder.choose_precision(devices[0])
        self._idle_replicas: SimpleQueue[_Replica] = SimpleQueue()
        replicas_per_device = {"cpu": torch.get_num_threads(), "cuda": 2, "mps": 1}[device_type]
        for device in devices:
            device_encoder = _copy_to_device(encoder, device, self.precision)
            # Used as the `deepcopy` memo, so that the replicas on one device share their weights.
            weights_by_id = {id(weight): weight for weight in device_encoder.parameters()}
            for _ in range(replicas_per_device):
                stream = torch.cuda.Stream(device) if device_type == "cuda" else None
                replica_encoder = copy.deepcopy(device_encoder, dict(weights_by_id))
                self._idle_replicas.put(_Replica(replica_encoder, device, stream))
            if device_type == "cuda":
                torch.cuda.synchronize(device)
        self.replica_count = self._idle_replicas.qsize()
        # A reader blocks while its batch is on the GPU, so the CPUs are slightly oversubscribed.
        self.reader_count = self.replica_count if is_cpu else count_cpus() + count_cpus() // 4

    @contextmanager
    def open_thread_pool(self) -> Iterator[None]:
        with open_torch_thread_pool(self.replica_count) as self._thread_pool:
            yield

    def encode_frames(self, buffer: SharedBuffer, frame_count: int, channel_count: int) -> str:
        """Encode the first `frame_count` frames of `buffer` into it. Return the dtype's name."""
        arrays = (buffer.get_pixels(channel_count), *buffer.encoded_frames)
        batches = (torch.from_numpy(array[:frame_count]).split(self.batch_size) for array in arrays)
        list(self._thread_pool.map(self._encode_on_idle_replica, *batches))
        return str(self.precision).removeprefix("torch.")

    def _encode_on_idle_replica(self, pixels: Tensor, *outputs: Tensor) -> None:
        replica = self._idle_replicas.get()
        try:
            self._encode_batch(replica, pixels, *outputs)
        finally:
            self._idle_replicas.put(replica)

    def _encode_batch(self, replica: _Replica, pixels: Tensor, *outputs: Tensor) -> None:
        """Fill `outputs`, the fields of `EncodedFrames`. Retry in halves on OOM or overflow."""
        precision = self.precision
        values, scales, frame_features = outputs
        try:
            with torch.inference_mode(), replica.use_stream():
                features = replica.compute_features(pixels, precision)
                if frame_features.numel():
                    row_counts = [values.shape[1], frame_features.shape[1]]
                    features, pooled = features.split(row_counts, dim=1)
                    frame_features.copy_(pooled)
                if scales.numel():
                    features, batch_scales = _quantize_to_8_bits(features)
                    scales.copy_(batch_scales)
                values.copy_(features.to(values.dtype))
        except torch.OutOfMemoryError:
            if len(pixels) == 1:
                raise
            self.batch_size = min(self.batch_size, len(pixels) // 2)
        else:
            float_output = scales if scales.numel() else values
            if precision != torch.float16 or float_output.isfinite().all():
                return
            self.precision = select_fast_dtype(replica.device)  # Some networks overflow float16.
        for half_batch in zip(*(tensor.chunk(2) for tensor in (pixels, *outputs)), strict=True):
            self._encode_batch(replica, *half_batch)


def _copy_to_device(encoder: Encoder, device: torch.device, precision: torch.dtype) -> Encoder:
    """Return a copy of `encoder` on `device`.

    Autocast alone keeps a transformer's tokens in float32 between matrix multiplications. Float16
    weights and norms reduce memory traffic, with about the same rounding error.
    """
    encoder_copy = copy.deepcopy(encoder)
    if device.type == "cuda":
        if not encoder.backbone.has_attention:
            return encoder_copy.to(device)
        for module in encoder_copy.modules():
            if isinstance(module, nn.LayerNorm) and module.elementwise_affine:
                module.forward = partial(_apply_layer_norm, module)  # type: ignore[method-assign]
    return encoder_copy.to(device, precision)


def _apply_layer_norm(norm: nn.LayerNorm, tokens: Tensor) -> Tensor:
    """Apply `norm` in the dtype of its weights. The kernel still accumulates in float32."""
    with torch.autocast("cuda", enabled=False):
        return type(norm).forward(norm, tokens.to(norm.weight.dtype))


def _quantize_to_8_bits(features: Tensor) -> tuple[Tensor, Tensor]:
    """Min-max quantize per frame and feature. Return `EncodedFrames.values` and `scales`."""
    quantized = features.to(torch.float32, copy=True)
    minimum = quantized.amin(1, keepdim=True).half()
    maximum = quantized.amax(1, keepdim=True)
    step = ((maximum - minimum) / 255).half().clamp(min=torch.finfo(torch.float16).tiny)
    torch.addcmul(0.5 - minimum.float() / step, quantized, 1 / step.float(), out=quantized)
    return quantized.clamp_(0, 255).short(), torch.cat([minimum, step], dim=1)


class _UnfusedAttentionMode(TorchFunctionMode):
    """Replaces fused attention by two matrix products, 2 times faster in bfloat16 on a CPU."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and _can_unfuse_attention(args, kwargs):
            queries, keys, values = args
            scale = kwargs.get("scale") or queries.shape[-1] ** -0.5
            # Centering the keys leaves the softmax unchanged, and reduces rounding in the logits.
            keys = keys - keys.mean(-2, keepdim=True)
            return ((queries * scale) @ keys.mT).softmax(-1) @ values
        return func(*args, **kwargs)


def _can_unfuse_attention(args: Sequence[Tensor], kwargs: dict[str, Any]) -> bool:
    options = (value for name, value in kwargs.items() if name != "scale")
    has_options = any(isinstance(value, Tensor) or value for value in options)
    return len(args) == 3 and not has_options and args[0].shape[-2] <= _MAX_UNFUSED_ATTENTION_TOKENS

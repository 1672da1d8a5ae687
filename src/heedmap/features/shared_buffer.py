"""Shared memory through which a reader sends pixels to the encoder and receives features."""

import json
import math
import os
import uuid
import weakref
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heedmap.data.specs import EncoderSpec
from heedmap.features.cache_entries import EncodedFrames
from heedmap.layouts import LAYOUTS
from heedmap.storage.schemas.inputs import EncoderSchema
from heedmap.utils.files import create_temporary_directory

_get_buffer_directory = cache(create_temporary_directory)


class SharedBuffer:
    """Shared-memory buffer for `frame_count` frames. Pickling transfers its path, not its contents.

    Attributes:
        encoded_frames: the arrays to which the encoder writes the frames' features.
    """

    def __init__(self, path: str, frame_count: int, spec: EncoderSpec) -> None:
        self._path = path
        self.frame_count = frame_count
        self.spec = spec
        self.input_size = spec.size
        layout = LAYOUTS[spec.kind]
        is_quantized = spec.cache_bits == 8
        value_dtype = np.uint8 if is_quantized else np.float16
        instance_count = layout.count_instances_per_frame(spec.grid_size)
        array_specs = (
            (np.float16, (frame_count, 2 if is_quantized else 0, spec.feature_dim)),
            (np.float16, (frame_count, layout.pooled_row_count, spec.feature_dim)),
            (value_dtype, (frame_count, instance_count, spec.feature_dim)),
            (np.uint8, (frame_count * 3 * spec.size**2,)),
        )
        byte_counts = [np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in array_specs]
        end_offsets = np.cumsum(byte_counts)
        memory = np.asarray(np.memmap(path, mode="r+", shape=int(end_offsets[-1])))
        segments = np.split(memory, end_offsets[:-1])
        arrays: list[NDArray] = [
            segment.view(dtype).reshape(shape)
            for segment, (dtype, shape) in zip(segments, array_specs, strict=True)
        ]
        scales, frame_features, values, self._pixels = arrays
        self.encoded_frames = EncodedFrames(values, scales, frame_features)

    @classmethod
    def from_spec(cls, spec: EncoderSpec, frame_count: int) -> "SharedBuffer":
        """Allocate a buffer outside /dev/shm, which has only 64 MB in a container."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("heedmap")
            buffer = cls(f"/proc/{os.getpid()}/fd/{descriptor}", frame_count, spec)
            weakref.finalize(buffer, os.close, descriptor)
        else:  # The file is not held open, since Windows could then not open it again by name.
            path = _get_buffer_directory() / uuid.uuid4().hex
            path.touch()
            buffer = cls(str(path), frame_count, spec)
            weakref.finalize(buffer, _remove_unless_mapped, path)
        return buffer

    def get_pixels(self, channel_count: int) -> NDArray:
        """Return a contiguous (frame_count, channel_count, size, size) uint8 view."""
        shape = (self.frame_count, channel_count, self.input_size, self.input_size)
        return self._pixels[: math.prod(shape)].reshape(shape)

    def __reduce__(self) -> tuple[Any, tuple]:
        spec_json = json.dumps(EncoderSchema.serialize(self.spec))
        return _attach_buffer, (self._path, self.frame_count, spec_json)


def _remove_unless_mapped(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a mapped file. Its directory is removed at exit.
        path.unlink()


@lru_cache(maxsize=1)
def _attach_buffer(path: str, frame_count: int, spec_json: str) -> SharedBuffer:
    spec = EncoderSchema.model_validate(json.loads(spec_json)).to_domain()
    return SharedBuffer(path, frame_count, spec)

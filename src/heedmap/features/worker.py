"""Worker process tasks: decode frames, request their encoding in batches, and write the cache.

This module does not import torch. `send_request` takes the frame count and channel count of the
pixels in the shared buffer, and returns the name of the dtype in which they were encoded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from heedmap.data.bag import Preview, Scan, check_instance_count
from heedmap.data.case import Source
from heedmap.data.specs import Preprocessing
from heedmap.features.cache_entries import EncodedFrames, write_bag, write_preview
from heedmap.features.shared_buffer import SharedBuffer
from heedmap.io.intensity import is_blank_image
from heedmap.io.scans import FrameReader, open_scan
from heedmap.layouts import LAYOUTS
from heedmap.layouts.voxels import get_middle_slice
from heedmap.utils.array_types import ImageArray
from heedmap.utils.concurrency.worker_process import RequestSender
from heedmap.utils.errors import CaseError
from heedmap.utils.imaging import average_images, compress_image, encode_preview, resize_image


class EncodingJob(NamedTuple):
    """A source and the paths of its cache entries."""

    source: Source
    bag_path: str
    preview_path: str


@dataclass
class PartialEncoding:
    """The features of a subset of a source's frames.

    Attributes:
        frame_indices: their indices in the source. A slab has the index of its middle slice.
        instance_masks: each frame's foreground patches. Empty if every patch is an instance.
        corrupt_frame_count: the number of frames that could not be decoded.
        is_blank: whether all decoded frames are blank.
    """

    frame_indices: list[int] = field(default_factory=list)
    instance_masks: list[NDArray[np.bool_]] = field(default_factory=list)
    corrupt_frame_count: int = 0
    is_blank: bool = True
    encoded_chunks: list[EncodedFrames] = field(default_factory=list)
    precision: str = ""


class DeferredSlide(NamedTuple):
    """A source to distribute among all workers, as `blocks` of (frame indices, frame reader)."""

    scan: Scan
    blocks: list[tuple[NDArray[np.intp], FrameReader]]


def encode_sources(
    send_request: RequestSender,
    buffer: SharedBuffer,
    preprocessing: Preprocessing,
    jobs: Sequence[EncodingJob],
) -> list[CaseError | DeferredSlide | None]:
    """Write each job's cache entries, and return its error, or None on success.

    For a slide, write only the preview, and return a `DeferredSlide`.
    """
    batcher = _FrameBatcher(send_request, buffer)
    outcomes_by_job: dict[EncodingJob, CaseError | DeferredSlide | None] = dict.fromkeys(jobs)

    def write_features(job: EncodingJob, scan: Scan, encoding: PartialEncoding) -> None:
        outcomes_by_job[job] = write_partial_encodings(job, scan, [encoding])

    spec = buffer.spec
    for job in jobs:
        try:
            scan = open_scan(job.source, preprocessing)
            check_instance_count(len(scan.coords))
            geometry = replace(scan.geometry, kind=spec.kind, shift_count=spec.shift_count)
            scan = replace(scan, geometry=geometry)
            previews = [] if scan.overview is None else [compress_image(scan.overview)]
            if isinstance(scan.read_frame, FrameReader) and (
                blocks := scan.read_frame.split_into_blocks()
            ):
                scan_metadata = replace(scan, overview=None, tissue_mask=None)
                outcomes_by_job[job] = DeferredSlide(scan_metadata, blocks)
            else:
                encoding = batcher.read_frames(scan.read_frame, range(len(scan.coords)), previews)
                batcher.add_flush_callback(partial(write_features, job, scan, encoding))
        except CaseError as error:
            outcomes_by_job[job] = error
            continue
        mask = None if scan.tissue_mask is None else compress_image(scan.tissue_mask, ".png")
        write_preview(Path(job.preview_path), Preview(tuple(previews), mask))
    batcher.flush_frames()
    return list(outcomes_by_job.values())


def encode_block(
    send_request: RequestSender,
    buffer: SharedBuffer,
    frame_indices: NDArray[np.intp],
    frame_reader: FrameReader,
) -> PartialEncoding:
    """Encode one block of a `DeferredSlide`."""
    batcher = _FrameBatcher(send_request, buffer)
    encoding = batcher.read_frames(frame_reader, frame_indices.tolist(), [])
    batcher.flush_frames()
    return encoding


def write_partial_encodings(
    job: EncodingJob, scan: Scan, encodings: Sequence[PartialEncoding]
) -> CaseError | None:
    """Merge `encodings` in frame order, and write the bag. Return the error, or None on success."""
    chunks = [chunk for encoding in encodings for chunk in encoding.encoded_chunks]
    geometry = scan.geometry
    if not chunks:
        return CaseError(job.source.path, "no tile could be decoded. Copy the slide again.")
    if geometry.kind != "slide" and encodings[0].is_blank:
        return CaseError(
            job.source.path,
            "the image is nearly blank after preprocessing. Open it in a viewer, and for CT check "
            "that --window suits it.",
        )
    frame_indices = np.concatenate([encoding.frame_indices for encoding in encodings])
    frame_indices = frame_indices.astype(np.intp)
    order = frame_indices.argsort()
    merged = chunks[0]
    if len(chunks) > 1:
        merged = EncodedFrames(
            *(np.concatenate(arrays)[order] for arrays in zip(*chunks, strict=True))
        )
    if not np.isfinite(merged.scales if merged.scales.size else merged.values).all():
        return CaseError(
            None, "expected finite features, got NaN or infinity. Check the encoder's weights."
        )
    if corrupt_count := sum(encoding.corrupt_frame_count for encoding in encodings):
        note = f"{corrupt_count:,} of {len(scan.coords):,} tiles were corrupt, and are excluded."
        geometry = geometry.add_notes(note)
    precision = max(encoding.precision for encoding in encodings)
    masks = np.array([mask for encoding in encodings for mask in encoding.instance_masks])
    instance_mask = masks if masks.any() else None  # Without any foreground, keep every patch.
    frame_coords = scan.coords[frame_indices[order]]
    write_bag(Path(job.bag_path), merged, frame_coords, instance_mask, geometry, precision)
    return None


class _FrameBatcher:
    """Accumulates the frames of one or more sources in the shared buffer."""

    def __init__(self, send_request: RequestSender, buffer: SharedBuffer) -> None:
        self._send_request = send_request
        self._buffer = buffer
        self._channel_count = 1
        self._frame_owners: list[PartialEncoding] = []  # One element per buffered frame.
        self._incomplete_encoding: PartialEncoding | None = None
        self._flush_callbacks: list[Callable[[], None]] = []

    def read_frames(
        self,
        read_frame: Callable[[int], ImageArray | None],
        frame_indices: Sequence[int],
        previews: list[bytes],
    ) -> PartialEncoding:
        """Buffer a source's frames, and append their previews to `previews`.

        The features in the result are complete only after the next `flush_frames`.
        """
        encoding = self._incomplete_encoding = PartialEncoding()
        layout = LAYOUTS[self._buffer.spec.kind]
        size = self._buffer.input_size
        for slab in layout.split_into_slabs(len(frame_indices)):
            images = [image for image in map(read_frame, slab) if image is not None]
            encoding.corrupt_frame_count += len(slab) - len(images)
            if not images:
                continue
            frame = average_images([resize_image(image, size, size) for image in images])
            self._add_frame(frame, encoding)
            encoding.is_blank = encoding.is_blank and is_blank_image(frame)
            encoding.frame_indices.append(frame_indices[get_middle_slice(slab)])
            foreground_mask = layout.compute_foreground_mask(frame, self._buffer.spec.grid_size)
            if foreground_mask is not None:
                encoding.instance_masks.append(foreground_mask)
            if max_side := layout.max_preview_side:
                previews += [encode_preview(image, max_side) for image in images]
        return encoding

    def add_flush_callback(self, callback: Callable[[], None]) -> None:
        """Complete the last source. `callback` reads its features from the buffer, uncopied."""
        self._flush_callbacks.append(callback)
        self._incomplete_encoding = None

    def flush_frames(self) -> None:
        """Encode the buffered frames, assign the features to their owners, and run callbacks."""
        frame_count = len(self._frame_owners)
        precision = self._send_request((frame_count, self._channel_count)) if frame_count else ""
        start = 0
        for _, group in groupby(self._frame_owners, id):
            owners = list(group)
            encoding = owners[0]
            end = start + len(owners)
            arrays = [array[start:end] for array in self._buffer.encoded_frames]
            if encoding is self._incomplete_encoding:  # The next batch overwrites the buffer.
                arrays = [array.copy() for array in arrays]
            encoding.encoded_chunks.append(EncodedFrames(*arrays))
            encoding.precision = precision
            start = end
        for callback in self._flush_callbacks:
            callback()
        self._frame_owners = []
        self._flush_callbacks = []

    def _add_frame(self, frame: ImageArray, encoding: PartialEncoding) -> None:
        channel_count = 1 if frame.ndim == 2 else 3
        is_full = len(self._frame_owners) == self._buffer.frame_count
        if channel_count != self._channel_count or is_full:
            self.flush_frames()
        self._channel_count = channel_count
        cv2.split(frame, list(self._buffer.get_pixels(channel_count)[len(self._frame_owners)]))
        self._frame_owners.append(encoding)

"""Cache entries: one safetensors file for a source's features, and another for its preview."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from heedmap.data.bag import Bag, Preview
from heedmap.data.geometry import Geometry
from heedmap.layouts import LAYOUTS
from heedmap.storage.keys import CACHE_ARRAYS
from heedmap.storage.schemas.geometry import deserialize_geometry, serialize_geometry
from heedmap.utils.files import write_file

ArraysByName = dict[str, NDArray]


class EncodedFrames(NamedTuple):
    """The features of several frames, in their cached representation.

    Attributes:
        values: (frames, instances, feature_dim), float16 or quantized to uint8.
        scales: (frames, 2, feature_dim) float16: the offset and the step size of the quantization.
            Axis 1 is empty if `values` is float16.
        frame_features: (frames, `Layout.pooled_row_count`, feature_dim) float16.
    """

    values: NDArray
    scales: NDArray
    frame_features: NDArray


def write_bag(
    path: Path,
    encoded_frames: EncodedFrames,
    frame_coords: NDArray,
    instance_mask: NDArray[np.bool_] | None,
    geometry: Geometry,
    precision: str,
) -> None:
    """Write a source's features, frame coordinates and geometry.

    Args:
        instance_mask: (frames, instances), the instances to store, or None for all.
        precision: the name of the dtype in which the encoder ran.
    """
    metadata = json.dumps({"geometry": serialize_geometry(geometry), "precision": precision})
    arrays = {key: getattr(encoded_frames, name) for name, key in CACHE_ARRAYS.items()}
    arrays |= {"frames": frame_coords, "about": _to_byte_array(metadata.encode())}
    if instance_mask is not None:
        arrays |= {"values": encoded_frames.values[instance_mask], "kept": instance_mask}
    _write_arrays(path, arrays)


def read_bag(path: Path, grid_size: int) -> Bag | None:
    """Return the cached bag, or None if the entry is missing or corrupt."""
    if not (arrays := read_arrays(path)):
        return None
    metadata = json.loads(arrays["about"].tobytes())
    geometry = deserialize_geometry(metadata["geometry"])
    layout = LAYOUTS[geometry.kind]
    coords, geometry = layout.locate_instances(geometry, arrays["frames"], grid_size)
    if "kept" in arrays:
        coords = coords[arrays["kept"].ravel()]
    frame_features = arrays["whole"]
    slab_features = (
        frame_features[:, 1:].reshape(len(frame_features), -1) if frame_features.size else None
    )
    bag = Bag.from_source(decode_features(arrays), coords, geometry)
    return replace(bag, precision=metadata["precision"], slab_features=slab_features)


def decode_features(
    arrays: ArraysByName, rows: NDArray[np.intp] | slice = slice(None)
) -> NDArray[np.float16]:
    """Dequantize the ascending `rows` of an entry, as `Layout.build_head_features` defines them."""
    values = arrays["values"]
    feature_dim = values.shape[-1]
    if not arrays["scales"].size:
        return values.reshape(-1, feature_dim)[rows]
    import torch  # NumPy's float16 arithmetic is many times slower.

    frame_count = len(arrays["scales"])
    instance_counts = (
        arrays["kept"].sum(1) if "kept" in arrays else np.full(frame_count, values.shape[1])
    )
    frame_ends = np.searchsorted(np.arange(instance_counts.sum())[rows], instance_counts.cumsum())
    quantized = torch.from_numpy(values.reshape(-1, feature_dim)[rows])
    scales = torch.from_numpy(arrays["scales"])
    pooled = torch.from_numpy(arrays["whole"][:, :1])
    features = torch.empty(len(quantized), 1 + pooled.shape[1], feature_dim, dtype=torch.float16)
    for frame_index, (start, end) in enumerate(pairwise([0, *frame_ends])):
        offset, step = scales[frame_index]
        # Casting uint8 to float16 through float32 is 3 times faster than casting directly.
        torch.addcmul(offset, quantized[start:end].float().half(), step, out=features[start:end, 0])
        features[start:end, 1:] = pooled[frame_index]
    return features.flatten(1).numpy()


def write_preview(path: Path, preview: Preview) -> None:
    files = [*preview.frames, preview.tissue_mask or b""]
    end_offsets = np.cumsum([*map(len, files)])
    _write_arrays(path, {"files": _to_byte_array(b"".join(files)), "ends": end_offsets})


def read_preview(path: Path) -> Preview | None:
    """Return the cached preview, or None if the entry is missing or corrupt."""
    if not (arrays := read_arrays(path)):
        return None
    *frames, mask = (file.tobytes() for file in np.split(arrays["files"], arrays["ends"][:-1]))
    return Preview(tuple(frames), mask or None)


def read_arrays(path: Path) -> ArraysByName:
    """Return an entry's arrays, or `{}` if it is unreadable or fails its checksum."""
    try:
        arrays = load(path.read_bytes())
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return {}
    stored_checksum = arrays.pop("checksum", _to_byte_array(b"")).tobytes()
    return arrays if stored_checksum == _compute_checksum(arrays) else {}


def _write_arrays(path: Path, arrays: ArraysByName) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_file(path, save(arrays | {"checksum": _to_byte_array(_compute_checksum(arrays))}))


def _compute_checksum(arrays: ArraysByName) -> bytes:
    digest = xxhash.xxh3_64()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.digest()


def _to_byte_array(content: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8)

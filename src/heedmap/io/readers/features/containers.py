"""Access to the arrays and attributes of .h5, .pt and .npy files, without executing their code."""

import pickle
import threading
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heedmap.io.decoder_errors import translate_decoder_errors
from heedmap.utils import limits
from heedmap.utils.errors import CaseError

FEATURE_ARRAY_NAMES = ("features", "feats", "embeddings", "patch_embeddings")
_BLOCK_ELEMENT_COUNT = 1 << 22
_MAX_MAGNITUDE = 1e12
"""Sums of squares of larger values overflow float32."""
# torch's allowlist of safe globals is process-wide.
_TORCH_ALLOWLIST_LOCK = threading.Lock()


class FeatureContainer(NamedTuple):
    """An open feature file. HDF5 arrays and attributes are read lazily, on indexing."""

    path: Path
    arrays: Mapping[str, Any]
    attributes: Mapping[str, Any]


@contextmanager
def open_feature_container(
    path: Path, default_array_name: str = "features"
) -> Iterator[FeatureContainer]:
    """Open `path`, translating any exception into a `CaseError`.

    Args:
        default_array_name: The key of the array in a file that stores one unnamed array.
    """
    with translate_decoder_errors(path):
        if path.suffix.lower() == ".npy":
            _check_instance_count(path, np.load(path, mmap_mode="r", allow_pickle=False).shape)
            arrays = {default_array_name: np.load(path, allow_pickle=False)}
            yield FeatureContainer(path, arrays, {})
        elif path.suffix.lower() == ".pt":
            yield FeatureContainer(path, _load_torch_arrays(path, default_array_name), {})
        else:
            from heedmap.storage.hdf5 import open_hdf5

            with open_hdf5(path) as file:
                yield FeatureContainer(path, file, _collect_attributes(file))


def read_feature_matrix(
    container: FeatureContainer, *, should_validate: bool
) -> NDArray[np.floating]:
    """Return (instances, feature_dim) features: float16 if they were saved so, else float32.

    Args:
        should_validate: Whether to reject non-finite and out-of-range values. They are always
            rejected if the dtype must be converted.
    """
    array_name = next((name for name in FEATURE_ARRAY_NAMES if name in container.arrays), None)
    if array_name is None:
        actual_names = ", ".join(map(str, list(container.arrays)[:5])) or "no arrays"
        raise CaseError(
            container.path, f'expected an array named "features" or "feats", got {actual_names}.'
        )
    array = container.arrays[array_name]
    _check_instance_count(container.path, array.shape)
    if 0 in array.shape:
        raise CaseError(container.path, "the bag is empty. Its slide may contain no tissue.")
    if array.ndim == 1 or (array.ndim == 3 and len(array) == 1):
        array = array[()].reshape(-1, array.shape[-1])
    if array.ndim != 2 or array.dtype.kind not in "fiub":
        raise CaseError(
            container.path,
            "expected numeric features of shape (instances, feature dimension), "
            f"got {array.dtype} of shape {array.shape}.",
        )
    is_float16 = array.dtype.name == "float16" or container.attributes.get("heedmap_float16", False)
    dtype = np.float16 if is_float16 else np.float32
    if not should_validate and array.dtype == dtype:
        return np.ascontiguousarray(array[()])
    return _convert_and_validate(container.path, array, dtype)


def _check_instance_count(path: Path, shape: tuple[int, ...]) -> None:
    if len(shape) > 1 and shape[-2] > limits.MAX_INSTANCES:
        raise CaseError(
            path,
            f"expected at most {limits.MAX_INSTANCES:,} instances, got {shape[-2]:,}. "
            "Extract features from larger tiles.",
        )


def _convert_and_validate(path: Path, array: Any, dtype: type[np.floating]) -> NDArray[np.floating]:
    """Process `array` in blocks of rows, so that memory holds only one copy of the bag."""
    can_reuse = isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.c_contiguous
    features = array if can_reuse else np.empty(array.shape, dtype)
    rows_per_block = max(1, _BLOCK_ELEMENT_COUNT // array.shape[1])
    for start in range(0, len(features), rows_per_block):
        block = features[start : start + rows_per_block]
        if not can_reuse:
            with np.errstate(over="ignore", invalid="ignore"):
                block[:] = array[start : start + rows_per_block]
        magnitudes = np.abs(block).max(axis=1).astype(np.float32)
        is_valid = magnitudes <= _MAX_MAGNITUDE
        if not is_valid.all():
            row_index = is_valid.argmin()
            magnitude = magnitudes[row_index]
            actual = f"{magnitude:.0e}" if np.isfinite(magnitude) else "NaN or infinity"
            raise CaseError(
                path,
                f"expected finite features of magnitude at most {_MAX_MAGNITUDE:.0e}, got {actual} "
                f"in row {start + row_index}. Extract them again, in float32 if float16 "
                "overflowed.",
            )
    return features


def _collect_attributes(file: Any) -> Mapping[str, Any]:
    """Merge the HDF5 attributes of the root group, the feature datasets and "coords"."""
    nodes = [file, *(file[name] for name in (*FEATURE_ARRAY_NAMES, "coords") if name in file)]
    return ChainMap(*(node.attrs for node in nodes))


def _load_torch_arrays(path: Path, default_array_name: str) -> dict[str, NDArray[Any]]:
    import torch

    # TRIDENT pickles a NumPy array into a .pt file. These globals reconstruct only numeric arrays.
    reconstruct: Any = np.empty(0).__reduce__()[0]
    legacy_reconstruct = (reconstruct, "numpy.core.multiarray._reconstruct")
    safe_globals = [reconstruct, legacy_reconstruct, np.ndarray, np.dtype]
    safe_globals += [type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8")]
    try:
        with _TORCH_ALLOWLIST_LOCK, torch.serialization.safe_globals(safe_globals):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CaseError(
            path,
            "the file is corrupt, or contains pickled Python objects, which are unsafe to load. "
            "Save the features as a plain tensor.",
        ) from error
    values_by_name = content if isinstance(content, dict) else {default_array_name: content}
    arrays = {}
    for name, value in values_by_name.items():
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        if isinstance(value, np.ndarray):
            arrays[name] = value
    return arrays

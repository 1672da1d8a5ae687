"""Guarded HDF5 access. The library can hang on a corrupt file, and crash on a full disk."""

import io
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from heedmap.utils.concurrency.worker_process import read_in_subprocess
from heedmap.utils.files import FileSignature, get_file_signature, write_file

_CPU_TIMEOUT_SECONDS = 3


@contextmanager
def create_hdf5(path: Path) -> Iterator[h5py.File]:
    """Yield an in-memory HDF5 file, which is written to `path` atomically when the block ends."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        yield file
    write_file(path, buffer.getvalue())


def write_array(file: h5py.File, name: str, values: NDArray) -> None:
    """Like `file[name] = values`, but 4 times as fast, which matters for thousands of files."""
    values = np.ascontiguousarray(values)
    datatype = h5py.h5t.py_create(values.dtype, logical=True)
    dataspace = h5py.h5s.create_simple(values.shape)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    dataset = h5py.h5d.create(file.id, name.encode(), datatype, dataspace, properties)
    dataset.write(dataspace, dataspace, values)


def open_hdf5(path: Path) -> h5py.File:
    """Open `path` for reading, after a subprocess has traversed it without a hang or a crash."""
    _check_integrity(get_file_signature(path))
    return h5py.File(path, locking=False)


@lru_cache(maxsize=2**17)
def _check_integrity(signature: FileSignature) -> None:
    list(read_in_subprocess(_traverse_file, Path(signature.path)))


def _traverse_file(path: str) -> tuple[()]:
    """Dereference every pointer in the file. Exceptions are left to the actual reader."""
    if hasattr(signal, "setitimer"):  # Count CPU time, so that slow I/O causes no timeout.
        signal.setitimer(signal.ITIMER_PROF, _CPU_TIMEOUT_SECONDS)
    with suppress(Exception), h5py.File(path, locking=False) as file:
        _traverse_node(file)
    return ()


def _traverse_node(node: h5py.HLObject, max_depth: int = 2) -> None:
    with suppress(Exception):
        for name in node.attrs:
            with suppress(Exception):
                node.attrs[name]
    if isinstance(node, h5py.Dataset):
        if node.chunks:
            node.id.get_num_chunks()
        if node.dtype.hasobject:
            node[()]
    elif max_depth:
        for name in node:
            with suppress(Exception):
                _traverse_node(node[name], max_depth - 1)

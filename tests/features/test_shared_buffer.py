import os
import pickle
from pathlib import Path

import psutil

from heedmap.data.specs import EncoderSpec
from heedmap.features.shared_buffer import SharedBuffer


def test_buffer_without_memfd_shares_a_closed_file_and_removes_it(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    buffer = SharedBuffer.from_spec(EncoderSpec("name", "revision", "image", [1], 28, 2, 8), 2)
    path = Path(buffer._path)
    descriptor_count = sum(file.path == str(path) for file in psutil.Process().open_files())
    assert descriptor_count <= 1  # The memory map's own descriptor.
    pickle.loads(pickle.dumps(buffer)).get_pixels(3)[:] = 7
    assert (buffer.get_pixels(3) == 7).all()
    del buffer
    assert not path.exists()

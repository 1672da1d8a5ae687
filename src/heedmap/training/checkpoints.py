"""Training checkpoints in the cache, from which the same command resumes after an interruption."""

import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash

from heedmap.storage.cache import get_entry_path
from heedmap.utils.files import write_file

CHECKPOINT_INTERVAL_SECONDS = 30.0


class Checkpoint:
    """The latest state of one training run, prefixed by a checksum. A corrupt file is ignored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_save_time = time.monotonic()

    def load_state(self) -> dict[str, Any] | None:
        content = self.path.read_bytes() if self.path.exists() else b""
        if content[:8] != xxhash.xxh3_64_digest(content[8:]):
            return None
        return dict(torch.load(io.BytesIO(content[8:]), map_location="cpu", weights_only=True))

    def save_if_due(
        self, get_state: Callable[[], dict[str, Any]], *, should_force: bool = False
    ) -> None:
        """Save `get_state()` if `CHECKPOINT_INTERVAL_SECONDS` have passed, or if forced."""
        if should_force or time.monotonic() - self._last_save_time >= CHECKPOINT_INTERVAL_SECONDS:
            buffer = io.BytesIO()
            torch.save(get_state(), buffer)
            write_file(self.path, xxhash.xxh3_64_digest(buffer.getbuffer()) + buffer.getbuffer())
            self._last_save_time = time.monotonic()


class CheckpointManager:
    """The checkpoints of one command. Even completed ones are kept until its output is written."""

    def __init__(self) -> None:
        self._paths: list[Path] = []

    def register_checkpoint(self, key: object, directory: Path) -> Checkpoint:
        """Return the checkpoint for a JSON-serializable `key` of all that affects the result."""
        self._paths.append(get_entry_path(key, ".pt", directory))
        return Checkpoint(self._paths[-1])

    def delete_checkpoints(self) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)

"""Loads a user-defined model from its factory function and a checkpoint file."""

import argparse
import importlib
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from heedmap.utils.errors import HeedmapError

_FUNCTION_REFERENCE_PATTERN = re.compile(r"(?!(?:hf[-_]hub|local-dir):)(.+):([^\W\d]\w*)")
# The keys under which training scripts nest a state dict, and the prefixes that wrappers add.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
# Checkpoints often include a best score and the script's options. These types execute no code.
_NUMPY_SCALAR_CONSTRUCTOR = np.float64().__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    _NUMPY_SCALAR_CONSTRUCTOR,
    (_NUMPY_SCALAR_CONSTRUCTOR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
    argparse.Namespace,
]


def is_function_reference(name: str) -> bool:
    """Return whether `name` has the form `module:function` or `file.py:function`."""
    return bool(_FUNCTION_REFERENCE_PATTERN.fullmatch(name)) and not Path(name).exists()


def build_module(reference: str) -> nn.Module:
    """Import and call `module:function`, searching the working directory first."""
    import_name, _, function_name = reference.rpartition(":")
    directory = Path()
    file_path = Path(import_name)
    if file_path.suffix == ".py":
        directory, import_name = file_path.parent, file_path.stem
    search_path = str(directory.resolve())
    sys.path.insert(0, search_path)
    try:
        module = getattr(importlib.import_module(import_name), function_name)()
    except Exception as error:  # User code can raise any exception.
        raise HeedmapError(
            f"{reference}: {type(error).__name__}: {error}\n"
            "--model module:function must name a function that takes no arguments."
        ) from error
    finally:
        sys.path.remove(search_path)
    if not isinstance(module, nn.Module):
        raise HeedmapError(
            f"{reference}: expected it to return a torch.nn.Module, got {type(module).__name__}."
        )
    return module


def load_weights(module: nn.Module, path: Path) -> None:
    """Load a state dict in strict mode, without executing code from the file."""
    state = _read_checkpoint(path)
    state = next(
        (state[key] for key in _STATE_DICT_KEYS if isinstance(state.get(key), dict)), state
    )
    expected_keys = module.state_dict().keys()
    for prefix in _WRAPPER_PREFIXES:
        if state.keys() != expected_keys and all(str(key).startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise HeedmapError(
            f"{path}: the weights do not fit the model. {cause}\n"
            "Set --model to the function that built the model for training."
        ) from error


def _read_checkpoint(path: Path) -> dict[Any, Any]:
    if not path.is_file():
        raise HeedmapError(f"{path}: no such file. Check --weights.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # Unpickling a corrupt file can raise any exception.
        raise HeedmapError(
            f"{path}: expected only weights, got a corrupt file or pickled objects, whose code is "
            "not executed. Save it with torch.save(model.state_dict(), FILE)."
        ) from error

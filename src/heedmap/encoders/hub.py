"""Locates a pretrained model's files in a directory, the Hugging Face cache, or the Hub."""

import hashlib
import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
import xxhash

from heedmap.storage.cache import get_entry_path
from heedmap.utils.errors import HeedmapError, import_extra
from heedmap.utils.files import write_file
from heedmap.utils.progress import log

CONFIG_FILENAME = "config.json"
PREPROCESSOR_CONFIG_FILENAME = "preprocessor_config.json"
_PARENT_CONFIG_FILENAME = "processor_config.json"
# In order of preference. A name that ends in .json is the index of a sharded checkpoint.
_WEIGHT_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CONCH_REPOSITORIES = ("mahmoodlab/conch", "mahmoodlab/conchv1_5")
_CUSTOM_NETWORK_REMEDY = (
    "If the network needs its authors' package, as CONCH does, pass it from Python as "
    "encoder=module, or train on features that another tool extracted."
)


@dataclass(frozen=True)
class ModelLocation:
    """A model on the local disk.

    Attributes:
        name: its Hub repository ID, or the directory as the user specified it.
        revision: the commit hash or, for a directory, a digest of its weights, config and code.
        repository: its Hub repository ID, or None for a directory.
    """

    name: str
    directory: Path
    revision: str
    repository: str | None = None


def locate_model(name: str, *, revision: str | None = None) -> ModelLocation:
    """Resolve a Hugging Face name, timm name or directory, and download the model if necessary."""
    directory = Path(name.removeprefix("local-dir:")).expanduser()
    if directory.exists() or directory.is_absolute() or name.startswith((".", "local-dir:")):
        return _locate_in_directory(name, directory, revision)
    reference = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    repository, _, pinned_revision = reference.partition("@")
    if "/" not in repository:
        repository = _resolve_timm_repository(repository)
    if repository.lower() in _CONCH_REPOSITORIES:
        raise HeedmapError(
            f"{name}: expected a transformers or timm model, got CONCH, whose attention pooling "
            f"neither library builds. {_CUSTOM_NETWORK_REMEDY}"
        )
    revision = revision or pinned_revision or None
    try:
        directory = _fetch_snapshot(repository, revision)
    except Exception as error:  # huggingface_hub propagates its HTTP library's exceptions.
        raise HeedmapError(f"{name}: {_describe_hub_error(error, repository)}") from error
    return ModelLocation(repository, directory, directory.name, repository)


def locate_stored_encoder(name: str, revision: str) -> ModelLocation:
    """Locate a trained model's encoder. A missing directory falls back to its last-used path."""
    if not Path(name).is_absolute():
        return locate_model(name, revision=revision)
    record_path = get_entry_path(["folder", revision], ".txt")
    has_moved = record_path.exists() and not Path(name).is_dir()
    directory = os.fsdecode(record_path.read_bytes()) if has_moved else name
    if not Path(directory).is_dir():
        raise HeedmapError(
            f"{name}: the model's encoder directory does not exist. "
            "Specify its new path once, with: heedmap predict --encoder DIRECTORY"
        )
    location = locate_model(directory, revision=revision)
    record_model_directory(location)
    return location


def record_model_directory(location: ModelLocation) -> None:
    """Cache the directory of `location.revision`, for `locate_stored_encoder`."""
    record_path = get_entry_path(["folder", location.revision], ".txt")
    write_file(record_path, bytes(location.directory.resolve()))


def read_json_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise HeedmapError(
            f"{path}: expected a JSON object, got a corrupt file ({error}). "
            "Copy or download it again."
        ) from error


def read_preprocessor_config(directory: Path) -> dict[str, Any]:
    """Return the preprocessor config, which transformers 5 may nest in a parent config."""
    if (directory / PREPROCESSOR_CONFIG_FILENAME).is_file():
        return read_json_config(directory / PREPROCESSOR_CONFIG_FILENAME)
    path = directory / _PARENT_CONFIG_FILENAME
    parent_config = read_json_config(path) if path.is_file() else {}
    return dict(parent_config.get("image_processor") or {})


def _locate_in_directory(name: str, directory: Path, revision: str | None) -> ModelLocation:
    if not directory.is_dir():
        raise HeedmapError(f"{name}: not a directory. Specify a model directory or a Hub model.")
    if not _has_model_files(directory):
        raise HeedmapError(
            f"{name}: expected a model directory with {CONFIG_FILENAME} and either "
            f"{_WEIGHT_FILENAMES[0]} or {_WEIGHT_FILENAMES[2]}. "
            "Write them with save_pretrained(), or with timm's save_for_hf(). "
            f"{_CUSTOM_NETWORK_REMEDY}"
        )
    digest = xxhash.xxh3_128()
    config_paths = [
        directory / CONFIG_FILENAME,
        *directory.glob(PREPROCESSOR_CONFIG_FILENAME),
        *sorted(directory.glob("*.py")),
    ]
    for path in config_paths + list_weight_files(directory):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
    # Older models store the digest without the nested preprocessor config. A Hub snapshot's
    # directory name is its commit hash; a copy of the snapshot cannot be verified against it.
    accepted_revisions = [None, digest.hexdigest(), directory.resolve().name]
    if not (directory / PREPROCESSOR_CONFIG_FILENAME).is_file():
        nested_config = read_preprocessor_config(directory)
        if nested_config:
            digest.update(json.dumps(nested_config).encode())
    if revision not in (*accepted_revisions, digest.hexdigest()):
        raise HeedmapError(
            f"{name}: expected revision {revision}, got {digest.hexdigest()}: the files "
            "have changed. Restore them, or retrain the model."
        )
    return ModelLocation(name, directory, revision or digest.hexdigest())


def _resolve_timm_repository(name: str) -> str:
    if "." in name:
        return f"timm/{name}"
    # The default weights of an architecture are listed only in timm's registry.
    pretrained_config = import_extra("timm", extra="timm").models.get_pretrained_cfg(name)
    if pretrained_config is None or not pretrained_config.hf_hub_id:
        raise HeedmapError(
            f"{name}: neither a directory nor a pretrained timm model. "
            "A Hugging Face name includes its owner, as in facebook/dinov2-small."
        )
    return str(pretrained_config.hf_hub_id)


def _fetch_snapshot(repository: str, revision: str | None) -> Path:
    """Return the snapshot's directory in the Hugging Face cache, downloading missing files."""
    config_path = huggingface_hub.try_to_load_from_cache(
        repository, CONFIG_FILENAME, revision=revision
    )
    if not isinstance(config_path, str) or not _has_model_files(Path(config_path).parent):
        return _download_snapshot(repository, revision)
    directory = Path(config_path).parent
    if _is_missing_auxiliary_files(repository, directory):
        # Offline, the cached files may suffice. If they do not, loading reports it.
        with suppress(Exception):
            _download_snapshot(repository, directory.name)
    return directory


def _is_missing_auxiliary_files(repository: str, directory: Path) -> bool:
    """Return whether another program cached the weights without the preprocessing or the code."""
    config = read_json_config(directory / CONFIG_FILENAME)
    if "model_type" not in config:
        return False
    preprocessor_entry = huggingface_hub.try_to_load_from_cache(
        repository, PREPROCESSOR_CONFIG_FILENAME, revision=directory.name
    )
    return preprocessor_entry is None or ("auto_map" in config and not any(directory.glob("*.py")))


def _download_snapshot(repository: str, revision: str | None) -> Path:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    filenames = huggingface_hub.list_repo_files(repository, revision=revision)
    patterns = [
        CONFIG_FILENAME,
        PREPROCESSOR_CONFIG_FILENAME,
        _PARENT_CONFIG_FILENAME,
        *_select_weight_patterns(filenames),
    ]
    log.info("Downloading %s", repository)
    config_path = Path(
        huggingface_hub.hf_hub_download(repository, CONFIG_FILENAME, revision=revision)
    )
    if "auto_map" in read_json_config(config_path):
        patterns.append("*.py")
    commit = config_path.parent.name
    for filename in filenames:
        if any(fnmatch(filename, pattern) for pattern in patterns):
            huggingface_hub.hf_hub_download(repository, filename, revision=commit)
    if PREPROCESSOR_CONFIG_FILENAME not in filenames:
        # The failed request records the file's absence in the cache, so later runs stay offline.
        with suppress(OSError):
            huggingface_hub.hf_hub_download(
                repository, PREPROCESSOR_CONFIG_FILENAME, revision=commit
            )
    return config_path.parent


def _select_weight_patterns(filenames: Collection[str]) -> list[str]:
    name = next((name for name in _WEIGHT_FILENAMES if name in filenames), None)
    if name is None or CONFIG_FILENAME not in filenames:
        raise HeedmapError(
            "expected a transformers or timm model, "
            f"got a repository that lacks {CONFIG_FILENAME} or weights. {_CUSTOM_NETWORK_REMEDY}"
        )
    stem, extension = name.split(".")[:2]
    return [name, f"{stem}-*-of-*.{extension}"] if name.endswith(".json") else [name]


def list_weight_files(directory: Path) -> list[Path]:
    """Return the preferred checkpoint's file or shards, or an empty list if there is none."""
    candidates = (directory / name for name in _WEIGHT_FILENAMES)
    path = next(filter(Path.is_file, candidates), None)
    if path is None or path.suffix != ".json":
        return [path] if path else []
    shard_names = set(read_json_config(path)["weight_map"].values())
    return [directory / name for name in sorted(shard_names)]


def _has_model_files(directory: Path) -> bool:
    weight_paths = list_weight_files(directory)
    required_paths = [directory / CONFIG_FILENAME, *weight_paths]
    return bool(weight_paths) and all(path.is_file() for path in required_paths)


def _describe_hub_error(error: Exception, repository: str) -> str:
    from huggingface_hub import errors

    status_code = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, HeedmapError):
        return str(error)
    if isinstance(error, errors.RevisionNotFoundError):
        return "the required revision is no longer on the Hub. Copy it from another machine."
    if isinstance(error, errors.GatedRepoError) or status_code == 403:
        return (
            "access denied. If the model is gated, accept its terms at "
            f"https://huggingface.co/{repository} and run: hf auth login\n"
            "Or specify a directory that contains a copy."
        )
    if isinstance(error, errors.HFValidationError) or status_code in (401, 404):
        return (
            "neither a directory nor a model on the Hugging Face Hub. "
            "Check the name, or for a private model run: hf auth login"
        )
    return (
        f"not cached locally, and the download failed ({type(error).__name__}). Check the network "
        "and the disk, or run this on another machine and specify the copied directory:\n"
        f"hf download {repository} --local-dir DIRECTORY"
    )

"""The case script: a file with a case's previews and the overlays that the report renders.

A page opened from disk may load scripts but not fetch files, so the JSON is wrapped in a function
call (JSONP).
"""

import base64
import json
from pathlib import Path
from typing import Any

import xxhash
from jinja2.utils import htmlsafe_json_dumps

from heedmap.data.bag import Preview
from heedmap.utils.errors import translate_corruption_errors

_SCRIPT_PREFIX = "receiveCase("
_SCRIPT_SUFFIX = ");\n"
_SCRIPT_VERSION = 2
"""Increment this when the page can no longer render the content of earlier scripts."""

_CURRENT_HEADER = f'{_SCRIPT_PREFIX}{{"_form": {_SCRIPT_VERSION},'.encode()


def read_previews(results_directory: Path, case_id: str) -> list[Preview]:
    """Return one preview per source from a case's script, or an empty list if it has no script."""
    path = results_directory / get_script_path(case_id)
    if not path.exists():
        return []
    script = path.read_text(encoding="utf-8")
    payload = script.removeprefix(_SCRIPT_PREFIX).removesuffix(_SCRIPT_SUFFIX)
    with translate_corruption_errors(path):
        sources = json.loads(payload)["sources"]
    return [
        Preview(
            frames=tuple(map(base64.b64decode, source["frames"])),
            tissue_mask=source["mask"] and base64.b64decode(source["mask"]),
            regions=tuple(
                (x, y, side, base64.b64decode(encoded_jpeg))
                for x, y, side, encoded_jpeg in source.get("regions", ())
            ),
        )
        for source in sources
    ]


def get_script_path(case_id: str) -> str:
    """Return the path of a case's script, relative to the results directory.

    The name is a digest of `case_id`, so that it is valid in any file system and URL.
    """
    digest = xxhash.xxh3_64_hexdigest(case_id.encode())
    return f"report/{digest[:2]}/{digest[2:]}.js"


def format_case_script(case_id: str, sources: list[dict[str, Any]]) -> str:
    payload = htmlsafe_json_dumps({"_form": _SCRIPT_VERSION, "case": case_id, "sources": sources})
    return f"{_SCRIPT_PREFIX}{payload}{_SCRIPT_SUFFIX}"


def is_script_outdated(results_directory: Path, case_id: str) -> bool:
    """Return whether a case's script exists and has another version than `_SCRIPT_VERSION`."""
    path = results_directory / get_script_path(case_id)
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(len(_CURRENT_HEADER)) != _CURRENT_HEADER

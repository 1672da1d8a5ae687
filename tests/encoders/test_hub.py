import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from heedmap.encoders.hub import locate_model
from heedmap.utils.errors import HeedmapError

COMMIT = "c0ffee" + "0" * 34
CONFIG = b'{"model_type": "vit"}'
SHARD_NAMES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SHARD_INDEX = json.dumps({"weight_map": dict(enumerate(SHARD_NAMES))}).encode()
UNUSED_FILES = {"pytorch_model.bin": b"old", "README.md": b"card", "train.py": b"pass"}
FILES_BY_REPOSITORY = {
    "lab/plain": {"config.json": CONFIG, "model.safetensors": b"w", **UNUSED_FILES},
    "lab/shards": {
        "config.json": CONFIG,
        "preprocessor_config.json": b"{}",
        **UNUSED_FILES,
        "model.safetensors.index.json": SHARD_INDEX,
        **dict.fromkeys(SHARD_NAMES, b"shard"),
    },
    "timm/vit_x.tag": {"config.json": b'{"architecture": "vit_x"}', "pytorch_model.bin": b"w"},
    "lab/text": {"README.md": b"card"},
}
LOCATE_SCRIPT = """
import json, sys
from heedmap.encoders.hub import locate_model
for name in sys.argv[1:]:
    try:
        location = locate_model(name)
        filenames = sorted(path.name for path in location.directory.iterdir())
        print(json.dumps([location.name, location.revision, filenames]))
    except ValueError as error:
        print(json.dumps(str(error)))
assert not {"torch", "transformers"} & set(sys.modules)
"""


class MockHubHandler(BaseHTTPRequestHandler):
    """The subset of the Hugging Face Hub API that a download uses."""

    def do_GET(self):
        self.server.requests.append(self.path)
        segments = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
        repository = "/".join(segments[:2])
        files = FILES_BY_REPOSITORY.get(repository)
        if repository == "lab/gated":
            self.send_reply(403, "GatedRepo")
        elif files is None:
            self.send_reply(404, "RepoNotFound")
        elif segments[2] == "tree":
            tree = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            self.send_reply(200, body=json.dumps(tree).encode())
        elif segments[-1] in files:
            self.send_reply(200, body=files[segments[-1]])
        else:
            self.send_reply(404, "EntryNotFound")

    do_HEAD = do_GET

    def send_reply(self, status_code, error_code="", body=b""):
        self.send_response(status_code)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path):
    """A function that locates models on a mock Hub in a subprocess, and the Hub's request log."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment |= {"HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}

        def locate_models(*names, **variables):
            command = [sys.executable, "-c", LOCATE_SCRIPT, *names]
            output = subprocess.check_output(command, env=environment | variables, text=True)
            lines = output.splitlines()
            return [json.loads(line) for line in lines if not line.startswith("Downloading ")]

        yield locate_models, server.requests
        server.shutdown()


def test_locate_model_downloads_only_required_files_once(mock_hub):
    locate_models, requests = mock_hub
    sharded_filenames = [
        "config.json",
        *SHARD_NAMES,
        "model.safetensors.index.json",
        "preprocessor_config.json",
    ]
    expected = [
        ["lab/plain", COMMIT, ["config.json", "model.safetensors"]],
        ["lab/shards", COMMIT, sharded_filenames],
        ["timm/vit_x.tag", COMMIT, ["config.json", "pytorch_model.bin"]],
    ]
    assert locate_models("lab/plain", "hf-hub:lab/shards", "vit_x.tag") == expected
    requests.clear()
    assert locate_models(f"lab/plain@{COMMIT}", "lab/shards", "timm/vit_x.tag") == expected
    assert requests == []


def test_locate_model_reports_remedy_for_gated_missing_or_unreachable_model(mock_hub):
    locate_models, _ = mock_hub
    gated_error, missing_error, text_error = locate_models("lab/gated", "lab/missing", "lab/text")
    assert "accept its terms" in gated_error and "hf auth login" in gated_error
    assert "Check the name" in missing_error
    assert "lacks config.json or weights" in text_error
    assert "hf download lab/plain" in locate_models("lab/plain", HF_HUB_OFFLINE="1")[0]


@pytest.mark.parametrize(
    "modified_filename", ["config.json", "model.safetensors", "preprocessor_config.json"]
)
def test_directory_revision_depends_only_on_model_files(tmp_path, modified_filename):
    for filename in ("config.json", "model.safetensors", "preprocessor_config.json"):
        (tmp_path / filename).write_text("{}")
    revision = locate_model(str(tmp_path)).revision
    (tmp_path / "notes.txt").write_text("not a model file")
    assert locate_model(str(tmp_path), revision=revision).revision == revision
    (tmp_path / modified_filename).write_text("{ }")
    with pytest.raises(HeedmapError, match="have changed"):
        locate_model(str(tmp_path), revision=revision)


def test_locate_model_rejects_path_without_model(tmp_path):
    with pytest.raises(HeedmapError, match="save_pretrained"):
        locate_model(str(tmp_path))
    with pytest.raises(HeedmapError, match="not a directory"):
        locate_model(str(tmp_path / "absent"))
    with pytest.raises(HeedmapError, match="includes its owner"):
        locate_model("dinov2-small")

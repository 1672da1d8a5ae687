"""The HTTP behavior of the server, with a stub in place of a model."""

import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from heedmap.server import application
from heedmap.server.server import Server
from heedmap.server.upload_routes import UploadPredictor, UploadResult, UploadRouter
from heedmap.server.workspace import UploadWorkspace
from heedmap.utils import limits
from heedmap.utils.errors import HeedmapError
from tests.server.serving import (
    TIMEOUT_SECONDS,
    encode_multipart,
    list_stored_files,
    post_files,
    send_request,
    start_request,
    start_stalled_upload,
    wait_until,
)

LARGE_CONTENT = bytes(2**25)  # Larger than the socket buffers.


def echo_files(paths, _output_directory):
    """Return the content of each uploaded file by relative path, as JSON in `csv`."""
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    contents = {file.relative_to(paths[0].parent).as_posix(): file.read_text() for file in files}
    return UploadResult("", json.dumps(contents), [], [])


def start_server(predict=echo_files, port=None):
    workspace = UploadWorkspace()
    router = UploadRouter(UploadPredictor("stub", "", predict), workspace)
    return Server(router.routes, port, workspace.close)


def create_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def url(temporary_directory):
    with closing(start_server()) as server:
        yield server.local_url
        assert list_stored_files(temporary_directory) == []


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([("a/b/1.txt", b"1"), ("a/ü;%22%25.txt", b"")], {"a/b/1.txt": "1", 'a/ü;"%.txt': ""}),
        ([("a.ZIP", create_zip({"1.txt": "1", "__MACOSX/x": ""}))], {"a/1.txt": "1"}),
        ([("a.zip", create_zip({"b/1.txt": "1"}))], {"b/1.txt": "1"}),
    ],
    ids=["directory", "zip", "zip-of-directory"],
)
def test_upload_preserves_paths_and_content(url, files, expected):
    assert json.loads(post_files(url, files)["csv"]) == expected


def test_upload_rejects_invalid_file_names(url, tmp_path):
    for name in ("", "../a", "%2E%2E/a", str(tmp_path / "a"), "a%5Cb", "a%00"):
        assert "relative file name" in post_files(url, [(name, b"")])["error"]
    assert "Two files" in post_files(url, [("a", b""), ("a", b"")])["error"]


def test_upload_rejects_malformed_body(url):
    body = encode_multipart([("a", b"content")])
    for content, headers in [
        (body[:-8], {}),
        (encode_multipart([]), {}),
        (body, {"Content-Type": "text/plain"}),
    ]:
        response = send_request(url, "/upload", content, headers)
        assert response.status == 400
        assert b"multipart/form-data" in response.content


def test_upload_enforces_exact_limits(url, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UPLOAD_FILES", 2)
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 4)
    assert "error" not in post_files(url, [("a", b"12"), ("b", b"34")])
    assert "limit" in post_files(url, [("a", b"12"), ("b", b"345")])["error"]
    assert "limit" in post_files(url, [("a", b""), ("b", b""), ("c", b"")])["error"]


def test_upload_over_limit_is_rejected_before_queueing(url, temporary_directory):
    with closing(start_stalled_upload(url, temporary_directory)):
        response = send_request(url, "/upload", b"", {"Content-Length": 21 * 10**9})
    assert b"50,000 files or 20 GB" in response.content
    wait_until(lambda: not list_stored_files(temporary_directory))


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_rejection_reaches_client_with_unread_body(url, connection):
    headers = {"Connection": connection}
    body = encode_multipart([("../a", LARGE_CONTENT)])
    assert b"relative file name" in send_request(url, "/upload", body, headers).content
    response = send_request(url, "/upload", body, headers | {"Origin": "null"})
    assert (response.status, b"same-origin" in response.content) == (403, True)


def test_rejection_reaches_browser_with_unread_body(url, browser, tmp_path, monkeypatch):
    (tmp_path / "large.png").write_bytes(LARGE_CONTENT)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with browser.new_page() as page:
        page.goto(url)
        page.locator("#files").set_input_files(tmp_path / "large.png")
        assert "Set TMPDIR" in page.get_by_role("alert").inner_text()


def test_stalled_upload_times_out(url, temporary_directory, monkeypatch):
    monkeypatch.setattr(application, "_READ_TIMEOUT_SECONDS", 1)
    with closing(start_stalled_upload(url, temporary_directory)) as connection:
        assert "Send it again" in json.load(connection.getresponse())["error"]
        assert "error" not in post_files(url, [("a", b"")])


def test_upload_reports_internal_error(temporary_directory):
    with closing(start_server(lambda paths, output_directory: 1 / 0)) as server:
        response = send_request(server.local_url, "/upload", encode_multipart([("a", b"")]))
    assert (response.status, b"ZeroDivisionError" in response.content) == (500, True)


def test_middleware_rejects_other_hosts_and_origins(url):
    for headers in [
        {"Host": "example.org"},
        {"Host": "localhost.example.org"},
        {"Origin": "http://example.org"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ]:
        for path, body in [("/", None), ("/missing", None), ("/upload", b"")]:
            assert send_request(url, path, body, headers).status == 403, (headers, path)


def test_middleware_accepts_forwarded_port_and_navigation(url):
    forwarded_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    navigation_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers in (forwarded_headers, navigation_headers):
        response = send_request(url, "/", headers=headers)
        assert response.status == 200
        assert response.headers["Cache-Control"] == "no-store"
        assert response.headers["Content-Security-Policy"] == "frame-ancestors 'self'"
        assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert send_request(url, "/upload", b"", navigation_headers).status == 403


def test_server_skips_port_in_use_and_releases_its_port(url, temporary_directory):
    with closing(start_server()) as server:
        port = urlsplit(server.local_url).port
        assert port > urlsplit(url).port >= 7860
        with pytest.raises(HeedmapError, match="--port"):
            start_server(port=port)
    socket.create_server(("127.0.0.1", port)).close()
    assert len(list(temporary_directory.iterdir())) == 1


def test_server_runs_from_thread_and_close_aborts_uploads(temporary_directory, caplog):
    with (
        ThreadPoolExecutor() as executor,
        closing(executor.submit(start_server).result()) as server,
    ):
        blocking_future = executor.submit(server.block_thread)
        with (
            closing(start_stalled_upload(server.local_url, temporary_directory)),
            closing(start_request(server.local_url, "/upload", encode_multipart([("a", b"")]))),
        ):
            server.close()
            blocking_future.result(TIMEOUT_SECONDS)
            assert list(temporary_directory.iterdir()) == []
            assert not server._thread.is_alive()
    assert caplog.text == ""


def test_close_stops_running_job(temporary_directory):
    has_started = threading.Event()

    def write_until_error(_paths, output_directory):
        while True:
            (output_directory / "features").write_bytes(b"x")
            has_started.set()

    with closing(start_server(write_until_error)) as server:
        connection = start_request(server.local_url, "/upload", encode_multipart([("a", b"")]))
        assert has_started.wait(TIMEOUT_SECONDS)
    connection.close()
    assert list(temporary_directory.iterdir()) == []


def test_signal_handlers_stay_until_last_server_closes(temporary_directory):
    expected = signal.getsignal(signal.SIGTERM)
    with closing(start_server()) as first_server, closing(start_server()):
        first_server.close()
        assert callable(signal.getsignal(signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) == expected


def test_import_is_lazy_and_changes_no_global_setting():
    script = """
import logging, signal, sys
import heedmap.cli
heedmap.cli.cli(["--help"], standalone_mode=False)
assert not {"starlette", "uvicorn"} & sys.modules.keys()
def get_settings():
    return [logging.root.level, *logging.root.handlers, *map(signal.getsignal, signal.Signals)]
expected = get_settings()
import heedmap.server.application, heedmap.server.server
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", script], check=True)

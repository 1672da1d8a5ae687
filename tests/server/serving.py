"""Helpers that run the app, and use it from a browser or an HTTP client."""

import json
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from playwright.sync_api import expect

from heedmap.commands.app import app
from tests.report.browser import open_monitored_page

TIMEOUT_SECONDS = 60
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=BOUNDARY"}


@contextmanager
def open_app_page(browser, model, **options):
    """Yield the app's page. A console error or a request to another origin fails the test."""
    with (
        closing(app(model, device="cpu", block=False, **options)) as server,
        open_monitored_page(browser, allowed_url_prefixes=(server.local_url,)) as (page, _),
    ):
        page.goto(server.local_url)
        yield page


def select_files(page, paths):
    """Select a list of files, or a directory."""
    page.locator("#files" if isinstance(paths, list) else "#directory").set_input_files(paths)


def wait_for_result(page):
    """Wait for the selected upload, and return the frame that shows its result."""
    status = page.locator("#messages").get_by_role("status")
    expect(status).to_have_count(0, timeout=1000 * TIMEOUT_SECONDS)
    return page.frame_locator("iframe")


def upload_files(page, paths):
    upload_count = page.locator("#uploads button").count()
    select_files(page, paths)
    expect(page.locator("#uploads button")).to_have_count(upload_count + 1)
    return wait_for_result(page)


def encode_multipart(files):
    """Return the request body for (name, content) pairs."""
    header = '--BOUNDARY\r\nContent-Disposition: form-data; name="files"; filename="{}"\r\n\r\n'
    parts = (header.format(name).encode() + content + b"\r\n" for name, content in files)
    return b"".join(parts) + b"--BOUNDARY--\r\n"


def start_request(url, path, body=None, headers=None):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)
    method, default_headers = ("GET", {}) if body is None else ("POST", MULTIPART_HEADERS)
    connection.request(method, path, body, default_headers | (headers or {}))
    return connection


def send_request(url, path, body=None, headers=None):
    """Return the response, with its body as `content`."""
    with closing(start_request(url, path, body, headers)) as connection:
        response = connection.getresponse()
        response.content = response.read()
    return response


def post_files(url, files, headers=None):
    return json.loads(send_request(url, "/upload", encode_multipart(files), headers).content)


def list_stored_files(temporary_directory):
    paths = temporary_directory.glob("heedmap*/**/*")
    return [path.name for path in paths if path.is_file() and path.name != "lock"]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_stalled_upload(url, temporary_directory):
    """Return an open connection whose first file is on disk, and whose second never ends."""
    body = encode_multipart([("scan/1.dcm", b"x" * 2**21), ("scan/2.dcm", b"x" * 100)])
    stalled_count = list_stored_files(temporary_directory).count("2.dcm")
    connection = start_request(url, "/upload", body[:-50], {"Content-Length": len(body)})
    wait_until(lambda: list_stored_files(temporary_directory).count("2.dcm") > stalled_count)
    return connection

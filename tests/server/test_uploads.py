"""The app on a trained model: each upload gets its own result, and no file persists."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import zipfile

import cv2
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import heedmap
from heedmap.utils import limits
from tests.cohorts import FAST_ENCODER_OPTIONS, build_cli_command, create_radiograph
from tests.io.builders import create_phantom, write_series
from tests.report.browser import download_file, wait_for_render
from tests.server.serving import (
    list_stored_files,
    open_app_page,
    post_files,
    select_files,
    start_stalled_upload,
    upload_files,
    wait_for_result,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def upload_root(tmp_path_factory):
    """The temporary directory of the module-scoped server."""
    directory = tmp_path_factory.mktemp("upload_root")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(directory))
        yield directory


@pytest.fixture(scope="module")
def app_page(browser, radiograph_model, upload_root):
    with open_app_page(browser, radiograph_model.folder) as page:
        yield page


def write_radiograph(path, spot_position=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, create_radiograph(np.random.default_rng(5), spot_position))
    return path


def test_page_shows_model_name_and_input_formats(app_page):
    assert app_page.url.startswith("http://127.0.0.1:")
    assert app_page.locator("h1").inner_text() == "model"
    text = app_page.locator("#upload-panel").inner_text()
    assert "PNG" in text and '"spot"' in text


def test_upload_is_queued_and_keeps_its_result(app_page, upload_root, tmp_path):
    negative_path = write_radiograph(tmp_path / "negative" / "1.png")
    positive_path = write_radiograph(tmp_path / "positive" / "1.png", (40, 40))
    stalled_connection = start_stalled_upload(app_page.url, upload_root)
    for path in (negative_path, positive_path):
        select_files(app_page, path.parent)
    expect(app_page.locator("#messages")).to_have_text("positive is queued.")
    stalled_connection.close()
    wait_for_render(wait_for_result(app_page))
    expect(wait_for_result(app_page).locator("#case-summary")).to_contain_text("Positive for spot")
    app_page.locator("#uploads").get_by_role("button", name="negative").click()
    expect(wait_for_result(app_page).locator("#case-summary")).to_contain_text("Negative for spot")
    assert list_stored_files(upload_root) == []


@pytest.mark.parametrize("input_method", ["directory", "zip", "dragged"])
def test_upload_matches_predict(app_page, radiograph_model, tmp_path, input_method):
    dataset = tmp_path / "dataset"
    spot_positions = {"A/1.png": None, "B/1.png": (90, 50), 'B/=2 "ü" %22.png': None}
    for name, spot_position in spot_positions.items():
        write_radiograph(dataset / name, spot_position)
    if input_method == "dragged":
        upload_count = app_page.locator("#uploads button").count()
        session = app_page.context.new_cdp_session(app_page)
        data = {"items": [], "files": [str(dataset)], "dragOperationsMask": 1}
        for step in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": step, "x": 700, "y": 25, "data": data})
        expect(app_page.locator("#uploads button")).to_have_count(upload_count + 1)
    else:
        upload_files(
            app_page,
            [shutil.make_archive(dataset, "zip", dataset)] if input_method == "zip" else dataset,
        )
    expect(wait_for_result(app_page).locator("#case-table a")).to_have_count(3)
    results = radiograph_model.predict(dataset, out=tmp_path / "results")
    expected = pd.read_csv(results.folder / "predictions.csv")
    actual = pd.read_csv(download_file(app_page, "the table", tmp_path))
    pd.testing.assert_frame_equal(actual, expected)
    other_page = app_page.context.new_page()
    other_page.goto(download_file(app_page, "the report", tmp_path).as_uri())
    other_page.get_by_role("link", name="B/1").click()
    wait_for_render(other_page)
    assert other_page.locator("#main-pane canvas").is_visible()
    other_page.close()


@pytest.mark.usefixtures("temporary_directory")  # Keeps the training cache out of `upload_root`.
def test_upload_keeps_scans_separate_and_applies_series_option(browser, tmp_path):
    scans = {
        f"s{seed}": heedmap.Volume(create_phantom(3, seed=seed), spacing=(5, 1, 1))
        for seed in range(8)
    }
    labels = pd.DataFrame({"id": list(scans), "bleed": np.arange(8) % 2})
    heedmap.train(
        scans, labels=labels, out=tmp_path / "model", folds=2, epochs=1, **FAST_ENCODER_OPTIONS
    )
    for seed, name in enumerate("AB"):
        write_series(
            tmp_path / "both" / name, create_phantom(4, seed=seed), SeriesDescription="thin"
        )
    with open_app_page(browser, tmp_path / "model", series="thin", modality="CT") as page:
        links = upload_files(page, tmp_path / "both").locator("#case-table a")
        expect(links).to_have_count(2)
        assert sorted(links.all_text_contents()) == ["A", "B"]
        result = upload_files(page, sorted((tmp_path / "both" / "A").iterdir()))
        expect(result.locator("#case-id")).to_contain_text("and 3 more")


def test_upload_lists_unread_files(app_page, tmp_path):
    write_radiograph(tmp_path / "mixed" / "valid.png")
    (tmp_path / "mixed" / "truncated.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (tmp_path / "mixed" / "<b>scan.xyz").write_bytes(b"?")
    upload_files(app_page, tmp_path / "mixed")
    actual = sorted(app_page.locator("#unread dt").all_text_contents())
    assert actual == ["<b>scan.xyz", "truncated"]
    assert "heedmap-uploads" not in app_page.locator("#unread").text_content()
    upload_files(app_page, [tmp_path / "mixed" / "truncated.png"])
    assert "No case could be read" in app_page.get_by_role("alert").inner_text()
    assert app_page.locator("iframe").count() == 0


def test_upload_accepts_same_file_from_two_tabs(app_page, tmp_path):
    path = write_radiograph(tmp_path / "same.png", (40, 40))
    other_page = app_page.context.new_page()
    other_page.goto(app_page.url)
    for page in (other_page, app_page):
        select_files(page, [path])
    for page in (other_page, app_page):
        expect(page.locator("#uploads button").last).to_contain_text("same.png")
        expect(wait_for_result(page).locator("#case-id")).to_have_text("same")
    other_page.close()


def test_upload_rejects_invalid_names_and_archives(app_page, upload_root, tmp_path, monkeypatch):
    assert "relative file name" in post_files(app_page.url, [("../out.png", b"")])["error"]
    assert "corrupt" in post_files(app_page.url, [("truncated.zip", b"PK")])["error"]
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.png", bytes(10**6))
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 10**5)
    zip_content = (tmp_path / "big.zip").read_bytes()
    assert "heedmap predict" in post_files(app_page.url, [("big.zip", zip_content)])["error"]
    assert list_stored_files(upload_root) == []


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_app_starts_behind_proxy_and_deletes_uploads_on_signal(
    radiograph_model, tmp_path, signal_number
):
    with socket.create_server(("127.0.0.1", 0)) as proxy_socket:
        proxy = f"http://127.0.0.1:{proxy_socket.getsockname()[1]}"
        environment = os.environ | {"TMPDIR": str(tmp_path), "http_proxy": proxy, "no_proxy": ""}
        with subprocess.Popen(
            build_cli_command("app", radiograph_model.folder),
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        ) as process:
            try:
                url = next(line for line in process.stdout if "http://" in line).split()[1]
                connection = start_stalled_upload(url, tmp_path)
            finally:
                process.send_signal(signal_number)
            assert process.wait(20) == -signal_number
    connection.close()
    if signal_number == signal.SIGKILL:  # The next start deletes the stale workspace.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(tmp_path))
            heedmap.app(radiograph_model.folder, block=False).close()
    assert list(tmp_path.glob("heedmap*")) == []

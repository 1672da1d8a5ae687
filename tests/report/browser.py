"""Chromium helpers. Any console error or external network request fails the test."""

import io
import shutil
from base64 import b64decode
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=_FLAGS)
        yield browser
        browser.close()


@contextmanager
def open_monitored_page(browser, *, allowed_url_prefixes=("file:",)):
    """Yield a page and its list of errors, which must be empty on exit."""
    context = browser.new_context(viewport={"width": 1400, "height": 850})
    page = context.new_page()
    prefixes = (*allowed_url_prefixes, "data:", "blob:")
    errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on(
        "request", lambda request: request.url.startswith(prefixes) or errors.append(request.url)
    )
    try:
        yield page, errors
    finally:
        context.close()
        assert not errors


def wait_for_render(page):
    """Wait until the open case is rendered."""
    page.locator('#case[aria-busy="false"]').wait_for()


def read_canvas_pixels(page):
    """Return the RGBA pixels of the main canvas."""
    url = page.locator("#main-pane canvas").evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(b64decode(url.split(",")[1])))).astype(int)


def read_caption(page):
    return page.locator("#main-pane .caption").inner_text()


def open_case(page, results, case_id):
    page.goto(results.report.as_uri())
    page.get_by_label("Search IDs").fill(case_id)
    page.get_by_role("link", name=case_id, exact=True).click()
    wait_for_render(page)


def click_case_button(page, name):
    """Click the case page's first button whose name contains `name`, and wait for rendering."""
    page.locator("#case").get_by_role("button", name=name).first.click()
    wait_for_render(page)


def read_source_pixels(page):
    """Return the main canvas's pixels, cropped to the source."""
    pixels = read_canvas_pixels(page)
    is_opaque = pixels[..., 3] == 255  # The scale bar is opaque too, but stays under the threshold.
    rows, columns = (np.flatnonzero(is_opaque.mean(axis) > 0.25) for axis in (1, 0))
    return pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def compute_centroid(mask, size):
    """Return the (x, y) centroid of a boolean mask, scaled to `size`, which is (width, height)."""
    rows, columns = np.nonzero(mask)
    return (np.array([columns.mean(), rows.mean()]) + 0.5) / mask.shape[::-1] * size


def compute_red_blue_difference(pixels):
    return pixels[..., 0] - pixels[..., 2]


def locate_heatmap_peak(page, source_size):
    pixels = read_source_pixels(page)
    width, height = source_size
    assert pixels.shape[1] / pixels.shape[0] == pytest.approx(width / height, rel=0.01)
    return compute_centroid(compute_red_blue_difference(pixels) > 100, source_size)


def locate_annotation_box(page, source_width):
    """Return (xmin, ymin, xmax, ymax) of the green annotation in source pixels, or None."""
    pixels = read_source_pixels(page)
    points = np.argwhere(pixels[..., 1] - pixels[..., [0, 2]].max(2) > 50)[:, ::-1]
    if not len(points):
        return None
    return np.array([*points.min(0), *points.max(0)]) * source_width / pixels.shape[1]


def download_file(page, name, output_directory):
    with page.expect_download() as download:
        page.get_by_role("button", name=f"Download {name}").click()
    path = output_directory / download.value.suggested_filename
    download.value.save_as(path)
    return path

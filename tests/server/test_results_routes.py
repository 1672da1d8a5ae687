"""The app on a results directory with one slide."""

import shutil
from contextlib import closing

import pandas as pd
import pytest

import heedmap
from heedmap.results.previews import get_script_path
from tests.cohorts import FAST_ENCODER_OPTIONS
from tests.io import pyramids
from tests.server.serving import send_request

pytestmark = pytest.mark.slow

TILE_PATH = "/tile?case=slide0&part=0&x=0&y=0&side=512"


def write_slide(path, seed):
    return pyramids.write_pyramid(path, pyramids.create_synthetic_tissue(672, 672, seed))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("slides")
    paths = [write_slide(root / "slides" / f"slide{index}.tif", index) for index in range(8)]
    labels = pd.DataFrame({"id": [path.stem for path in paths], "lesion": [0, 1] * 4})
    model = heedmap.train(
        root / "slides",
        labels=labels,
        out=root / "model",
        folds=2,
        epochs=1,
        **FAST_ENCODER_OPTIONS,
    )
    return model.predict(paths[0], out=root / "results")


@pytest.fixture(scope="module")
def url(results):
    with closing(heedmap.app(results.folder, block=False)) as server:
        yield server.local_url


def test_router_serves_only_report_scripts_and_tiles(url):
    for path in ("/", "/index.html", f"/{get_script_path('slide0')}", TILE_PATH):
        response = send_request(url, path)
        assert (response.status, bool(response.content)) == (200, True)
        assert send_request(url, path, headers={"Sec-Fetch-Site": "same-site"}).status == 403
    for path in (
        "/predictions.csv",
        "/report/../predictions.csv",
        "/tile",
        TILE_PATH.replace("part=0", "part=1"),
    ):
        assert send_request(url, path).status == 404
    assert send_request(url, TILE_PATH.replace("x=0", "x=-1")).content == b""


def test_tile_cannot_be_embedded_by_another_origin(url, browser):
    script = """src => new Promise((resolve) => Object.assign(new Image(),
        { src, onload: () => resolve(true), onerror: () => resolve(false) }))"""
    with browser.new_page() as page:
        for page_url, expected in [(url, True), (url.replace("127.0.0.1", "localhost"), False)]:
            page.goto(page_url)
            assert page.evaluate(script, url + TILE_PATH[1:]) == expected


@pytest.mark.parametrize("is_moved", [False, True])
def test_changed_slide_is_not_served(results, tmp_path, caplog, request, is_moved):
    path = results.folder.parent / "slides" / "slide0.tif"
    original_path = path
    copy_path = shutil.copy2(path, tmp_path / path.name)
    if is_moved:
        path = copy_path
    else:
        request.addfinalizer(lambda: shutil.copy2(copy_path, original_path))

    def get_tile():
        slides_directory = tmp_path if is_moved else None
        with closing(heedmap.app(results.folder, slides=slides_directory, block=False)) as server:
            return send_request(server.local_url, TILE_PATH).content

    assert get_tile().startswith(b"\xff\xd8")
    write_slide(path, seed=99)
    assert get_tile() == b""
    assert "changed since" in caplog.text

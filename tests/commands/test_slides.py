"""Whole-slide images, from training to the QuPath export."""

import io
import json
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import openslide
import pytest
from PIL import Image

import heedmap
from heedmap.results.previews import get_script_path
from tests.io import pyramids
from tests.report.browser import wait_for_render
from tests.server.serving import open_app_page

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["synthetic", "real"])
def slide_cohort(request, tmp_path_factory):
    """A directory with `slides/`, `labels.csv`, `outlines/` and a trained `model/`."""
    root = tmp_path_factory.mktemp("slides")
    if request.param == "real":
        tissue = pyramids.read_real_tissue(request.getfixturevalue("data_directory"))
    else:
        tissue = pyramids.create_synthetic_tissue()
    pyramids.write_slide_cohort(root, tissue, 20)
    heedmap.train(root / "slides", labels=root / "labels.csv", out=root / "model", size=112)
    return root


def test_heatmap_overlaps_polygon_annotations(slide_cohort):
    metrics = heedmap.evaluate(
        slide_cohort / "model",
        labels=slide_cohort / "labels.csv",
        outlines=slide_cohort / "outlines",
    )
    assert metrics["patients"] == 10
    for name in ("auroc", "pointing", "tile_auroc"):
        assert metrics["mean"][name]["value"] >= 0.8


def test_predict_explains_top_tiles_exports_all_and_notes_corrupt_ones(slide_cohort, tmp_path):
    model = slide_cohort / "model"
    results = heedmap.predict(model, slide_cohort / "slides", out=tmp_path / "results")
    case = max(results.values(), key=lambda case: case.probability[0])
    actual = [(instance.map.shape, instance.picture[:2]) for instance in case.where.closeups]
    jpeg_signature = b"\xff\xd8"
    assert actual == [((8, 8), jpeg_signature)] * 3
    heedmap.export(results, to="qupath", out=tmp_path / "qupath")
    tiles = json.loads((tmp_path / "qupath" / f"{case.case}.geojson").read_text())["features"]
    assert len(tiles) == len(case.where.coords)

    path = pyramids.write_pyramid(
        tmp_path / "corrupt" / "corrupt.tif", pyramids.create_synthetic_tissue()
    )
    pyramids.corrupt_tile(path, 7, level=1)
    corrupt_case = heedmap.predict(model, path, out=tmp_path / "corrupt-results")["corrupt"]
    assert "tiles were corrupt" in " ".join(corrupt_case.where.geometry[0].notes)


def test_tile_attributions_rarely_peak_in_corners(slide_cohort, tmp_path):
    results = heedmap.predict(
        slide_cohort / "model", slide_cohort / "slides", out=tmp_path / "results"
    )
    heatmaps = [instance.map for case in results.values() for instance in case.where.closeups]
    peaks = np.array([np.unravel_index(heatmap.argmax(), heatmap.shape) for heatmap in heatmaps])
    assert len(heatmaps) > 20 and np.isin(peaks, (0, 7)).all(1).mean() < 0.1


def test_report_embeds_slide_regions_and_app_serves_full_resolution(
    slide_cohort, browser, tmp_path
):
    model = slide_cohort / "model"
    results = heedmap.predict(model, slide_cohort / "slides", out=tmp_path / "results")
    negative_case_id = min(results.values(), key=lambda case: case.probability[0]).case
    script = (results.folder / get_script_path(negative_case_id)).read_text()
    sources = json.loads(script[script.index("{") : script.rindex("}") + 1])["sources"]
    assert sources[0]["regions"] and len(script) < 3_000_000

    large_slide = tmp_path / "large" / "large.tif"
    pyramids.write_pyramid(large_slide, np.tile(pyramids.create_synthetic_tissue(), (3, 3, 1)))
    results = heedmap.predict(model, large_slide, out=tmp_path / "large results")
    moved_directory = large_slide.parent.rename(tmp_path / "moved")
    with open_app_page(browser, results.folder, slides=moved_directory) as page:
        page.locator("#case-table a").click()
        wait_for_render(page)
        with page.expect_response(lambda response: "side=512" in response.url) as response_info:
            page.locator(".gallery button").first.click()
            page.locator("#main-pane canvas").hover()
            page.mouse.wheel(0, -300)
        query = dict(parse_qsl(urlsplit(response_info.value.url).query))
        actual = np.array(Image.open(io.BytesIO(response_info.value.body())), float)
        with openslide.OpenSlide(moved_directory / "large.tif") as slide:
            origin = int(query["x"]), int(query["y"])
            expected = np.array(slide.read_region(origin, 0, (512, 512)))
        is_opaque = expected[..., 3] > 0
        assert np.corrcoef(actual[is_opaque].ravel(), expected[is_opaque, :3].ravel())[0, 1] > 0.9
        assert page.request.get(f"{page.url.split('#')[0]}predictions.csv").status == 404

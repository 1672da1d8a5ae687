"""The case page, verified by reading pixels from its canvas."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from heedmap.data.prediction import Peak
from heedmap.report.color_scales import LAYER_SCALES
from heedmap.report.index import render_standalone_page
from heedmap.report.results_api import Results
from heedmap.results.previews import get_script_path
from tests.report import cohorts
from tests.report.browser import (
    click_case_button,
    compute_centroid,
    compute_red_blue_difference,
    locate_annotation_box,
    locate_heatmap_peak,
    open_case,
    open_monitored_page,
    read_canvas_pixels,
    read_caption,
    read_source_pixels,
    wait_for_render,
)


def measure_heatmap_intensity(page):
    """Return the maximum of red minus blue, which is positive only for a positive heatmap."""
    return compute_red_blue_difference(read_source_pixels(page)).max()


@pytest.mark.parametrize(
    ("case_id", "size", "expected_mass_peak", "expected_effusion_peak"),
    [
        ("image", (1200, 400), (975, 75), (225, 325)),
        ("image without preview", (1200, 400), (975, 75), (225, 325)),
        ("slide", (4000, 2000), (3030, 1370), (500, 300)),
    ],
)
def test_heatmap_peaks_at_selected_finding(
    page, all_kinds_results, case_id, size, expected_mass_peak, expected_effusion_peak
):
    tolerance = size[0] / 250
    open_case(page, all_kinds_results, case_id)
    assert locate_heatmap_peak(page, size) == pytest.approx(expected_mass_peak, abs=tolerance)
    click_case_button(page, "Effusion")
    assert locate_heatmap_peak(page, size) == pytest.approx(expected_effusion_peak, abs=tolerance)


def test_layers_render_differently_for_every_kind(page, all_kinds_results):
    for case_id in set(cohorts.EVIDENCE_FACTORIES) - {"no evidence"}:
        open_case(page, all_kinds_results, case_id)
        data_urls = set()
        for scale in LAYER_SCALES:
            click_case_button(page, scale.title)
            canvas = page.locator("#main-pane canvas")
            data_urls.add(canvas.evaluate("canvas => canvas.toDataURL()"))
        assert len(data_urls) == len(LAYER_SCALES), case_id


def test_case_page_opens_top_source_and_has_heatmap_per_source(page, all_kinds_results):
    open_case(page, all_kinds_results, "two views")
    assert locate_heatmap_peak(page, (200, 400)) == pytest.approx((50, 350), abs=12)
    click_case_button(page, "File 1")
    assert measure_heatmap_intensity(page) <= 0


def test_default_layer_is_transparent_for_negative_scores(page, tmp_path):
    evidence, previews = cohorts.create_image_evidence()
    scores = np.random.default_rng(0).uniform(-9, -1, evidence.evidence.shape)
    evidence = replace(evidence, score=scores, evidence=np.full_like(scores, -1))
    prediction = cohorts.create_prediction("a", [0.1, 0.1], evidence)
    open_case(page, cohorts.write_results(tmp_path, [(prediction, previews)]), "a")
    assert np.abs(read_source_pixels(page)[..., :3] - 90).max() < 15
    click_case_button(page, "Evidence")
    assert measure_heatmap_intensity(page) < -80


def test_peak_and_region_are_drawn_unless_call_is_negative(page, tmp_path):
    def read_white_mask():
        return read_source_pixels(page)[..., :3].min(axis=2) > 170

    evidence, previews = cohorts.create_volume_evidence()
    peaks = (Peak(0, 84, 8, 7, 0.83), Peak(0, 36, 40, 2, 0.4))
    prediction = cohorts.create_prediction("a", [0.9, 0.1], evidence, peaks=peaks)
    open_case(page, cohorts.write_results(tmp_path, [(prediction, previews)]), "a")
    mask = read_white_mask()
    assert compute_centroid(mask, (96, 64)) == pytest.approx((84, 8), abs=3)
    assert np.ptp(np.argwhere(mask)[:, 1]) / mask.shape[1] == pytest.approx(0.25, abs=0.04)
    page.get_by_label("Peak, confidence 83%").uncheck()
    assert not read_white_mask().any()
    page.get_by_label("Peak, confidence 83%").check()
    click_case_button(page, "Effusion")
    assert not read_white_mask().any()


def test_case_page_opens_source_with_peak(page, tmp_path):
    evidence, previews = cohorts.create_two_view_evidence()
    peaks = (Peak(1, 50, 350, np.nan, 0.5),) * 2
    prediction = cohorts.create_prediction("a", [0.9, 0.1], evidence, peaks=peaks)
    open_case(page, cohorts.write_results(tmp_path, [(prediction, previews)]), "a")
    assert locate_heatmap_peak(page, (200, 400)) == pytest.approx((50, 350), abs=12)


def test_opacity_follows_shortcut_and_slider(page, all_kinds_results):
    open_case(page, all_kinds_results, "image")
    default_intensity = measure_heatmap_intensity(page)
    page.keyboard.press("m")
    assert measure_heatmap_intensity(page) == 0
    page.keyboard.press("m")
    assert measure_heatmap_intensity(page) == default_intensity
    page.get_by_label("Opacity").fill("0.3")
    assert 0 < measure_heatmap_intensity(page) < default_intensity / 2


def test_boxes_are_drawn_only_for_their_finding(page, all_kinds_results):
    open_case(page, all_kinds_results, "image")
    assert locate_annotation_box(page, 1200) is None
    click_case_button(page, "Effusion")
    assert locate_annotation_box(page, 1200) == pytest.approx((600, 100, 800, 300), abs=3)
    page.get_by_label("Annotations").uncheck()
    assert locate_annotation_box(page, 1200) is None


def test_volume_view_opens_top_slice_and_scrolls(page, all_kinds_results):
    def read_slice_index():
        return round(read_source_pixels(page)[-30, 30, 1] / 10)

    open_case(page, all_kinds_results, "volume")
    assert (read_slice_index(), read_caption(page)) == (7, "Slice 7 (file 8) · Score +10")
    interior_pixels = read_source_pixels(page)[9:-9, 9:-9]
    peak_x, peak_y = compute_centroid(compute_red_blue_difference(interior_pixels) > 100, (1, 1))
    assert peak_x > 0.8 and peak_y < 0.2
    page.keyboard.press("ArrowDown")
    page.get_by_text("Slice 8 (file 9)").wait_for()
    assert read_slice_index() == 8
    assert measure_heatmap_intensity(page) <= 0
    page.locator(".viewport").hover()
    for expected_index in (7, 6):
        page.mouse.wheel(0, -100)
        page.get_by_text(f"Slice {expected_index} (file").wait_for()
    assert read_slice_index() == 6
    click_case_button(page, "Effusion")
    assert read_slice_index() == 2


def test_slide_view_shows_mask_and_top_tile_and_pans_and_zooms(page, all_kinds_results):
    def read_green_mask():
        pixels = read_canvas_pixels(page)
        return pixels[..., 1] - pixels[..., 0] > 150

    open_case(page, all_kinds_results, "slide")
    assert "2 tiles were corrupt" in page.locator("#case-notes").inner_text()
    page.get_by_label("Tissue mask").check()
    pixels = read_source_pixels(page)
    assert pixels[-60, 300, 0] < 120 < pixels[20, 150, 0]

    click_case_button(page, "3030, 1370")
    tile_color = np.median(read_canvas_pixels(page)[280:300, 380:400], (0, 1))
    assert compute_red_blue_difference(tile_color) > 60  # The heatmap is visible at high zoom.
    page.keyboard.press("m")
    initial_mask = read_green_mask()
    assert compute_centroid(initial_mask, (1, 1)) == pytest.approx((0.5, 0.5), abs=0.01)

    canvas_size = initial_mask.shape[::-1]
    initial_centroid = compute_centroid(initial_mask, canvas_size)
    page.mouse.move(600, 400)
    page.mouse.down()
    page.mouse.move(660, 430)
    page.mouse.up()
    actual_shift = compute_centroid(read_green_mask(), canvas_size) - initial_centroid
    assert actual_shift == pytest.approx((60, 30), abs=2)

    page.mouse.wheel(0, -100)
    page.wait_for_function("() => new Promise(requestAnimationFrame)")
    assert read_green_mask().sum() > 1.3 * initial_mask.sum()


def test_profile_shows_single_peak_among_thousands_of_rows(page, all_kinds_results):
    open_case(page, all_kinds_results, "features")
    assert read_caption(page) == "Row 1234 · Score +10"
    peak_mask = compute_red_blue_difference(read_canvas_pixels(page)) > 150
    assert compute_centroid(peak_mask, (1, 1))[0] == pytest.approx(0.29, abs=0.03)


def test_case_page_shows_estimates_without_evidence(page, all_kinds_results):
    open_case(page, all_kinds_results, "no evidence")
    assert "No evidence was stored" in page.locator("#main-pane").inner_text()
    actual = page.locator(".finding").first.inner_text().split("\n")
    assert actual == ["Mass", "positive", "0.90", "0.76–0.92 · threshold 0.40"]


def test_case_page_reports_missing_script(browser, all_kinds_results, tmp_path):
    shutil.copytree(all_kinds_results.folder, tmp_path / "copy")
    (tmp_path / "copy" / get_script_path("image")).unlink()
    with open_monitored_page(browser) as (page, errors):
        open_case(page, Results(tmp_path / "copy"), "image")
        assert "Keep the report directory" in page.locator("#main-pane").inner_text()
        assert "ERR_FILE_NOT_FOUND" in errors.pop()


def test_standalone_page_is_self_contained(page, all_kinds_results):
    page.set_content(render_standalone_page(all_kinds_results))
    page.get_by_role("link", name="image", exact=True).click()
    wait_for_render(page)
    assert locate_heatmap_peak(page, (1200, 400)) == pytest.approx((975, 75), abs=5)

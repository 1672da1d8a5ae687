"""The cohort page: the metrics panel, the case table, and navigation."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import heedmap
from heedmap.evaluation.evaluation import Evaluation
from heedmap.report.index import write_report
from heedmap.results.ground_truth import GroundTruth
from heedmap.utils.errors import Failure
from tests.cohorts import write_bags
from tests.report import cohorts
from tests.report.browser import open_case, read_caption, wait_for_render
from tests.report.cohorts import FINDINGS, create_metrics, create_prediction, write_results

# (probabilities, labels) for Mass and Effusion, by case ID.
CASES = {
    "correct 2": ([0.90, 0.10], [1, 0]),
    "correct 10": ([0.05, 0.70], [0, 1]),
    "false-positive": ([0.80, 0.20], [0, 0]),
    "false-negative": ([0.15, 0.01], [0, 1]),
    "ood": ([0.42, 0.12], [0, 0]),
    "unlabeled": ([0.95, 0.30], [np.nan, np.nan]),
}


@pytest.fixture(scope="module")
def validation_results(tmp_path_factory):
    cases = [
        (create_prediction(case_id, probabilities, is_ood=case_id == "ood"), [])
        for case_id, (probabilities, _) in CASES.items()
    ]
    return write_results(
        tmp_path_factory.mktemp("validation"),
        cases,
        label_fold_pairs=[(labels, row % 2) for row, (_, labels) in enumerate(CASES.values())],
        metrics=create_metrics(FINDINGS, 6) | {"notes": ["Too few cases."]},
        failures=[Failure("corrupt", "corrupt.png: the file is truncated")],
        info_overrides={"notes": ["No patients were found."]},
    )


def read_column(page, position=1):
    return page.locator(f"#case-table td:nth-child({position})").all_inner_texts()


def read_case_ids(page):
    return page.locator("#case-table a").all_text_contents()


def test_cohort_page_shows_notes_failures_and_metrics(page, validation_results):
    page.goto(validation_results.report.as_uri())
    text = page.locator("body").inner_text()
    for expected in (
        "No patients were found.",
        "Too few cases.",
        "the file is truncated",
        "0.71–0.91",
    ):
        assert expected in text
    assert "75% of calls" in text
    assert page.content().count("not a medical device") == 1
    html = validation_results.report.read_text(encoding="utf-8")
    assert str(validation_results.folder) not in html
    plot_titles = page.locator("#plots figcaption").all_inner_texts()
    assert plot_titles == ["ROC", "Precision–recall", "Calibration"]
    page.get_by_role("button", name="Show", exact=True).click()
    assert read_column(page) == ["ood" + "out-of-distribution"]  # The link and its chip.


def test_case_table_sorts_searches_and_filters(page, validation_results):
    page.goto(validation_results.report.as_uri())
    expected = ["unlabeled", "correct 2", "false-positive", "correct 10", "ood", "false-negative"]
    assert read_case_ids(page) == expected
    page.get_by_label("Search IDs").fill("CORRECT")
    page.get_by_role("button", name="Case", exact=True).click()
    assert read_case_ids(page) == ["correct 2", "correct 10"]
    page.get_by_role("button", name="Case", exact=True).click()
    assert read_case_ids(page) == ["correct 10", "correct 2"]
    page.get_by_role("button", name="Show confident errors").click()
    assert read_case_ids(page) == ["false-negative", "false-positive"]
    assert read_column(page, 2) == ["Effusion", "Mass"]
    page.get_by_label("Outcome").select_option("False positives")
    assert read_case_ids(page) == ["false-positive", "ood"]
    page.get_by_label("Call", exact=True).select_option("uncertain")
    assert read_case_ids(page) == ["ood"]
    page.locator("#metrics-table").get_by_text("Effusion").click()
    assert (read_case_ids(page), page.locator("#plots h3").inner_text()) == ([], "Effusion")


def test_navigation_follows_filtered_rows_and_back_restores_them(page, validation_results):
    page.goto(validation_results.report.as_uri())
    page.get_by_role("button", name="Show confident errors").click()
    page.get_by_role("link", name="false-negative").click()
    page.keyboard.press("ArrowRight")
    wait_for_render(page)
    assert page.locator("#case-id").inner_text() == "false-positive"
    page.go_back()
    assert page.locator("#case-table").is_visible()
    assert read_case_ids(page) == ["false-negative", "false-positive"]


def test_write_report_adds_labels_to_existing_results(page, tmp_path):
    cases = [
        (create_prediction(case_id, probabilities), [])
        for case_id, (probabilities, _) in CASES.items()
    ]
    results = write_results(tmp_path, cases)
    page.goto(results.report.as_uri())
    assert page.locator("#show-errors").is_hidden() and page.locator("#metrics").is_hidden()
    ground_truth = GroundTruth({"false-negative": np.array([0, 1]), "unknown": np.array([1, 1])})
    write_report(results.folder, results, Evaluation(ground_truth, {}, ()))
    page.reload()
    page.get_by_role("button", name="Show confident errors").click()
    assert read_case_ids(page) == ["false-negative"]


def test_metrics_panel_shows_overlapping_splits_separately(page, tmp_path):
    evidence, previews = cohorts.create_image_evidence()
    rows = [("both", 0.9, 1, 0), ("a", 0.2, 0, 0), ("both", 0.1, 1, 1), ("b", 0.8, 0, 1)]
    cases = [
        (create_prediction(case_id, [probability, 1 - probability], evidence), previews)
        for case_id, probability, _, _ in rows
    ]
    splits = {
        "first": create_metrics(FINDINGS, 2, 0.88),
        "second": create_metrics(FINDINGS, 2, 0.22),
    }
    splits["second"]["doubt"]["called"] = 0.5
    results = write_results(
        tmp_path,
        cases,
        label_fold_pairs=[([label, 1 - label], fold) for _, _, label, fold in rows],
        metrics=splits["first"] | {"splits": splits},
    )
    page.goto(results.report.as_uri())
    first_roc_points = page.locator("#plots .primary").first.get_attribute("points")
    page.get_by_label("Split").select_option(label="second")
    assert "0.22" in page.locator("#metrics-table").inner_text()
    assert page.locator("#uncertainty").inner_text().startswith("50% of calls")
    assert page.locator("#plots .primary").first.get_attribute("points") != first_roc_points
    page.get_by_role("row", name="both second").click()
    page.reload()
    wait_for_render(page)
    assert "threshold 0.41" in page.locator("#findings").inner_text()
    assert "The heatmap is from first" in page.locator("#case-notes").inner_text()


def test_report_escapes_user_text(page, tmp_path):
    texts = [
        "</script><script>alert(1)</script>",
        "<img src=x onerror=alert(2)><!--",
        "\"quoted\" & 'apostrophe' {{ 7 * 7 }} ${x} \\ %41 #a+b=c",
        "../../肺炎 التهاب 🫁",
        "__proto__",
        "=1+1",
        "007",
    ]
    findings = (texts[0], texts[3])
    evidence, previews = cohorts.create_slide_evidence()
    evidence = replace(evidence, geometry=(replace(evidence.geometry[0], notes=texts),))
    cases = [
        (create_prediction(case_id, [0.9, 0.1], evidence, findings=findings), previews)
        for case_id in texts
    ]
    results = write_results(
        tmp_path / "out",
        cases,
        label_fold_pairs=[([row % 2, 1], 0) for row in range(len(texts))],
        metrics=create_metrics(findings, len(texts)),
        failures=[Failure(texts[1], texts[0])],
        info_overrides={"notes": texts, "model": {"name": f"</title>{texts[0]}"}},
    )
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    page.goto(results.report.as_uri())
    assert read_case_ids(page) == texts
    assert page.locator("#cohort > p.notice:visible").all_text_contents() == texts
    assert page.locator("#failures dd").text_content() == texts[0]
    assert page.title() == f"</title>{texts[0]}: validation"
    for row, case_id in enumerate(texts):
        page.locator("#case-table a").nth(row).dispatch_event("click")
        wait_for_render(page)
        page.locator(".finding").last.dispatch_event("click")
        page.reload()  # The URL must restore both the case and the finding.
        wait_for_render(page)
        assert page.locator("#case-id").text_content() == case_id
        assert page.locator("[aria-pressed=true] .name").text_content() == texts[3]
        assert page.locator("#case-notes p").all_text_contents() == texts


def test_case_table_paginates_and_loads_cases_lazily(page, tmp_path):
    findings = tuple(f"finding {index}" for index in range(100))
    probabilities = np.random.default_rng(0).uniform(0, 0.9, (120, 100))
    probabilities[77, 93] = 0.99
    evidence, previews = cohorts.create_image_evidence()
    evidence = cohorts.create_evidence(evidence.coords, evidence.geometry, np.zeros((64, 100)))
    predictions = [
        create_prediction(str(row), values, evidence if row == 77 else None, findings=findings)
        for row, values in enumerate(probabilities)
    ]
    results = write_results(tmp_path, [(prediction, previews) for prediction in predictions])
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(results.report.as_uri())
    assert len(read_case_ids(page)) == 50
    assert read_column(page, 2)[0] == "finding 93"
    assert len(requested_urls) == 1
    page.get_by_label("Next page").dblclick()
    assert page.locator("#count").inner_text() == "101–120 of 120"
    open_case(page, results, "77")
    assert page.locator(".finding").count() == 100


def test_case_summary_states_call_location_and_validation_ppv(page, radiograph_model, radiographs):
    box = pd.read_csv(radiographs / "boxes.csv").query("xmax < 75 and ymax < 58").iloc[0]
    results = radiograph_model.predict(radiographs / "images" / box["image"])
    page.goto(results.report.as_uri())
    assert "48 cases of 24 patients" in page.locator("#validation-metrics").inner_text()
    page.locator("#case-table a").click()
    wait_for_render(page)
    validation_metrics = heedmap.Results(radiograph_model.validation).metrics
    ppv = validation_metrics["findings"]["spot"]["called_ppv"]["value"]
    for expected in ("Positive for spot", "upper left of the image", f"In validation, {ppv:.0%} ("):
        assert expected in page.locator("#case-summary").inner_text()
    assert page.locator("#heatmap-title").inner_text() == "spot"
    assert "not a segmentation of the disease" in page.locator("#caveat").inner_text()


def test_row_is_not_negative_if_any_finding_is_uncertain(page, tmp_path):
    uncertain = replace(create_prediction("a", [0.3, 0.05]), call=("negative", "uncertain"))
    results = write_results(tmp_path, [(uncertain, []), (create_prediction("b", [0.1, 0.1]), [])])
    page.goto(results.report.as_uri())
    calls = page.locator("#case-table .chip").all_inner_texts()
    assert dict(zip(read_case_ids(page), calls, strict=True)) == {"a": "uncertain", "b": "negative"}
    page.get_by_label("Call", exact=True).select_option("negative")
    assert read_case_ids(page) == ["b"]


def test_reload_restores_filters_and_order_and_escape_focuses_row(page, validation_results):
    page.goto(validation_results.report.as_uri())
    page.get_by_label("Search IDs").fill("correct")
    page.get_by_role("button", name="Case", exact=True).dblclick()
    page.get_by_role("link", name="correct 10").click()
    page.keyboard.press("ArrowRight")
    page.reload()
    page.keyboard.press("Escape")
    assert read_case_ids(page) == ["correct 10", "correct 2"]
    assert page.locator(":focus").inner_text() == "correct 2"


def test_reload_restores_slice(page, all_kinds_results):
    open_case(page, all_kinds_results, "volume")
    page.keyboard.press("ArrowDown")
    page.get_by_text("Slice 8 (file 9)").wait_for()
    page.reload()
    wait_for_render(page)
    assert read_caption(page).startswith("Slice 8")


@pytest.mark.parametrize("fragment", ["case=missing", "case=false-negative&finding=missing"])
def test_url_with_unknown_name_shows_error(page, validation_results, fragment):
    page.goto(f"{validation_results.report.as_uri()}#{fragment}")
    assert "“missing”" in page.get_by_role("alert").inner_text()
    assert page.locator("#case").is_hidden()


@pytest.mark.parametrize(
    "query", ["unlabeled.jpg", " UNLABELED.nii.gz", "C:\\scans\\unlabeled.dcm"]
)
def test_search_matches_filenames(page, validation_results, query):
    page.goto(validation_results.report.as_uri())
    page.get_by_label("Search IDs").fill(query)
    assert read_case_ids(page) == ["unlabeled"]


def test_layout_fits_small_dark_viewport(page, tmp_path):
    findings = tuple(f"Pleural_Thickening {index}" for index in range(14))
    id_prefix = "TCGA-KV-A6GD-01Z-00-DX3.8193FBFB-8B4C-4F09-82BA-A782135CCD19"
    cases = [
        (create_prediction(f"{id_prefix}{row}", [row / 5] * 14, findings=findings), [])
        for row in range(4)
    ]
    results = write_results(
        tmp_path,
        cases,
        label_fold_pairs=[([row % 2] * 14, 0) for row in range(4)],
        metrics=create_metrics(findings, 4),
    )
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(color_scheme="dark")
    page.goto(results.report.as_uri())
    assert np.median(Image.open(io.BytesIO(page.screenshot())).convert("L")) < 60
    assert page.locator("#case-table a").first.bounding_box()["height"] < 30  # No line wrap.
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    page.locator("#metrics-table").get_by_text(findings[-1]).click()
    expect(page.locator("#plots figure").first).to_be_in_viewport(ratio=0.9)


def test_multiclass_confusion_matrix_matches_correct_filter(page, tmp_path):
    table = write_bags(tmp_path, 45, 3, effect_size=2)
    results = heedmap.Results(heedmap.train(tmp_path / "bags", labels=table, folds=3).validation)
    page.goto(results.report.as_uri())
    counts = np.array(results.metrics["confusion"])
    assert page.locator("#confusion td").all_inner_texts()[1:] == [*map(str, counts.ravel())]
    page.locator("#outcome").select_option("Correct")
    assert len(read_case_ids(page)) == np.trace(counts) < 45

"""Time to write the report, and to load and render it in Chromium, on synthetic results.

Usage: python benchmarks/report.py [CASES [TILES]]
"""

import itertools
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import print_row, time_interleaved

from heedmap.data.bag import Preview
from heedmap.data.geometry import Geometry
from heedmap.evaluation.curves import compute_curves_by_split
from heedmap.evaluation.evaluation import Evaluation
from heedmap.report.case_scripts import write_case_script
from heedmap.report.index import write_report
from heedmap.report.results_api import Results
from heedmap.results.evidence import write_evidence
from heedmap.results.ground_truth import read_ground_truth
from heedmap.utils.imaging import compress_image, resize_image

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.report import cohorts
from tests.report.browser import launch_chromium, open_monitored_page, wait_for_render

FINDINGS = tuple(f"finding {index}" for index in range(14))
generator = np.random.default_rng(0)


def create_noise_preview(image_size):
    noise = generator.integers(0, 255, (image_size // 8, image_size // 8), np.uint8)
    return Preview((compress_image(resize_image(noise, image_size, image_size)),))


def create_random_prediction(case_id, kind, coords, step, findings=FINDINGS):
    size = (coords.max(axis=0) + step / 2).astype(int).tolist()
    scores = generator.standard_cauchy((len(coords), len(findings))).clip(-50, 50)
    evidence = cohorts.create_evidence(coords, [Geometry(kind, size, [step, step])], scores)
    probability = generator.uniform(size=len(findings))
    return cohorts.create_prediction(case_id, probability, evidence, findings=findings)


def time_page_load(browser, url, wait_until_ready):
    """Return the median seconds from navigation to the first frame after `wait_until_ready`."""

    def load_page():
        with open_monitored_page(browser) as (page, _):
            start = time.perf_counter()
            page.goto(url)
            wait_until_ready(page)
            page.evaluate(
                "() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"
            )
            return time.perf_counter() - start

    return float(np.median([load_page() for _ in range(5)]))


def wait_for_case_table(page):
    page.locator("#case-table a").first.wait_for()


def benchmark_case_files(directory, grid_size):
    coords = cohorts.create_grid_coords(grid_size, grid_size, 14)
    prediction = create_random_prediction("", "image", coords, 14)
    previews = [create_noise_preview(512)]
    case_ids = map(str, itertools.count())
    script_seconds, evidence_seconds = time_interleaved(
        lambda: write_case_script(directory, replace(prediction, case=next(case_ids)), previews),
        lambda: write_evidence(directory / f"{next(case_ids)}.h5", prediction.where, FINDINGS),
        round_count=200,
    )
    print_row(
        f"write an image's case script, {grid_size**2:,} patches, 14 findings",
        f"{1000 * script_seconds:.2f} ms",
        f"its evidence file: {1000 * evidence_seconds:.2f} ms",
    )


def benchmark_cohort(directory, browser, case_count):
    probabilities = generator.uniform(size=(case_count, len(FINDINGS))) ** 3
    labels = generator.uniform(size=probabilities.shape) < probabilities
    cases = [
        (cohorts.create_prediction(f"{index:08}_000", probability, findings=FINDINGS), [])
        for index, probability in enumerate(probabilities)
    ]
    label_fold_pairs = [(case_labels, index % 5) for index, case_labels in enumerate(labels)]
    metrics = cohorts.create_metrics(FINDINGS, case_count)
    report_path = cohorts.write_results(
        directory, cases, label_fold_pairs=label_fold_pairs, metrics=metrics
    ).report

    def write_page():
        results = Results(directory)
        ground_truth = read_ground_truth(results)
        curves = compute_curves_by_split(results, ground_truth)
        write_report(directory, results, Evaluation(ground_truth, results.metrics, curves))

    (write_seconds,) = time_interleaved(write_page, round_count=3)
    megabytes = report_path.stat().st_size / 1e6
    workload = f"write index.html, {case_count:,} labeled cases"
    print_row(workload, f"{write_seconds:.2f} s", f"{megabytes:.1f} MB")
    load_seconds = time_page_load(browser, report_path.as_uri(), wait_for_case_table)
    print_row("load index.html", f"{load_seconds:.2f} s", "target 2 s")


def benchmark_slide(directory, browser, tile_count):
    grid_size = int(np.ceil(tile_count**0.5))
    coords = cohorts.create_grid_coords(grid_size, grid_size, 224)[:tile_count]
    coords[tile_count // 2 :] += 77  # A second tissue section, on an offset grid.
    prediction = create_random_prediction("slide", "slide", coords, 224, FINDINGS[:3])
    previews = [create_noise_preview(2048)]
    results = cohorts.write_results(directory, [(prediction, previews)])
    case_ids = map(str, itertools.count())
    write_seconds, figure_seconds = time_interleaved(
        lambda: write_case_script(directory, replace(prediction, case=next(case_ids)), previews),
        lambda: results["slide"]._repr_png_(),
        round_count=3,
    )
    load_seconds = time_page_load(browser, f"{results.report.as_uri()}#case=slide", wait_for_render)
    workload = f"write, load and render a slide of {tile_count:,} tiles"
    print_row(workload, f"{write_seconds + load_seconds:.2f} s", "target 2 s")
    print_row("render it as a notebook figure", f"{figure_seconds:.2f} s", "")


def main(case_count=10_000, tile_count=100_000):
    print_row("workload", "time", "reference")
    print_row("---", "---", "---")
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        for grid_size in (16, 32):
            benchmark_case_files(Path(directory, str(grid_size)), grid_size)
        benchmark_cohort(Path(directory, "cohort"), browser, case_count)
        benchmark_slide(Path(directory, "slide"), browser, tile_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

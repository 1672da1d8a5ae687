"""For each export format, a factory of a valid case and a reader of the exported scores."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pydicom
from PIL import Image

from heedmap.data.bag import Preview
from heedmap.data.case import Case, Source
from heedmap.data.specs import Preprocessing
from heedmap.exports.case import QUANTIZATION_STEP, QUANTIZATION_ZERO_POINT
from heedmap.io.discovery import find_cases
from heedmap.io.scans import open_scan
from heedmap.report.case_files import write_case_files
from heedmap.results.store import ResultsInfo, ResultsWriter
from heedmap.tasks import MultiLabelTask
from tests.io.builders import create_phantom, write_series
from tests.report import cohorts

MAX_SCORES = [1.0, 3.0]
"""The maximum score of the first and of the second finding, in every sample case."""


def create_dicom_volume(directory):
    write_series(directory / "scan", create_phantom(slice_count=2))
    (case,), _ = find_cases([directory / "scan"])
    scan = open_scan(case.sources[0], Preprocessing())
    evidence = cohorts.create_evidence(scan.coords, [scan.geometry], [[-2, -2], MAX_SCORES])
    return case.sources[0], evidence, [Preview()]


def create_slide(directory):
    evidence, previews = cohorts.create_slide_evidence()
    evidence = replace(evidence, score=np.minimum(evidence.score, np.float32(MAX_SCORES)))
    return Source("picture", "slide", directory / "missing.svs", ()), evidence, previews


def create_features_without_coordinates(directory):
    evidence, previews = cohorts.create_feature_evidence(1300)
    return Source("picture", "features", directory / "missing.h5", ()), evidence, previews


def create_case_without_evidence(directory):
    return Source("picture", "image", directory / "missing.png", ()), None, []


def write_results(directory, case_factories, findings=cohorts.FINDINGS):
    """Write `directory / "results"` from a factory for each case id, and return that path."""
    results_directory = directory / "results"
    info = ResultsInfo(
        "image", {"name": "sample"}, MultiLabelTask(findings), [[cohorts.THRESHOLD] * 2]
    )
    writer = ResultsWriter(results_directory, info)
    for index, (case_id, create_case) in enumerate(case_factories.items()):
        source, evidence, previews = create_case(directory / f"source-{index}")
        prediction = cohorts.create_prediction(case_id, [0.9, 0.8], evidence, findings=findings)
        writer.add_prediction(Case(case_id, (source,)), prediction)
        write_case_files(None, results_directory, [(prediction, previews)])
    return writer.close(list(case_factories), []).folder


def read_qupath_maxima(paths):
    tiles = [tile for path in paths for tile in json.loads(path.read_bytes())["features"]]
    rows = [tile["properties"]["measurements"] for tile in tiles]
    score_names = [name for name in rows[0] if name.endswith(" score")]
    return [max(row[name] for row in rows) for name in score_names]


def read_nifti_maxima(paths):
    return [nib.load(path).get_fdata().max() for path in paths]


def read_dicom_maxima(paths):
    return [pydicom.dcmread(path).pixel_array.max() for path in paths if path.match("*.map.dcm")]


def read_png_maxima(paths):
    heatmaps = (np.asarray(Image.open(path)) for path in paths if path.match("*.map.png"))
    return [
        (int(pixels.max()) - QUANTIZATION_ZERO_POINT) * QUANTIZATION_STEP for pixels in heatmaps
    ]


class FormatSample(NamedTuple):
    """`read_maxima` maps the exported files of one case to each finding's maximum score."""

    create_case: Callable
    read_maxima: Callable


SAMPLES = {
    "qupath": FormatSample(create_slide, read_qupath_maxima),
    "nifti": FormatSample(create_dicom_volume, read_nifti_maxima),
    "dicom": FormatSample(create_dicom_volume, read_dicom_maxima),
    "png": FormatSample(create_slide, read_png_maxima),
}

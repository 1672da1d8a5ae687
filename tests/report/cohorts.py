"""Synthetic results directories, in the format that `predict` writes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from heedmap.annotations.annotations import Annotations
from heedmap.data.bag import Preview
from heedmap.data.case import Case, Source
from heedmap.data.geometry import Geometry
from heedmap.data.prediction import Evidence, Peak, Prediction, TopInstance
from heedmap.evaluation.curves import compute_curves_by_split
from heedmap.evaluation.evaluation import Evaluation
from heedmap.report.case_files import write_case_files
from heedmap.report.index import write_report
from heedmap.report.results_api import Results
from heedmap.results.ground_truth import GroundTruth
from heedmap.results.prediction_table import OutOfFoldMetadata
from heedmap.results.store import ResultsInfo, ResultsWriter, write_metrics
from heedmap.tasks import MultiClassTask, MultiLabelTask
from heedmap.utils.imaging import compress_image

FINDINGS = ("Mass", "Effusion")
THRESHOLD = 0.4
PEAK_SCORE = 10.0


def create_gray_jpeg(width, height, intensity=90):
    return compress_image(np.full((height, width), intensity, np.uint8))


def create_evidence(coords, geometries, scores, *, source_indices=None, top_instances=()):
    """Return evidence that is derived from `scores`, of shape (instances, findings)."""
    scores = np.asarray(scores, np.float32)
    attention = np.exp(scores) / np.exp(scores).sum(axis=0)
    if source_indices is None:
        source_indices = np.zeros(len(scores))
    return Evidence(
        coords=np.asarray(coords, float),
        part=np.asarray(source_indices, np.int32),
        geometry=tuple(geometries),
        score=scores,
        evidence=scores / len(scores),
        attention=attention,
        attention_sd=0.4 * attention,
        bias=np.zeros(scores.shape[1]),
        logit=scores.mean(axis=0),
        closeups=tuple(top_instances),
    )


def create_scores(instance_count, peak_instances):
    """Return scores (instances, findings) that are negative except at each finding's peak."""
    scores = np.full((instance_count, len(peak_instances)), -2.0)
    scores[peak_instances, range(len(peak_instances))] = PEAK_SCORE
    return scores


def create_grid_coords(column_count, row_count, step):
    x, y = np.meshgrid(np.arange(column_count), np.arange(row_count))
    return (np.stack([x.ravel(), y.ravel()], axis=1) + 0.5) * step


def create_image_evidence():
    """A 1200 × 400 image of 8 × 8 patches. The findings peak at (975, 75) and (225, 325)."""
    geometry = Geometry("image", [1200, 400], [150, 50])
    coords = create_grid_coords(8, 8, geometry.step)
    evidence = create_evidence(coords, [geometry], create_scores(64, [14, 49]))
    return evidence, [Preview((create_gray_jpeg(600, 200),))]


def create_volume_evidence():
    """12 slices of intensity 10 × index. The findings peak in slice 7 (upper right) and slice 2."""
    heatmaps = np.full((12, 4, 4, 2), -2.0)
    heatmaps[7, 0, 3, 0] = heatmaps[2, 2, 1, 1] = PEAK_SCORE
    slice_names = [str(index + 1) for index in range(12)]
    geometry = Geometry("volume", [96, 64], [1], slice_names=slice_names)
    evidence = create_evidence(np.arange(12)[:, None], [geometry], heatmaps.max((1, 2)))
    frames = tuple(create_gray_jpeg(96, 64, 10 * index) for index in range(12))
    return replace(evidence, map=heatmaps, region=heatmaps > 0), [Preview(frames)]


def create_slide_evidence():
    """A 4000 × 2000 slide with two tissue components, whose tile grids are not aligned.

    The findings peak at (3030, 1370), which is a green tile, and at (500, 300).
    """
    coords = np.concatenate(
        [
            create_grid_coords(5, 4, 200) + np.array([200, 0]),
            create_grid_coords(3, 3, 200) + np.array([2730, 1070]),
        ]
    )
    geometry = Geometry("slide", [4000, 2000], [200, 200], mpp=0.5, notes=["2 tiles were corrupt"])
    green_jpeg = compress_image(np.full((32, 32, 3), (0, 200, 0), np.uint8))
    top_tile = TopInstance(0, 24, None, green_jpeg)
    scores = create_scores(29, [24, 6])
    evidence = create_evidence(coords, [geometry], scores, top_instances=[top_tile])
    mask = np.zeros((200, 400), np.uint8)
    mask[:80, 20:120] = mask[107:167, 273:333] = 255
    return evidence, [Preview((create_gray_jpeg(400, 200, 200),), compress_image(mask, ".png"))]


def create_feature_evidence(row_count=5000):
    """Feature rows without coordinates. The findings peak at rows 1234 and 7."""
    scores = create_scores(row_count, [1234, 7])
    evidence = create_evidence(np.arange(row_count)[:, None], [Geometry("features")], scores)
    return evidence, [Preview()]


def create_two_view_evidence():
    """A bag of a landscape and a portrait image. Both findings peak at (50, 350) in the second."""
    landscape = Geometry("image", [400, 200], [100, 50])
    portrait = Geometry("image", [200, 400], [100, 100])
    coords = np.concatenate(
        [create_grid_coords(4, 4, landscape.step), create_grid_coords(2, 4, 100)]
    )
    scores = create_scores(24, [22, 22])
    source_indices = [0] * 16 + [1] * 8
    evidence = create_evidence(coords, [landscape, portrait], scores, source_indices=source_indices)
    previews = [Preview((create_gray_jpeg(400, 200),)), Preview((create_gray_jpeg(200, 400),))]
    return evidence, previews


def strip_previews(evidence_factory):
    return lambda: (evidence_factory()[0], [Preview()])


EVIDENCE_FACTORIES = {
    "image": create_image_evidence,
    "volume": create_volume_evidence,
    "slide": create_slide_evidence,
    "features": create_feature_evidence,
    "two views": create_two_view_evidence,
    "image without preview": strip_previews(create_image_evidence),
    "volume without preview": strip_previews(create_volume_evidence),
    "slide without preview": strip_previews(create_slide_evidence),
    "no evidence": lambda: (None, []),
}


def create_prediction(
    case_id, probabilities, evidence=None, *, findings=FINDINGS, is_ood=False, peaks=None
):
    probabilities = np.asarray(probabilities, float)
    low = probabilities * 0.85
    high = low + 0.15
    calls = np.select([low > THRESHOLD, high < THRESHOLD], ["positive", "negative"], "uncertain")
    calls = ("uncertain",) * len(findings) if is_ood else tuple(calls.tolist())
    thresholds = np.full(len(findings), THRESHOLD)
    peaks = peaks or (Peak(0, *[np.nan] * 4),) * len(findings)
    return Prediction(
        case_id, findings, probabilities, low, high, thresholds, calls, is_ood, evidence, peaks
    )


def create_metrics(findings, case_count, auroc=0.81):
    names = ("average_precision", "sensitivity", "specificity", "calibration_error", "brier")
    metrics = {name: {"value": 0.6, "low": 0.5, "high": 0.7} for name in names}
    metrics["auroc"] = {"value": auroc, "low": auroc - 0.1, "high": auroc + 0.1}
    counts = {"positives": 2, "negatives": case_count - 2}
    return {
        "cases": case_count,
        "patients": case_count,
        "findings": {finding: {**counts, **metrics} for finding in findings},
        "mean": metrics,
        "doubt": {"called": 0.75, "error_rate_called": 0.125, "error_rate_uncertain": None},
        "called_ppv": {"value": 0.875, "low": 0.5, "high": 0.9},
        "audit": {},
        "notes": [],
    }


def write_results(
    directory,
    cases,
    *,
    label_fold_pairs=None,
    metrics=None,
    failures=(),
    info_overrides=None,
    boxes=None,
):
    """Write results and their report.

    `cases` are (prediction, previews) pairs. `label_fold_pairs` has one (labels, fold index) pair
    per case, and makes them validation results.
    """
    findings = tuple(cases[0][0].findings)
    fold_count = max(fold for _, fold in label_fold_pairs) + 1 if label_fold_pairs else 1
    info_fields = {"kind": "image", "model": {"name": "synthetic"}} | (info_overrides or {})
    task_class = MultiClassTask if info_fields.pop("exclusive", False) else MultiLabelTask
    info = ResultsInfo(
        task=task_class(findings),
        thresholds=[[THRESHOLD + 0.01 * fold] * len(findings) for fold in range(fold_count)],
        validation=bool(label_fold_pairs),
        **info_fields,
    )
    writer = ResultsWriter(directory, info)
    source = Source("picture", "image", Path("scan"), ())
    for row, (prediction, previews) in enumerate(cases):
        metadata = None
        if label_fold_pairs:
            labels, fold = label_fold_pairs[row]
            metadata = OutOfFoldMetadata(np.array(labels, float), fold, row)
        if writer.add_prediction(Case(prediction.case, (source,)), prediction, metadata):
            write_case_files(None, directory, [(prediction, previews)])
    case_ids = list(dict.fromkeys(prediction.case for prediction, _ in cases))
    results = writer.close(case_ids, list(failures))
    targets = GroundTruth.from_training(results).targets
    ground_truth = GroundTruth(targets, dict.fromkeys(targets, 0), Annotations(boxes or {}))
    if metrics:
        write_metrics(directory, metrics)
    curves = compute_curves_by_split(results, ground_truth) if metrics else ()
    write_report(directory, results, Evaluation(ground_truth, metrics or {}, curves))
    return Results(directory)


def write_all_kinds_results(directory, **options):
    cases = []
    for case_id, evidence_factory in EVIDENCE_FACTORIES.items():
        evidence, previews = evidence_factory()
        cases.append((create_prediction(case_id, [0.9, 0.1], evidence), previews))
    return write_results(directory, cases, **options)

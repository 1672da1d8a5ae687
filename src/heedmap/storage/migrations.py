"""Migrations from the files of every released version to the content of the current schemas.

Version 0.1 wrote format 1. Version 0.2 and later write format 2, to which keys have been added.
No other module handles an older format. The defaults here reproduce the old behavior, so they must
not track the defaults of new models.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import filter as filter_by_pattern
from pathlib import Path
from typing import Any

from heedmap.data.geometry import generate_slice_names
from heedmap.utils.errors import translate_corruption_errors
from heedmap.utils.files import RECORD_FILENAME

type JsonObject = dict[str, Any]

FORMAT_VERSION = 2

_TASK_DEFAULTS: JsonObject = {"column": None, "at_chance": [], "operating_points": {}}
_LABELING_DEFAULTS: JsonObject = {"id": None, "group": None, "blank": None, "uncertain": None}
_MODEL_DEFAULTS: JsonObject = {
    "precision": None,
    "patches": False,
    "covariates": [],
    "pooling_probe": [],
    "card": {},
    "history": [],
}
_MODEL_DEFAULTS_BY_SECTION: dict[str, JsonObject] = {
    "encoder": {"bits": 16, "shifts": 1, "embedding": "", "probe": []},
    "preprocessing": {"depth_step": 2, "pet_scale": None},
    "labelling": _LABELING_DEFAULTS,
    "reading": {
        "series": None,
        "modality": None,
        "grouping": None,
        "most_sources": 1,
        "roles": [],
        "fused": False,
        "often_missing": [],
        "sequence": None,
        "b_value": None,
        "series_rules": 1,
    },
    "recipe": {
        "sharpness": 1.0,
        "dropout": 0.0,
        "local": 0,
        "sharp": 1.0,
        "any_shares": [],
        "mark_weight": 0.0,
        "pace": 1.0,
        "most_patches": None,
    },
}
_RESULTS_DEFAULTS: JsonObject = {
    "is_overlap_checked": True,
    "windows": [],
    "card": {},
    "checks": {},
    "sites": {},
    "audit": {},
    "history": [],
}
_SOURCE_DEFAULTS: JsonObject = {
    "modality": None,
    "name": "",
    "role": "",
    "study": None,
    "patient": None,
    "site": None,
    "aliases": [],
    "digest": None,
}
# Format 1 recorded no output kind. It is inferred from the first pattern that matches any file.
_KIND_BY_FILE_PATTERN = {
    "model.json": "run",
    "sketches.npy": "validation",
    "results.json": "results",
    "explanations.csv": "explanations",
    "*.geojson": "qupath maps",
    "*.nii.gz": "nifti maps",
    "*.h5": "features",
    "*.dcm": "demo",
}


def migrate_model(content: JsonObject) -> JsonObject:
    content = _migrate_versioned_file(_MODEL_DEFAULTS | content)
    content.setdefault("reading", {"unstacked": content.pop("unstacked", False)})
    content["recipe"] = {"folds": content["folds"], "seed": content["seed"]} | content["recipe"]
    for key, defaults in _MODEL_DEFAULTS_BY_SECTION.items():
        section = content.get(key, {})
        content[key] = None if section is None else defaults | section
    ones, zeros = ([value] * len(content["findings"]) for value in (1.0, 0.0))
    default_heatmap_config = {"anchored": False, "sharp": ones, "heights": [zeros]}
    default_heatmap_config |= {"gain": ones, "offset": zeros, "unit": ones}
    default_fold = {"maps": default_heatmap_config, "margin": 0.0, "covariates": None}
    return {"fold_settings": [default_fold] * content["folds"]} | content


def migrate_results(content: JsonObject) -> JsonObject:
    content = _migrate_versioned_file(_RESULTS_DEFAULTS | content)
    content["labelling"] = _LABELING_DEFAULTS | content.get("labelling", {})
    # Version 0.2 trained on patients who overlapped fixed splits, but its methods text denied it.
    overlap_pattern = r"\([1-9][\d,]* of them in test\)"
    has_overlap = any(re.search(overlap_pattern, note) for note in content["notes"])
    if has_overlap and "methods" in content["card"]:
        content["card"]["methods"] = content["card"]["methods"].replace(
            "Stopping, calibration and thresholds never used a fold's test patients.",
            "Some test patients also had cases in training, which inflates the metrics.",
        )
    return content


def _migrate_versioned_file(content: JsonObject) -> JsonObject:
    task = content.get("task", {"name": "multiclass" if content["exclusive"] else "multilabel"})
    card = dict(content["card"])
    if card:
        card.setdefault("calibrated", "notes" in card)  # In 0.2, only `calibrate` wrote notes.
        migrate_metrics(card.get("figures", {}))
    return content | {"task": _TASK_DEFAULTS | task, "card": card}


def migrate_metrics(metrics: JsonObject) -> JsonObject:
    """Rename in place version 0.2's `ppv` and `npv`, which covered only non-abstained calls."""
    if "ppv" in metrics and "called_ppv" not in metrics:
        metrics |= {f"called_{name}": metrics.pop(name) for name in ("ppv", "npv")}
    findings = metrics.get("findings", {}).values()
    for section in filter(None, [metrics.get("mean"), metrics.get("unseen_sites"), *findings]):
        migrate_metrics(section)
    return metrics


def copy_localization_metrics(
    old_metrics: Mapping[str, Any], new_metrics: Mapping[str, Any], names: Collection[str]
) -> None:
    """Copy the localization metrics in `names`, whose annotations format 1 did not store."""
    for split_name, split in new_metrics.get("splits", {}).items():
        copy_localization_metrics(old_metrics.get("splits", {}).get(split_name, {}), split, names)
    old_metrics_by_finding = {None: old_metrics.get("mean", {}), **old_metrics.get("findings", {})}
    for finding, metrics in {None: new_metrics["mean"], **new_metrics["findings"]}.items():
        previous_metrics = old_metrics_by_finding.get(finding, {})
        metrics |= {name: metric for name, metric in previous_metrics.items() if name in names}


def migrate_geometry(content: JsonObject) -> JsonObject:
    content = {"shifts": 1, "role": "", **content}
    if "header" in content["grid"]:  # Format 1 numbered a NIfTI file's slices from 1.
        content["slices"] = generate_slice_names(len(content["slices"]))
    return content


def migrate_sources(content: Mapping[str, list[JsonObject]]) -> JsonObject:
    return {
        case_id: [_SOURCE_DEFAULTS | source for source in sources]
        for case_id, sources in content.items()
    }


def infer_sources(
    paths_by_case: Mapping[str, Sequence[str]],
    kind: str,
    read_slice_names: Callable[[str], list[list[str]]],
    has_extension: Callable[[str], object],
) -> JsonObject:
    """Infer `sources.json` for format 1, which stored only paths, and slice names in evidence."""
    content: dict[str, list[JsonObject]] = {}
    for case_id, paths in paths_by_case.items():
        slice_names = (kind == "volume" and read_slice_names(case_id)) or [[]] * len(paths)
        content[case_id] = []
        for path, names in zip(paths, slice_names, strict=True):
            is_dicom_series = names and not has_extension(Path(path).name)
            content[case_id].append(
                {
                    "kind": kind,
                    "path": path,
                    "format": "dicom" if is_dicom_series else "picture",
                    "files": names if is_dicom_series else [os.curdir],
                }
            )
    return migrate_sources(content)


def migrate_ground_truth(content: JsonObject) -> JsonObject:
    """Assign frame 0 to boxes that were stored without a frame, and default to no masks."""
    boxes: dict[str, dict[str, list]] = {}
    for case_id, rows_by_finding in content["boxes"].items():
        boxes[case_id] = {
            finding: [[*row, 0][:5] for row in rows] for finding, rows in rows_by_finding.items()
        }
    return {"masks": {}} | content | {"boxes": boxes}


def infer_ground_truth(directory: Path, findings: Sequence[str]) -> JsonObject:
    """Infer `truth.json`, without targets, for format 1, which stored boxes only in the report."""
    html_path = directory / "index.html"
    html = html_path.read_text(encoding="utf-8", errors="replace") if html_path.exists() else ""
    match = re.search(r'<script id="data"[^>]*>(.*?)</script>', html)
    boxes: dict[str, dict[str, list]] = {}
    with translate_corruption_errors(html_path):
        entries = json.loads(match[1]).get("boxes", ()) if match else ()
        for case_id, finding_index, corners in entries:
            boxes.setdefault(case_id, {})[findings[finding_index]] = corners
    return migrate_ground_truth({"targets": {}, "boxes": boxes, "slices": {}, "outlines": {}})


def infer_training_set(
    case_folds: Iterable[tuple[str, int]],
    fold_names: Sequence[str],
    source_counts: list[int],
    fingerprint_count: int,
    notes: Iterable[str],
) -> JsonObject:
    """Infer `training.json` for a validation directory that lacks it.

    In standard cross-validation, the fingerprints are those of the tested cases, in order: one per
    source, or one per case if its volumes are fused.

    Args:
        case_folds: The (case id, fold index) of each row of the predictions.
        fold_names: The names of the model's folds or fixed splits.
        source_counts: The number of sources of each case.
        fingerprint_count: The total number of stored fingerprints.
        notes: The results' notes, which say so if training identified no patients.
    """
    held_out_folds: dict[str, list[int]] = {}
    for case_id, fold_index in case_folds:
        held_out_folds.setdefault(case_id, []).append(fold_index)
    has_default_names = all(name == f"fold {index}" for index, name in enumerate(fold_names))
    is_cross_validation = len(fold_names) > 1 and has_default_names
    candidates = (source_counts, [1] * len(held_out_folds)) if is_cross_validation else ()
    matching_counts = (counts for counts in candidates if sum(counts) == fingerprint_count)
    return {
        "held_out_folds": held_out_folds,
        "fingerprint_counts": next(matching_counts, []),
        "untested_cases": {},
        "has_declared_patients": not any(n.startswith("No patients were found") for n in notes),
    }


def migrate_output_record(content: JsonObject) -> JsonObject:
    kinds = (
        kind
        for pattern, kind in _KIND_BY_FILE_PATTERN.items()
        if filter_by_pattern(content["files"], pattern)
    )
    content.pop("complete", None)
    return {"digests": {}} | content | {"kind": content.get("kind") or next(kinds, None)}


def refine_output_kind(directory: Path, recorded_kind: str | None) -> str | None:
    """Distinguish the output kinds that version 0.2 recorded under the same name."""
    try:
        if recorded_kind == "run":
            card = migrate_model(json.loads((directory / "model/model.json").read_bytes()))["card"]
            return "calibrated run" if card.get("calibrated") else recorded_kind
        if recorded_kind == "results":
            is_copy = json.loads((directory / "results.json").read_bytes())["validation"]
            return "evaluation" if is_copy else recorded_kind
    except (OSError, ValueError, KeyError):
        pass  # A corrupt output may still be replaced by the command that wrote it.
    return recorded_kind


def is_edited_without_digest(path: Path, directory: Path) -> bool:
    """Detect an edited document by its modification time.

    Version 0.2 stored no digests, but wrote documents before the record, `metrics.json` and
    `index.html` of `directory`.
    """
    if path.suffix not in (".md", ".csv", ".svg", ".pdf") or not path.is_file():
        return False
    later_files = (directory / name for name in (RECORD_FILENAME, "metrics.json", "index.html"))
    mtimes = [file.stat().st_mtime_ns for file in later_files if file.exists()]
    return path.stat().st_mtime_ns > max(mtimes, default=0)

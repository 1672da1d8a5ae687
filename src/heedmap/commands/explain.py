"""`heedmap explain`: writes a figure, an overlay and a raw heatmap per image and class."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from heedmap.attribution.classifiers import (
    DEFAULT_METHOD,
    Classifier,
    ClassSelection,
    load_classifier,
)
from heedmap.attribution.explanation import Explanation
from heedmap.attribution.methods import check_method
from heedmap.commands.stages.failures import log_failures
from heedmap.commands.stages.inputs import CasesLike, find_input_cases
from heedmap.data.case import Case
from heedmap.data.specs import Preprocessing
from heedmap.encoders.resize_crop import ResizeCrop
from heedmap.io.scans import open_scan
from heedmap.options import ClassifierOptions, SourceOptions, flatten_options, parse_names
from heedmap.storage.csv_files import open_csv_writer, write_failures
from heedmap.storage.layout import find_model_directory
from heedmap.storage.output_directories import open_output_directory
from heedmap.utils.array_types import ImageArray
from heedmap.utils.devices import choose_device
from heedmap.utils.errors import AllCasesFailedError, CaseError, Failure, HeedmapError
from heedmap.utils.files import build_safe_path, write_file
from heedmap.utils.imaging import compress_image
from heedmap.utils.progress import log, show_progress
from heedmap.utils.text import format_count

MAX_SLICE_COUNT = 64
_COLUMNS = ("case", "finding", "logit", "probability", "left", "top", "right", "bottom")
_SUFFIXES_BY_COLUMN = {"figure": ".figure.png", "overlay": ".overlay.png", "map": ".map.npy"}


@dataclass(frozen=True)
class ExplanationResult:
    """Return value of `explain`.

    Attributes:
        folder: Directory that contains `explanations.csv` and the files that it lists.
        failed: A `(case, reason)` pair for each case that was not explained.
    """

    folder: Path
    failed: list[Failure]


@flatten_options
def explain(
    images: CasesLike,
    *,
    model: Any,
    out: str | Path,
    method: str = DEFAULT_METHOD,
    target: ClassSelection = None,
    classifier_options: ClassifierOptions,
    device: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> ExplanationResult:
    """Compute a ViT classifier's attribution heatmaps for images, or for volumes slice by slice.

    Args:
        images: Files, directories or arrays. A volume may have up to 64 slices.
        model: A Hugging Face or timm name, a directory of either, a `Model` or its directory, a
            torch module, which needs `size`, `mean` and `std`, or "module:function", which also
            needs `weights`.
        out: Directory for `explanations.csv`, and for a figure, an overlay and a `.npy` heatmap
            per image and class.
        method: Attribution method: "libragrad" (default), "gradient-rollout", "legrad" or
            "rollout".
        target: One or more classes to explain, by name or index. Default: each image's top class.
        classifier_options: See `ClassifierOptions`.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        trust_remote_code: Allow the model to run the code in its repository. Default: False.
        overwrite: Replace earlier explanations in `out`. Default: False.

    Returns:
        The output directory (`folder`), and a `(case, reason)` pair for each case that failed
        (`failed`).

    Raises:
        HeedmapError: If the model cannot be loaded, an option is invalid, `target` is combined
            with the method "rollout", or every case fails.

    Example:
        heedmap.explain("cat.jpg", model="google/vit-base-patch16-224", out="explained")
    """
    check_method(method)
    with open_output_directory(
        out, "explanations", overwrite=overwrite, input_paths=[model, classifier_options.weights]
    ) as output:
        case_set = find_input_cases(images, SourceOptions(), output)
        failures = case_set.failures
        classifier = open_classifier(
            model, device=device, trust_remote_code=trust_remote_code, **vars(classifier_options)
        )
        targets = classifier.resolve_class_indices(target)
        if targets and method == "rollout":
            raise HeedmapError(
                "--target: expected a class-specific method, got rollout, which is class-agnostic. "
                "Remove --target or --method."
            )
        if classifier.activation is None:
            log.info(
                "The model does not specify its output activation, so logits are shown. "
                "For probabilities, add --activation softmax or --activation sigmoid."
            )
        cases = [image_case for case in case_set.cases for image_case in case.split_stack()]
        image_count = _explain_cases(
            cases, classifier, method, targets, output.staging_directory, failures
        )
        if not image_count:
            raise AllCasesFailedError(failures)
        write_failures(output.staging_directory, failures)
    log.info(f"Explained {format_count(image_count, 'image')} in {out}.")
    log_failures(failures, Path(out))
    return ExplanationResult(Path(out), failures)


def open_classifier(
    model: Any, *, device: str | None = None, trust_remote_code: bool = False, **options: Any
) -> Classifier:
    """Load a `Model`, its directory or its `module()`, or whatever `load_classifier` accepts.

    `options` are fields of `ClassifierOptions`. A model from `train` accepts none of them.
    """
    torch_device = choose_device(device)
    if not _is_trained_model(model):
        for name in ("mean", "std", "classes"):
            if isinstance(options.get(name), str):
                options[name] = parse_names(options[name])
        return load_classifier(
            model if isinstance(model, nn.Module) else str(model),
            device=torch_device,
            trust_remote_code=trust_remote_code,
            **options,
        )
    flags = [
        f"--{name}" for name, value in options.items() if value is not None and value is not False
    ]
    if flags:
        raise HeedmapError(f"the model stores its settings. Remove {', '.join(flags)}.")
    from heedmap.commands.model_api import load

    module: Any = (
        deepcopy(model)
        if isinstance(model, nn.Module)
        else load(model, trust_remote_code=trust_remote_code).module()
    )
    return Classifier(
        module.to(torch_device),
        ResizeCrop.from_square_size(module.size),
        module.mean,
        module.std,
        tuple(module.findings),
        module.activation,
        module.preprocessing,
    )


def _is_trained_model(model: Any) -> bool:
    if isinstance(model, nn.Module):
        from heedmap.model.pixel_model import PixelModel

        return isinstance(model, PixelModel)
    return hasattr(model, "validation") or bool(find_model_directory(model))


def _explain_cases(
    cases: list[Case],
    classifier: Classifier,
    method: str,
    targets: ClassSelection,
    output_directory: Path,
    failures: list[Failure],
) -> int:
    """Write every explanation, append to `failures`, and return the number of images explained."""
    image_count = 0
    columns = (*_COLUMNS, *_SUFFIXES_BY_COLUMN)
    with open_csv_writer(output_directory / "explanations.csv", columns) as append_row:
        for case in show_progress(cases, "Explaining", total=len(cases)):
            try:
                images_by_name = read_case_images(case, classifier.preprocessing)
            except CaseError as error:
                failures.append(error.to_failure(case.id))
                continue
            for image_name, image in images_by_name.items():
                explanation = classifier.explain_image(image, method=method, target=targets)
                for row in _write_explanation(output_directory, image_name, explanation):
                    append_row(row)
            image_count += len(images_by_name)
    return image_count


def read_case_images(case: Case, preprocessing: Preprocessing) -> dict[str, ImageArray]:
    """Return a case's images by output name. Slices are numbered in anatomical order."""
    remedy = "`heedmap predict`, which selects the top instances and explains those."
    if case.kind in ("slide", "features"):
        raise CaseError(
            case.sources[0].path,
            f"expected an image or a volume, got {case.kind} data. Use {remedy}",
        )
    images_by_name = {}
    for source_index, source in enumerate(case.sources):
        scan = open_scan(source, preprocessing)
        frame_count = len(scan.coords)
        if frame_count > MAX_SLICE_COUNT:
            raise CaseError(
                source.path,
                f"expected at most {MAX_SLICE_COUNT} slices for `explain`, got {frame_count:,}. "
                f"Pass individual slices, or use {remedy}",
            )
        source_name = case.id if len(case.sources) == 1 else f"{case.id}/view-{source_index}"
        for frame_index in range(frame_count):
            if (image := scan.read_frame(frame_index)) is not None:
                suffix = "" if frame_count == 1 else f"/slice-{frame_index:02}"
                images_by_name[f"{source_name}{suffix}"] = image
    return images_by_name


def _write_explanation(
    output_directory: Path, image_name: str, explanation: Explanation
) -> Iterator[tuple[object, ...]]:
    """Write one image's files, and yield a row of `explanations.csv` per target class."""
    for position, class_index in enumerate(explanation.target_indices):
        label = explanation.labels[class_index]
        slug = re.sub(r"\W+", "-", label.split(",")[0])[:40].strip("-")
        stem = str(class_index) if slug in ("", str(class_index)) else f"{class_index}-{slug}"
        paths = [
            build_safe_path(f"{image_name}/{stem}", suffix)
            for suffix in _SUFFIXES_BY_COLUMN.values()
        ]
        figure_path, overlay_path, heatmap_path = (output_directory / path for path in paths)
        write_file(overlay_path, compress_image(explanation.render_overlay(position), ".png"))
        explanation.draw_figure(position, image_name=image_name).savefig(figure_path, dpi=100)
        np.save(heatmap_path, explanation.heatmaps[position])
        logit = explanation.logits[class_index]
        probabilities = explanation.probabilities
        probability = "" if probabilities is None else probabilities[class_index]
        crop_box = [round(edge, 2) for edge in explanation.crop_box]
        yield image_name, label, logit, probability, *crop_box, *map(str, paths)

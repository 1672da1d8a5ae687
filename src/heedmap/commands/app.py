"""`heedmap app`: a local page that predicts uploaded scans, or shows results with whole slides."""

import logging
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from heedmap.layouts import LAYOUTS
from heedmap.options import ClassifierOptions, SourceOptions, flatten_options
from heedmap.report.index import render_standalone_page
from heedmap.results.store import StoredResults
from heedmap.server.results_routes import ResultsRouter
from heedmap.server.server import Server
from heedmap.server.upload_routes import UploadPredictor, UploadResult, UploadRouter
from heedmap.server.workspace import UploadWorkspace
from heedmap.storage.cache import use_cache_directory
from heedmap.storage.csv_files import open_csv_writer
from heedmap.storage.layout import RESULTS_FILENAME, find_model_directory
from heedmap.utils.errors import AllCasesFailedError, CaseError, HeedmapError
from heedmap.utils.progress import log, suppress_logging
from heedmap.utils.text import quote_names

_MAX_CLASS_COUNT = 20
_TOP_CLASS_COUNT = 5
"""For a classifier with over `_MAX_CLASS_COUNT` classes, only this many are explained per image."""

_CLASSIFIER_OPTION_NAMES = ("method", *vars(ClassifierOptions()))
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_FORMATS_BY_KIND = {
    "image": "PNG, JPEG, TIFF or DICOM",
    "volume": "a directory of DICOM or of numbered images, NIfTI, NRRD or MHA",
    "slide": "a scanner's file, OME-TIFF or DICOM",
    "features": ".h5, .pt or .npy",
}


@flatten_options
def app(
    model: Any,
    *,
    port: int | None = None,
    block: bool = True,
    source_options: SourceOptions,
    encoder: Any = None,
    method: str | None = None,
    classifier_options: ClassifierOptions,
    device: str | None = None,
    trust_remote_code: bool = False,
    **predict_options: Any,
) -> Server:
    """Serve a page on 127.0.0.1 that predicts uploaded scans, or shows results with whole slides.

    `method` to `classes` apply only to a ViT classifier, and `encoder` and `mpp` only to a model
    from `train`. `slides` applies to such a model and to a results directory.

    Args:
        model: A `Model` or its directory, or any ViT classifier that `explain` accepts. For a
            `Results` or its directory, the report is served with its slides at full resolution.
        port: TCP port. Default: the first free port from 7860.
        block: Whether to serve until Ctrl-C, instead of returning at once. Default: True.
        source_options: See `SourceOptions`.
        encoder: New directory of the model's local encoder, or the torch module that it was
            trained with. Default: the stored encoder.
        method: Attribution method: "libragrad" (default), "gradient-rollout", "legrad" or
            "rollout".
        classifier_options: See `ClassifierOptions`.
        device: "cpu", "cuda", "cuda:N" or "mps". Default: the fastest available.
        trust_remote_code: Allow a pretrained network to run the code in its repository.
            Default: False.
        **predict_options: For a model from `train`, further keywords of `predict`, such as `table`.

    Returns:
        The server, with `local_url`, `close()` and `block_thread()`.

    Raises:
        HeedmapError: If `model` cannot be loaded, an option does not apply to it, or `port` is
            invalid or in use.

    Example:
        server = heedmap.app("run", block=False)
        print(server.local_url)
        server.close()
    """
    if port is not None and not 0 < port < 2**16:
        raise HeedmapError(f"--port: expected 1 to 65535, got {port}.")
    all_options = {
        **vars(source_options),
        **vars(classifier_options),
        "encoder": encoder,
        "method": method,
        "device": device,
        "trust_remote_code": trust_remote_code,
        **predict_options,
    }
    options = {
        name: value
        for name, value in all_options.items()
        if value is not None and value is not False
    }
    is_path = isinstance(model, str | os.PathLike)
    if isinstance(model, StoredResults) or (is_path and Path(model, RESULTS_FILENAME).is_file()):
        _reject_options(options.keys() - {"slides", "device"}, "results are only displayed")
        routes = ResultsRouter(StoredResults(model), options.get("slides")).routes
        server = Server(routes, port, on_close=lambda: None)
    else:
        is_trained = find_model_directory(model) if is_path else hasattr(model, "validation")
        load_predictor = _load_model if is_trained else _load_classifier
        predictor = load_predictor(model, **options)
        workspace = UploadWorkspace()
        server = Server(UploadRouter(predictor, workspace).routes, port, on_close=workspace.close)
    log.info(f"Open {server.local_url} in a browser on this computer.")
    if block:
        server.block_thread()
    return server


def _reject_options(names: Collection[str], cause: str) -> None:
    if names:
        raise HeedmapError(f"{cause}. Remove {', '.join(f'--{name}' for name in sorted(names))}.")


def _load_model(
    model: Any, *, encoder: Any = None, trust_remote_code: bool = False, **options: Any
) -> UploadPredictor:
    from heedmap.commands.model_api import load
    from heedmap.commands.predict import predict

    _reject_options(options.keys() & _CLASSIFIER_OPTION_NAMES, "the model stores its settings")
    trained_model = load(model, encoder=encoder, trust_remote_code=trust_remote_code)
    input_spec = trained_model.intake
    covariate_names = quote_names((covariate.name for covariate in input_spec.covariates), 8)

    def predict_upload(paths: list[Path], output_directory: Path) -> UploadResult:
        job_model, job_options = trained_model, dict(options)
        if input_spec.reading_spec.grouping and not any(path.is_dir() for path in paths):
            # Files that are uploaded without a directory form a single case.
            reading_spec = replace(input_spec.reading_spec, grouping="folder 1")
            job_model = replace(job_model, intake=replace(input_spec, reading_spec=reading_spec))
        files = [file for path in paths for file in (path, *path.rglob("[!.]*"))]
        tables = [file for file in files if file.suffix.lower() in _TABLE_SUFFIXES]
        if input_spec.covariates and tables:
            job_options["table"] = tables[0]
            paths = [path for path in paths if path != tables[0]]
        elif input_spec.covariates and "table" not in options:
            raise HeedmapError(
                f"Upload a table of {covariate_names} with the scans, with one row per case."
            )
        with (
            use_cache_directory(output_directory / "cache"),
            suppress_logging(log, logging.WARNING),
        ):
            results = predict(job_model, paths, out=output_directory / "results", **job_options)
        csv_text = (results.folder / "predictions.csv").read_text(encoding="utf-8")
        html = render_standalone_page(results)
        return UploadResult(html, csv_text, results.load_cases(), results.failed)

    input_name = f"{input_spec.modality or ''} {LAYOUTS[input_spec.kind].display_name}s".strip()
    description = (
        f"The model predicts {quote_names(trained_model.findings, 20)} from {input_name} "
        f"({_FORMATS_BY_KIND[input_spec.kind]})."
    )
    if input_spec.reading_spec.roles:
        description += f" Each case consists of {', '.join(input_spec.reading_spec.roles)}."
    if covariate_names:
        description += f" Upload a table of {covariate_names} with the scans."
    return UploadPredictor(trained_model.get_identity()["name"], description, predict_upload)


def _load_classifier(model: Any, *, method: str | None = None, **options: Any) -> UploadPredictor:
    from heedmap.attribution.classifiers import DEFAULT_METHOD
    from heedmap.attribution.explanation import Explanation
    from heedmap.attribution.methods import check_method
    from heedmap.commands.explain import open_classifier, read_case_images
    from heedmap.commands.stages.inputs import find_input_cases
    from heedmap.report.explanations import render_explanation_page

    is_path = isinstance(model, str | os.PathLike)
    model_name = Path(model).name if is_path else type(model).__name__
    method_name = method or DEFAULT_METHOD
    check_method(method_name)
    _reject_options(options.keys() & {"encoder", "mpp", "slides"}, f"{model_name} is a classifier")
    source_options = SourceOptions(options.pop("series", None), options.pop("modality", None))
    classifier = open_classifier(model, **options)
    class_count = len(classifier.labels)

    def explain_image(image: np.ndarray) -> Explanation:
        targets = list(range(class_count))
        if class_count > _MAX_CLASS_COUNT:
            logits = classifier.explain_image(image, method="rollout").logits
            targets = np.argsort(-logits)[:_TOP_CLASS_COUNT].tolist()
        return classifier.explain_image(image, method=method_name, target=targets)

    def explain_upload(paths: list[Path], output_directory: Path) -> UploadResult:
        case_set = find_input_cases(paths, source_options, None)
        explanations: dict[str, Explanation] = {}
        failures = list(case_set.failures)
        for case in case_set.cases:
            try:
                images = read_case_images(case, classifier.preprocessing)
                explanations |= {name: explain_image(image) for name, image in images.items()}
            except CaseError as error:
                failures.append(error.to_failure(case.id))
        if not explanations:
            raise AllCasesFailedError(failures)
        csv_path = output_directory / "table.csv"
        with open_csv_writer(csv_path, ("case", "finding", "logit", "probability")) as append_row:
            for name, explanation in explanations.items():
                labels, probabilities = explanation.labels, explanation.probabilities
                for index in explanation.target_indices:
                    probability = "" if probabilities is None else probabilities[index]
                    append_row([name, labels[index], explanation.logits[index], probability])
        html = render_explanation_page(explanations, failures, model_name=model_name)
        return UploadResult(html, csv_path.read_text(encoding="utf-8"), case_set.cases, failures)

    description = (
        f"The model classifies images ({_FORMATS_BY_KIND['image']}) into {class_count:,} classes."
    )
    return UploadPredictor(model_name, description, explain_upload)

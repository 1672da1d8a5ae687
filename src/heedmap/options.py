"""Option groups of the commands. Each option is declared once, for both Python and the CLI.

A value of None means that heedmap infers the setting. This module imports no heavy dependency, so
that `heedmap --help` starts quickly.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heedmap.data.specs import Preprocessing
from heedmap.utils.errors import HeedmapError

if TYPE_CHECKING:
    import pandas as pd

type TableLike = str | Path | pd.DataFrame | pd.Series
LABEL_VALUES_BY_NAME = {"negative": 0.0, "positive": 1.0, "unknown": float("nan")}

_DOCSTRING_WIDTH = 92
_CLAHE_HELP = "Apply contrast-limited adaptive histogram equalization (CLAHE) to each image."


def _declare_option(
    cli_type: type, help_text: str, default: Any = None, *, python_help: str = ""
) -> Any:
    """Return the dataclass field of an option.

    Args:
        cli_type: Type that the CLI parses the value as.
        help_text: Text for `--help` and docstrings. With a `default` of None, it states what
            happens if the option is omitted.
        default: Default value.
        python_help: Text that only docstrings append, for values that the CLI cannot express.
    """
    metadata = {"cli_type": cli_type, "help": help_text, "python_help": python_help}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class TableOptions:
    """How a label table is parsed."""

    id: str | None = _declare_option(str, "Column of case ids. Default: detected.")
    group: str | None = _declare_option(
        str, "Column of patient ids, by which cases are grouped. Default: detected."
    )
    patients: TableLike | None = _declare_option(
        Path, "Second table that links files to patients, joined on the shared id columns."
    )
    blank: str | None = _declare_option(
        str,
        "Meaning of an empty label cell: negative, positive or unknown. Default: the trained "
        "model's setting if it has one, else inferred from the table.",
    )
    uncertain: str | None = _declare_option(
        str,
        "Meaning of the label -1: negative, positive or unknown. Default: the trained model's "
        "setting if it has one, else unknown.",
    )
    encoding: str | None = _declare_option(
        str, "Text encoding of the tables, such as cp1252. Default: UTF-8."
    )

    def __post_init__(self) -> None:
        for flag, value in (("--blank", self.blank), ("--uncertain", self.uncertain)):
            if value is not None and value not in LABEL_VALUES_BY_NAME:
                raise HeedmapError(
                    f'{flag}: expected negative, positive or unknown, got "{value}".'
                )


@dataclass(frozen=True)
class DatasetOptions(TableOptions):
    """How a label table is parsed, and which targets, covariates and splits it provides."""

    findings: str | Sequence[str] | None = _declare_option(
        str, "Label columns or finding names to train on, such as A,B. Default: all detected."
    )
    regress: str | None = _declare_option(str, "Numeric column to train a regression model on.")
    time: str | None = _declare_option(
        str, "For survival, the column of times to event or censoring (any unit). Needs --event."
    )
    event: str | None = _declare_option(
        str, "For survival, the column with 1 for an event and 0 for censoring. Needs --time."
    )
    covariates: str | Sequence[str] | None = _declare_option(
        str, "Columns to use as model inputs in addition to the scan, such as age,sex."
    )
    site: str | None = _declare_option(
        str, "Column of sites (hospitals), for site-held-out cross-validation. Default: detected."
    )
    splits: TableLike | None = _declare_option(
        str,
        "Fixed splits to use instead of cross-validation: a column, a file or a directory of "
        "files.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.time) != bool(self.event):
            flag = "--time" if self.time else "--event"
            raise HeedmapError(f"survival: expected both --time and --event, got only {flag}.")
        task_flags = [
            f"--{name}" for name in ("findings", "regress", "time") if getattr(self, name)
        ]
        if len(task_flags) > 1:
            raise HeedmapError(
                "expected only one of --findings, --regress, or --time with --event, got "
                f"{' and '.join(task_flags)}."
            )


@dataclass(frozen=True)
class AnnotationOptions:
    """Annotations that locate findings, for any subset of the cases."""

    boxes: TableLike | None = _declare_option(
        Path, "Bounding boxes of findings in images or slides: a table or a COCO JSON file."
    )
    slices: TableLike | None = _declare_option(Path, "Table of per-slice labels for volumes.")
    masks: str | Path | None = _declare_option(
        Path,
        "Masks of findings in images or volumes, as images, NIfTI, NRRD, DICOM SEG or COCO JSON: a "
        "file or a directory.",
    )
    outlines: str | Path | None = _declare_option(
        Path, "Polygons of findings on slides, as GeoJSON or ASAP XML: a file or a directory."
    )

    def __post_init__(self) -> None:
        for name, path in self.values_by_option.items():
            if isinstance(path, str | Path) and not Path(path).exists():
                raise HeedmapError(f"{path}: no such file or directory. Check --{name}.")

    @property
    def values_by_option(self) -> dict[str, Any]:
        """The options that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class SourceOptions:
    """Metadata that the source files lack, and which DICOM series to read."""

    series: str | None = _declare_option(
        str,
        "DICOM series to read, by number, UID or description, such as 3 or T1,FLAIR. Default: the "
        "trained model's setting if it has one, else selected automatically.",
    )
    modality: str | None = _declare_option(
        str,
        "Modality of files that specify none, such as CT or MR. Default: the trained model's "
        "setting if it has one, else inferred.",
    )
    mpp: float | None = _declare_option(
        float, "Resolution in microns per pixel, for slides that specify none."
    )
    slides: str | Path | None = _declare_option(
        Path, "Directory of the slides to draw heatmaps on, for feature files or moved slides."
    )


@dataclass(frozen=True)
class PreprocessingOptions:
    """How sources are converted to the encoder's input images."""

    window: str | None = _declare_option(
        str,
        "Up to three CT windows, as presets or center/width pairs in Hounsfield units, such as "
        "brain,80/200. Default: one window, chosen from the scans.",
    )
    clahe: bool = _declare_option(bool, _CLAHE_HELP, False)
    tile_microns: float = _declare_option(
        float, "Side length of a slide's tiles, in microns.", Preprocessing.tile_microns
    )
    size: int | None = _declare_option(
        int,
        "Side length in pixels to which images, slices and tiles are resized. Default: depends on "
        "the encoder and the kind of case.",
    )

    def __post_init__(self) -> None:
        if not 1 <= self.tile_microns <= 10_000:
            raise HeedmapError(
                f"--tile-microns: expected 1 to 10,000, such as 112, got {self.tile_microns}."
            )
        if self.size is not None and self.size < 1:
            raise HeedmapError(f"--size: expected a positive number of pixels, got {self.size}.")


@dataclass(frozen=True)
class EncoderOptions:
    """Which network extracts the features."""

    encoder: Any = _declare_option(
        str,
        "Pretrained encoder: a Hugging Face or timm name, or a directory. Default: "
        "facebook/dinov2-small, or facebook/dinov2-base with --thorough.",
        python_help="Also accepts a torch module from normalized (B, 3, H, W) pixels to a "
        "(B, C, h, w) feature map; `encoder_arguments` then needs its size, mean and std.",
    )
    layer: int | str | Sequence[int] | None = _declare_option(
        str,
        "Encoder layers whose features are concatenated, counted from 1, such as 6 or 4,6,8. "
        "Default: depends on the encoder and the kind of case.",
    )
    encoder_arguments: str | dict | None = _declare_option(
        str,
        "Arguments for the encoder's constructor, as a JSON object.",
        python_help="Also accepts a dict.",
    )
    trust_remote_code: bool = _declare_option(
        bool, "Allow the encoder to run the code in its repository.", False
    )


@dataclass(frozen=True)
class ClassifierOptions:
    """Settings that a ViT classifier's files lack, or that override them."""

    activation: str | None = _declare_option(
        str,
        "Output activation of the classifier: softmax or sigmoid. Default: from its "
        "configuration; if that has none, logits are shown.",
    )
    weights: str | Path | None = _declare_option(
        Path, "Checkpoint to load into the classifier: safetensors, or a torch state dict."
    )
    size: int | None = _declare_option(
        int,
        "Side length in pixels to which the whole image is resized. Default: the classifier's "
        "resize and crop.",
    )
    mean: str | float | Sequence[float] | None = _declare_option(
        str,
        "Normalization mean for pixel values in [0, 1]: one number, or three for RGB. Default: "
        "the classifier's.",
    )
    std: str | float | Sequence[float] | None = _declare_option(
        str,
        "Normalization standard deviation for pixel values in [0, 1]: one number, or three for "
        "RGB. Default: the classifier's.",
    )
    clahe: bool = _declare_option(bool, _CLAHE_HELP, False)
    classes: str | Sequence[str] | None = _declare_option(
        str, "Class names in the order of the logits, such as A,B. Default: the classifier's."
    )


@dataclass(frozen=True)
class TrainingOptions:
    """Hyperparameters and optional stages of training."""

    folds: int | None = _declare_option(
        int,
        "Number of cross-validation folds, grouped by patient, unless --splits fixes them; 1 "
        "holds out 20%. Default: 5, or 1 with --finetune.",
    )
    seed: int = _declare_option(int, "Random seed for fold assignment and training.", 0)
    pooling: Any = _declare_option(
        str,
        "Multiple-instance pooling: tied, free, transformer, abmil, max or mean.",
        "tied",
        python_help="Also accepts a torch module class, constructed as `cls(feature_dim, "
        "output_count)`, whose `forward(features, mask)` returns (bags, outputs) logits and "
        "(bags, instances, outputs) scores.",
    )
    covariance: str = _declare_option(
        str,
        "Covariance of the attention distribution: diag, or zero for deterministic attention.",
        "diag",
    )
    epochs: int | None = _declare_option(
        int,
        "Maximum number of epochs; early stopping uses the validation split. Default: 4 to 30, "
        "depending on the number of cases, or 8 with --finetune.",
    )
    learning_rate: float | None = _declare_option(
        float,
        "Learning rate of the head. Default: up to 0.01, depending on the task, the feature "
        "dimension and the batch size.",
    )
    width: int | None = _declare_option(int, "Number of hidden units in the head. Default: 32.")
    smoothing: float | None = _declare_option(
        float,
        "Weight of the KL term that smooths attention spatially; 0 also disables the blur. "
        "Default: 0.015, or 0 for a pooling without probabilistic attention.",
    )
    thorough: bool = _declare_option(
        bool,
        "Use slower settings: a larger default encoder, twice the ensemble members, and shifted "
        "views of images.",
        False,
    )
    finetune: bool = _declare_option(
        bool, "Fine-tune the encoder together with the head. For images and volumes only.", False
    )
    baselines: bool = _declare_option(
        bool, "Also train a linear probe, max pooling and ABMIL on the same folds.", False
    )


def parse_names(names: str | Sequence[str] | None) -> list[str] | None:
    """Return a comma-separated string such as "A,B", or a sequence of names, as a list."""
    if names is None:
        return None
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)


def flatten_signature(
    function: Callable, get_annotation: Callable[[Field], Any]
) -> inspect.Signature:
    """Return the signature of `function`, with each option group replaced by its options.

    Args:
        function: Function whose option groups are keyword-only parameters of dataclass types.
        get_annotation: Returns the type annotation of the parameter for an option's field.
    """
    signature = inspect.signature(function)
    parameters: list[inspect.Parameter] = []
    for parameter in signature.parameters.values():
        if not is_dataclass(parameter.annotation):
            parameters.append(parameter)
            continue
        parameters += [
            parameter.replace(
                name=option.name, default=option.default, annotation=get_annotation(option)
            )
            for option in fields(parameter.annotation)
        ]
    return signature.replace(parameters=parameters)


def flatten_options[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a function of option groups, so that callers pass each option as a keyword.

    In the docstring, each group's one-line `Args` entry is replaced by an entry per option.
    """
    signature = flatten_signature(function, lambda option: option.type)
    groups_by_parameter = {
        name: parameter.annotation
        for name, parameter in inspect.signature(function).parameters.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }

    @wraps(function)
    def call_with_groups(*args: Any, **kwargs: Any) -> Result:
        signature.bind(*args, **kwargs)  # Raises TypeError for an unknown or missing argument.
        for name, group in groups_by_parameter.items():
            values = {
                option.name: kwargs.pop(option.name, option.default) for option in fields(group)
            }
            kwargs[name] = group(**values)
        return function(*args, **kwargs)

    call_with_groups.__signature__ = signature  # type: ignore[attr-defined]
    call_with_groups.__doc__ = _expand_docstring(function.__doc__ or "", groups_by_parameter)
    return call_with_groups


def _expand_docstring(docstring: str, groups_by_parameter: dict[str, Any]) -> str:
    lines: list[str] = []
    for line in docstring.splitlines():
        if group := groups_by_parameter.get(line.strip().partition(":")[0]):
            indent = line.removesuffix(line.lstrip())
            lines += [_format_args_entry(option, indent) for option in fields(group)]
        else:
            lines.append(line)
    return "\n".join(lines)


def _format_args_entry(option: Field, indent: str) -> str:
    """Return an option's `Args` entry, in which CLI flags are spelled as Python keywords."""
    text = re.sub(
        r"--([\w-]+)", lambda match: f"`{match[1].replace('-', '_')}`", option.metadata["help"]
    )
    if "Default:" not in text:
        text += f" Default: {option.default!r}."
    return textwrap.fill(
        f"{option.name}: {text} {option.metadata['python_help']}",
        _DOCSTRING_WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}    ",
        break_on_hyphens=False,
    )

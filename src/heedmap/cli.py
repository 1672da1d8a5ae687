"""The CLI: parses options, calls the Python function of the same name, and sets the exit status."""

import ctypes
import platform
import sys
from collections.abc import Callable
from dataclasses import Field
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import heedmap
from heedmap.exports import describe_formats
from heedmap.options import (
    AnnotationOptions,
    ClassifierOptions,
    DatasetOptions,
    EncoderOptions,
    PreprocessingOptions,
    SourceOptions,
    TableOptions,
    TrainingOptions,
    flatten_signature,
)
from heedmap.utils.errors import HeedmapError

_MEBIBYTES_BY_MALLOPT_PARAMETER = {-1: 256, -2: 64, -3: 32}
"""Values of M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD."""

cli = typer.Typer(
    help="From scans and one label per case: what was found, where, and how sure.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _build_annotation(option: Field) -> Any:
    cli_type = option.metadata["cli_type"]
    if option.default is None:
        cli_type |= None
    flag = f"--{option.name.replace('_', '-')}"
    return Annotated[cli_type, Option(flag, help=option.metadata["help"])]


def _register_command(declaration: Callable[..., None]) -> None:
    """Add a command with the options of `declaration` that calls `heedmap.<its name>`."""

    @wraps(declaration, assigned=("__name__", "__doc__"))
    def run_command(**options: Any) -> None:
        result = getattr(heedmap, declaration.__name__)(**options)
        raise typer.Exit(1 if getattr(result, "failed", None) else 0)

    signature = flatten_signature(declaration, _build_annotation)
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        name: parameter.annotation for name, parameter in signature.parameters.items()
    }
    cli.command()(run_command)


_METHOD_NAMES = "libragrad, gradient-rollout, legrad or rollout"

CasesArgument = Annotated[list[Path], Argument(help="Directory of cases, or one or more files.")]
ResultsArgument = Annotated[
    Path,
    Argument(help="Output directory of predict, or of train for its validation results."),
]
ModelArgument = Annotated[
    Path, Argument(help="Output directory of train, or its model subdirectory.")
]
EncoderPathOption = Annotated[
    str | None, Option(help="New directory of the model's local encoder, if it has moved.")
]
LabelsOption = Annotated[Path, Option(help="Label table (CSV, TSV or XLSX), or a manifest.")]
OutputOption = Annotated[Path, Option(help="Output directory.")]
OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace this command's earlier output in --out.")
]
DeviceOption = Annotated[
    str | None, Option(help="Device: cpu, cuda, cuda:N or mps. Default: the fastest available.")
]
RayOption = Annotated[
    str | None, Option(help="Address of a Ray cluster to extract features on, or local.")
]
TrustRemoteCodeOption = Annotated[
    bool,
    Option(
        "--trust-remote-code",
        help="Allow a pretrained network to run the code in its repository. A saved model never "
        "stores this permission.",
    ),
]


@_register_command
def demo(out: OutputOption = Path("heedmap-demo"), overwrite: OverwriteOption = False) -> None:
    """Train and predict on synthetic CT, and print the report path."""


@_register_command
def inspect(
    cases: CasesArgument,
    *,
    labels: Annotated[Path | None, Option(help="Label table (CSV, TSV or XLSX).")] = None,
    out: OutputOption,
    dataset_options: DatasetOptions,
    annotation_options: AnnotationOptions,
    source_options: SourceOptions,
    preprocessing_options: PreprocessingOptions,
    overwrite: OverwriteOption = False,
) -> None:
    """Write an editable manifest and a contact sheet of a dataset."""


@_register_command
def train(
    cases: CasesArgument,
    *,
    labels: LabelsOption,
    out: OutputOption,
    dataset_options: DatasetOptions,
    annotation_options: AnnotationOptions,
    training_options: TrainingOptions,
    encoder_options: EncoderOptions,
    preprocessing_options: PreprocessingOptions,
    source_options: SourceOptions,
    device: DeviceOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Train a model on labeled cases, and report out-of-fold metrics."""


@_register_command
def predict(
    model: ModelArgument,
    cases: CasesArgument,
    *,
    out: OutputOption,
    evidence: Annotated[
        str,
        Option(help="Cases whose heatmaps are stored: all, top (20 per finding) or none."),
    ] = "all",
    table: Annotated[
        Path | None,
        Option(help="Table of the model's covariates, or one that groups files into cases."),
    ] = None,
    id: Annotated[
        str | None, Option(help="Column of case ids in --table. Default: detected.")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="Text encoding of --table, such as cp1252. Default: UTF-8.")
    ] = None,
    encoder: EncoderPathOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    source_options: SourceOptions,
    device: DeviceOption = None,
    ray: RayOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Predict new cases, with heatmaps and uncertainty intervals."""


@_register_command
def evaluate(
    results: ResultsArgument,
    *,
    labels: LabelsOption,
    annotation_options: AnnotationOptions,
    by: Annotated[
        str | None, Option(help="Column of --labels that defines subgroups to evaluate as well.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Directory for an evaluated copy of the results. Default: update in place."),
    ] = None,
    table_options: TableOptions,
    overwrite: OverwriteOption = False,
) -> None:
    """Score predictions and heatmaps, and update the report."""


@_register_command
def compare(
    results: Annotated[
        list[Path],
        Argument(
            help="Two or more results directories, or tables with the columns case, finding and "
            "probability. The first is the reference."
        ),
    ],
    *,
    labels: LabelsOption,
    out: OutputOption,
    table_options: TableOptions,
    overwrite: OverwriteOption = False,
) -> None:
    """Compute paired metric differences, with intervals and p-values."""


@_register_command
def calibrate(
    model: ModelArgument,
    cases: CasesArgument,
    *,
    labels: LabelsOption,
    out: OutputOption,
    sensitivity: Annotated[
        float | None,
        Option(help="Target sensitivity per finding, such as 0.95. Excludes --specificity."),
    ] = None,
    specificity: Annotated[
        float | None,
        Option(help="Target specificity per finding, such as 0.95. Excludes --sensitivity."),
    ] = None,
    table_options: TableOptions,
    encoder: EncoderPathOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    source_options: SourceOptions,
    device: DeviceOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Recalibrate a model for a new site or an operating point."""


@_register_command
def explain(
    images: CasesArgument,
    model: Annotated[
        str,
        Option(
            help="ViT classifier: a Hugging Face or timm name, a model directory, or "
            "module:function."
        ),
    ],
    out: OutputOption,
    method: Annotated[str, Option(help=f"Attribution method: {_METHOD_NAMES}.")] = "libragrad",
    target: Annotated[
        str | None,
        Option(help="Classes to explain, by name or index. Default: each image's top class."),
    ] = None,
    *,
    classifier_options: ClassifierOptions,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Compute attribution heatmaps for a Vision Transformer."""


@_register_command
def embed(
    cases: CasesArgument,
    *,
    out: Annotated[
        Path | None,
        Option(help="Directory for one .h5 file per case. Default: only fill the cache."),
    ] = None,
    thorough: Annotated[
        bool, Option("--thorough", help="Extract the features that train uses with this option.")
    ] = False,
    encoder_options: EncoderOptions,
    preprocessing_options: PreprocessingOptions,
    source_options: SourceOptions,
    device: DeviceOption = None,
    ray: RayOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Extract features into the cache, and optionally HDF5 files."""


@_register_command
def export(
    results: ResultsArgument,
    to: Annotated[str, Option(help=f"Output format: {describe_formats()}")],
    out: OutputOption,
    overwrite: OverwriteOption = False,
) -> None:
    """Export heatmaps to a PACS, QuPath, 3D Slicer, ITK-SNAP or PNG."""


@_register_command
def app(
    model: Annotated[
        str, Argument(help="Output directory of train, a ViT classifier, or a results directory.")
    ],
    *,
    port: Annotated[
        int | None, Option(help="TCP port on 127.0.0.1. Default: the first free port from 7860.")
    ] = None,
    source_options: SourceOptions,
    encoder: EncoderPathOption = None,
    method: Annotated[
        str | None,
        Option(
            help=f"Attribution method for a ViT classifier: {_METHOD_NAMES}. Default: libragrad."
        ),
    ] = None,
    classifier_options: ClassifierOptions,
    device: DeviceOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
) -> None:
    """Serve a localhost page to upload scans or view whole slides."""


@_register_command
def cache(
    clear: Annotated[
        bool, Option("--clear", help="Delete every file that heedmap has cached.")
    ] = False,
) -> None:
    """Show the feature cache's directory and size, or clear it."""


def _configure_allocator() -> None:
    """Make glibc retain freed memory. Reacquiring it for every batch costs 20% of `train`."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, mebibytes in _MEBIBYTES_BY_MALLOPT_PARAMETER.items():
            ctypes.CDLL(None).mallopt(parameter, mebibytes * 2**20)


def main() -> None:
    _configure_allocator()
    try:
        cli(prog_name="heedmap")
    except HeedmapError as error:
        _exit_with_error(str(error))
    except OSError as error:
        if error.errno is None:
            raise
        _exit_with_error(
            f"{error.filename or 'a file'}: {error.strerror}.\n"
            "Fix this and rerun the command: it resumes from the cache."
        )


def _exit_with_error(message: str) -> None:
    print("error:", message.replace("\n", "\n       "), file=sys.stderr)
    sys.exit(2)

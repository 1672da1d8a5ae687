"""Specifications of how a dataset was read. Models store them, to read new cases identically."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from heedmap.data.case import LayoutName, SourceKind

SERIES_RULES = 2
"""The version of the rules by which new models classify and select DICOM series."""


@dataclass(frozen=True)
class ReadingSpec:
    """How files were grouped into cases.

    Attributes:
        series: The value of the `series` option.
        modality: The value of the `modality` option.
        is_unstacked: Whether numbered images in a directory are separate cases, not a volume.
        grouping: The rule in `dataset.grouping` by which files form a case, or "table" if only a
            table defines the cases. None if each file is a separate case.
        max_source_count: The largest number of sources in any case.
        roles: The source roles that the cases have in common, such as T1 and FLAIR.
        is_fused: Whether those sources are volumes whose features are concatenated per position.
        optional_roles: The roles that were missing from enough cases for the model to handle that.
        sequence: The sequence of MR studies that were read without `series`, such as FLAIR.
        b_value: The b-value in s/mm² at which every diffusion series was read.
        series_rules: The version of the series selection rules. Version 1 classifies MR by its
            description first, and ignores b-values and PET attenuation correction.
    """

    series: str | None = None
    modality: str | None = None
    is_unstacked: bool = False
    grouping: str | None = None
    max_source_count: int = 1
    roles: Sequence[str] = ()
    is_fused: bool = False
    optional_roles: Sequence[str] = ()
    sequence: str | None = None
    b_value: int | None = None
    series_rules: int = SERIES_RULES


@dataclass(frozen=True)
class Covariate:
    """A table column that a model receives in addition to the scan.

    Attributes:
        name: The column's name.
        levels: The category keys, or None for a numeric covariate.
    """

    name: str
    levels: Sequence[str] | None = None


@dataclass(frozen=True)
class LabelingSpec:
    """How the label table was read.

    Attributes:
        id: The column of case ids, as specified by the option or as inferred.
        group: The column of patient ids, as specified by the option or as inferred.
        blank: The value of the `blank` option: how blank labels are interpreted.
        uncertain: The value of the `uncertain` option: how uncertain labels are interpreted.
    """

    id: str | None = None
    group: str | None = None
    blank: str | None = None
    uncertain: str | None = None


@dataclass(frozen=True)
class PetScale:
    """The mapping of PET uptake x to the gray level 255 · x / (x + `midpoint`).

    Attributes:
        unit: The unit of x: body-weight SUV, or the median uptake of each scan's body.
        midpoint: The uptake that becomes mid-gray.
    """

    unit: Literal["SUV", "background"]
    midpoint: float


@dataclass(frozen=True)
class Preprocessing:
    """How stored pixel values are converted to the encoder's input images.

    Attributes:
        windows: For CT, one to three (center, width) pairs in Hounsfield units, used as channels.
        clahe: Whether to apply contrast-limited adaptive histogram equalization.
        tile_microns: The side of a slide's tile, in microns.
        tile_pixels: The side at which a tile is read, in pixels.
        bit_depth_step: The increment between candidate values when a bit depth is inferred.
        pet_scale: The scale of PET volumes, or None to scale them by percentiles, like MR.
    """

    windows: tuple[tuple[float, float], ...] = ()
    clahe: bool = False
    tile_microns: float = 112.0
    tile_pixels: int = 224
    bit_depth_step: int = 1
    pet_scale: PetScale | None = None


@dataclass(frozen=True)
class EncoderSpec:
    """Everything that determines an instance's features, given its image.

    Attributes:
        name: A Hugging Face Hub id, a local directory, or the class name of a user's module.
        revision: The commit hash, or a digest of the weights.
        kind: The layout that converts the feature maps to instances.
        layers: The 1-based indices of the blocks or stages whose outputs are concatenated.
        size: The side, in pixels, to which every image is resized.
        grid_size: The number of patches along that side, over all shifted views.
        feature_dim: The number of features of a patch, slice or tile.
        arguments: Keyword arguments for the network's constructor.
        cache_bits: Bits per cached feature: 16, or 8 with a scale per frame and feature.
        shift_count: The number of views of an image along each axis, which are shifted by a
            fraction of a patch.
        embedding_method: How the network's published embedding is computed: "own",
            "class and mean" or "projected". Empty if the tokens of `layers` are used directly.
        probe_outputs: For a user's module, a sample of its outputs for a fixed input.
        trust_remote_code: Whether the encoder's custom code may run. It is never stored, because
            only the user who runs a model may grant it.
        module: A user's torch module. It is never stored, so the user must supply it again.
    """

    name: str
    revision: str
    kind: LayoutName
    layers: list[int]
    size: int
    grid_size: int
    feature_dim: int
    arguments: dict[str, Any] = field(default_factory=dict)
    cache_bits: int = 16
    shift_count: int = 1
    embedding_method: str = ""
    probe_outputs: list[float] = field(default_factory=list)
    trust_remote_code: bool = field(default=False, compare=False)
    module: Any = field(default=None, compare=False, repr=False)

    @property
    def signature(self) -> str:
        """The string that feature files record, so that a model can reject another encoder's."""
        return replace(self, name=Path(self.name).name).format_description()

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def format_description(self) -> str:
        """Return a one-line summary. Feature files store its exact text, through `signature`."""
        if self.embedding_method == "projected":
            outputs = "its projected embedding"
        elif self.embedding_method:
            outputs = "its published embedding"
        else:
            noun = "layers" if len(self.layers) > 1 else "layer"
            outputs = f"{noun} {', '.join(map(str, self.layers))}"
        views = f", in {self.shift_count**2} shifted views" if self.shift_count > 1 else ""
        return f"{self.name}, {outputs}, at {self.size} px{views}"


@dataclass(frozen=True)
class InputSpec:
    """The input that a model was trained on, and therefore accepts: `Model.intake`.

    Attributes:
        kind: "image", "volume", "slide" or "features".
        modality: "CT", "MR", "X-ray" or another DICOM code, or None if the files specified none.
        encoder: The encoder's specification, or None if the cases were precomputed features.
        preprocessing: How stored pixel values are converted to the encoder's input.
        reading_spec: How files are grouped into cases.
        labeling_spec: How the label table was read.
        feature_dim: The number of features per instance, or 0 until the bags have been read.
        precision: The dtype in which the encoder ran for most cases, such as "float16".
        extractor: For precomputed features, the encoder that their files name, if any.
        has_patch_features: For precomputed features, whether the model uses the patch features
            that `embed` adds for volumes.
        covariates: The table columns that the model receives in addition to the scan.
    """

    kind: SourceKind
    modality: str | None
    encoder: EncoderSpec | None
    preprocessing: Preprocessing
    reading_spec: ReadingSpec
    labeling_spec: LabelingSpec
    feature_dim: int = 0
    precision: str | None = None
    extractor: str | None = None
    has_patch_features: bool = False
    covariates: Sequence[Covariate] = ()

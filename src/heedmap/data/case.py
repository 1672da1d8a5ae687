"""Descriptions of cases and their sources, available before any pixel is decoded."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from heedmap.utils.text import escape_surrogates

if TYPE_CHECKING:
    from heedmap.data.arrays import InMemoryArray

SourceKind = Literal["image", "volume", "slide", "features"]
LayoutName = SourceKind | Literal["voxels"]
"""A volume's instances are either its slices ("volume") or all their patches ("voxels")."""

FormatName = str
"""The format "nifti" also covers NRRD and MetaImage."""


@dataclass(frozen=True, slots=True)
class Source:
    """One image, volume, slide or feature file.

    Attributes:
        format: The file format, which selects the reader.
        kind: The type of its content.
        path: The file, or the directory of a series. Messages and results report this path.
        files: Every file on whose content the source depends.
        modality: "CT", "MR", "X-ray" or another DICOM code, or None if unknown.
        name: Its id as a single-source case, which it retains within a multi-source case.
        role: Its function within its case, such as the name of a DICOM series.
        patient: The DICOM PatientID. It is only ever stored as a sequential number.
        site: The DICOM institution. It is only ever stored as a sequential number.
        scanner: The DICOM manufacturer and model. It is never stored.
        sequence: For DICOM MR, the weighting, or else the series description.
        study_uid: The DICOM StudyInstanceUID.
        frame_of_reference_uid: The DICOM FrameOfReferenceUID.
        aliases: Other names by which a table may refer to it, such as DICOM UIDs.
        mpp: A slide's microns per pixel, if the user specified them.
        slide_path: For features, the slide that they were extracted from, if the user specified it.
        digest: In results, a digest of `files` at prediction time.
        array: Its content, if an array was passed instead of a file.
        b_value: For DICOM diffusion MR, the b-value in s/mm².
        frame_indices: For multi-frame DICOM that holds several sequences or b-values, the frames to
            read, as indices into the concatenated frames of `files`. Otherwise empty.
    """

    format: FormatName
    kind: SourceKind
    path: Path
    files: tuple[Path, ...]
    modality: str | None = None
    name: str = ""
    role: str = ""
    patient: str | None = None
    site: str | None = None
    scanner: str | None = None
    sequence: str | None = None
    study_uid: str | None = None
    frame_of_reference_uid: str | None = None
    aliases: tuple[str, ...] = ()
    mpp: float | None = None
    slide_path: Path | None = None
    digest: str | None = field(default=None, compare=False)
    array: "InMemoryArray | None" = field(default=None, repr=False)
    b_value: int | None = None
    frame_indices: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Case:
    """The unit that one label describes: usually one source, or several views or slides.

    Attributes:
        id: The unique name of the case.
        sources: The sources whose instances form its bag.
        covariates: For each covariate of the dataset, a number, a category key, or None if missing.
    """

    id: str
    sources: tuple[Source, ...]
    covariates: tuple[float | str | None, ...] = ()

    @classmethod
    def from_source(cls, name: str, source: Source) -> "Case":
        """Return a single-source case, with `name` as both its id and the source's name."""
        name = escape_surrogates(name)
        return cls(name, (replace(source, name=name),))

    @property
    def kind(self) -> SourceKind:
        return self.sources[0].kind

    def split_stack(self) -> list["Case"]:
        """Split a directory of numbered images into one case each. Other cases are not split."""
        source = self.sources[0]
        if source.format != "stack":
            return [self]
        template = replace(source, format="picture", kind="image")
        return [
            Case.from_source(f"{self.id}/{file.stem}", replace(template, path=file, files=(file,)))
            for file in source.files
        ]

"""The patient, study, series and equipment attributes that all exported instances share."""

from dataclasses import dataclass
from itertools import count

import highdicom
from pydicom import Dataset, uid

from heedmap import __version__
from heedmap.exports.case import ExportedCase
from heedmap.exports.dicom.source_frames import SourceFrame, copy_attributes
from heedmap.report.color_scales import ColorScale, get_score_scale
from heedmap.utils.text import to_single_line

RESEARCH_WARNING = "RESEARCH USE ONLY"
SCORE_WINDOW = {"WindowCenter": 2, "WindowWidth": 8}
"""The initial display range of a map, in score units."""

_FIRST_SERIES_NUMBER = 9000
_MAX_FINDING_NAME_BYTES = 40
_STUDY_KEYWORDS = (
    *("PatientName", "PatientID", "IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence"),
    *("PatientBirthDate", "PatientSex", "PatientAge", "PatientIdentityRemoved"),
    *("DeidentificationMethod", "DeidentificationMethodCodeSequence"),
    *("StudyID", "StudyDate", "StudyTime", "StudyDescription", "ReferringPhysicianName"),
    *("AccessionNumber", "IssuerOfAccessionNumberSequence"),
)


@dataclass(frozen=True)
class DerivedSeries:
    """A new series that shows one finding.

    Attributes:
        attributes: The attributes that are identical in all of its instances.
        score_meaning: The definition of a score, in at most 64 characters.
    """

    attributes: Dataset
    color_scale: ColorScale
    score_meaning: str

    def create_instance(self, sop_class_uid: str, instance_index: int = 0) -> Dataset:
        dataset = highdicom.SOPClass(
            study_instance_uid=self.attributes.StudyInstanceUID,
            series_instance_uid=self.attributes.SeriesInstanceUID,
            series_number=self.attributes.SeriesNumber,
            sop_instance_uid=uid.generate_uid(None),
            sop_class_uid=sop_class_uid,
            instance_number=instance_index + 1,
            modality="OT",
            transfer_syntax_uid=uid.ExplicitVRLittleEndian,
            manufacturer="heedmap",
            manufacturer_model_name="heedmap",
            software_versions=__version__,
            device_serial_number="none",
            content_qualification="RESEARCH",
        )
        dataset.update(self.attributes)
        return dataset


class SeriesFactory:
    """Creates the series of one case, with consecutive series numbers."""

    def __init__(self, case: ExportedCase) -> None:
        self._case = case
        self._series_numbers = count(_FIRST_SERIES_NUMBER)

    def create_series(self, kind: str, finding_index: int, frame: SourceFrame) -> DerivedSeries:
        """Return a series in the study of `frame`. `kind` appears in its Series Description."""
        case, task = self._case, self._case.results.info.task
        finding = case.findings[finding_index]
        name = _sanitize_long_string(finding, _MAX_FINDING_NAME_BYTES)
        is_chance_level = finding in task.chance_level_findings
        call = "not better than chance" if is_chance_level else case.call[finding_index]
        summary = f"{name} {case.probability[finding_index]:.3g} {call}".strip()
        attributes = _copy_study_attributes(frame.header)
        attributes.StudyInstanceUID = frame.plane.study_uid
        attributes.SeriesInstanceUID = uid.generate_uid(None)
        attributes.SeriesNumber = next(self._series_numbers)
        attributes.SeriesDescription = f"RESEARCH {kind}: {name}"
        attributes.ImageComments = f"{RESEARCH_WARNING}. {summary}"
        return DerivedSeries(attributes, get_score_scale(finding), task.score_meaning)


def _copy_study_attributes(header: Dataset) -> Dataset:
    """Return the patient's and the study's attributes, converted to UTF-8."""
    attributes = Dataset()
    copy_attributes(header, attributes, ("SpecificCharacterSet", *_STUDY_KEYWORDS))
    attributes.decode()
    attributes.add_new("SpecificCharacterSet", "CS", "ISO_IR 192")
    for keyword, separator in (("PatientBirthDate", "."), ("StudyDate", "."), ("StudyTime", ":")):
        if separator in (value := str(attributes.get(keyword))):  # The retired ACR-NEMA format.
            attributes[keyword].value = value.replace(separator, "")
    if attributes.get("PatientSex") not in ("M", "F", "O"):
        attributes.add_new("PatientSex", "CS", "")
    is_deidentified = attributes.get("PatientIdentityRemoved") == "YES"
    if is_deidentified and "DeidentificationMethodCodeSequence" not in attributes:
        attributes.setdefault("DeidentificationMethod", "Not stated")
    return attributes


def _sanitize_long_string(text: str, max_bytes: int) -> str:
    """Adapt `text` to DICOM's Long String type, which allows 64 bytes and no backslash."""
    return to_single_line(text.replace("\\", "/")).encode()[:max_bytes].decode(errors="ignore")

"""Reading of DICOM studies as volumes and radiographs."""

SUFFIXES = (".dcm", ".dicom", ".dic", ".ima")

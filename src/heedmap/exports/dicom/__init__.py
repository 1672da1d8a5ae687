"""Export of heatmaps as new series in the source's DICOM study."""

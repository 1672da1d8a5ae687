"""Ground-truth localization annotations: boxes, masks, slice labels and polygons."""

"""A slide as a bag of tiles, whose coordinates are their centers x, y."""

import numpy as np
from numpy.typing import NDArray

from heedmap.data.geometry import Geometry
from heedmap.layouts.layout import Layout
from heedmap.utils.errors import CaseError

_REMEDY_BY_UNIT = {
    "microns": "Train or predict again with --slides or --mpp.",
    "tiles": "Extract the features again with level-0 coordinates.",
}


class TileLayout(Layout):
    display_name = "slide"
    is_planar = True
    top_instance_label = "Tile"
    annotation_option_names = ("outlines", "boxes")

    def to_bounds_coords(self, geometry: Geometry, coords: NDArray) -> NDArray[np.float64]:
        """Return (tiles, 2) centers in level-0 pixels from the slide's bounds, as in QuPath.

        Raises:
            CaseError: The source has no tiles, or `coords` are not in pixels.
        """
        if geometry.kind != "slide":
            raise CaseError(
                None,
                f'expected tiles, got the layout "{geometry.kind}": only slides, and features with '
                "x, y coordinates, have tiles.",
            )
        if geometry.unit != "pixels":
            raise CaseError(
                None,
                f"expected feature coordinates in pixels, got coordinates in {geometry.unit}. "
                f"{_REMEDY_BY_UNIT[geometry.unit]}",
            )
        return coords - geometry.offset

"""Array type aliases. They are separate from `imaging`, so that importing them loads no OpenCV."""

import numpy as np
from numpy.typing import NDArray

ImageArray = NDArray[np.uint8]
"""Grayscale (rows, columns) or RGB (rows, columns, 3) display values."""

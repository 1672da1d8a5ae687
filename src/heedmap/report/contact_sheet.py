"""A contact sheet of sample cases, preprocessed as for the encoder."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from heedmap.report.estimate_panel import MATPLOTLIB_STYLE, elide_label
from heedmap.utils.array_types import ImageArray
from heedmap.utils.imaging import to_rgb

_MAX_COLUMNS = 6


class Thumbnail(NamedTuple):
    case_id: str
    caption: str
    image: ImageArray


def write_contact_sheet(path: Path, images: Sequence[Thumbnail]) -> None:
    column_count = min(_MAX_COLUMNS, len(images))
    row_count = ceil(len(images) / _MAX_COLUMNS)
    with rc_context(MATPLOTLIB_STYLE):  # type: ignore[arg-type]
        figure = Figure((2.5 * column_count, 2.9 * row_count), layout="constrained")
        for position, (case_id, caption, image) in enumerate(images, 1):
            axes = figure.add_subplot(row_count, column_count, position)
            axes.imshow(to_rgb(image))
            axes.set(title=f"{elide_label(case_id)}\n{elide_label(caption)}", xticks=(), yticks=())
        figure.savefig(path, dpi=100)

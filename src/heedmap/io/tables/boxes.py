"""Detection of bounding-box columns."""

from heedmap.io.tables.table import Table

_CORNER_HEADERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom")
_SIZE_HEADERS = (
    "x y w h",
    "x y width height",
    "bboxx y w h",  # NIH's header is `Bbox [x,y,w,h]`, unquoted, which parses as four columns.
    "left top width height",
    "xmin ymin width height",
    "xmin ymin w h",
)


def find_box_columns(table: Table) -> tuple[list[str], bool]:
    """Return the four box columns (or none), and whether the last two are width and height."""
    for header in (*_CORNER_HEADERS, *_SIZE_HEADERS):
        columns = list(filter(None, map(table.find_column, header.split())))
        if len(columns) == 4:
            return columns, header in _SIZE_HEADERS
    return [], False

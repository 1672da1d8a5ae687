"""The routes for a results directory: its report, and slide tiles at full resolution."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from heedmap.data.case import Source
from heedmap.io.readers.features.instances import open_source_slide
from heedmap.io.readers.features.reader import match_slides
from heedmap.io.readers.slides.pyramid import SlideFile
from heedmap.io.readers.slides.tiling import create_slide_source, is_slide
from heedmap.report.index import INDEX_FILENAME
from heedmap.results.evidence import read_geometry
from heedmap.results.sources import check_source_unchanged
from heedmap.results.store import StoredResults
from heedmap.utils.errors import CaseError, HeedmapError
from heedmap.utils.imaging import compress_image
from heedmap.utils.progress import log

_SCRIPT_PATH = re.compile(r"report/[0-9a-f]{2}/[0-9a-f]+\.js")
_TILE_SIZE = 512
_MAX_OPEN_SLIDES = 4


class ResultsRouter:
    """Serves the report, its case scripts and tiles only.

    `slides_directory` is searched first for each slide, to locate slides that have moved.
    """

    def __init__(self, results: StoredResults, slides_directory: str | Path | None) -> None:
        if not (results.folder / INDEX_FILENAME).exists():
            raise HeedmapError(
                f"{results.folder}: {INDEX_FILENAME} is missing. Run `heedmap evaluate`."
            )
        self._results = results
        self._sources_by_case = {case.id: case.sources for case in results.load_cases()}
        names_by_source = {
            source: source.name or source.path.stem
            for sources in self._sources_by_case.values()
            for source in sources
        }
        names = list(names_by_source.values())
        moved_paths = match_slides(names, Path(slides_directory)) if slides_directory else {}
        self._slide_paths = {
            source: moved_paths.get(name) or _find_slide(source)
            for source, name in names_by_source.items()
        }
        self._get_slide = lru_cache(_MAX_OPEN_SLIDES)(self._open_slide)
        self.routes = [Route(path, self._get_page) for path in ("/", f"/{INDEX_FILENAME}")]
        self.routes += [Route("/tile", self._get_tile), Route("/{path:path}", self._get_script)]
        if results.info.kind in ("slide", "features"):
            slide_count = sum(path is not None for path in self._slide_paths.values())
            hint = (
                " Pass the directory of the rest as --slides." if slide_count < len(names) else ""
            )
            log.info(f"Slides found: {slide_count:,} of {len(names):,}.{hint}")

    def _get_page(self, _request: Request) -> Response:
        html = (self._results.folder / INDEX_FILENAME).read_bytes()
        return HTMLResponse(html.replace(b"<head>", b'<head><meta name="served">', 1))

    def _get_script(self, request: Request) -> Response:
        relative_path = request.path_params["path"]
        path = self._results.folder / relative_path
        if _SCRIPT_PATH.fullmatch(relative_path) and path.is_file():
            return Response(path.read_bytes(), media_type="text/javascript")
        return Response("Not Found", 404, media_type="text/plain")

    def _get_tile(self, request: Request) -> Response:
        """Return a JPEG, or an empty body if the slide is unavailable or the tile out of range."""
        query = request.query_params
        try:
            source_index, x, y, side = (int(query[name]) for name in ("part", "x", "y", "side"))
            slide = self._get_slide(query["case"], source_index)
            size = max(slide.size) if slide else 0
            if not (slide and _TILE_SIZE <= side <= size and 0 <= x < size and 0 <= y < size):
                return Response(media_type="image/jpeg")
            tile = slide.read_tile(np.add([x, y], side / 2), side, _TILE_SIZE)
        except (LookupError, ValueError):  # Includes CaseError.
            return Response("Not Found", 404, media_type="text/plain")
        jpeg = compress_image(np.full((1, 1), 255, np.uint8) if tile is None else tile)
        return Response(jpeg, media_type="image/jpeg")

    def _open_slide(self, case_id: str, source_index: int) -> SlideFile | None:
        source = self._sources_by_case[case_id][source_index]
        path = self._slide_paths[source]
        evidence_file = self._results.evidence_files[case_id]
        if not (path and evidence_file):
            return None
        files = source.files if path == source.path else create_slide_source(path).files
        if len(files) == len(source.files):
            try:
                check_source_unchanged(replace(source, files=files))
            except CaseError as error:
                log.warning(str(error))
                return None
        geometry = read_geometry(self._results.folder / evidence_file)[source_index]
        return open_source_slide(Source("slide", "slide", path, (path,)), geometry)


def _find_slide(source: Source) -> Path | None:
    """Return the slide's path, if it exists. A feature source lists it after the feature file."""
    if source.kind == "features":
        return next((path for path in source.files[1:] if path.exists() and is_slide(path)), None)
    return source.path if source.kind == "slide" and source.path.exists() else None

"""The routes for a model or classifier: the upload page, and the prediction for each upload."""

import asyncio
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Template
from python_multipart.exceptions import FormParserError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from heedmap.data.case import Case
from heedmap.io.file_tree import FileTree, build_file_tree
from heedmap.io.formats import group_files_by_reader
from heedmap.report.pages import read_asset
from heedmap.server.uploads import UploadReceiver
from heedmap.server.workspace import UploadWorkspace
from heedmap.utils import limits
from heedmap.utils.errors import AllCasesFailedError, Failure, HeedmapError
from heedmap.utils.progress import log
from heedmap.utils.text import escape_surrogates

_UNREAD_REASONS = {
    "dicom": "DICOM of another series, or with no image. To read another, start with --series.",
    "other": "unsupported format. Convert it to DICOM, NIfTI or PNG.",
    "non_scan": "not a scan. No action is required.",
    "": "not part of any case. Upload it separately.",
}


class UploadResult(NamedTuple):
    html: str
    csv: str
    cases: Sequence[Case]
    failures: Sequence[Failure]


class UploadPredictor(NamedTuple):
    """`predict` takes the input paths and a temporary output directory."""

    name: str
    description: str
    predict: Callable[[list[Path], Path], UploadResult]


class UploadRouter:
    """Processes uploads in order of arrival. A queued upload is not read, and uses no disk."""

    def __init__(self, predictor: UploadPredictor, workspace: UploadWorkspace) -> None:
        self._predictor = predictor
        self._workspace = workspace
        self._lock = asyncio.Lock()
        self.routes = [
            Route("/", self._get_page),
            Route("/upload", self._handle_upload, methods=["POST"]),
        ]

    def _get_page(self, _request: Request) -> Response:
        template = Template(read_asset("app.html"), autoescape=True)
        html = template.render(predictor=self._predictor, limits=limits, read_asset=read_asset)
        return HTMLResponse(html.encode(errors="replace"))

    async def _handle_upload(self, request: Request) -> Response:
        status = 400
        job_directory = self._workspace.job_directory
        try:
            receiver = UploadReceiver(request)
            async with self._lock:
                with self._workspace.create_job_directory():
                    await receiver.write_files(job_directory / "files")
                    content = await run_in_threadpool(self._predict_upload, job_directory)
                    status = 200
        except (ClientDisconnect, FormParserError):
            content = {"error": "Expected a complete multipart/form-data upload. Send it again."}
        except (HeedmapError, OSError) as error:
            content = {"error": str(getattr(error, "strerror", None) or error)}
        except Exception as error:  # The page expects a JSON response to every upload.
            message = f"Internal error in heedmap ({error!r}). Please report this."
            log.error(message)
            status = 500
            content = {"error": message}
        text = json.dumps(content)
        for name in ("files", "series", ""):  # Messages show paths relative to the upload.
            text = text.replace(json.dumps(f"{job_directory / name}{os.sep}")[1:-1], "")
        return Response(text, status, media_type="application/json")

    def _predict_upload(self, job_directory: Path) -> dict:
        input_directory = job_directory / "files"
        paths = sorted(input_directory.iterdir())
        if not any(path.is_dir() for path in paths):  # A series is named after its directory.
            suffix = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            name = paths[0].stem + suffix if paths else "empty"
            (job_directory / "series").mkdir()
            paths = sorted(input_directory.rename(job_directory / "series" / name).iterdir())
        try:
            html, csv, cases, failures = self._predictor.predict(paths, job_directory)
        except AllCasesFailedError as error:
            unread = _list_unread_files(paths, (), error.failures)
            return {"error": "No case could be read.", "unread": unread}
        return {"html": html, "csv": csv, "unread": _list_unread_files(paths, cases, failures)}


def _list_unread_files(
    paths: list[Path], cases: Iterable[Case], failures: Sequence[Failure]
) -> list[tuple[str, str]]:
    """Return (name, reason) for each failed case, and each other file that no case uses."""
    tree = build_file_tree(paths)
    unread = [(case_id, reason) for case_id, reason in failures]
    used_files = {file for case in cases for source in case.sources for file in source.files}
    failed_prefixes = tuple(f"{case_id}{suffix}" for case_id, _ in failures for suffix in "/.")
    directories = {} if tree.root.name in dict(failures) else tree.filenames_by_directory
    for directory, all_names in sorted(directories.items()):
        names = [
            name
            for name in sorted(all_names)
            if directory / name not in used_files
            and not f"{tree.make_id(directory / name)}.".startswith(failed_prefixes)
        ]
        files_by_format = group_files_by_reader(directory, names, FileTree(tree.root))[0]
        formats_by_name = {
            file.name: file_format
            for file_format, files in files_by_format.items()
            for file in files
        }
        for name in names:
            file_format = formats_by_name.get(name, "non_scan")
            reason = _UNREAD_REASONS.get(file_format, _UNREAD_REASONS[""])
            unread.append((escape_surrogates(tree.make_id(directory / name)), reason))
    return unread

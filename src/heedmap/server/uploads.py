"""Streams a multipart upload to disk and extracts its zip archives, within the upload limits."""

import shutil
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, MultipartState, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from heedmap.utils import limits
from heedmap.utils.errors import HeedmapError
from heedmap.utils.text import quote_names

_PART_OVERHEAD_BYTES = 1024  # Content-Length also counts each file's boundary and headers.


class UploadReceiver:
    """Writes each file to its relative path. `Request.form` would spool outside the workspace."""

    def __init__(self, request: Request) -> None:
        """Check the request's headers, without reading its body."""
        self._request = request
        self._header_values = bytearray()
        self._open_file = ExitStack()
        self._content_length = int(request.headers.get("content-length", 0))
        self._file_count = self._byte_count = 0
        _check_limits(0, self._content_length - limits.MAX_UPLOAD_FILES * _PART_OVERHEAD_BYTES)

    async def write_files(self, directory: Path) -> None:
        self._directory = directory
        self._check_disk_space(self._content_length)
        options = parse_options_header(self._request.headers.get("content-type"))[1]
        parser = MultipartParser(options.get(b"boundary", b""))
        parser.callbacks = {
            "on_header_value": lambda data, start, end: self._header_values.extend(data[start:end]),
            "on_header_end": lambda: self._header_values.extend(b";"),
            "on_headers_finished": self._create_file,
            "on_part_data": self._write_data,
            "on_part_end": self._open_file.close,
        }
        with self._open_file:
            async for chunk in self._request.stream():
                await run_in_threadpool(parser.write, chunk)
        if parser.state != MultipartState.END or not self._file_count:
            raise FormParserError("expected at least one file and a closing boundary")
        for path in filter(Path.is_file, sorted(directory.rglob("*.zip", case_sensitive=False))):
            await run_in_threadpool(self._extract_archive, path)

    def _create_file(self) -> None:
        options = parse_options_header(bytes(self._header_values))[1]
        self._header_values.clear()
        name = unquote(options.get(b"filename", b""))
        relative_path = Path(name)
        parts = relative_path.parts
        if relative_path.anchor or not parts or ".." in parts or {"\\", "\0"} & set(name):
            raise HeedmapError(
                f"Expected a relative file name, got {quote_names([name])}. Rename it."
            )
        if (path := self._directory / relative_path).exists():
            raise HeedmapError(
                f"Two files are named {quote_names([name])}. Send their directories."
            )
        self._add_usage(1, 0)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._open_file.enter_context(path.open("wb"))

    def _write_data(self, data: bytes, start: int, end: int) -> None:
        self._add_usage(0, end - start)
        self._file.write(data[start:end])

    def _add_usage(self, file_count: int, byte_count: int) -> None:
        self._file_count += file_count
        self._byte_count += byte_count
        _check_limits(self._file_count, self._byte_count)

    def _check_disk_space(self, byte_count: int) -> None:
        if byte_count > shutil.disk_usage(self._directory.parent).free:
            raise HeedmapError("The temporary directory is too small. Set TMPDIR to a larger disk.")

    def _extract_archive(self, path: Path) -> None:
        """Replace a zip by a directory of the same name, or by its only top-level directory."""
        try:
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
                byte_count = sum(archive.getinfo(name).file_size for name in names)
                self._add_usage(len(names), byte_count)
                self._check_disk_space(byte_count)
                roots = {name.partition("/")[0] for name in names}
                has_one_root = len(roots) == 1 and all("/" in name for name in names)
                if has_one_root and not (path.parent / min(roots)).exists():
                    destination = path.parent
                elif (destination := path.with_suffix("")).exists():
                    raise HeedmapError(f"{path.name} and a directory share a name. Rename one.")
                archive.extractall(destination, names)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise HeedmapError(
                f"{path.name}: the zip is corrupt or encrypted. Extract it, and send its directory."
            ) from error
        path.unlink()


def _check_limits(file_count: int, byte_count: int) -> None:
    if file_count > limits.MAX_UPLOAD_FILES or byte_count > limits.MAX_UPLOAD_BYTES:
        limit = f"{limits.MAX_UPLOAD_FILES:,} files or {limits.MAX_UPLOAD_BYTES / 1e9:g} GB"
        raise HeedmapError(f"The upload exceeds the limit of {limit}. Use `heedmap predict`.")

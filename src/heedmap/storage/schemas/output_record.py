"""`.heedmap-files.json`."""

from heedmap.storage.schemas.base import Schema


class OutputRecordFile(Schema):
    """The kind of an output directory, its files, and the digests of those that users may edit."""

    kind: str | None
    files: list[str]
    digests: dict[str, str]

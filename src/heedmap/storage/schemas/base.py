"""Conversions between domain objects, schemas and JSON files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from heedmap.utils.errors import HeedmapError, translate_corruption_errors
from heedmap.utils.files import write_file

FORBID_EXTRA_KEYS = ConfigDict(extra="forbid")
"""The config of each `TypedDict` schema, whose values the other modules use as plain dicts."""


class Schema(BaseModel):
    """The stored representation of one domain type.

    Attributes:
        domain_type: The class that `to_domain` instantiates. It is `dict` if that class belongs to
            a higher layer, which this package may not import.
    """

    model_config = ConfigDict(extra="forbid", serialize_by_alias=True, defer_build=True)
    domain_type: ClassVar[Callable[..., Any]] = dict

    @classmethod
    def from_domain(cls, domain_object: Any) -> Self:
        """Read each field from the attribute or mapping item of `domain_object` with its name."""
        if isinstance(domain_object, cls):  # pydantic would return a subclass instance unchanged.
            domain_object = {name: getattr(domain_object, name) for name in cls.model_fields}
        return cls.model_validate(domain_object, from_attributes=True, by_name=True, by_alias=False)

    @classmethod
    def serialize(cls, domain_object: Any) -> dict[str, Any]:
        """Return `domain_object` as a dict with the stored keys."""
        return cls.from_domain(domain_object).model_dump()

    def to_domain(self) -> Any:
        return type(self).domain_type(**{name: _to_domain(value) for name, value in self})

    @classmethod
    def read(cls, path: Path, migrate: Callable[[Any], Any] = lambda content: content) -> Self:
        """Read and validate a JSON file.

        Args:
            path: The file.
            migrate: Converts the parsed content to the current format before validation.

        Raises:
            HeedmapError: The file is missing or corrupt, or has an invalid key.
        """
        with translate_corruption_errors(path):
            try:
                return cls.model_validate(migrate(read_json(path)))
            except ValidationError as error:
                first_error = error.errors()[0]
                key = ".".join(map(str, first_error["loc"]))
                raise HeedmapError(
                    f"{path}: the key {key} is invalid ({first_error['msg']}).\n"
                    "Revert any manual edits to the file, or upgrade heedmap."
                ) from error

    def write(self, path: Path, *, is_compact: bool = False) -> None:
        """Write a JSON file: indented for readability, or with `is_compact` smaller and faster."""
        if is_compact:
            write_file(path, json.dumps(self.model_dump()))
        else:
            write_json(path, self.model_dump())


def read_json(path: Path) -> Any:
    with translate_corruption_errors(path):
        return json.loads(path.read_bytes())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_file(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _to_domain(value: Any) -> Any:
    if isinstance(value, Schema):
        return value.to_domain()
    is_nested = isinstance(value, list) and bool(value) and isinstance(value[0], Schema)
    return [item.to_domain() for item in value] if is_nested else value

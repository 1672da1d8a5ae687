"""Formatting and escaping of text for messages and notes."""

import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from itertools import islice

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# An underscore inside a word is literal. A colon before slashes would start an autolink.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>&#|~^$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_MAX_NAME_LENGTH = 80


def quote_names(names: Iterable[str], max_count: int = 3) -> str:
    """Return up to `max_count` names as `"a", "b", "c", …`, on one line whatever they contain."""
    leading_names = list(islice(names, max_count + 1))
    quoted_names = [f'"{_truncate_name(name)}"' for name in leading_names[:max_count]]
    return ", ".join([*quoted_names, "…"] if len(leading_names) > max_count else quoted_names)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_surrogates(name: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8, as in `caf\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_single_line(text: str) -> str:
    """Return `text` in Unicode NFC, with collapsed whitespace and no control characters."""
    return " ".join(_CONTROL_CHARACTERS.sub(" ", unicodedata.normalize("NFC", text)).split())


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Return `a, b and c`."""
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_aggregate_name(name: str, findings: Container[str]) -> str:
    """Return `name` for a row such as "mean", in parentheses if a finding has that name."""
    return format_aggregate_name(f"({name})", findings) if name in findings else name


def escape_markdown(text: str) -> str:
    """Return `text` on one line, escaped so that Markdown and Pandoc render it literally."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", to_single_line(text))


def _truncate_name(name: str) -> str:
    name = to_single_line(name)
    return name if len(name) <= _MAX_NAME_LENGTH else f"…{name[-_MAX_NAME_LENGTH:]}"

"""Dataclasses to and from the versioned JSON that jobkit stores.

Annotations of a stored dataclass are evaluated on Python 3.7: write `Optional[X]` and `List[X]` there.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import typing
from typing import Any, TypeVar

from jobkit.errors import CorruptError, NewerFormatError

FORMAT = 1

T = TypeVar("T")


def dump(record: Any) -> bytes:
    """A record as the bytes to store."""
    document = {"format": FORMAT, **dataclasses.asdict(record)}
    # File names that are not UTF-8 hold lone surrogates, which become \udcXX escapes.
    return (json.dumps(document, indent=1, ensure_ascii=False) + "\n").encode("utf-8", "backslashreplace")


def load(kind: type[T], data: bytes, source: str) -> T:
    """Read a record; `source` names it in errors."""
    try:
        document = json.loads(data)
        refuse_newer(document["format"], source)
        return from_dict(kind, document)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptError(f"{source} is damaged or is not a jobkit record ({error}).") from error


def refuse_newer(number: int, source: str) -> None:
    """Raise if a format number is higher than this release reads."""
    if number > FORMAT:
        raise NewerFormatError(
            f"{source} has format {number}, and this jobkit reads up to {FORMAT}. Upgrade jobkit to open it."
        )


def from_dict(kind: type[T], values: dict[str, Any]) -> T:
    """Build a dataclass. Unknown keys are skipped, so a field with a default needs no new format."""
    hints = _hints(typing.cast(Any, kind))
    return kind(**{name: _decode(hints[name], value) for name, value in values.items() if name in hints})


@functools.lru_cache(maxsize=None)
def _hints(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _decode(hint: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_dict(hint, value)
    if isinstance(hint, enum.EnumMeta):
        return hint(value)
    origin = getattr(hint, "__origin__", None)
    if origin is list:
        return [_decode(hint.__args__[0], item) for item in value]
    if origin is dict:
        return {key: _decode(hint.__args__[1], item) for key, item in value.items()}
    if origin is typing.Union and hint.__args__[1] is type(None):
        return _decode(hint.__args__[0], value)
    return value

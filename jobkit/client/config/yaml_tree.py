"""YAML as nested dicts, lists and text, in which every key and value remembers where it was written."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobkit.errors import UsageError

Tree = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """Where a value was written: a line of a file, or a flag."""

    label: str
    folder: Path  # relative paths written here start from it
    line: int | None = None

    @property
    def is_flag(self) -> bool:
        return self.label.startswith("--")

    @property
    def is_written(self) -> bool:
        """Whether the user has just written the value. One from a run's record has no line."""
        return self.is_flag or self.line is not None

    def at_index(self, index: int) -> Origin:
        """Return the line of this file that a parser, counting from 0, means."""
        return self if self.is_flag else Origin(self.label, self.folder, index + 1)

    def __str__(self) -> str:
        return self.label if self.line is None else f"{self.label}:{self.line}"

    def error(self, message: str) -> UsageError:
        """Make the error to raise for a mistake that was written here."""
        return UsageError(f"{self}: {message}")


class Text(str):
    """A scalar exactly as typed. Only the schema decides whether it is a number."""

    origin: Origin
    quoted: bool

    def __new__(cls, value: str, origin: Origin, quoted: bool = False) -> Text:
        text = super().__new__(cls, value)
        text.origin, text.quoted = origin, quoted
        return text


def locate(tree: Any, path: Sequence[str | int], fallback: Origin) -> Origin:
    """Find where the deepest part of `path` was written."""
    origin = fallback
    for step in path:
        if isinstance(tree, dict) and step in tree:
            origin = getattr(next(key for key in tree if key == step), "origin", origin)
        elif not (isinstance(tree, list) and isinstance(step, int) and step < len(tree)):
            break
        tree = tree[step]
        if isinstance(tree, Text):
            origin = tree.origin
    return origin


def merge(base: Any, over: Any) -> Any:
    """Merge mappings key by key, in the base's order. Anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    newer = {key: key for key in over}  # equal as text, but with the later origin
    merged = {newer.get(key, key): value for key, value in base.items()}
    merged.update((key, merge(base.get(key), value)) for key, value in over.items())
    return merged


def plain(tree: Any) -> Any:
    """Copy a tree with ordinary strings."""
    if isinstance(tree, dict):
        return {str(key): plain(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [plain(item) for item in tree]
    return str(tree) if isinstance(tree, Text) else tree


def typed(tree: Any) -> Any:
    """Copy a tree with YAML 1.2's numbers and booleans, for settings that have no schema of ours."""
    if isinstance(tree, dict):
        return {str(key): typed(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [typed(item) for item in tree]
    if not isinstance(tree, Text) or tree.quoted:
        return plain(tree)
    if re.fullmatch(r"true|True|TRUE|false|False|FALSE", tree):
        return tree.lower() == "true"
    if re.fullmatch(r"[-+]?[0-9]{1,100}", tree):
        return int(tree)
    if re.fullmatch(r"0o[0-7]+|0x[0-9a-fA-F]+", tree):
        return int(tree, 0)
    if re.fullmatch(r"[-+]?(\.[0-9]+|[0-9]{1,100}(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?", tree):
        return float(tree)
    return str(tree)


def without_nulls(tree: Any) -> Any:
    """Copy a tree without the keys that are set to null, so that their defaults apply."""
    if not isinstance(tree, dict):
        return tree
    return {key: without_nulls(item) for key, item in tree.items() if item is not None}

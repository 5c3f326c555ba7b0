"""What a sync is asked to do, which files that selects, and what it did."""

from __future__ import annotations

import codecs
import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Callable, Pattern, Sequence

from jobkit.errors import UsageError

TOKEN = re.compile(r"\*\*/|\*\*|\[[!^]?\]?[^\]]*\]|\\.|.", re.DOTALL)
WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class SyncOptions:
    """The options of one sync, most of which are flags of `jobkit sync-data`."""

    extract: bool = False
    encoding: str | None = None  # of names in archives
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    split: tuple[int, int] | None = None  # (node, nodes)
    verify: bool = False
    delete: bool = False
    dry_run: bool = False
    merge: bool = False  # keep in DEST what an earlier sync brought and the source has since lost
    nested: bool = False  # also unpack the archives inside archives
    allow_placeholders: bool = False  # skip broken links and copy git-lfs pointers, in a script's own folders

    def __post_init__(self) -> None:
        if isinstance(self.include, str) or isinstance(self.exclude, str):
            raise UsageError("include and exclude take a list of patterns, not one string.")
        if self.split is not None and not 0 <= self.split[0] < self.split[1]:
            raise UsageError(f"There is no share {self.split[0]} of {self.split[1]}: shares count from 0.")
        if self.split is not None and self.delete:
            raise UsageError(
                "--delete cannot go with --split: nodes that share a folder would undo each other."
            )
        try:
            b"a".decode(codecs.lookup(self.encoding or "utf-8").name, "ignore")
        except LookupError:
            raise UsageError(f"There is no encoding '{self.encoding}'. Try gbk, big5 or shift_jis.") from None

    def describe(self) -> str:
        """Put into words the options that decide which files a dataset has. The cache names datasets by this."""
        words = ["extracted"] if self.extract else []
        if self.extract and self.nested:
            words.append("nested")
        if self.extract and self.encoding:
            words.append(f"names in {self.encoding}")
        words += [f"include {pattern!r}" for pattern in sorted(self.include)]
        words += [f"exclude {pattern!r}" for pattern in sorted(self.exclude)]
        if self.split and self.split[1] > 1:
            words.append(f"share {self.split[0]}/{self.split[1]}")
        return ", ".join(words)


@dataclass(frozen=True)
class Outcome:
    """What a destination holds after a sync. Processes that waited get it from the copier."""

    path: str
    files: int
    bytes: int
    fingerprint: str  # of the source's listing
    copied_files: int = 0  # by this process
    copied_bytes: int = 0
    deleted_files: int = 0


@dataclass(frozen=True)
class SyncResult(Outcome):
    """What `sync` returns: the outcome, and a hold on the dataset if it is in the cache."""

    changes: Sequence[tuple[str, str]] = ()  # of a dry run: ("copy" | "extract" | "delete", name)
    on_release: Callable[[], None] | None = field(default=None, repr=False, compare=False)

    def release(self) -> None:
        """Let the cache evict or update this dataset. The end of the process does the same."""
        if self.on_release is not None:
            self.on_release()


def short_digest(*parts: object) -> str:
    """Make a short, stable name from values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


class Selection:
    """Decides which files are wanted, by the include and exclude patterns and by this node's share."""

    def __init__(self, options: SyncOptions) -> None:
        self._include = _compile(options.include)
        self._exclude = _compile(options.exclude)
        self._node, self._nodes = options.split or (0, 1)
        self.is_everything = not (self._include or self._exclude or self._nodes > 1)
        self._matched = 0

    def matches(self, path: str) -> bool:
        """Say whether the patterns let this path through."""
        if self._include is not None and not self._include.match(path):
            return False
        return self._exclude is None or not self._exclude.match(path)

    def takes(self, path: str) -> bool:
        """Say whether a file is wanted. Ask once for each file, in order, because shares are dealt in turn."""
        if not self.matches(path):
            return False
        self._matched += 1
        return (self._matched - 1) % self._nodes == self._node


def literal(path: str) -> str:
    """Return the pattern that matches this path from the top, and no other."""
    return "/" + re.sub(r"([*?\[\\])", r"\\\1", path)


def glob_to_regex(pattern: str) -> str:
    """Translate the wildcards of a pattern as .gitignore has them: only "**" crosses a slash."""
    return "".join(map(_translate_token, TOKEN.findall(pattern)))


def _compile(patterns: Sequence[str]) -> Pattern[str] | None:
    return re.compile("|".join(map(_translate, patterns)), re.DOTALL) if patterns else None


def _translate(pattern: str) -> str:
    """Make a regex as .gitignore would: without an inner "/" it matches at any depth."""
    body = pattern[1:] if pattern.startswith("./") else pattern
    start = "" if "/" in body.rstrip("/") else "(?:.*/)?"
    end = "/" if body.endswith("/") else r"(?:/|\Z)"
    expression = glob_to_regex(body.strip("/"))
    try:
        re.compile(expression)
    except re.error as error:
        raise UsageError(f"The pattern '{pattern}' is not valid: {error.msg}.") from None
    if not expression:
        raise UsageError(f"The pattern '{pattern}' names nothing. Try one like '*.jpg' or 'train/'.")
    return start + expression + end


def _translate_token(token: str) -> str:
    if token in WILDCARDS:
        return WILDCARDS[token]
    if token.startswith("[") and len(token) > 2:
        negated = token[1] in "!^"
        members = "".join(c if c == "-" else re.escape(c) for c in token[1 + negated : -1])
        return f"[^/{members}]" if negated else f"[{members}]"
    return re.escape(token[1:] if len(token) == 2 and token[0] == "\\" else token)

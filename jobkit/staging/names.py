"""Turning keys and archive members into paths that stay inside one folder and never collide."""

from __future__ import annotations

import os
import posixpath
from typing import Callable, Iterable

from jobkit import system
from jobkit.errors import StagingError

NAME_MAX = 255


def relative_path(name: str, source: str) -> str:
    """Return the path of `name` below the destination, or refuse it. The destination itself is empty."""
    framed = f"/{name}/"
    if "//" not in framed and "/." not in framed and "\0" not in name and len(name) * 4 <= NAME_MAX:
        return name
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise StagingError(
            f"{source} holds {name!r}, whose '..' could lead outside the destination. Rename or exclude it."
        )
    if "\0" in name:
        raise StagingError(
            f"{source} holds {name!r}, and no file name can contain a NUL character. Rename or exclude it."
        )
    if any(len(part.encode("utf-8", "surrogateescape")) > NAME_MAX for part in parts):
        raise StagingError(
            f"{source} holds {name!r}, and a file name can have at most {NAME_MAX} bytes. "
            "Rename or exclude it."
        )
    return "/".join(parts)


def is_litter(path: str) -> bool:
    """Say whether a file is one that macOS adds to folders and archives."""
    name = path.rpartition("/")[2]
    return name == ".DS_Store" or name.startswith("._") or "/__MACOSX/" in f"/{path}"


def link_target(path: str, target: str, source: str) -> str:
    """Return the target of a link at `path` with any ".." first, so that no chain of links can climb out."""
    normal = posixpath.normpath(target)
    climbs = normal.split("/").count("..")
    if not target or "\0" in target or normal.startswith("/") or climbs > path.count("/"):
        raise StagingError(
            f"{source} holds the link {path!r} to {target!r}, outside the destination. "
            "Remove or exclude that link."
        )
    return normal


class DiskLayout:
    """Checks a listing, in its order, for keys that one disk cannot hold together.

    It remembers folders and oddly spelled keys only, so a million keys cost next to nothing.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.folders: dict[str, str] = {}  # path -> a key that needs it; parents come first
        self.renamed: dict[str, str] = {}  # path -> key, where the two differ
        self.tagged: list[tuple[str, str]] = []  # (name, path) of the files whose name the disk cannot hold
        self.is_plain = True  # every key is its own path, so the order of keys is that of paths
        self._stems: list[str] = []  # earlier files whose name the current key starts with

    def add_file(self, key: str) -> str:
        """Return the path of the next key, or refuse the key if it clashes with an earlier one."""
        folder, _, name = key.rpartition("/")
        is_ordinary = folder in self.folders and 2 < len(name) <= NAME_MAX // 4 and "\0" not in name
        path = key if is_ordinary else self._add_parents(key)
        if path != key:
            if path in self.renamed:
                raise self._same_path(self.renamed[path], key)
            self.renamed[path] = key
            self.is_plain = False
            return path
        stems = self._stems
        while stems and not key.startswith(stems[-1]):
            stems.pop()
        if stems and stems[-1] == key:
            raise self._same_path(key, key)
        stems.append(key)
        if key in self.folders:
            raise self._file_and_folder(key, self.folders[key])
        return key

    def add_folder(self, key: str) -> str:
        """Note a folder marker, and return its path."""
        path = relative_path(key, self.source)
        if path:
            self._add_folders(path, key)
        return path

    def check_renamed(self, paths: Iterable[str]) -> None:
        """Check all paths for clashes once more, which is needed only if there is a key such as "d//a"."""
        met = set()
        for path in paths:
            if path in met:
                raise self._same_path(path, self.renamed[path])
            if path in self.renamed:
                met.add(path)
            if path in self.folders:
                raise self._file_and_folder(self.renamed.get(path, path), self.folders[path])

    def _add_parents(self, key: str) -> str:
        path = relative_path(key, self.source)
        if not path or key.endswith("/."):
            raise StagingError(
                f"{self.source} holds {key!r}, which cannot be a file name. Rename or exclude it."
            )
        if "/" in path:
            self._add_folders(path.rpartition("/")[0], key)
        return path

    def _add_folders(self, folder: str, key: str) -> None:
        missing, folder_asked = [], folder
        while folder and folder not in self.folders:
            if folder in self._stems:
                raise self._file_and_folder(folder, key)
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        self.folders.update((name, key) for name in reversed(missing))
        self.is_plain = self.is_plain and key.startswith(folder_asked + "/")

    def _same_path(self, first: str, second: str) -> StagingError:
        return StagingError(
            f"{self.source} holds {first!r} and {second!r}, which are one path on a disk. "
            "Rename or exclude one of them."
        )

    def _file_and_folder(self, file: str, inside: str) -> StagingError:
        return StagingError(
            f"{self.source} holds {file!r} and {inside!r}, and one name cannot be both a file and a folder. "
            "Rename or exclude one of them."
        )


class FittedLayout(DiskLayout):
    """The layout on a disk that cannot hold every name. `fit` gives each path its place there."""

    def __init__(self, source: str, fit: Callable[[str], str]) -> None:
        super().__init__(source)
        self._as_named = DiskLayout(source)
        self._fit = fit

    def add_file(self, key: str) -> str:
        named = self._as_named.add_file(key)
        path = self._fit(named)
        if path != named:
            self.tagged.append((named, path))
        if path != key:
            if path in self.renamed:
                raise self._same_path(self.renamed[path], key)
            self.renamed[path] = key
        self._add_folders(path.rpartition("/")[0], key)
        self.is_plain = self._as_named.is_plain
        return path

    def add_folder(self, key: str) -> str:
        path = self._fit(self._as_named.add_folder(key))
        self._add_folders(path, key)
        self.is_plain = self._as_named.is_plain
        return path


def refuse_broken_link(folder: str) -> None:
    """Raise if `folder` lies behind a broken link, such as a ~/.cache whose disk is not mounted."""
    while not os.path.exists(folder):
        if os.path.islink(folder):
            raise StagingError(
                f"{folder} is a link to {os.readlink(folder)}, which does not exist. "
                "Mount its disk, or remove the link."
            )
        parent = os.path.dirname(os.path.abspath(folder))
        if parent == folder:
            raise StagingError(f"The drive {folder} does not exist. Connect it, or choose another folder.")
        folder = parent


def is_within(path: str, folder: str) -> bool:
    """Say whether `path` is `folder` or lies below it, by their names alone."""
    if not system.LINUX and "://" not in folder:
        path, folder = system.slashed(path).lower(), system.slashed(folder).lower()
    return path == folder or path.startswith(folder.rstrip("/") + "/")

"""The private folder that an archive's members are written to."""

from __future__ import annotations

import filecmp
import os
from typing import IO

from jobkit import system
from jobkit.errors import StagingError
from jobkit.staging.archives.streams import CHUNK, Kind, Member, stream_of
from jobkit.staging.cache.space import DiskSpace
from jobkit.staging.disk_names import DiskNames, fit_link, link_or_copy, stand_in_for_links
from jobkit.staging.names import link_target
from jobkit.staging.placeholders import POINTER_SIZES, refuse_pointer
from jobkit.storage.disk import remove_tree


class Tree:
    """Fills a new folder, and knows what it holds. Links are made last, so nothing is written through one."""

    def __init__(self, folder: str, source: str, space: DiskSpace, names: DiskNames | None) -> None:
        self.root = system.slashed_folder(folder)
        self.tagged: list[tuple[str, str]] = []  # (name, path) of the members whose name the disk cannot hold
        self._names = names
        self.files: set[str] = set()
        self.folders = {""}
        self.links: dict[str, str] = {}
        self._source = source
        self._space = space
        remove_tree(folder)
        os.mkdir(folder)

    def add(self, name: str, member: Member, target: str) -> None:
        """Add any member under the path that the disk can hold. `target` is that of a link of either kind."""
        fit = self._names.fit if self._names else str
        path = fit(name)
        if member.kind is Kind.FOLDER:
            self._add_folder(path)
            return
        if path != name:
            self.tagged.append((name, path))
        if member.kind is Kind.FILE:
            self._add_file(path, member)
        elif member.kind is Kind.LINK:
            self._add_link(path, fit_link(name, link_target(name, target, self._source), fit))
        else:
            self._add_hard_link(path, fit(target))

    def _add_folder(self, path: str) -> None:
        """Make a folder and those above it."""
        missing = []
        while path not in self.folders:
            if path in self.files:
                raise self._file_and_folder(path)
            missing.append(path)
            path = path.rpartition("/")[0]
        for folder in reversed(missing):
            self._space.take(0, f"{folder!r} in {self._source}")
            os.mkdir(self.root + folder)
            self.folders.add(folder)

    def _add_file(self, path: str, member: Member) -> None:
        """Write a file, which its owner may always read and write."""
        what = f"{path!r} in {self._source}"
        self._space.take(member.size or 0, what)
        permissions = (member.mode & 0o777 | 0o600) if member.mode & 0o777 else 0o666
        descriptor = os.open(
            self._reserve(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.BINARY, permissions
        )
        with open(descriptor, "wb") as file:
            if member.regions:
                _write_sparse(file, member)
                return
            for chunk in member.content:
                if member.size is None:
                    self._space.take(len(chunk), what)
                if (member.size or 0) in POINTER_SIZES:
                    refuse_pointer(bytes(chunk), what)
                file.write(chunk)
                if member.size is not None and file.tell() > member.size:
                    break
            if member.size not in (None, file.tell()):
                raise EOFError(f"{path!r} does not have the {member.size} bytes that are stated for it")

    def _add_link(self, path: str, target: str) -> None:
        """Note a symbolic link for `make_links`."""
        target = link_target(path, target, self._source)
        self._reserve(path)
        self.links[path] = target

    def _add_hard_link(self, path: str, original: str) -> None:
        """Give an earlier member a second name."""
        if original not in self.files:
            raise StagingError(
                f"{self._source} holds {path!r} as a hard link to {original!r}, which is missing or left out. "
                "Include both, or exclude both."
            )
        if original in self.links:
            self._add_link(path, self.links[original])
        elif original != path:
            link_or_copy(self.root + original, self._reserve(path))

    def remove(self, path: str) -> None:
        """Take a file or a link out again."""
        self.files.remove(path)
        if self.links.pop(path, None) is None:
            os.unlink(self.root + path)

    def adopt(self, inner: Tree, prefix: str) -> None:
        """Move in the content of an inner archive. It replaces no file that differs."""
        fit = self._names.refit if self._names else str
        self.tagged += [(prefix + name, fit(prefix + path)) for name, path in inner.tagged]
        for folder in sorted(inner.folders - {""}):
            self._add_folder(fit(prefix + folder))
        for name in sorted(inner.files):
            path = fit(prefix + name)
            if path != prefix + name:
                self.tagged.append((prefix + name, path))
            if path in self.files and not self._has_same(path, inner, name):
                raise StagingError(
                    f"{self._source} holds {path!r} twice with different content, once in an inner archive. "
                    "Exclude that archive, or do without --nested."
                )
            if name in inner.links:
                self._add_link(path, fit_link(prefix + name, inner.links[name], fit))
            else:
                os.rename(inner.root + name, self._reserve(path))

    def make_links(self) -> None:
        """Make the symbolic links, once everything else is written."""
        if not system.WINDOWS:
            for path, target in self.links.items():
                os.symlink(target, self.root + path)
            return
        stand_in_for_links(self.root, self.links)
        for path in self.links:
            for parent, _, names in os.walk(self.root + path):  # of a link to a folder
                folder = system.slashed(parent)[len(self.root) :]
                self.files.discard(path)
                self.folders.add(folder)
                self.files.update(f"{folder}/{name}" for name in names)

    def _reserve(self, path: str) -> str:
        """Make room for a member, and return its full path. The later of two with one name wins, as with tar."""
        self._add_folder(path.rpartition("/")[0])
        if path in self.folders:
            raise self._file_and_folder(path or ".")
        if path in self.files:
            self.remove(path)
        self.files.add(path)
        return self.root + path

    def _has_same(self, path: str, inner: Tree, name: str) -> bool:
        if path in self.links or name in inner.links:
            return self.links.get(path) == inner.links.get(name)
        return is_same_content(self.root + path, inner.root + name)

    def _file_and_folder(self, path: str) -> StagingError:
        return StagingError(
            f"{self._source} holds {path!r} both as a folder and as a file or link. Exclude one of them."
        )


def is_same_content(first: str, second: str) -> bool:
    """Say whether two files have the same bytes, or two links the same target."""
    if os.path.islink(first) and os.path.islink(second):
        return os.readlink(first) == os.readlink(second)
    filecmp.clear_cache()  # scratch paths are used again
    return os.path.isfile(first) and os.path.isfile(second) and filecmp.cmp(first, second, shallow=False)


def _write_sparse(file: IO[bytes], member: Member) -> None:
    """Leave the holes as holes: an LMDB may claim a terabyte and use little of it."""
    content = stream_of(member.content)
    for offset, length in member.regions:
        file.seek(offset)
        for done in range(0, length, CHUNK):
            file.write(content.read(min(length - done, CHUNK)))
    file.truncate()

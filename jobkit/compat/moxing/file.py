"""`mox.file`, whose calls take local paths, obs:// and s3:// in any mix.

`shift`, at the end, teaches the standard library to use them for URLs.
"""

from __future__ import annotations

import builtins
import errno
import fnmatch
import functools
import glob as standard_glob
import io
import os
import re
import shutil
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from jobkit.compat import copying
from jobkit.compat.job_facts import turn
from jobkit.compat.moxing.errors import (
    MoxFileException,
    MoxFileNameDuplicateException,
    MoxFileNotExistsException,
    MoxFileReadException,
    MoxFileRespException,
    as_moxing,
)
from jobkit.compat.moxing.handles import File
from jobkit.compat.script_paths import LocalPath, ScriptPath, Stat
from jobkit.compat.urls import OutputPath, Url, below, is_url, resolve, use_keys
from jobkit.storage.location import join

__all__ = [
    "File",
    "MoxFileException",
    "MoxFileNameDuplicateException",
    "MoxFileNotExistsException",
    "MoxFileReadException",
    "MoxFileRespException",
    "append",
    "append_remote",
    "copy",
    "copy_parallel",
    "exists",
    "get_size",
    "glob",
    "is_directory",
    "list_directory",
    "make_dirs",
    "mk_dir",
    "read",
    "remove",
    "rename",
    "scan_dir",
    "set_auth",
    "shift",
    "stat",
    "walk",
    "write",
]

_CAPABILITIES = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks)
_originals: list[tuple[Any, str, Any]] = []


class DirEntry(NamedTuple):
    """One result of `scan_dir`, with the methods of `os.DirEntry`."""

    name: str
    path: str
    status: Stat

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self.status.is_directory

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self.status.is_directory

    def is_symlink(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return _os_stat(self.status)

    def __fspath__(self) -> str:
        return self.path


@as_moxing()
def copy_parallel(
    src_url: Url,
    dst_url: Url,
    file_list: Sequence[str] | None = None,
    threads: int = 16,
    is_processing: bool = True,
    use_queue: bool = False,
    **_tuning: Any,
) -> None:
    """Copy a folder, or the files of `file_list` in it. jobkit chooses its own threads and processes."""
    copying.copy(src_url, dst_url, file_list, may_be_new=True)


@as_moxing()
def copy(src_url: Url, dst_url: Url, **_tuning: Any) -> None:
    """Copy a file, or a folder."""
    copying.copy(src_url, dst_url)


@as_moxing()
def rename(src_url: Url, dst_url: Url) -> None:
    """Move a file or a folder. The source goes only once its copy is whole."""
    source, dest = resolve(src_url), resolve(dst_url)
    _require(source)
    if source.url == dest.url:
        return
    if below(dest.url, source.url) is not None or below(source.url, dest.url) is not None:
        raise MoxFileException(f"Cannot rename {source.url} to {dest.url}: one is inside the other.")
    if not source.is_remote and not dest.is_remote and dest.stat() is None:
        os.makedirs(os.path.dirname(dest.url), exist_ok=True)
        shutil.move(source.url, dest.url)
        return
    copying.copy(src_url, dst_url)
    # A file in a shipped folder is its own copy at the output URL.
    if not (isinstance(source, LocalPath) and isinstance(dest, OutputPath) and dest.is_served_by(source.url)):
        source.remove()


@as_moxing()
def exists(url: Url) -> bool:
    """Tell whether there is a file or a folder at `url`."""
    return bool(url) and resolve(url).stat() is not None


@as_moxing()
def is_directory(url: Url) -> bool:
    """Tell whether there is a folder at `url`."""
    status = resolve(url).stat() if url else None
    return status is not None and status.is_directory


@as_moxing()
def stat(url: Url) -> Stat:
    """Return the length, the time and the kind of what is at `url`."""
    return _require(resolve(url))


@as_moxing()
def get_size(url: Url, recursive: bool = False) -> int:
    """Return a file's size in bytes, or with `recursive` that of all in a folder."""
    target = resolve(url)
    status = _require(target)
    if status.is_directory and recursive:
        return sum(entry.length for entry in target.entries(recursive=True).values())
    return status.length


@as_moxing()
def list_directory(
    url: Url,
    recursive: bool = False,
    remove_sep: bool = True,
    skip_file: bool = False,
    skip_dir: bool = False,
) -> list[str]:
    """List the names in a folder, in order."""
    return [
        name + "/" if status.is_directory and not remove_sep else name
        for name, status in _listing(resolve(url), recursive)
        if not (skip_dir if status.is_directory else skip_file)
    ]


@as_moxing()
def scan_dir(url: Url) -> Iterator[DirEntry]:
    """List a folder as `os.scandir` does."""
    listing = _listing(resolve(url), recursive=False)
    return iter([DirEntry(name, join(os.fsdecode(url), name), status) for name, status in listing])


def walk(
    url: Url, topdown: bool = True, onerror: Any = None, followlinks: bool = False
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Go through a tree as `os.walk` does."""
    top = os.fsdecode(url)
    with as_moxing():
        target = resolve(top)
    if not target.is_remote:
        yield from os.walk(top, topdown, onerror, followlinks)
    elif is_directory(top):
        entries = list(scan_dir(top))
        folders = [entry.name for entry in entries if entry.is_dir()]
        level = top, folders, [entry.name for entry in entries if entry.is_file()]
        if topdown:
            yield level
        for name in folders:
            yield from walk(join(top, name), topdown)
        if not topdown:
            yield level


@as_moxing()
def glob(url: Url, recursive: bool = False) -> list[str]:
    """List what matches a pattern, in order."""
    pattern = os.fsdecode(url)
    wildcard = re.search(r"[*?\[]", pattern)
    if wildcard is None:
        return [pattern] if exists(pattern) else []
    base = pattern[: pattern.rfind("/", 0, wildcard.start()) + 1]
    parts = pattern[len(base) :].rstrip("/").split("/")
    found = _matches(resolve(base or "."), "", parts, recursive)
    if pattern.endswith("/"):
        return sorted({f"{base}{name}/" for name, status in found if status.is_directory})
    return sorted({base + name for name, _ in found})


@as_moxing()
def make_dirs(url: Url) -> None:
    """Make a folder and those above it."""
    target = resolve(url)
    status = target.stat()
    if status is not None and not status.is_directory:
        raise MoxFileNameDuplicateException(f"{target.url} is a file, so it cannot be a folder too.")
    target.make_dirs()


def mk_dir(url: Url) -> None:
    """Make a folder whose parent exists."""
    path = os.fsdecode(url).rstrip("/")
    if not is_directory(path.rpartition("/")[0] + "/" if "/" in path else "."):
        raise OSError(errno.ENOENT, "The parent folder does not exist", path)
    make_dirs(url)


@as_moxing()
def remove(url: Url, recursive: bool = False) -> None:
    """Remove a file, or with `recursive` a whole folder."""
    target = resolve(url)
    if recursive or not _require(target).is_directory:
        target.remove()
    elif not target.is_remote:
        os.rmdir(target.url)


def read(url: Url, binary: bool = False) -> Any:
    """Return a file's content."""
    with File(url, "rb") if binary else File(url, newline="") as file:
        return file.read()


def write(url: Url, data: str | bytes, binary: bool = False) -> None:
    """Replace a file's content. The type of `data` decides whether it is text."""
    _put(url, "w", data)


def append(url: Url, data: str | bytes, binary: bool = False) -> None:
    """Add to the end of a file, one rank of the node at a time."""
    with turn(f"append {os.fsdecode(url)}"):
        _put(url, "a", data)


append_remote = append


def set_auth(
    ak: str | None = None,
    sk: str | None = None,
    server: str | None = None,
    port: int | None = None,
    is_secure: bool | None = None,
    ssl_verify: bool | None = None,
    long_conn_mode: bool | None = None,
    path_style: bool | None = None,
    retry: int | None = None,
    retry_wait: float | None = None,
    client_timeout: float | None = None,
    list_max_keys: int | None = None,
    security_token: str | None = None,
) -> None:
    """Set the keys and the endpoint for URLs that the job file does not name. Other settings are ignored."""
    if server and "://" not in server and is_secure is not None:
        server = f"{'https' if is_secure else 'http'}://{server}"
    if server and port and not re.search(r":\d+/*$", server):
        server = f"{server.rstrip('/')}:{port}"
    addressing = None if path_style is None else "path" if path_style else "virtual"
    keys = {"access_key": ak, "secret_key": sk, "session_token": security_token}
    use_keys(endpoint=server, addressing=addressing, **keys)


def _os_stat(status: Stat) -> os.stat_result:
    """Turn moxing's description of a file into that of `os.stat`."""
    seconds, mode = status.mtime_nsec / 1e9, 0o40755 if status.is_directory else 0o100644
    times = {f"st_{kind}time": seconds for kind in "amc"}
    times.update({f"st_{kind}time_ns": status.mtime_nsec for kind in "amc"})
    return os.stat_result((mode, 0, 0, 1, 0, 0, status.length, *[int(seconds)] * 3), times)  # type: ignore[call-arg,unused-ignore]


def _require(target: ScriptPath) -> Stat:
    status = target.stat()
    if status is None:
        raise MoxFileNotExistsException(f"{target.url} does not exist.")
    return status


def _listing(target: ScriptPath, recursive: bool) -> list[tuple[str, Stat]]:
    entries = target.entries(recursive)
    if not entries and not _require(target).is_directory:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), target.url)
    return sorted(entries.items())


def _matches(
    target: ScriptPath, prefix: str, parts: list[str], recursive: bool
) -> Iterator[tuple[str, Stat]]:
    part, rest = parts[0], parts[1:]
    any_depth = recursive and part == "**"
    if any_depth and rest:
        yield from _matches(target, prefix, rest, recursive)
    for name, status in target.entries(recursive=False).items():
        if not fnmatch.fnmatchcase(name, part) or (name.startswith(".") and not part.startswith(".")):
            continue
        if not rest:
            yield prefix + name, status
        if status.is_directory and (rest or any_depth):
            yield from _matches(
                target.child(name), f"{prefix}{name}/", parts if any_depth else rest, recursive
            )


def _put(url: Url, mode: str, data: str | bytes) -> None:
    content = data.encode() if isinstance(data, str) else memoryview(data)  # before a file is emptied
    with File(url, mode + "b") as file:
        file.write(content)


def shift(src: str = "os", dst: str = "mox") -> None:
    """`shift("os", "mox")` lets `open`, `os`, `glob` and `shutil` take URLs. The reverse undoes it."""
    if {src, dst} != {"os", "mox"}:
        raise ValueError(f"shift({src!r}, {dst!r}) is not supported. Use shift('os', 'mox').")
    while _originals:
        setattr(*_originals.pop())
    if src == "os":
        shift_for(is_url)


def shift_for(is_ours: Callable[[Any], bool]) -> None:
    """Send those calls of the standard library here in which `is_ours` accepts a path."""
    for module, name, for_urls, paths in _replacements():
        original = getattr(module, name)
        shifted = _Shifted(original, for_urls, paths, is_ours)
        for able in (able for able in _CAPABILITIES if original in able):
            able.add(shifted)
        _originals.append((module, name, original))
        setattr(module, name, shifted)


class _Shifted:
    """Sends a call with a URL to moxing, and any other to the original.

    A function would not do: it would turn into a method where a class keeps `os.stat` as an attribute.
    """

    def __init__(
        self,
        original: Callable[..., Any],
        for_urls: Callable[..., Any],
        paths: int,
        is_ours: Callable[[Any], bool],
    ) -> None:
        functools.update_wrapper(self, original)
        self._original, self._for_urls, self._paths, self._is_ours = original, for_urls, paths, is_ours

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        has_url = any(map(self._is_ours, [*arguments[: self._paths], *keywords.values()]))
        return (self._for_urls if has_url else self._original)(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self._original.__name__


class _Entries:
    """What `os.scandir` returns for a URL."""

    def __init__(self, path: str) -> None:
        self._entries = scan_dir(path)

    def __iter__(self) -> Iterator[DirEntry]:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _replacements() -> list[tuple[Any, str, Callable[..., Any], int]]:
    """List what `shift` replaces, each with its version for URLs and how many of its first arguments are paths."""
    return [
        (builtins, "open", _open, 1),
        (io, "open", _open, 1),
        (standard_glob, "glob", lambda pathname, recursive=False: glob(pathname, recursive), 1),
        (os, "listdir", lambda path: list_directory(path), 1),
        (os, "makedirs", _makedirs, 1),
        (os, "mkdir", lambda path, mode=0o777: mk_dir(path), 1),
        (os, "remove", lambda path: remove(path), 1),
        (os, "rename", lambda src, dst: rename(src, dst), 2),
        (os, "replace", lambda src, dst: rename(src, dst), 2),
        (os, "scandir", _Entries, 1),
        (os, "stat", lambda path, follow_symlinks=True: _os_stat(stat(path)), 1),
        (os, "walk", lambda top, *rest, **more: walk(top, *rest, **more), 1),
        (os.path, "exists", lambda path: exists(path), 1),
        (os.path, "getsize", lambda filename: get_size(filename), 1),
        (os.path, "isdir", lambda s: is_directory(s), 1),
        (os.path, "isfile", lambda path: exists(path) and not is_directory(path), 1),
        (shutil, "copy", _copy, 2),
        (shutil, "copyfile", _copy, 2),
        (shutil, "copytree", _copytree, 2),
        (shutil, "rmtree", lambda path, *_, **__: remove(path, recursive=True), 1),
    ]


def _open(
    file: str,
    mode: str = "r",
    buffering: int = -1,
    encoding: Any = None,
    errors: Any = None,
    newline: Any = None,
) -> File:
    return File(file, mode, encoding=encoding, errors=errors, newline=newline)


def _makedirs(name: str, mode: int = 0o777, exist_ok: bool = False) -> None:
    make_dirs(name)  # in a bucket it is never an error that a folder exists


def _copy(src: str, dst: str, *, follow_symlinks: bool = True) -> str:
    if is_directory(src):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), src)
    if is_directory(dst):
        dst = os.path.join(dst, os.path.basename(src))
    copy(src, dst)
    return dst


def _copytree(src: str, dst: str, symlinks: bool = False, ignore: Any = None, *_: Any, **__: Any) -> str:
    if ignore is None:
        copy(src, dst)
        return dst
    names = []
    for parent, folders, files in walk(src):
        ignored = set(ignore(parent, folders + files))
        folders[:] = [name for name in folders if name not in ignored]
        names += [f"{parent}/{name}"[len(os.fspath(src)) :] for name in files if name not in ignored]
    copy_parallel(src, dst, names)
    return dst

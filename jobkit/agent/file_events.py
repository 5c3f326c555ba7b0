"""Tells what happens in the output tree, in the order in which it happened, through Linux's inotify.

The ranks' pipes are watched through the same queue, so a write to a file and a log line have a known order.
A folder that cannot be watched is scanned instead.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import select
import stat
import struct
import time
from contextlib import suppress
from typing import Callable, Container, Iterator, NamedTuple

from jobkit import system
from jobkit.agent import processes
from jobkit.agent.output_tree import FileState, OutputTree

_ACCESS, _MODIFY, _CLOSE_WRITE, _CLOSE_READ, _OPEN = 0x1, 0x2, 0x8, 0x10, 0x20
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_FOUND = 0x10000  # not the kernel's: a file that a walk came across
_IN_FOLDERS = _MODIFY | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_HEADER = struct.Struct("iIII")
# Longer than a tick of the clock that stamps files, so that a later write gets a later time.
_STAMP_SECONDS = 0.012
_SCAN_SECONDS = 0.1
_SCAN_SHARE = 30  # scanning takes at most a thirtieth of a core
_READ_SECONDS = 0.5


class Event(enum.Enum):
    """What happened to a path."""

    WRITING = "writing"
    CLOSED = "closed"
    RENAMED_HERE = "renamed here"
    RENAMED_AWAY = "renamed away"
    DELETED = "deleted"
    OUTPUT = "output"  # a stream that is named by `path` was written to


class Change(NamedTuple):
    """One event. A closed file has no `state` if it changed again before we could look."""

    event: Event
    path: str
    state: FileState | None = None
    link: str | None = None
    is_found: bool = False  # it lay in a new folder, so it may be younger than the events that follow


class _Raw(NamedTuple):
    mask: int
    path: str
    was_there: bool = False  # it was found in a folder that came by a rename, as a finished one does


class FileEvents:
    """Watches the tree from its creation on. `files` is the last known version of every file."""

    def __init__(self, tree: OutputTree) -> None:
        self.files: dict[str, FileState] = {}
        self.left_out: set[str] = set()
        self.unreadable: set[str] = set()
        self._tree = tree
        self._began_ns = time.time_ns()
        self._libc = ctypes.CDLL(None)
        self._queue = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if system.LINUX else -1
        self._folders: dict[int, str] = {}
        self._streams: dict[int, str] = {}
        self._reads: dict[int, str] = {}
        self._followed: dict[str, str] = {}
        self._unread: dict[str, int] = {}  # by path, the access time that the restore left
        self._opened: dict[str, float] = {}
        self._read: set[str] = set()
        self._writing: set[str] = set()
        self._found: set[str] = set()  # by a walk in this batch
        self._just_found: set[str] = set()  # in the batch before; late events may tell of these again
        self._carried: list[_Raw] = []
        self._must_scan = False
        self._scan_at = 0.0
        self.files.update(self._walk_all())
        self.left_out.clear()

    def watch_stream(self, name: str, place: str) -> None:
        """Report writes to this pipe or file as OUTPUT events."""
        self._streams[self._add_watch(place, _MODIFY)] = name

    def watch_reads(self, path: str) -> None:
        """Notice if the script reads this file."""
        place = self._tree.locate(path)
        with suppress(OSError):
            self._unread[path] = place.stat().st_atime_ns
            self._reads[self._add_watch(str(place), _ACCESS | _CLOSE_READ | _OPEN | _MODIFY)] = path

    def files_read(self, at_end: bool = False) -> set[str]:
        """Which of the files given to `watch_reads` the script has read."""
        # A file that is mapped into memory is opened, and nothing else is seen for as long as it is in use.
        now = time.monotonic()
        self._read.update(
            path for path, since in self._opened.items() if at_end or now - since > _READ_SECONDS
        )
        for path, accessed in self._unread.items() if self._queue < 0 else ():
            with suppress(OSError):
                status = self._tree.locate(path).stat()
                if status.st_atime_ns != accessed:
                    self._read.add(path)
        return self._read

    @property
    def are_heard(self) -> bool:
        """Whether every change and every line ends a `wait`. Otherwise they are found only by looking."""
        return self._queue >= 0 and not self._must_scan and -1 not in self._streams

    def wait(self, seconds: float) -> None:
        """Sleep until something happens, but no longer than this."""
        if not self._carried:
            select.select([self._queue] if self._queue >= 0 else [], [], [], seconds)

    def take(self, drain_streams: Callable[[], None], scan: bool = False) -> list[Change]:
        """All that has happened since the last call. The streams are drained up to the last OUTPUT event."""
        batch, self._carried = self._carried + self._read_queue(), []
        self._just_found, self._found = self._found, set()
        if scan or (self._must_scan and time.monotonic() > self._scan_at):
            batch += self._scan()
        if not batch:
            if -1 in self._streams:  # nothing tells us of its lines
                drain_streams()
            return []
        for _ in range(3):  # so that a line which came just now has its event in the same batch
            drain_streams()
            self._carried = self._read_queue()
            if not self._carried:
                break
            batch, self._carried = batch + self._carried, []
        else:
            drain_streams()
        batch = _without_late_closes(batch)
        last = {raw.path: index for index, raw in enumerate(batch) if raw.mask}
        states = {path: self._state(path) for path in last}
        writing = functools.lru_cache(maxsize=None)(processes.files_being_written)
        if any(batch[index].mask & (_FOUND | _CREATE) for index in last.values()):
            writing()
        time.sleep(_STAMP_SECONDS)
        self._carried = self._read_queue()
        stale = {raw.path for raw in self._carried if raw.mask & (_MODIFY | _MOVED_TO | _CREATE)}
        touched = {raw.path for raw in self._carried if raw.mask}
        changes: list[Change] = []
        for index, raw in enumerate(batch):
            is_last = last.get(raw.path) == index
            if raw.mask == _FOUND and (not is_last or raw.path in touched):
                continue  # the kernel's own events tell of it
            state = states[raw.path] if is_last and raw.path not in stale else None
            changes += self._translate(raw, state, writing)
        return changes

    def close(self) -> None:
        """Stop watching."""
        if self._queue >= 0:
            os.close(self._queue)
            self._queue = -1

    def _translate(
        self, raw: _Raw, state: FileState | None, writing: Callable[[], Container[object]]
    ) -> Iterator[Change]:
        mask, path, was_there = raw
        if not mask:
            yield Change(Event.OUTPUT, path)
        elif mask & (_DELETE | _MOVED_FROM):
            inner = [path]
            if mask & _IS_FOLDER:  # a folder is deleted only once it is empty
                known = [*self.files, *self._writing] if mask & _MOVED_FROM else []
                inner = [name for name in known if name.startswith(f"{path}/")]
            for name in reversed(inner):
                self.files.pop(name, None)
                self._writing.discard(name)
                self._just_found.discard(name)
                yield Change(Event.DELETED if mask & _DELETE else Event.RENAMED_AWAY, name)
        elif path in self._just_found and self._state(path) == self.files.get(path):
            return
        elif mask & _MODIFY or (mask & (_CREATE | _FOUND) and (state is None or state.inode in writing())):
            self._just_found.discard(path)
            if path not in self._writing or state is not None:
                self._writing.add(path)
                yield Change(Event.WRITING, path)
        elif path in self._writing or state is None or state != self.files.get(path):
            self._writing.discard(path)
            self._just_found.discard(path)
            if state is not None:
                self.files[path] = state
                if mask & _FOUND:
                    self._found.add(path)
            event = Event.RENAMED_HERE if mask & _MOVED_TO else Event.CLOSED
            is_found = bool(mask & _FOUND) and not was_there
            yield Change(event, path, state, self._link(path) if state else None, is_found)

    def _read_queue(self) -> list[_Raw]:
        """Take the kernel's events. A new folder is watched at once, and what it holds already is FOUND."""
        events: list[_Raw] = []
        for watch, mask, name in self._kernel_events():
            if mask & _OVERFLOW:
                events += self._scan()
            elif watch in self._streams:
                events.append(_Raw(0, self._streams[watch]))
            elif watch in self._reads:
                self._note_read(watch, mask)
            elif mask & _IGNORED:
                self._folders.pop(watch, None)
            elif watch in self._folders and name:
                events += self._in_folder(self._folders[watch] + name, mask)
        return events

    def _kernel_events(self) -> Iterator[tuple[int, int, str]]:
        for _ in range(64 if self._queue >= 0 else 0):  # an end, even if the script never pauses
            try:
                data, offset = os.read(self._queue, 1 << 16), 0
            except BlockingIOError:
                return
            while offset < len(data):
                watch, mask, _, length = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + length
                yield watch, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))

    def _in_folder(self, path: str, mask: int) -> list[_Raw]:
        if self._tree.leaves_out(path, bool(mask & _IS_FOLDER)):
            self.left_out.add(path)
            return []
        if mask & _IS_FOLDER and mask & _MOVED_FROM:
            self._folders = {
                watch: at for watch, at in self._folders.items() if not at.startswith(f"{path}/")
            }
        if not mask & (_CREATE | _MOVED_TO):
            return [_Raw(mask, path)]
        files = self._walk(path, self._is_through_link(path))
        found = [_Raw(_FOUND, name, bool(mask & _MOVED_TO)) for name, _ in files]
        return found if mask & _IS_FOLDER else [_Raw(mask, path), *found]

    def _note_read(self, watch: int, mask: int) -> None:
        path = self._reads[watch]
        if mask & _OPEN:
            self._opened.setdefault(path, time.monotonic())
            return
        self._opened.pop(path, None)
        if mask & (_ACCESS | _CLOSE_READ):
            self._read.add(path)
        del self._reads[watch]  # it has been read, or overwritten unread
        self._libc.inotify_rm_watch(self._queue, watch)

    def _scan(self) -> list[_Raw]:
        began = time.thread_time()
        self.unreadable.clear()
        now = dict(self._walk_all())
        gone = [_Raw(_DELETE, path) for path in self.files if path not in now]
        changed = [path for path in now if self.files.get(path) != now[path] or path in self._writing]
        self._scan_at = time.monotonic() + max(_SCAN_SECONDS, _SCAN_SHARE * (time.thread_time() - began))
        return gone + [_Raw(_FOUND, path) for path in sorted(changed, key=lambda path: now[path].mtime_ns)]

    def _walk_all(self) -> Iterator[tuple[str, FileState]]:
        for root in self._tree.roots:
            yield from self._walk(root, through_link=False, is_root=True)

    def _walk(self, top: str, through_link: bool, is_root: bool = False) -> list[tuple[str, FileState]]:
        """Watch a folder and all below it, and return its files in the order of writing."""
        files = []
        folders = [(top, through_link)] if is_root or self._descends(top) else []
        for folder, linked in folders:
            prefix, place = f"{folder}/" if folder else "", self._tree.locate(folder)
            linked = linked or folder in self._followed
            self._folders[self._add_watch(str(place), _IN_FOLDERS)] = prefix
            for entry in self._entries(folder, str(place)):
                path = prefix + entry.name
                if self._tree.leaves_out(path, entry.is_dir(follow_symlinks=False)):
                    self.left_out.add(path)
                    continue
                if entry.is_dir() and self._descends(path):
                    folders.append((path, linked))
                state = None if entry.is_dir(follow_symlinks=False) else self._state(path)
                # What lay behind a link before the attempt began is not the script's work.
                if state and (not linked or state.mtime_ns >= self._began_ns or path in self.files):
                    files.append((path, state))
        return sorted(files, key=lambda item: (item[1].mtime_ns, len(item[0]), item[0]))

    def _descends(self, path: str) -> bool:
        place = self._tree.locate(path)
        if not place.is_dir() or self._tree.is_root(str(place)):
            return False
        if not place.is_symlink():
            return True
        target = os.path.realpath(place)
        seen = (other for link, other in self._followed.items() if link != path)
        if not self._tree.follows(path) or any(f"{target}/".startswith(f"{other}/") for other in seen):
            return False
        self._followed[path] = target
        return True

    def _is_through_link(self, path: str) -> bool:
        return any(path.startswith(f"{link}/") for link in self._followed)

    def _entries(self, folder: str, place: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(place))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError:
            self.unreadable.add(folder)
            return []

    def _state(self, path: str) -> FileState | None:
        """A link to a file outside the tree counts as that file. Devices, pipes and the roots have none."""
        if path in self._tree.roots:
            return None
        place = self._tree.locate(path)
        try:
            status = place.lstat()
            if stat.S_ISLNK(status.st_mode):
                return FileState.of(status if self._link(path) else place.stat())
        except OSError:
            return None
        return FileState.of(status) if stat.S_ISREG(status.st_mode) else None

    def _link(self, path: str) -> str | None:
        place = self._tree.locate(path)
        try:
            if place.is_symlink() and (not place.is_file() or self._tree.relative(os.path.realpath(place))):
                return self._tree.link_target(path)
        except OSError:
            pass
        return None

    def _add_watch(self, place: str, mask: int) -> int:
        watch = (
            self._libc.inotify_add_watch(self._queue, os.fsencode(place), mask) if self._queue >= 0 else -1
        )
        if watch < 0 and mask == _IN_FOLDERS and os.path.isdir(place):
            self._must_scan = True  # no inotify, or its limit on watches is reached
        return int(watch)


def _without_late_closes(batch: list[_Raw]) -> list[_Raw]:
    """safetensors renames a finished file before it closes it. That close tells of no new version."""
    kept = []
    masks: dict[str, int] = {}
    for raw in batch:
        if (masks.get(raw.path), raw.mask) != (_MOVED_TO, _CLOSE_WRITE):
            kept.append(raw)
        if raw.mask != _FOUND:
            masks[raw.path] = raw.mask
    return kept

"""Holds each member of a save against rotation and overwriting, and sends its bytes to the bucket at once."""

from __future__ import annotations

import os
import posixpath
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Callable, Iterable, List, Optional

from jobkit.agent.blanks.files import blanked_copy, find_blanks
from jobkit.agent.context import AttemptContext
from jobkit.agent.file_events import Change, Event
from jobkit.agent.output_tree import FileState, OutputTree
from jobkit.agent.saves import formats
from jobkit.agent.saves.parts import Content, Form, Member
from jobkit.agent.saves.unchanged import Sender
from jobkit.errors import ChangedError, NotFoundError
from jobkit.model.file_names import read_name
from jobkit.model.manifest import Blank, Upload
from jobkit.runstore.checkpoints import PARALLEL_FILES
from jobkit.storage.disk import discard, is_private_file
from jobkit.storage.pool import map_in_threads

_COPIED_AT_ONCE = 8 << 20
_FULL_DISK_BYTES = 1 << 20


@dataclass
class HeldFile:
    """A link to one version of a file, or a copy of it, that stays readable whatever the script does."""

    source: str
    size: int
    mtime_ns: int
    blanks: Optional[List[Blank]] = None  # where it holds secrets; None until it has been searched
    private: bool = False

    def search(
        self, context: AttemptContext, name: str, on_bytes: Callable[[int], None] | None = None
    ) -> list[Blank]:
        """Find the file's secrets once. A later attempt may have other values, and could not find these."""
        if self.blanks is None:
            self.blanks = find_blanks(context, self.source, name, on_bytes)
        return self.blanks

    def require_unchanged(self) -> None:
        """Raise if the script has written into a file that is held only by a link, or if we have let it go."""
        try:
            status = os.stat(self.source)
        except FileNotFoundError:
            raise ChangedError(self.source) from None
        if (status.st_size, status.st_mtime_ns) != (self.size, self.mtime_ns):
            raise ChangedError(self.source)


def send_member(
    context: AttemptContext, sender: Sender, held: HeldFile, key: str, on_bytes: Callable[[int], None]
) -> Upload:
    """Store one file of a save, with placeholders for its secrets."""
    held.require_unchanged()
    found = held.search(context, posixpath.basename(key), on_bytes)
    private = held.private or is_private_file(held.source)
    with blanked_copy(context, held.source, found, on_bytes=on_bytes) as (source, blanks):
        upload = sender.send(source, key, held.require_unchanged, on_bytes, private)
        return replace(upload, blanks=blanks, private=private)


class HeldFiles:
    """The versions on this node that are not in the bucket yet, by key."""

    def __init__(self, context: AttemptContext, tree: OutputTree, sender: Sender) -> None:
        self.waiting: dict[str, HeldFile] = {}
        self.first: set[str] = set()  # keys that node 0 wants before all others
        self._tree = tree
        self._context = context
        self._sender = sender
        self._folder = context.workspace.control / "held"
        self._lock = threading.Lock()
        # By path, for the version that was held last.
        self._edges: dict[str, tuple[tuple[int, int], int]] = {}
        self._count = 0
        self._stored: dict[str, Upload] = {}
        self._lost: list[str] = []
        self._folder.mkdir(exist_ok=True)

    def hold(self, member: Member, change: Change) -> Content:
        """Look into a closed file and keep that version of it."""
        if member.link is not None:
            return Content(Form.WHOLE, text=member.link)
        earlier = self._edges.pop(member.path, None)
        try:
            with self._tree.locate(member.path).open("rb") as file:
                state = FileState.of(os.fstat(file.fileno()))
                if state != change.state:
                    return Content(Form.LOST)
                content = formats.examine(file.fileno(), change.event is Event.RENAMED_HERE)
                self._edges[member.path] = state.inode, formats.edges(file.fileno(), state.size)
                held = self._keep(member.path, state, in_place=bool(earlier and earlier[0] == state.inode))
                if FileState.of(os.fstat(file.fileno())) != state or not self._is_at(
                    member.path, state, held
                ):
                    discard(held.source)
                    return Content(Form.LOST, state.size)
                if content.form is Form.UNKNOWN and self._disk_is_full(file.fileno()):
                    content.form = Form.TORN
        except OSError:
            return Content(Form.LOST)
        self.add(member.key, held)
        return content

    def add(self, key: str, held: HeldFile) -> None:
        """Take over a version that is held already."""
        self._note_privacy(key, held)
        with self._lock:
            self.waiting[key] = held

    def drop(self, keys: Iterable[str]) -> None:
        """Let go of versions, if they are still held."""
        with self._lock:
            dropped = [self.waiting.pop(key) for key in keys if key in self.waiting]
        for held in dropped:
            discard(held.source)

    def only_grew(self, member: Member) -> bool:
        """Whether the file on disk still begins with this version of it."""
        if member.path not in self._edges:
            return False
        with suppress(OSError), self._tree.locate(member.path).open("rb") as file:
            now, size = FileState.of(os.fstat(file.fileno())), member.content.size
            return (
                now.size >= size
                and (now.inode, formats.edges(file.fileno(), size)) == self._edges[member.path]
            )
        return False

    def peek(self, change: Change) -> str:
        """The text of a file that is short enough to be a pointer."""
        if change.state is None or change.state.size > formats.LONGEST_POINTER:
            return ""
        with suppress(OSError):
            return self._tree.locate(change.path).read_text("utf-8", "replace").strip()
        return ""

    def bytes_due(self) -> int:
        """How much is still to be uploaded."""
        with self._lock:
            return sum(held.size for held in self.waiting.values())

    def take_news(self) -> tuple[dict[str, Upload], list[str]]:
        """What was stored since the last call, and the keys that were lost."""
        with self._lock:
            news, self._stored, self._lost = (self._stored, self._lost), {}, []
        return news

    def upload(self, on_bytes: Callable[[int], None]) -> None:
        """Send all that waits, one part at a time: what node 0 asks for first, then the newest."""

        def send(key: str) -> None:
            held = self.waiting.get(key)
            if held is None:
                return
            self._note_privacy(key, held)  # a script may close a file to others only after writing it
            try:
                stored = send_member(self._context, self._sender, held, key, on_bytes)
            except (ChangedError, NotFoundError, FileNotFoundError) as error:
                if isinstance(error, NotFoundError) and os.path.exists(held.source):
                    raise  # it is the bucket that is missing
                with self._lock:
                    self._lost += [key] * (key in self.waiting)
            else:
                with self._lock:
                    self._stored[key] = stored
            self.drop([key])

        while self.waiting:
            with self._lock:
                keys = list(self.waiting)
            newest = max(keys, default="").partition("/")[0]
            turn = [key for key in keys if key in self.first] or [
                k for k in keys if k.startswith(f"{newest}/")
            ]
            map_in_threads(send, turn, PARALLEL_FILES)

    def _note_privacy(self, key: str, held: HeldFile) -> None:
        held.private |= self._tree.is_private(key.partition("/")[2])

    def _keep(self, path: str, state: FileState, in_place: bool) -> HeldFile:
        """A link costs nothing, but only a copy survives a script that overwrites the file in place."""
        self._count += 1
        place, target = os.path.realpath(self._tree.locate(path)), str(self._folder / str(self._count))
        is_small = state.size <= _COPIED_AT_ONCE
        needs_copy = in_place or (is_small and not read_name(path).counters)
        has_room = shutil.disk_usage(self._folder).free > 3 * state.size + _FULL_DISK_BYTES
        # A symbolic link is the last resort: a large file on another file system is read where it lies.
        ways: list[Callable[[str, str], object]] = [os.link, *[shutil.copyfile] * (is_small and has_room)]
        for way in [*[shutil.copyfile] * (needs_copy and has_room), *ways]:
            try:
                way(place, target)
                break
            except OSError:
                discard(target)
        else:
            os.symlink(place, target)
        status = os.stat(target)
        return HeldFile(target, status.st_size, status.st_mtime_ns)

    def _is_at(self, path: str, state: FileState, held: HeldFile) -> bool:
        """Whether the version was still under its name when it was linked or copied."""
        with suppress(FileNotFoundError):
            return FileState.of(self._tree.locate(path).stat()) == state
        return held.size == state.size

    def _disk_is_full(self, file: int) -> bool:
        disk = os.fstatvfs(file)
        return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _FULL_DISK_BYTES

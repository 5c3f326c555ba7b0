"""Mirrors to the bucket every file in the output tree that belongs to no save, and every deletion of one."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Container, Iterable, NamedTuple, Sequence

from jobkit.agent.blanks.containers import is_container
from jobkit.agent.blanks.files import blanked_copy, fill_blanks, find_blanks, scratch_file
from jobkit.agent.context import AttemptContext
from jobkit.agent.file_events import Change, Event
from jobkit.agent.masking import SHORTEST_SECRET, unfinished_secret
from jobkit.agent.output_tree import FileState, OutputTree, storable
from jobkit.errors import ChangedError, CorruptError, NotFoundError
from jobkit.model import records
from jobkit.model.file_names import UNCONFIRMED_SUFFIX, holds_weights, is_scratch, shown
from jobkit.model.manifest import Blank, Upload
from jobkit.model.run import OutputLinks
from jobkit.runstore.checkpoints import PARALLEL_FILES, inside
from jobkit.runstore.history import read_record
from jobkit.storage.api import Storage
from jobkit.storage.disk import discard, sha256_of
from jobkit.storage.faults import RefusedError, changed
from jobkit.storage.pool import map_in_threads

SETTLE_SECONDS = 2.0
GROWING_SECONDS = 30.0  # how often a file that never rests, such as a log, is copied as it is
_LARGEST_GROWING = 32 << 20
_MOST_NOTED_BLANKS = 10_000  # a file with more is a log, from which no script reads its settings
_PICKLES = (".pkl", ".pickle")
_CHOOSE_SECONDS = 0.25
_FENCE_SECONDS = 1.0


class _Dirty(NamedTuple):
    since: float
    changed_at: float
    is_open: bool


class Outputs:
    """One thread tells it of changes and calls `choose_due`; another calls `upload`."""

    def __init__(
        self,
        context: AttemptContext,
        tree: OutputTree,
        stored: Iterable[str],
        links: dict[str, str],
        on_bytes: Callable[[int], None],
    ) -> None:
        self._context = context
        self._tree = tree
        self._url = context.run.paths.node_output(context.node)
        self._on_bytes = on_bytes
        self._lock = threading.Lock()
        self._stored = set(stored)  # the keys in the bucket
        self._dirty: dict[str, _Dirty] = {}
        # By key: the file to send or None, and since when.
        self._due: dict[str, tuple[str | None, float]] = {}
        self._growing: set[str] = set()  # the files that were last queued before they had rested
        self._had_content: set[str] = set()  # the files whose stored version is not empty
        self._links, self._stored_links = dict(links), dict(links)
        self._final = False
        self._chosen_at = self._fence_checked = float("-inf")

    def begin_with(self, files: Iterable[str], claimed: Container[str]) -> None:
        """An extra folder may hold files that never reached the bucket. Only its old weights are left alone."""
        patterns = self._context.run.job.checkpoints.patterns
        for path in files:
            with suppress(OSError):
                if storable(path) in self._stored and self._tree.locate(path).stat().st_size:
                    self._had_content.add(path)
            is_new = path not in claimed and storable(path) not in self._stored
            if is_new and path.partition("/")[0] in self._tree.extras and not holds_weights(path, patterns):
                self.note_changed(path)

    def note(self, change: Change) -> None:
        """Take in what happened to a file."""
        self._links.pop(change.path, None)
        if change.link is None:
            self.note_changed(change.path, is_open=change.event is Event.WRITING)
            return
        self.note_changed(change.path)
        is_followed = self._tree.locate(change.path).is_dir() and self._tree.follows(change.path)
        if is_followed or not os.path.isabs(change.link):
            self._links[change.path] = change.link

    def note_changed(self, path: str, is_open: bool = False) -> None:
        """Look at this file again once it has rested."""
        now = time.monotonic()
        self._dirty[path] = _Dirty(self._dirty[path].since if path in self._dirty else now, now, is_open)

    def choose_due(self, is_saved: Callable[[str], bool], is_withheld: Callable[[str], bool]) -> None:
        """Queue the files that have rested, and those that have been growing for too long."""
        now = time.monotonic()
        if now - self._chosen_at < max(_CHOOSE_SECONDS, len(self._dirty) / 20_000) and not self._final:
            return
        self._chosen_at = now
        for path, dirty in list(self._dirty.items()):
            has_rested = self._final or (not dirty.is_open and now - dirty.changed_at >= SETTLE_SECONDS)
            if not has_rested and now - dirty.since < GROWING_SECONDS:
                continue
            if is_saved(path) or not self._is_file(path):
                self._queue(storable(path), None)
            elif self._final or (
                not is_scratch(path) and not is_withheld(path) and (has_rested or self._is_log(path))
            ):
                (self._growing.discard if has_rested else self._growing.add)(path)
                self._queue(storable(path), path)
            else:
                continue
            del self._dirty[path]

    def finish(self, is_saved: Callable[[str], bool], is_doubtful: Callable[[str], bool]) -> list[str]:
        """Nothing writes any more, so all is due. Returns the files that are stored as unconfirmed."""
        doubtful = [
            path
            for path in [*self._dirty, *filter(self.is_unfinished, self._growing - self._dirty.keys())]
            if not is_saved(path) and not is_scratch(path) and self._is_file(path) and is_doubtful(path)
        ]
        for path in doubtful:  # under its own name it would replace a whole one, and be restored
            self._dirty.pop(path, None)
            with self._lock:
                self._due.pop(storable(path), None)
            self._queue(storable(path) + UNCONFIRMED_SUFFIX, path)
        self._growing.difference_update(doubtful)
        for path in self._growing:
            self.note_changed(path)
        self._final = True
        self.choose_due(is_saved, lambda path: False)
        return doubtful

    def is_unfinished(self, path: str) -> bool:
        """Whether a file shows that its writer has not got to its end."""
        with suppress(OSError):
            size = self._tree.locate(path).stat().st_size
            if not size or (size <= _LARGEST_GROWING and path.endswith((".json", *_PICKLES))):
                return self._is_cut(path, self._tree.locate(path).read_bytes())
        return False

    def unsent(self) -> dict[str, str]:
        """The place of each file that is due, by the URL that it should have."""
        with self._lock:
            due = {key: path for key, (path, _) in self._due.items() if path and self._is_file(path)}
        return {f"{self._url}/{key}": str(self._tree.locate(path)) for key, path in due.items()}

    def bytes_due(self) -> int:
        """How much is still to be uploaded."""
        total = 0
        for place in self.unsent().values():
            with suppress(OSError):
                total += os.path.getsize(place)
        return total

    def upload(self) -> None:
        """Bring the bucket up to date with all that is due."""
        with self._lock:
            due, links = list(self._due.items()), dict(self._links)
        if links != self._stored_links:
            self._fence()
            url = self._context.run.paths.links(self._context.node)
            self._context.background_storage.write_bytes(url, records.dump(OutputLinks(links)))
            self._stored_links = links
        # A renamed file is stored under its new name before the old one goes.
        for batch in ([item for item in due if item[1][0]], [item for item in due if not item[1][0]]):
            errors = list(filter(None, map_in_threads(self._mirror, batch, PARALLEL_FILES)))
            if errors:
                raise errors[0]

    def _is_cut(self, path: str, data: bytes) -> bool:
        """A script that rewrites a file empties it first. Only the first value counts, as in lines of JSON."""
        if not data:
            return path in self._had_content
        if path.endswith(".json") and data.lstrip()[:1] in (b"{", b"["):
            try:
                json.JSONDecoder().raw_decode(data.decode(errors="replace").lstrip())
            except (ValueError, RecursionError):
                return True
        return path.endswith(_PICKLES) and data[:1] == b"\x80" and not data.endswith(b".")

    def _queue(self, key: str, path: str | None) -> None:
        with self._lock:
            if path or key in self._stored or key in self._due:
                self._due[key] = path, time.monotonic()

    def _is_file(self, path: str) -> bool:
        return path not in self._links and self._tree.locate(path).is_file()

    def _is_log(self, path: str) -> bool:
        """Whether a file is worth storing while it is still being written."""
        if holds_weights(path, self._context.run.job.checkpoints.patterns):
            return False
        try:
            return self._tree.locate(path).stat().st_size <= _LARGEST_GROWING
        except OSError:
            return False

    def _mirror(self, item: tuple[str, tuple[str | None, float]]) -> ChangedError | None:
        """A file that will not hold still is reported, and does not hold up the others."""
        key, (path, _) = item
        try:
            if path:
                self._send(path, key)
            elif key in self._stored:
                self._delete(key)
        except ChangedError as error:
            if self._final:
                return error
        with self._lock:
            if self._due.get(key) == item[1]:
                del self._due[key]
        return None

    def _send(self, path: str, key: str) -> None:
        source, url = self._tree.locate(path), f"{self._url}/{key}"
        self._stored.add(key)
        try:
            try:
                if path in self._growing:
                    self._send_so_far(source, url, path)
                else:
                    self._send_file(str(source), url, path)
            except ChangedError:
                if self._final or not self._is_log(path):
                    raise
                self._send_so_far(source, url, path)
        except (NotFoundError, FileNotFoundError, NotADirectoryError):
            if source.exists():
                raise

    def _send_file(self, source: str, url: str, path: str) -> None:
        context, searched = self._context, FileState.of(os.stat(source))
        blanks = find_blanks(context, source, shown(path), self._on_bytes)

        def before_publish() -> None:
            self._fence()
            if FileState.of(os.stat(source)) != searched:
                raise changed(source)

        storage, private = context.background_storage, self._tree.is_private(path)
        send_output(context, storage, source, blanks, url, before_publish, self._on_bytes, private)
        (self._had_content.add if searched.size else self._had_content.discard)(path)

    def _send_so_far(self, source: Path, url: str, path: str) -> None:
        """Store what a growing file holds now. Its writer's buffer may have ended in the middle of a secret."""
        data, secrets = source.read_bytes(), self._context.file_secrets.values()
        if self._is_cut(path, data):  # the node may be lost before it could send a better one
            return
        (self._had_content.add if data else self._had_content.discard)(path)
        unfinished = unfinished_secret(data, secrets)
        if unfinished >= SHORTEST_SECRET:
            data = data[:-unfinished]
        may_hide_one = self._context.script_has_secrets and is_container(data)
        if not may_hide_one and not any(secret in data for secret in secrets):
            self._fence()
            private = _stays_private(self._context, self._tree.is_private(path))
            self._context.background_storage.write_bytes(url, data, private=private)
            return
        copy = scratch_file(self._context)
        try:
            Path(copy).write_bytes(data)
            shutil.copymode(source, copy)
            self._send_file(copy, url, path)
        finally:
            discard(copy)

    def _delete(self, key: str) -> None:
        self._fence()
        try:
            self._context.background_storage.delete(f"{self._url}/{key}")
        except RefusedError as error:  # keys that may write but not delete must not fail the run
            self._context.notify(f"The script deleted {key}, but the bucket still has it: {error}")
        self._stored.discard(key)

    def _fence(self) -> None:
        if time.monotonic() - self._fence_checked > _FENCE_SECONDS:
            asked = time.monotonic()
            self._context.require_current()
            self._fence_checked = asked


def send_output(
    context: AttemptContext,
    storage: Storage,
    source: str,
    blanks: Sequence[Blank],
    url: str,
    before_publish: Callable[[], None],
    on_bytes: Callable[[int], None],
    private: bool,
) -> None:
    """Store a plain output with *** for its secrets. A note of their places lets a restore fill them in."""
    with blanked_copy(context, source, blanks, stars=True, on_bytes=on_bytes) as (copy, moved):
        if 0 < sum(len(blank.offsets) for blank in moved) <= _MOST_NOTED_BLANKS:
            before_publish()
            name = _note_name(url[len(context.run.paths.node_output(context.node)) + 1 :])
            storage.write_bytes(f"{_notes_url(context)}/{name}", records.dump(Upload(sha256_of(copy), moved)))
        private = _stays_private(context, private)
        storage.upload_file(copy, url, before_publish=before_publish, on_bytes=on_bytes, private=private)


def _stays_private(context: AttemptContext, private: bool) -> bool:
    """A platform that uploads the run's folder may read it as another user."""
    return context.platform.shares_bucket() and private


def fill_outputs(context: AttemptContext, folder: Path, keys: Iterable[str]) -> None:
    """Put the secrets back into the plain outputs that have been downloaded to `folder`."""
    noted = {info.key for info in context.storage.list(_notes_url(context))}
    for key in keys if noted else ():
        name, place = _note_name(key), inside(folder, key)
        url = f"{_notes_url(context)}/{name}"
        with suppress(CorruptError):  # the file then keeps its stars
            note = read_record(context.storage, Upload, url) if name in noted else None
            if note and note.sha256 == sha256_of(place):  # or it is about another version
                fill_blanks(context, place, note.blanks, shown(key))


def _notes_url(context: AttemptContext) -> str:
    return f"{context.run.url}/blanks/node-{context.node}"


def _note_name(key: str) -> str:
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

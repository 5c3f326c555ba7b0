"""Finds the checkpoints of a script that knows nothing of jobkit, and takes each only once it is whole.

This is a heuristic; docs/checkpoints.md gives its rules and limits.
"""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Container, Iterable

from jobkit.agent.formats import Shape, is_zip, judge
from jobkit.agent.metrics import Metrics
from jobkit.agent.output_tree import FileState, Listing, OutputTree
from jobkit.agent.pending import CheckpointIds, HeldFile, Pending
from jobkit.agent.series import series_of
from jobkit.manifest import Manifest

SETTLE_SECONDS = 1.0
SHRUNK_SETTLE_SECONDS = 30.0  # one model's checkpoints rarely shrink, so a smaller one is suspect
_MOST_OPEN_FILES = 512  # others wait their turn, or in the end are shipped as plain outputs
_FULL_DISK_BYTES = 1 << 20
_ZIP_PADDING_BYTES = 128  # less than any member takes


@dataclass
class _Sighting:
    """One version of a file."""

    state: FileState
    id: str
    since: float
    metrics: dict[str, tuple[int, float | None]]
    file: int | None = None  # opened once no rank was writing it, which also saves it from rotation
    closed_while_running: bool = False
    copied: bool = False
    disk_was_full: bool = False

    def close(self) -> None:
        if self.file is not None:
            os.close(self.file)
            self.file = None


class Watcher:
    def __init__(
        self,
        tree: OutputTree,
        scratch: Path,
        ids: CheckpointIds,
        metrics: Metrics,
        take: Callable[[Pending], None],
        ranks: int,
    ) -> None:
        self.taken: Listing = {}
        self._ranks = ranks
        self._tree = tree
        self._scratch = scratch
        self._ids = ids
        self._metrics = metrics
        self._take = take
        self._sightings: dict[str, _Sighting] = {}
        self._usual_size: dict[str, int] = {}
        self._rewritten: set[str] = set()

    def continue_from(self, restored: Listing, committed: Iterable[Manifest]) -> None:
        self.taken.update(restored)
        self._usual_size.update((m.series, m.bytes) for m in sorted(committed, key=lambda m: m.id))

    def observe(
        self, listing: Listing, writing: Callable[[], Container[object]], running: Callable[[], bool]
    ) -> None:
        """`running` is false once a rank may have died, which closes its files whether whole or not."""
        # Asked a whole scan after the files were seen closed, when any death has been noticed.
        if running():
            for sighting in self._sightings.values():
                sighting.closed_while_running = sighting.file is not None
        self._note_changes(listing)
        for path, sighting in self._oldest_first():
            if sighting.file is None:
                self._open_if_closed(path, sighting, listing, writing)
            elif self._settled(path, sighting, listing):
                self._accept(path, sighting)

    def finish(self, listing: Listing, exits: list[int], take: bool) -> list[str]:
        """Take what the ranks left. Returns the files that may be cut short, renamed so that none is resumed."""
        self._note_changes(listing)
        doubtful = []
        newest = set({self._series(path): path for path, _ in self._oldest_first()}.values())
        for path, sighting in self._oldest_first():
            # A writer that went on to the next file had finished this one.
            sighting.closed_while_running |= path not in newest
            if sighting.file is None:
                self._open_if_closed(path, sighting, listing, set, last_chance=True)
            whole = sighting.file is not None and self._survived(path, sighting, exits)
            if whole and take and (sighting.file or 0) <= _MOST_OPEN_FILES:
                self._accept(path, sighting)
                continue
            sighting.close()
            if not whole and path in listing and any(exits):
                doubtful.append(path)
                self._tree.set_aside(path)
        self.forget()
        return doubtful

    def forget(self) -> None:
        for sighting in self._sightings.values():
            sighting.close()
        self._sightings.clear()

    def _oldest_first(self) -> list[tuple[str, _Sighting]]:
        return sorted(self._sightings.items(), key=lambda item: item[1].id)

    def _note_changes(self, listing: Listing) -> None:
        changed = [
            (path, state)
            for path, state in listing.items()
            if self.taken.get(path) != state and self._tree.is_checkpoint(path)
        ]
        for path, state in sorted(changed, key=lambda item: (item[1].mtime_ns, _natural(item[0]))):
            old = self._sightings.get(path)
            if old and old.state == state:
                continue
            previous = old.state if old and old.file is not None else self.taken.get(path)
            if previous and previous.inode == state.inode and previous.mtime_ns != state.mtime_ns:
                self._rewritten.add(path)
            if old:
                self._retire(path, old, state)
            self._sightings[path] = _Sighting(
                state, self._ids.next(), time.monotonic(), self._metrics.snapshot()
            )
        for path in [
            path for path, old in self._sightings.items() if path not in listing and old.file is None
        ]:
            del self._sightings[path]

    def _retire(self, path: str, old: _Sighting, new: FileState) -> None:
        """A newer version has come before this one settled."""
        if old.file is None:
            return
        replaced = old.state.inode != new.inode or old.copied
        if replaced and (new.size <= old.state.size or not old.copied) and self._survived(path, old, [-1]):
            self._accept(path, old)
        else:
            old.close()

    def _open_if_closed(
        self,
        path: str,
        sighting: _Sighting,
        listing: Listing,
        writing: Callable[[], Container[object]],
        last_chance: bool = False,
    ) -> None:
        if path not in listing or sighting.state.inode in writing():
            return
        with suppress(OSError):
            sighting.file = os.open(self._tree.folder / path, os.O_RDONLY)
            if sighting.file > _MOST_OPEN_FILES and not last_chance:
                sighting.close()
                return
            disk = os.fstatvfs(sighting.file)
            sighting.disk_was_full = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _FULL_DISK_BYTES
            copy = self._copy(sighting.file) if path in self._rewritten and not last_chance else None
            unchanged = FileState.of(os.fstat(sighting.file)) == sighting.state
            if copy is not None:
                sighting.close()
                sighting.file, sighting.copied = copy, True
            if not unchanged:
                sighting.close()

    def _copy(self, file: int) -> int | None:
        """A script that rewrites one name in place would spoil every upload that is slower than its epochs."""
        target = self._scratch / "rewritten"
        try:
            if shutil.disk_usage(self._scratch).free < 3 * os.fstat(file).st_size:
                return None
            shutil.copy(f"/dev/fd/{file}", target)
            return os.open(target, os.O_RDONLY)
        except OSError:
            return None
        finally:
            with suppress(OSError):
                target.unlink()

    def _settled(self, path: str, sighting: _Sighting, listing: Listing) -> bool:
        shape = self._shape(path, sighting)
        if shape is Shape.UNKNOWN and sighting.closed_while_running:
            patience = SHRUNK_SETTLE_SECONDS if self._shrunk(path, sighting) else SETTLE_SECONDS
            if time.monotonic() - sighting.since >= patience:
                return True
        elif shape is not Shape.WHOLE and path not in listing:
            self._sightings.pop(path).close()
        return shape is Shape.WHOLE

    def _survived(self, path: str, sighting: _Sighting, exits: list[int]) -> bool:
        """Whether a file that had no time to settle is whole, given how its writers ended."""
        shape = self._shape(path, sighting)
        if shape is not Shape.UNKNOWN or not any(exits):
            return shape is not Shape.TORN
        killed = any(code < 0 or code > 128 for code in exits)
        return not self._shrunk(path, sighting) and (sighting.closed_while_running or not killed)

    def _shape(self, path: str, sighting: _Sighting) -> Shape:
        assert sighting.file is not None
        now = FileState.of(os.fstat(sighting.file))
        if not sighting.copied and (now.size, now.mtime_ns) != (sighting.state.size, sighting.state.mtime_ns):
            return Shape.TORN
        shape = judge(sighting.file)
        # A zip writer closes its archive properly even when an exception has cut the save short.
        if (
            shape is Shape.WHOLE
            and is_zip(sighting.file)
            and self._shrunk(path, sighting, _ZIP_PADDING_BYTES)
        ):
            shape = Shape.UNKNOWN
        return Shape.TORN if shape is Shape.UNKNOWN and sighting.disk_was_full else shape

    def _shrunk(self, path: str, sighting: _Sighting, slack: int = 0) -> bool:
        return sighting.state.size + slack < self._usual_size.get(self._series(path), 0)

    def _series(self, path: str) -> str:
        return series_of(path, self._ids.node, self._ranks)

    def _accept(self, path: str, sighting: _Sighting) -> None:
        file = sighting.file
        assert file is not None
        del self._sightings[path]
        series = self._series(path)
        self.taken[path] = sighting.state
        self._usual_size[series] = sighting.state.size
        version = FileState.of(os.fstat(file)) if sighting.copied else sighting.state
        manifest = Manifest(
            id=sighting.id,
            name=path,
            entry=path,
            series=series,
            exact=False,
            attempt=self._ids.attempt,
            node=self._ids.node,
            created=time.time() - (time.monotonic() - sighting.since),
            metrics=self._metrics.new_for(series, sighting.metrics),
        )
        held = HeldFile(path, f"/dev/fd/{file}", version.size, version.mtime_ns)
        self._take(Pending(manifest, [held], lambda _: os.close(file), lambda: os.fstat(file).st_nlink == 0))


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]

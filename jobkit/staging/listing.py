"""What a source holds: its files, checked and counted, in a form small enough for millions of keys."""

from __future__ import annotations

import array
import hashlib
import itertools
import marshal
import os
import threading
from contextlib import suppress
from typing import Callable, Iterable, Iterator, NamedTuple, Tuple

from jobkit import system
from jobkit.errors import StagingError, StorageError, UsageError, did_you_mean
from jobkit.staging.cache.space import DiskSpace, on_disk
from jobkit.staging.contents import Contents, LiveContents, base_of, single_file
from jobkit.staging.disk_names import DiskNames
from jobkit.staging.names import DiskLayout, FittedLayout, is_litter
from jobkit.staging.options import Selection, SyncOptions
from jobkit.staging.packs.index import INDEX, SHARD, Pack
from jobkit.staging.placeholders import POINTER_SIZES, broken_link, refuse_pointer
from jobkit.storage import disk
from jobkit.storage.api import Storage
from jobkit.storage.location import parse
from jobkit.storage.pool import Pool
from jobkit.storage.privacy import ClosedFolders, keep_private
from jobkit.storage.progress import Meter
from jobkit.storage.store import BROKEN_LINK, ObjectInfo, marks_for, marks_of_mode
from jobkit.storage.transfer import download_many

BATCH = 1000
LOOKAHEAD = 5  # batches; a listing that ends within them is checked whole before anything is copied
NEAR_NAMES = 8

Row = Tuple[str, int, str]  # path, size, version


class Survey(NamedTuple):
    """The size of a source, and a fingerprint that changes whenever its listing does."""

    files: int
    bytes: int
    fingerprint: str


def survey(storage: Storage, source: str, options: SyncOptions) -> Survey:
    """List and check the whole source. Archives count as one file each."""
    with Listing(storage, source, options, Meter(source)) as listing:
        listing.finish()
        return Survey(listing.rows.files, listing.rows.bytes, listing.fingerprint)


def require_source(storage: Storage, source: str) -> None:
    """Raise UsageError, with near names, unless `source` is a file or a folder that holds one."""
    if single_file(storage, source) is None and next(storage.list(source), None) is None:
        raise _nothing_at(storage, source)


class Rows:
    """A list of rows with their totals, at about a third of the memory of a plain list."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.files = self.bytes = self.disk_bytes = 0
        self.batches: list[bytes] = []
        self._open: list[Row] = []
        for row in rows:
            self.append(row)

    def append(self, row: Row) -> None:
        """Add one row."""
        self._open.append(row)
        self.files += 1
        self.bytes += row[1]
        self.disk_bytes += on_disk(row[1])
        if len(self._open) >= BATCH:
            self.seal()

    def extend(self, rows: list[Row]) -> None:
        """Add many rows as one batch."""
        sizes = [row[1] for row in rows]
        self.files += len(sizes)
        self.bytes += sum(sizes)
        self.disk_bytes += sum(map(on_disk, sizes))
        self._open += rows
        self.seal()

    def seal(self) -> None:
        """Compact the rows that were added since the last batch."""
        if self._open:
            self.batches.append(marshal.dumps(self._open))
            self._open = []

    def __iter__(self) -> Iterator[Row]:
        self.seal()
        return itertools.chain.from_iterable(map(marshal.loads, self.batches))


def groups(rows: Iterable[Row], most_bytes: int, most_files: int) -> Iterator[Rows]:
    """Split rows into consecutive groups within both limits. A larger file is a group by itself."""
    group = Rows()
    for row in rows:
        if group.files and (group.bytes + row[1] > most_bytes or group.files >= most_files):
            yield group
            group = Rows()
        group.append(row)
    if group.files:
        yield group


class Listing:
    """The files of a source that a sync selects, and the means to fetch exactly the listed versions.

    The first few thousand are listed at once. `finish` or `stream` lists the rest. They come from
    `contents` if that is given, and otherwise from the store. With `names`, the rows have the paths that
    the files get on that disk.
    """

    def __init__(
        self,
        storage: Storage,
        source: str,
        options: SyncOptions,
        meter: Meter,
        *,
        unpack: bool = True,
        contents: Contents | None = None,
        names: DiskNames | None = None,
    ) -> None:
        self.storage = storage
        self.source = source
        self.options = options
        self.meter = meter
        self.rows = Rows()
        self.is_share = options.split is not None and options.split[1] > 1
        self.other_shares = Rows()
        self.names = None if names is None or names.is_plain else names
        self.layout = FittedLayout(source, self.names.fit) if self.names else DiskLayout(source)
        self.markers: list[str] = []  # folders that the source lists by name, even if they are empty
        self.pack: Pack | None = None
        self.done = False
        self._stored_at = array.array("d")  # for each row, by the store's clock
        self._hash = hashlib.sha256()
        self._error: BaseException | None = None
        self._cancelled = False
        self._changed = threading.Condition()

        contents = contents or LiveContents(storage, source, options.extract)
        self.name = contents.name  # None for a folder
        self.base = base_of(source, self.name)
        origin = parse(self.base)
        self._closed = ClosedFolders(origin.key) if origin.is_local else None
        # The patterns of a lone archive are about its members.
        self._selection = Selection(SyncOptions() if self.name and options.extract else options)
        objects = contents.objects() if self.name else self._folder(contents, unpack)
        self._steps = self._take(objects)
        for _ in itertools.islice(self._steps, LOOKAHEAD):
            meter.add(files=BATCH)

    @property
    def fingerprint(self) -> str:
        """A digest of the names, sizes and versions that have been listed."""
        return self._hash.hexdigest()[:32]

    def url_of(self, path: str) -> str:
        """Return the URL of the object that becomes this path."""
        return self.base + self.layout.renamed.get(path, path)

    def in_closed_folder(self, path: str) -> bool:
        """Say whether a local source has this file in a folder that only its owner may enter."""
        return self._closed is not None and self._closed.hold(self.layout.renamed.get(path, path))

    def rename(self, name: str) -> None:
        """Give a single file another name at its destination."""
        if self.name and name != self.name:
            self.rows = Rows((name, size, version) for _, size, version in self.rows)
            self.layout.renamed, self.layout.tagged = {name: self.name}, []

    @property
    def last_stored(self) -> float:
        """When the newest object was stored."""
        return max(self._stored_at, default=0.0)

    def stored_since(self, moment: float) -> set[str]:
        """Return the paths whose mode may have changed since `moment`, which a bucket's versions do not show."""
        if self.tells_modes or self.last_stored <= moment:
            return set()
        return {row[0] for row, stored_at in zip(self.rows, self._stored_at) if stored_at > moment}

    @property
    def tells_modes(self) -> bool:
        """Whether each version ends in the marks of the file's mode."""
        return self.pack is not None or parse(self.base).is_local

    def ask_marks(self, path: str) -> str:
        """Ask the bucket for the marks of an object's mode."""
        location = parse(self.url_of(path))
        head = self.storage.bucket(location).head(location.key)
        return marks_for(head.digest.private, head.digest.executable) if head and head.digest else ""

    def finish(self) -> None:
        """List the rest of the source."""
        for _ in self._steps:
            self.meter.add(files=BATCH)

    def stream(self) -> Iterator[list[Row]]:
        """Yield batches of rows, while a thread lists ahead so that the totals are known early."""
        threading.Thread(target=self._list_ahead, name="jobkit-listing", daemon=True).start()
        for number in itertools.count():
            with self._changed:
                while number == len(self.rows.batches) and not self.done and self._error is None:
                    self._changed.wait(0.1)
            if self._error is not None:
                raise self._error
            if number == len(self.rows.batches):
                return
            yield marshal.loads(self.rows.batches[number])

    def fetch(self, row: Row, path: str, work: str | None, on_bytes: Callable[[int], None]) -> None:
        """Download the listed version of one file to any `path`. Unfinished files are kept in `work`."""
        url, listed = self.url_of(row[0]), ObjectInfo(*row, 0)
        self.storage.download_file(
            url, path, on_bytes=on_bytes, work_dir=work, verify=self.options.verify, listed=listed
        )

    def fetch_many(
        self,
        rows: Iterable[Row],
        folder: str,
        work: str | None = None,
        on_bytes: Callable[[int], None] = lambda _: None,
        on_file: Callable[[ObjectInfo], None] = lambda _: None,
    ) -> None:
        """Download files into `folder`. The few whose path is not their key follow the bulk transfer."""
        renamed: list[Row] = []

        def objects() -> Iterator[ObjectInfo]:
            for row in rows:
                if row[0] in self.layout.renamed:
                    renamed.append(row)
                else:
                    yield ObjectInfo(*row, 0)

        def arrived(info: ObjectInfo) -> None:
            if self.in_closed_folder(info.key):
                keep_private(os.path.join(folder, info.key))
            on_file(info)

        def fetch_renamed(row: Row) -> None:
            self.fetch(row, os.path.join(folder, row[0]), work, on_bytes)
            arrived(ObjectInfo(*row, 0))

        plain = objects()
        first = next(plain, None)
        if first is not None:  # an empty transfer would clear away the finished parts of a renamed file
            download_many(
                self.storage,
                self.base,
                itertools.chain([first], plain),
                folder,
                work_dir=work,
                verify=self.options.verify,
                on_bytes=on_bytes,
                on_file=arrived,
            )
        with Pool(8) as pool:
            for row in renamed:
                pool.submit(fetch_renamed, row)

    def fetch_group(self, rows: Rows, folder: str, space: DiskSpace) -> None:
        """Fill a scratch folder with files that are only passing through this machine."""
        disk.remove_tree(folder)
        space.require(rows.disk_bytes, rows.files, f"relaying {self.source}")
        self.fetch_many(rows, folder)

    def fetch_numbered(self, rows: Rows, folder: str, space: DiskSpace) -> dict[str, tuple[str, str]]:
        """Like `fetch_group`, for a disk that cannot hold every name or mode. Return each path's file and marks."""
        disk.remove_tree(folder)
        space.require(rows.disk_bytes, rows.files, f"relaying {self.source}")
        copies = {}

        def fetch(row: Row, file: str) -> None:
            self.fetch(row, file, None, lambda _: None)
            marks = marks_of_mode(os.stat(file).st_mode) if system.HAS_MODES else self.ask_marks(row[0])
            copies[row[0]] = file, marks

        with Pool(16) as pool:
            for number, row in enumerate(rows):
                pool.submit(fetch, row, os.path.join(folder, str(number)))
        return copies

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancelled = True

    def _list_ahead(self) -> None:
        try:
            for _ in self._steps:
                if self._cancelled:
                    return
                with self._changed:
                    self._changed.notify()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._changed.notify()

    def refuse_pointers(self, rows: Iterable[Row]) -> None:
        """Raise if one of these files is a git-lfs pointer. Only those of a pointer's size are read."""
        for path, size, version in rows:
            if size in POINTER_SIZES:
                url = self.url_of(path)
                refuse_pointer(self.storage.read_range(url, 0, size, version), parse(url).address)

    def _folder(self, contents: Contents, unpack: bool) -> Iterator[tuple[str, int, str, float]]:
        objects = contents.objects()
        first = list(itertools.islice(objects, BATCH))
        keys = [info.key for info in first]
        if unpack and INDEX in keys:
            index = b"".join(contents.pack_index(first[keys.index(INDEX)]))
            self.pack = Pack(self.base, index, itertools.chain(first, objects))
            for key in self.pack.other_keys:
                is_data = os.path.basename(key) and not is_litter(key)
                if is_data and self._selection.matches(key):
                    raise UsageError(
                        f"{self.source} is a pack, and {key!r} lies beside it, so it would be missing. "
                        "Move it out of that folder; to stage it too, put it in the source and pack again."
                    )
            return self.pack.objects()
        if unpack and keys and all(map(SHARD.fullmatch, keys)):
            raise StagingError(
                f"{self.source} is an unfinished pack: it has no {INDEX}. Run `jobkit pack` again."
            )
        return itertools.chain(first, objects)

    def _take(self, objects: Iterator[tuple[str, int, str, float]]) -> Iterator[None]:
        selection, add_file, note_time = self._selection, self.layout.add_file, self._stored_at.append
        seen = 0
        while True:
            batch = list(itertools.islice(objects, BATCH))
            rows, lines = [], []
            for key, size, version, stored_at in batch:
                if key.endswith("/"):
                    self._add_marker(key, size)
                    continue
                if version == BROKEN_LINK:
                    if selection.matches(key) and not self.options.allow_placeholders:
                        raise broken_link(parse(self.base).key + key)
                    continue
                seen += 1
                if selection.is_everything or selection.takes(key):
                    rows.append((add_file(key), size, version))
                    lines.append(f"{key}\0{size}\0{version}\0")
                    note_time(stored_at)
                    continue
                path = self.names.fit(key) if self.names else key  # a file has one name under any pattern
                if self.is_share and selection.matches(key):
                    self.other_shares.append((path, size, version))
            self.rows.extend(rows)
            self._hash.update("".join(lines).encode("utf-8", "surrogatepass"))
            if len(batch) < BATCH:
                break
            yield
        if not seen:
            raise _nothing_at(self.storage, self.source)
        if not self.rows.files:
            raise UsageError(
                f"None of the {seen:,} files in {self.source} is left by: {self.options.describe()}."
            )
        if not self.layout.is_plain:
            self.layout.check_renamed(path for path, _, _ in self.rows)
        self.done = True

    def _add_marker(self, key: str, size: int) -> None:
        if size:
            raise StagingError(
                f"{self.source} holds {key!r}, which has content but a folder's name. Rename it."
            )
        if self._selection.matches(key):
            path = self.layout.add_folder(key)
            if path:
                self.markers.append(path)


def _nothing_at(storage: Storage, source: str) -> UsageError:
    location = parse(source)
    root = "" if location.is_local else f"{location.scheme}://{location.bucket}/"
    if location.is_local and location.path.is_symlink() and not location.path.exists():
        return broken_link(str(location.path))
    if location.is_local and location.path.is_dir():
        return UsageError(f"{source} is a folder with no files. Check the path.")
    key = location.key.rstrip("/")
    with suppress(StorageError):
        while key:
            key, _, name = key.rpartition("/")
            parent = root + key + "/" if key or not root else root
            names = _names_in(storage, parent)
            if name in names or (not names and not key):
                break
            if names:
                starting = [other for other in names if other.lower().startswith(name.lower())]
                near = f" Did you mean '{starting[0]}'?" if starting else did_you_mean(name, names)
                shown = list(dict.fromkeys(starting + names))[:NEAR_NAMES]
                more = ", ..." if len(names) > len(shown) else ""
                return UsageError(
                    f"There is nothing at {source}.{near} {parent} holds: {', '.join(shown)}{more}"
                )
    return UsageError(f"There is nothing at {source}.")


def _names_in(storage: Storage, folder: str) -> list[str]:
    location = parse(folder)
    if not location.is_local:
        folders, objects = storage.list_folder(folder)
        return [*folders, *(info.key for info in objects)]
    try:
        return sorted(path.name for path in location.path.iterdir())
    except OSError:
        return []

"""Moving many files at once. Callbacks come from any thread, but never two at a time."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, Iterable, Iterator

from jobkit.errors import ChangedError, NotFoundError, StorageError
from jobkit.storage import disk, download, upload
from jobkit.storage.api import PathLike, Storage, one_at_a_time
from jobkit.storage.faults import disk_error, disk_errors
from jobkit.storage.location import Location, parse
from jobkit.storage.pool import Pool, cores, map_in_threads
from jobkit.storage.privacy import ClosedFolders
from jobkit.storage.relay import Extent, groups
from jobkit.storage.store import ObjectInfo, Stored
from jobkit.storage.workers import Workers

_SMALL_THREADS = 32  # in each process
_LOCAL_THREADS = 4
_GROUP_THREADS = 8
_THREADS_IN_A_GROUP = _SMALL_THREADS // _GROUP_THREADS
_LARGE_FILES = 2  # each has its own threads for its parts
_SMALL_UPLOAD = 1 << 20


def download_many(
    storage: Storage,
    source_url: str,
    objects: Iterable[ObjectInfo],
    dest_dir: PathLike,
    *,
    work_dir: PathLike | None = None,
    verify: bool = False,
    on_bytes: Callable[[int], None] | None = None,
    on_file: Callable[[ObjectInfo], None] | None = None,
) -> None:
    """Fetch `objects`, whose keys are relative to `source_url`, while they are still being listed.

    `on_file` is called once a file is in place. Unfinished files are kept in `work_dir`, which no other
    transfer may be using, and large ones are resumed from there.
    """
    source = parse(source_url)
    folders = _Folders(os.path.abspath(dest_dir))
    work = os.path.abspath(work_dir) if work_dir else None
    report_bytes, report_file = one_at_a_time(on_bytes, on_file)
    shared = (source, folders.root, work, verify)

    def small_done(info: ObjectInfo, _: None) -> None:
        report_bytes(info.size)
        report_file(info)

    def group_done(group: list[ObjectInfo], _: None) -> None:
        for info in group:
            small_done(info, None)

    def fetch_large(info: ObjectInfo) -> None:
        _download(storage, shared, info).run(report_bytes)
        report_file(info)

    if work:
        _clear(work, disk.TEMPORARY_PREFIX)
    threads = _LOCAL_THREADS if source.is_local else _SMALL_THREADS
    joins_in = cores() <= 2  # with more children, this process is busy enough feeding them
    small = (
        Workers(storage, _fetch_group, shared, group_done, threads=_GROUP_THREADS, batch=1, warm_up=64)
        if storage.relay
        else Workers(storage, _fetch_small, shared, small_done, threads=threads, joins_in=joins_in)
    )
    with _together(small) as submit_large:

        def small_objects() -> Iterator[ObjectInfo]:
            for info in objects:
                folders.prepare(info, source)
                if info.size > download.SMALL:
                    submit_large(fetch_large, info)
                elif not info.key.endswith("/"):
                    yield info

        for task in groups(small_objects()) if storage.relay else small_objects():
            small.submit(task)
    if work:
        _clear(work, download.PARTIAL_PREFIX)  # of objects that have since left the source


def upload_many(
    storage: Storage,
    source_dir: PathLike,
    keys: Iterable[str],
    dest_url: str,
    *,
    on_bytes: Callable[[int], None] | None = None,
    on_file: Callable[[str, Stored], None] | None = None,
) -> None:
    """Upload the files whose paths relative to `source_dir` are `keys`."""
    dest, root = parse(dest_url), os.path.join(os.path.abspath(source_dir), "")
    report_bytes, report_file = one_at_a_time(on_bytes, on_file)

    def small_done(key: str, stored: Stored) -> None:
        report_bytes(stored.size)
        report_file(key, stored)

    shared = dest, root, ClosedFolders(root)

    def send(key: str) -> None:
        report_file(key, _send(storage, shared, key, report_bytes))

    small = Workers(storage, _send, shared, small_done, threads=_SMALL_THREADS, warm_up=1000)
    # A file of one part is held in memory whole, so fewer of the bigger ones are in flight.
    with _together(small) as submit_large, Pool(8) as medium:
        for key in keys:
            size = _size(root + key)
            if size <= _SMALL_UPLOAD:
                small.submit(key)
            else:
                (medium.submit if size <= upload.PART else submit_large)(send, key)


def same_content(storage: Storage, path: PathLike, url: str, version: str | None = None) -> bool:
    """Say whether a file and an object hold the same bytes. With `version`, the object must still be that."""
    location, path = parse(url), os.fspath(path)
    if not os.path.isfile(path):
        return False
    bucket = storage.bucket(location)
    head = bucket.head(location.key)
    if head is None or version not in (None, head.info.version):
        return False
    try:
        return download.matches(bucket, location.key, head, path)
    except (FileNotFoundError, NotFoundError, ChangedError):
        return False
    except OSError as error:
        raise disk_error("read", path, error) from error


def has_content(storage: Storage, path: str, url: str, version: str, *, thorough: bool = True) -> bool:
    """Like `same_content`, but with no request where the object's listed `version` is the file's MD5.

    Unless `thorough`, a version that looks like another MD5 counts as a no.
    """
    if disk.MAYBE_MD5.fullmatch(version):
        with open(path, "rb", buffering=0) as file:
            if disk.has_md5(file.fileno(), os.fstat(file.fileno()).st_size, version):
                return True
        if not thorough:
            return False
    return same_content(storage, path, url, version)


class _Folders:
    """Makes the folder of each key, and refuses a key that would land outside the root."""

    def __init__(self, root: str) -> None:
        self.root = os.path.join(root, "")
        self._real_root = os.path.join(os.path.realpath(root), "")
        self._made: set[str] = set()
        self._make("")

    def prepare(self, info: ObjectInfo, source: Location) -> None:
        folder, slash, name = info.key.rpartition("/")
        folder += slash
        if folder in self._made and name not in ("", ".", "..") and "\0" not in name:
            return
        parts = folder.split("/")[:-1] + ([name] if name or info.size or not folder else [])
        url = Location(source.scheme, source.bucket, source.prefix + info.key).url
        if "\0" in info.key or any(part in ("", ".", "..") for part in parts):
            raise StorageError(f"{url!r} cannot be a file in {self.root}. Rename or exclude the object.")
        if not os.path.join(os.path.realpath(self.root + folder), "").startswith(self._real_root):
            raise StorageError(
                f"{url} would be written outside {self.root}, through a link in {folder}. "
                "Remove the link, or choose another folder."
            )
        self._make(folder)

    def _make(self, folder: str) -> None:
        with disk_errors("create the folder", self.root + folder):
            os.makedirs(self.root + folder, exist_ok=True)
        self._made.add(folder)


@contextlib.contextmanager
def _together(small: Workers) -> Iterator[Callable[..., None]]:
    """Run large files beside the small ones; a failure among either stops both."""

    def run(function: Callable[[object], None], task: object) -> None:
        try:
            function(task)
        except BaseException as error:
            small.cancel(error)
            raise

    with Pool(_LARGE_FILES) as large, small:
        yield lambda function, task: large.submit(run, function, task)


def _download(storage: Storage, shared: Any, info: ObjectInfo) -> download.Download:
    source, root, work, verify = shared
    return download.Download(
        storage.bucket(source), source.prefix + info.key, info, root + info.key, work, verify
    )


def _fetch_small(storage: Storage, shared: Any, info: ObjectInfo) -> None:
    _download(storage, shared, info).run_small()


def _fetch_group(storage: Storage, shared: Any, group: list[ObjectInfo]) -> None:
    """Fetch small objects through the relay, as one piece if that works."""
    downloads = [_download(storage, shared, info) for info in group]
    piece = [Extent(one.url, one.info.version, 0, one.info.size) for one in downloads if one.info.size]
    fetched = storage.relay.fetch(piece) if storage.relay and piece[1:] else None
    if fetched is None:
        map_in_threads(download.Download.run_small, downloads, _THREADS_IN_A_GROUP)
        return
    contents = iter(fetched)
    for one in downloads:
        one._replace(fetched=next(contents) if one.info.size else None).run_small()


def _send(
    storage: Storage,
    shared: tuple[Location, str, ClosedFolders],
    key: str,
    on_bytes: Callable[[int], None] | None = None,
) -> Stored:
    dest, root, closed = shared
    return upload.send_file(
        storage.bucket(dest),
        root + key,
        dest.prefix + key,
        _ignore,
        on_bytes or _ignore,
        private=closed.hold(key) or None,
    )


def _clear(work: str, prefix: str) -> None:
    with disk_errors("create the folder", work):
        os.makedirs(work, exist_ok=True)
        names = os.listdir(work)
    for name in names:
        if name.startswith(prefix):
            disk.discard(os.path.join(work, name))


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0  # opening it will say what is wrong


def _ignore(*_: object) -> None:
    pass

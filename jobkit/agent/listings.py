"""Lists each input of a run or a sweep once, and gives that listing to every node in every attempt."""

from __future__ import annotations

import base64
import itertools
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from jobkit.agent.context import AttemptContext
from jobkit.agent.modelarts.download_checks import FOR_PODS, version_like
from jobkit.agent.sharing import can_share, read_together
from jobkit.errors import ChangedError, NotFoundError, StagingError
from jobkit.model.resolved_job import Input
from jobkit.runstore.agreement import fetch_agreed
from jobkit.staging.contents import Contents, LiveContents, SavedContents, base_of, save, single_file
from jobkit.staging.listing import require_source
from jobkit.storage import disk
from jobkit.storage.api import Storage
from jobkit.storage.location import parse
from jobkit.storage.progress import Meter
from jobkit.storage.store import ObjectInfo

_MESSAGE_BYTES = 1 << 20

# Platform folders that this agent has checked. After a restart in place they hold the run's own writes.
_checked: set[str] = set()


def agree_on_listing(context: AttemptContext, name: str, provided: Input | None) -> SavedContents:
    """Return the run's listing of an input. Node 0 makes and stores it, if no earlier attempt has."""
    url, path = context.run.listing(name), context.workspace.control / f"listing-{name}.jsonl.gz"
    if context.node == 0:
        context.interruptibly(lambda: _fetch_or_make(context, name, provided, path))
    if not context.platform.shares_bucket():
        _hand_round(context, name, path)
    else:
        context.gather(f"listed {name}", None)
        _fetch_on_other_nodes(context, name, path)
    return SavedContents(path, url)


def match_to_listing(context: AttemptContext, name: str, folder: str, listed: Contents) -> None:
    """Make the platform's own download of an input equal to the listing, or raise for what cannot be."""
    if folder not in _checked:
        _match(context, name, folder, listed)
        _checked.add(folder)


@contextmanager
def explaining_changes(context: AttemptContext, name: str) -> Iterator[None]:
    """Tell the user what to do about an input that differs from its listing."""
    try:
        yield
    except (ChangedError, NotFoundError) as error:
        what = str(error).partition(" while it was being copied")[0].rstrip(".")
        whose, advice = "run", f"jobkit resume {context.run.id} --refresh-inputs"
        if context.run.shares_inputs_with:
            whose, advice = "sweep", f"{advice}. To compare all trials on it, start the sweep anew."
        raise StagingError(
            f"Input '{name}' is no longer what the {whose} began with, and this node has no copy of that: {what}. "
            f"To go on with today's data, run: {advice}"
        ) from error


def _match(context: AttemptContext, name: str, folder: str, listed: Contents) -> None:
    found = LiveContents(context.storage, folder)
    root = parse(base_of(folder, found.name)).key
    source = base_of(context.run.job.inputs[name].source, listed.name)
    meter = Meter(name, context.show)
    meter.begin("verifying")
    keys = set()
    for key, size, version, _ in listed.objects():
        keys.add(key)
        if not key.endswith("/"):
            if not os.path.isfile(root + key):
                raise ChangedError(f"{source}{key} is gone.")
            if _by_content(root, key, meter, version)[1:3] != (size, version):
                raise ChangedError(f"{source}{key} has changed.")
    for key in [info.key for info in found.objects() if info.key not in keys and not info.key.endswith("/")]:
        os.unlink(root + key)
        parent = os.path.dirname(key)
        while parent and parent + "/" not in keys and not os.listdir(root + parent):
            os.rmdir(root + parent)
            parent = os.path.dirname(parent)


def _fetch_or_make(context: AttemptContext, name: str, provided: Input | None, path: Path) -> None:
    storage, url, item = context.storage, context.run.listing(name), context.run.job.inputs[name]
    stored = storage.stat(url)
    if stored:
        storage.download_file(url, path, listed=stored)
        return
    if provided:
        kind = "downloaded"
    else:  # moxing has versions of its own, and the parts of an archive are listed only for extracting
        kind = "moxing" if storage.settings.chosen_driver() == "moxing" else "stored"
        kind += "-parts" if item.extract and single_file(storage, item.source) else ""
    shared = context.run.sweep_listing(item.source, kind) if context.platform.shares_bucket() else None
    is_own = True
    if shared:
        is_own = fetch_agreed(storage, shared, path, lambda: _make(context, name, provided, path))
    else:
        _make(context, name, provided, path)
    storage.upload_file(path, url, before_publish=context.require_current)
    if provided and is_own:
        _checked.add(provided.source)


def _match_to_sweep(context: AttemptContext, name: str, folder: str) -> None:
    """Match a download to the listing that the client made for all of a sweep's pods, if it brought one."""
    url = context.run.sweep_listing(context.run.job.inputs[name].source, FOR_PODS)
    path = context.platform.boot_folder / url.rpartition("/")[2] if url else None
    if url and path and path.exists():
        with explaining_changes(context, name):
            _match(context, name, folder, SavedContents(path, url))


def _make(context: AttemptContext, name: str, provided: Input | None, path: Path) -> None:
    storage, url, item = context.storage, context.run.listing(name), context.run.job.inputs[name]
    if provided:
        _match_to_sweep(context, name, provided.source)
    meter = Meter(name, context.show)
    meter.begin("listing")
    contents = (
        _Downloaded(context, provided.source, meter)
        if provided
        else LiveContents(storage, item.source, item.extract)
    )
    save(contents, path, lambda number: meter.add(files=number))
    if not any(info.size or not info.key.endswith("/") for info in SavedContents(path, url).objects()):
        require_source(storage, (provided or item).source)  # an empty listing is not worth keeping


def _fetch_on_other_nodes(context: AttemptContext, name: str, path: Path) -> None:
    """The listing of many small files could outweigh them, if each node read it from the bucket."""
    url = context.run.listing(name)

    def fetch(storage: Storage) -> None:
        if context.node:
            storage.download_file(url, path)

    if can_share(context, url):
        read_together(context, f"listing {name}", [url], fetch)
    else:
        context.interruptibly(lambda: fetch(context.storage))


def _hand_round(context: AttemptContext, name: str, path: Path) -> None:
    """Send node 0's file to the other nodes, which cannot read what it writes to the bucket."""
    with open(path, "wb" if context.node else "rb") as file:
        for number in itertools.count() if context.peers.nodes > 1 else ():
            own = None if context.node else base64.b64encode(file.read(_MESSAGE_BYTES)).decode()
            piece = context.gather(f"listed {name} {number}", own)[0]
            if not piece:
                return
            if context.node:
                file.write(base64.b64decode(piece))


class _Downloaded(LiveContents):
    """The platform's download of an input. It has lost the objects' versions, so checksums stand for them."""

    def __init__(self, context: AttemptContext, path: str, meter: Meter) -> None:
        super().__init__(context.storage, path)
        self._root, self._meter = parse(base_of(path, self.name)).key, meter

    def objects(self) -> Iterator[ObjectInfo]:
        for info in super().objects():
            yield info if info.key.endswith("/") else _by_content(self._root, info.key, self._meter)

    def pack_index(self, listed: ObjectInfo) -> Iterator[bytes]:
        return iter(())  # the download holds it, and its checksum is listed


def _by_content(root: str, key: str, meter: Meter, like: str = "crc32:") -> ObjectInfo:
    with open(root + key, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if like.startswith("crc32:"):
            version = f"crc32:{disk.crc32_of(file.fileno(), 0, size)}"
        else:
            version = version_like(like, file.fileno(), size)
    meter.add(size)
    return ObjectInfo(key, size, version, 0)

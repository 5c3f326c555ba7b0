"""Lets all nodes read the same objects together, so that the bucket serves each byte once."""

from __future__ import annotations

import array
import base64
import bisect
import os
import shutil
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Mapping, Sequence, TypeVar

from jobkit.agent.context import AttemptContext
from jobkit.errors import CorruptError, NotFoundError, StorageError
from jobkit.model.manifest import Manifest
from jobkit.model.run import PEER_KEY_VARIABLE
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.storage.api import Storage
from jobkit.storage.faults import disk_errors
from jobkit.storage.location import parse
from jobkit.storage.relay import Extent, Fetched

if TYPE_CHECKING:
    from jobkit.agent.peers.asking import PeerRelay

T = TypeVar("T")
Held = Mapping[str, Callable[[Extent], Fetched]]  # by URL, how to read what lies on this node's disk

_LEAST_ROOM, _MOST_ROOM = 64 << 20, 1 << 30


def can_share(context: AttemptContext, url: str) -> bool:
    """Whether the nodes read this source together. A folder is left to its file system."""
    return context.peers.nodes > 1 and context.platform.shares_bucket() and not parse(url).is_local


def read_together(
    context: AttemptContext,
    tag: str,
    urls: Iterable[str],
    work: Callable[[Storage], T],
    held: Held | None = None,
    overlaps: bool = False,
) -> T:
    """Call `work` with a storage whose reads of `urls` go through the nodes. Every node must take part."""
    with _serving(context, tag, urls, held or {}, overlaps) as relay:
        storage = context.storage.through(relay)
        try:
            with suppress(CorruptError):  # only the bucket's own bytes can show that an object is damaged
                return context.interruptibly(lambda: work(storage))
            return context.interruptibly(lambda: work(context.storage))
        except (CorruptError, NotFoundError) as error:
            problem = error  # the attempt may go on without this object, so this node serves to the end
    raise problem


def read_checkpoint_together(
    context: AttemptContext,
    tag: str,
    store: CheckpointStore,
    manifest: Manifest,
    work: Callable[[Storage], T],
    on_disk: Mapping[str, Path] | None = None,
) -> T:
    """Like `read_together`, for a save's files. `on_disk` has those that this node holds, by their digests."""
    if not can_share(context, store.url):
        return context.interruptibly(lambda: work(context.storage))
    digests, paths = {store.file_url(file): file.sha256 for file in manifest.objects}, on_disk or {}

    def read(extent: Extent) -> Fetched:
        location, path = parse(extent.url), paths[digests[extent.url]]
        head = context.storage.bucket(location).head(location.key)  # it has the execute bit
        if head is None:
            raise NotFoundError(f"{extent.url} does not exist.")
        with disk_errors("read", str(path)), open(path, "rb") as file:
            file.seek(extent.start)
            return Fetched(file.read(extent.length), path.stat().st_size, head.digest)

    return read_together(context, tag, digests, work, {url: read for url in digests if digests[url] in paths})


@contextmanager
def _serving(
    context: AttemptContext, tag: str, urls: Iterable[str], held: Held, overlaps: bool
) -> Iterator[PeerRelay | None]:
    """Serve this node's share until every node has what it needs."""
    from jobkit.agent.peers.asking import PeerRelay
    from jobkit.agent.peers.serving import PieceServer, Shelf

    is_listed = context.interruptibly(lambda: _Listed(urls))
    key = base64.b64decode(os.environ.get(PEER_KEY_VARIABLE, "")).decode()
    with ExitStack() as stack:
        try:
            if not key:
                raise OSError(f"the platform did not pass {PEER_KEY_VARIABLE} to it")
            server = stack.enter_context(closing(PieceServer(key, context.peers.own_address())))
        except OSError as error:
            context.notify(f"Node {context.node} cannot serve the others ({error}), so all read the bucket.")
            server = None
        offers = context.gather(f"serving {tag}", server and {"address": server.address, "held": list(held)})
        if server is None or not all(offers.values()):
            yield None
            return
        addresses = [tuple(offers[node]["address"]) for node in sorted(offers)]
        relay = PeerRelay(key, addresses, context.node, context.storage, overlaps, context.notify)
        stack.callback(relay.close)
        origin = _Origin(context, relay, held, {node: offer["held"] for node, offer in offers.items()})
        room = min(max(shutil.disk_usage(context.workspace.control).free // 50, _LEAST_ROOM), _MOST_ROOM)
        shelf = Shelf(context.workspace.control / "pieces", room, origin)
        stack.callback(shelf.clear)
        server.serve(shelf, is_listed)
        yield relay
        context.gather(f"served {tag}", None)


class _Listed:
    """Tells whether an object is listed, in 8 bytes for each. Python's hashes differ from process to process."""

    def __init__(self, urls: Iterable[str]) -> None:
        self._hashes = array.array("q", sorted(map(hash, urls)))

    def __call__(self, extent: Extent) -> bool:
        wanted = hash(extent.url)
        place = bisect.bisect_left(self._hashes, wanted)
        return place < len(self._hashes) and self._hashes[place] == wanted


class _Origin:
    """Where the home of a piece gets it: from its own disk, then another node's, then the bucket."""

    def __init__(
        self, context: AttemptContext, relay: PeerRelay, held: Held, holdings: Mapping[int, Sequence[str]]
    ) -> None:
        self._node, self._relay, self._held = context.node, relay, held
        self._holders: dict[str, list[int]] = {}
        for node, urls in sorted(holdings.items()):
            for url in urls:
                self._holders.setdefault(url, []).append(node)

    def __call__(self, piece: Sequence[Extent]) -> tuple[list[Fetched], bool]:
        if all(extent.url in self._held for extent in piece):
            return [self._held[extent.url](extent) for extent in piece], False
        holders = self._holders.get(piece[0].url) if len(piece) == 1 else None
        fetched = holders and self._relay.ask(holders[self._node % len(holders)], piece)
        if fetched:
            return fetched, False
        if "://" not in piece[0].url:  # a cached copy, which the bucket does not have
            raise StorageError(f"No node gives {piece[0].url}.")
        return self._relay.from_bucket(piece), True

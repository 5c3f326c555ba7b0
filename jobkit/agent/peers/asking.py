"""Asks other nodes for pieces, and leaves to the bucket what they do not give.

Each piece has a home: the one node that fetches it for all. Worker processes import this module.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import socket
import ssl
import threading
import time
import weakref
import zlib
from contextlib import suppress
from typing import Any, Callable, Sequence, Tuple

from jobkit.agent.peers import link
from jobkit.agent.peers.experience import BUCKET, GRACE_SECONDS, Experience
from jobkit.storage.api import Storage
from jobkit.storage.digest import Digest
from jobkit.storage.pool import map_in_threads
from jobkit.storage.relay import PIECE, Extent, Fetched, Relay

Address = Tuple[str, int]

_LONGEST_SILENCE_SECONDS = 20.0
_IDLE_CONNECTIONS = 32
_FILES_AT_ONCE = 4


class PeerRelay(Relay):
    """The nodes of a run as a source of pieces. `storage` is the plain way to the bucket."""

    def __init__(
        self,
        key: str,
        addresses: Sequence[Address],
        node: int,
        storage: Storage,
        overlaps: bool = False,
        on_notice: Callable[[str], None] = lambda _: None,
    ) -> None:
        super().__init__(storage.read_extent)
        self.overlaps = overlaps
        self._key, self._addresses, self._node, self._storage = key, addresses, node, storage
        self._on_notice = on_notice
        self._settings = link.tls_settings(key, is_server=False)
        self._experience = Experience(node)
        self._lock = threading.Lock()
        self._idle: list[tuple[int, ssl.SSLSocket]] = []
        self._spare_memory: list[mmap.mmap] = []
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        storage = self._storage.settings, self._storage.patience
        return _in_worker, (self._key, self._addresses, self._node, storage, self.overlaps)

    def fetch(self, piece: Sequence[Extent]) -> list[Fetched] | None:
        if self._experience.has_lost_the_network():
            return None
        if not self._experience.prefers_bucket():
            return self.ask(self.home_of(piece), piece)
        began = time.monotonic()
        with self._experience.waiting_for(BUCKET):
            fetched = self.from_bucket(piece)
            self._experience.note_direct(time.monotonic() - began, sum(len(one.data) for one in fetched))
        return fetched

    def from_bucket(self, piece: Sequence[Extent]) -> list[Fetched]:
        """Read a piece from the bucket."""
        return map_in_threads(self._storage.read_extent, piece, _FILES_AT_ONCE)

    def home_of(self, piece: Sequence[Extent]) -> int:
        """Return the node that fetches this piece. The pieces of a large object go round in turn."""
        url, _, start, _ = piece[0]
        return (zlib.crc32(url.encode("utf-8", "surrogatepass")) + start // PIECE) % len(self._addresses)

    def ask(self, node: int, piece: Sequence[Extent]) -> list[Fetched] | None:
        """Get a piece from this node. Return None if it refuses or fails, or has failed lately."""
        if self._closed or self._experience.shuns(node):
            return None
        connection = None
        try:
            with self._experience.waiting_for(node):
                connection = self._connect(node)
                fetched = self._exchange(connection, node, piece)
        except (OSError, ValueError) as error:
            if connection:
                connection.close()
            if self._experience.note_failure(node) and not self._closed:
                self._on_notice(
                    f"Node {self._node} could not get a piece from node {node} ({error}), "
                    "so it reads that node's share from the bucket."
                )
            return None
        self._keep(node, connection)
        return fetched

    def close(self) -> None:
        """Hang up, and ask no more."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop()[1].close()
            self._spare_memory.clear()

    def _exchange(
        self, connection: ssl.SSLSocket, node: int, piece: Sequence[Extent]
    ) -> list[Fetched] | None:
        began = time.monotonic()
        watch = functools.partial(self._watch, node, began)
        connection.settimeout(_LONGEST_SILENCE_SECONDS)
        connection.sendall(link.frame(piece))
        connection.settimeout(link.BEAT_SECONDS)
        sign = link.BEAT
        while sign == link.BEAT:
            sign = bytes(link.receive(connection, 1, watch))
        if sign == link.REFUSAL:
            return None
        head = link.receive_frame(connection, watch)
        lengths = [max(0, min(one.length, size - one.start)) for one, size in zip(piece, head["sizes"])]
        data = self._lend_memory()[: sum(lengths)]
        link.fill(connection, data, watch)
        if len(lengths) != len(piece) or zlib.crc32(data) != head["crc32"]:
            raise ValueError("its checksum is wrong")
        seconds = time.monotonic() - began
        self._experience.note_piece(node, seconds)
        if head["bucket_seconds"] is not None:
            self._experience.compare(seconds, head["waited"], head["bucket_seconds"], len(data))
        fetched = []
        for length, size, digest in zip(lengths, head["sizes"], head["digests"]):
            fetched.append(Fetched(data[:length], size, digest and Digest(*digest)))
            data = data[length:]
        return fetched

    def _lend_memory(self) -> memoryview:
        """Return room for a piece, which is used again once no view of it is left. Fresh pages cost as much as TLS."""
        with self._lock:
            spare = self._spare_memory
            memory = spare.pop() if spare else mmap.mmap(-1, PIECE, mmap.MAP_PRIVATE)
        loan = (ctypes.c_char * PIECE).from_buffer(memory)
        weakref.finalize(loan, spare.append, memory)
        return memoryview(loan).cast("B")

    def _watch(self, node: int, began: float, step: Callable[[], Any]) -> Any:
        """Wait for one step of an exchange. Time counts against a node only where the others are quicker."""
        heard = now = time.monotonic()
        while now - began < GRACE_SECONDS or now - began < self._experience.patience_with(node):
            with suppress(socket.timeout):
                return step()
            now = time.monotonic()
            if now - heard > _LONGEST_SILENCE_SECONDS:
                break
        raise TimeoutError("it is silent or too slow")

    def _connect(self, node: int) -> ssl.SSLSocket:
        with self._lock:
            for place, (other, _) in enumerate(self._idle):
                if other == node:
                    return self._idle.pop(place)[1]
        with socket.create_connection(self._addresses[node], GRACE_SECONDS) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = self._settings.wrap_socket(plain, do_handshake_on_connect=False)
        try:
            connection.settimeout(link.BEAT_SECONDS)
            self._watch(node, time.monotonic(), connection.do_handshake)
        except OSError:
            connection.close()
            raise
        return connection

    def _keep(self, node: int, connection: ssl.SSLSocket) -> None:
        with self._lock:
            self._idle.append((node, connection))
            if self._closed or len(self._idle) > _IDLE_CONNECTIONS:
                self._idle.pop(0)[1].close()


def _in_worker(key: str, addresses: Sequence[Address], node: int, storage: Any, overlaps: bool) -> PeerRelay:
    return PeerRelay(key, addresses, node, Storage(storage[0], patience=storage[1]), overlaps)

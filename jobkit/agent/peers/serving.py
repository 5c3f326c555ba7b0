"""Serves pieces to the nodes of the run. Each is fetched once, and kept on disk for those that ask later."""

from __future__ import annotations

import collections
import itertools
import socket
import ssl
import threading
import time
import zlib
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterator, List, NamedTuple, Sequence, Tuple

from jobkit import system
from jobkit.agent.peers import link
from jobkit.errors import JobkitError
from jobkit.storage.disk import discard, remove_tree
from jobkit.storage.relay import GROUP_FILES, PIECE, Extent, Fetched

# It gives a piece's content and whether that came from the bucket, or raises a JobkitError.
Origin = Callable[[Sequence[Extent]], Tuple[List[Fetched], bool]]

_HANDSHAKE_SECONDS = 30.0
_CHUNK = 256 << 10


class _Kept(NamedTuple):
    path: str
    size: int
    head: dict[str, Any]


class Shelf:
    """The pieces that this node has fetched. Beyond `room` bytes, the oldest go."""

    def __init__(self, folder: Path, room: int, origin: Origin) -> None:
        self._folder, self._room, self._origin = folder, room, origin
        self._lock = threading.Lock()
        self._pieces: dict[tuple[Extent, ...], Future[_Kept]] = {}
        self._ages: collections.deque[tuple[tuple[Extent, ...], _Kept]] = collections.deque()
        self._names = itertools.count()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def order(self, piece: tuple[Extent, ...]) -> Future[_Kept]:
        """Begin to fetch a piece, unless it is here or on its way."""
        with self._lock:
            if piece not in self._pieces:
                future: Future[_Kept] = Future()
                threading.Thread(target=self._stock, args=(piece, future), daemon=True).start()
                self._pieces[piece] = future
            return self._pieces[piece]

    def clear(self) -> None:
        """Remove all pieces."""
        with suppress(OSError):  # one that was still on its way goes with the attempt's folder
            remove_tree(self._folder)

    def _stock(self, piece: tuple[Extent, ...], future: Future[_Kept]) -> None:
        try:
            kept = self._fetch(piece)
        except Exception as error:
            with self._lock:
                del self._pieces[piece]
            future.set_exception(error)
            return
        with self._lock:
            self._room -= kept.size
            while self._room < 0 and self._ages:
                oldest, old = self._ages.popleft()
                del self._pieces[oldest]
                discard(old.path)
                self._room += old.size
            self._ages.append((piece, kept))
        future.set_result(kept)

    def _fetch(self, piece: tuple[Extent, ...]) -> _Kept:
        began, crc = time.monotonic(), 0
        contents, is_from_bucket = self._origin(piece)
        seconds = time.monotonic() - began
        path = str(self._folder / str(next(self._names)))
        with open(path, "wb") as file:
            for content in contents:
                crc = zlib.crc32(content.data, crc)
                file.write(content.data)
        head = {
            "sizes": [content.size for content in contents],
            "digests": [content.digest for content in contents],
            "crc32": crc,
            "bucket_seconds": seconds if is_from_bucket else None,
        }
        # Each extent is charged for its place in memory too.
        return _Kept(path, sum(len(content.data) + (16 << 10) for content in contents), head)


class PieceServer:
    """Listens at `host` for nodes that hold the run's key. It answers once `serve` has been called."""

    def __init__(self, key: str, host: str) -> None:
        self._settings = link.tls_settings(key, is_server=True)
        self._listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._listener.bind((host, 0))
        self._listener.listen(1024)
        self.address: tuple[str, int] = (host, self._listener.getsockname()[1])
        self._connections: set[socket.socket] = set()
        self._closed = False

    def serve(self, shelf: Shelf, is_listed: Callable[[Extent], bool]) -> None:
        """Answer requests in the background, for pieces whose extents are all listed."""
        self._shelf, self._is_listed = shelf, is_listed
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Stop listening, and hang up on everyone."""
        self._closed = True
        for connection in [self._listener, *self._connections.copy()]:
            with suppress(OSError):  # beneath TLS, which another thread is using
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                threading.Thread(target=self._attend, args=(self._listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads: the bucket serves that reader
                time.sleep(0.05)

    def _attend(self, plain: socket.socket) -> None:
        with suppress(OSError, ValueError, TypeError, RuntimeError), plain:
            plain.settimeout(_HANDSHAKE_SECONDS)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._settings.wrap_socket(plain, server_side=True) as connection:
                connection.settimeout(None)  # `close` ends every wait
                self._connections.add(connection)
                try:
                    while not self._closed:
                        self._answer(
                            connection, tuple(Extent(*one) for one in link.receive_frame(connection))
                        )
                finally:
                    self._connections.discard(connection)

    def _answer(self, connection: ssl.SSLSocket, piece: tuple[Extent, ...]) -> None:
        if not (_is_piece(piece) and all(map(self._is_listed, piece))):
            connection.sendall(link.REFUSAL)
            return
        began, future = time.monotonic(), self._shelf.order(piece)
        while not wait([future], link.BEAT_SECONDS).done:
            connection.sendall(link.BEAT)
        try:
            kept = future.result()
        except JobkitError:  # the reader asks the bucket, and hears the reason there
            connection.sendall(link.REFUSAL)
            return
        with open(kept.path, "rb", buffering=0) as file, _in_full_packets(connection):
            connection.sendall(link.ANSWER + link.frame({**kept.head, "waited": time.monotonic() - began}))
            for chunk in iter(lambda: file.read(_CHUNK), b""):
                connection.sendall(chunk)


@contextmanager
def _in_full_packets(connection: socket.socket) -> Iterator[None]:
    """TLS writes 16 KB at a time, and each write would wake the reader."""
    if system.LINUX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    yield
    if system.LINUX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)


def _is_piece(piece: Sequence[Extent]) -> bool:
    in_order = all(extent.start >= 0 and extent.length > 0 for extent in piece)
    return in_order and 0 < len(piece) <= GROUP_FILES and sum(extent.length for extent in piece) <= PIECE

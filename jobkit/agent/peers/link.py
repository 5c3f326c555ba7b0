"""The TLS connections over which nodes pass pieces, and the key with which both ends prove their run.

A request is one frame of JSON: the piece's extents. The answer is a `BEAT` for each moment that the node is
still fetching, then `ANSWER`, a frame that describes the bytes, and the bytes.
"""

from __future__ import annotations

import functools
import json
import ssl
import struct
import tempfile
import time
from typing import Any, Callable

Watch = Callable[[Callable[[], Any]], Any]  # carries out one read, and may give up on it

BEAT, ANSWER, REFUSAL = b".", b"!", b"?"
BEAT_SECONDS = 0.5

_GATHERING_SECONDS = 0.05
_LONGEST_FRAME = 1 << 20
_LENGTH = struct.Struct("!I")


@functools.lru_cache(maxsize=None)
def tls_settings(key: str, *, is_server: bool) -> ssl.SSLContext:
    """Return settings that show the run's certificate, and accept no other."""
    settings = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    settings.check_hostname = False
    settings.verify_mode = ssl.CERT_REQUIRED
    if is_server and hasattr(settings, "num_tickets"):  # no session is resumed, and a ticket costs time
        settings.num_tickets = 0
    settings.load_verify_locations(cadata=key[key.index("-----BEGIN CERTIFICATE") :])
    with tempfile.NamedTemporaryFile("w") as file:  # ssl takes a key only from a file
        file.write(key)
        file.flush()
        settings.load_cert_chain(file.name)
    return settings


def frame(document: object) -> bytes:
    """Encode a document with its length in front."""
    text = json.dumps(document).encode()
    return _LENGTH.pack(len(text)) + text


def _call(step: Callable[[], Any]) -> Any:
    return step()


def receive_frame(connection: ssl.SSLSocket, watch: Watch = _call) -> Any:
    """Read what `frame` made. Raises OSError or ValueError."""
    (length,) = _LENGTH.unpack(receive(connection, _LENGTH.size, watch))
    if length > _LONGEST_FRAME:
        raise ValueError("the message is too long")
    return json.loads(receive(connection, length, watch))


def receive(connection: ssl.SSLSocket, length: int, watch: Watch = _call) -> bytearray:
    """Read exactly `length` bytes."""
    data = bytearray(length)
    fill(connection, memoryview(data), watch)
    return data


def fill(connection: ssl.SSLSocket, rest: memoryview, watch: Watch = _call) -> None:
    """Read until the buffer is full."""

    def read_for_a_moment() -> None:  # a read gives 16 KB at most, which is too little to watch each
        nonlocal rest
        deadline = time.monotonic() + _GATHERING_SECONDS
        while rest and time.monotonic() < deadline:
            count = connection.recv_into(rest)
            if not count:
                raise ConnectionError("the connection closed early")
            rest = rest[count:]

    while rest:
        watch(read_for_a_moment)

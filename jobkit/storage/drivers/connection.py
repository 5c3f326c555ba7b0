"""A small HTTP/1.1 client over kept-alive sockets, and the proxy settings that every driver obeys.

http.client costs twice the CPU on small objects. Every failure of a connection is an OSError.
"""

from __future__ import annotations

import collections
import functools
import os
import socket
import struct
import time
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from jobkit import system
from jobkit.errors import UsageError
from jobkit.storage.store import Data

_BUFFER = 192 << 10
_LONGEST_IDLE = 15.0  # servers hang up on idle connections after about 20 s
_LONGEST_GATHERING = 0.2  # so that progress and cancellation are not held up on a slow link


class Connection:
    """One socket, which carries one request at a time: `send`, `read_head`, then the body to its end."""

    def __init__(self, sock: socket.socket, wait_for_all: bool) -> None:
        self.socket = sock
        self.reusable = False
        self.idle_since = 0.0
        self._flags = socket.MSG_WAITALL if wait_for_all else 0
        self._buffer = bytearray(_BUFFER)
        self._view = memoryview(self._buffer)
        self._start = self._end = 0
        self._left = 0  # of the body or the current chunk; negative when the body ends with the connection
        self._chunked = self._keep_alive = False

    def send(self, head: bytes, body: Data = b"") -> None:
        """Send a request."""
        self.reusable = False
        if len(body) <= 1 << 16:
            self.socket.sendall(head + body)
            return
        self.socket.sendall(head)
        view = memoryview(body)
        for start in range(0, len(view), 1 << 20):  # the timeout covers one call, however slow the link
            self.socket.sendall(view[start : start + (1 << 20)])

    def read_head(self, method: str) -> tuple[int, dict[str, str]]:
        """Wait for the answer's status and headers. The headers' names come back in lower case."""
        first, *lines = self._read_until(b"\r\n\r\n").decode("latin-1").split("\r\n")
        headers = dict(map(_parse_header, lines))
        try:
            status = int(first[9:12])
            self._left = int(headers.get("content-length", -1))
        except ValueError:
            raise ConnectionError("the answer is not HTTP") from None
        if status < 200:
            return self.read_head(method)
        self._keep_alive = first[7] == "1" and headers.get("connection", "").lower() != "close"
        self._chunked = "chunked" in headers.get("transfer-encoding", "")
        if method == "HEAD" or status in (204, 304):
            self._left, self._chunked = 0, False
        elif self._chunked:
            self._left = 0
        self._advance(0)
        return status, headers

    def read(self, limit: int) -> memoryview:
        """Return the next bytes of the body, which stay valid until the next call."""
        missing = min(limit, self._left, _BUFFER - self._start) - (self._end - self._start)
        if missing > 0 and self._start < self._end:  # so that a small object is written in one call
            self._end += self._receive(self._view[self._end : self._end + missing])
        return self._read_some(limit)

    def read_into(self, buffer: memoryview) -> int:
        """Read the next bytes of the body into `buffer`, and return their number."""
        if self._start == self._end and self._left > 0:
            count = self._receive(buffer[: self._left])
            self._advance(count)
            return count
        chunk = self._read_some(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def read_all(self) -> bytes:
        """Return the rest of the body."""
        return b"".join(iter(lambda: bytes(self.read(_BUFFER)), b""))

    def close(self) -> None:
        """Close the socket."""
        self.socket.close()

    def _read_some(self, limit: int) -> memoryview:
        if not self._left and not (self._chunked and self._next_chunk()):
            return self._view[:0]
        wanted = limit if self._left < 0 else min(limit, self._left)
        if self._start == self._end:
            self._start, self._end = 0, self._receive(self._view[:wanted])
        start = self._start
        self._start = min(self._end, start + wanted)
        self._advance(self._start - start)
        return self._view[start : self._start]

    def _advance(self, count: int) -> None:
        if self._left > 0:
            self._left -= count
        if not self._left and not self._chunked:
            self.reusable = self._keep_alive and self._start == self._end

    def _receive(self, into: memoryview) -> int:
        count = self._read_socket(into)
        if not count and self._left >= 0:
            raise ConnectionError("the connection closed early")
        return count

    def _read_socket(self, into: memoryview) -> int:
        return self.socket.recv_into(into, 0, self._flags)

    def _next_chunk(self) -> bool:
        line = self._read_until(b"\r\n") or self._read_until(b"\r\n")  # a chunk ends in a line break
        try:
            self._left = int(line.partition(b";")[0], 16)
        except ValueError:
            raise ConnectionError("the answer is not HTTP") from None
        if not self._left:
            while self._read_until(b"\r\n"):
                pass
            self._chunked = False
            self._advance(0)
        return self._left > 0

    def _read_until(self, mark: bytes) -> bytearray:
        while True:
            found = self._buffer.find(mark, self._start, self._end)
            if found >= 0:
                text, self._start = self._buffer[self._start : found], found + len(mark)
                return text
            kept = self._end - self._start
            if kept == _BUFFER:
                raise ConnectionError("the answer is not HTTP")
            self._buffer[:kept] = self._buffer[self._start : self._end]
            self._start, self._end = 0, kept
            count = self.socket.recv_into(self._view[kept:])
            if not count:
                raise ConnectionError("the connection closed early")
            self._end += count


@functools.lru_cache(maxsize=256)  # most lines are the same in every answer
def _parse_header(line: str) -> tuple[str, str]:
    name, _, value = line.partition(":")
    return name.lower(), value.strip()


class TlsConnection(Connection):
    """A read from TLS gives one record of at most 16 KB. This gathers them, to spare each the way up the stack."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, wait_for_all=False)
        self._failure: OSError | None = None

    def _read_socket(self, into: memoryview) -> int:
        if self._failure:
            raise self._failure
        read = self.socket.read  # type: ignore[attr-defined]
        filled, wanted, deadline = 0, len(into), time.monotonic() + _LONGEST_GATHERING
        try:
            while True:
                count: int = read(wanted - filled, into[filled:])
                filled += count
                if filled == wanted or not count or time.monotonic() > deadline:
                    return filled
        except OSError as error:
            if not filled:
                raise
            self._failure = error  # what has arrived counts as progress, and the next read fails
            return filled


class Connections:
    """Opens connections to one host, and keeps the idle ones for reuse."""

    def __init__(self, host: str, port: int, tls: Any, proxy: Proxy | None, timeout: float) -> None:
        self._host, self._port, self._tls, self._proxy, self._timeout = host, port, tls, proxy, timeout
        self._idle: collections.deque[Connection] = collections.deque()

    def take(self) -> Connection:
        """Return an idle connection, or a new one."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return self._connect()
        if time.monotonic() - connection.idle_since < _LONGEST_IDLE:
            return connection
        connection.close()
        self.drop_idle()
        return self._connect()

    def give_back(self, connection: Connection) -> None:
        """Keep a connection if it can carry another request, and close it otherwise."""
        if connection.reusable:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.close()

    def drop_idle(self) -> None:
        """Close every idle connection."""
        try:
            while True:
                self._idle.pop().close()
        except IndexError:
            pass

    def set_timeout(self, connection: Connection, seconds: float) -> None:
        """Limit how long one read or write on the connection may block."""
        if self._tls or not system.LINUX:
            connection.socket.settimeout(seconds)
            return
        # The kernel's own timeouts save the poll that Python puts before every call.
        connection.socket.settimeout(None)
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)

    def __del__(self) -> None:
        self.drop_idle()

    def _connect(self) -> Connection:
        name = self._host.strip("[]")
        address = (self._proxy.host, self._proxy.port) if self._proxy else (name, self._port)
        sock = socket.create_connection(address, self._timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls and self._proxy:
                self._tunnel(Connection(sock, False), self._proxy)
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_hostname=name)
            connection = TlsConnection(sock) if self._tls else Connection(sock, wait_for_all=system.LINUX)
            self.set_timeout(connection, self._timeout)
            return connection
        except BaseException:
            sock.close()
            raise

    def _tunnel(self, connection: Connection, proxy: Proxy) -> None:
        target = f"{self._host}:{self._port}"
        connection.send(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{proxy.header}\r\n".encode())
        status, _ = connection.read_head("HEAD")
        if status != 200:
            kind = ConnectionError if status >= 500 else PermissionError
            raise kind(f"the proxy {proxy.host}:{proxy.port} answered {status}")


@functools.lru_cache(maxsize=None)
def tls_context(ca_file: str | None, ca_pem: str | None) -> Any:
    """Return TLS settings that trust the system's authorities and the given private one."""
    import ssl

    context = ssl.create_default_context()
    if ca_file or ca_pem:
        context.load_verify_locations(cafile=ca_file, cadata=ca_pem)
    return context


class Proxy(NamedTuple):
    """An HTTP proxy and its login."""

    url: str
    host: str
    port: int
    user: str
    password: str

    @property
    def header(self) -> str:
        """The header line that logs in to the proxy, if it needs one."""
        if not self.user:
            return ""
        import base64

        secret = base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
        return f"Proxy-Authorization: Basic {secret}\r\n"


def proxy_for(secure: bool, host: str, port: int) -> Proxy | None:
    """Return the proxy that the environment names for this host, if any."""
    name = "https_proxy" if secure else "http_proxy"
    url = _variable(name)
    if not url or _is_exempt(host.strip("[]"), port):
        return None
    url = url if "://" in url else "http://" + url
    try:
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname:
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            return Proxy(url, parts.hostname, parts.port or 80, user, password)
    except ValueError:
        pass
    raise UsageError(f"{name} must look like http://HOST:PORT. Change it, or add {host} to no_proxy.")


def _variable(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), "")).strip()


def _is_exempt(host: str, port: int) -> bool:
    # A proxy's loopback is not ours, so loopback is always reached directly.
    listed = _variable("no_proxy").lower().replace(",", " ").split()
    for entry in ["localhost", "127.0.0.0/8", "::1", *listed]:
        domain = "." + entry.lstrip("*.")
        if entry == "*" or f".{host}".endswith(domain) or f".{host}:{port}".endswith(domain):
            return True
        if "/" in entry and _is_in_network(host, entry):
            return True
    return False


def _is_in_network(host: str, network: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False

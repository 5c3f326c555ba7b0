"""The wire between agents. Node 0 relays each message to all, so all see the same events in the same order.

What every node tells every other would cost node 0 a write for each pair. So a message with `can_wait`, and a part of
a gathering that is not whole yet, go to the other nodes with the next message that cannot wait, such as the ping.
"""

from __future__ import annotations

import json
import re
import selectors
import socket
import threading
import time
from typing import Any, Dict

from jobkit.errors import JobkitError

Message = Dict[str, Any]

PING_SECONDS = 1.0
_SEND_SECONDS = 20.0
_LONGEST_MESSAGE = 256 << 20
_PORT_CHOICES = 4

_LOOPBACK = re.compile(r"127(\.\d+){3}|::1|(.+\.)?localhost")


def hub_ports(token: str) -> list[int]:
    """The ports that node 0 may listen on. There are several, because jobs may share a host."""
    return [20000 + (int(token, 16) + 2503 * choice) % 12000 for choice in range(_PORT_CHOICES)]


class Wire:
    """JSON lines over a socket, between two agents of one run."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SEND_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._heard = time.monotonic()
        self._partial = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        """The socket's descriptor, for a selector."""
        return self.socket.fileno()

    def send(self, message: Message) -> None:
        """Send one message. Any thread may call this."""
        self.send_lines(_line(message))

    def send_lines(self, lines: bytes) -> None:
        """Send messages that are encoded already."""
        with self._sending:
            self.socket.sendall(lines)

    def receive(self) -> list[Message]:
        """The messages that one read completes. Raises OSError when the other side is gone or talks nonsense."""
        data = self.socket.recv(1 << 20)
        if not data or len(self._partial) > _LONGEST_MESSAGE:
            raise ConnectionError("connection closed")
        self._heard = time.monotonic()
        self._partial += data
        if b"\n" not in data:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        try:
            return [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError) as error:
            raise ConnectionError("not a jobkit agent") from error

    def silent_for(self) -> float:
        """The seconds since the other side last sent anything."""
        return time.monotonic() - self._heard


class Hub:
    """Serves one attempt. It stops listening once every node has joined."""

    def __init__(self, address: str, token: str, nodes: int, silence: float) -> None:
        self._token = token
        self._nodes = nodes
        self._silence = silence
        self._selector = selectors.DefaultSelector()
        self._listener = _listen(address, token) if nodes > 1 else None
        self._members: dict[int, Wire] = {}
        self._strangers: list[Wire] = []
        self._held: dict[int, list[bytes]] = {node: [] for node in range(nodes)}
        self._gathering: dict[str, set[int]] = {}  # by tag, the nodes that have given their part
        self._ready = False
        self._closing = False
        if self._listener:
            self._selector.register(self._listener, selectors.EVENT_READ)
        own_end, hub_end = socket.socketpair()
        self.own_wire = Wire(own_end)
        self._watch(Wire(hub_end))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def missing(self) -> list[int]:
        """The nodes that have not joined."""
        return [node for node in range(self._nodes) if node not in self._members]

    def address(self) -> str:
        """The address at which the others have reached node 0. A node on the same host may have used loopback."""
        found = [wire.socket.getsockname()[0] for node, wire in self._members.copy().items() if node]
        return str(min(found, key=lambda host: bool(_LOOPBACK.fullmatch(host)), default="127.0.0.1"))

    def close(self) -> None:
        """Let the others hang up first: closing on them could discard the last message."""
        self._thread.join(5 if self._ready else 0)
        self._closing = True
        self._thread.join(5)

    def _serve(self) -> None:
        next_ping = 0.0
        while not self._closing and (self._members or not self._ready):
            for key, _ in self._selector.select(PING_SECONDS if self._ready else 0.1):
                if key.data:
                    self._read(key.data)
                else:
                    self._accept()
            if not self._ready and not self.missing():
                self._ready = True
                self._stop_listening()
                self._relay({"kind": "ready"})
            if time.monotonic() > next_ping:
                next_ping = time.monotonic() + PING_SECONDS
                self._relay({"kind": "ping"})
                for wire in [*self._members.values(), *self._strangers]:
                    if wire.silent_for() > self._silence:
                        self._drop(wire)
        self._stop_listening()
        for wire in self._members.values():
            wire.socket.close()
        self._selector.close()

    def _accept(self) -> None:
        assert self._listener
        try:
            self._watch(Wire(self._listener.accept()[0]))
        except OSError:
            return

    def _watch(self, wire: Wire) -> None:
        self._strangers.append(wire)
        self._selector.register(wire, selectors.EVENT_READ, wire)

    def _read(self, wire: Wire) -> None:
        try:
            for message in wire.receive():
                if wire in self._strangers:
                    self._admit(wire, message)
                elif message.get("kind") != "ping":
                    self._relay(message)
        except OSError:
            self._drop(wire)

    def _admit(self, wire: Wire, hello: Message) -> None:
        node = hello.get("node")
        if hello.get("token") != self._token or node not in range(self._nodes):
            raise ConnectionError("another run's agent")
        assert isinstance(node, int)
        if node in self._members:  # its predecessor died without hanging up
            self._drop(self._members[node])
        self._strangers.remove(wire)
        self._members[node] = wire
        wire.send({"kind": "welcome"})

    def _relay(self, message: Message) -> None:
        broken, line, can_wait = [], _line(message), self._can_wait(message)
        for node in self._members.keys() & {message["to"]} if "to" in message else self._members:
            held = self._held[node]
            held.append(line)
            if node == 0 or not can_wait:
                try:
                    self._members[node].send_lines(b"".join(held))
                except OSError:
                    broken.append(self._members[node])
                held.clear()
        for wire in broken:
            self._drop(wire)

    def _can_wait(self, message: Message) -> bool:
        if message.get("kind") != "gather":
            return bool(message.get("can_wait"))
        arrived = self._gathering.setdefault(message["tag"], set())
        arrived.add(message["node"])
        if arrived.issuperset(self._members):
            del self._gathering[message["tag"]]
        return message["tag"] in self._gathering

    def _drop(self, wire: Wire) -> None:
        if wire.fileno() < 0:
            return
        self._selector.unregister(wire)
        wire.socket.close()
        if wire in self._strangers:
            self._strangers.remove(wire)
            return
        node = next(node for node, member in self._members.items() if member is wire)
        del self._members[node]
        if self._ready:
            self._relay({"kind": "lost", "node": node})

    def _stop_listening(self) -> None:
        for wire in list(self._strangers):
            self._drop(wire)
        if self._listener:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None


def _line(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _listen(address: str, token: str) -> socket.socket:
    # A host's own name often resolves to loopback on that host, so only a literal one narrows the bind.
    loopback = _LOOPBACK.fullmatch(address)
    host = "" if not loopback else "127.0.0.1" if address.endswith("localhost") else address
    for port in hub_ports(token):
        listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
            listener.listen(1024)
        except OSError:
            listener.close()
            continue
        listener.setblocking(False)
        return listener
    raise JobkitError(
        f"Node 0 could listen on none of the ports {hub_ports(token)}. "
        "Submit the job again, which picks other ports."
    )

"""The nodes of one attempt, as one of them sees them.

They talk directly and not through the bucket, so a failure stops every node at once, even in an outage.
"""

from __future__ import annotations

import dataclasses
import queue
import selectors
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Callable

from jobkit.agent.peers.hub import PING_SECONDS, Hub, Message, Wire, hub_ports
from jobkit.errors import JobkitError
from jobkit.model import records
from jobkit.model.run import Cause, Run
from jobkit.model.states import FailureKind
from jobkit.units import format_duration

_LOOK_SECONDS = 0.25  # for what sends no news, such as a limit that runs out
_SILENCE_SECONDS = 60.0
_WELCOME_SECONDS = 5.0
_CAUSED_BY_LOST_NODES = (FailureKind.ERROR, FailureKind.HANG, FailureKind.DEVICE)


class JoinError(JobkitError):
    """The nodes did not all find each other."""


class Peers:
    """One node's connection to the others: messages, gatherings and the first failure."""

    def __init__(self, wire: Wire, run: Run, node: int, hub: Hub | None = None) -> None:
        self.node = node
        self.nodes = run.job.resources.nodes
        self.cause: Cause | None = None  # the first that any node reported
        self.was_signalled = False  # the scheduler wants this node back
        self._wire = wire
        self._hub = hub
        self._silence = _silence(run)
        self._welcomed = self._ready = self._connected = False
        self._lost: set[int] = set()
        self._aware: set[int] = set()
        self._gathered: dict[str, dict[int, Any]] = {}
        self._listeners: dict[str, Callable[[Message], None]] = {}
        self._undisturbed: set[str] = set()
        self._deferred_stop: Cause | None = None
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an event, safe in a signal handler
        self._hello = {"kind": "hello", "token": run.submission.token}

    @classmethod
    def join(cls, run: Run, node: int, master: str, check: Callable[[], None]) -> Peers:
        """Wait until every node is here. `check` is called meanwhile and may raise."""
        limit = run.job.timeouts.join
        deadline = time.monotonic() + limit
        if node == 0:
            hub = Hub(master, run.submission.token, run.job.resources.nodes, _silence(run))
            peers = cls(hub.own_wire, run, 0, hub)
            if peers._await_ready(deadline, check):
                return peers
            absent = ", ".join(str(node) for node in hub.missing() if node)
            peers.close()
            raise JoinError(f"Node {absent} did not join within {format_duration(limit)} (timeouts.join).")
        while time.monotonic() < deadline:
            for port in hub_ports(run.submission.token):
                check()
                try:
                    peers = cls(Wire(socket.create_connection((master, port), _WELCOME_SECONDS)), run, node)
                except OSError:
                    continue
                if peers._await_ready(deadline, check):
                    return peers
                peers.close()
            waited = limit - (deadline - time.monotonic())
            time.sleep(min(max(waited / 20, 0.05), 1.0))
        raise JoinError(
            f"Node {node} could not join node 0 at {master} within {format_duration(limit)}. "
            "Check that the nodes can reach each other on TCP ports 20000 to 31999."
        )

    @property
    def is_connected(self) -> bool:
        """False once this node has lost node 0."""
        return self._connected

    def addresses(self) -> tuple[str, str] | None:
        """This node's address and node 0's, as this connection found them; None on node 0."""
        return None if self._hub else (self._wire.socket.getsockname()[0], self._wire.socket.getpeername()[0])

    def own_address(self) -> str:
        """The address of this node that the others can reach, as far as joining has shown."""
        return self._hub.address() if self._hub else str(self._wire.socket.getsockname()[0])

    def broadcast(self, kind: str, **fields: Any) -> None:
        """Send a message to every node, this one included, or only to the node in a field `to`.

        With a field `can_wait`, it may reach the nodes other than node 0 a second later.
        """
        self.send_deferred_stop()
        with suppress(OSError):  # the reader sees a broken wire too, and reports it
            self._wire.send({**fields, "kind": kind, "node": self.node})

    def tell_node_0(self, kind: str, **fields: Any) -> None:
        """Send a message to node 0 alone. Node 0 hears its own at once, so it can never block its own wire."""
        if self.node:
            self.broadcast(kind, to=0, **fields)
        else:
            self._handle({**fields, "kind": kind, "node": 0})

    def listen(self, kind: str, listener: Callable[[Message], None]) -> None:
        """Pass messages of this kind to `listener`, which must not block."""
        self._listeners[kind] = listener

    def stop(self, cause: Cause) -> None:
        """Ask every node to end the attempt."""
        if self.cause is None:
            self.broadcast("stop", cause=dataclasses.asdict(cause))

    def stop_soon(self, cause: Cause) -> None:
        """Stop from a signal handler, which must not send: the stop goes out with the next message."""
        self._deferred_stop, self.was_signalled = cause, True
        self.wake()

    def cause_before(self, tag: str) -> Cause | None:
        """The cause, unless it came after every node had reached the gathering `tag`."""
        return None if tag in self._undisturbed else self.cause

    def gather(self, tag: str, value: Any, check: Callable[[], None] = lambda: None) -> dict[int, Any]:
        """Each node's value. A lost node's is missing, and sets `cause`, on which `check` may raise."""
        self.broadcast("gather", tag=tag, value=value)
        values = self._gathered.setdefault(tag, {})
        while self._connected and len(self._lost.union(values.copy())) < self.nodes:
            check()
            self.wait()
        if len(values) < self.nodes:
            check()
        del self._gathered[tag]
        return {self.node: value, **values}

    def wait(self) -> None:
        """Sleep until a message arrives or `wake` is called, and for a moment at most."""
        self.send_deferred_stop()
        with suppress(queue.Empty):
            self._news.get(timeout=_LOOK_SECONDS)

    def wake(self) -> None:
        """End the current `wait`, or else the next."""
        if self._news.empty():
            self._news.put(None)

    def root_cause(self) -> Cause | None:
        """Why the attempt ended. A lost node comes before the failures that it caused on others."""
        vanished = self._lost - self._aware
        if self.cause and self.cause.kind in _CAUSED_BY_LOST_NODES and vanished:
            return _lost(min(vanished))
        return self.cause

    def close(self) -> None:
        """Hang up on the other nodes."""
        with suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_RDWR)
        if self._hub:
            self._hub.close()

    def send_deferred_stop(self) -> None:
        """Send the stop that a signal handler left with `stop_soon`."""
        cause = self._deferred_stop
        if cause:
            self._deferred_stop = None
            self.stop(cause)

    def _await_ready(self, deadline: float, check: Callable[[], None]) -> bool:
        self._connected = True
        self.broadcast(**self._hello)
        threading.Thread(target=self._read, daemon=True).start()
        while self._connected and not self._ready and time.monotonic() < deadline:
            if not (self._welcomed or self._hub) and self._wire.silent_for() > _WELCOME_SECONDS:
                break  # some other program has this port
            check()
            self.wait()
        return self._ready

    def _read(self) -> None:
        next_ping = 0.0
        with suppress(OSError), selectors.DefaultSelector() as selector:
            selector.register(self._wire, selectors.EVENT_READ)
            while True:
                if selector.select(PING_SECONDS):
                    for message in self._wire.receive():
                        self._handle(message)
                    self.wake()
                elif self._wire.silent_for() > self._silence:
                    break
                if time.monotonic() > next_ping:
                    next_ping = time.monotonic() + PING_SECONDS
                    self.broadcast("ping")
        self._wire.socket.close()
        self.cause = self.cause or _lost(0)
        self._connected = False
        self.wake()

    def _handle(self, message: Message) -> None:
        kind = message.get("kind")
        if kind == "welcome":
            self._welcomed = True
        elif kind == "ready":
            self._ready = True
        elif kind == "gather":
            values = self._gathered.setdefault(message["tag"], {})
            if len(values) == self.nodes - 1 and self.cause is None:
                self._undisturbed.add(message["tag"])
            values[message["node"]] = message["value"]
        elif kind == "lost":
            self.cause = self.cause or _lost(message["node"])
            self._lost.add(message["node"])
        elif kind == "stop" and self.cause is None:
            self.cause = records.from_dict(Cause, message["cause"])
            self._aware.add(message["node"])
            self.broadcast("aware", can_wait=True)
        elif kind == "aware":
            self._aware.add(message["node"])
        elif kind in self._listeners:
            self._listeners[kind](message)


def _lost(node: int) -> Cause:
    return Cause(FailureKind.INTERRUPTION, f"Node {node} was lost.", node=node)


def _silence(run: Run) -> float:
    return max(3 * PING_SECONDS, min(_SILENCE_SECONDS, run.job.timeouts.join))

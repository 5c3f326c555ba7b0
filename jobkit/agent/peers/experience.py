"""Decides when the bucket is a better source than another node.

No time is too long in itself, since a slow bucket or a busy machine slows every piece. The other nodes are the measure.
A bucket that serves the homes quickly may not do so for all, so a turn to it is a trial, which is timed too.
"""

from __future__ import annotations

import collections
import threading
import time
from contextlib import contextmanager
from typing import Callable, Iterator

GRACE_SECONDS = 5.0  # any piece may take this long
BUCKET = -1  # in the place of a node

_FIRST_PIECE_SECONDS = 60.0  # until another piece shows what is usual
_SLOWER_THAN_OTHERS = 4
_SHUNNED_SECONDS = 60.0
_FAILURES_OF_A_NETWORK = 3
_BUCKET_LEAD = 2  # pieces are asked for one ahead, so twice the time for each is no loss
_TOLERATED_SECONDS = 1.0
_REGRETTED_SECONDS = 0.25
_DIRECT_SECONDS = 10.0


class Experience:
    """What one reader has learnt about the other nodes' speed and the bucket's."""

    def __init__(self, node: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._node, self._clock = node, clock
        self._lock = threading.Lock()
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=64)
        self._under_way: list[tuple[int, float]] = []
        self._shunned_until: dict[int, float] = {}
        self._late_seconds: dict[int, float] = {}
        self._failed_in_a_row: set[int] = set()
        self._cut_off_until = self._direct_until = float("-inf")
        self._paces: collections.deque[tuple[float, int]] = collections.deque(maxlen=64)  # seconds and bytes
        self._lost_seconds = self._regret_seconds = 0.0  # through the nodes, and by the turn to the bucket
        self._tolerated_seconds, self._direct_seconds = _TOLERATED_SECONDS, _DIRECT_SECONDS

    def prefers_bucket(self) -> bool:
        """Say whether all pieces should come straight from the bucket for now, as it seems faster."""
        return self._clock() < self._direct_until

    def has_lost_the_network(self) -> bool:
        """Say whether so many nodes have failed lately that trying each would cost minutes."""
        return self._clock() < self._cut_off_until

    def shuns(self, node: int) -> bool:
        """Say whether this node has failed lately."""
        return node in self._shunned_until and self._clock() < self._shunned_until[node]

    def patience_with(self, node: int) -> float:
        """Return how long a piece may take, going by those of other nodes that have come or are still awaited."""
        with self._lock:
            taken = [seconds for other, seconds in self._recent if other != node]
            ages = [self._clock() - since for other, since in self._under_way if other != node]
        if not taken:
            return _FIRST_PIECE_SECONDS
        # Two nodes that are both stuck must not excuse each other for ever.
        awaited = min(_SLOWER_THAN_OTHERS * max(ages, default=0.0), _FIRST_PIECE_SECONDS)
        return max(_SLOWER_THAN_OTHERS * max(taken), awaited)

    @contextmanager
    def waiting_for(self, node: int) -> Iterator[None]:
        """Count a piece from this node as under way during the block."""
        entry = node, self._clock()
        with self._lock:
            self._under_way.append(entry)
        try:
            yield
        finally:
            with self._lock:
                self._under_way.remove(entry)

    def note_piece(self, node: int, seconds: float) -> None:
        """Take in a piece that arrived whole. A node that keeps being late is shunned like one that failed."""
        late = seconds - self.patience_with(node)
        with self._lock:
            self._late_seconds[node] = max(0.0, self._late_seconds.get(node, 0.0) + late)
            if self._late_seconds[node] > GRACE_SECONDS:
                self._late_seconds[node], self._shunned_until[node] = 0.0, self._clock() + _SHUNNED_SECONDS
            self._recent.append((node, seconds))
            if node != self._node:
                self._failed_in_a_row.clear()

    def note_failure(self, node: int) -> bool:
        """Take in a failure, and say whether it is this node's first."""
        with self._lock:
            is_first = node not in self._shunned_until
            self._shunned_until[node] = self._clock() + _SHUNNED_SECONDS
            self._failed_in_a_row.add(node)
            if len(self._failed_in_a_row) >= _FAILURES_OF_A_NETWORK:
                self._cut_off_until = self._clock() + _SHUNNED_SECONDS
            return is_first

    def compare(self, seconds: float, waited: float, bucket_seconds: float, size: int) -> None:
        """Turn to the bucket once that would pay. Of a piece's `seconds`, its home `waited` some for the bucket."""
        with self._lock:
            if self.prefers_bucket():
                return
            self._paces.append((seconds, size))
            lost = self._share_of(seconds - waited - _BUCKET_LEAD * bucket_seconds)
            self._lost_seconds = max(self._lost_seconds + lost, -_TOLERATED_SECONDS)
            if self._lost_seconds > self._tolerated_seconds:
                self._direct_until = self._clock() + self._direct_seconds
                self._direct_seconds *= 2
                self._lost_seconds = self._regret_seconds = 0.0

    def note_direct(self, seconds: float, size: int) -> None:
        """Take in a piece from the bucket. If the nodes were faster, go back to them, and be slower to leave."""
        with self._lock:
            if not self.prefers_bucket():
                return
            taken, brought = map(sum, zip(*self._paces))
            regret = self._share_of(seconds - size * taken / max(brought, 1))
            self._regret_seconds = max(self._regret_seconds + regret, -_TOLERATED_SECONDS)
            if self._regret_seconds > _REGRETTED_SECONDS:
                self._direct_until, self._direct_seconds = float("-inf"), _DIRECT_SECONDS
                self._tolerated_seconds *= 8

    def _share_of(self, seconds: float) -> float:
        """What a delay of one piece costs the reader, who waits for several at once."""
        return seconds / max(len(self._under_way), 1)

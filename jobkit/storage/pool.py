"""Threads that stop together: the first error cancels the other tasks, and the tasks those started."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from typing import Any, Callable, Sequence, TypeVar

from jobkit import system
from jobkit.errors import StorageError

_PARTING_SECONDS = 2.0

T = TypeVar("T")
R = TypeVar("R")


class CancelledError(StorageError):
    """Another task of the same transfer failed."""


class _Current(threading.local):
    pool: Pool | None = None


_current = _Current()


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_cancelled() -> None:
    """Raise if this thread's pool, or a pool above it, has failed. Long tasks call this between steps."""
    pool = _current.pool
    while pool is not None:
        if pool.error is not None:
            raise CancelledError("The transfer was cancelled.")
        pool = pool.parent


def map_in_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Call `function` on every item, several at a time. The first error cancels the rest and is raised."""
    if len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    with Pool(threads) as pool:
        for index in range(len(items)):
            pool.submit(lambda index: results.__setitem__(index, function(items[index])), index)
    return [results[index] for index in range(len(items))]


class Pool:
    """Runs tasks in threads. Leaving the `with` block waits for every task, and raises the first error.

    With `bulk`, a thread that wakes does not push a running one aside, which saves most switches between them.
    """

    def __init__(self, threads: int, *, bulk: bool = False) -> None:
        self.parent = _current.pool
        self.error: BaseException | None = None
        self._limit, self._bulk = threads, bulk
        self._threads: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, function: Callable[..., object], *arguments: Any) -> None:
        """Queue a call. This blocks while the backlog is full, and raises if a task has failed."""
        while self.error is None and self._tasks.qsize() > 1000:
            time.sleep(0.01)
        if self.error is not None:
            raise self.error
        self._tasks.put((function, arguments))
        if len(self._threads) < self._limit:
            self._add_thread()

    def cancel(self, error: BaseException) -> None:
        """Stop the remaining tasks because of `error`, unless an earlier error has done so."""
        if self.error is None:
            self.error = error

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self.cancel(error)
        for _ in self._threads:
            self._tasks.put(None)
        try:
            for thread in self._threads:
                while thread.is_alive() and self.error is None:
                    thread.join(0.1)
        except BaseException as interruption:
            self.cancel(interruption)
            raise
        finally:
            # Cancelled tasks get a moment to clean up, but a stalled socket must not hold up the error.
            deadline = time.monotonic() + _PARTING_SECONDS
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
        if error is None and self.error is not None:
            raise self.error

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="jobkit-transfer", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # a container's limit on threads: make do with those we have
            if not self._threads:
                raise
            self._limit = len(self._threads)
        else:
            self._threads.append(thread)

    def _work(self) -> None:
        _current.pool = self
        if self._bulk:
            _schedule_as_batch()
        for function, arguments in iter(self._tasks.get, None):
            try:
                check_cancelled()
                function(*arguments)
            except BaseException as error:
                self.cancel(error)


def _schedule_as_batch() -> None:
    """Tell Linux that this thread cares for throughput alone. Its share of the processor stays the same."""
    if system.LINUX:
        with contextlib.suppress(OSError):  # some sandboxes refuse
            if os.sched_getscheduler(0) == os.SCHED_OTHER:  # a policy that the user chose stays
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

"""Many small tasks over threads and, once there are enough to pay for it, over processes.

Workers are started afresh rather than forked, so they inherit no lock, thread or open file from the
caller. Each exits as soon as its parent is gone.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
from typing import Any, Callable, NoReturn

from jobkit import system
from jobkit.errors import JobkitError, StorageError
from jobkit.storage.api import Storage
from jobkit.storage.pool import Pool, check_cancelled, cores

Task = Callable[[Storage, Any, Any], Any]

_MOST_PROCESSES = 8
_REPORT_SECONDS = 0.02
_START = (
    "import gc, sys; gc.set_threshold(50_000); sys.path[:] = sys.argv[1:]; "
    "from jobkit.storage.workers import serve; serve()"
)


class Workers:
    """Call `function(storage, shared, task)` for each task, then `on_result(task, result)` in this process.

    The function is a module's own, and its arguments and result can be pickled. Each process has `threads`
    threads and takes `batch` tasks at a time. The first `warm_up` tasks run in this process. With `joins_in`,
    it goes on taking its share in place of one child, which suits long tasks, or a machine with few cores.
    """

    def __init__(
        self,
        storage: Storage,
        function: Task,
        shared: Any,
        on_result: Callable[[Any, Any], None],
        *,
        threads: int,
        batch: int = 32,
        warm_up: int | None = None,
        joins_in: bool = False,
    ) -> None:
        self._storage, self._function, self._shared, self._on_result = storage, function, shared, on_result
        self._threads, self._batch_size = threads, batch
        self._backlog = threads + (4 * batch if batch > 1 else 1)
        self._processes = min(cores(), _MOST_PROCESSES) if sys.executable and cores() > 1 else 0
        self._warm_up = 8 * batch if warm_up is None else warm_up
        self._submitted = 0
        self._pool = Pool(threads, bulk=True)
        self._batch: list[tuple[int, Any]] = []
        self._children: list[_Child] = []
        self._here = _ThisProcess(self._pool, self._run_here)
        self._takers: list[_Child | _ThisProcess] = [self._here] if joins_in else []
        self._changed = threading.Condition()

    def submit(self, task: Any) -> None:
        """Queue a task. This blocks while the workers are busy, and raises if a task has failed."""
        self._submitted += 1
        if self._submitted <= self._warm_up or not self._processes:
            self._here.give([(self._submitted, task)])
            return
        self._batch.append((self._submitted, task))
        if len(self._batch) >= self._batch_size:
            self._dispatch()

    def cancel(self, error: BaseException) -> None:
        """Stop the remaining tasks because of `error`."""
        self._pool.cancel(error)

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._pool:
            try:
                if error is not None:
                    self._pool.cancel(error)
                    return
                self._here.give(self._batch)
                self._wait(lambda: not any(child.pending for child in self._children))
            finally:
                for child in self._children:
                    child.dismiss()
                for child in self._children:
                    child.reap()

    def _run_here(self, number: int, task: Any) -> None:
        result = self._function(self._storage, self._shared, task)
        with self._changed:
            self._on_result(task, result)
            del self._here.pending[number]
            if len(self._here.pending) == self._backlog - 1:  # waking the caller for each task is costly
                self._changed.notify()

    def _dispatch(self) -> None:
        if len(self._takers) < self._processes and all(taker.pending for taker in self._takers):
            storage = self._storage
            setup = (
                storage.settings,
                storage.patience,
                storage.relay,
                self._function,
                self._shared,
                self._threads,
            )
            self._children.append(_Child(setup, self._collect))
            self._takers.append(self._children[-1])
        self._wait(lambda: any(len(taker.pending) < self._backlog for taker in self._takers))
        batch, self._batch = self._batch, []
        min(self._takers, key=lambda taker: len(taker.pending)).give(batch)

    def _wait(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            while self._pool.error is None and not condition():
                self._changed.wait(0.1)
                check_cancelled()
        if self._pool.error is not None:
            raise self._pool.error

    def _collect(self, child: _Child) -> None:
        try:
            for results in iter(child.receive, None):
                with self._changed:
                    for number, result in results:
                        self._on_result(child.pending[number], result)
                        del child.pending[number]
                    self._changed.notify()
        except BaseException as error:
            self._pool.cancel(error)


class _ThisProcess:
    def __init__(self, pool: Pool, run: Callable[[int, Any], None]) -> None:
        self.pending: dict[int, Any] = {}
        self._pool, self._run = pool, run

    def give(self, batch: list[tuple[int, Any]]) -> None:
        self.pending.update(batch)
        for number, task in batch:
            self._pool.submit(self._run, number, task)


class _Child:
    def __init__(self, setup: object, collect: Callable[[_Child], None]) -> None:
        import subprocess

        self.pending: dict[int, Any] = {}
        self._dismissed = False
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        paths = sys.path if package_root in sys.path else [*sys.path, package_root]
        command = [sys.executable, "-S", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _START, *map(str, paths)]
        try:
            # In a session of its own, Ctrl-C reaches only the parent, which then dismisses it.
            self._process: Any = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **system.DETACHED
            )
        except OSError as error:
            raise StorageError(f"Cannot start a transfer process: {error}.") from error
        self.send((os.getpid(), setup))
        self._collector = threading.Thread(target=collect, args=(self,), daemon=True)
        self._collector.start()

    def give(self, batch: list[tuple[int, Any]]) -> None:
        self.pending.update(batch)
        self.send(batch)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` says why it ended
            _write(self._process.stdin, message)

    def receive(self) -> Any:
        message = _read(self._process.stdout)
        if isinstance(message, tuple):
            if self._dismissed:
                return None
            raise message[0] from message[1]
        if message is None and not self._dismissed:
            raise StorageError(
                f"A transfer process ended unexpectedly with status {self._process.wait()}. "
                "If the machine ran out of memory, free some and try again."
            )
        return message

    def dismiss(self) -> None:
        self._dismissed = True
        self.send("stop")
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def reap(self) -> None:
        self._collector.join()
        self._process.stdout.close()
        self._process.wait()


def serve() -> NoReturn:
    """Run a worker process: take tasks from standard input and report results, until the parent says stop."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not garble the replies
    first = _read(requests)
    if first is None:
        os._exit(1)
    parent, (settings, patience, relay, function, shared, threads) = first
    storage, pool = Storage(settings, patience=patience, relay=relay), Pool(threads, bulk=True)
    results: collections.deque[tuple[int, Any]] = collections.deque()
    unfinished: set[int] = set()
    is_idle = threading.Event()  # the parent may be waiting for just this report

    def run(number: int, task: Any) -> None:
        results.append((number, function(storage, shared, task)))
        unfinished.remove(number)
        if not unfinished:
            is_idle.set()

    def take_requests() -> None:
        for batch in iter(lambda: _read(requests), "stop"):
            if batch is None:
                os._exit(1)
            unfinished.update(number for number, _ in batch)
            with contextlib.suppress(BaseException):  # the pool's error, which the main thread reports
                for number, task in batch:
                    pool.submit(run, number, task)
        pool.cancel(StorageError("The transfer was cancelled."))
        is_idle.set()

    threading.Thread(target=take_requests, daemon=True).start()
    with contextlib.suppress(BaseException), pool:
        while pool.error is None:
            is_idle.wait(_REPORT_SECONDS)
            is_idle.clear()
            # A fork of the parent may be holding our pipe open. On Windows a launcher stands between us.
            if not system.WINDOWS and os.getppid() != parent:
                os._exit(1)
            if results:
                _write(replies, [results.popleft() for _ in range(len(results))])
        _write(replies, _portable(pool.error))
    os._exit(0)


def _portable(error: BaseException) -> tuple[BaseException, BaseException | None]:
    """Pair an error with its cause, which pickling would drop. Callers look there for a full disk."""
    if not isinstance(error, (JobkitError, OSError)):
        return StorageError(f"A transfer process failed: {error!r}"), None
    cause = error.__cause__
    return error, OSError(cause.errno, cause.strerror) if isinstance(cause, OSError) else None


def _write(pipe: Any, message: object) -> None:
    import pickle

    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _read(pipe: Any) -> Any:
    import pickle

    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None

"""What the parts of one attempt on one node share."""

from __future__ import annotations

import logging
import socket
import threading
import time
from typing import Any, Callable, TypeVar

from jobkit.agent.masking import Masker, script_has_secrets, secret_values, secrets_in_files
from jobkit.agent.peers.group import Peers
from jobkit.agent.platform import Platform
from jobkit.agent.workspace import Workspace
from jobkit.errors import JobkitError
from jobkit.model.run import NodeStatus, Phase, Run
from jobkit.runstore.event_records import Scalar
from jobkit.storage.api import Storage
from jobkit.storage.progress import Progress

T = TypeVar("T")

_BACKGROUND_PATIENCE = 30.0
_MOST_NOTICES = 100

log = logging.getLogger("jobkit")


class SupersededError(JobkitError):
    """A later attempt has begun, so this agent may no longer touch what the attempts share."""


class Stopped(Exception):
    """Some node has ended the attempt; `peers.cause` says why."""


class AttemptContext:
    """The run, this node's peers, folders and status, and ways to wait that a stop can end."""

    def __init__(
        self, run: Run, attempt: int, platform: Platform, peers: Peers, workspace: Workspace
    ) -> None:
        self.run = run
        self.attempt = attempt
        self.node = peers.node
        self.platform = platform
        self.peers = peers
        self.workspace = workspace
        self.storage = platform.storage(run.job.timeouts.flush)
        self.background_storage = platform.storage(min(_BACKGROUND_PATIENCE, run.job.timeouts.flush))
        self.secrets = secret_values(run.job.secrets)
        self._masker = Masker(self.secrets)
        self.file_secrets = secrets_in_files(run.job.secrets)
        self.script_has_secrets = script_has_secrets(run.job.secrets)
        self.status = NodeStatus(attempt, self.node, socket.gethostname(), time.time())
        self.superseded = False
        self.on_point: Callable[[bytes], None] = lambda line: None  # hears each line of the node's metrics
        # Hears the scalars of an event file, with its folder.
        self.on_scalars: Callable[[str, list[Scalar]], None] | None = None

    def check(self) -> None:
        """Raise `Stopped` if any node has ended the attempt."""
        self.peers.send_deferred_stop()
        if self.peers.cause:
            raise Stopped

    def gather(self, tag: str, value: Any) -> dict[int, Any]:
        """Exchange a value with every node, unless the attempt ends first."""
        return self.peers.gather(tag, value, self.check)

    def interruptibly(self, work: Callable[[], T]) -> T:
        """Do slow work on a thread that is left behind if the attempt ends meanwhile."""
        results: list[T] = []
        errors: list[Exception] = []
        done = threading.Event()

        def call() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            finally:
                done.set()
                self.peers.wake()

        threading.Thread(target=call, daemon=True).start()
        while not done.is_set():
            self.check()
            self.peers.wait()
        if errors:
            raise errors[0]
        return results[0]

    def notify(self, message: str) -> None:
        """Tell whoever follows the run, now or later."""
        message = self.masked(message)
        if message not in self.status.notices[-5:]:
            log.warning("%s", message)
            if len(self.status.notices) < _MOST_NOTICES:
                self.status.notices.append(message)

    def masked(self, text: str) -> str:
        """The text without the job's secrets."""
        return self._masker.mask_excerpt(text.encode("utf-8", "backslashreplace")).decode(errors="replace")

    def show(self, progress: Progress) -> None:
        """Put a transfer's progress in the node's status."""
        self.check()
        self.status.progress = dict(vars(progress))

    def byte_counter(self, label: str, total: int) -> Callable[[int], None]:
        """A callback that shows the progress of a transfer of `total` bytes."""
        progress = Progress(label, "copying", total_bytes=total)

        def count(size: int) -> None:
            progress.done_bytes += size
            self.show(progress)

        return count

    def enter_phase(self, name: str | None) -> None:
        """End the current phase in the node's status, and begin the next if there is one."""
        now = time.time()
        self.status.progress = None
        if self.status.phases:
            self.status.phases[-1].end = now
        if name:
            log.info("attempt %d: %s", self.attempt, name)
            self.status.phases.append(Phase(name, now))

    def require_current(self, storage: Storage | None = None) -> None:
        """Raise if a later attempt has begun. Call this before changing what attempts share."""
        storage = storage or self.background_storage
        if self.superseded or storage.stat(self.run.paths.start(self.attempt + 1)):
            self.superseded = True
            raise SupersededError(f"Attempt {self.attempt + 1} has begun without this agent.")

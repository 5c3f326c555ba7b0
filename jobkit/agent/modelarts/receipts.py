"""Tells which of a worker's trials the platform has uploaded whole, where results go through channels.

The platform uploads in any order, so a trial's result does not vouch for its files. Each node writes a receipt
once it has seen them all taken. With all receipts the trial has ended; without them a new pod takes it up again,
and brings the other nodes back to it. They then withdraw their receipts by emptying them.
"""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from jobkit.agent.modelarts.channels import Channels
from jobkit.agent.modelarts.launch import CARRIED_FOLDER, receipt_path
from jobkit.agent.modelarts.pruning import UploadWatch, rewrite
from jobkit.errors import CorruptError
from jobkit.model import records
from jobkit.model.run import AttemptResult, Run
from jobkit.storage import disk

_TICK_SECONDS = 0.5


def successes(channels: Channels, first_attempt: int = 1) -> list[Path]:
    """The results of success that this pod came with. The last pod may have been lost before their files went up."""
    found = []
    for file in channels.history().glob("attempts/*/result.json"):
        with suppress(CorruptError):  # the agent reports that
            result = records.load(AttemptResult, file.read_bytes(), str(file))
            if result.cause is None and result.attempt >= first_attempt:
                found.append(file)
    return found


class Receipts:
    """One node's watch over the uploads of the trials that it has ended."""

    def __init__(self, channels: Channels, worker: Run, node: int) -> None:
        self._channels, self._worker, self._node = channels, worker, node
        self._carried = channels.output() / CARRIED_FOLDER
        self._watches: dict[str, UploadWatch] = {}
        self._looked_at = time.monotonic()

    def reopen_unconfirmed(self) -> None:
        """Forget each success that this pod came with and that lacks a receipt: its files may be lost."""
        for trial in self._worker.trials:
            if not all(
                self._came_with_receipt(trial, node) for node in range(self._worker.job.resources.nodes)
            ):
                for file in successes(self._channels.of(trial)):
                    self.withdraw(trial)
                    file.unlink()

    def withdraw(self, trial: str) -> None:
        """A trial that runs again writes files for which no earlier receipt or watch can vouch."""
        self._watches.pop(trial, None)
        if self._has_own_receipt(trial):
            rewrite(self._carried / receipt_path(trial, self._node), b"")

    def watch(self, trial: str) -> None:
        """Begin to watch for the upload of an ended trial."""
        if not self._has_own_receipt(trial):
            folder = self._channels.of(trial).output()
            marker = self._channels.output() / "markers" / f"{trial}-{self._node}.txt"
            self._watches[trial] = UploadWatch([folder, self._carried / trial], marker)

    def look(self) -> None:
        """Write the receipts that are due, and free the disk and later pods of those trials' checkpoints."""
        if time.monotonic() - self._looked_at < _TICK_SECONDS:
            return
        self._looked_at = time.monotonic()
        for trial, watch in list(self._watches.items()):
            with suppress(OSError):  # without a receipt, the trial ends when the worker does
                if watch.is_done():
                    del self._watches[trial]
                    rewrite(self._carried / receipt_path(trial, self._node), b"uploaded\n")
                    self._drop_checkpoints(trial)

    def _came_with_receipt(self, trial: str, node: int) -> bool:
        file = self._channels.history().parent / receipt_path(trial, node)
        return file.exists() and file.stat().st_size > 0

    def _has_own_receipt(self, trial: str) -> bool:
        file = self._carried / receipt_path(trial, self._node)
        return file.stat().st_size > 0 if file.exists() else self._came_with_receipt(trial, self._node)

    def _drop_checkpoints(self, trial: str) -> None:
        own, carried = self._channels.of(trial).output(), self._carried / trial
        for file in [file for file in carried.glob("checkpoints/*/**/*") if file.is_file()]:
            rewrite(file, b"")
            disk.discard(str(own / file.relative_to(carried)))

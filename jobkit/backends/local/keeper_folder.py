"""The files through which the client and a keeper know each other."""

from __future__ import annotations

from pathlib import Path

from jobkit.staging.locks import try_lock


class KeeperFolder:
    """One submission's folder on this machine."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.request = path / "request.json"
        self.log = path / "keeper.log"
        self.lock = path / "keeper.lock"  # held by the keeper: unlike a pid, a lock dies with its process
        self.pid_file = path / "keeper.pid"  # written once the keeper has the lock

    def live_keeper(self) -> int | None:
        """Return the keeper's process id, or None if it has ended or has yet to start."""
        if not self.pid_file.exists():
            return None
        lock = try_lock(str(self.lock), shared=True)
        if lock is None:
            return int(self.pid_file.read_text())
        lock.release()
        return None

"""The detached process that does for local nodes what a scheduler does."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from jobkit.agent import processes
from jobkit.backends.local.keeper_folder import KeeperFolder
from jobkit.model.run import RESTART_EXIT_CODE
from jobkit.staging.locks import try_lock

STRAGGLER_SECONDS = 30  # how long the other agents may go on after one has ended for good
STOP_SECONDS = 900  # from asking the agents to stop until killing them


class Keeper:
    """Starts an agent for each node, replaces those that die, and stops them all at the end."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._agents: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._restarts = [0] * len(request["nodes"])
        self._stop_at: float | None = None
        self._kill_at: float | None = None

    def run(self) -> None:
        """Look after the agents until all have ended, then kill whatever they left behind."""
        processes.adopt_orphans()
        signal.signal(signal.SIGTERM, lambda *_: self._stop_in(0))
        for node in range(len(self._restarts)):
            self._start(node)
        while self._agents and (self._kill_at is None or time.monotonic() < self._kill_at):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid in self._agents:
                self._ended(pid, processes.exit_status(status))
            elif not pid:
                self._stop_if_due()
                time.sleep(0.02)
        processes.kill_all(processes.descendants)

    def _start(self, node: int) -> None:
        env = {**os.environ, **self._request["env"], **self._request["nodes"][node]}
        agent = subprocess.Popen(
            self._request["command"],
            env={name: str(value) for name, value in env.items()},
            preexec_fn=processes.dying_with_parent(signal.SIGTERM),
        )
        self._agents[agent.pid] = node, agent

    def _ended(self, pid: int, code: int) -> None:
        node, agent = self._agents.pop(pid)
        agent.returncode = code
        interrupted = code < 0 or code == RESTART_EXIT_CODE
        if (
            interrupted
            and self._stop_at is None
            and self._restarts[node] < self._request["restarts_per_node"]
        ):
            self._restarts[node] += 1
            self._start(node)
        else:
            self._stop_in(STRAGGLER_SECONDS)

    def _stop_in(self, seconds: float) -> None:
        self._stop_at = min(self._stop_at or float("inf"), time.monotonic() + seconds)

    def _stop_if_due(self) -> None:
        if self._kill_at is None and self._stop_at is not None and time.monotonic() >= self._stop_at:
            self._kill_at = time.monotonic() + STOP_SECONDS
            for pid in self._agents:
                os.kill(pid, signal.SIGTERM)


def main() -> None:
    """Detach a keeper for the folder in the first argument, unless the folder has had one already."""
    folder = KeeperFolder(Path(sys.argv[1]))
    if folder.pid_file.exists() or try_lock(str(folder.lock)) is None:
        return
    keeper = Keeper(json.loads(folder.request.read_text()))
    # Detaching leaves the submitter no child to reap, however long it lives. The child keeps the lock.
    pid = os.fork()
    if pid:
        draft = folder.pid_file.with_suffix(".draft")
        draft.write_text(str(pid))
        draft.replace(folder.pid_file)
        os._exit(0)
    keeper.run()


if __name__ == "__main__":
    main()

"""Waits for the processes that the ranks leave running, and ends the helpers among them."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import Callable

from jobkit.agent import processes
from jobkit.agent.context import AttemptContext
from jobkit.agent.ranks.helpers import Helpers, Roles
from jobkit.agent.ranks.programs import Program
from jobkit.agent.ranks.scripts import Script, Scripts

HELPERS_END_SECONDS = 1.0
_OVERLAP_SECONDS = 2.0


class Leftovers:
    """What still runs on this node once every rank has exited 0."""

    def __init__(self, context: AttemptContext, scripts: Scripts, helpers: Helpers) -> None:
        self.since: float | None = None  # when the ranks had all exited 0
        self.schedulers: set[int] = set()  # the groups of MindSpore's schedulers, which nobody waits for
        self.dismissed: set[int] = set()  # the processes whose end does not matter
        self.last_success: Script | None = None
        self._context, self._scripts, self._helpers = context, scripts, helpers
        self._announced = False
        # The shells and filters that run beside nothing but helpers, and since when.
        self._only_helpers: tuple[set[int], float] = (set(), 0.0)

    def roles(self) -> Roles:
        """The living processes, by what they are for."""
        tree = processes.tree()
        for pid in list(tree) if self.schedulers else ():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) in self.schedulers:
                    del tree[pid]
        return self._helpers.sort(tree)

    def outlived_training(self, process: processes.Process) -> bool:
        """Whether it ran beside another script that has ended well, and was then left behind, as a monitor is."""
        last = self.last_success
        if not (self.since and last and last.ended):
            return False
        came_first = process.began <= last.began and process.pid < last.pid  # the clock's ticks are coarse
        overlapped = came_first or process.began < last.ended - _OVERLAP_SECONDS
        return overlapped and Program(process.command).name != last.program.name

    def names(self) -> list[str] | None:
        """The command lines of those that are awaited. None while a rank runs."""
        if self.since is None:
            return None
        roles, parents = self.roles(), processes.tree()
        names = []
        for process in roles.workers + roles.plumbing:
            sleeps = Program(process.command).executable == "sleep" and process.parent in parents
            shell = f"` in `{Program(parents[process.parent].command)}" if sleeps else ""
            names.append(f"{Program(process.command)}{shell}")
        return names

    def are_done(self, reap_orphans: Callable[[], None]) -> bool:
        """A launcher may return before its workers, and a save may still run in the background."""
        roles, now = self.roles(), time.monotonic()
        helpers = {process.pid for process in roles.helpers}
        self.dismissed = self.dismissed | helpers
        plumbing = {process.pid for process in roles.plumbing}
        if roles.workers or plumbing != self._only_helpers[0]:
            self._only_helpers = (set() if roles.workers else plumbing, now)
        if roles.workers and now - (self.since or now) > HELPERS_END_SECONDS:
            self._announce_wait(roles)
        if plumbing and now - self._only_helpers[1] > HELPERS_END_SECONDS:
            # What only waits for the helpers ends by itself after them, or goes on to its next command.
            self._dismiss(roles)
            self.dismissed.update(plumbing if helpers else ())
            processes.send(helpers, signal.SIGKILL)
        reap_orphans()
        unsettled = [one for one in self._scripts.running() if one.counts and one.pid not in helpers]
        if roles.workers or plumbing or any(script.launch.rank is not None for script in unsettled):
            return False
        # One that forks and exits can slip between the listing of processes and the reading of each.
        again = self.roles()
        if again.workers or again.plumbing:
            return False
        reap_orphans()
        self._dismiss(again)
        return True

    def _announce_wait(self, roles: Roles) -> None:
        if not self._announced:
            self._announced = True
            names = ", ".join(sorted({Program(process.command).name for process in roles.workers}))
            self._context.notify(
                f"The ranks have exited, and jobkit waits for the processes that they left running: {names}. "
                "If one is a monitor or a server, name it in 'processes.helpers'."
            )

    def excuse(self, roles: Roles) -> None:
        """The agent is about to end the helpers, and with them the scripts that they run."""
        helpers = {process.pid for process in roles.helpers}
        for script in self._scripts.running():
            script.counts = script.counts and script.pid not in helpers

    def _dismiss(self, roles: Roles) -> None:
        self.excuse(roles)
        names = sorted({Program(process.command).name for process in roles.helpers})
        if names:
            self._context.notify(
                f"jobkit ended the helpers that the script left running: {', '.join(names)}."
            )

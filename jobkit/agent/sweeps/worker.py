"""A sweep's worker: one scheduler job that runs its share of the trials, one after another.

Each trial gets an agent in a process of its own, so that nothing of one trial is left for the next. The worker
keeps no state. When it is started again it begins at the top, and the agents of ended trials leave at once.
"""

from __future__ import annotations

import mmap
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import Callable

from jobkit.agent import processes
from jobkit.agent.context import log
from jobkit.agent.platform import Platform
from jobkit.model.run import RESTART_EXIT_CODE, Run

# SIGUSR1 is Slurm's warning before the time limit.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_POLL_SECONDS = 0.05
_LONGEST_ID = 256
_SPARE_STARTS = 3  # the agents count a trial's restarts; this only ends a loop of agents that die unheard


class Elsewhere(BaseException):
    """The nodes are to meet at another trial. Nodes that cannot read the bucket may differ on which have ended."""

    def __init__(self, trial: str) -> None:
        self.trial = trial


class Worker:
    """Calls `run_trial` for each trial, with whether another node has named it.

    That returns 0 to go on, or the code with which the worker exits, or it raises `Elsewhere`.
    """

    def __init__(self, platform: Platform, run: Run, run_trial: Callable[[str, bool], int]) -> None:
        self._platform, self._run, self._run_trial = platform, run, run_trial
        self._agent: int | None = None
        self._terminated = False

    def run(self) -> int:
        """Work through the share, and return the exit code. How a trial ends has no bearing on that."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        self._platform.begin_share(self._run)
        trials, place, named = self._run.trials, 0, ""
        while place < len(trials):
            code, named = self._see_through(trials[place], bool(named))
            if code:
                return code
            if named:
                self._platform.reopen_trial(named)
            else:
                self._platform.end_trial(trials[place])
            place = trials.index(named) if named else place + 1
        return 0

    def _see_through(self, trial: str, is_named: bool) -> tuple[int, str]:
        """Return the agent's code, and the trial that another node has named, if any."""
        for _ in range(self._run.job.restart.times + _SPARE_STARTS):
            if self._terminated:
                break
            with mmap.mmap(-1, _LONGEST_ID) as note:  # shared with the agent
                code = self._await_agent(self._start_agent(trial, is_named, note))
                named = note[:].rstrip(b"\0").decode()
            processes.kill_all(processes.descendants)  # they would hold the devices
            if code >= 0:
                return code, named
            log.warning("The agent of %s died of signal %d.", trial, -code)
        return RESTART_EXIT_CODE, ""

    def _start_agent(self, trial: str, is_named: bool, note: mmap.mmap) -> int:
        die_with_worker = processes.dying_with_parent(signal.SIGTERM)
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until each side knows whom they are for
        self._agent = agent = os.fork()
        for number in () if agent else STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if agent:
            return agent
        code = 1
        try:
            die_with_worker()
            code = RESTART_EXIT_CODE if self._terminated else self._run_trial(trial, is_named)
            sys.stdout.flush()
        except Elsewhere as elsewhere:
            note.write(elsewhere.trial.encode())
            code = 0
        except BaseException:
            traceback.print_exc()
        os._exit(code)

    def _await_agent(self, agent: int) -> int:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)  # orphans too
            if pid == agent:
                self._agent = None
                return processes.exit_status(status)
            if not pid:
                self._platform.attend_to_share()
                time.sleep(_POLL_SECONDS)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._terminated = True
        if self._agent:
            with suppress(ProcessLookupError):
                os.kill(self._agent, number)

"""What the agent learns from its scheduler. The base class reads what jobkit's own backends set."""

from __future__ import annotations

import importlib
import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Callable, ContextManager, Sequence

from jobkit.errors import UsageError
from jobkit.model.resolved_job import Input, ResolvedJob
from jobkit.model.run import Run
from jobkit.storage.api import Storage

LAUNCH_FILE = "launch.json"
# Among a rank's variables, it says that the ranks meet by their rank table and form no MindSpore cluster.
TABLE_ALONE = "JOBKIT_RANK_TABLE_ALONE"
_NODE_VARIABLES = ("JOBKIT_NODE", "SLURM_NODEID", "JOB_COMPLETION_INDEX")


class Platform:
    """A subclass is named by `platform` in the launch file: jobkit.agent.<name>.platform.PLATFORM."""

    def __init__(self, arguments: Sequence[str], boot_folder: Path) -> None:
        self.arguments = list(arguments)
        self.boot_folder = boot_folder

    def run_url(self) -> str:
        """Where the run's record lies."""
        if "--run" not in self.arguments[:-1]:
            raise UsageError("The boot file needs --run URL. Start jobs with `jobkit submit`.")
        return self.arguments[self.arguments.index("--run") + 1]

    def submission(self) -> int | None:
        """The submission that started this agent, which a later `jobkit resume` may have replaced."""
        number = os.environ.get("JOBKIT_SUBMISSION")
        return int(number) if number else None

    def node(self) -> int:
        """This node's number, from 0."""
        return next((int(os.environ[name]) for name in _NODE_VARIABLES if os.environ.get(name)), 0)

    def master_address(self) -> str:
        """Where the other nodes find node 0."""
        return os.environ.get("JOBKIT_MASTER_ADDR", "127.0.0.1")

    def storage(self, patience: float) -> Storage:
        """The way to the bucket from this node."""
        return Storage(patience=patience)

    def shares_bucket(self) -> bool:
        """False where each node has only its own copy of the run's folder, which the platform uploads."""
        return True

    def attending(self, context: Any) -> ContextManager[object]:
        """The platform's own work in the background of an attempt, given its `AttemptContext`."""
        return nullcontext()

    def provided_input(self, name: str, item: Input) -> Input | None:
        """The input as this node must read it, where the platform has already fetched it."""
        return None

    def echoes_logs(self) -> bool:
        """Whether the ranks' output also goes to the scheduler's own log."""
        return os.environ.get("JOBKIT_ECHO_LOGS") != "0"

    def rank_environments(
        self, job: ResolvedJob, folder: Path, check: Callable[[], None]
    ) -> list[dict[str, str]]:
        """Variables for each local rank, over the usual ones. A wait in here must call `check`."""
        return [{} for _ in range(job.ranks_per_node)]

    def restarts_in_place(self) -> bool:
        """Whether this agent may start ranks again. If not, the next attempt must come from the scheduler."""
        return True

    def begin_share(self, worker: Run) -> None:
        """Called in a sweep's worker before its first trial."""

    def reopen_trial(self, trial: str) -> None:
        """Called in a worker that follows another node to a trial, which it may have ended before."""

    def end_trial(self, trial: str) -> None:
        """Called in a worker when it is done with a trial."""

    def attend_to_share(self) -> None:
        """Called in a worker again and again while a trial runs. It must be quick and start no thread."""

    def run(self, agent: Callable[[], int]) -> int:
        """Run the agent and return its exit code. Where several boot files start on a node, one does."""
        return agent()


def detect(arguments: Sequence[str], boot_folder: Path) -> Platform:
    """The platform that started this agent, going by the launch file."""
    file = boot_folder / LAUNCH_FILE
    name = json.loads(file.read_bytes()).get("platform") if file.exists() else None
    kind: type[Platform] = (
        importlib.import_module(f"jobkit.agent.{name}.platform").PLATFORM if name else Platform
    )
    return kind(arguments, boot_folder)

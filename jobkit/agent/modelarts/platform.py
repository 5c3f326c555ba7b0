"""What the agent learns from ModelArts: its position, its devices, and a way to the bucket."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from contextlib import closing
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Callable, ContextManager, Sequence

from jobkit.agent.context import AttemptContext, log
from jobkit.agent.modelarts import rank_table
from jobkit.agent.modelarts.channels import Channels
from jobkit.agent.modelarts.launch import DIRECT_FILE, KEY_VARIABLE, Launch, unseal
from jobkit.agent.modelarts.pruning import Pruner
from jobkit.agent.modelarts.receipts import Receipts, successes
from jobkit.agent.modelarts.siblings import Siblings, is_under_mpirun
from jobkit.agent.platform import LAUNCH_FILE, TABLE_ALONE, Platform
from jobkit.errors import JobkitError
from jobkit.model import records
from jobkit.model.resolved_job import Input, ResolvedJob
from jobkit.model.run import CANCELLED_EXIT_CODE, Run
from jobkit.runstore.history import load_run
from jobkit.staging.packs.index import INDEX
from jobkit.storage.api import Storage
from jobkit.storage.drivers import mox
from jobkit.units import count

# Older MindSpore numbers a cluster's workers as they arrive, which need not be the order of the table.
_FIRST_WITH_CLUSTER_AND_TABLE = (2, 3)


class ModelArts(Platform):
    """Reads the platform's variables and files for the agent."""

    def __init__(self, arguments: Sequence[str], boot_folder: Path) -> None:
        super().__init__(arguments, boot_folder)
        self._launch = records.load(Launch, (boot_folder / LAUNCH_FILE).read_bytes(), LAUNCH_FILE)
        self._node = _node_number(self._launch)
        self._siblings = Siblings(self._launch, self._node)
        self._channels = Channels(self._launch, boot_folder, self.arguments)
        self._route = ""
        self._receipts: Receipts | None = None
        self._has_joined_mpi = False

    def run(self, agent: Callable[[], int]) -> int:
        def lead() -> int:
            self._take_route()
            if not self.shares_bucket() and not self._launch.is_worker:
                run = load_run(self.storage(self._launch.join), self._launch.run)
                for file in successes(self._channels, run.submission.first_attempt):
                    file.unlink()  # so the run goes on from its last checkpoint
            code = agent()
            return 0 if code == CANCELLED_EXIT_CODE else code  # or the platform would start it again

        # The TensorFlow engines add these containers, whose numbers repeat those of the workers.
        if os.environ.get("MA_TASK_NAME") == "ps":
            log.info("this container is for a parameter server, and has no part in the run")
            return 0
        return self._siblings.run(lead)

    def restarts_in_place(self) -> bool:
        return not self._has_joined_mpi  # a place in mpirun can be taken only once

    def run_url(self) -> str:
        return self._launch.run

    def submission(self) -> int:
        return self._launch.submission

    def node(self) -> int:
        return self._node

    def master_address(self) -> str:
        if self._launch.nodes == 1:
            return "127.0.0.1"
        hosts = os.environ.get("VC_WORKER_HOSTS") or os.environ.get("BATCH_CUSTOM0_HOSTS")
        if not hosts:
            raise JobkitError(
                "ModelArts did not name the job's nodes: VC_WORKER_HOSTS is not set. "
                "Submit with --nodes 1, and test the platform with `jobkit doctor --live`."
            )
        first = hosts.split(",")[0].strip()
        return first.partition(":")[0] if first.count(":") == 1 else first

    def storage(self, patience: float) -> Storage:
        return Storage(patience=patience) if self.shares_bucket() else self._channels.storage(patience)

    def shares_bucket(self) -> bool:
        return self._route != "channels"

    def attending(self, context: AttemptContext) -> ContextManager[object]:
        if self.shares_bucket():
            return super().attending(context)
        return closing(Pruner(context, self._channels.of(context.run.id)))

    def begin_share(self, worker: Run) -> None:
        if not self.shares_bucket():
            self._receipts = Receipts(self._channels, worker, self._node)
            self._receipts.reopen_unconfirmed()
        elif "channels" in self._launch.routes and self._node == 0:
            self.storage(worker.job.timeouts.flush).write_bytes(f"{worker.url}/{DIRECT_FILE}", b"")

    def reopen_trial(self, trial: str) -> None:
        if self._receipts:
            self._receipts.withdraw(trial)

    def end_trial(self, trial: str) -> None:
        if self._receipts:
            self._receipts.watch(trial)

    def attend_to_share(self) -> None:
        if self._receipts:
            self._receipts.look()

    def provided_input(self, name: str, item: Input) -> Input | None:
        path = self._channels.path_of(item.source) if item.mode == "copy" else None
        if path is None:
            return None
        as_it_is = not (item.extract or item.include or item.exclude or item.split or (path / INDEX).exists())
        return dataclasses.replace(item, source=str(path), mode="in-place" if as_it_is else "copy")

    def rank_environments(
        self, job: ResolvedJob, folder: Path, check: Callable[[], None]
    ) -> list[dict[str, str]]:
        per_node = job.launch == "per-node"
        shared = {"JOB_ID": _job_id(), "HCCL_CONNECT_TIMEOUT": os.environ.get("HCCL_CONNECT_TIMEOUT", "1800")}
        first_rank = None
        table = rank_table.wait_for_table(job.timeouts.join, check)
        if table is not None:
            position = rank_table.NodePosition(self.node(), job.resources.nodes, self._siblings.first_rank())
            path = folder / "rank_table.json"
            converted, first_rank = rank_table.convert(
                table, position, None if job.takes_whole_nodes else job.resources.devices
            )
            path.write_text(json.dumps(converted, indent=1))
            shared["RANK_TABLE_FILE"] = str(path)
            version = _mindspore_version() if job.launch == "mindspore" else None
            if version and version < _FIRST_WITH_CLUSTER_AND_TABLE:
                shared[TABLE_ALONE] = "1"
        if job.takes_whole_nodes and job.resources.devices == 1 and os.environ.get("MA_NUM_GPUS", "0") != "0":
            shared["NPROC_PER_NODE"] = os.environ["MA_NUM_GPUS"]  # the job leaves the number to its flavor
        if per_node:
            return [shared]
        self._has_joined_mpi = self._joins_mpi(job)
        environments = []
        for index in range(job.ranks_per_node):
            own = {"ASCEND_DEVICE_ID": str(index), **self._siblings.variables(index)}
            if self._has_joined_mpi:
                own.update(self._siblings.place_in_mpi(index))
            if first_rank is not None:  # HCCL goes by the table, should its order not be that of the nodes
                own.update(dict.fromkeys(["RANK_ID", "RANK"], str(first_rank + index)))
            environments.append({**own, **shared})
        return environments

    def _joins_mpi(self, job: ResolvedJob) -> bool:
        """Whether the ranks take the places of mpirun's processes, by which Horovod finds its world."""
        if not self._siblings.under_mpirun or job.launch != "per-device" or job.world_size == 1:
            return False
        started = self._siblings.count
        if started != job.ranks_per_node:
            raise JobkitError(
                f"this engine's mpirun has {count(started, 'rank')} on a node and the job has "
                f"{job.ranks_per_node}, so they cannot form one world. Submit with --devices {started}, "
                "or choose another flavor or engine."
            )
        return True

    def _take_route(self) -> None:
        if self._launch.has_secrets or KEY_VARIABLE in os.environ:
            if KEY_VARIABLE not in os.environ:
                raise JobkitError(
                    f"ModelArts did not pass {KEY_VARIABLE} to node {self._node}, so it cannot read the job's "
                    "secrets. Use a custom image, which no engine's launcher starts."
                )
            os.environ.update(unseal(os.environ.pop(KEY_VARIABLE), self.boot_folder))
        for name, value in self._launch.environment.items():
            os.environ.setdefault(name, value)
        for route in self._launch.routes:
            problem = mox.why_unusable() if route == "moxing" else ""
            if not problem:
                break
        else:
            raise JobkitError(
                f"This image cannot reach the bucket: {problem} "
                "Submit with --set options.modelarts.storage=channels, which needs nothing in the image."
            )
        self._route = route
        if route == "moxing":
            os.environ["JOBKIT_STORAGE_DRIVER"] = "moxing"  # for the ranks and transfer workers too
        log.info("node %d reaches the bucket through %s", self.node(), route)


def _node_number(launch: Launch) -> int:
    if is_under_mpirun(launch):  # it gives every node the variables of node 0
        rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        return rank * launch.nodes // size
    index = os.environ.get("VC_TASK_INDEX") or os.environ.get("DLS_TASK_INDEX")
    pod = os.environ.get("MA_CURRENT_INSTANCE_NAME") or os.environ.get("BATCH_TASK_CURRENT_INSTANCE")
    number = int(index) if index else rank_table.pod_index(pod or "")
    if number is None and launch.nodes > 1:
        raise JobkitError(
            "ModelArts did not say which node this is: VC_TASK_INDEX is not set. "
            "Submit with --nodes 1, and test the platform with `jobkit doctor --live`."
        )
    return number or 0


def _mindspore_version() -> tuple[int, int] | None:
    """Read the version of the MindSpore that the ranks will import. Importing it would take many seconds."""
    folders = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
    found = PathFinder.find_spec("mindspore", folders)
    file = Path(found.origin).with_name("version.py") if found and found.origin else None
    numbers = re.search(r"(\d+)\.(\d+)", file.read_text("utf-8")) if file and file.exists() else None
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def _job_id() -> str:
    name = os.environ.get("MA_VJ_NAME", "").replace("ma-job", "modelarts-job", 1)
    return os.environ.get("JOB_ID") or name or os.environ.get("BATCH_JOB_ID", "")


PLATFORM = ModelArts

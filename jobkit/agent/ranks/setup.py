"""The command and environment of each process that a node starts."""

from __future__ import annotations

import json
import math
import os
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

import jobkit
from jobkit.agent.masking import withheld_keys
from jobkit.agent.platform import TABLE_ALONE
from jobkit.agent.ranks.launcher_setup import launcher_variables, prepare_launcher, workers_own_files
from jobkit.agent.workspace import KEYS_FILE
from jobkit.compat import channels, job_facts
from jobkit.compat.importing import STAND_INS
from jobkit.compat.job_facts import FAILED, Notes
from jobkit.job import input_variable
from jobkit.model import records
from jobkit.model.command import expand_text, rank_command, resume_values, run_values
from jobkit.model.launchers import topology_variables
from jobkit.model.manifest import ResumePoint
from jobkit.model.run import PEER_KEY_VARIABLE, SCHEDULER_LOG, Run, rank_log
from jobkit.storage.settings import WITHHELD_KEYS


@dataclass(frozen=True)
class Cluster:
    """How ranks find each other."""

    master_address: str
    own_address: str
    master_port: int
    scheduler_port: int


@dataclass(frozen=True)
class NodeFacts:
    """Where things lie on this node, for the ranks' commands and variables."""

    node: int
    attempt: int
    code: Path
    output: Path
    control: Path
    inputs: Mapping[str, str]
    resume: ResumePoint | None
    shipped: Sequence[Path] = ()  # the job's `outputs`
    folder_inputs: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Launch:
    """One process to start."""

    name: str  # of its log
    rank: int | None  # None for MindSpore's scheduler process
    command: list[str]
    env: dict[str, str]
    sandbox: tuple[str, ...] = ()  # the words that start the command inside one


def plan_launches(run: Run, facts: NodeFacts, cluster: Cluster, extra: list[dict[str, str]]) -> list[Launch]:
    """The processes that this node starts. `extra` has the platform's variables for each rank."""
    job = run.job
    stand_ins = prepare_stand_ins(run, facts, placeholder_values(run, facts, 0))
    inherited = {"JOB_ID": run.id, **_thread_share(run), **_inherited_environment(facts), **stand_ins}
    forms_cluster = job.launch == "mindspore" and job.world_size > 1 and TABLE_ALONE not in extra[0]
    inherited.pop(PEER_KEY_VARIABLE, None)
    inherited = _without_storage_keys(inherited, job.secrets, facts.control)
    launches = []
    for local_rank in range(job.ranks_per_node):
        values = placeholder_values(run, facts, local_rank)
        values.update(master_addr=cluster.master_address, master_port=str(cluster.master_port))
        env = {
            **inherited,
            **_job_variables(run, facts),
            **_rank_variables(run, values, cluster, forms_cluster),
            **extra[local_rank],
            **{name: expand_text(value, job, values) for name, value in job.env.items()},
        }
        if "PYTHONPATH" in job.env:  # the job's own folders go first, and jobkit's stay
            env["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
        rank = int(values["rank"])
        command = rank_command(run, values)
        if job.launchers:
            needed = launcher_variables(job, env, cluster.own_address)
            env.update((name, value) for name, value in needed.items() if name not in job.env)
            env.update(workers_own_files(job, facts.resume, facts.node))
            command, env = prepare_launcher(job, command, env, facts.control)
        launches.append(Launch(rank_log(rank), rank, command, env))
    first = launches[0]
    if first.rank == 0 and forms_cluster:
        env = {name: value for name, value in first.env.items() if name != "MS_NODE_ID"}
        # It runs the script up to init(), and must not log or commit in rank 0's name.
        private = {"MS_ROLE": "MS_SCHED", "JOBKIT_CONTROL": str(facts.control / "scheduler")}
        (facts.control / "scheduler").mkdir()
        launches.insert(0, Launch(SCHEDULER_LOG, None, first.command, {**env, **private}))
    return launches


def placeholder_values(run: Run, facts: NodeFacts, local_rank: int) -> dict[str, str]:
    """What each `${{...}}` stands for in one rank's command."""
    values = run_values(run, facts.attempt, facts.node, local_rank)
    return {
        **values,
        **channels.input_values(run.job, facts.inputs, facts.folder_inputs),
        "output": str(facts.output),
        **resume_values(facts.resume, int(values["rank"])),
        "code": str(facts.code),
    }


def _inherited_environment(facts: NodeFacts) -> dict[str, str]:
    stale = ("JOBKIT_INPUT_", "JOBKIT_RESUME", "MS_ROLE", "MS_NODE_ID", "MS_SCHED_", "MS_WORKER_NUM")
    env = {name: value for name, value in os.environ.items() if not name.startswith(stale)}
    runtime = str(Path(jobkit.__file__).parent.parent)
    return {
        "PYTHONIOENCODING": "utf-8",
        **env,
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [runtime, STAND_INS, env.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([*_python_folders(facts.control), env.get("PATH", os.defpath)]),
        "PWD": str(facts.code),
    }


def _without_storage_keys(env: dict[str, str], asked_for: Sequence[str], control: Path) -> dict[str, str]:
    """Move the keys that the job has not asked for to a private file, where jobkit's own calls find them."""
    keys = {name: env[name].strip() for name in withheld_keys(asked_for) if name in env}
    if not keys:
        return env
    file = control / KEYS_FILE
    file.touch(0o600)
    file.write_text(json.dumps(keys))
    return {**{name: value for name, value in env.items() if name not in keys}, WITHHELD_KEYS: str(file)}


def _python_folders(control: Path) -> list[str]:
    """Make `python` the Python that runs the agent, also where it is only called python3."""
    folder = os.path.dirname(sys.executable)
    found = shutil.which("python", path=folder)
    if found and os.path.samefile(found, sys.executable):
        return [folder]
    alias = control / "bin" / "python"
    alias.parent.mkdir(exist_ok=True)
    alias.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    alias.chmod(0o755)
    return [str(alias.parent), folder]


def _job_variables(run: Run, facts: NodeFacts) -> dict[str, str]:
    device_type = run.job.resources.device_type
    return {
        "JOBKIT_RUN": run.id,
        "JOBKIT_ATTEMPT": str(facts.attempt),
        "JOBKIT_OUTPUT": str(facts.output),
        "JOBKIT_CONTROL": str(facts.control),
        **({"JOBKIT_DEVICE_TYPE": device_type} if device_type else {}),
        **{input_variable(name): path for name, path in facts.inputs.items()},
    }


def _rank_variables(
    run: Run, values: Mapping[str, str], cluster: Cluster, forms_cluster: bool
) -> dict[str, str]:
    job = run.job
    variables = {
        **dict.fromkeys(["RANK", "RANK_ID"], values["rank"]),
        **dict.fromkeys(["WORLD_SIZE", "RANK_SIZE"], str(job.world_size)),
        **dict.fromkeys(["LOCAL_RANK", "DEVICE_ID"], values["local_rank"]),
        "LOCAL_WORLD_SIZE": str(job.ranks_per_node),
        **topology_variables(job, int(values["node_rank"]), values["master_addr"], values["master_port"]),
        **({"JOBKIT_RESUME": values["resume"]} if values["resume"] else {}),
    }
    if job.launch != "per-node":  # or all the node's workers would take the first device
        variables["ASCEND_DEVICE_ID"] = values["local_rank"]
    # Slurm's tasks are the agents, but Lightning and others take them for ranks.
    if "SLURM_NTASKS" in os.environ:
        variables.update(
            dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS"], str(job.world_size)),
            SLURM_NTASKS_PER_NODE=str(job.ranks_per_node),
            SLURM_PROCID=values["rank"],
            SLURM_LOCALID=values["local_rank"],
            SLURM_NODEID=values["node_rank"],
            SLURM_NNODES=values["nodes"],
        )
    if forms_cluster:
        variables.update(
            MS_ROLE="MS_WORKER",
            MS_NODE_ID=values["rank"],
            MS_WORKER_NUM=values["world_size"],
            MS_SCHED_HOST=cluster.master_address,
            MS_SCHED_PORT=str(cluster.scheduler_port),
            MS_WORKER_IP=cluster.own_address,  # or MindSpore takes whichever interface comes first
        )
    return variables


def _thread_share(run: Run) -> dict[str, str]:
    """Share the cores among the processes on this machine, each of which would start a thread for every core."""
    resources = run.job.resources
    cores = usable_cores()
    share = max(1, cores // (resources.devices * (resources.nodes if run.backend == "local" else 1)))
    return {} if share == os.cpu_count() else {"OMP_NUM_THREADS": str(share)}


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """How many cores this node may use, by its affinity, its container's quota and Slurm's grant."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # a quota that is not set reads "max" or -1
            quota, period = (int(word) for name in files for word in (cgroups / name).read_text().split())
            limits.append(math.ceil(quota / period))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return min(limit for limit in limits if limit > 0)


def compat_folder(control: Path) -> Path:
    """Where the stand-ins for moxing and its kin keep their notes."""
    return control / "compat"


def failed_copies(control: Path) -> list[str]:
    """Copies that a stand-in could not make. Scripts print the error and go on, which is no success."""
    errors = Notes(str(compat_folder(control)), FAILED).all()
    more = f" ({len(errors) - 1} more failed too.)" if errors[1:] else ""
    return [f"The script carried on after a failed copy. {errors[0]}{more}"] if errors else []


def prepare_stand_ins(run: Run, facts: NodeFacts, values: Mapping[str, str]) -> dict[str, str]:
    """Tell the stand-ins about the job, and return the variables that lead them to that file."""
    job, folder = run.job, compat_folder(facts.control)
    inputs = channels.describe(job, facts.inputs, facts.folder_inputs)
    c2net = channels.serve_c2net(inputs, folder, facts.code, facts.output)
    told = job_facts.JobFacts(
        folder=str(folder),
        run_url=run.url,
        node=facts.node,
        output=str(facts.output),
        shipped=[str(path) for path in facts.shipped],
        checkpoint_patterns=job.checkpoints.patterns,
        url_map={prefix: expand_text(target, job, values) for prefix, target in job.url_map.items()},
        inputs={item.url: "" if item.is_reshaped or not item.is_staged else item.path for item in inputs},
    )
    (folder / "job.json").write_bytes(records.dump(told))
    return {**c2net, job_facts.VARIABLE: str(folder / "job.json")}

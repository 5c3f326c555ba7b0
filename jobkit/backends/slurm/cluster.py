"""Runs Slurm's commands, here or through ssh, and reads their answers. None needs an accounting database."""

from __future__ import annotations

import base64
import os
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from shlex import join, quote, split

from jobkit import system
from jobkit.backends.base import BackendStatus, SchedulerState
from jobkit.backends.slurm.request import BATCH_FILE, STARTED_FILE, shell_path
from jobkit.errors import BackendError, UsageError
from jobkit.storage.settings import SECRET_VARIABLES

_MARK = "--- jobkit ---"  # ends whatever a login profile prints
_TIMEOUT_SECONDS = 180
_SSH_FAILED = 255
_KEPT_VARIABLES = ("JOBKIT_CACHE", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# sshd drops connections when more than ten are logging in, and `jobkit list` asks about many runs at once.
_CONNECTIONS = threading.Semaphore(4)

_ID_FILE = "job-id"
_LOG_BYTES = 1 << 20
# squeue takes filters from these, and would hide our job.
_SQUEUE = 'unset "${!SQUEUE_@}"; squeue --noheader --all --states=all'

_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "REVOKED"),
)
_WAITING = (
    *("PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "SPECIAL_EXIT"),
    *("REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"),
)
_HINTS = {
    "PartitionTimeLimit": "The partition allows less time: cancel, and set options.slurm.time.",
    "PartitionNodeLimit": "The partition has fewer nodes than the job asks for. "
    "Cancel, and ask for fewer --nodes.",
    "PartitionConfig": "The partition cannot give what the job asks for. "
    "Cancel, and compare the job's resources with `sinfo`.",
    "BeginTime": "Slurm holds a requeued job for about two minutes.",
    "Dependency": "It waits for an earlier run.",
    "DependencyNeverSatisfied": "The run that it was to follow did not succeed.",
}


class NoAnswerError(BackendError):
    """The script may have run in full, in part, or not at all."""


class Shell:
    """Runs scripts where Slurm's commands are: on this machine, or on a login node through ssh."""

    def __init__(self, host: str | None, secret_names: Iterable[str] = ()) -> None:
        self.host = host
        self._secret_names = {*secret_names, *SECRET_VARIABLES}

    @property
    def where(self) -> str:
        return f"on {self.host}" if self.host else "on this machine"

    def _command(self) -> list[str]:
        if not self.host:
            return ["bash", "-s"]
        # Not an option of the job: whoever reads a run's record would run the command that it names.
        try:
            ssh = split(system.slashed(os.environ.get("JOBKIT_SSH_COMMAND", "")).strip() or "ssh")
        except ValueError as error:
            raise UsageError(f"JOBKIT_SSH_COMMAND cannot be split into words: {error}.") from None
        patience = ["-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15"]
        return [*ssh, "-T", *patience, "--", self.host, "bash -l -s"]

    def run(self, script: str) -> str:
        """Run a script and return its output. It travels on standard input, so no process list shows it."""
        # Inside braces, a script that is cut short on its way does not run at all.
        whole = f"{{\necho '{_MARK}'; echo '{_MARK}' >&2; set -e\n{script}\n}} </dev/null\n"
        command = self._command()
        try:
            with _CONNECTIONS:
                done = subprocess.run(
                    command,
                    input=os.fsencode(whole),
                    env=self._environment(),
                    capture_output=True,
                    timeout=_TIMEOUT_SECONDS,
                )
        except subprocess.TimeoutExpired:
            raise NoAnswerError(
                f"Slurm {self.where} did not answer in {_TIMEOUT_SECONDS} s. "
                "Check that `squeue` works there, and try again."
            ) from None
        except OSError as error:
            raise BackendError(f"Cannot run {command[0]}: {error.strerror}.") from None
        _, began, output = done.stdout.decode(errors="replace").partition(_MARK + "\n")
        problem = " ".join(done.stderr.decode(errors="replace").split(_MARK, 1)[-1].split())
        if self.host and (done.returncode == _SSH_FAILED or not began):
            raise NoAnswerError(
                f"ssh to {self.host} failed: {problem.rstrip('.')}. `ssh {self.host}` must work without a prompt."
            )
        if done.returncode:
            raise BackendError(f"Slurm {self.where}: {problem or f'exit code {done.returncode}'}")
        return output

    def _environment(self) -> dict[str, str]:
        """Slurm stores sbatch's environment, and a job that submits must not hand down its own job's variables."""
        return {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT_VARIABLES
            or not (name in self._secret_names or name.startswith(("JOBKIT_", "SLURM_", "SRUN_")))
        }


@dataclass(frozen=True)
class SlurmJob:
    """One line of squeue's output."""

    id: str
    state: str
    reason: str
    script: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    def belongs_to(self, folder: str) -> bool:
        """Whether the job was started from this submission's folder. Ids are reused, and names can change."""
        return self.script.endswith(f"/{folder.rpartition('/')[2]}/{BATCH_FILE}")


@dataclass(frozen=True)
class Identity:
    """The cluster that a shell leads to, and the user that it runs as."""

    cluster: str
    user: str


class Cluster:
    """The commands that jobkit needs of Slurm, and of the file system that its nodes share."""

    def __init__(self, shell: Shell) -> None:
        self.shell = shell

    def identity(self) -> Identity:
        """Ask which cluster this is, and who we are on it."""
        cluster, user = self.shell.run(
            "config=$(scontrol show config)\necho $(sed -n 's/^ClusterName *= *//p' <<<\"$config\")\nid -un"
        ).splitlines()[-2:]
        return Identity(cluster, user)

    def jobs(self, user: str | None = None) -> list[SlurmJob]:
        """List a user's jobs, by default our own. Slurm forgets a job some minutes after its end."""
        who = quote(user) if user else '"$(id -u)"'
        lines = self.shell.run(f"{_SQUEUE} --user={who} --format='%i|%T|%r|%o'").splitlines()
        return [SlurmJob(*line.split("|", 3)) for line in lines if line.count("|") >= 3]

    def missing(self, paths: Sequence[str]) -> list[str]:
        """Return those of the paths that the cluster does not have."""
        tests = (f"[ -e {quote(path)} ] || echo {index}" for index, path in enumerate(paths))
        return [paths[int(index)] for index in self.shell.run("\n".join(tests)).split()] if paths else []

    def make_folder(self, folder: str) -> tuple[str, str | None]:
        """Make a submission's folder. Return its full path, and the id of any job that it has led to."""
        path, _, known = self.shell.run(
            f"umask 077; cd; mkdir -p -- {shell_path(folder)}; cd -- {shell_path(folder)}; pwd\n"
            f"cat {STARTED_FILE} 2>/dev/null || cat {_ID_FILE} 2>/dev/null || true"
        ).partition("\n")
        return path, _job_id(known)

    def sbatch(self, folder: str, files: Mapping[str, bytes], arguments: Sequence[str]) -> str:
        """Write the files into the folder, submit its batch script, and return the job's id."""
        writes = "\n".join(
            f"printf %s {base64.b64encode(data).decode()} | base64 -d >{name}" for name, data in files.items()
        )
        # The job inherits sbatch's umask, which must stay the user's.
        output = self.shell.run(
            f"cd -- {quote(folder)}\n(umask 077\n{writes})\n"
            f'sbatch --parsable {join(arguments)} "$PWD/{BATCH_FILE}" >{_ID_FILE}\ncat {_ID_FILE}'
        )
        job_id = _job_id(output)
        if job_id is None:
            raise BackendError(
                f"sbatch {self.shell.where} gave no job id: {output.strip() or 'it printed nothing'}."
            )
        return job_id

    def cancel(self, jobs: Sequence[SlurmJob]) -> None:
        """Cancel the jobs."""
        if jobs:
            self.shell.run(f'unset "${{!SCANCEL_@}}"; scancel --quiet {join(job.id for job in jobs)}')

    def read_log(self, folder: str, name: str) -> str:
        """Return the end of a log, or nothing if it is missing."""
        return self.shell.run(
            f"cd; cd -- {shell_path(folder)} 2>/dev/null && tail -c {_LOG_BYTES} -- {quote(name)} 2>/dev/null || true"
        )

    def remove(self, folder: str, names: Sequence[str]) -> None:
        """Delete files from a submission's folder, if they are there."""
        self.shell.run(f"cd; cd -- {shell_path(folder)} 2>/dev/null || exit 0\nrm -f -- {join(names)}")


def _job_id(text: str) -> str | None:
    """Read "ID" or "ID;CLUSTER", after whatever a site's wrapper has printed."""
    last = "".join(text.split()[-1:]).partition(";")[0]
    return last if last.isdigit() else None


def summarise(jobs: Sequence[SlurmJob]) -> BackendStatus:
    """Describe a submission's job. If a lost reply has led to a twin, the livelier one counts."""
    job = min(jobs, key=lambda job: (job.has_ended, job.state in _WAITING))
    reason = f" ({job.reason})" if job.reason not in ("", "None") else ""
    hint = _HINTS.get("DependencyNeverSatisfied" if job.has_ended and "Dependency" in reason else job.reason)
    message = f"Slurm job {job.id} is {job.state}{reason}. {hint or ''}".strip()
    if job.has_ended:
        return BackendStatus(SchedulerState.ENDED, message)
    return BackendStatus(SchedulerState.QUEUED if job.state in _WAITING else SchedulerState.RUNNING, message)

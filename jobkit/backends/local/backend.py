"""The local backend: a detached keeper process stands where a scheduler would."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobkit import system
from jobkit.backends.base import (
    Backend,
    BackendStatus,
    Handle,
    Payload,
    Request,
    SchedulerState,
    merge_native,
    submission_name,
)
from jobkit.backends.local.keeper_folder import KeeperFolder
from jobkit.errors import BackendError, UsageError
from jobkit.model.resolved_job import ResolvedJob
from jobkit.model.run import Run
from jobkit.staging.cache.datasets import cache_root
from jobkit.storage.disk import make_private_folder

if TYPE_CHECKING:
    from pydantic import BaseModel

_PRINT_VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"
_PRINT_VERSION_IF_TOO_NEW = f"""\
import importlib.util, sys
if sys.version_info >= (3, 13) and not importlib.util.find_spec('mindspore'):
    {_PRINT_VERSION}
"""


class LocalBackend(Backend):
    """Runs a job on this machine, with the same boot file and agent as a cluster."""

    name = "local"
    nodes_see_local_files = True
    poll_seconds = 0.0

    @classmethod
    def options_model(cls) -> type[BaseModel]:
        from jobkit.backends.local.options import LocalOptions

        return LocalOptions

    def check_system(self) -> None:
        if not system.LINUX:
            raise UsageError(
                "The local backend needs Linux or WSL. From here, add --backend modelarts, slurm or kubernetes."
            )

    def options_for_own_code(self, job: ResolvedJob) -> dict[str, Any]:
        program = job.run[0]
        is_named = os.path.isabs(program) and re.fullmatch(r"python[\d.]*", os.path.basename(program))
        python = program if is_named else _active_python()
        is_jobkits = python is None or (
            not is_named and os.path.dirname(python) == os.path.dirname(sys.executable)
        )
        return {} if is_jobkits else {"python": python}

    def check(self, run: Run) -> None:
        if not shutil.which(self._python(run)):
            raise UsageError(
                f"options.local.python: cannot run '{self._python(run)}'. Give the path of a Python program."
            )
        job = run.job
        # A shell script may switch to another Python, and `packages` may bring MindSpore.
        if job.launch == "mindspore" and job.run[0] == "python" and not job.packages:
            version = self._ask_python(run, _PRINT_VERSION_IF_TOO_NEW)
            if version:
                raise UsageError(
                    f"This job needs MindSpore, which installs only on Python 3.12 or older, and {self._python(run)} "
                    f"is Python {version}. Send the job to a cluster with --backend. To run it here, install jobkit "
                    "with the extra [train] on Python 3.10 to 3.12."
                )

    def image_python(self, run: Run) -> tuple[str | None, str | None]:
        return self._ask_python(run, _PRINT_VERSION) or None, None

    def render(self, run: Run) -> Request:
        folder = self._folder(run).path
        cache = cache_root()
        request = {
            "folder": str(folder),
            "command": [self._python(run), str(folder / "boot.py"), "--run", run.url],
            "env": {
                "JOBKIT_MASTER_ADDR": "127.0.0.1",
                "JOBKIT_ECHO_LOGS": "0",
                "JOBKIT_SUBMISSION": str(run.submission.number),
            },
            "nodes": [
                {
                    "JOBKIT_NODE": str(node),
                    "JOBKIT_CACHE": str(cache / "jobkit" / f"node-{node}" if node else cache),
                }
                for node in range(run.job.resources.nodes)
            ],
            # The agents count restarts in the bucket. This bound only ends a loop of agents that die unheard.
            "restarts_per_node": run.job.restart.times + 20,
        }
        return merge_native(request, run.job.native.get(self.name, {}))

    def submit(self, request: Request, payload: Payload) -> Handle:
        folder = KeeperFolder(Path(request["folder"]))
        variables = self.node_variables(payload)
        files = {**payload.boot_files(), folder.request.name: json.dumps(request).encode()}
        if not folder.request.exists():  # it is written last
            make_private_folder(folder.path)
            for name, content in files.items():
                (folder.path / name).write_bytes(content)
        _start_keeper(folder, variables)
        return {"host": socket.gethostname(), "folder": str(folder.path)}

    def status(self, run: Run) -> BackendStatus:
        folder = self._folder(run)
        if self._elsewhere(run) or not (run.submission.handle or os.path.exists(folder.pid_file)):
            return BackendStatus(SchedulerState.UNKNOWN)
        try:
            if folder.live_keeper():
                return BackendStatus(SchedulerState.RUNNING)
        except PermissionError:  # it is another user's run
            return BackendStatus(SchedulerState.UNKNOWN)
        return BackendStatus(SchedulerState.ENDED, "".join(self.logs(run).strip().splitlines()[-1:]))

    def logs(self, run: Run) -> str:
        try:
            return self._folder(run).log.read_text(encoding="utf-8", errors="replace")
        except (FileNotFoundError, PermissionError):  # the second for another user's run
            return ""

    def cancel(self, run: Run) -> None:
        pid = None if self._elsewhere(run) else self._folder(run).live_keeper()
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def _folder(self, run: Run) -> KeeperFolder:
        default = cache_root() / "jobkit" / "local" / submission_name(run)
        return KeeperFolder(Path(run.submission.handle.get("folder", default)))

    def _elsewhere(self, run: Run) -> bool:
        return run.submission.handle.get("host") not in (None, socket.gethostname())

    def _python(self, run: Run) -> str:
        python: str = run.job.options.get(self.name, {}).get("python") or sys.executable
        return os.path.abspath(shutil.which(python) or python)

    def _ask_python(self, run: Run, code: str) -> str:
        ask = [self._python(run), "-c", code]
        try:
            return subprocess.run(ask, capture_output=True, text=True, timeout=60).stdout.strip()
        except subprocess.TimeoutExpired:
            raise BackendError(f"{ask[0]} did not start within a minute.") from None


def _active_python() -> str | None:
    """The Python of the virtual or conda environment that is active in the user's shell, if one is."""
    first = Path(shutil.which("python") or "/")
    on_path = str(first.parent.parent) if (first.parent.parent / "pyvenv.cfg").exists() else None
    for prefix in filter(None, [on_path, os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")]):
        if python := shutil.which("python", path=os.path.join(prefix, "bin")):
            return os.path.abspath(python)
    return None


def _start_keeper(folder: KeeperFolder, variables: dict[str, str]) -> None:
    """Return once a keeper holds the folder's lock, so that a run with a handle never looks dead too early."""
    # The job finds the `jobkit` command also where its own Python is another one.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    with folder.log.open("ab") as log:
        try:
            subprocess.run(
                [sys.executable, "-m", "jobkit.backends.local.keeper", folder.path],
                cwd=folder.path,
                env={**os.environ, "PATH": path, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                check=True,
                timeout=300,
            )
        except subprocess.SubprocessError as error:
            raise BackendError(f"The job's processes could not be started. See {folder.log}.") from error


BACKEND = LocalBackend

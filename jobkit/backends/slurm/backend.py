"""The Slurm backend: one batch job, with one agent on each node."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from shlex import quote

from jobkit.backends.base import (
    Backend,
    BackendStatus,
    Handle,
    Payload,
    Request,
    SchedulerState,
    local_paths,
    read_options,
    storage_schemes,
    submission_name,
    with_retries,
)
from jobkit.backends.slurm.cluster import Cluster, Identity, NoAnswerError, Shell, SlurmJob, summarise
from jobkit.backends.slurm.request import (
    BATCH_FILE,
    KEYS_FILE,
    LOG_FILE,
    NODE_FILE,
    SlurmOptions,
    build_request,
    dependency,
    sbatch_arguments,
)
from jobkit.errors import BackendError, UsageError
from jobkit.model.run import Run
from jobkit.model.states import FailureKind
from jobkit.runstore.history import History, load_run

_RETRY_PAUSES = (1.0, 5.0, 15.0)
# The last comes when Slurm has forgotten a predecessor since we looked.
_WORTH_RETRYING = re.compile("timed out|Zero Bytes|Unable to contact|connection failure|dependency problem")


class SlurmBackend(Backend):
    """Submits a run as one batch job, with one agent on each node."""

    name = "slurm"
    nodes_see_local_files = True
    poll_seconds = 15.0

    @classmethod
    def options_model(cls) -> type[SlurmOptions]:
        return SlurmOptions

    def check(self, run: Run) -> None:
        options = self._options(run)
        build_request(run, options)
        if not options.host and not shutil.which("sbatch"):
            raise UsageError("sbatch is not on this machine. To use a login node, set options.slurm.host.")
        if options.container and not run.job.image:
            raise UsageError(
                f"options.slurm.container is {options.container}, but the job has no 'image'. "
                "Add one, or remove that option."
            )
        self.settings.environment(storage_schemes(run))  # raises if the nodes cannot be told the way

    def can_wait_for(self, run: Run, earlier: Run) -> bool:
        handle = earlier.submission.handle
        return earlier.backend == self.name and bool(handle) and handle["host"] == self._options(run).host

    def render(self, run: Run) -> Request:
        return build_request(run, self._options(run))

    def submit(self, request: Request, payload: Payload) -> Handle:
        run, options = payload.run, self._options(payload.run)
        cluster = Cluster(Shell(options.host, run.job.secrets))
        identity = cluster.identity()
        unseen = cluster.missing(local_paths(run)) if options.host else []
        if unseen:
            raise UsageError(
                f"{options.host} has no {unseen[0]}. A folder serves as a bucket or an input only on a file "
                "system that the cluster shares. Give --bucket an obs:// or s3:// URL."
            )
        if run.job.image and not options.container:
            payload.notify("The job's image is not used: on Slurm that needs options.slurm.container.")
        folder, job_id = self._start_once(cluster, request, payload)
        return {
            "job_id": job_id,
            "cluster": identity.cluster,
            "host": options.host,
            "user": identity.user,
            "folder": folder,
            "log": str(request.get("output", "slurm-%j.out")).replace("%j", job_id),
            "run": run.url,
        }

    def status(self, run: Run) -> BackendStatus:
        cluster, handle = self._cluster(run), run.submission.handle
        jobs = self._jobs(run)
        if jobs and not all(job.has_ended for job in jobs):
            return summarise(jobs)
        # Another cluster has never heard of the job, and Slurm may hide one user's jobs from another.
        if not jobs and (not handle or cluster.identity() != Identity(handle["cluster"], handle["user"])):
            return BackendStatus(SchedulerState.UNKNOWN)
        ending = summarise(jobs).message if jobs else f"Slurm has forgotten job {handle['job_id']}."
        return BackendStatus(SchedulerState.ENDED, " ".join([ending, *_last_log_line(self.logs(run))]))

    def logs(self, run: Run) -> str:
        return self._cluster(run).read_log(self._folder(run), run.submission.handle.get("log", LOG_FILE))

    def cancel(self, run: Run) -> None:
        cluster = self._cluster(run)
        cluster.cancel([job for job in self._jobs(run) if not job.has_ended])
        cluster.remove(self._folder(run), [KEYS_FILE])

    def clean_up(self, run: Run) -> None:
        """Remove the keys of a job that could not do so itself. Other jobs need no login to the cluster."""
        result = History(self.storage, run).final_result()
        # A requeued job looks lost to a client whose squeue has failed just once, and it needs its keys.
        if result is None and not all(job.has_ended for job in self._jobs(run)):
            return
        if result is None or (result.cause and result.cause.kind is FailureKind.INTERRUPTION):
            self._cluster(run).remove(self._folder(run), [KEYS_FILE])

    def _start_once(self, cluster: Cluster, request: Request, payload: Payload) -> tuple[str, str]:
        """Return the folder and the job's id. Every try first looks for a job that an earlier one made."""
        files = self._files(request, payload)

        def find_or_start() -> tuple[str, str]:
            folder, job_id = cluster.make_folder(self._folder(payload.run))
            known = cluster.jobs()
            job_id = job_id or next((job.id for job in known if job.belongs_to(folder)), None)
            if job_id:
                return folder, job_id
            arguments = sbatch_arguments(
                self._drop_forgotten_dependencies(request, payload.run, known), folder
            )
            return folder, cluster.sbatch(folder, files, arguments)

        def announce(error: BackendError) -> None:
            payload.notify(f"{error} jobkit looks for the job before it tries again.")

        try:
            return with_retries(find_or_start, _RETRY_PAUSES, _is_transient, announce)
        except BackendError:
            with suppress(BackendError):
                cluster.remove(self._folder(payload.run), [KEYS_FILE])
            raise

    def _drop_forgotten_dependencies(self, request: Request, run: Run, known: list[SlurmJob]) -> Request:
        """Slurm cannot wait for a job that it has forgotten, so the bucket says how that one ended."""
        if not run.submission.waits_for or request.get("dependency") != dependency(run.submission.waits_for):
            return request
        remembered = []
        for handle in run.submission.waits_for:
            if any(job.belongs_to(handle["folder"]) for job in known):
                remembered.append(handle)
                continue
            earlier = load_run(self.storage, handle["run"])
            if not History(self.storage, earlier).succeeded():
                raise BackendError(
                    f"Run {earlier.id} has not succeeded, and job {handle['job_id']} is not among yours in Slurm."
                )
        return {**request, "dependency": dependency(remembered)}

    def _files(self, request: Request, payload: Payload) -> dict[str, bytes]:
        exports = (f"export {name}={quote(value)}\n" for name, value in self.node_variables(payload).items())
        return {
            **payload.boot_files(),
            NODE_FILE: os.fsencode(request["node-script"]),
            BATCH_FILE: os.fsencode(request["script"]),
            KEYS_FILE: os.fsencode("# Removed when the job ends.\n" + "".join(exports)),
        }

    def _jobs(self, run: Run) -> list[SlurmJob]:
        known = self._cluster(run).jobs(run.submission.handle.get("user"))
        return [job for job in known if job.belongs_to(self._folder(run))]

    def _cluster(self, run: Run) -> Cluster:
        return Cluster(Shell(self._options(run).host))

    def _folder(self, run: Run) -> str:
        planned = f"{self._options(run).folder.rstrip('/')}/{submission_name(run)}"
        folder: str = run.submission.handle.get("folder", planned)
        return folder

    def _options(self, run: Run) -> SlurmOptions:
        return read_options(SlurmOptions, self.name, run)


def _is_transient(error: BackendError) -> bool:
    return isinstance(error, NoAnswerError) or bool(_WORTH_RETRYING.search(str(error)))


def _last_log_line(log: str) -> list[str]:
    """Return the log's last line, passing over srun's summary of exit codes, which explains nothing."""
    lines = [
        line.strip() for line in log.splitlines() if line.strip() and "Exited with exit code" not in line
    ]
    return [lines[-1][-500:]] if lines else []


BACKEND = SlurmBackend

"""The way of one submission: `order_job` reads the job, `prepare` uploads it, and `start` hands it over."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobkit import __version__
from jobkit.backends.base import Backend, Payload, Request
from jobkit.client.config.destination import choose_backend
from jobkit.client.config.folders import boot_file, data_dir, entrypoints_dir
from jobkit.client.config.session import Session
from jobkit.client.jobfile import LoadedJob, load_job
from jobkit.client.runs.holds import GroupLocks, Hold, hold_url
from jobkit.client.runs.local_copies import keep_copy
from jobkit.client.runs.needs import needs_of
from jobkit.client.runs.state import RunStatus
from jobkit.client.runs.sweeps import find_sweep_in_bucket, runs_left
from jobkit.client.submit import run_lock
from jobkit.client.submit.bundle import Bundle, build_bundle, runtime_archive
from jobkit.client.submit.changes import changed_job, changes_between, code_changes_between
from jobkit.client.submit.code_changes import compare_code
from jobkit.client.submit.folder_bucket import share_folder_bucket
from jobkit.client.submit.inputs import OnProgress, prepare_inputs
from jobkit.client.submit.job_secrets import key_files, known_secrets, refuse_secrets_in, secret_values
from jobkit.client.submit.origin import current_user, git_state
from jobkit.client.submit.own_results import results_to_leave_out
from jobkit.client.submit.peer_key import peer_secrets
from jobkit.client.submit.pip_requirements import with_pip_requirements
from jobkit.client.submit.run_inputs import check_run_inputs, require_earlier_runs
from jobkit.client.submit.tickets import Reservation
from jobkit.errors import JobkitError, UsageError
from jobkit.model import records
from jobkit.model.resolved_job import ResolvedJob
from jobkit.model.run import Run, RunPaths, Submission
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.runstore.history import load_run
from jobkit.staging.cache.datasets import cache_root
from jobkit.storage.api import Storage
from jobkit.storage.disk import is_private_file
from jobkit.storage.location import parse

_ID_ALPHABET = "23456789abcdefghjkmnpqrstuvwxyz"  # nothing that is mistaken for another character
_LONGEST_SLUG = 30


class AlreadyResumedError(UsageError):
    """Another command has set the run going since this one looked at it."""

    def __init__(self, run_id: str) -> None:
        super().__init__(
            f"Another command has just set run {run_id} going, so this one has changed nothing. "
            f"To follow it: jobkit logs -f {run_id}"
        )


@dataclass(frozen=True)
class JobFlags:
    """The flags that `submit`, `sweep` and `rerun` share."""

    sets: Sequence[str] = ()
    inputs: Sequence[str] = ()
    nodes: int | None = None
    devices: int | None = None
    backend: str | None = None
    after: Sequence[str] = ()

    def load(self, job: str | os.PathLike[str]) -> LoadedJob:
        """Read a job file or a template, and apply these flags to it."""
        return load_job(
            os.fspath(job), sets=self.sets, inputs=self.inputs, nodes=self.nodes, devices=self.devices
        )


@dataclass(frozen=True)
class Order:
    """What the user asks to have run. A dry run and a real one begin with the same order."""

    job: ResolvedJob
    code: Path | None = None  # the folder to bundle
    backend: str | None = None
    after: Sequence[str] = ()  # the full ids of the runs that it follows
    original: Run | None = None  # the run whose code and wheels a rerun uses
    labels: dict[str, str] = field(default_factory=dict)
    siblings: Sequence[ResolvedJob] = ()  # a sweep's jobs, which all get the same code


def order_job(session: Session, job: str | os.PathLike[str], flags: JobFlags) -> Order:
    """Make the order for a job file or a template."""
    loaded = flags.load(job)
    for warning in loaded.warnings:
        session.notify(warning)
    return Order(loaded.job, loaded.code, flags.backend, find_earlier(session, flags.after))


def find_earlier(session: Session, references: Sequence[str]) -> list[str]:
    """The full ids of the runs given to --after. A sweep stands for all its runs."""

    def ids_of(reference: str) -> list[str]:
        sweep = find_sweep_in_bucket(session, reference)
        return runs_left(session, sweep) if sweep else [session.find_in_bucket(reference).id]

    try:
        return list(dict.fromkeys(run_id for reference in references for run_id in ids_of(reference)))
    except UsageError as error:
        raise UsageError(f"--after: {error}") from error


def prepare(
    session: Session, order: Order, reservation: Reservation | None, on_progress: OnProgress | None = None
) -> Run:
    """Check the job and upload its code and inputs. The run is not yet recorded.

    The reservation keeps them from `rm` and `gc` until it is. Without one, this is a dry run, and writes nothing.
    """
    dry_run = reservation is None
    backend = session.backend(choose_backend(order.backend, session.profile, order.job))
    if not dry_run:
        backend.check_system()
    job = _with_all_options(session, backend, order)
    if not order.original:
        job = with_pip_requirements(job, order.code, backend)
    secret_values(session, job)
    hidden = known_secrets(session, job)
    refuse_secrets_in(job, hidden)
    run = _with_origin(new_run(session, job, backend.name, ""), order)
    backend.check(run)
    backend.own_keys(session.bucket)  # without keys, a bucket can at most be read
    if not dry_run:
        share_folder_bucket(session.bucket)
    with _bundle(session, backend, run, order, list(hidden.values()), dry_run) as bundle:
        for warning in bundle.warnings if bundle else ():
            session.notify(warning)
        run = dataclasses.replace(run, job=check_run_inputs(session, job, order.after))
        if bundle:
            packages = bundle.packages.digest if bundle.packages else ""
            run = dataclasses.replace(run, code=bundle.digest, packages=packages)
        if reservation:
            reservation.add([*needs_of(run), *([f"runs/{order.original.id}"] if order.original else [])])
            require_earlier_runs(session, run, [order.original.id] if order.original else [])
        job = prepare_inputs(
            run.job,
            session.bucket,
            session.storage,
            nodes_see_local_files=backend.nodes_see_local_files,
            dry_run=dry_run,
            on_progress=on_progress,
            on_notice=session.notify,
            reserve=reservation.add if reservation else None,
        )
        if bundle and reservation:
            _store(session.storage, bundle, run)
    if reservation:
        reservation.confirm()
    return dataclasses.replace(run, job=job)


def start(session: Session, run: Run) -> Run:
    """Record a new run, then submit it: a job never exists without its record."""
    request = session.backend(run.backend).render(run)
    with GroupLocks(run.id).dispatching():
        write_hold(session.storage, run, run.id)
        session.add(run)
        return hand_over(session, run, request)


def start_again(session: Session, again: Run) -> Run:
    """Record and submit what `prepare_again` has made."""
    request = session.backend(again.backend).render(again)
    with GroupLocks(again.id).dispatching():
        record_again(session, again, again.id)
        return hand_over(session, again, request)


def prepare_again(
    session: Session,
    ended: RunStatus,
    resume_from: str | None = None,
    refresh_inputs: bool = False,
    sets: Sequence[str] = (),
    code: Path | None = None,
) -> Run:
    """Give an ended run a new submission, and so a fresh budget of restarts. It is not yet recorded."""
    run, job = ended.run, changed_job(ended.run, sets, code)
    session.backend(run.backend).check_system()
    latest = new_submission(len(run.submissions) + 1, ended.attempt + 1, resume_from)
    # Every machine arrives at the same job name. So the scheduler refuses a twin, even if the lock has lapsed.
    token = hashlib.sha256(run.submission.token.encode()).hexdigest()[: len(latest.token)]
    latest = dataclasses.replace(
        latest, token=token, refresh_inputs=refresh_inputs, changes=changes_between(run.job, job)
    )
    # A run that has started has seen those that it follows succeed, so it can do without any that were removed.
    after = [earlier for earlier in run.after if not ended.attempt or session.load(earlier)]
    again = dataclasses.replace(run, job=job, after=after, submissions=[*run.submissions, latest])
    secret_values(session, job)
    if sets:
        refuse_secrets_in(job, known_secrets(session, job))
    session.backend(run.backend).check(again)
    return again


def with_new_code(session: Session, again: Run, code: Path, reservation: Reservation) -> Run:
    """Upload `code` for what `prepare_again` has made. The submission notes which code it replaces."""
    order, hidden = Order(again.job, code), list(known_secrets(session, again.job).values())
    run = dataclasses.replace(again, code="", git=git_state(code), code_folder=str(code))
    with _bundle(session, session.backend(run.backend), run, order, hidden, False) as bundle:
        assert bundle
        for warning in bundle.warnings:
            session.notify(warning)
        packages = bundle.packages.digest if bundle.packages else ""
        run = dataclasses.replace(run, code=bundle.digest, packages=packages)
        if run.code == again.code:
            session.notify("The code in that folder is the same as the run's.")
            return again
        reservation.add(needs_of(run))
        _store(session.storage, bundle, run)
    reservation.confirm()
    news = compare_code(session.storage, run, again.code)
    session.notify(
        f"The run goes on with new code: {news.text}. "
        "It keeps its settings, whatever the job file says now; --set changes them."
    )
    changes = [*run.submission.changes, *code_changes_between(again, run)]
    return with_submission(run, changes=changes, mended=news.changed)


def record_again(session: Session, again: Run, group: str) -> None:
    """Record a run's new submission as held by this machine, unless another command has been quicker."""
    with Reservation(session) as reservation:
        reservation.add([f"runs/{again.id}", *needs_of(again)])
        require_earlier_runs(session, again, [again.id])
        if again.submission.resume_from:
            CheckpointStore(session.storage, again).choose(again.submission.resume_from)
        with run_lock.locked(session.storage, again):
            if load_run(session.storage, again.url).submission.number >= again.submission.number:
                raise AlreadyResumedError(again.id)
            reservation.confirm()
            write_hold(session.storage, again, group)
            session.save(again)


def write_hold(storage: Storage, run: Run, group: str) -> None:
    """Record that this machine will submit the run, as one of `group`."""
    keep_copy(run)
    storage.write_bytes(hold_url(run), records.dump(Hold.here(group)))


def hand_over(session: Session, run: Run, request: Request) -> Run:
    """Submit a recorded run, and record the backend's answer."""
    hidden = secret_values(session, run.job) | peer_secrets(run)
    payload = Payload(run, boot_file(), runtime_archive, hidden, session.notify)
    try:
        handle = session.backend(run.backend).submit(request, payload)
    except (JobkitError, OSError) as error:
        session.save(with_submission(run, problem=str(error)))
        raise
    run = with_submission(run, handle=handle)
    keep_copy(run)
    session.save(run)
    return run


def new_run(session: Session, job: ResolvedJob, backend: str, code: str) -> Run:
    """Make the record of a run, with a new id."""
    slug = re.sub(r"[^a-z0-9]+", "-", job.name.lower())[:_LONGEST_SLUG].strip("-")
    slug = slug if slug[:1].isalpha() else f"job-{slug}".rstrip("-")  # as Kubernetes wants of a Service
    run_id = f"{slug}-{''.join(secrets.choice(_ID_ALPHABET) for _ in range(6))}"
    url = RunPaths.in_bucket(session.bucket, run_id).url
    return Run(run_id, url, time.time(), job, code, backend, [new_submission(1, 1)], __version__)


def new_submission(number: int, first_attempt: int, resume_from: str | None = None) -> Submission:
    """Make the record of one hand-over to a scheduler."""
    return Submission(number, first_attempt, time.time(), secrets.token_hex(16), resume_from=resume_from)


def with_submission(run: Run, **changes: Any) -> Run:
    """The run with these changes to its latest submission."""
    changed = dataclasses.replace(run.submission, **changes)
    return dataclasses.replace(run, submissions=[*run.submissions[:-1], changed])


def _with_origin(run: Run, order: Order) -> Run:
    run = dataclasses.replace(run, after=list(order.after), labels=order.labels, user=current_user())
    if original := order.original:
        run = dataclasses.replace(run, git=original.git, code_folder=original.code_folder)
        return dataclasses.replace(run, code=original.code, packages=original.packages)
    if order.code and order.code != entrypoints_dir():
        return dataclasses.replace(run, git=git_state(order.code), code_folder=str(order.code))
    return run


def _store(storage: Storage, bundle: Bundle, run: Run) -> None:
    for archive, url in (
        (bundle, run.paths.code(run.code)),
        (bundle.packages, run.paths.packages(run.packages)),
    ):
        if archive and not storage.stat(url):
            storage.upload_file(archive.path, url, private=is_private_file(archive.path))


def _with_all_options(session: Session, backend: Backend, order: Order) -> ResolvedJob:
    name, job = backend.name, order.job
    options = backend.merge_options(session.profile.options.get(name, {}), job.options.get(name, {}))
    if not order.original and order.code != entrypoints_dir():
        options = backend.options_for_own_code(job) | options
    return dataclasses.replace(job, options={**job.options, name: options}) if options else job


def _bundle(
    session: Session, backend: Backend, run: Run, order: Order, hidden: list[str], dry_run: bool
) -> AbstractContextManager[Bundle | None]:
    if run.code:  # a rerun's code is in the bucket already
        return nullcontext()
    code, exclude = order.code, _not_code(session, run.job)
    if code:
        exclude += results_to_leave_out(code, order.siblings or [run.job], exclude, session.notify)
    wheels = _wheels(session, backend, run, code, dry_run) if run.job.packages else {}
    return build_bundle(code, job=run.job, secrets=hidden, exclude=exclude, wheels=wheels)


def _wheels(
    session: Session, backend: Backend, run: Run, code: Path | None, dry_run: bool
) -> dict[str, bytes]:
    from jobkit.client.submit.package_list import read_packages
    from jobkit.client.submit.wheels import check_wheels, fetch_wheels, target_of

    wanted = read_packages(run.job.packages, code or Path.cwd())
    target = target_of(wanted, backend, run, session.notify)
    if dry_run:
        names = [pin.partition(" @ ")[0] for pin in check_wheels(wanted, target)]
        session.notify(f"These wheels would be fetched and shipped: {', '.join(names) or 'none'}.")
        return {}
    return fetch_wheels(wanted, target, session.notify)


def _not_code(session: Session, job: ResolvedJob) -> list[Path]:
    urls = [session.bucket, *(item.source for item in job.inputs.values()), *job.url_map.values()]
    urls += job.written.sources.values() if job.written else ()  # a recorded job reads their copies
    local = [parse(url).key for url in urls if url.startswith(("file://", "/")) or os.path.isabs(url)]
    return [cache_root(), data_dir(), *map(Path, [*local, *key_files(session, job)])]
